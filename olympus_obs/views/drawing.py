"""Curves as matplotlib figures, made without pyplot and its global state."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..problems import require
from ..runs.curves import Array, Points
from ..runs.formatting import format_value
from .console import shorten
from .panels import OTHER, PRUNED, Line, Panel, shared_legend, x_range

require("matplotlib", "plot")

from matplotlib.axes import Axes  # noqa: E402
from matplotlib.colors import TABLEAU_COLORS, to_hex  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.legend import Legend  # noqa: E402
from matplotlib.lines import Line2D  # noqa: E402
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, ScalarFormatter  # noqa: E402

_COLORS = [to_hex(color) for color in TABLEAU_COLORS.values()]
_DASHES = ("solid", "dashed", "dotted")
_STYLES = len(_COLORS) * len(_DASHES)
_MUTED = {PRUNED: ("#9a9a9a", "dashed"), OTHER: ("#b9cbdd", "solid")}
_PANEL_INCHES = (5.0, 3.3)
_FEW_POINTS = 40
# The share of the axis that a label such as n=10 takes.
_COUNT_WIDTH = 0.08
# A name with two dollar signs is not mathematics.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


class RunsFigure(Figure):
    """A figure that a notebook displays even if pyplot, which sets that up, was never used."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=100)


def render(figure: Figure, form: str, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=form, dpi=dpi)
    return buffer.getvalue()


def data_address(content: bytes, form: str) -> str:
    """For the `src` of a picture that is part of its page."""
    return f"data:image/{form};base64,{base64.b64encode(content).decode()}"


def svg_address(figure: Figure) -> str:
    return data_address(render(figure, "svg"), "svg+xml")


class Picture(NamedTuple):
    """A figure of the page. `legend` gives the label of each style that its title explains."""

    title: str
    caption: str
    address: str
    legend: Mapping[int, str] = {}


def blank_axes() -> Axes:
    """For a page, which sets titles and legends in its own type."""
    axes = Figure(figsize=_PANEL_INCHES, layout="constrained").add_subplot()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def picture_of(axes: Axes, title: str, caption: str) -> Picture:
    assert isinstance(axes.figure, Figure)
    return Picture(title, caption, svg_address(axes.figure))


def look(style: int) -> dict[str, Any]:
    """A colour and a kind of line, under names that CSS knows too."""
    dashes, color = divmod(style % _STYLES, len(_COLORS))
    pair = _MUTED.get(style, (_COLORS[color], _DASHES[dashes]))
    return dict(zip(("color", "linestyle"), pair, strict=True))


def grid_figure(panels: Sequence[Panel], *, by_run: bool) -> Figure:
    """All the panels. With `by_run`, one legend below them names the runs."""
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    width = max(_PANEL_INCHES[0] * columns, 7)
    labels = dict(list(shared_legend(panels).items())[:_STYLES]) if by_run else {}
    longest = max((len(shorten(label, 60)) for label in labels.values()), default=0)
    legend_columns = max(int(width / (0.8 + 0.09 * longest)), 1)
    height = max(_PANEL_INCHES[1] * rows, 4) + 0.22 * math.ceil(len(labels) / legend_columns)
    figure = RunsFigure(figsize=(width, height), layout="constrained")
    span = x_range(panels)
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw(axes, panel, span)
        axes.set_title(shorten(panel.keys[0], 44), **VERBATIM)
        if len(panel.keys) > 1:
            names = shared_legend([panel])
            _name(axes.legend(*_entries(names), frameon=False), names)
    if remarks := panels[0].style.remarks:
        figure.suptitle(shorten("; ".join(remarks), 90), size="medium", color="0.35", **VERBATIM)
    if labels:
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": legend_columns}
        _name(figure.legend(*_entries(labels), frameon=False, **place), labels)
    return figure


def panel_picture(panel: Panel, span: tuple[float, float], caption: str) -> Picture:
    _draw(axes := blank_axes(), panel, span)
    legend = shared_legend([panel]) if len(panel.keys) > 1 else {}
    return picture_of(axes, panel.title, caption)._replace(legend=legend)


def _entries(labels: Mapping[int, str]) -> tuple[list[Line2D], list[str]]:
    # Some versions drop a label that starts with an underscore, so `_name` sets the text after.
    return [Line2D([], [], **look(style)) for style in labels], ["-"] * len(labels)


def _name(legend: Legend, labels: Mapping[int, str]) -> None:
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set(text=shorten(label, 60), **VERBATIM)


