"""One HTML page with curves, tables and parameters, which needs no other file."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from importlib import resources

from ..problems import require
from ..runs.formatting import printable
from ..runs.run import Run
from . import summary
from .comparison import Comparison
from .drawing import bare_figure, look, render
from .keys import checked, numeric_keys
from .panels import arrange, shared_legend, step_range

TABLE_ROWS = 1000
MAX_PANELS = 24


def build_page(
    runs: Sequence[Run], keys: Sequence[str] | None, sort: str | None, title: str | None
) -> str:
    available = numeric_keys(runs)
    chosen = checked(keys, available, "curve") if keys else [k for k in available if k != "eta"]
    comparison = Comparison(runs, keys, sort=sort)
    panels = arrange(runs, chosen)
    shown = panels if keys else panels[:MAX_PANELS]
    pictures = [render(bare_figure(panel, step_range(panels)), "svg") for panel in shown]

    jinja2 = require("jinja2", "plot")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "look": look}
    source = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    page: str = environment.from_string(source).render(
        title=title or (runs[0].label if len(runs) == 1 else f"{len(runs)} runs"),
        comparison=comparison.table() if len(runs) > 1 else None,
        legend=shared_legend(shown) if len(runs) > 1 else {},
        panels=[
            (p, base64.b64encode(svg).decode()) for p, svg in zip(shown, pictures, strict=True)
        ],
        not_plotted=[key for panel in panels[len(shown) :] for key in panel.keys],
        runs=[
            {
                "label": run.label,
                "status": run.status,
                "facts": summary.run_table(run),
                "parameters": summary.parameter_table(run),
                "readings": summary.value_table(run, None),
                "epochs": summary.epoch_table(run, summary.epoch_keys(run)),
                "epochs_title": "Epochs" if run.history.epoch else "Results",
                "left_out": summary.rows_left_out(run),
            }
            for run in runs
        ],
    )
    return page
