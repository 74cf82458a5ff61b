"""Count, mean and squared deviations, exact for data far from zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from .accumulator import Reduction
from .scalars import widened
from .stage import check_shapes


class Moments(Reduction):
    """For each column of the rows added, `read()` gives `(count, mean, squared deviations)`.

    Example:
        moments = Moments()
        moments.add(torch.tensor([1.0, 3.0]))
        count, mean, squares = moments.read()  # The variance is squares / count.
    """

    def __init__(self) -> None:
        self.host = ()

    def add(self, rows: Any) -> None:
        """`rows` is a tensor or an array with the samples in its first dimension, or a number."""
        rows = widened(rows)
        if not len(rows := rows if rows.ndim else rows.reshape(1)):
            return
        # Measured from the first row, a constant column has no deviation at all.
        shifted = rows - rows[0]
        centre = shifted.mean(0)
        self.fold(_with, len(rows), rows[0] + centre, ((shifted - centre) ** 2).sum(0))

    def combined(self, first: Any, second: Any) -> Any:
        return _with(first, *second) if second else first


def _with(moments: tuple[Any, ...], count: int, mean: Any, squares: Any) -> tuple[Any, ...]:
    """Chan's rule."""
    if not moments:
        return count, mean, squares
    before, old_mean, old_squares = moments
    check_shapes("Moments", np.shape(old_mean), np.shape(mean))
    gap, share = mean - old_mean, count / (before + count)
    squares = old_squares + squares + gap * gap * (before * share)
    return before + count, old_mean + gap * share, squares
