"""Which curves go in which panel, the same for the terminal, pictures and the page."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..runs.curves import Points
from ..runs.finding import load_runs
from ..runs.run import Run
from .keys import checked, headlines, is_headline, numeric_keys

_VALIDATION = "validation_"


class Series(NamedTuple):
    """`style` numbers its look, which is the same for one run in every panel."""

    label: str
    style: int
    points: Points


class Panel(NamedTuple):
    """`keys` share an axis, and the first gives it its unit."""

    keys: list[str]
    series: list[Series]

    @property
    def title(self) -> str:
        return ", ".join(self.keys)


def wanted(keys: Sequence[str] | None) -> Callable[[str], bool]:
    """Which curves to keep while reading. All, without `keys`."""
    return lambda key: not keys or key in keys


def load_panels(
    paths: Sequence[str | os.PathLike[str]], keys: Sequence[str] | None
) -> tuple[list[Run], list[Panel]]:
    runs = load_runs(paths, curves=wanted(keys) if keys else is_headline)
    available = numeric_keys(runs)
    if available and not keys and not any(map(is_headline, available)):
        return load_panels(paths, available)
    if not available:
        folders = ", ".join(str(run.directory) for run in runs[:3])
        raise ValueError(f"There is nothing to plot: no number has been logged in {folders} yet.")
    return runs, arrange(runs, checked(keys, available, "curve") if keys else headlines(available))


def arrange(runs: Sequence[Run], keys: Sequence[str]) -> list[Panel]:
    """A panel for each key. One run alone has a value and its validation in the same panel."""
    if len(runs) > 1:
        groups = [[key] for key in keys]
        sources = [[(run.label, run, key) for run in runs] for key in keys]
    else:
        paired = {_VALIDATION + key for key in keys if not key.startswith(_VALIDATION)} & {*keys}
        groups = [
            [key, _VALIDATION + key] if _VALIDATION + key in paired else [key]
            for key in keys
            if key not in paired
        ]
        sources = [[(key, runs[0], key) for key in group] for group in groups]
    panels = [Panel(group, _series(each)) for group, each in zip(groups, sources, strict=True)]
    return [panel for panel in panels if panel.series]


def _series(sources: list[tuple[str, Run, str]]) -> list[Series]:
    return [
        Series(label, style, points)
        for style, (label, run, key) in enumerate(sources)
        if run.curves is not None and (points := run.curves.get(key)) is not None
    ]


def shared_legend(panels: Sequence[Panel]) -> dict[int, str]:
    """The label of each style, where styles stand for runs."""
    labels = {series.style: series.label for panel in panels for series in panel.series}
    return dict(sorted(labels.items()))


def step_range(panels: Sequence[Panel]) -> tuple[float, float]:
    """One range for all panels, so that they line up."""
    curves = [series.points.steps for panel in panels for series in panel.series]
    low, high = min(float(s[0]) for s in curves), max(float(s[-1]) for s in curves)
    return (low, high) if low < high else (max(low - 1, 0), high + 1)
