"""Curves as matplotlib figures, made without pyplot and its global state."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..problems import require
from ..runs.formatting import format_value
from .console import shorten
from .panels import Panel, shared_legend, step_range

require("matplotlib", "plot")

from matplotlib.axes import Axes  # noqa: E402
from matplotlib.colors import TABLEAU_COLORS, to_hex  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.legend import Legend  # noqa: E402
from matplotlib.lines import Line2D  # noqa: E402
from matplotlib.ticker import EngFormatter, MaxNLocator  # noqa: E402

_COLORS = [to_hex(color) for color in TABLEAU_COLORS.values()]
_DASHES = ("solid", "dashed", "dotted")
_STYLES = len(_COLORS) * len(_DASHES)
_PANEL_INCHES = (5.0, 3.3)
_FEW_POINTS = 40
# A name with two dollar signs is not mathematics.
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


class RunsFigure(Figure):
    """A figure that a notebook displays even if pyplot, which sets that up, was never used."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=100)


def render(figure: Figure, form: str, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=form, dpi=dpi)
    return buffer.getvalue()


def look(style: int) -> dict[str, Any]:
    """A colour and a kind of line, under names that CSS knows too."""
    dashes, color = divmod(style % _STYLES, len(_COLORS))
    return {"color": _COLORS[color], "linestyle": _DASHES[dashes]}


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
    span = step_range(panels)
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw(axes, panel, span)
        axes.set_title(shorten(panel.keys[0], 44), **_VERBATIM)
        if len(panel.keys) > 1:
            names = shared_legend([panel])
            _name(axes.legend(*_entries(names), frameon=False), names)
    if labels:
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": legend_columns}
        _name(figure.legend(*_entries(labels), frameon=False, **place), labels)
    return figure


def bare_figure(panel: Panel, span: tuple[float, float]) -> Figure:
    """One panel with no title or legend, for a page that sets them in its own type."""
    figure = Figure(figsize=_PANEL_INCHES, layout="constrained")
    _draw(figure.add_subplot(), panel, span)
    return figure


def _entries(labels: Mapping[int, str]) -> tuple[list[Line2D], list[str]]:
    # Some versions drop a label that starts with an underscore, so `_name` sets the text after.
    return [Line2D([], [], **look(style)) for style in labels], ["-"] * len(labels)


def _name(legend: Legend, labels: Mapping[int, str]) -> None:
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set(text=shorten(label, 60), **_VERBATIM)


def _draw(axes: Axes, panel: Panel, span: tuple[float, float]) -> None:
    any_not_finite = False
    for _, style, points in panel.series:
        steps, values = points.finite()
        marker = "o" if len(steps) <= _FEW_POINTS else ""
        axes.plot(steps, values, marker=marker, markersize=3.5, linewidth=1.2, **look(style))
        if len(marked := points.steps_not_finite()):
            any_not_finite = True
            top = {"transform": axes.get_xaxis_transform(), "color": look(style)["color"]}
            axes.plot(marked, [0.98] * len(marked), "x", markersize=5, scaley=False, **top)
    margin = (span[1] - span[0]) * 0.03
    axes.set_xlim(span[0] - margin, span[1] + margin)
    axes.set_xlabel("global step" + " (x marks NaN or infinity)" * any_not_finite)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    key = panel.keys[0]
    if format_value(key, 1) != "1":  # A time or a size, whose ticks should show the unit.
        axes.yaxis.set_major_formatter(
            lambda value, _: format_value(key, float(value)) if value >= 0 else ""
        )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
