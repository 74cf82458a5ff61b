"""Following a live job, through kills, resumes, fresh starts and the trials of a search."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ..runs.finding import find_runs
from ..runs.info import INFO_FILE
from ..runs.rows import Row
from ..runs.run import RUNNING, UNCONFIRMED, UNKNOWN, Run, read_standing


class View(Protocol):
    def open(self, directory: Path) -> Run:
        """A run that keeps what this view needs. Its log is about to be read from the top."""

    def update(self, run: Run, batches: Iterator[list[Row]]) -> None:
        """Reads `batches`, the rows since the last call, to their end, and shows the run."""


class Watcher:
    """Keeps `view` up to date with the run at `path`, or with the current one of those in it."""

    def __init__(self, path: Path, view: View) -> None:
        self._path = path
        self._view = view
        directories = find_runs(path)
        self._alone = directories[0] in (path.expanduser(), path.expanduser().parent)
        self._alone &= len(directories) == 1
        self.run = view.open(_current(directories))
        self._grew = False

    @property
    def is_live(self) -> bool:
        if self.run.status in (UNKNOWN, UNCONFIRMED):
            return self._grew
        return self.run.status == RUNNING

    @property
    def is_over(self) -> bool:
        """A stopped, failed or killed run may be resumed, and a search may start another trial."""
        return self._alone and self.run.is_final

    def poll(self) -> None:
        if not self._alone and not self.is_live:
            with suppress(ValueError, FileNotFoundError):  # The trials' logs may have been moved.
                if (directory := _current(find_runs(self._path))) != self.run.directory:
                    self.run = self._view.open(directory)
        # The status is read before the rows, so a run seen to be over is shown to its last row.
        if not self.run.refresh():
            self.run = self._view.open(self.run.directory)
        self._grew = False
        try:
            self._view.update(self.run, self._batches())
        except ValueError:
            # A resume may have cut the log while it was read. Real damage is met again.
            self.run = self._view.open(self.run.directory)
            self._view.update(self.run, self._batches())

    def _batches(self) -> Iterator[list[Row]]:
        for rows in self.run.read_on():
            self._grew = True
            yield rows


def _current(directories: list[Path]) -> Path:
    """A live run if there is one, and else the one that started or ended last."""

    def rank(directory: Path) -> tuple[bool, float]:
        info, status = read_standing(directory)
        return status == RUNNING, (directory / INFO_FILE).stat().st_mtime if info else 0

    return max(reversed(directories), key=rank)


def follow(
    watcher: Watcher, interval: float, wait: float, sleep: Callable[[float], None] = time.sleep
) -> None:
    """Polls until the run is over, or no job has been at work for `wait` seconds."""
    idle = 0.0
    while True:
        watcher.poll()
        if watcher.is_live:
            idle = 0.0
        elif watcher.is_over or idle >= wait:
            return
        else:
            idle += interval
        sleep(interval)
