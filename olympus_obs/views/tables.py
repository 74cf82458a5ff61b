"""Plain tables of trials and of costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..runs.formatting import format_duration, printable


def table(rows: Sequence[Sequence[str]], headers: Sequence[str], style: str = "simple") -> str:
    """The first column to the left, the others to the right."""
    from tabulate import tabulate

    align = ("left", *["right"] * (len(headers) - 1)) if rows else None
    return str(tabulate(rows, headers, style, disable_numparse=True, colalign=align))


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
