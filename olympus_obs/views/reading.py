"""`read_runs`, for scripts and notebooks."""

from __future__ import annotations

from typing import Any

from ..runs.finding import Folders, load_runs, named_folders
from ..runs.run import Run
from .groups import parameter_names


def read_runs(*folders: Folders) -> list[dict[str, Any]]:
    """A flat dict for each run, ready for `pandas.DataFrame`.

    It has `name`, `status`, the parameters, `epoch`, `global_step`, each value as it last was, and
    `best_<name>` for each value that has a best. A run that changed on a resume has `changed`,
    the names of what did. Nested parameters have dots, as in `optimizer.lr`.

    A value that has a parameter's name, as `lr` often does, becomes `last_lr`. A parameter that is
    called `name`, `status` or `changed`, or like a best value, gains `parameter_`.

    Args:
        folders: Folders of a run or of several runs, or lists of them.

    Example:
        pandas.DataFrame(oo.read_runs("runs")).groupby("lr").best_validation_loss.mean()
    """
    runs = load_runs(named_folders("read_runs", folders))
    # Names are settled for all the runs at once, so that a column means one thing throughout.
    taken = {"name", "status", "changed", *(f"best_{k}" for run in runs for k in run.history.best)}
    parameters = _free_names(parameter_names(runs), taken, "parameter_")
    keys = list(dict.fromkeys(key for run in runs for key in _last_values(run)))
    values = _free_names(keys, {*taken, *parameters.values()}, "last_")
    return [
        {
            "name": run.label,
            "status": run.status,
            **({"changed": ", ".join(run.changes)} if run.changes else {}),
            **{parameters[name]: value for name, value in run.parameters.items()},
            **{values[key]: value for key, value in _last_values(run).items()},
            **{f"best_{key}": best.value for key, best in run.history.best.items()},
        }
        for run in runs
    ]


def _last_values(run: Run) -> dict[str, Any]:
    last = {key: reading.value for key, reading in run.history.last.items()}
    return {"epoch": run.history.epoch, "global_step": run.global_step, **last}


def _free_names(names: list[str], taken: set[str], prefix: str) -> dict[str, str]:
    free = {name: name for name in names}
    for name in names:
        if name in taken:
            while free[name] in taken or free[name] in free:
                free[name] = prefix + free[name]
    return free
