"""One HTML page with curves, tables, parameters and media, which needs no other file."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

from ..problems import require
from ..runs.formatting import printable
from ..runs.run import Run
from . import summary
from .comparison import Comparison
from .drawing import bare_figure, look, svg_address
from .gallery import galleries, media_keys
from .keys import checked, curve_keys, grouped, numeric_keys
from .panels import Style, plot_of, shared_legend, x_range

TABLE_ROWS = 1000
MAX_PANELS = 24


def build_page(
    runs: Sequence[Run],
    keys: Sequence[str] | None,
    sort: str | None,
    title: str | None,
    style: Style,
) -> tuple[str, list[str]]:
    """The page, and sentences on what is doubtful or missing in it."""
    numbers = curve_keys(runs)
    if keys:
        keys = checked(keys, [*numbers, *media_keys(runs)], "curve")
    curves = [key for key in keys or numeric_keys(runs) if key in numbers]
    chosen = curves if keys else [key for key in curves if key != "eta"]
    groups, doubts = grouped(runs, style.over)
    comparison = Comparison(runs, curves if keys else None, sort=sort, groups=groups)
    plot = plot_of(runs, chosen, style, groups)
    panels = plot.panels
    shown = panels if keys else panels[:MAX_PANELS]
    media = galleries(runs, keys)

    jinja2 = require("jinja2", "plot")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "look": look}
    source = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    page: str = environment.from_string(source).render(
        title=title or (runs[0].label if len(runs) == 1 else f"{len(runs)} runs"),
        comparison=comparison.table() if plot.by_run else None,
        legend=shared_legend(shown) if plot.by_run else {},
        style=style,
        notes=[*doubts, *plot.notes],
        media=media,
        panels=[(panel, svg_address(bare_figure(panel, x_range(panels)))) for panel in shown],
        not_plotted=[key for panel in panels[len(shown) :] for key in panel.keys],
        runs=[
            {
                "label": run.label,
                "status": run.status,
                "report": summary.final_report(run),
                "parameters": summary.parameter_table(run),
                "epochs": summary.epoch_table(run, summary.page_epoch_keys(run)),
                "epochs_title": "Epochs" if run.history.epoch else "Results",
                "left_out": summary.rows_left_out(run),
            }
            for run in runs
        ],
    )
    return page, [*doubts, *plot.notes, *media.problems]
