"""One run's log files and writers, open on rank 0."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from ..problems import warn
from ..runs.durable import errors_naming, sync_directory, sync_file
from ..runs.folder import RunFolder, new_subfolder
from ..runs.info import FORMAT_VERSION, INFO_FILE, DamagedInfo, jsonable, read_info, write_info
from ..runs.journal import Journal
from ..runs.media import MEDIA_FOLDER, media_after, media_stem
from ..runs.rows import (
    MAX_LINE_BYTES,
    POSITION_KEYS,
    ROWS_FILE,
    Row,
    decode_row,
    encode_row,
)
from .bar import print_above_bars
from .csv_writer import CSV_FILE
from .replay import Position
from .writers import Direct, connect, finish

TEXT_FILE = "train.log"

#: What a checkpoint knows of the log, before anything is written: the run's id; how many rows,
#: text lines and media files there are; and checksums, to find the last row and line after edits.
BLANK_MARK = {"id": None, "rows": 0, "lines": 0, "media": 0, "row_crc": None, "line_crc": None}


@functools.lru_cache(1)
def _stamp(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


def _readable(row: Row, excess: int) -> Row:
    """Without its largest values. One line over the readers' limit would spoil the whole log."""
    sizes = {name: len(encode_row({name: row[name]})) for name in row if name not in POSITION_KEYS}
    kept, names = dict(row), sorted(sizes, key=sizes.__getitem__)
    warn(
        f"A row may take 16 MB, so {names[-1]!r} is left out of the log. Publish a long text as "
        "oo.Text(s), and many numbers as oo.Image(x) or oo.Histogram(x)."
    )
    while excess > 0:
        del kept[name := names.pop()]
        excess -= sizes[name] - len("{\n")
    return kept


