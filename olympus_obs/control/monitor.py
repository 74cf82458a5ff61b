"""Acting once on each new measurement of one value."""

from __future__ import annotations

import math
from typing import Any

from ..hooks.observer import Observer, schedule_of
from ..hooks.schedule import checked_choice
from ..hooks.view import Measurement
from ..metrics.evaluate import Evaluator
from ..problems import warn


class Monitor(Observer, every={"epoch": 1}, same_on_ranks=("monitor",)):
    """Calls `on_score` when a validation or `publish` gives the value. Any other value is
    looked at on this observer's schedule.
    """

    priority = -100

    def watch(self, monitor: str | None, mode: str | None, strict: bool) -> None:
        self.monitor, self.strict = monitor, strict
        self.mode = checked_choice(self.name(), "mode", mode, ("min", "max", None))
        self.state.scores = 0
        self.state.looked_at = None
        self._awaits_validation = False

    def on_score(self, score: float) -> None:
        raise NotImplementedError

    def sign(self) -> int:
        """Scores times this are better when lower."""
        mode = self.mode or self.observers.value_modes().get(self.monitor or "")
        if mode is None:
            raise ValueError(
                f"{self.name()} cannot tell whether {self.monitor!r} is better low or high. "
                "Pass mode='min' or mode='max'."
            )
        return 1 if mode == "min" else -1

    def beats(self, score: float, best: float | None, margin: float = 0.0) -> bool:
        sign = self.sign()
        return math.isfinite(score) and (best is None or sign * score < sign * best - margin)

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        if self.monitor in measurement.values:
            self._take(measurement.values[self.monitor or ""])

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if schedule_of(self).throttled:
            self._look()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self._look()

    def _look(self) -> None:
        observers = self.observers
        if self.monitor is None or self.monitor in observers.run.measured:
            return
        if self.state.looked_at != observers.clock.position:
            self.state.looked_at = observers.clock.position
            observers.sync(f"{self.name()}'s look at {self.monitor}")
            self._take(observers.value().get(self.monitor))

    def _take(self, score: Any) -> None:
        run = self.observers.run
        if run.halted:
            return
        if run.shared:  # A user's observer may give each rank another value.
            score = self.observers.ranks.gather(f"{self.name()}'s decision", score)[0]
        if score is None:
            return
        if not isinstance(score, int | float):
            raise TypeError(f"{self.name()} monitors {self.monitor!r}, which is not a number.")
        self.state.scores += 1
        self.on_score(float(score))

    def on_safe_point(self, task: Any, resumable: bool) -> None:
        if self.state.scores or self.monitor is None or not self.strict:
            return
        observers, clock = self.observers, self.observers.clock
        if any(isinstance(each, Evaluator) and each.is_pending() for each in observers):
            self._awaits_validation = True
        elif (clock.epoch or (self._awaits_validation and not clock.has_epochs)) and (
            self.monitor not in observers.value_modes()
            and self.monitor not in (names := observers.value())
        ):
            raise ValueError(
                f"{self.name()} monitors {self.monitor!r}, which nothing produces. Available: "
                f"{', '.join(names) or 'nothing'}. Publish it before end_epoch(); or if it comes "
                "later, pass strict=False."
            )

    def on_close_run(self, task: Any, status: str) -> None:
        unused = self.monitor is not None and not self.state.scores
        if unused and self.strict and status == "complete" and self.observers.clock.position:
            warn(
                f"{self.name()} never had a measurement of {self.monitor!r}. Available: "
                f"{', '.join(self.observers.value()) or 'nothing'}. In a run without epochs, a "
                "value that is not validated or published needs .every(global_step=...)."
            )
