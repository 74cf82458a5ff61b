"""A scheduler that nobody steps."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler, swa_utils

from ..observers.host import Host
from ..taps import private
from .check import Check, Examination
from .source import steps_on_a_condition

_STEPS = 40
_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


@dataclass
class _Unstepped:
    schedulers: list[weakref.ref[Any]]
    name: str
    by_step: bool
    #: True if it is rightly stepped late or seldom, so that only the run's end can tell.
    patient: bool
    first_epoch: int
    position: list[object]
    steps: int = 0


def _position(optimizer: Optimizer, schedulers: list[weakref.ref[Any]]) -> list[object]:
    """It changes if a scheduler is stepped, or if the loop sets the rate in some other way."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    counts = [getattr(scheduler(), "last_epoch", None) for scheduler in schedulers]
    return [*counts, *(rate for rate in rates if isinstance(rate, int | float))]


class NotStepped(Check):
    codes = ("scheduler-not-stepped",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # By the optimizer's id, since the optimizer may be gone by the run's end.
        self._unstepped: dict[int, _Unstepped] = {}
        self._evaluations = 0

    def step_ended(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._meet(optimizer)
        if (entry := self._unstepped.get(id(optimizer))) is None:
            return
        if _position(optimizer, entry.schedulers) != entry.position:
            del self._unstepped[id(optimizer)]
            return
        entry.steps += 1
        # By its second step, a scheduler that goes by updates has been stepped and costs no look.
        if entry.steps == 2 and steps_on_a_condition():
            del self._unstepped[id(optimizer)]
            return
        # After its first epoch, a scheduler that goes by epochs has had its turn.
        epochs = self.examination.epochs - entry.first_epoch
        if (entry.by_step and entry.steps >= _STEPS) or (epochs >= 2 and not entry.patient):
            self._report(self._unstepped.pop(id(optimizer)))

    def _meet(self, optimizer: Optimizer) -> None:
        self._unstepped.pop(id(optimizer), None)
        found = [s for s in self.examination.loop.census.schedulers() if s.optimizer is optimizer]
        if any(isinstance(each, swa_utils.SWALR) for each in found):
            return
        # At a rate of 0 no weight moves, which is another finding.
        if not any(_position(optimizer, [])):
            return
        if found or private.had_scheduler(optimizer):
            schedulers = list(map(weakref.ref, found))
            self._unstepped[id(optimizer)] = _Unstepped(
                schedulers,
                type(found[0]).__name__ if len(found) == 1 else "scheduler",
                any(isinstance(each, _BY_STEP) for each in found),
                any(isinstance(each, lr_scheduler.ReduceLROnPlateau) for each in found),
                self.examination.epochs,
                _position(optimizer, schedulers),
            )

    def evaluated(self, evaluation: object) -> None:
        self._evaluations += 1
        for entry in self._unstepped.values() if self._evaluations >= 2 else ():
            entry.patient = False

    def run_ends(self, observers: Host) -> None:
        epochs = self.examination.epochs
        for entry in self._unstepped.values():
            counts = [getattr(scheduler(), "last_epoch", None) for scheduler in entry.schedulers]
            if any(n not in (None, was) for n, was in zip(counts, entry.position, strict=False)):
                continue
            by_epochs = epochs - entry.first_epoch >= 2
            if by_epochs or (not self.examination.has_epochs and entry.steps >= _STEPS):
                self._report(entry)

    def _report(self, entry: _Unstepped) -> None:
        when = "each optimizer.step()" if entry.by_step else "each epoch or update, as it counts"
        self.report(
            f"The optimizer's {entry.name} has not been stepped in {entry.steps} "
            f"updates, so the learning rate stays as it is. Call scheduler.step() after {when}."
        )
