"""`metrics.csv`, a view of `metrics.jsonl` for spreadsheets."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..problems import warn
from ..runs.durable import replacing
from ..runs.formatting import spreadsheet_cell
from ..runs.journal import Journal
from ..runs.rows import POSITION_KEYS, ROWS_FILE, Row, iter_rows
from .writers import Writer

CSV_FILE = "metrics.csv"

# A new column means writing the whole file again. Each logged value pays for so many cells of
# that, which keeps the time linear even if every row brings a column.
_CELLS_PER_VALUE = 32
_CELLS_AT_FIRST = 20_000


class CSVWriter(Writer):
    """Writes the log's rows to `metrics.csv` too, with a column for every name.

    If columns keep appearing, or a spreadsheet has the file locked, the file lags behind the
    log and catches up later, at the latest when the run ends.

    Example:
        logger = oo.Logger("runs/a", writers=[oo.CSVWriter()])
    """

    local = True

    def __init__(self) -> None:
        #: The file's columns by name. Empty while the file lacks rows, so that none is added.
        self._columns: dict[str, int] = {}

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        self._journal, self._log = Journal(directory / CSV_FILE), directory / ROWS_FILE
        self._rows, self._allowance = kept_rows, _CELLS_AT_FIRST
        self._names, self._warned = set(POSITION_KEYS), False
        self._rewrite()

    def write(self, row: Row) -> None:
        self._rows += 1
        self._allowance += _CELLS_PER_VALUE * len(row)
        self._names.update(row)
        if self._is_behind() and (cells := self._rows * len(self._names)) <= self._allowance:
            self._allowance -= cells
            self._rewrite()
        elif self._columns:
            with self._or_fall_behind():
                self._journal.append(_line(row, self._columns))

    def close(self, status: str) -> None:
        if self._is_behind():
            self._rewrite()
        with self._or_fall_behind():
            self._journal.close()

    def _is_behind(self) -> bool:
        return len(self._columns) < len(self._names)

    def _rewrite(self) -> None:
        with self._or_fall_behind():
            self._journal.close()
            names = dict.fromkeys(POSITION_KEYS)
            for row in iter_rows(self._log):
                names.update(dict.fromkeys(row))
            columns = {name: index for index, name in enumerate(names)}
            with replacing(self._journal.path, sync=False) as file:
                file.write(_line({n: n for n in names}, columns).encode(errors="backslashreplace"))
                for row in iter_rows(self._log):
                    file.write(_line(row, columns).encode(errors="backslashreplace"))
            self._columns, self._names = columns, set(names)

    @contextmanager
    def _or_fall_behind(self) -> Iterator[None]:
        """The log has every row, so no trouble with this view of it ends the run."""
        try:
            yield
        except PermissionError as error:  # How Windows refuses a file that is open elsewhere.
            self._fall_behind(f"{error}. Is it open in a spreadsheet?")
        except (FileNotFoundError, ValueError) as error:  # Someone has edited the log.
            self._fall_behind(str(error))

    def _fall_behind(self, reason: str) -> None:
        self._columns = {}
        if not self._warned:
            self._warned = True
            warn(
                f"{CSV_FILE} cannot be written: {reason} The run goes on, and the file catches up "
                f"from {ROWS_FILE} when it can, or at the next resume."
            )


def _line(row: Row, columns: Mapping[str, int]) -> str:
    """Only the cells that the row has are visited, since most of a wide table is empty."""
    parts: list[str] = []
    at = 0
    for index, value in sorted((columns[n], value) for n, value in row.items() if n in columns):
        parts += "," * (index - at), _cell(value)
        at = index
    return "".join(parts) + "," * (len(columns) - 1 - at) + "\r\n"


def _cell(value: object) -> str:
    if value is None or value == "":
        return ""
    if isinstance(value, int | float):
        return str(value)
    text = io.StringIO()
    csv.writer(text).writerow(
        [json.dumps(value) if type(value) is list else spreadsheet_cell(value)]
    )
    return text.getvalue().removesuffix("\r\n")
