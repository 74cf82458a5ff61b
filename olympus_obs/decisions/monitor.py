"""Acting once on each new measurement of one value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..observers.observer import Observer, name_of, schedule_of
from ..observers.schedule import checked_choice
from ..observers.view import Measurement
from ..problems import check_flags, warn
from ..validation.evaluate import Evaluator

# No identifier, so that a subclass may have a `state.scores`. Without one, it is saved as that.
_COUNT = "own scores"


def check_monitor(owner: str, monitor: Any, strict: Any) -> None:
    if not isinstance(monitor, str | None):
        raise TypeError(f"{owner}: monitor must be a value's name, not {monitor!r}.")
    check_flags(owner, strict=strict)


class Monitor(Observer, every={"epoch": 1}, same_on_ranks=("monitor",)):
    """The base of a decision. It calls `on_score` once for each measurement of one value.

    A value that no validation or `publish` gives is looked at on this observer's schedule. On
    several ranks, all get rank 0's score, so that they decide alike.

    By default that is at each epoch's end. A value that is not finite is never the best. The last
    validation of a run that was stopped in mid-epoch counts for no decision, since an unbroken run
    would not have had it. If nothing has produced the value once the first epoch is over and every
    `Validation` has run, `strict` raises with the names that exist.

    Args:
        monitor: The value's name.
        mode: "min" or "max", whichever is better. It may be left out for a built-in's value.
        strict: Whether a name that nothing produces is an error.

    Example:
        class GoodEnough(oo.extend.Monitor):
            def on_score(self, score):
                if self.beats(score, 0.9):
                    self.observers.request_stop("good enough")

        GoodEnough("validation_accuracy")
    """

    priority = -100

    def __init__(
        self, monitor: str | None = None, mode: str | None = None, *, strict: bool = True
    ) -> None:
        super().__init__()
        self.watch(monitor, mode, strict)

    def watch(self, monitor: str | None, mode: str | None, strict: bool) -> None:
        """Takes the constructor's `monitor`, `mode` and `strict`, for a class with other bases."""
        check_monitor(name_of(self), monitor, strict)
        self.monitor, self.strict = monitor, strict
        self.mode = checked_choice(name_of(self), "mode", mode, ("min", "max", None))
        vars(self.state)[_COUNT] = 0
        self.state.looked_at = None
        self.__awaits_validation = False

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if "scores" not in state:
            state["scores"] = state.pop(_COUNT)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        if _COUNT not in state and "scores" in state:
            state[_COUNT] = state.pop("scores")
        super().load_state_dict(state)

    def on_score(self, score: float) -> None:
        """Override this to act on a new `score`."""
        raise NotImplementedError

    def forget_scores(self) -> None:
        """A resume calls this if the value or its validation set changed. Extend it as needed."""
        self.state.looked_at = None

    def sign(self) -> int:
        """Scores times this are better when lower."""
        mode = self.mode or self.observers.value_modes().get(self.monitor or "")
        if mode is None:
            raise ValueError(
                f"{name_of(self)} cannot tell whether {self.monitor!r} is better low or high. "
                "Pass mode='min' or mode='max'."
            )
        return 1 if mode == "min" else -1

    def beats(self, score: float, best: float | None, margin: float = 0.0) -> bool:
        """Whether `score` is finite, and better than `best` by more than `margin`."""
        sign = Monitor.sign(self)  # A subclass may have a `sign` of its own.
        return math.isfinite(score) and (best is None or sign * score < sign * best - margin)

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        if self.monitor in measurement.values:
            self.__take(measurement.values[self.monitor or ""])

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if schedule_of(self).throttled:
            self.__look()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.__look()

    def __look(self) -> None:
        observers = self.observers
        if self.monitor is None or self.monitor in observers.run.measured:
            return
        if self.state.looked_at != observers.clock.position:
            self.state.looked_at = observers.clock.position
            observers.sync(f"{name_of(self)}'s look at {self.monitor}")
            self.__take(observers.value().get(self.monitor))

    def __take(self, score: Any) -> None:
        run = self.observers.run
        if run.halted:
            return
        if run.shared:  # A user's observer may give each rank another value.
            score = self.observers.ranks.gather(f"{name_of(self)}'s decision", score)[0]
        if score is None:
            return
        if not isinstance(score, int | float):
            raise TypeError(f"{name_of(self)} monitors {self.monitor!r}, which is not a number.")
        vars(self.state)[_COUNT] += 1
        self.on_score(float(score))

    def on_safe_point(self, task: Any, resumable: bool) -> None:
        if vars(self.state)[_COUNT] or self.monitor is None or not self.strict:
            return
        observers, clock = self.observers, self.observers.clock
        if any(isinstance(each, Evaluator) and each.is_pending() for each in observers):
            self.__awaits_validation = True
        elif (clock.epoch or (self.__awaits_validation and not clock.has_epochs)) and (
            self.monitor not in observers.value_modes()
            and self.monitor not in (names := observers.value())
        ):
            raise ValueError(
                f"{name_of(self)} monitors {self.monitor!r}, which nothing produces. Available: "
                f"{', '.join(names) or 'nothing'}. Publish it before end_epoch(); or if it comes "
                "later, pass strict=False."
            )

    def on_close_run(self, task: Any, status: str) -> None:
        unused = self.monitor is not None and not vars(self.state)[_COUNT]
        if unused and self.strict and status == "complete" and self.observers.clock.position:
            warn(
                f"{name_of(self)} never had a measurement of {self.monitor!r}. Available: "
                f"{', '.join(self.observers.value()) or 'nothing'}. In a run without epochs, a "
                "value that is not validated or published needs .every(global_step=...)."
            )
