"""`plot_runs`, for scripts and notebooks."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING

from ..problems import warn
from ..runs.columns import AXES
from ..runs.finding import Folders, named_folders
from .panels import Style, load_plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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

    if x not in AXES:
        raise ValueError(f"plot_runs: x is one of {', '.join(AXES)}, not {x!r}.")
    if isinstance(smooth, bool) or not isinstance(smooth, Integral) or smooth < 1:
        raise ValueError(f"plot_runs: smooth is a number of points, 1 or more, not {smooth!r}.")
    if log_y not in (True, False):
        raise TypeError(f"plot_runs: log_y is True or False, not {log_y!r}.")
    style = Style(x, int(smooth), log_y, _names("over", over))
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
