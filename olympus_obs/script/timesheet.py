"""Where a loop's time goes, by the host's clock."""

from __future__ import annotations

from .passes import TRAINS, Pass

PHASES = ("data", "forward", "backward", "optimizer", "evaluation")


class Timesheet:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        #: The seconds that belong to no step: those of evaluations, and those between epochs.
        self.idle = 0.0
        #: Up to where the time is accounted for. What is passed over belongs to no phase.
        self.mark: float | None = None
        #: The seconds of passes of which it is not yet known whether they train.
        self.unsettled: dict[Pass, float] = {}

    def take(self, until: float) -> float:
        """The seconds since the mark, which moves on."""
        if self.mark is not None and until <= self.mark:
            return 0.0
        seconds, self.mark = 0.0 if self.mark is None else until - self.mark, until
        return seconds

    def add_to_pass(self, pass_: Pass, until: float) -> None:
        self.unsettled[pass_] = self.unsettled.get(pass_, 0.0) + self.take(until)

    def add_evaluation(self, seconds: float) -> None:
        self.seconds["evaluation"] += seconds
        self.idle += seconds

    def settle(self, only: Pass | None = None) -> None:
        """A pass that has not been trained on by now was no training, nor was a peek evaluation."""
        for pass_ in list(self.unsettled) if only is None else self.unsettled.keys() & {only}:
            seconds = self.unsettled.pop(pass_)
            if pass_.state in TRAINS or (pass_.batches == 1 and only is None):
                self.seconds["data"] += seconds
            else:
                self.add_evaluation(seconds)
