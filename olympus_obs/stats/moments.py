"""Count, mean and squared deviations, exact for data far from zero."""

from __future__ import annotations

from typing import Any, Self

import torch

from .accumulator import Array, Leaf


def _combine(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    """Chan's rule, for NumPy arrays and tensors alike."""
    if not first or not second:
        return first or second
    (count_a, mean_a, squares_a), (count_b, mean_b, squares_b) = first, second
    count = count_a + count_b
    gap, share = mean_b - mean_a, count_b / count
    return count, mean_a + gap * share, squares_a + squares_b + gap * gap * (count_a * share)


class Moments(Leaf):
    """For each column of the rows added: `(count, mean, sum of squared deviations)`."""

    __slots__ = ()

    def __init__(self) -> None:
        self.host = ()
        self.remote = ()

    def add(self, rows: Array | torch.Tensor) -> None:
        # Measured from the first row, a constant column has no deviation at all.
        shifted: Any = rows - rows[0]
        centre = shifted.mean(0)
        mean, squares = rows[0] + centre, ((shifted - centre) ** 2).sum(0)
        if isinstance(rows, torch.Tensor):
            count = rows.new_full((), rows.shape[0])
            self.remote = _combine(self.remote, (count, mean, squares))
        else:
            self.host = _combine(self.host, (len(rows), mean, squares))

    def merge(self, other: Self) -> None:
        self.host = _combine(self.host, other.host)
        self.remote = _combine(self.remote, other.remote)

    def land(self, arrays: list[Array]) -> None:
        count, mean, squares = (array.astype("float64") for array in arrays)
        self.host = _combine(self.host, (count.item(), mean, squares))
