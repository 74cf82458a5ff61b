"""A run's folder that is written with no list, and so without torch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..runs.folder import INFO_FILE, ROWS_FILE, TEXT_FILE, RunFolder, own_file
from ..runs.formatting import printable
from ..runs.modes import SCRIPT_PREFIX
from ..runs.rows import Row, iter_rows
from ..writers.lines import value_texts
from ..writers.logbook import BLANK_MARK, Logbook
from ..writers.writers import Writer


class PlainRecord(Logbook):
    """For a script that shows no training, and for what one prints after its list has ended."""

    def __init__(self, directory: Path) -> None:
        mark = SimpleNamespace(**BLANK_MARK)
        super().__init__(RunFolder.claim(directory, self), mark, console=False)

    def begin_run(self, parameters: Mapping[str, Any]) -> None:
        name = self._folder.path.name
        self.begin()
        self.note_origin()
        fields = {"name": name, "uid": None, "global_step": 0, "finished_epochs": 0}
        self.start(
            {**fields, "parameters": parameters, "modes": {}, "findings": [], "resumes": []}, ()
        )
        self.say(f"run {printable(name)}")

    def reopen(self) -> None:
        """To add to the run that has ended in the folder."""
        self._read_info()
        self._find_journals()

    def withdraw(self) -> list[dict[str, float]]:
        """Removes the run's files, for a record that takes its place, and gives its values."""
        rows = iter_rows(self._rows.path)
        values = [{k: v for k, v in row.items() if k.startswith(SCRIPT_PREFIX)} for row in rows]
        self.close("stopped", {})
        self._copies.move_all(Path.unlink)
        for name in filter(self._folder.is_ours, [*self._side_files(), TEXT_FILE, ROWS_FILE]):
            own_file(self._folder.path, name).unlink()
        own_file(self._folder.path, INFO_FILE).unlink()
        self._folder.give_up()
        return values

    def close(self, status: str, changes: Mapping[str, Any]) -> None:
        super().close(status, changes)
        self._folder.release()


def result_row(values: dict[str, float], step: int, epoch: int, seconds: float) -> Row:
    """It is for the log alone. The list's observers and the other ranks have no use for it."""
    row = {"kind": "result", "global_step": step, "epoch": epoch, **values}
    row["elapsed_seconds"] = round(seconds * 1e6) / 1e6  # Far quicker than to six places.
    return row


class Mirror(Writer):
    """Copies the rows of the script's own Logger, which writes to another folder."""

    local = True

    def __init__(self, record: PlainRecord) -> None:
        self._record = record
        self.directory: Path | None = None
        self._is_first = True  # Of the list's trials.

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        if self.directory is None:
            self.directory = directory
            for row in itertools.islice(iter_rows(own_file(directory, ROWS_FILE)), kept_rows):
                self.write(row)
        self._is_first = directory == self.directory

    def write(self, row: Row) -> None:
        if self._is_first:
            values = {name: value for name, value in row.items() if type(value) is float}
            start = f"{row['kind']:6}  step {row['global_step']}"
            self._record.write(row, "  ".join([start, *value_texts(values)]))
