"""The mean and deviation of several runs' curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runs.curves import BUCKETS, Array, Points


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
