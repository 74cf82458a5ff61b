"""The tables of one run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..runs.history import Reading
from ..runs.rows import POSITION_KEYS, Row
from ..runs.run import Run
from .keys import all_keys, headlines, headlines_first
from .tables import Cell, Table, parameter_cell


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
        "global_step": run.info.get("global_step") or run.history.global_step,
    }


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
    """Every key that the epoch table has."""
    keys = (key for row in run.history.table for key in row)
    return headlines_first(key for key in keys if key not in POSITION_KEYS)


def readable_epoch_keys(run: Run) -> list[str]:
    """The keys that a person looks for in the epoch table."""
    keys = epoch_keys(run)
    chosen = headlines(keys)
    return [key for key in keys if key in chosen or key in ("lr", "epoch_time")]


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
        "run": facts(run),
        "parameters": run.info.get("parameters") or {},
        "values": {k: {"last": _object(last[k]), "best": _object(best.get(k))} for k in chosen},
        "epochs": [{k: row[k] for k in columns if k in row} for row in run.history.table],
    }


def _object(reading: Reading | None) -> Row | None:
    return None if reading is None else reading._asdict()
