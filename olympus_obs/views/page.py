"""One HTML page with curves, tables, parameters and media, which needs no other file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources, util

from ..problems import require
from ..runs.finding import listing
from ..runs.formatting import printable
from ..runs.run import Run
from . import summary
from .comparison import Comparison, over_seeds
from .differences import remarks, variants
from .drawing import look, panel_picture
from .gallery import galleries, media_keys
from .keys import checked, curve_keys, grouped, numeric_keys
from .panels import Panel, Style, plot_of, shared_legend, x_range
from .search import scores_of
from .search_figures import search_pictures

EPOCH_ROWS = 1000
_MOST_PANELS = 24
_MOST_VARIANTS = 10
_FEW_RUNS = 10


def build_page(
    runs: Sequence[Run],
    keys: Sequence[str] | None,
    style: Style,
    *,
    sort: str | None = None,
    at_best: str | None = None,
    title: str | None = None,
) -> tuple[str, list[str]]:
    """The page, and sentences on what is doubtful or missing in it."""
    numbers = curve_keys(runs)
    if keys:
        keys = checked(keys, [*numbers, *media_keys(runs)], "curve")
    curves = [key for key in keys or numeric_keys(runs) if key in numbers]
    columns = curves if keys else None
    groups, notes = grouped(runs, style.over)
    comparison = Comparison(runs, columns, sort=sort, at_best=at_best, groups=groups)
    plot = plot_of(runs, curves if keys else _worth_a_curve(runs, curves), style, groups)
    shown = plot.panels if keys else plot.panels[:_MOST_PANELS]
    notes += plot.notes
    scores = scores_of(runs, at_best or sort)
    if scores and len(scores.is_log) > 1 and not (scores.importances or util.find_spec("optuna")):
        notes.append("The importances of the parameters need Optuna: pip install optuna.")
    media = galleries(runs, keys)
    modes = {key: mode for run in runs for key, mode in run.modes.items()}
    differing = variants([run for run in runs if run.has_log])

    jinja2 = require("jinja2", "plot")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "look": look}
    environment.filters |= {"listing": listing, "remarks": remarks}
    source = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    page: str = environment.from_string(source).render(
        title=title or (runs[0].label if len(runs) == 1 else f"{len(runs):,} runs"),
        several=plot.by_run,
        comparison=comparison.table() if plot.by_run or at_best else None,
        comparison_caption=_table_caption(at_best, style.over),
        seeds=None if groups else over_seeds(runs, columns, at_best),
        notes=notes,
        search=search_pictures(scores) if scores else [],
        legend=shared_legend(shown) if plot.by_run else {},
        curves=[panel_picture(p, x_range(plot.panels), _caption(p, modes)) for p in shown],
        not_plotted=[key for panel in plot.panels[len(shown) :] for key in panel.keys],
        media=media,
        first=next((run.label for run in runs if run.has_log), ""),
        variants=differing[:_MOST_VARIANTS],
        more_variants=[label for each in differing[_MOST_VARIANTS:] for label in each.labels],
        runs=[
            {
                "label": run.label,
                "status": run.status,
                "report": [
                    *summary.final_report(run, roomy=len(runs) <= _FEW_RUNS),
                    summary.script_line_table(run, None),
                ],
                "parameters": summary.parameter_table(run),
                "origin": summary.origin_table(run),
                "epochs": summary.epoch_table(run, summary.page_epoch_keys(run)),
                "epochs_title": "Epochs" if run.history.epoch else "Results",
                "left_out": summary.rows_left_out(run),
            }
            for run in runs
        ],
    )
    return page, [*notes, *media.problems]


def _worth_a_curve(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """A final test is one point, which the tables show better."""
    return [
        key
        for key in keys
        if key != "eta"
        and not all(r.history.measured_once(key) for r in runs if key in r.history.last)
    ]


def _table_caption(at_best: str | None, over: Sequence[str]) -> str:
    sentences = [f"Each run's values at the step where its {at_best} was best."] * bool(at_best)
    sentences += [f"Mean ± standard deviation over {', '.join(over)}."] * bool(over)
    return " ".join(sentences)


def _caption(panel: Panel, modes: Mapping[str, str]) -> str:
    """All that a reader needs who sees only this figure."""
    what = f"{' and '.join(panel.keys)} against {panel.style.x_label}"
    parts = [what + ", on a log axis" * panel.is_log, *panel.style.remarks]
    better = {"min": " Lower is better.", "max": " Higher is better."}
    return "; ".join(parts) + "." + better.get(modes.get(panel.keys[0], ""), "")
