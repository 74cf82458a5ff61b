"""`watch` for a file or a pipe: a line for each row."""

from __future__ import annotations

import sys
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..runs.finding import listing
from ..runs.formatting import format_value, printable
from ..runs.rows import POSITION_KEYS, Row
from ..runs.run import Run
from .console import tell
from .keys import all_keys, awaited

_BACKLOG = 10


class LineView:
    """Prints the last few rows, then each new one. After a resume, from the first that differs."""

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
