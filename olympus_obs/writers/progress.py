"""Showing how far a run has got."""

from __future__ import annotations

import functools
import importlib.util
import io
import math
import sys
from contextlib import suppress
from typing import Any, TextIO

from ..observers.observer import Observer, schedule_of
from ..observers.schedule import checked_count
from ..problems import say
from ..runs.formatting import format_duration, format_number, printable
from .lines import is_about_the_machine, position_of, value_texts

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 30.0
_SHORTEST_BAR = 16  # With its percentage and borders.


def _in_notebook(stream: TextIO) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def is_interactive(stream: TextIO) -> bool:
    with suppress(AttributeError, ValueError):  # The process may have none, or have closed it.
        return _in_notebook(stream) or stream.isatty()
    return False


@functools.cache
def _bar_class(module: str) -> Any:
    """With only the thread's half of tqdm's lock. The other fixes the start method of processes."""
    bar: Any = type("tqdm", (importlib.import_module(module).tqdm,), {"monitor_interval": 0})
    bar.set_lock(importlib.import_module("tqdm.std").TqdmDefaultWriteLock.th_lock)
    return bar


class Bar:
    """One tqdm bar that is drawn only when told to."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._widget = _in_notebook(stream) and importlib.util.find_spec("ipywidgets") is not None
        self._tqdm: Any = None

    def draw(self, position: str, share_done: float | None, details: list[str]) -> None:
        if self._tqdm is None:
            try:  # A new bar does the same, and would raise if that pipe has closed.
                print(end="", flush=True)
            except (OSError, ValueError):
                return
            self._tqdm = _bar_class("tqdm.notebook" if self._widget else "tqdm")(
                total=None if share_done is None else 1,
                file=self._stream,
                bar_format="{desc}",
                desc=position,
                dynamic_ncols=not self._widget,
            )
        bar = self._tqdm
        width = None if self._widget else bar.format_dict["ncols"]
        room = (width or 200) - len(position) - (2 if share_done is None else _SHORTEST_BAR)
        while details and len("  ".join(details)) > room:
            details = details[:-1]
        bar.total, bar.n = (None, 0) if share_done is None else (1, share_done)
        middle = "  " if share_done is None else " {percentage:3.0f}%|{bar}| "
        # As {unit}, because tqdm puts a comma before {postfix}.
        bar.desc, bar.unit, bar.bar_format = (
            position,
            "  ".join(details),
            f"{{desc}}{middle}{{unit}}",
        )
        bar.refresh()

    def close(self) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


class Progress(Observer, every={"batch": 1, "epoch": 1}):
    """One bar in a terminal or notebook. Elsewhere, a line every 30 s and at each epoch's end.

    The wrappers supply the totals, so only a loop of plain calls needs to give them.

    Args:
        max_epochs: The number of epochs in the run.
        max_steps: The number of batches in an epoch if `max_epochs` is given, and otherwise the
            number of updates in the run.
        file: An open text file to write to, in place of standard error.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.Progress())
    """

    priority = -200

    def __init__(
        self,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        file: TextIO | None = None,
    ) -> None:
        super().__init__()
        self.max_epochs = max_epochs and checked_count("Progress", "max_epochs", max_epochs)
        self.max_steps = max_steps and checked_count("Progress", "max_steps", max_steps)
        if file and not hasattr(file, "write"):
            raise TypeError(f"Progress: file is an open file, such as sys.stdout, not {file!r}.")
        self.file = file
        self._bar: Bar | None = None
        self._next = -math.inf  # When to show next.
        self._entered = self._throttled = False
        self._shown: object = None

    def __getstate__(self) -> dict[str, Any]:
        """A bar and an open file cannot be copied. A copy draws its own, on standard error."""
        file = self.file if isinstance(self.file, io.StringIO) else None
        return vars(self) | {"_bar": None, "file": file}

    def on_join_list(self, task: Any) -> None:
        observers = self.observers
        self._watch, self._clock = observers.run.timing, observers.clock
        if self.max_epochs:
            observers.set_totals(max_epochs=self.max_epochs, epoch_length=self.max_steps)
        elif self.max_steps:
            observers.set_totals(max_steps=self.max_steps)

    @property
    def _stream(self) -> TextIO:
        return self.file or sys.stderr

    def on_enter_loop(self, task: Any) -> None:
        self._entered, self._shown = True, self._moment()
        self._throttled = schedule_of(self).throttled
        self._interactive = is_interactive(self._stream)
        self._next = self._watch.now + (0 if self._interactive else _LINE_SECONDS)
        if self.observers.ranks.rank:
            self._next = math.inf

    def on_plan_series(self, task: Any) -> int:
        return 1 if self._throttled else sys.maxsize

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if self._watch.now >= self._next or self._throttled:
            self._show()

    def on_side_work(self, task: Any, label: str, done: int, total: int | None) -> None:
        if self._entered and self._clock.timer() >= self._next:
            self._show(f"{printable(label)} {done}" + (f"/{total}" if total else ""))

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        if not self._entered or not self._interactive or self._watch.now >= self._next:
            self._show()

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        if self._bar is not None or self._shown != self._moment():
            self._show()

    def on_leave_loop(self, task: Any) -> None:
        self._entered = False
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_close_run(self, task: Any, status: str) -> None:
        reason = self.observers.stop_reason
        if reason and self._entered and self._watch.pace() is not None:
            self.on_leave_loop(task)
            if not self.observers.ranks.rank:
                say(f"Stopped. {printable(reason)}.", self._stream)

    def _moment(self) -> object:
        return self._clock.position, len(self.observers.run.measured)

    def _show(self, side_work: str | None = None) -> None:
        if not self._entered:  # It was appended to a running list.
            self.on_enter_loop(None)
        if self.observers.ranks.rank:
            return
        clock = self._clock
        values = self.observers.read_values(quick=True)
        position = position_of(clock, clock.current_epoch) + (f"  {side_work}" if side_work else "")
        details = self._details(values)
        if self._interactive:
            self._bar = self._bar or Bar(self._stream)
            self._bar.draw(position, self._share_done(), details)
        else:
            say("  ".join([position, *details]), self._stream)
        self._shown = side_work or self._moment()
        self._next = clock.timer() + (_REDRAW_SECONDS if self._interactive else _LINE_SECONDS)

    def _details(self, values: dict[str, Any]) -> list[str]:
        """The most wanted first, since a narrow bar drops the last."""
        loss = self.observers.run.prefix + "loss"
        details = value_texts({loss: values.pop(loss)} if loss in values else {})
        if pace := self._watch.pace():
            rate = f"{format_number(1 / pace)} it/s" if pace <= 1 else f"{pace:.3g} s/it"
            details.append(rate)
        if (eta := self._watch.eta()) is not None:
            details.append(f"eta {format_duration(round(eta))}")
        return details + value_texts(
            {k: v for k, v in values.items() if not is_about_the_machine(k)}
        )

    def _share_done(self) -> float | None:
        clock = self._clock
        if clock.max_steps:
            return min(1.0, clock.global_step / clock.max_steps)
        if clock.max_epochs and clock.epoch_length:
            within = min(1.0, clock.batch / clock.epoch_length)
            return min(1.0, (clock.epoch + within) / clock.max_epochs)
        return None
