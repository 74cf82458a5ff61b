"""The two streams: results go to standard output, and messages to standard error."""

from __future__ import annotations

import csv
import json
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from ..runs.columns import is_number
from ..runs.formatting import printable, spreadsheet_cell
from ..runs.info import jsonable
from .layout import Table, as_plain_text, as_text, exact

PROGRAM = "olympus-obs"

DELIMITERS = {"csv": ",", "tsv": "\t"}
DATA_FORMATS = (*DELIMITERS, "json")


def tell(*messages: str) -> None:
    """A line for each on standard error, after the results so far."""
    sys.stdout.flush()
    for message in messages:
        print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)


def print_tables(tables: Sequence[Table], form: str | None = None) -> None:
    """Those that have rows, in a text format or in CSV or TSV, which hold only the first."""
    filled = [table for table in tables if table.rows]
    if form in DELIMITERS:
        writer = csv.writer(sys.stdout, delimiter=DELIMITERS[form], lineterminator="\n")
        writer.writerow(map(spreadsheet_cell, tables[0].titles))
        writer.writerows([_field(cell.value) for cell in row] for row in tables[0].rows)
    elif filled and form is None:
        print(as_plain_text(filled, size().columns if is_terminal() else None))
    elif filled and form:
        print(*(as_text(table, form) for table in filled), sep="\n\n")
    if not filled:
        tell("That table has no rows in this run.")


def _field(value: Any) -> object:
    return value if value is None or is_number(value) else spreadsheet_cell(exact(value))


def print_json(document: Any) -> None:
    print(json.dumps(jsonable(document), indent=2, allow_nan=False))


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def has_color() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR")


def size() -> os.terminal_size:
    return shutil.get_terminal_size((100, 40))


def shorten(text: str, width: int) -> str:
    """`text`, printable and without its middle if need be: names tend to differ at an end."""
    text = printable(text)
    if len(text) <= width:
        return text
    tail = (width - 1) // 2
    return text[: width - 1 - tail] + "…" + text[len(text) - tail :]
