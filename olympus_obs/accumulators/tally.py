"""Counting how often each of a range of codes occurs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from .accumulator import Accumulator
from .stage import Array, Stage, place_of

_WORTH_COUNTING = 4096


class Tally(Accumulator):
    """Counts of the codes 0 to `size` - 1. The code `size` is accepted, and not counted.

    Codes wait until they would outweigh the table. A batch then costs the same for 50,000 classes
    as for ten, and a window of single batches holds no table for each.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._codes = Stage()
        self._tables = Stage()  # Rows whose sum is the table: one for each place.

    def add(self, codes: Any, counted: Any = None) -> None:
        """Takes over int64 `codes`, of which only the `counted` ones count."""
        if counted is not None:  # Picking them out would wait for a device.
            where: Any = torch.where if isinstance(codes, torch.Tensor) else np.where
            codes = where(counted, codes, self._size)
        self._codes.add(codes.reshape(-1))
        self._count_if_full()

    def merge(self, other: Self) -> None:
        self._codes.extend(other._codes)
        self._tables.extend(other._tables)
        self._count_if_full()

    def _count_if_full(self) -> None:
        if self._codes.rows > max(self._size, _WORTH_COUNTING) or self._tables.rows > 2:
            self._count()

    def _count(self) -> None:
        tables = self._tables.chunks
        for codes in self._codes.runs():
            if isinstance(codes, torch.Tensor):  # torch.bincount reads the largest code back.
                table = codes.new_zeros(self._size + 1).scatter_add(
                    0, codes, torch.ones_like(codes)
                )
                tables.append(table[None])
            else:
                tables.append(np.bincount(codes, minlength=self._size + 1)[None])
        self._codes, self._tables = Stage(), Stage()
        for place in dict.fromkeys(map(place_of, tables)):
            first, *others = (table for table in tables if place_of(table) == place)
            self._tables.add(sum(others, first))

    def counts(self) -> Array:
        self._count()
        counts: Array = self._table() + np.zeros(self._size + 1, np.int64)
        return counts[:-1]

    def _table(self) -> Any:
        return self._tables.read().sum(0) if self._tables.rows else 0

    def state_dict(self) -> dict[str, Any]:
        waiting = self._codes.rows
        codes, table = {"host": [self._codes.read()] if waiting else []}, {"host": self._table()}
        return {"codes": codes, "size": self._size, "table": table, "waiting": waiting}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] != self._size:
            raise ValueError("the saved counts are for another number of classes")
        for codes in state["codes"]["host"]:
            self._codes.add(codes)
        if isinstance(table := state["table"]["host"], np.ndarray):
            self._tables.add(table.astype(np.int64)[None])
