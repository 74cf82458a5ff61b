"""Telling a hyperparameter tuner how a trial goes, and stopping when it says so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..problems import require
from .monitor import Monitor


class TrialReporter(Monitor):
    """Calls `report(step, value)` for each measurement, and prunes if that returns true.

    `step` counts the reports from 1, so that trials with different batch sizes compare. A
    measurement before training, or a second one of the same model, is not reported.
    """

    def __init__(
        self, report: Callable[[int, float], object], monitor: str, *, strict: bool = True
    ) -> None:
        super().__init__()
        if not callable(report):
            raise TypeError(f"{self.name()} needs a function report(step, value), not {report!r}.")
        self.report = report
        self.watch(monitor, None, strict)
        self.state.reports = self.state.reported_at = 0
        self.state.pruned = False

    def on_score(self, score: float) -> None:
        state, observers = self.state, self.observers
        if state.reported_at == observers.clock.position:
            return
        state.reports, state.reported_at = state.reports + 1, observers.clock.position
        state.pruned = observers.ranks.on_first(
            "a report to the tuner", lambda: bool(self.report(state.reports, score))
        )
        self.on_resume_train(observers.task, 0)

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        if self.state.pruned:
            reason = f"pruned at report {self.state.reports} of {self.monitor}"
            self.observers.request_stop(reason, status="pruned", error=self.error(reason))

    def error(self, reason: str) -> BaseException | None:
        """What the loop raises once a pruned run has ended."""
        return None


class OptunaPruning(TrialReporter):
    """Reports to an Optuna trial. A pruned run ends cleanly, then raises `optuna.TrialPruned`."""

    def __init__(self, trial: Any, monitor: str, *, strict: bool = True) -> None:
        self._pruned: type[Exception] = require("optuna", "optuna").TrialPruned
        self.trial = trial
        super().__init__(self._ask, monitor, strict=strict)

    def _ask(self, step: int, value: float) -> object:
        self.trial.report(value, step)
        return self.trial.should_prune()

    def error(self, reason: str) -> BaseException:
        return self._pruned(reason)
