"""`plot_runs`, for scripts and notebooks."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .panels import load_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Location = str | os.PathLike[str]


def plot_runs(
    *runs: Location | Iterable[Location], keys: str | Iterable[str] | None = None
) -> Figure:
    """A matplotlib figure of the curves of `runs`: folders of a run or of runs, or lists of them.

    `keys` defaults to every number but those on speed, memory and the optimizer. The figure is
    unknown to pyplot: end a notebook cell with it, or call its `savefig`.
    """
    from .drawing import grid_figure  # Needs the extra, which naming this function should not.

    paths = [p for run in runs for p in ([run] if isinstance(run, str | os.PathLike) else run)]
    if not paths:
        raise ValueError("plot_runs got no folder. Name at least one: plot_runs('runs/a').")
    loaded, panels = load_panels(paths, [keys] if isinstance(keys, str) else list(keys or ()))
    return grid_figure(panels, by_run=len(loaded) > 1)
