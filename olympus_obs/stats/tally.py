"""Counting how often each of a range of codes occurs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from .accumulator import Accumulator, Array, Leaf
from .samples import Samples
from .scalars import Total

_WORTH_COUNTING = 4096


class Tally(Accumulator):
    """Counts of the codes 0 to `size` - 1. The code `size` is accepted, and not counted.

    Codes wait in a list until they would outweigh the table. A batch then costs the same for
    50,000 classes as for ten, and a window of single batches holds no table for each.
    """

    __slots__ = ("codes", "size", "table", "waiting")

    def __init__(self, size: int) -> None:
        self.size = size
        self.table = Total()
        self.codes = Samples()
        self.waiting = 0

    def add(self, codes: Array | torch.Tensor) -> None:
        """Takes over `codes`, a vector of int64."""
        self.codes.add(codes)
        self._added(codes.shape[0])

    def only(self, codes: Any, counted: Any) -> Any:
        """`codes` with those not `counted` voided. Picking them out would wait for a device."""
        where: Any = torch.where if isinstance(codes, torch.Tensor) else np.where
        return where(counted, codes, self.size)

    def merge(self, other: Self) -> None:
        if other.waiting:
            self.codes.merge(other.codes)
            self._added(other.waiting)
        if other.table.remote or isinstance(other.table.host, np.ndarray):
            self.table.merge(other.table)

    def _added(self, count: int) -> None:
        self.waiting += count
        if self.waiting > self.size and self.waiting > _WORTH_COUNTING:
            self._count()

    def _count(self) -> None:
        if self.codes.host:
            self.table.add(np.bincount(np.concatenate(self.codes.host), minlength=self.size + 1))
        if self.codes.remote:
            # torch.bincount reads the largest code back; scatter_add does not.
            codes = torch.cat(self.codes.remote)
            table = codes.new_zeros(self.size + 1)
            self.table.add(table.scatter_add(0, codes, torch.ones_like(codes)))
        self.codes = Samples()
        self.waiting = 0

    def counts(self) -> Array:
        self.codes.read()
        self._count()
        table: Array = np.zeros(self.size + 1, np.int64) + self.table.read()
        return table[:-1].astype(np.int64, copy=False)

    def leaves(self) -> Iterator[Leaf]:
        yield self.table
        yield self.codes

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] != self.size:
            raise ValueError("the saved counts are for another number of classes")
        super().load_state_dict(state)
