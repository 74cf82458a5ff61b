"""The commands that read runs. Those that draw import late, so that tables start fast."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ..runs.finding import listing, load_runs
from ..runs.run import Run
from ..views import console, summary
from ..views import exports as tables
from ..views.comparison import Comparison
from ..views.keys import all_keys, checked, grouped
from ..views.layout import Table, as_plain_text, as_text

TABLE_ROWS = 50
# More would push the report off the screen.
SCREEN_ROWS = 10
TABLES = ("run", "parameters", "values", "epochs")
PICTURES = (".png", ".svg", ".pdf")
_MAX_PANELS = 9


def show(options: Namespace) -> None:
    for_programs = options.format in tables.DATA_FORMATS
    rows = options.rows
    if rows is None:
        below_report = console.is_terminal() and not options.table
        rows = 0 if for_programs else SCREEN_ROWS if below_report else TABLE_ROWS
    runs = load_runs([options.run], table_rows=rows or None)
    if len(runs) > 1:
        console.tell(f"{options.run} holds {len(runs)} runs. Name one of them for its details.")
        _print_comparison(Comparison(runs, options.keys), options.format)
        return
    run = runs[0]
    keys = checked(options.keys, all_keys(runs)) if options.keys else None
    if options.format == "json":
        document = summary.document(run, keys)
        tables.write_json(document[options.table] if options.table else document)
    else:
        every = _tables_of(run, keys, for_programs)
        if only := options.table or ("epochs" if for_programs else None):
            _print_tables([every[only]], options.format)
        else:
            report = summary.final_report(run, keys)
            _print_tables([*report, every["parameters"], every["epochs"]], options.format)
    if options.table in (None, "epochs") and (left_out := summary.rows_left_out(run)):
        console.tell(f"{left_out} --rows 0 shows all.")


def _tables_of(run: Run, keys: list[str] | None, for_programs: bool) -> dict[str, Table]:
    default = summary.epoch_keys if for_programs else summary.readable_epoch_keys
    return {
        "run": summary.run_table(run),
        "parameters": summary.parameter_table(run),
        "values": summary.value_table(run, keys),
        "epochs": summary.epoch_table(run, keys or default(run)),
    }


def compare(options: Namespace) -> None:
    if options.mode and not options.at_best:
        raise ValueError("--mode says which value of --at-best is best. Give --at-best KEY too.")
    runs = load_runs(options.runs, modes={options.at_best: options.mode} if options.mode else None)
    groups, doubts = grouped(runs, options.over)
    comparison = Comparison(
        runs,
        options.keys,
        sort=options.sort,
        reverse=options.reverse,
        last=options.last,
        at_best=options.at_best,
        groups=groups,
    )
    _print_comparison(comparison, options.format)
    for doubt in doubts:
        console.tell(doubt)


def _print_comparison(comparison: Comparison, form: str | None) -> None:
    if form == "json":
        tables.write_json(comparison.document())
    else:
        _print_tables([comparison.table(for_programs=form in tables.DELIMITERS)], form)


def _print_tables(chosen: Sequence[Table], form: str | None) -> None:
    filled = [table for table in chosen if table.rows]
    if form in tables.DELIMITERS:
        tables.write_delimited(chosen[0], form)
    elif filled and form is None and console.is_terminal():
        print(as_plain_text(filled, console.size().columns))
    elif filled:
        print(*(as_text(table, form or "simple") for table in filled), sep="\n\n")
    if not filled:
        console.tell("That table has no rows in this run.")


def plot(options: Namespace) -> None:
    from ..views.panels import Style, load_plot

    if options.output:
        _check_output(options.output, PICTURES)
    style = Style(options.x, options.smooth, options.log_y, options.over)
    panels, by_run, notes = load_plot(options.runs, options.keys, style)
    shown = panels if options.keys else panels[:_MAX_PANELS]
    if options.output:
        from ..views.drawing import grid_figure, render

        with warnings.catch_warnings(record=True) as caught:
            figure = grid_figure(shown, by_run=by_run)
            picture = render(figure, options.output.suffix[1:].lower())
        if caught:  # A name in a script that the font lacks gives one for each character.
            console.tell(f"matplotlib warns: {caught[0].message}")
        _save(options.output, picture)
    else:
        from ..views.terminal_plot import draw

        width, height = console.size()
        print(draw(shown, width, height - 2, color=console.has_color(), by_run=by_run))
    for note in notes:
        console.tell(note)
    if others := [key for panel in panels[len(shown) :] for key in panel.keys]:
        console.tell(f"Not plotted: {listing(others)}. Choose with --keys.")


def report(options: Namespace) -> None:
    from ..views.page import TABLE_ROWS, build_page
    from ..views.panels import Style, wanted

    _check_output(options.output, (".html", ".htm"))
    style = Style(options.x, options.smooth, options.log_y, options.over)
    runs = load_runs(
        options.runs, table_rows=TABLE_ROWS, curves=style.tracing(wanted(options.keys))
    )
    page, notes = build_page(runs, options.keys, options.sort, options.title, style)
    _save(options.output, page.encode())
    for note in notes:
        console.tell(note)


def _check_output(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--output is {path}, which should end in one of: {listing(suffixes)}.")


def _save(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    console.tell(f"Wrote {path}.")


def watch(options: Namespace) -> None:
    from ..views.watch import Watcher, follow

    if console.is_terminal() and not options.lines:
        from ..views.watch_screen import ScreenView

        screen = ScreenView(options.keys)
        watcher = Watcher(Path(options.run), screen)
        with screen.shown():
            follow(watcher, options.interval, options.wait)
    else:
        from ..views.watch_lines import LineView

        follow(Watcher(Path(options.run), LineView(options.keys)), options.interval, options.wait)