def _draw(axes: Axes, panel: Panel, span: tuple[float, float]) -> None:
    if panel.is_log:
        axes.set_yscale("log", nonpositive="mask")
    for line in sorted(panel.lines, key=lambda line: line.style >= 0):  # Muted ones go below.
        _draw_line(axes, line, line.points)
    for line in panel.lines:
        _draw_bands(axes, line, panel.is_log)
        _count_runs(axes, line, (span[1] - span[0]) * _COUNT_WIDTH)
    _keep_named_lines_in_view(axes, panel)
    margin = (span[1] - span[0]) * 0.03
    axes.set_xlim(span[0] - margin, span[1] + margin)
    marked = any(len(points.x_not_finite()) for points in panel.stretches)
    axes.set_xlabel(panel.style.x_label + " (x marks NaN or infinity)" * marked)
    whole = panel.style.x != "seconds"
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole, steps=[1, 2, 5, 10]))
    if span[1] >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    label_numbers(axes, panel.keys[0])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _keep_named_lines_in_view(axes: Axes, panel: Panel) -> None:
    """A muted trial that diverged leaves the panel, and does not flatten the best ones."""
    named = [line.points.finite().values for line in panel.lines if line.style >= 0]
    if named and len(named) < len(panel.lines) and not panel.is_log:
        values = np.concatenate(named)
        if len(values) and (reach := 2 * np.ptp(values)):
            low, high = axes.dataLim.intervaly
            low, high = max(low, values.min() - reach), min(high, values.max() + reach)
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)


def _draw_line(axes: Axes, line: Line, points: Points, alpha: float = 1) -> None:
    (x, values), style = points.finite(), line.style
    few = sum(len(each.finite().x) for each in line.stretches) <= _FEW_POINTS
    marker = "o" if few else ""
    axes.plot(x, values, marker=marker, markersize=3.5, linewidth=1.2, alpha=alpha, **look(style))
    if len(marked := points.x_not_finite()):
        top = {"transform": axes.get_xaxis_transform(), "color": look(style)["color"]}
        axes.plot(marked, [0.98] * len(marked), "x", markersize=5, scaley=False, **top)


def _draw_bands(axes: Axes, line: Line, is_log: bool) -> None:
    """Where runs have ended, the mean of the others goes on fainter."""
    color = look(line.style)["color"]
    for number, band in enumerate(line.bands):
        (x, mean), alpha = band.mean, 0.45 if number else 1
        if number:
            _draw_line(axes, line, band.mean, alpha)
        if band.runs > 1:
            low = mean - band.std
            if is_log:  # The band may reach below zero, where the axis does not.
                low = np.where(low > 0, low, np.min(mean, initial=np.inf, where=mean > 0) / 2)
            axes.fill_between(x, low, mean + band.std, color=color, alpha=0.2 * alpha, linewidth=0)


def _count_runs(axes: Axes, line: Line, room: float) -> None:
    """Labels each stretch that lacks some runs, the longest first, where there is room."""
    partial = [(band.mean.finite(), band.runs) for band in line.bands if band.runs < line.runs]
    partial = [(points, runs) for points, runs in partial if len(points.x)]
    above: dict[str, Any] = {"xytext": (0, 5), "textcoords": "offset points", "ha": "center"}
    taken: list[float] = []
    for points, runs in sorted(partial, key=lambda each: each[0].x[0] - each[0].x[-1]):
        x = (points.x[0] + points.x[-1]) / 2
        if all(abs(x - other) > room for other in taken):
            taken.append(x)
            place, color = (x, float(np.interp(x, *points))), look(line.style)["color"]
            axes.annotate(f"n={runs}", place, color=color, size="small", **above)


class _PlainLogFormatter(LogFormatter):
    """Labels the ticks that matplotlib would, as 0.2 in place of 2e-01."""

    def __init__(self, key: str) -> None:
        super().__init__(minor_thresholds=(2, 0.7))
        self._key = key

    def __call__(self, x: float, pos: int | None = None) -> str:
        if not super().__call__(x, pos):
            return ""
        return format_value(self._key, float(x)) if _has_unit(self._key) else f"{x:g}"


def _has_unit(key: str) -> bool:
    """Whether it is a time or a size."""
    return format_value(key, 1) != "1"


def label_numbers(axes: Axes, key: str) -> None:
    """Sets the ticks of the vertical axis, which shows the value `key`."""
    is_log = axes.get_yscale() == "log"
    low, high = axes.get_ylim()
    if is_log and high > 10 * low:
        axes.yaxis.set_major_formatter(_PlainLogFormatter(key))
        axes.yaxis.set_minor_formatter(_PlainLogFormatter(key))
        axes.grid(axis="y", which="minor", alpha=0.15)
        return
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    if is_log:  # Within a factor of ten, its own ticks would be few, and none from 1 to 2.
        axes.yaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
    elif key.endswith("_bytes"):  # Or a few bytes more would fill the panel, with one label.
        axes.set_ylim(0, high * 1.05)
    if _has_unit(key):
        axes.yaxis.set_major_formatter(
            lambda value, _: format_value(key, float(value)) if value >= 0 else ""
        )


def histogram_figure(histograms: Sequence[tuple[str, Array, Array]]) -> Figure:
    """A ridge for each label, edges and counts, from the top down, all of one height."""
    figure = Figure(figsize=(_PANEL_INCHES[0], 4.2), layout="constrained")
    axes = figure.add_subplot()
    for number, (_, edges, counts) in enumerate(histograms):
        heights = 0.95 * counts / max(counts.max(), 1) - number
        color = _COLORS[0]
        paint: dict[str, Any] = {"facecolor": f"{color}59", "edgecolor": color, "linewidth": 0.7}
        axes.stairs(heights, edges, baseline=-number, fill=True, **paint)
    axes.set_yticks(-np.arange(len(histograms)), [each[0] for each in histograms], size="small")
    axes.set_ylabel("global step")
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure
