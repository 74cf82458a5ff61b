"""Values and costs as tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .formatting import format_duration, format_value, printable

_MOST_CLASSES = 30
_LARGEST_MATRIX = 12


def table(rows: Sequence[Sequence[str]], headers: Sequence[str], style: str = "simple") -> str:
    """The first column to the left, the others to the right."""
    from tabulate import tabulate

    align = ("left", *["right"] * (len(headers) - 1)) if rows else None
    return str(tabulate(rows, headers, style, disable_numparse=True, colalign=align))


def values_table(values: Mapping[str, Any], style: str = "simple") -> str:
    """One table of single values, one for each length of per-class lists, and each matrix."""
    rows = []
    per_class: dict[int, dict[str, list[Any]]] = {}
    matrices = []
    for name, value in values.items():
        size = len(value) if isinstance(value, list) else 0
        if size and all(isinstance(row, list) and len(row) == size for row in value):
            if size <= _LARGEST_MATRIX:
                matrices.append(_matrix(name, value, style))
            else:
                rows.append((printable(name), f"{size} x {size} matrix"))
        elif 0 < size <= _MOST_CLASSES and all(isinstance(v, int | float) for v in value):
            per_class.setdefault(size, {})[name] = value
        else:
            rows.append((printable(name), format_value(name, value)))
    tables = [table(rows, ("name", "value"), style)] if rows or not values else []
    for size, columns in per_class.items():
        lines = [
            [str(i), *(format_value(n, v[i]) for n, v in columns.items())] for i in range(size)
        ]
        tables.append(table(lines, ("class", *map(printable, columns)), style))
    return "\n\n".join(tables + matrices)


def _matrix(name: str, matrix: list[list[Any]], style: str) -> str:
    rows = [[str(i), *(format_value("", cell) for cell in row)] for i, row in enumerate(matrix)]
    return table(rows, (printable(name), *map(str, range(len(matrix)))), style)


def costs_table(costs: Mapping[str, Mapping[str, float]], wall: float, data: float | None) -> str:
    observing = sum(cost["seconds"] for cost in costs.values())
    parts: list[tuple[str, float, float]] = [] if data is None else [("waiting for data", data, 0)]
    parts.append(("training step", max(0.0, wall - observing - (data or 0)), 0))
    by_cost = sorted(costs.items(), key=lambda item: -item[1]["seconds"])
    parts += [(key, cost["seconds"], cost["calls"]) for key, cost in by_cost]
    rows = [
        (
            printable(name),
            format_duration(seconds),
            f"{seconds / wall:.1%}" if wall else "",
            f"{calls:,}" if calls else "",
            format_duration(seconds / calls) if calls else "",
        )
        for name, seconds, calls in (*parts, ("total", wall, 0))
    ]
    return table(rows, ("where", "time", "share", "calls", "each"))
