"""The tables of one run."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..runs.columns import AXIS_KEYS, is_number
from ..runs.history import Reading
from ..runs.media import media_file
from ..runs.rows import POSITION_KEYS, Row
from ..runs.run import Run
from .console import shorten
from .hardest import hardest_in
from .keys import all_keys, headlines, headlines_first
from .layout import Cell, Table, exact, parameter_cell
from .report import MOST_SCRIPT_VALUES, RunOutcome, coverage, other_bests, report_tables

_LONGEST_LINE = 200
_HARDEST_ROWS = 5


def facts(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "directory": str(run.directory),
        "uid": run.info.get("uid"),
        "status": run.status,
        "stop_reason": run.info.get("stop_reason"),
        "start_time": run.info.get("start_time"),
        "run_time": run.seconds,
        "epoch": run.history.epoch if run.has_log else None,
        "global_step": run.global_step if run.has_log else None,
        **({"changed": ", ".join(run.changes)} if run.changes else {}),
    }


def final_report(
    run: Run, keys: Sequence[str] | None = None, roomy: bool = False, brief: bool = False
) -> list[Table]:
    """What `ObserverList.report()` printed, as far as the folder tells it.

    Unless it is `brief`, the other bests follow.
    """
    history, last = run.history, run.history.last
    seen = {
        unit: last[key].value
        for unit, key in AXIS_KEYS.items()
        if key in run.counters and key in last and is_number(last[key].value)
    }
    elapsed = seen.pop("seconds", None)
    seconds = run.seconds or elapsed
    # Counts and their time come from the same row, if the run went on past its last one.
    counted = {last[AXIS_KEYS[unit]].global_step for unit in seen}
    is_whole = counted <= {run.global_step}
    took = seconds if is_whole else elapsed if counted == {history.global_step} else None
    rates = {unit: count / took for unit, count in seen.items() if count and took}
    if not is_whole:  # The last count misses the steps after it.
        seen = {}
    outcome = RunOutcome(
        name=run.name,
        started=_start(run),
        status=run.status,
        stop_reason=run.info.get("stop_reason"),
        values={key: last[key].value for key in keys or run.results},
        best=history.best if run.has_log else {},
        modes=run.modes,
        measured=history.measured,
        epoch=run.finished_epochs,
        in_epoch=history.epoch > run.finished_epochs,
        # The rows of a script that showed no training count its own steps.
        global_step=0 if run.info.get("global_step") == 0 else run.global_step,
        samples=seen.get("samples", 0),
        tokens=seen.get("tokens", 0),
        seconds=seconds,
        rates=rates,
        covered=coverage(history.covered),
        annotations={**run.info, "folder": run.directory, "best_checkpoint": _best_file(run)},
    )
    report = report_tables(outcome, roomy=roomy)
    return report if brief else [*report, *other_bests(outcome, report)]


def _start(run: Run) -> str | None:
    written = run.info.get("start_time")
    return re.sub(r"T(\d\d:\d\d):\d\d\+00:00$", r" \1 UTC", str(written)) if written else None


def _best_file(run: Run) -> Path | None:
    """`run.json` gives it from the run's folder, so that it holds after a move."""
    written = run.info.get("best_checkpoint")
    return run.directory / str(written) if written else None


def run_table(run: Run) -> Table:
    known = {name: value for name, value in facts(run).items() if value is not None}
    if not run.history.epoch:
        known.pop("epoch", None)
    heading = known.pop("name")
    return Table(["run", heading], [[Cell(name), Cell(known[name], name)] for name in known])


def parameter_table(run: Run) -> Table:
    rows = [[Cell(name), parameter_cell(value)] for name, value in run.parameters.items()]
    return Table(["parameter", "value"], rows)


def optimizer_table(run: Run) -> Table:
    rows = [[Cell(name), parameter_cell(value)] for name, value in run.optimizers.items()]
    return Table(["optimizer", "at its start"], rows)


def origin_of(run: Run) -> dict[str, str]:
    """Where the run came from, but for its packages, as text by name."""
    origin = dict(run.info.get("origin") or {})
    origin.pop("packages", None)
    if isinstance(command := origin.get("command"), list):
        origin["command"] = shlex.join(map(str, command))
    if isinstance(git := origin.get("git"), dict):
        origin["git"] = str(git.get("commit")) + " with uncommitted changes" * bool(
            git.get("dirty")
        )
    if isinstance(devices := origin.get("devices"), list):
        origin["devices"] = ", ".join(map(exact, devices)) or None
    return {name: "none" if value is None else exact(value) for name, value in origin.items()}


