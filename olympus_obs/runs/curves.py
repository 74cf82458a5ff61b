"""A log's values against an axis, smoothed and thinned as they are read; and means of runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .columns import AXIS_KEYS, Columns, is_number
from .rows import Row

Array = NDArray[np.float64]

# About as many as a panel has columns of pixels, so thinning does not show.
BUCKETS = 1024
# The arithmetic of an axis overflows beyond this.
_LARGEST = 1e300


class Points(NamedTuple):
    """A curve, in order of x. NaN stands for any value that is not finite."""

    x: Array
    values: Array

    def finite(self) -> Points:
        kept = ~np.isnan(self.values)
        return Points(self.x[kept], self.values[kept])

    def x_not_finite(self) -> Array:
        return self.x[np.isnan(self.values)]


def thin(points: Points, buckets: int) -> Points:
    """The ends, and the lowest point, highest point and first NaN of each stretch of x.

    Stretches are a power of two long, so they nest: thinning again after more points have come
    keeps the extremes that thinning all of them at once would.
    """
    x, values = points
    count = len(x)
    if count <= 2 * buckets:
        return points
    width = 2.0 ** math.ceil(math.log2((x[-1] - x[0]) / buckets or 1))
    starts = np.flatnonzero(np.diff(np.floor(x / width), prepend=-np.inf))
    sizes = np.diff(starts, append=count)
    kept = [np.array([0, count - 1])]
    for wanted in (
        values == np.repeat(np.fmin.reduceat(values, starts), sizes),
        values == np.repeat(np.fmax.reduceat(values, starts), sizes),
        np.isnan(values),
    ):
        kept.append(np.minimum.reduceat(np.where(wanted, np.arange(count), count - 1), starts))
    mask = np.zeros(count, dtype=bool)
    mask[np.concatenate(kept)] = True
    return Points(x[mask], values[mask])


class Tracing(NamedTuple):
    """Which curves to keep, and how."""

    wanted: Callable[[str], bool]
    #: "step", "epoch", or one of `AXIS_KEYS`.
    axis: str = "step"
    #: Each point becomes the mean of so many, itself and those before it.
    smooth: int = 1
    #: A mean over runs needs every point: thinning keeps the extremes, which would bend it.
    whole: bool = False


class _Curve:
    def __init__(self, tracing: Tracing) -> None:
        self.count = 0
        self._tracing = tracing
        self._pieces: list[Points] = []
        self._unthinned = 0
        self._recent: Array = np.empty(0)

    def extend(self, x: Array, values: Array) -> None:
        values[np.abs(values) > _LARGEST] = np.nan
        if (window := self._tracing.smooth) > 1:
            joined = np.concatenate([self._recent, values])
            values, self._recent = _trailing_means(joined, len(x), window), joined[1 - window :]
        self._pieces.append(Points(x, values))
        self.count += len(x)
        self._unthinned += len(x)
        if self._unthinned > 16 * BUCKETS and not self._tracing.whole:
            self.points()

    def points(self) -> Points:
        x, values = (np.concatenate(arrays) for arrays in zip(*self._pieces, strict=True))
        order = np.argsort(x, kind="stable")
        points = Points(x[order], values[order])
        self._pieces = [points if self._tracing.whole else thin(points, BUCKETS)]
        self._unthinned = 0
        return self._pieces[0]


def _trailing_means(values: Array, count: int, window: int) -> Array:
    """For the last `count` values. A NaN stays where it is, and is left out of later means."""
    finite = ~np.isnan(values)
    window = min(window, len(values))
    padded = np.pad([np.where(finite, values, 0), finite], ((0, 0), (window - 1, 0)))
    # Each window is summed by itself: a running sum would never recover from one huge value.
    totals, sizes = sliding_window_view(padded, window, axis=1)[:, -count:].sum(2)
    return np.where(finite[-count:], totals / np.maximum(sizes, 1), np.nan)


class Curves:
    """A run's curves. Unless they are kept whole, their memory does not grow with the log."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._of_steps: dict[str, _Curve] = defaultdict(lambda: _Curve(tracing))
        self._of_others: dict[str, _Curve] = defaultdict(lambda: _Curve(tracing))
        self._epoch_ends: dict[int, int] = {}
        self._finished_epochs = 0
        self._has_counted = False

    @property
    def has_axis(self) -> bool:
        if self._tracing.axis == "epoch":
            return bool(self._finished_epochs)
        return self._tracing.axis == "step" or self._has_counted

    def add(self, group: Columns) -> None:
        curves = self._of_steps if group.of_steps else self._of_others
        if self._tracing.axis == "epoch":
            self._note_epochs(group)
        all_x = self._positions(group.rows)
        for key in filter(self._tracing.wanted, group.keys):
            rows, values = group.numbers(key)
            x = all_x if rows is group.rows else self._positions(rows)
            if (placed := np.isfinite(x)).any():
                curves[key].extend(x[placed], np.fromiter(values, np.float64, len(values))[placed])

    def get(self, key: str) -> Points | None:
        """From the step rows or from the others, whichever are more: a mix would zigzag."""
        found = [curves[key] for curves in (self._of_others, self._of_steps) if key in curves]
        if not found or not self.has_axis:
            return None
        points = max(found, key=lambda curve: curve.count).points()
        return self._in_epochs(points) if self._tracing.axis == "epoch" else points

    def _positions(self, rows: list[Row]) -> Array:
        """NaN for a row that lacks the axis. Epochs stay steps until their lengths are known."""
        if self._tracing.axis in AXIS_KEYS:
            found = map(dict.get, rows, repeat(AXIS_KEYS[self._tracing.axis]))
            x = np.fromiter((v if is_number(v) else np.nan for v in found), np.float64, len(rows))
            self._has_counted |= bool((x > 0).any())
            return x
        steps = np.fromiter(map(itemgetter("global_step"), rows), np.float64, len(rows))
        if self._tracing.axis == "epoch" and rows and not steps[-1] and rows[0]["kind"] != "step":
            # A loop without batches takes no steps. Its epochs are negated to tell them apart.
            return -np.fromiter(map(itemgetter("epoch"), rows), np.float64, len(rows))
        return steps

    def _note_epochs(self, group: Columns) -> None:
        for epoch, step in dict(map(itemgetter("epoch", "global_step"), group.rows)).items():
            self._epoch_ends[epoch] = max(step, self._epoch_ends.get(epoch, 0))
        finished = group.rows[-1]["epoch"] - (group.kind != "epoch")
        self._finished_epochs = max(self._finished_epochs, finished)

    def _in_epochs(self, points: Points) -> Points:
        """Half way through the second epoch is 1.5."""
        ends = {0: 0} | {
            epoch: step
            for epoch, step in sorted(self._epoch_ends.items())
            if 0 < epoch <= self._finished_epochs
        }
        epochs, steps = list(ends), list(ends.values())
        if steps[-1]:  # The epoch under way is taken to be as long as the others were.
            epochs.append(epochs[-1] + 1)
            steps.append(max(steps[-1] + steps[-1] // epochs[-2], *self._epoch_ends.values()))
        x = np.where(points.x > 0, np.interp(points.x, steps, epochs), np.abs(points.x))
        order = np.argsort(x, kind="stable")
        return Points(x[order], points.values[order])


class Band(NamedTuple):
    """A stretch of a mean curve, with the same `runs` runs behind every point of it."""

    mean: Points
    std: Array
    runs: int


def bands(curves: Sequence[Points]) -> list[Band]:
    """From where most runs have begun, a band for each stretch between two runs' ends.

    A run counts by straight lines between its own points, so that its logging interval does not
    matter, and never beyond its ends. The mean jumps where a run ends, so stretches stay apart.
    """
    starts, ends = (np.array([curve.x[at] for curve in curves]) for at in (0, -1))
    grid = np.unique(np.concatenate([curve.x for curve in curves]))
    if len(grid) > 2 * BUCKETS:
        chosen = grid[np.linspace(0, len(grid) - 1, 2 * BUCKETS).astype(int)]
        first_failures = [curve.x_not_finite()[:1] for curve in curves]
        grid = np.unique(np.concatenate([chosen, starts, ends, *first_failures]))
    covered = (starts[:, None] <= grid) & (grid <= ends[:, None])
    begin = covered.sum(0).argmax()
    grid, covered = grid[begin:], covered[:, begin:]
    values = np.array([np.interp(grid, *curve) for curve in curves])

    cuts = np.flatnonzero((covered[:, 1:] != covered[:, :-1]).any(0)) + 1
    found = []
    for start, stop in zip([0, *cuts], [*cuts, len(grid)], strict=True):
        members = covered[:, start]
        if start and covered[members, start - 1].all():  # It takes over where the last one ended.
            start -= 1
        part = values[members, start:stop]
        with np.errstate(over="ignore"):
            std = part.std(0, ddof=1) if len(part) > 1 else np.zeros(stop - start)
        found.append(Band(Points(grid[start:stop], part.mean(0)), std, len(part)))
    return found