class Logbook:
    """`mark` has the fields of `BLANK_MARK`. It is the Logger's state, and is kept up to date."""

    def __init__(self, folder: RunFolder, mark: SimpleNamespace, console: bool) -> None:
        self._folder, self._mark, self._console = folder, mark, console
        self._rows, self._text = Journal(folder.path / ROWS_FILE), Journal(folder.path / TEXT_FILE)
        self._writers: list[Direct] = []
        #: The contents of `run.json`.
        self.info: dict[str, Any] = {}
        self._rewound: Path | None = None
        self._unsynced: list[Path] = []
        # Once a checkpoint counts on run.json, a power cut must not take it.
        self._durable = False

    # Opening

    def begin(self) -> None:
        """Starts a new run's log. Another run's files are moved out of the way."""
        path = self._folder.path
        files = [path / name for name in (INFO_FILE, ROWS_FILE, TEXT_FILE)]
        self._folder.set_aside(files + media_after(path, 0))
        try:
            self._folder.set_aside([path / CSV_FILE])
        except PermissionError:  # Windows moves no file that is open.
            warn(f"The last run's {path / CSV_FILE} cannot be moved. Is it open in a spreadsheet?")
        vars(self._mark).update(BLANK_MARK, id=uuid4().hex)
        self.info = {}
        self._rows.path.touch()

    def go_on(self, position: Position) -> None:
        """Winds this run's files back to the mark, which was made at `position`."""
        path, mark = self._folder.path, self._mark
        try:
            self.info = read_info(path)
        except DamagedInfo as error:
            self._set_aside(path / INFO_FILE)
            warn(
                f"{error} It is written anew, with the checkpoint's parameters and without the "
                f"start time and the earlier resumes. The old file is in {self._aside()}."
            )
        if self.info.get("id", mark.id) != mark.id:
            warn(
                f"Another run has logged to {path} since the checkpoint. The log starts "
                "anew from here, and the earlier ones are in previous/."
            )
            return self.begin()
        self._rows.recode()
        self._text.recode()
        wanted = mark.rows
        rows = self._rows.find(mark.row_crc, wanted) or self._rows_until(position, wanted)
        lines = self._text.find(mark.line_crc, mark.lines) or mark.lines
        mark.rows = self._rows.rewind(rows, self._aside)
        mark.lines = self._text.rewind(lines, self._aside)
        for file in media_after(path, mark.media):
            self._set_aside(file)
        if mark.rows < wanted:
            warn(f"{self._rows.path} had {wanted} rows at the checkpoint, and has {mark.rows} now.")

    def _rows_until(self, position: Position, at_most: int) -> int:
        """For a log whose marked row was edited or deleted, so that counting would go too far."""
        for count, line in zip(range(at_most), self._rows.lines(), strict=False):
            with suppress(ValueError, RecursionError):
                if position.precedes(decode_row(line)):
                    return count
        return at_most

    def _aside(self) -> Path:
        self._rewound = self._rewound or new_subfolder(self._folder.path / "rewound")
        return self._rewound

    def _set_aside(self, file: Path) -> None:
        target = self._aside() / file.relative_to(self._folder.path)
        target.parent.mkdir(exist_ok=True)
        file.rename(target)

    def rewound_rows(self) -> Iterator[Row]:
        """The rows that `go_on` cut off, but for damaged ones."""
        for line in Journal(self._rewound / ROWS_FILE).lines() if self._rewound else ():
            try:
                row = decode_row(line)
            except (ValueError, RecursionError):
                continue
            yield row

    def listed(self, field: str) -> list[dict[str, Any]]:
        """The entries of a list in `run.json`, but for any that an edit has spoilt."""
        entries = found if isinstance(found := self.info.get(field), list) else []
        return [e for e in entries if isinstance(e, dict) and type(e.get("global_step")) is int]

    def start(self, description: Mapping[str, Any], writers: Iterable[Any]) -> None:
        """After `begin` or `go_on`."""
        began = self.info.get("start_time") or datetime.now(UTC).isoformat(timespec="seconds")
        self._durable = bool(self._mark.rows)
        self.describe(id=self._mark.id, **description, start_time=began, status="running")
        for writer in map(connect, writers):
            writer.send("open", self._folder.path, jsonable(self.info), self._mark.rows)
            self._writers.append(writer)

    # Writing

    def describe(self, **changes: Any) -> None:
        self.info |= changes | {"version": FORMAT_VERSION}
        if not self._folder.taken_over:
            write_info(self._folder.path, self.info, sync=self._durable)

    def store(self, name: str, value: Any, global_step: int) -> str:
        """Writes a value that has `to_file`, and gives what stands for it in a row."""
        self._folder.check_claim()
        self._mark.media += 1
        stem = self._folder.path / media_stem(name, global_step, self._mark.media)
        with errors_naming(stem):
            stem.parent.mkdir(parents=True, exist_ok=True)
            file = Path(value.to_file(stem))
        self._unsynced.append(file)
        return f"{MEDIA_FOLDER}/{file.name}"

    def write(self, row: Row, line: str) -> None:
        self._folder.check_claim()
        if len(encoded := encode_row(row)) > MAX_LINE_BYTES:
            encoded = encode_row(row := _readable(row, len(encoded) - MAX_LINE_BYTES))
        self._rows.append(encoded)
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
        """Brings the mark up to date, and puts all that it counts on the disk."""
        self._note_the_ends()
        self._rows.sync()
        files, self._unsynced = self._unsynced, []
        files += [] if self._durable else [self._folder.path / INFO_FILE]
        self._durable = True
        for sync, paths in (sync_file, files), (sync_directory, {file.parent for file in files}):
            for path in paths:
                with suppress(FileNotFoundError, PermissionError):  # Removed, or open elsewhere.
                    sync(path)

    def _note_the_ends(self) -> None:
        self._mark.row_crc, self._mark.line_crc = self._rows.checksum(), self._text.checksum()

    def close(self, status: str, **changes: Any) -> None:
        """Closes everything, whatever fails."""
        self._note_the_ends()
        with ExitStack() as closing:
            closing.callback(finish, self._writers, status)
            closing.callback(self.describe, status=status, **changes)
            closing.callback(self._rows.close)
            closing.callback(self._text.close)
