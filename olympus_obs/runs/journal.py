"""A file that grows by whole lines, and can be wound back."""

from __future__ import annotations

import codecs
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from ..problems import warn
from .durable import errors_naming, naming, replacing, sync_descriptor

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def _bare(line: bytes) -> bytes:
    """Without what editors add and change: a byte order mark, blanks and the line's ending."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _filled(lines: Iterable[bytes]) -> Iterator[bytes]:
    return filter(None, map(_bare, lines))


def _ends_with(file: BinaryIO, ending: bytes) -> bool:
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(ending)))
    return file.read() == ending


class Journal:
    """A line is with the system when `append` returns, so it outlives a kill.

    Editors and sync tools replace or remove a file while it is open. Each `append` looks for
    that, and goes on in the file that now has the name, or else where `place` says. Blank lines
    are never counted.
    """

    def __init__(self, path: Path, place: Callable[[], Path] | None = None) -> None:
        self.path, self._place = path, place
        self._name = os.fspath(path)
        self._file: FileIO | None = None
        self._inode = self._size = 0
        self._last = b""

    def append(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        written = 0
        try:
            file = self._current()
            self._last = data  # First, or after Ctrl-C the line would seem another program's.
            while written < len(data):
                written += file.write(data[written:])
        except OSError as error:
            if written:
                file.truncate(file.tell() - written)
            raise naming(self.path, error) from error
        self._size += written

    def checksum(self) -> int | None:
        """Of the last line that was appended or kept. `find` knows the line again by it."""
        return zlib.crc32(line) if (line := self._last_line()) else None

    def _last_line(self) -> bytes:
        return _bare(self._last.rstrip().rpartition(b"\n")[2])

    def sync(self) -> None:
        """Makes the lines outlive a power cut too."""
        if self._file is not None:
            with errors_naming(self.path):
                sync_descriptor(self._current().fileno())

    def close(self) -> None:
        if self._file is not None:
            with errors_naming(self.path):
                try:
                    self._current()
                finally:
                    file, self._file = self._file, None
                    file.close()

    # Following the name

    def _current(self) -> FileIO:
        """The open file, once it is sure that this is the one with the name."""
        try:
            found = os.stat(self._name)
            if self._file and found.st_ino == self._inode and found.st_size == self._size:
                return self._file
        except OSError:  # It was removed, here or on another host.
            self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._file is not None and self._place and (path := self._place()) != self.path:
            self._move_to(path, self._file)
        self.recode()
        with self.path.open("a+b") as file:
            if file.tell() and not _ends_with(file, b"\n"):  # An editor dropped the last newline.
                file.write(b"\n")
            if self._file is not None and not _ends_with(file, self._last):
                self._carry_over(self._file, file)
        held, self._file = self._file, FileIO(self._name, "a+")
        if held is not None:
            held.close()
        found = os.fstat(self._file.fileno())
        self._inode, self._size = found.st_ino, found.st_size
        return self._file

    def _move_to(self, path: Path, held: FileIO) -> None:
        """If the other writer has the open file itself, none of that can be carried over."""
        taken, self.path, self._name = self.path, path, os.fspath(path)
        if taken.exists() and os.path.samestat(taken.stat(), os.fstat(held.fileno())):
            held.close()
            self._file = None
            warn(f"Something else has begun to write to {taken}. Our lines go on in {path.name}.")

    def _carry_over(self, held: FileIO, new: BinaryIO) -> None:
        """Adds the lines that came after the new file's last. The open file still has them."""
        new.seek(0)
        last = b""
        for line in _filled(new):
            last = line
        if last == self._last_line():
            return
        try:
            if not os.path.sameopenfile(held.fileno(), new.fileno()):
                with open(held.fileno(), "rb", closefd=False) as old:
                    old.seek(0)
                    if not last or last in _filled(old):  # The search stops just after that line.
                        shutil.copyfileobj(old, new)
                        return
        except OSError:
            pass  # On a network file system, a file that another host removed is gone for good.
        warn(
            f"Another program changed {self.path} during the run, so it may lack lines. "
            "New lines go on at its end."
        )

    # Winding back

    def recode(self) -> None:
        """Mends a file that an editor saved as UTF-16, or with carriage returns alone."""
        first = next(self.lines(), b"")
        if (wide := first.startswith(UTF16_MARKS)) or b"\r" in first:
            text = self.path.read_text("utf-16" if wide else "utf-8", errors="replace")
            with replacing(self.path) as file:
                file.write(text.encode())

    def lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from _filled(file)

    def find(self, checksum: int | None, near: int) -> int | None:
        """The number of the line with that checksum, which is `near` unless someone edited it."""
        found = None
        for number, line in enumerate(self.lines() if checksum is not None else (), 1):
            if found and number > near:
                break
            if zlib.crc32(line) == checksum:
                found = number
        return found

    def rewind(self, lines: int, aside: Callable[[], Path]) -> int:
        """Keeps that many lines, or all there are, and says how many.

        The rest goes to a file of the same name in the folder `aside()`.
        """
        self.close()
        self.path.touch()
        kept = size = 0
        self._last = b""
        with self.path.open("r+b") as file:
            while kept < lines and (line := file.readline()):
                if not line.endswith(b"\n"):
                    if kept < lines - 1:  # A power cut tore it.
                        break
                    file.write(b"\n")  # An editor dropped the last newline.
                if _bare(line):
                    kept, self._last = kept + 1, line
                size = file.tell()
            if file.seek(0, os.SEEK_END) > size:
                file.seek(size)
                with (aside() / self.path.name).open("wb") as tail:
                    shutil.copyfileobj(file, tail)
                file.truncate(size)
        self._current()  # From here on, a change by another program is noticed.
        return kept
