"""Which curves go in which panel, the same for the terminal, pictures and the page."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..runs.columns import AXIS_KEYS
from ..runs.curves import Band, Points, Tracing, bands
from ..runs.finding import Folder, listing, load_runs
from ..runs.run import Run
from .groups import Group
from .keys import checked, curve_keys, grouped, headlines, is_headline, numeric_keys
from .search import scores_of

_VALIDATION = "validation_"
#: The muted styles, each of which stands for many trials.
PRUNED, OTHER = -1, -2
_MOST_COLORED_TRIALS = 7  # The eighth colour is a grey.


class Style(NamedTuple):
    """The options of `plot`."""

    x: str = "step"
    smooth: int = 1
    log_y: bool = False
    over: Sequence[str] = ()

    @property
    def x_label(self) -> str:
        return "global step" if self.x == "step" else self.x

    @property
    def remarks(self) -> list[str]:
        """What a reader of the picture has to know about its curves."""
        remarks = [f"smoothed over {self.smooth:,} points"] * (self.smooth > 1)
        return remarks + [f"mean ± standard deviation over {', '.join(self.over)}"] * bool(
            self.over
        )

    def tracing(self, wanted: Callable[[str], bool]) -> Tracing:
        return Tracing(wanted, self.x, self.smooth, whole=bool(self.over))


PLAIN = Style()


class Line(NamedTuple):
    """`style` numbers its look, which is the same for one run in every panel.

    A mean over runs has `bands`, of which the first holds its `points`.
    """

    label: str
    style: int
    points: Points
    bands: Sequence[Band] = ()
    #: How many runs the label promises.
    runs: int = 1

    @property
    def stretches(self) -> list[Points]:
        return [band.mean for band in self.bands] or [self.points]


class Panel(NamedTuple):
    """`keys` share an axis, and the first gives it its unit."""

    keys: list[str]
    lines: list[Line]
    style: Style = PLAIN

    @property
    def title(self) -> str:
        return ", ".join(self.keys)

    @property
    def is_log(self) -> bool:
        """A panel with nothing above zero stays linear, since it would be empty."""
        return self.style.log_y and any((p.values > 0).any() for p in self.stretches)

    @property
    def stretches(self) -> list[Points]:
        return [points for line in self.lines for points in line.stretches]


class Plot(NamedTuple):
    """With `by_run`, a look stands for a run or group in all panels. `notes` are for the user."""

    panels: list[Panel]
    by_run: bool
    notes: list[str]


def wanted(keys: Sequence[str] | None) -> Callable[[str], bool]:
    """Which curves to keep while reading. All, without `keys`."""
    return lambda key: not keys or key in keys


def _is_usual(key: str) -> bool:
    """A guess, before the logs are read, at what will be drawn."""
    return is_headline(key) and key not in AXIS_KEYS.values()


def load_plot(paths: Sequence[Folder], keys: Sequence[str] | None, style: Style) -> Plot:
    traced = wanted(keys) if keys else _is_usual
    runs = load_runs(paths, curves=style.tracing(traced))
    available = curve_keys(runs)
    chosen = headlines(numeric_keys(runs))
    if keys and available:
        chosen = checked(keys, available, "curve")
    if not all(map(traced, chosen)):
        return load_plot(paths, chosen, style)
    if not chosen:
        folders = ", ".join(str(run.directory) for run in runs[:3])
        raise ValueError(f"There is nothing to plot: no number has been logged in {folders} yet.")
    groups, doubts = grouped(runs, style.over)
    plot = plot_of(runs, chosen, style, groups)
    if not plot.panels:
        raise ValueError(f"No row has both {listing(chosen)} and the axis {style.x}.")
    return plot._replace(notes=doubts + plot.notes)


def plot_of(
    runs: Sequence[Run], keys: Sequence[str], style: Style, groups: Sequence[Group] | None
) -> Plot:
    _check_axis(runs, style.x)
    panels = arrange(runs, keys, style, groups)
    notes = []
    if style.log_y and (
        low := [p.title for p in panels if any((s.values <= 0).any() for s in p.stretches)]
    ):
        notes.append(f"A log axis cannot show the values of zero or less in: {listing(low)}.")
    return Plot(panels, len(runs) > 1 or bool(groups), notes)


def _check_axis(runs: Sequence[Run], axis: str) -> None:
    lacking = [
        run.label for run in runs if run.history.last and run.curves and not run.curves.has_axis
    ]
    if lacking:
        why = {
            "epoch": "no epoch has ended there",
            "tokens": "the loop recorded no tokens, or an older version wrote the log",
            "samples": "the loop showed no batch sizes, or an older version wrote the log",
            "seconds": "an older version wrote the log",
        }[axis]
        column = f" ({AXIS_KEYS[axis]})" if axis in AXIS_KEYS else ""
        raise ValueError(
            f"The axis {axis}{column} is missing in {listing(lacking, 5)}: {why}. "
            "Plot against step, which every run has."
        )


def arrange(
    runs: Sequence[Run],
    keys: Sequence[str],
    style: Style = PLAIN,
    groups: Sequence[Group] | None = None,
) -> list[Panel]:
    """A panel for each key. One run alone has a value and its validation in the same panel."""
    if groups:
        panels = [([key], [_mean(g, i, key) for i, g in enumerate(groups)]) for key in keys]
    elif len(runs) > 1:
        looks = _looks(runs)
        panels = [([key], [_one(run, *looks[run], key) for run in runs]) for key in keys]
    else:
        paired = {_VALIDATION + key for key in keys if not key.startswith(_VALIDATION)} & {*keys}
        pairs = [
            [key, _VALIDATION + key] if _VALIDATION + key in paired else [key]
            for key in keys
            if key not in paired
        ]
        panels = [(pair, [_one(runs[0], k, i, k) for i, k in enumerate(pair)]) for pair in pairs]
    return [Panel(names, list(filter(None, each)), style) for names, each in panels if any(each)]


def _looks(runs: Sequence[Run]) -> dict[Run, tuple[str, int]]:
    """Each run's label and style. Of a search's trials only the best few are told apart."""
    pruned = [run for run in runs if run.status == "pruned"]
    named, others = [run for run in runs if run.status != "pruned"], []
    if len(named) > _MOST_COLORED_TRIALS + 1 and (scores := scores_of(runs)):
        places = {trial.label: place for place, trial in enumerate(scores.ranked)}
        named.sort(key=lambda run: places.get(run.label, len(places)))
        named, others = named[:_MOST_COLORED_TRIALS], named[_MOST_COLORED_TRIALS:]
    return {
        **{run: (run.label, style) for style, run in enumerate(named)},
        **dict.fromkeys(others, (f"{len(others):,} other trials", OTHER)),
        **dict.fromkeys(pruned, (f"{len(pruned):,} pruned", PRUNED)),
    }


def _one(run: Run, label: str, style: int, key: str) -> Line | None:
    points = run.curves.get(key) if run.curves else None
    return None if points is None else Line(label, style, points)


def _mean(group: Group, style: int, key: str) -> Line | None:
    curves = [line.points for run in group.runs if (line := _one(run, "", style, key))]
    if not curves:
        return None
    found, count = bands(curves), len(group.runs)
    return Line(f"{group.label} (n={count})", style, found[0].mean, found, count)


def shared_legend(panels: Sequence[Panel]) -> dict[int, str]:
    """The label of each style, where styles stand for runs."""
    labels = {line.style: line.label for panel in panels for line in panel.lines}
    return dict(sorted(labels.items(), key=lambda item: (item[0] < 0, item[0])))


def x_range(panels: Sequence[Panel]) -> tuple[float, float]:
    """One range for all panels, so that they line up."""
    ends = np.array([points.x[[0, -1]] for panel in panels for points in panel.stretches])
    low, high = float(ends.min()), float(ends.max())
    return (low, high) if low < high else (max(low - 1, 0), high + 1)
