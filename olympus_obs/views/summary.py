"""The tables of one run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..runs.columns import AXIS_KEYS, is_number
from ..runs.history import Reading
from ..runs.media import media_file
from ..runs.rows import POSITION_KEYS, Row
from ..runs.run import Run
from .keys import all_keys, headlines, headlines_first
from .layout import Cell, Table, parameter_cell
from .outcome import Outcome
from .report import other_bests, report_tables


def facts(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "directory": str(run.directory),
        "uid": run.info.get("uid"),
        "status": run.status,
        "stop_reason": run.info.get("stop_reason"),
        "start_time": run.info.get("start_time"),
        "run_time": run.seconds,
        "epoch": run.history.epoch,
        "global_step": run.global_step,
        **({"changed": ", ".join(run.changes)} if run.changes else {}),
    }


def final_report(run: Run, keys: Sequence[str] | None = None) -> list[Table]:
    """What `ObserverList.report()` printed, as far as the folder tells it, and the other bests."""
    history, last = run.history, run.history.last
    seen = {
        unit: last[key].value
        for unit, key in AXIS_KEYS.items()
        if key in run.counters and key in last and is_number(last[key].value)
    }
    seconds = run.seconds or seen.get("seconds")
    if run.global_step != history.global_step:  # The last row misses the steps after it.
        seen = {}
    outcome = Outcome(
        name=run.name,
        started=_start(run),
        status=run.status,
        stop_reason=run.info.get("stop_reason"),
        values={key: last[key].value for key in keys or run.results},
        best=history.best,
        modes=run.modes,
        measured=history.measured,
        epoch=run.finished_epochs,
        in_epoch=history.epoch > run.finished_epochs,
        global_step=run.global_step,
        samples=seen.get("samples", 0),
        tokens=seen.get("tokens", 0),
        seconds=seconds,
        annotations={**run.info, "folder": run.directory, "best_checkpoint": _best_file(run)},
    )
    report = report_tables(outcome)
    return [*report, *other_bests(outcome, report)]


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
        del known["epoch"]
    heading = known.pop("name")
    return Table(["run", heading], [[Cell(name), Cell(known[name], name)] for name in known])


def parameter_table(run: Run) -> Table:
    rows = [[Cell(name), parameter_cell(value)] for name, value in run.parameters.items()]
    return Table(["parameter", "value"], rows)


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
    """All but the counters, the names of files and the time that was left."""
    left_out = (*run.counters, "eta")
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
        "values": {k: {"last": _object(last[k]), "best": _object(best.get(k))} for k in chosen},
        "epochs": [{k: row[k] for k in columns if k in row} for row in run.history.table],
    }


def _annotated(run: Run) -> dict[str, Any]:
    names = ("findings", "resumes", "best_checkpoint")
    return {name: run.info[name] for name in names if run.info.get(name)}


def _object(reading: Reading | None) -> Row | None:
    return None if reading is None else reading._asdict()
