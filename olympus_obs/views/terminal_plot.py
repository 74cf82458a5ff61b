"""Curves in characters. plotext draws them; titles and legends, the user's text, are set here."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from textwrap import wrap

import numpy as np

from ..problems import require
from ..runs.curves import Array, Band, Points, thin
from ..runs.formatting import format_value, printable
from .console import shorten
from .panels import OTHER, PRUNED, Panel, shared_legend, x_range

MIN_HEIGHT = 9
_MAX_HEIGHT = 22
_MIN_WIDTH = 56
_GAP = "  "
_COLORS = (33, 208, 34, 160, 135, 37, 205, 142, 130, 245)  # Legible on black and on white.
_SYMBOLS = "⠒*o+#@%=~^"
_MUTED = {PRUNED: ",", OTHER: "."}
_NOT_FINITE = "!"
_BAND_EDGE = "·"
_MOST_COUNTS = 3


def columns_for(count: int, width: int) -> int:
    """How many of `count` panels go side by side, in rows as even as can be."""
    rows = math.ceil(count / max(width // _MIN_WIDTH, 1))
    return math.ceil(count / rows)


def draw(panels: Sequence[Panel], width: int, height: int, *, color: bool, by_run: bool) -> str:
    """The panels in a grid, within `height` lines if they can be. `by_run` adds a legend."""
    width = max(width, 24)
    legend = _legend(shared_legend(panels), width, color) if by_run else []
    if any(len(points.x_not_finite()) for panel in panels for points in panel.stretches):
        legend.append(f"{_NOT_FINITE} marks NaN or infinity")
    legend += [line for remark in _remarks(panels) for line in wrap(printable(remark), width)]
    columns = columns_for(len(panels), width)
    each_width = (width - len(_GAP) * (columns - 1)) // columns
    each_height = (height - len(legend)) // math.ceil(len(panels) / columns)
    each_height = min(max(each_height, MIN_HEIGHT), _MAX_HEIGHT)
    span = x_range(panels)
    drawn = [
        [
            _title(panel, each_width, color),
            *_curves(panel, span, each_width, each_height - 1, color),
        ]
        for panel in panels
    ]
    lines = [
        _GAP.join(parts).rstrip()
        for start in range(0, len(drawn), columns)
        for parts in zip_longest(*drawn[start : start + columns], fillvalue="")
    ]
    return "\n".join([*lines, *legend])


def _remarks(panels: Sequence[Panel]) -> list[str]:
    style = panels[0].style
    remarks = [f"against {style.x}"] * (style.x != "step") + ["log axis"] * style.log_y
    remarks += style.remarks
    lines = ["; ".join(remarks) + f", dotted ({_BAND_EDGE})" * bool(style.over)]
    titles: dict[str, list[str]] = defaultdict(list)
    for panel in panels:
        for line in panel.lines:
            fewer = [band for band in line.bands if band.runs < line.runs]
            if len(fewer) > _MOST_COUNTS:
                fewer = [fewer[0], fewer[len(fewer) // 2], fewer[-1]]
            ends = [(band.runs, round(float(band.mean.x[-1]), 2)) for band in fewer]
            if counts := [f"n={runs} until {style.x} {end:,.15g}" for runs, end in ends]:
                sentence = f"{line.label} goes on with {', '.join(counts)}"
                titles[sentence].append(panel.title)
    for sentence, names in titles.items():
        lines.append(f"{', '.join(names)}: " * (len(names) < len(panels)) + sentence)
    return lines


def _symbol(style: int, color: bool) -> str:
    """Colour tells curves apart as far as it goes, and symbols from there on."""
    index = style // len(_COLORS) if color else style
    return _MUTED.get(style) or _SYMBOLS[index % len(_SYMBOLS)]


def _color(style: int) -> int:
    return _COLORS[-1 if style in _MUTED else style % len(_COLORS)]


def _swatch(style: int, color: bool) -> str:
    symbol = _symbol(style, color) * 2
    return f"\x1b[38;5;{_color(style)}m{symbol}\x1b[0m" if color else symbol


def _title(panel: Panel, width: int, color: bool) -> str:
    if len(panel.keys) == 1:
        return shorten(panel.title, width).center(width)
    names = [shorten(key, width // 2 - 5) for key in panel.keys]
    spare = width - sum(len(name) + 3 for name in names) - 3
    text = "   ".join(f"{_swatch(style, color)} {name}" for style, name in enumerate(names))
    return " " * (spare // 2) + text + " " * (spare - spare // 2)


def _legend(labels: dict[int, str], width: int, color: bool) -> list[str]:
    names = {style: shorten(label, width - 3) for style, label in labels.items()}
    longest = max(map(len, names.values()))
    entries = [f"{_swatch(style, color)} {name:{longest}}" for style, name in names.items()]
    count = (width + 2) // (longest + 5)
    return ["  ".join(entries[i : i + count]).rstrip() for i in range(0, len(entries), count)]


def _curves(
    panel: Panel, span: tuple[float, float], width: int, height: int, color: bool
) -> list[str]:
    plotext = require("plotext", "plot")
    plotext.terminal.limit(False, False)
    figure = plotext.figure.clear().plot_size(width, height).theme("colorless")
    scale, unscale = (_log, math.exp) if panel.is_log else (np.asarray, float)
    lines = [(s.style, thin(points, 4 * width)) for s in panel.lines for points in s.stretches]
    edges = [
        (line.style, _dotted(band, sign, (span[1] - span[0]) * 3 / width))
        for line in panel.lines
        for band in line.bands
        for sign in (-1, 1)
        if band.runs > 1
    ]
    values = scale(np.concatenate([points.values for _, points in (*lines, *edges)]))
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)

    def add(points: Points, symbol: str, style: int, joined: bool) -> None:
        # plotext works in 32 bits, so it is given fractions of each axis.
        x = (points.x - span[0]) / (span[1] - span[0])
        pixel = plotext.pixel(_color(style))
        marker = plotext.marker("braille" if symbol == _SYMBOLS[0] else symbol, pixel)
        if len(x):
            signal = figure.signal(x.tolist(), points.values.tolist(), marker=marker)
            figure.draw(signal.lines(joined))

    def placed(points: Points) -> Points:
        kept = np.isfinite(y := scale(points.values))
        x, y = points.x[kept], y[kept]
        return Points(x, (y - low) / (high - low) if low < high else np.full(len(x), 0.5))

    for style, points in edges:
        add(placed(points), _BAND_EDGE, style, joined=False)
    for style, points in sorted(lines, key=lambda line: line[0] >= 0):  # Muted ones go below.
        add(placed(points), _symbol(style, color), style, joined=True)
    for style, points in lines:
        x = points.x_not_finite()
        add(Points(x, np.ones(len(x))), _NOT_FINITE, style, joined=False)

    ticks = _x_ticks(*span, width, whole=panel.style.x != "seconds")
    positions = [(tick - span[0]) / (span[1] - span[0]) for tick in ticks]
    figure.ruler("x").lim(0, 1).ticks(positions, [f"{tick:,.15g}" for tick in ticks])
    levels = _levels(height - 3) if low < high else [0.5]
    labels = [format_value(panel.keys[0], unscale(low + level * (high - low))) for level in levels]
    figure.ruler("y").lim(0, 1).ticks(levels, [f"{t if len(values) else 'NaN':>8}" for t in labels])
    text: str = figure.build().string(colorless=not color)
    return text.splitlines()


def _log(values: Array) -> Array:
    return np.log(np.where(values > 0, values, np.nan))


def _dotted(band: Band, sign: int, gap: float) -> Points:
    """One edge of the band, as points that are `gap` apart."""
    x = np.arange(band.mean.x[0], band.mean.x[-1] + gap / 1000, gap)
    return Points(x, np.interp(x, band.mean.x, band.mean.values + sign * band.std))


def _levels(rows: int) -> list[float]:
    """Fractions of the height that fall on the middle of a row, so that labels are exact."""
    parts = 2 if rows < 9 else 4
    return [round(part * (rows - 1) / parts) / (rows - 1) for part in range(parts + 1)]


def _x_ticks(low: float, high: float, width: int, whole: bool) -> list[float]:
    """Round numbers, as many as have room for their labels."""
    room = max((width - 10) // (len(f"{high:,.0f}") + 6), 2)
    least = max((high - low) / room, whole and high - low >= 1)
    unit = 10 ** math.floor(math.log10(least))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return [n * stride for n in range(math.ceil(low / stride), math.floor(high / stride) + 1)]
