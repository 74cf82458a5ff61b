"""A batch of rows seen by column, so that long logs are gone through at the speed of C loops."""

from __future__ import annotations

from collections import defaultdict
from itertools import compress, repeat
from typing import Any

from .rows import POSITION_KEYS, PROGRESS_KEYS, Row

#: How far the run had come at a row, by what a plot calls it.
AXIS_KEYS = dict(zip(("samples", "tokens", "seconds"), PROGRESS_KEYS, strict=True))
AXES = ("step", "epoch", *AXIS_KEYS)

_NUMBERS = frozenset((int, float))


def is_number(value: object) -> bool:
    """True and False are not."""
    return type(value) in _NUMBERS


class Columns:
    """Rows of one kind, which mostly have the same keys."""

    def __init__(self, kind: str, rows: list[Row]) -> None:
        self.kind = kind
        self.of_steps = kind == "step"
        self.rows = rows
        merged = rows[0].copy()
        if len(set().union(*rows)) > len(merged):
            for row in rows:
                merged.update(row)
        self.keys = [key for key in merged if key not in POSITION_KEYS]
        self._numbers: dict[str, tuple[list[Row], list[float]]] = {}

    def numbers(self, key: str) -> tuple[list[Row], list[float]]:
        """The rows that hold a number under `key`, and those numbers."""
        if key not in self._numbers:
            rows = self.rows
            values: list[Any] = list(map(dict.get, rows, repeat(key)))
            if not _NUMBERS.issuperset(map(type, values)):
                kept = list(map(_NUMBERS.__contains__, map(type, values)))
                rows, values = list(compress(rows, kept)), list(compress(values, kept))
            self._numbers[key] = rows, values
        return self._numbers[key]


def by_kind(rows: list[Row]) -> list[Columns]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row["kind"]].append(row)
    return [Columns(kind, group) for kind, group in groups.items()]
