"""`metrics.csv`, a view of `metrics.jsonl` for spreadsheets."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO, StringIO
from pathlib import Path
from typing import Any

from ..problems import warn
from ..runs.durable import replacing
from ..runs.folder import CSV_FILE, claim_on, own_file
from ..runs.formatting import spreadsheet_cell
from ..runs.rows import POSITION_KEYS, ROWS_FILE, Row, iter_rows
from .writers import Writer

# A new column means writing the whole file again. Each logged value pays for so many cells of
# that, which keeps the time linear even if every row brings a column.
_CELLS_PER_VALUE = 32
_CELLS_AT_FIRST = 20_000


class CSVWriter(Writer):
    """Writes the log's rows to `metrics.csv` too, with a column for every name.

    If columns keep appearing, or a spreadsheet has the file locked, the file lags behind the
    log and catches up later, at the latest when the run ends. If another program changes the
    file, it is written anew from the log, so save your own edits under another name.

    Example:
        logger = oo.Logger("runs/a", writers=[oo.CSVWriter()])
    """

    local = True

    def __init__(self) -> None:
        #: Open while the file has every row. Otherwise none is added until it is written anew.
        self._file: FileIO | None = None

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        self._directory = directory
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
        elif self._file is not None:
            with self._or_fall_behind():
                self._size += len(line := _line(row, self._columns))
                self._file.write(line)

    def close(self, status: str) -> None:
        if self._is_behind():
            self._rewrite()
        self._let_go()

    def _is_behind(self) -> bool:
        if self._file is not None and not self._is_as_written(self._file):
            self._let_go()
        return self._file is None or len(self._columns) < len(self._names)

    def _is_as_written(self, file: FileIO) -> bool:
        """A spreadsheet saves other separators or columns, which new lines would not match."""
        try:
            found = self._path.stat()
            file.seek(0)
            same = (found.st_ino, found.st_size) == (self._inode, self._size)
            return same and file.read(len(self._header)) == self._header
        except OSError:
            return False

    def _rewrite(self) -> None:
        self._let_go()  # Windows cannot replace an open file.
        with self._or_fall_behind():
            claim, log = claim_on(self._directory), own_file(self._directory, ROWS_FILE)
            self._path = claim.place(CSV_FILE) if claim else self._directory / CSV_FILE
            names = dict.fromkeys(POSITION_KEYS)
            for row in iter_rows(log):
                names.update(dict.fromkeys(row))
            self._columns, self._names = {n: index for index, n in enumerate(names)}, set(names)
            self._header = _line({name: name for name in names}, self._columns)
            with replacing(self._path, sync=False) as file:
                file.write(self._header)
                file.writelines(_line(row, self._columns) for row in iter_rows(log))
            found = self._path.stat()
            self._inode, self._size = found.st_ino, found.st_size
            self._file = FileIO(self._path, "a+")

    def _let_go(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    @contextmanager
    def _or_fall_behind(self) -> Iterator[None]:
        """The log has every row, so no trouble with this view of it ends the run."""
        try:
            yield
        except (OSError, ValueError) as error:
            self._let_go()
            if not self._warned:
                self._warned = True
                # Windows refuses a file that is open elsewhere with this error.
                hint = " Is it open in a spreadsheet?" * isinstance(error, PermissionError)
                warn(
                    f"{CSV_FILE} cannot be written: {str(error).rstrip('.')}.{hint} The run goes "
                    f"on, and the file catches up from {ROWS_FILE} when it can, or at the next "
                    "resume."
                )


def _line(row: Row, columns: Mapping[str, int]) -> bytes:
    """Only the cells that the row has are visited, since most of a wide table is empty."""
    parts: list[str] = []
    at = 0
    for index, value in sorted((columns[n], value) for n, value in row.items() if n in columns):
        parts += "," * (index - at), _cell(value)
        at = index
    parts += "," * (len(columns) - 1 - at), "\r\n"
    return "".join(parts).encode(errors="backslashreplace")


def _cell(value: object) -> str:
    if value is None or value == "":
        return ""
    if isinstance(value, int | float):
        return str(value)
    text = StringIO()
    csv.writer(text).writerow(
        [json.dumps(value) if type(value) is list else spreadsheet_cell(value)]
    )
    return text.getvalue().removesuffix("\r\n")
