"""Where a Logger's rows go beside its own files, and how a writer is kept from harming a run."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from ..masking import masked_text
from ..problems import warn
from ..runs.rows import Row

#: How long the end of a run waits for a writer to catch up.
PATIENCE_SECONDS = 30.0
#: Rows that may wait for one writer. More are dropped, for it alone.
BACKLOG = 100_000


class Writer:
    """Receives a Logger's rows, on rank 0. Any object with `write(row)` will do as well.

    It runs in a thread of its own, and its errors become one warning. Only `write` is required.
    It must not draw from the global random generators. The end of a run waits up to 30 s for it,
    and if it falls 100,000 rows behind, it misses later ones.

    The trackers' writers send numbers and booleans as curves, and a list of up to 32 numbers as a
    curve for each item. Other lists and plain strings are text, cut at 5,000 characters. Under
    `with obs:` an exception closes a writer at once, as "failed"; otherwise it is closed as
    "stopped" when the list is dropped.

    Example:
        class Printer(oo.Writer):
            def write(self, row):
                print(row["global_step"], row.get("loss"))

        oo.Logger("runs/a", writers=[Printer()])
    """

    #: If true, it runs in the loop's thread instead, and its errors are raised there.
    local: ClassVar[bool] = False

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        """A run starts or goes on.

        Args:
            directory: The run's folder.
            info: The contents of `run.json`, without secrets and `source`. Its `id` is the same
                after a resume.
            kept_rows: How many rows of `read_log(directory)` are from before the resume. Any
                later ones that a killed process gave this writer have been wound back.
        """

    def write(self, row: Row) -> None:
        """Takes the next row.

        Args:
            row: A dict, as `read_log` gives it. An `Image`, `Text` or `Histogram` is the path
                of its file inside the run's folder.
        """
        raise NotImplementedError

    def flush(self) -> None:
        """No row is waiting now. Send what was held back to go together."""

    def close(self, status: str) -> None:
        """The run is over.

        Args:
            status: `"complete"`, `"stopped"`, `"pruned"` or `"failed"`.
        """


class Direct:
    """Calls a writer's methods, where it has them."""

    def __init__(self, writer: Any) -> None:
        self.writer = writer

    def send(self, method: str, *args: Any) -> None:
        if (bound := getattr(self.writer, method, None)) is not None:
            bound(*args)

    def wait(self, deadline: float) -> None:
        """Until it has closed."""


class Relay(Direct):
    """Calls them from a thread, so that a slow or failing tracker costs the loop nothing.

    One writer may serve trial after trial, so each relay waits for the one before it.
    """

    def __init__(self, writer: Any) -> None:
        super().__init__(writer)
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._trouble: str | None = None
        self._warned = self._given_up = False
        self._handed_over = threading.Event()
        self._earlier = _newest.get(id(writer))
        self._thread = threading.Thread(target=self._work, name="olympus_obs writer", daemon=True)
        if threading.current_thread() is threading.main_thread():  # Another may outlive that.
            _open.add(self)
        self._thread.start()
        _newest[id(writer)] = self

    def send(self, method: str, *args: Any) -> None:
        if method != "write" or self._calls.qsize() < BACKLOG:
            self._calls.put((method, args))
        else:
            self._trouble = self._trouble or f"is {BACKLOG:,} rows behind, so it misses some"
        self._tell()

    def abandon(self) -> None:
        """Nobody is left to close the run. A finalizer calls this, so it takes no lock."""
        self._calls.put(("abandon", ()))

    def wait(self, deadline: float) -> None:
        _open.discard(self)
        earlier = self._earlier
        if earlier is None or not earlier._given_up or earlier._handed_over.is_set():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._given_up = True  # The next trial need not wait for the same tracker again.
            self._trouble = self._trouble or f"did not finish in {PATIENCE_SECONDS:g} s"
        self._tell()

    def _tell(self) -> None:
        if self._trouble and not self._warned:
            self._warned = True
            warn(f"{type(self.writer).__name__} {self._trouble}. The local logs are whole.")

    def _work(self) -> None:
        if self._earlier is not None:
            self._earlier._calls.put(("hand over", ()))
            self._earlier._handed_over.wait()
            self._earlier = None
        try:
            method = ""
            while method not in ("close", "abandon"):
                method, args = self._calls.get()
                self._handle(method, args)
        finally:
            self._handed_over.set()
            _open.discard(self)

    def _handle(self, method: str, args: tuple[Any, ...]) -> None:
        if method == "hand over":
            self._handed_over.set()
        elif method != "abandon":
            self._attempt(method, *args)
            if method == "write" and self._calls.empty():
                self._attempt("flush")
        elif not self._handed_over.is_set():  # Otherwise this would close the next trial's run.
            self._attempt("close", "stopped")

    def _attempt(self, method: str, *args: Any) -> None:
        try:
            super().send(method, *args)
        except Exception as error:
            self._trouble = self._trouble or masked_text(f"failed in {method}() with {error!r}")


class _Owned(Direct):
    """A log's hold on a relay. When the log is dropped unclosed, the thread and the writer end."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        weakref.finalize(self, relay.abandon)

    def send(self, method: str, *args: Any) -> None:
        self.writer.send(method, *args)

    def wait(self, deadline: float) -> None:
        self.writer.wait(deadline)


def connect(writer: Any) -> Direct:
    return Direct(writer) if getattr(writer, "local", False) else _Owned(Relay(writer))


def finish(writers: Sequence[Direct], status: str) -> None:
    """Closes them all, whatever fails, and gives them one wait to share."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with ExitStack() as closing:
        for writer in writers:
            closing.callback(writer.wait, deadline)
        for writer in writers:
            closing.callback(writer.send, "close", status)


def _finish_at_exit() -> None:
    """For a loop that an exception ended outside `with`, or that never called `end_train`."""
    finish(list(_open), "failed" if hasattr(sys, "last_value") else "stopped")


_open: set[Relay] = set()
#: By the id of its writer, which it keeps alive.
_newest: weakref.WeakValueDictionary[int, Relay] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):  # A forked process has none of the threads.
    os.register_at_fork(after_in_child=_newest.clear)
    os.register_at_fork(after_in_child=_open.clear)
# With `atexit`, the trackers' own hooks would come first, and shut their clients down.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
