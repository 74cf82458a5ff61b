"""What the commands that read runs do. Those that draw import late, so that tables start fast."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

from ..runs.finding import find_run, listing, load_runs
from ..runs.run import Run
from . import console, summary
from .comparison import Comparison, over_seeds
from .console import DATA_FORMATS, DELIMITERS, print_json, print_tables, tell
from .keys import all_keys, checked, grouped
from .layout import Table

TABLE_ROWS = 50
# More would push the report off the screen.
SCREEN_ROWS = 10
TABLES = ("run", "parameters", "values", "epochs", "origin")
_MAX_PANELS = 9

Keys = Sequence[str] | None


def show(run: str, keys: Keys, form: str | None, table: str | None, rows: int | None) -> None:
    for_programs = form in DATA_FORMATS
    if rows is None:
        below_report = console.is_terminal() and not table
        rows = 0 if for_programs else SCREEN_ROWS if below_report else TABLE_ROWS
    found, *others = runs = load_runs([run], table_rows=rows or None)
    if others:
        tell(f"{run} holds {len(runs)} runs. Name one of them for its details.")
        _print_comparison(Comparison(runs, keys), form)
        if not for_programs and (means := over_seeds(runs, keys)):
            print(f"\n{means.caption}\n")
            print_tables([means.table], form)
        return
    keys = checked(keys, all_keys(runs)) if keys else None
    if form == "json":
        document = summary.document(found, keys)
        print_json(document[table] if table else document)
    else:
        every = _tables_of(found, keys, for_programs)
        if only := table or ("epochs" if for_programs else None):
            print_tables([every[only]], form)
        else:
            more = [summary.script_line_table(found, keys), *summary.hardest_tables(found)]
            report = summary.final_report(found, keys)
            more += [every["parameters"], summary.optimizer_table(found), every["epochs"]]
            print_tables([*report, *more], form)
    if table in (None, "epochs") and (left_out := summary.rows_left_out(found)):
        tell(f"{left_out} --rows 0 shows all.")


def _tables_of(run: Run, keys: Keys, for_programs: bool) -> dict[str, Table]:
    default = summary.epoch_keys if for_programs else summary.readable_epoch_keys
    return {
        "run": summary.run_table(run),
        "parameters": summary.parameter_table(run),
        "values": summary.value_table(run, keys),
        "epochs": summary.epoch_table(run, keys or default(run)),
        "origin": summary.origin_table(run),
    }


def compare(
    runs: Sequence[str],
    keys: Keys,
    form: str | None,
    sort: str | None,
    reverse: bool,
    over: Sequence[str],
    last: bool,
    at_best: str | None,
    mode: str | None,
) -> None:
    found = load_runs(runs, modes=_modes(at_best, mode), inner=True)
    groups, doubts = grouped(found, over)
    comparison = Comparison(
        found, keys, sort=sort, reverse=reverse, last=last, at_best=at_best, groups=groups
    )
    _print_comparison(comparison, form)
    tell(*doubts)


def _modes(at_best: str | None, mode: str | None) -> dict[str, str]:
    if mode and not at_best:
        raise ValueError("--mode says which value of --at-best is best. Give --at-best KEY too.")
    return {at_best: mode} if at_best and mode else {}


def _print_comparison(comparison: Comparison, form: str | None) -> None:
    if form == "json":
        print_json(comparison.document())
    else:
        print_tables([comparison.table(for_programs=form in DELIMITERS)], form)


def diff(a: str, b: str, keys: Keys) -> None:
    from .differences import diff_text

    runs = [Run(find_run(Path(path))).load() for path in (a, b)]
    if runs[0].directory.parent != runs[1].directory.parent:
        runs[0].label, runs[1].label = (str(run.directory) for run in runs)
    width = console.size().columns if console.is_terminal() else None
    print(diff_text(runs[0], runs[1], keys, width, console.has_color()))


def plot(
    runs: Sequence[str],
    keys: Keys,
    output: Path | None,
    over: Sequence[str],
    x: str,
    smooth: int,
    log_y: bool,
) -> None:
    from .panels import Style, load_plot

    if output:
        _check_output(output, (".png", ".svg", ".pdf"))
    panels, by_run, notes = load_plot(runs, keys, Style(x, smooth, log_y, over))
    shown = panels if keys else panels[:_MAX_PANELS]
    if output:
        from .drawing import grid_figure, render

        with warnings.catch_warnings(record=True) as caught:
            picture = render(grid_figure(shown, by_run=by_run), output.suffix[1:].lower())
        if caught:  # A name in a script that the font lacks gives one for each character.
            tell(f"matplotlib warns: {caught[0].message}")
        _save(output, picture)
    else:
        from .terminal_plot import draw

        width, height = console.size()
        print(draw(shown, width, height - 2, color=console.has_color(), by_run=by_run))
    tell(*notes)
    if others := [key for panel in panels[len(shown) :] for key in panel.keys]:
        tell(f"Not plotted: {listing(others)}. Choose with --keys.")


def report(
    runs: Sequence[str],
    keys: Keys,
    output: Path,
    sort: str | None,
    title: str | None,
    at_best: str | None,
    mode: str | None,
    over: Sequence[str],
    x: str,
    smooth: int,
    log_y: bool,
) -> None:
    from .page import EPOCH_ROWS, build_page
    from .panels import Style, wanted

    _check_output(output, (".html", ".htm"))
    style = Style(x, smooth, log_y, over)
    curves, modes = style.tracing(wanted(keys)), _modes(at_best, mode)
    found = load_runs(runs, table_rows=EPOCH_ROWS, curves=curves, modes=modes)
    with warnings.catch_warnings(record=True) as caught:
        page, notes = build_page(found, keys, style, sort=sort, at_best=at_best, title=title)
    _save(output, page.encode(errors="backslashreplace"))
    tell(*notes, *(f"matplotlib warns: {each.message}" for each in caught[:1]))


def _check_output(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--output is {path}, which should end in one of: {listing(suffixes)}.")


def _save(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    tell(f"Wrote {path}.")


def watch(run: str, keys: Keys, interval: float, wait: float, lines: bool) -> None:
    from .watch import LineView, Watcher, follow

    if console.is_terminal() and not lines:
        from .watch_screen import ScreenView

        screen = ScreenView(keys)
        watcher = Watcher(Path(run), screen)
        with screen.shown():
            follow(watcher, interval, wait)
    else:
        follow(Watcher(Path(run), LineView(keys)), interval, wait)
