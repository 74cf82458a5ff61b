"""Tables for programs: CSV, TSV and JSON."""

from __future__ import annotations

import csv
import json
import sys
from typing import Any

from ..runs.columns import is_number
from ..runs.formatting import spreadsheet_cell
from ..runs.info import jsonable
from .layout import Table, exact
from .markup import TEXT_FORMATS

DELIMITERS = {"csv": ",", "tsv": "\t"}
DATA_FORMATS = (*DELIMITERS, "json")
FORMATS = sorted({*TEXT_FORMATS, *DATA_FORMATS})


def write_delimited(table: Table, form: str) -> None:
    writer = csv.writer(sys.stdout, delimiter=DELIMITERS[form], lineterminator="\n")
    writer.writerow(map(spreadsheet_cell, table.titles))
    writer.writerows([_field(cell.value) for cell in row] for row in table.rows)


def _field(value: Any) -> object:
    return value if value is None or is_number(value) else spreadsheet_cell(exact(value))


def write_json(document: Any) -> None:
    print(json.dumps(jsonable(document), indent=2, allow_nan=False))
