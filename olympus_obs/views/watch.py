"""Following a live job, through kills, resumes, fresh starts and the trials of a search.

It ends when the run is complete, pruned or stopped by `EarlyStopping`. After any other stop, a
failure or a kill, it waits for the resume. In a folder of trials it follows the running one, and
ends with the last trial of a sweep.
"""

from __future__ import annotations

import sys
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ..runs.finding import find_runs, listing
from ..runs.folder import own_file
from ..runs.formatting import format_value, printable
from ..runs.info import INFO_FILE
from ..runs.rows import POSITION_KEYS, Row
from ..runs.run import RUNNING, UNCONFIRMED, UNKNOWN, Run, read_standing
from ..runs.sweeps import read_sweep
from ..runs.trials import read_trials
from .console import tell
from .keys import all_keys, awaited

_BACKLOG = 10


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
        if self._alone:
            return self.run.is_final
        if (sweep := read_sweep(folder := self._path.expanduser())) is None:
            return False
        statuses = [trial["status"] for trial in read_trials(folder)]
        return sum(map(statuses.count, ("complete", "pruned", "failed"))) >= sweep.trials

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
        return status == RUNNING, own_file(directory, INFO_FILE).stat().st_mtime if info else 0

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


class LineView:
    """For a file or a pipe: the last few rows, then each new one, also after a resume."""

    def __init__(self, keys: Sequence[str] | None) -> None:
        self._keys = keys
        self._identity: tuple[Path, object] | None = None
        self._fingerprints = array("q")
        self._count = 0
        self._status = ""
        self._catching_up = True

    def open(self, directory: Path) -> Run:
        run = Run(directory)
        identity = (directory, run.info.get("id"))
        if identity != self._identity:
            if self._identity is not None:
                tell(f"A new run has started in {directory}.")
            self._identity, self._fingerprints, self._status = identity, array("q"), ""
        self._count = 0
        return run

    def update(self, run: Run, batches: Iterator[list[Row]]) -> None:
        rows = self._unseen(run, batches)
        if self._catching_up:
            rows = iter(deque(rows, _BACKLOG))
            if missing := awaited(run, self._keys):
                tell(f"Waiting for {listing(missing)}. Logged so far: {listing(all_keys([run]))}.")
            self._catching_up = False
        for row in rows:
            if line := self._line(row, run):
                print(line)
        sys.stdout.flush()
        if run.standing != self._status:
            self._status = run.standing
            tell(f"Status of {run.directory}: {self._status}.")

    def _unseen(self, run: Run, batches: Iterator[list[Row]]) -> Iterator[Row]:
        seen, step = self._fingerprints, 0
        for rows in batches:
            for row in rows:
                fingerprint = hash(repr(row))
                if self._count < len(seen) and seen[self._count] != fingerprint:
                    self._rewind(step)
                if self._count == len(seen):
                    seen.append(fingerprint)
                    yield row
                self._count += 1
                step = row["global_step"]
        if self._count < len(seen):
            self._rewind(run.history.global_step)

    def _rewind(self, step: int) -> None:
        del self._fingerprints[self._count :]
        tell(f"The log went back to step {step:,}, as on a resume.")

    def _line(self, row: Row, run: Run) -> str:
        left_out = POSITION_KEYS if self._keys else (*POSITION_KEYS, *run.counters)
        keys = [key for key in self._keys or row if key in row and key not in left_out]
        if not keys:
            return ""
        place = f"epoch {row['epoch']}  " if row["epoch"] else ""
        values = "  ".join(f"{key} {format_value(key, row[key])}" for key in keys)
        return printable(f"[{row['kind']}]  {place}step {row['global_step']:,}  {values}")
