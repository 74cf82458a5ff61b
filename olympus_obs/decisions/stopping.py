"""Ending a run early: no progress, or no time."""

from __future__ import annotations

from typing import Any

from ..observers.observer import Observer
from ..observers.schedule import checked_count, checked_number
from ..observers.view import Stop
from ..runs.formatting import format_duration
from .monitor import Monitor

_OUT_OF_TIME = "TimeLimit: "


def is_interruption(stop: Stop) -> bool:
    """Whether a time limit or a signal stopped the run, which is then meant to go on later."""
    return stop.urgent or stop.reason.startswith(_OUT_OF_TIME)


class EarlyStopping(Monitor):
    """Stops the run when a value has ceased to improve.

    A run that it stopped trains no further on a resume, unless `patience` is raised. `Monitor` says
    when a value counts as measured.

    Args:
        monitor: The value's name.
        mode: "min" or "max", whichever is better. It may be left out for a built-in's value.
        patience: It stops at this many measurements in a row that fail to beat the best.
        min_delta: By how much a measurement has to beat the best.
        strict: Whether a name that nothing produces is an error.

    Example:
        oo.EarlyStopping("validation_loss", patience=5)
    """

    def __init__(
        self,
        monitor: str,
        mode: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__(monitor, mode, strict=strict)
        if not checked_number("EarlyStopping", "min_delta", min_delta) >= 0:
            raise ValueError(f"EarlyStopping: min_delta must be 0 or more, not {min_delta}.")
        self.patience = checked_count("EarlyStopping", "patience", patience)
        self.min_delta = min_delta
        self.state.best, self.state.misses = None, 0

    def on_score(self, score: float) -> None:
        if self.beats(score, self.state.best, self.min_delta):
            self.state.best, self.state.misses = score, 0
        else:
            self.state.misses += 1
        self._stop_if_out_of_patience()

    def forget_scores(self) -> None:
        super().forget_scores()
        self.state.best, self.state.misses = None, 0

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self._stop_if_out_of_patience()

    def _stop_if_out_of_patience(self) -> None:
        if self.state.misses >= self.patience:
            self.observers.request_stop(
                f"EarlyStopping: {self.monitor} did not improve in {self.patience} measurements"
            )


class TimeLimit(Observer, every={"batch": 1, "epoch": 1}):
    """Stops the run after a time. A resume has that long again.

    Args:
        seconds: How long this process may train.

    Example:
        oo.TimeLimit(3.5 * 3600)
    """

    priority = -100

    def __init__(self, seconds: float) -> None:
        super().__init__()
        if not checked_number("TimeLimit", "seconds", seconds) > 0:
            raise ValueError(f"TimeLimit: seconds must be above 0, not {seconds}.")
        self.seconds = seconds
        self._deadline: float | None = None

    def on_prepare_run(self, task: Any, may_restore: bool) -> None:
        self._deadline = self.observers.clock.timer() + self.seconds

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        now = self.observers.run.timing.now
        if self._deadline is None:  # It was appended to a running list.
            self._deadline = now + self.seconds
        if now >= self._deadline:
            self.observers.request_stop(f"{_OUT_OF_TIME}{format_duration(self.seconds)} are over")

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.on_end_batch(task, epoch)
