"""A file that grows by whole lines, and can be wound back."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from .durable import naming


class Journal:
    """A line is with the system when `append` returns, so it outlives a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: FileIO | None = None

    def append(self, text: str) -> None:
        if self._file is None:
            self._file = FileIO(self.path, "a")
        data = text.encode(errors="backslashreplace")
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            if written:
                self._file.truncate(self._file.tell() - written)
            raise naming(self.path, error) from error

    def sync(self) -> None:
        """Makes it outlive a power cut too."""
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def rewind(self, lines: int, aside: Callable[[], Path]) -> int:
        """Keeps that many lines, blank ones not counted, or all there are. Says how many.

        The rest goes to a file of the same name in the folder `aside()`.
        """
        self.close()
        self.path.touch()
        kept = size = 0
        with self.path.open("r+b") as file:
            while kept < lines and (line := file.readline()).endswith(b"\n"):
                kept += bool(line.removeprefix(b"\xef\xbb\xbf").strip())
                size += len(line)
            if kept == lines - 1 and line.strip():  # An editor dropped the last newline.
                file.write(b"\n")
                return lines
            if file.seek(0, os.SEEK_END) > size:
                file.seek(size)
                with (aside() / self.path.name).open("wb") as tail:
                    shutil.copyfileobj(file, tail)
                file.truncate(size)
        return kept
