"""One run's log files and writers, open on rank 0."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from ..problems import warn
from ..runs.folder import RunFolder, new_subfolder
from ..runs.info import INFO_FILE, jsonable, read_info, write_info
from ..runs.journal import Journal
from ..runs.rows import ROWS_FILE, Row, encode_row
from .bar import print_above_bars
from .csv_writer import CSV_FILE
from .writers import Direct, connect, finish

TEXT_FILE = "train.log"


@functools.lru_cache(1)
def _stamp(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class Logbook:
    """`mark` is in the Logger's state: the run's `id`, and the `rows` and `lines` written."""

    def __init__(self, folder: RunFolder, mark: SimpleNamespace, console: bool) -> None:
        self._folder, self._mark, self._console = folder, mark, console
        self._rows, self._text = Journal(folder.path / ROWS_FILE), Journal(folder.path / TEXT_FILE)
        self._writers: list[Direct] = []
        self._info: dict[str, Any] = {}

    def open(self, description: Mapping[str, Any], writers: Iterable[Any]) -> None:
        """Winds this run's logs back to the mark. Another run's are moved out of the way."""
        folder, mark = self._folder, self._mark
        self._info = read_info(folder.path) if mark.id else {}
        if displaced := self._info.get("id", mark.id) != mark.id:
            warn(
                f"Another run has logged to {folder.path} since the checkpoint. The log starts "
                "anew from here, and the earlier ones are in previous/."
            )
        if not mark.id or displaced:
            folder.set_aside(folder.path / n for n in (INFO_FILE, ROWS_FILE, TEXT_FILE, CSV_FILE))
            self._info, mark.id, mark.rows, mark.lines = {}, uuid4().hex, 0, 0
        self._rewind()
        began = self._info.get("start_time") or datetime.now(UTC).isoformat(timespec="seconds")
        self.describe(id=mark.id, **description, start_time=began, status="running")
        for writer in map(connect, writers):
            writer.send("open", folder.path, jsonable(self._info), mark.rows)
            self._writers.append(writer)

    def _rewind(self) -> None:
        mark, wanted = self._mark, self._mark.rows
        aside = functools.cache(lambda: new_subfolder(self._folder.path / "rewound"))
        mark.rows = self._rows.rewind(mark.rows, aside)
        mark.lines = self._text.rewind(mark.lines, aside)
        if mark.rows < wanted:
            warn(f"{self._rows.path} had {wanted} rows at the checkpoint, and has {mark.rows} now.")

    def describe(self, **changes: Any) -> None:
        self._info |= changes
        write_info(self._folder.path, self._info)

    def write(self, row: Row, line: str) -> None:
        self._folder.check_claim()
        self._rows.append(encode_row(row))
        self._mark.rows += 1
        self.say(line)
        for writer in self._writers:
            writer.send("write", dict(row))

    def say(self, line: str) -> None:
        self._text.append(f"{_stamp(int(time.time()))}  {line}\n")
        self._mark.lines += 1
        if self._console:
            print_above_bars(line)

    def sync(self) -> None:
        self._rows.sync()

    def close(self, status: str, **changes: Any) -> None:
        """Closes everything, whatever fails."""
        with ExitStack() as closing:
            closing.callback(finish, self._writers, status)
            closing.callback(self._rows.close)
            closing.callback(self._text.close)
            if not self._folder.taken_over:
                self.describe(status=status, **changes)