def packages_of(run: Run) -> dict[str, str] | None:
    packages = (run.info.get("origin") or {}).get("packages")
    return packages if isinstance(packages, dict) else None


def origin_table(run: Run) -> Table:
    known = [*origin_of(run).items(), *sorted((packages_of(run) or {}).items())]
    return Table(["origin", "value"], [[Cell(name), Cell(text)] for name, text in known])


def script_line_table(run: Run, keys: Sequence[str] | None) -> Table:
    """Where each of the script's own numbers came from, so that a reader can check its name."""
    lines = run.info.get("script_lines") or {}
    names = [name for name in keys or run.results if name in lines]
    names.sort(key=lambda name: name not in run.history.best)
    rows = [
        [Cell(name), Cell(shorten(str(lines[name]).strip().expandtabs(1), _LONGEST_LINE))]
        for name in names[:MOST_SCRIPT_VALUES]
    ]
    return Table(["the script's own", "read from"], rows)


def hardest_tables(run: Run) -> Iterator[Table]:
    for found in hardest_in(run):
        rows = [
            [Cell(s.position, ""), Cell(s.loss, ""), Cell(s.target), Cell(s.prediction)]
            for s in found.samples[:_HARDEST_ROWS]
        ]
        yield Table([f"hardest of {found.name}", "loss", "target", "prediction"], rows)


def value_table(run: Run, keys: Sequence[str] | None) -> Table:
    last, best = run.history.last, run.history.best
    headers = ["value", "last", "best", "best at step", "in epoch"]
    rows = []
    for key in keys or all_keys([run]):
        value, step, epoch = best.get(key, (None, None, None))
        found = [Cell(last[key].value, key), Cell(value, key), Cell(step, ""), Cell(epoch, "")]
        rows.append([Cell(key), *found])
    count = 2 if not best else 5 if run.history.epoch else 4
    return Table(headers[:count], [row[:count] for row in rows])


def epoch_keys(run: Run) -> list[str]:
    """Every key that the epoch table has, with the counters last."""
    keys = (key for row in run.history.table for key in row if key not in POSITION_KEYS)
    return sorted(headlines_first(keys), key=run.counters.__contains__)


def page_epoch_keys(run: Run) -> list[str]:
    """All but the counters, the names of files, the time that was left, and a final test, which
    may be of the best weights and not of the last epoch's.
    """
    once = filter(run.history.measured_once, run.results if run.history.epoch > 1 else ())
    left_out = (*run.counters, "eta", *(key for key in once if key.startswith("test")))
    return [key for key in epoch_keys(run) if key not in left_out and not _is_media(run, key)]


def readable_epoch_keys(run: Run) -> list[str]:
    """The keys that a person looks for in the epoch table."""
    keys = page_epoch_keys(run)
    chosen = headlines(keys)
    return [key for key in keys if key in chosen or key in ("lr", "epoch_time")]


def _is_media(run: Run, key: str) -> bool:
    return key in run.history.last and media_file(run.history.last[key].value) is not None


def _epoch_columns(run: Run, keys: Sequence[str]) -> list[str]:
    return [*(["epoch"] if run.history.epoch else []), "global_step", *keys]


def epoch_table(run: Run, keys: Sequence[str]) -> Table:
    columns = _epoch_columns(run, keys)
    return Table(columns, [[Cell(row.get(k), k) for k in columns] for row in run.history.table])


def rows_left_out(run: Run) -> str | None:
    """A sentence on what the epoch table lacks, if anything."""
    shown, total = len(run.history.table), run.history.table_length
    return f"The table has the last {shown:,} of {total:,} rows." if shown < total else None


def document(run: Run, keys: Sequence[str] | None) -> dict[str, Any]:
    """All the tables as one JSON object."""
    chosen = keys or all_keys([run])
    columns = _epoch_columns(run, chosen)
    last, best = run.history.last, run.history.best
    return {
        "run": facts(run) | _annotated(run),
        "parameters": run.info.get("parameters") or {},
        "origin": run.info.get("origin") or {},
        "values": {k: {"last": _object(last[k]), "best": _object(best.get(k))} for k in chosen},
        "epochs": [{k: row[k] for k in columns if k in row} for row in run.history.table],
    }


def _annotated(run: Run) -> dict[str, Any]:
    names = ("findings", "resumes", "best_checkpoint", "time", "rerun", "script_lines")
    return {name: run.info[name] for name in (*names, "optimizers") if run.info.get(name)}


def _object(reading: Reading | None) -> Row | None:
    return None if reading is None else reading._asdict()
