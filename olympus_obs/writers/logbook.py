"""One run's log files and writers, open on rank 0."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from uuid import uuid4

from ..problems import warn
from ..runs.copies import SourceCopies
from ..runs.durable import errors_naming, sync_directory, sync_file
from ..runs.folder import (
    CSV_FILE,
    INFO_FILE,
    ROWS_FILE,
    SOURCE_FOLDER,
    TEXT_FILE,
    RunFolder,
    new_subfolder,
    own_file,
)
from ..runs.info import FORMAT_VERSION, DamagedInfo, read_info, updated, write_info_to
from ..runs.journal import Journal
from ..runs.media import MEDIA_FOLDER, media_after, media_stem
from ..runs.origin import devices, imported_packages, origin
from ..runs.rows import MAX_LINE_BYTES, POSITION_KEYS, Row, decode_row, encode_row, encode_rows
from .lines import print_above_bars
from .replay import Position
from .writers import Direct, connect, finish

T = TypeVar("T")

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
        self._writers: list[Direct] = []
        #: The contents of `run.json`.
        self.info: dict[str, Any] = {}
        self._copies = SourceCopies(folder)
        self._rewound: Path | None = None
        self._unsynced: list[Path] = []
        # Once a checkpoint counts on run.json, a power cut must not take it.
        self._durable = False

    # Opening

    def begin(self) -> None:
        """Starts a new run's log. Another run's files are moved out of the way."""
        folder, path = self._folder, self._folder.path
        with suppress(ValueError):  # Whatever is wrong with it, it is only moved.
            self._read_info()
        names = [*self._side_files(), TEXT_FILE, ROWS_FILE, INFO_FILE]  # The last names the others.
        files = [own_file(path, name) for name in names if folder.is_ours(name)]
        self._copies.move_all(lambda file: folder.set_aside([file]))
        folder.set_aside(media_after(path, 0) + files)
        try:
            folder.set_aside([own_file(path, CSV_FILE)] if folder.is_ours(CSV_FILE) else [])
        except PermissionError:  # Windows moves no file that is open.
            warn(f"The last run's {path / CSV_FILE} cannot be moved. Is it open in a spreadsheet?")
        vars(self._mark).update(BLANK_MARK, id=uuid4().hex)
        self.info = {}
        folder.written.clear()
        self._copies = SourceCopies(folder)
        self._find_journals()

    def _read_info(self) -> None:
        self.info = read_info(self._folder.path) if self._folder.is_ours(INFO_FILE) else {}
        self._folder.written.update(self._side_files())
        self._copies = SourceCopies(self._folder, self.info.get("source"))

    def _find_journals(self) -> None:
        places = (functools.partial(self._folder.place, name) for name in (ROWS_FILE, TEXT_FILE))
        self._rows, self._text = (Journal(place(), place) for place in places)

    def go_on(self, position: Position) -> None:
        """Winds this run's files back to the mark, which was made at `position`."""
        path, mark = self._folder.path, self._mark
        try:
            self._read_info()
        except DamagedInfo as error:
            self._set_aside(own_file(path, INFO_FILE))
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
        self._find_journals()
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
        target.parent.mkdir(parents=True, exist_ok=True)
        file.rename(target)

    def rewound_rows(self) -> Iterator[Row]:
        """The rows that `go_on` cut off, but for damaged ones."""
        for line in Journal(self._rewound / self._rows.path.name).lines() if self._rewound else ():
            try:
                row = decode_row(line)
            except (ValueError, RecursionError):
                continue
            yield row

    def field(self, name: str, kind: type[T]) -> T:
        """A field of `run.json`, or an empty one if it is missing or an edit has spoilt it."""
        return found if isinstance(found := self.info.get(name), kind) else kind()

    def listed(self, name: str) -> list[dict[str, Any]]:
        """The entries of a list in `run.json`, but for spoilt ones."""
        entries = self.field(name, list)
        return [e for e in entries if isinstance(e, dict) and type(e.get("global_step")) is int]

    def start(self, description: Mapping[str, Any], writers: Iterable[Any]) -> None:
        """After `begin` or `go_on`."""
        began = self.info.get("start_time") or datetime.now(UTC).isoformat(timespec="seconds")
        self._durable = bool(self._mark.rows)
        facts = {"id": self._mark.id, **description, "start_time": began, "status": "running"}
        self.info = updated(self.info, facts | {"version": FORMAT_VERSION})
        self._write_info()
        self._rows.path.touch()
        for writer in map(connect, writers):
            info = copy.deepcopy({k: v for k, v in self.info.items() if k != "source"})
            writer.send("open", self._folder.path, info, self._mark.rows)
            self._writers.append(writer)

    # The origin and the source

    def note_origin(self) -> dict[str, Any]:
        """Before `start`. Gives what is otherwise now than when the run began."""
        news: dict[str, Any] = {}
        if edited := self._copies.edited():
            self._copies.move_all(self._set_aside)
            kept = own_file(self._aside(), SOURCE_FOLDER).relative_to(self._folder.path)
            news = {"edited": edited, "earlier_source": kept.as_posix()}
        self.info["source"] = self._copies.update()
        now: dict[str, Any] = dict(origin())
        first = self.info["origin"] = self.field("origin", dict) or now
        known = first["packages"] if isinstance(first.get("packages"), dict) else {}
        now = now | {"packages": {k: v for k, v in now["packages"].items() if known.get(k, v) != v}}
        differing = {key: value for key, value in now.items() if value and value != first.get(key)}
        return news | ({"origin": differing} if differing else {})

    def note_imports(self) -> None:
        """Adds what the loop has imported and begun to use since the start."""
        self.info["source"] = self._copies.update()
        first = self.field("origin", dict)
        if isinstance(first.get("packages"), dict):
            first["packages"] = dict(sorted((imported_packages() | first["packages"]).items()))
        if first.get("devices") == ["cpu"] and not self.listed("resumes"):
            first["devices"] = devices()

    # Writing

    def _side_files(self) -> list[str]:
        names = self.field("side_files", list)
        return [n for n in names if isinstance(n, str) and n == Path(n).name and n.strip(".")]

    def side_file(self, name: str) -> Path:
        path = self._folder.place(name)
        path.touch()
        self.describe({"side_files": sorted({*self._side_files(), name})})
        return path

    def describe(self, changes: Mapping[str, Any]) -> None:
        """Writes `run.json`, unless it says all that already."""
        if (info := updated(self.info, changes)) != self.info:
            self.info = info
            self._write_info()

    def _write_info(self) -> None:
        if not self._folder.taken_over:
            write_info_to(self._folder.place(INFO_FILE), self.info, sync=self._durable)
            self._copies.write()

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

    def write(self, row: Row, line: str | None) -> None:
        if self._folder.taken_over:
            self._folder.check_claim()
        if len(encoded := encode_row(row)) > MAX_LINE_BYTES:
            encoded = encode_row(row := _readable(row, len(encoded) - MAX_LINE_BYTES))
        self._rows.append(encoded)
        self._mark.rows += 1
        if line is not None:
            self.say(line)
        for writer in self._writers:
            writer.send("write", dict(row))

    def write_all(self, rows: list[Row]) -> None:
        """Small rows that have no line in `train.log`."""
        self._folder.check_claim()
        self._rows.append(encode_rows(rows))
        self._mark.rows += len(rows)
        for writer in self._writers:
            for row in rows:
                writer.send("write", row.copy())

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
        files += [] if self._durable else [own_file(self._folder.path, INFO_FILE)]
        self._durable = True
        for sync, paths in (sync_file, files), (sync_directory, {file.parent for file in files}):
            for path in paths:
                with suppress(FileNotFoundError, PermissionError):  # Removed, or open elsewhere.
                    sync(path)

    def _note_the_ends(self) -> None:
        self._mark.row_crc, self._mark.line_crc = self._rows.checksum(), self._text.checksum()

    def end(self, changes: Mapping[str, Any]) -> None:
        """Writes how the run ended."""
        try:
            self.note_imports()
        finally:
            self.info = updated(self.info, changes)
            self._write_info()

    def close(self, status: str, changes: Mapping[str, Any]) -> None:
        """Closes everything, whatever fails."""
        self._note_the_ends()
        with ExitStack() as closing:
            closing.callback(finish, self._writers, status)
            closing.callback(self.end, {**changes, "status": status})
            closing.callback(self._rows.close)
            closing.callback(self._text.close)
