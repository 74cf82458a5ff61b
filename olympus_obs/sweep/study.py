"""Optuna's part: choosing values, and pruning."""

from __future__ import annotations

import math
import os
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from ..runs.sweeps import Dimension
from .folder import STUDY_FILE, SweepFolder, TrialRow
from .scores import Report
from .space import Values

STUDY_NAME = "sweep"
#: So many trials run to their end before any is pruned.
_WHOLE_TRIALS = 3

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Study:
    """The study in the folder's `optuna.log`. Its trial `n - 1` is the sweep's trial `n`."""

    def __init__(self, folder: SweepFolder) -> None:
        self._info, self._lock = folder.info, folder.lock
        self._distributions = _distributions(folder.info.space)
        path = folder.path / STUDY_FILE
        with self._lock:
            _drop_torn_line(path)
            try:
                # Optuna's own lock is a file, which a killed sweep would leave in the way.
                lock: Any = self._lock
                self._storage = JournalStorage(JournalFileBackend(str(path), lock))
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(f"{path} is damaged ({error!r}). Mend or delete it.") from None
            self._study = optuna.create_study(
                storage=self._storage,
                pruner=optuna.pruners.MedianPruner(n_startup_trials=_WHOLE_TRIALS),
                study_name=STUDY_NAME,
                direction="maximize" if folder.info.mode == "max" else "minimize",
                load_if_exists=True,
            )
        self._id = self._storage.get_study_id_from_name(STUDY_NAME)

    def _trial_id(self, number: int) -> int:
        with self._lock:
            while True:
                try:
                    return self._storage.get_trial_id_from_study_id_trial_number(
                        self._id, number - 1
                    )
                except KeyError:
                    self._storage.create_new_trial(self._id)

    def choose(self, number: int) -> Values:
        """Each trial has a seed of its own, so no sweep that goes on or joins repeats a draw."""
        seed = zlib.crc32(f"{self._info.seed} {number}".encode())
        with warnings.catch_warnings(action="ignore"):
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
            trial = optuna.Trial(self._study, self._trial_id(number))
            return {name: _suggest(trial, name, each) for name, each in self._info.space.items()}

    def report(self, number: int, reports: list[Report]) -> None:
        trial_id = self._trial_id(number)
        if not self._storage.get_trial(trial_id).state.is_finished():
            for place, value in reports:
                self._storage.set_trial_intermediate_value(trial_id, place, value)

    def is_behind(self, number: int, place: int) -> bool:
        """A trial that is as far as any has come is about to end, and may as well save its work."""
        whole = self._study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        if not any((trial.last_step or 0) > place for trial in whole):
            return False
        trial = self._storage.get_trial(self._trial_id(number))
        with warnings.catch_warnings(action="ignore"):
            return self._study.pruner.prune(self._study, trial)

    def tell(self, row: TrialRow) -> None:
        """A trial that diverged counts as the worst, so that the search keeps away from it."""
        trial_id = self._trial_id(row.uid)
        trial = self._storage.get_trial(trial_id)
        if trial.state.is_finished():
            return
        for name in self._distributions.keys() - trial.params.keys():
            distribution = self._distributions[name]
            value = distribution.to_internal_repr(row.parameters[name])
            self._storage.set_trial_param(trial_id, name, value, distribution)
        if row.status == "complete":
            worst = math.inf if row.mode == "min" else -math.inf
            self._study.tell(row.uid - 1, worst if row.best is None else row.best)
        else:
            state = TrialState.PRUNED if row.status == "pruned" else TrialState.FAIL
            self._study.tell(row.uid - 1, state=state)


def _distributions(space: Mapping[str, Dimension]) -> dict[str, BaseDistribution]:
    kinds, found = optuna.distributions, dict[str, BaseDistribution]()
    for name, each in space.items():
        if each.values is not None:
            found[name] = kinds.CategoricalDistribution(each.values)
        elif isinstance(each.low, int):
            found[name] = kinds.IntDistribution(each.low, int(each.high), log=each.log)
        else:
            found[name] = kinds.FloatDistribution(each.low, each.high, log=each.log)
    return found


def _suggest(trial: optuna.Trial, name: str, each: Dimension) -> Any:
    if each.values is not None:
        return trial.suggest_categorical(name, each.values)
    if isinstance(each.low, int):
        return int(trial.suggest_int(name, each.low, int(each.high), log=each.log))
    return float(trial.suggest_float(name, each.low, each.high, log=each.log))


def _drop_torn_line(path: Path) -> None:
    """A power cut or a full disk can leave half a line, to which the next would be joined."""
    if path.exists() and not (data := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, data.rfind(b"\n") + 1)
