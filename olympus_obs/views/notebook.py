"""`read_runs` and `plot_runs`, for scripts and notebooks."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ..problems import check_flags, warn
from ..runs.columns import AXES
from ..runs.finding import Folders, load_runs, named_folders
from ..runs.run import Run
from .groups import parameter_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    place = {"epoch": run.history.epoch, "global_step": run.global_step} if run.has_log else {}
    return place | last


def _free_names(names: list[str], taken: set[str], prefix: str) -> dict[str, str]:
    free = {name: name for name in names}
    for name in names:
        if name in taken:
            while free[name] in taken or free[name] in free:
                free[name] = prefix + free[name]
    return free


def plot_runs(
    *runs: Folders,
    keys: str | Iterable[str] | None = None,
    over: str | Iterable[str] | None = None,
    x: str = "step",
    smooth: int = 1,
    log_y: bool = False,
) -> Figure:
    """A matplotlib figure of the curves of some runs.

    The figure is unknown to pyplot: end a notebook cell with it, or call its `savefig`.

    A long curve is thinned to the lowest and highest point of each stretch, so spikes stay. NaN and
    infinities are marked along the top. For a mean, each run is interpolated between its own
    points. The mean ends with the shortest run, and a fainter curve goes on with the others. Logs
    of version 1 have no "samples", "tokens" or "seconds".

    Args:
        runs: Folders of a run or of several runs, or lists of them.
        keys: The values to draw. The default is every number but those on speed, memory and the
            optimizer.
        over: Parameters such as "seed". Runs that differ only in these become one mean curve,
            in a band of one standard deviation.
        x: The horizontal axis: "step", "epoch", "samples", "tokens" or "seconds".
        smooth: Each point becomes the mean of so many, itself and those before it.
        log_y: Whether the vertical axis is logarithmic.

    Example:
        oo.plot_runs("runs", keys="validation_loss", over="seed").savefig("curves.pdf")
    """
    from .drawing import grid_figure  # Needs the extra, which naming this function should not.
    from .panels import Style, load_plot

    if x not in AXES:
        raise ValueError(f"plot_runs: x is one of {', '.join(AXES)}, not {x!r}.")
    if isinstance(smooth, bool) or not isinstance(smooth, Integral) or smooth < 1:
        raise ValueError(f"plot_runs: smooth is a number of points, 1 or more, not {smooth!r}.")
    check_flags("plot_runs", log_y=log_y)
    style = Style(x, int(smooth), bool(log_y), _names("over", over))
    plot = load_plot(named_folders("plot_runs", runs), _names("keys", keys), style)
    for note in plot.notes:
        warn(note)
    return grid_figure(plot.panels, by_run=plot.by_run)


def _names(option: str, given: str | Iterable[str] | None) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if several else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"plot_runs: {option} is a name or a list of names, not {given!r}.")
    return list(map(str, names))
