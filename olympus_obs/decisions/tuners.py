"""Telling a hyperparameter tuner how a trial goes, and stopping when it says so."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ..problems import require
from .monitor import Monitor

#: The last step that each Optuna trial was told of, by its `id`, since a frozen one has no hash.
_last_steps: dict[int, int] = {}


class TrialReporter(Monitor):
    """Tells any tuner of each measurement, and stops the trial if the tuner says so.

    A measurement before training, or a second one of the same model, is not reported.

    Args:
        report: Called as `report(step, value)`, and returns true to prune. `step` counts the
            reports from 1, so that trials with different batch sizes compare.
        monitor: The value's name.
        strict: Whether a name that nothing produces is an error.

    Example:
        oo.TrialReporter(lambda step, loss: step >= 3 and loss > 1.0, "validation_loss")
    """

    def __init__(
        self, report: Callable[[int, float], object], monitor: str, *, strict: bool = True
    ) -> None:
        super().__init__(monitor, strict=strict)
        if not callable(report):
            raise TypeError(f"{self.name()} needs a function report(step, value), not {report!r}.")
        self.report = report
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
    """Reports to an Optuna trial. A pruned run ends cleanly, then raises `optuna.TrialPruned`.

    Lists that share a trial, as its folds do, number their reports one after another.

    Args:
        trial: The trial that Optuna gave to the objective.
        monitor: The name of the value to report.
        strict: Whether a name that nothing produces is an error.

    Example:
        def objective(trial):
            obs = oo.ObserverList(validation, oo.OptunaPruning(trial, "validation_loss"))
    """

    def __init__(self, trial: Any, monitor: str, *, strict: bool = True) -> None:
        self._pruned: type[Exception] = require("optuna", "optuna").TrialPruned
        if not hasattr(trial, "should_prune"):
            raise TypeError(f"OptunaPruning needs an Optuna trial first, not {trial!r}.")
        if len(directions := getattr(getattr(trial, "study", None), "directions", ())) > 1:
            raise ValueError(
                f"OptunaPruning: this study has {len(directions)} objectives, and Optuna prunes "
                "only studies with one. Leave it out, or use EarlyStopping."
            )
        self.trial = trial
        super().__init__(self._ask, monitor, strict=strict)
        self.state.step = 0

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self._note_step(self.state.step)
        super().on_resume_train(task, start_epoch)

    def _note_step(self, step: int) -> None:
        if (key := id(self.trial)) not in _last_steps:
            weakref.finalize(self.trial, _last_steps.pop, key)
        _last_steps[key] = max(step, _last_steps.get(key, 0))

    def _ask(self, step: int, value: float) -> object:
        # Optuna would ignore a step that comes again.
        self.state.step = max(step, _last_steps.get(id(self.trial), 0) + 1)
        self._note_step(self.state.step)
        self.trial.report(value, self.state.step)
        return self.trial.should_prune()

    def error(self, reason: str) -> BaseException:
        return self._pruned(reason)
