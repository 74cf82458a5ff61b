"""What a log comes to: last values, best values and the epoch table, in one pass."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .rows import POSITION_KEYS, Row

_NUMBERS = {int, float}


class Reading(NamedTuple):
    """A value, and where in the run it was logged."""

    value: Any
    global_step: int
    epoch: int


def is_number(value: object) -> bool:
    """True and False are not."""
    return type(value) in _NUMBERS


def numbers(rows: list[Row], key: str) -> tuple[list[Row], list[float]]:
    """The rows that hold a number under `key`, and those numbers."""
    values: list[Any] = [row.get(key) for row in rows]
    if _NUMBERS.issuperset(map(type, values)):
        return rows, values
    rows = [row for row in rows if type(row.get(key)) in _NUMBERS]
    return rows, [row[key] for row in rows]


def split_steps(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The step rows, and the epoch and result rows."""
    steps = [row for row in rows if row["kind"] == "step"]
    return steps, [] if len(steps) == len(rows) else [r for r in rows if r["kind"] != "step"]


def value_keys(rows: list[Row]) -> list[str]:
    """The names of the values in `rows`, in order of appearance."""
    merged: Row = {}
    for row in rows:
        merged.update(row)
    return [key for key in merged if key not in POSITION_KEYS]


class History:
    """A summary of the rows added so far, which keeps the newest `table_rows` of its table.

    `modes` gives "min" or "max" for each value that has a best.
    """

    def __init__(self, modes: Mapping[str, str], table_rows: int | None = None) -> None:
        self.global_step = 0
        self.epoch = 0
        self.last: dict[str, Reading] = {}
        self.table_length = 0
        self._modes = modes
        self._best_of_steps: dict[str, Reading | None] = {}
        self._best_of_others: dict[str, Reading | None] = {}
        self._table_rows = table_rows
        self._table: OrderedDict[tuple[int, int], Row] = OrderedDict()

    @property
    def best(self) -> dict[str, Reading]:
        """The best finite values. Step rows are noisy, so they count only if no others do."""
        merged = self._best_of_steps | self._best_of_others
        return {key: reading for key, reading in merged.items() if reading is not None}

    @property
    def table(self) -> list[Row]:
        """A row for each epoch, joined with its latest results; without epochs, for each result."""
        return list(self._table.values())

    def add(self, rows: list[Row]) -> None:
        self.global_step, self.epoch = rows[-1]["global_step"], rows[-1]["epoch"]
        keys = value_keys(rows)
        for key in keys:
            if row := next((row for row in reversed(rows) if row.get(key) is not None), None):
                self.last[key] = Reading(row[key], row["global_step"], row["epoch"])
        steps, others = split_steps(rows)
        for key in self._modes.keys() & keys:
            self._improve(self._best_of_others, key, others)
            if key not in self._best_of_others:
                self._improve(self._best_of_steps, key, steps)
        if self._table_rows != 0:
            self._join(others, [key for key in keys if key in self.last])

    def _improve(self, best: dict[str, Reading | None], key: str, rows: list[Row]) -> None:
        rows, values = numbers(rows, key)
        if not values:
            return
        pick = min if self._modes[key] == "min" else max
        value = pick(filter(math.isfinite, values), default=None)
        held = best.setdefault(key, None)
        if value is not None and (held is None or pick(held.value, value) != held.value):
            row = rows[values.index(value)]
            best[key] = Reading(value, row["global_step"], row["epoch"])

    def _join(self, rows: list[Row], keys: list[str]) -> None:
        # A confusion matrix for every epoch would fit neither a cell nor the memory.
        left_out = ["kind", *(key for key in keys if isinstance(self.last[key].value, list))]
        for row in rows:
            place = (row["epoch"], 0 if row["epoch"] else row["global_step"])
            joined = self._table.get(place)
            if joined is None:
                joined = self._table[place] = {}
                self.table_length += 1
                if self._table_rows is not None and len(self._table) > self._table_rows:
                    self._table.popitem(last=False)
            joined.update(row)
            for key in left_out:
                joined.pop(key, None)
