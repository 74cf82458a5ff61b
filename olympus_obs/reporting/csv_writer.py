"""`metrics.csv`, a view of `metrics.jsonl` for spreadsheets."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..runs.durable import replacing
from ..runs.formatting import spreadsheet_cell
from ..runs.journal import Journal
from ..runs.rows import POSITION_KEYS, ROWS_FILE, Row, iter_rows
from .writers import Writer

CSV_FILE = "metrics.csv"


class CSVWriter(Writer):
    """Writes `metrics.csv`. It is written anew when a column appears, and at a resume."""

    local = True

    def __init__(self) -> None:
        self._buffer = io.StringIO()
        self._csv = csv.writer(self._buffer)

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        self._journal = Journal(directory / CSV_FILE)
        self._log = directory / ROWS_FILE
        self._columns = dict.fromkeys(POSITION_KEYS)
        for row in iter_rows(self._log):
            self._columns.update(dict.fromkeys(row))
        self._rewrite()

    def write(self, row: Row) -> None:
        if row.keys() <= self._columns.keys():
            self._journal.append(self._line(map(row.get, self._columns)))
        else:
            self._columns.update(dict.fromkeys(row))
            self._rewrite()

    def close(self, status: str) -> None:
        self._journal.close()

    def _rewrite(self) -> None:
        self._journal.close()
        with replacing(self._journal.path, sync=False) as file:
            file.write(self._line(self._columns).encode(errors="backslashreplace"))
            for row in iter_rows(self._log):
                file.write(
                    self._line(map(row.get, self._columns)).encode(errors="backslashreplace")
                )

    def _line(self, cells: Iterable[Any]) -> str:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._csv.writerow(
            [json.dumps(c) if isinstance(c, list) else spreadsheet_cell(c) for c in cells]
        )
        return self._buffer.getvalue()
