"""Where a Logger's rows go beside its own files, and how a writer is kept from harming a run."""

from __future__ import annotations

import queue
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from ..problems import warn
from ..runs.rows import Row

#: How long the end of a run waits for a writer to catch up.
PATIENCE_SECONDS = 30.0
#: Rows that may wait for one writer. More are dropped, for it alone.
BACKLOG = 100_000


class Writer:
    """Receives a Logger's rows, on rank 0. Any object with `write(row)` will do as well.

    It runs in a thread of its own, and its errors become one warning.
    """

    #: If true, it runs in the loop's thread instead, and its errors are raised there.
    local: ClassVar[bool] = False

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        """A run starts or goes on. `info` is `run.json`, whose `id` is the same after a resume.

        The first `kept_rows` rows of `read_log(directory)` are from before the resume. Any
        later ones that a killed process gave this writer have been wound back.
        """

    def write(self, row: Row) -> None:
        """A row as `read_log` gives it."""
        raise NotImplementedError

    def flush(self) -> None:
        """No row is waiting now. Send what was held back to go together."""

    def close(self, status: str) -> None:
        """The run is `"complete"`, `"stopped"`, `"pruned"` or `"failed"`."""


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
    """Calls them from a thread, so that a slow or failing tracker costs the loop nothing."""

    def __init__(self, writer: Any) -> None:
        super().__init__(writer)
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._trouble: str | None = None
        self._warned = False
        self._closing_name = f"olympus_obs closing writer {id(writer)}"
        self._earlier = [t for t in threading.enumerate() if t.name == self._closing_name]
        self._thread = threading.Thread(target=self._work, name="olympus_obs writer", daemon=True)
        self._thread.start()
        if threading.current_thread() is threading.main_thread():  # Another may outlive that.
            _open.add(self)

    def send(self, method: str, *args: Any) -> None:
        if method == "close":
            _open.discard(self)
            self._thread.name = self._closing_name
        if method != "write" or self._calls.qsize() < BACKLOG:
            self._calls.put((method, args))
        else:
            self._trouble = self._trouble or f"is {BACKLOG:,} rows behind, so it misses some"
        self._tell()

    def wait(self, deadline: float) -> None:
        if not any(thread.is_alive() for thread in self._earlier):  # It was waited for once.
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._trouble = self._trouble or f"did not finish in {PATIENCE_SECONDS:g} s"
        self._tell()

    def _tell(self) -> None:
        if self._trouble and not self._warned:
            self._warned = True
            warn(f"{type(self.writer).__name__} {self._trouble}. The local logs are whole.")

    def _work(self) -> None:
        for thread in self._earlier:  # The last trial may have given up waiting for this writer.
            thread.join()
        method = ""
        while method != "close":
            method, args = self._calls.get()
            self._attempt(method, *args)
            if method == "write" and self._calls.empty():
                self._attempt("flush")

    def _attempt(self, method: str, *args: Any) -> None:
        try:
            super().send(method, *args)
        except Exception as error:
            self._trouble = self._trouble or f"failed in {method}() with {error!r}"


def connect(writer: Any) -> Direct:
    return Direct(writer) if getattr(writer, "local", False) else Relay(writer)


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
# With `atexit`, the trackers' own hooks would come first, and shut their clients down.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
