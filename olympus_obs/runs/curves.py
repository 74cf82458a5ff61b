"""A log's values against the global step, thinned as they are read. Every spike stays."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import Columns
from .rows import Row

Array = NDArray[np.float64]

# About as many as a panel has columns of pixels, so thinning does not show.
BUCKETS = 1024
# The arithmetic of an axis overflows beyond this.
_LARGEST = 1e300


class Points(NamedTuple):
    """A curve, in order of steps. NaN stands for any value that is not finite."""

    steps: Array
    values: Array

    def finite(self) -> Points:
        kept = ~np.isnan(self.values)
        return Points(self.steps[kept], self.values[kept])

    def steps_not_finite(self) -> Array:
        return self.steps[np.isnan(self.values)]


def thin(points: Points, buckets: int) -> Points:
    """The ends, and the lowest point, highest point and first NaN of each stretch of steps.

    Stretches are a power of two long, so they nest: thinning again after more points have come
    keeps the extremes that thinning all of them at once would.
    """
    steps, values = points
    count = len(steps)
    if count <= 2 * buckets:
        return points
    width = 2.0 ** math.ceil(math.log2(max((steps[-1] - steps[0]) / buckets, 1)))
    starts = np.flatnonzero(np.diff(np.floor(steps / width), prepend=-np.inf))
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
    return Points(steps[mask], values[mask])


class _Curve:
    def __init__(self) -> None:
        self.count = 0
        self._pieces: list[Points] = []
        self._unthinned = 0

    def extend(self, piece: Points) -> None:
        self._pieces.append(piece)
        self.count += len(piece.steps)
        self._unthinned += len(piece.steps)
        if self._unthinned > 16 * BUCKETS:
            self.points()

    def points(self) -> Points:
        steps, values = (np.concatenate(arrays) for arrays in zip(*self._pieces, strict=True))
        values[np.abs(values) > _LARGEST] = np.nan
        order = np.argsort(steps, kind="stable")
        self._pieces = [thin(Points(steps[order], values[order]), BUCKETS)]
        self._unthinned = 0
        return self._pieces[0]


class Curves:
    """The curves of the keys that are `wanted`, in memory that does not grow with the log."""

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        self._wanted = wanted
        self._of_steps: dict[str, _Curve] = defaultdict(_Curve)
        self._of_others: dict[str, _Curve] = defaultdict(_Curve)

    def add(self, group: Columns) -> None:
        curves = self._of_steps if group.of_steps else self._of_others
        all_steps = _steps(group.rows)
        for key in filter(self._wanted, group.keys):
            rows, values = group.numbers(key)
            if values:
                steps = all_steps if rows is group.rows else _steps(rows)
                curves[key].extend(Points(steps, np.fromiter(values, np.float64, len(values))))

    def get(self, key: str) -> Points | None:
        """From the step rows or from the others, whichever are more: a mix would zigzag."""
        found = [curves[key] for curves in (self._of_others, self._of_steps) if key in curves]
        return max(found, key=lambda curve: curve.count).points() if found else None


def _steps(rows: list[Row]) -> Array:
    return np.fromiter(map(itemgetter("global_step"), rows), np.float64, len(rows))
