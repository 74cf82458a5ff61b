"""Which of a run's values to show."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from ..runs.columns import is_number
from ..runs.finding import listing
from ..runs.modes import SCRIPT_PREFIX
from ..runs.run import RUNNING, UNCONFIRMED, Run
from .groups import Group, group_runs, parameter_names

_BOOKKEEPING_NAMES = ("eta", "mfu", "lr", "learning_rate", "momentum")
_BOOKKEEPING_ENDINGS = ("_time", "_per_second", "_bytes", *(f"_{n}" for n in _BOOKKEEPING_NAMES))
_BOOKKEEPING_STARTS = ("lr_", "momentum_")


def is_headline(key: str) -> bool:
    """Whether `key` tells of the model, rather than of speed, memory or the optimizer."""
    key = key.removeprefix(SCRIPT_PREFIX)
    return not (
        key in _BOOKKEEPING_NAMES
        or key.endswith(_BOOKKEEPING_ENDINGS)
        or key.startswith(_BOOKKEEPING_STARTS)
    )


def headlines_first(keys: Iterable[str]) -> list[str]:
    """Within each kind, the script's own numbers follow those that were observed."""
    return sorted(
        dict.fromkeys(keys), key=lambda key: (not is_headline(key), key.startswith(SCRIPT_PREFIX))
    )


def all_keys(runs: Sequence[Run]) -> list[str]:
    """The results, and then the counters."""
    results = headlines_first(key for run in runs for key in run.results)
    return list(dict.fromkeys([*results, *(key for run in runs for key in run.history.last)]))


def numeric_keys(runs: Sequence[Run]) -> list[str]:
    """The results that are numbers."""
    return headlines_first(
        key for run in runs for key in run.results if is_number(run.history.last[key].value)
    )


def curve_keys(runs: Sequence[Run]) -> list[str]:
    """What can be drawn if it is asked for: the counters too."""
    counters = (key for run in runs for key in run.counters if key in run.history.last)
    return list(dict.fromkeys([*numeric_keys(runs), *counters]))


def headlines(keys: Sequence[str]) -> list[str]:
    """The headline keys, or all of them if none is."""
    return [key for key in keys if is_headline(key)] or list(keys)


def checked(keys: Sequence[str], available: Sequence[str], what: str = "value") -> list[str]:
    """`keys`, each once, if all are `available`."""
    for key in keys:
        if key not in available:
            close = difflib.get_close_matches(key, available)
            ordered = list(dict.fromkeys([*close, *available]))
            raise ValueError(f"There is no {what} named {key!r}. Available: {listing(ordered)}.")
    return list(dict.fromkeys(keys))


def grouped(runs: Sequence[Run], over: Sequence[str] | None) -> tuple[list[Group], list[str]]:
    """What `group_runs` gives, if `over` names parameters. Without `over` there are no groups."""
    if not over:
        return [], []
    names = [*parameter_names(runs), *(n for n in over if any(n in r.optimizers for r in runs))]
    return group_runs(runs, checked(over, names, "parameter"))


def awaited(run: Run, keys: Sequence[str] | None) -> list[str]:
    """Those of `keys` that a live job may yet log. With no such job, an unknown key raises."""
    if run.status not in (RUNNING, UNCONFIRMED):
        checked(keys or (), all_keys([run]))
    return [key for key in keys or () if key not in run.history.last]
