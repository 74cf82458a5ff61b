"""The trials of a search with their scores, and what the scores say of the parameters."""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..runs.columns import is_number
from ..runs.run import Run
from .comparison import common_search
from .groups import differing_parameters
from .keys import numeric_keys
from .layout import exact

#: Below this many trials, shares would be chance.
_FEWEST_FOR_IMPORTANCES = 4


class ScoredTrial(NamedTuple):
    label: str
    parameters: dict[str, Any]
    status: str
    #: None for a trial that failed, or has no finite value.
    score: float | None


class SearchScores(NamedTuple):
    objective: str
    mode: str
    #: In the order in which they began.
    trials: list[ScoredTrial]
    #: The parameters that vary, each with whether its axis is logarithmic.
    is_log: dict[str, bool]
    #: As the search stored them, if it did.
    importances: Mapping[str, float]

    @property
    def ranked(self) -> list[ScoredTrial]:
        sign = -1 if self.mode == "max" else 1
        scored = [trial for trial in self.trials if trial.score is not None]
        return sorted(scored, key=lambda trial: sign * (trial.score or 0))


def scores_of(runs: Sequence[Run], key: str | None = None) -> SearchScores | None:
    """None unless `runs` are the trials of one search, and some have a score.

    The objective is `key` if that has a best, or else the search's own. Where a search stored
    none, it is the first held-out value that has a best.
    """
    folders = {run.trial for run in runs}
    if len(folders) < 2 or "" in folders or len({run.search for run in runs}) > 1:
        return None
    search = common_search(runs)
    measured = {name for run in runs for name in run.history.measured}
    guesses = sorted(numeric_keys(runs), key=lambda name: name not in measured)
    modes = {
        name: run.modes[name] for run in runs for name in run.history.best if name in run.modes
    }
    choices = [key, search.objective if search else None, *guesses]
    if (objective := next((name for name in choices if name in modes), None)) is None:
        return None
    records, sweep = (search.trials, search.sweep) if search else ({}, None)
    began = {name: number for number, name in enumerate(records)}
    trials = []
    for run in sorted(runs, key=lambda r: (began.get(r.trial, 0), str(r.info.get("start_time")))):
        best = None if run.status == "failed" else run.history.best.get(objective)
        trials.append(ScoredTrial(run.label, run.parameters, run.status, best[0] if best else None))
    chosen = {name for record in records.values() for name in record.parameters}
    is_log = {}
    for name in (name for name in differing_parameters(runs) if name in chosen or not chosen):
        values = [trial.parameters[name] for trial in trials if name in trial.parameters]
        dimension = sweep.space.get(name) if sweep else None
        is_range = dimension is not None and dimension.values is None
        is_log[name] = dimension.log if dimension and is_range else _spreads_by_factors(values)
    is_whole = search and objective == search.objective and folders == {*records}
    stored = sweep.importances if sweep and is_whole else {}
    return SearchScores(objective, modes[objective], trials, is_log, stored)


def _spreads_by_factors(values: Sequence[Any]) -> bool:
    """Whether numbers look sampled by their logarithm, as 0.001, 0.01 and 0.1 do."""
    if not all(is_number(value) and 0 < value < math.inf for value in values):
        return False
    distinct = sorted(set(values))
    low, middle, high = distinct[0], statistics.median(distinct), distinct[-1]
    return bool(high >= 8 * low and middle < (math.sqrt(low * high) + (low + high) / 2) / 2)


def importances(
    parameters: Sequence[Mapping[str, Any]],
    scores: Sequence[float],
    mode: str,
    log: Collection[str],
) -> dict[str, float]:
    """Each parameter's share in what sets the best trials apart, by Optuna, the largest first.

    It is empty if there are too few trials to tell, or if one parameter would have it all.
    Raises ImportError without Optuna.

    Args:
        parameters: Those of each trial. Only names that all of them have count.
        scores: Each trial's score, a pruned one's too.
        mode: "min" or "max", whichever is better.
        log: The parameters that were sampled by their logarithm.
    """
    if len(scores) < _FEWEST_FOR_IMPORTANCES or min(len(set(scores)), len(parameters[0])) < 2:
        return {}
    import optuna

    columns: dict[str, list[Any]] = {}
    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for name in (name for name in parameters[0] if all(name in each for each in parameters)):
        values = [each[name] for each in parameters]
        numeric = all(is_number(value) and math.isfinite(value) for value in values)
        columns[name] = values = [float(v) if numeric else exact(v) for v in values]
        distinct = list(dict.fromkeys(values))
        if numeric and len(distinct) > len(values) / 2:
            distributions[name] = optuna.distributions.FloatDistribution(
                min(values), max(values), log=name in log
            )
        else:  # A few values that recur came from a list.
            distributions[name] = optuna.distributions.CategoricalDistribution(distinct)
    if not distributions:
        return {}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            study = optuna.create_study(direction="maximize" if mode == "max" else "minimize")
            study.add_trials(
                optuna.trial.create_trial(
                    params={name: values[number] for name, values in columns.items()},
                    distributions=distributions,
                    value=score,
                )
                for number, score in enumerate(scores)
            )
            # The default quantile, 0.1, would look at the one best trial of a small search.
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
            shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {name: float(share) for name, share in shares.items()}
