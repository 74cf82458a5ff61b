"""A trial's score, and its course for the pruner, from the log that the trial is writing."""

from __future__ import annotations

import math
from pathlib import Path

from ..runs.columns import is_number
from ..runs.folder import own_file
from ..runs.info import INFO_FILE
from ..runs.rows import Row
from ..runs.run import Run

#: Where in a run a measurement was made, as a number that grows, and the best value until then.
Report = tuple[int, float]

_PLACES_PER_EPOCH = 1000


class Course:
    """The measurements of `key` that trials can be compared by.

    Updates are no measure of progress where the batch size varies, so a measurement's place is its
    epoch, and its number within the epoch. Step rows are noisy, and count only in a run that has
    nothing else. Of many epochs or measurements, the later ones are reported ever more sparsely.
    """

    def __init__(self, key: str, mode: str) -> None:
        self._key, self._pick = key, min if mode == "min" else max
        self._best = math.nan
        self._epoch = self._count = self._reported = 0
        self._takes_steps = True

    def add(self, rows: list[Row]) -> list[Report]:
        reports = []
        for row in (row for row in rows if is_number(row.get(self._key))):
            if self._takes_steps and (row["kind"] != "step" or row["epoch"]):
                self._takes_steps, self._best = False, math.nan
            if row["kind"] == "step" and not self._takes_steps:
                continue
            if math.isfinite(value := row[self._key]):
                self._best = value if math.isnan(self._best) else self._pick(self._best, value)
            if row["epoch"] > self._epoch:
                self._epoch, self._count, self._reported = row["epoch"], 0, 0
            self._count += 1
            if _is_kept(self._epoch) and _is_kept(self._count):
                self._reported += 1
                reports.append((self._epoch * _PLACES_PER_EPOCH + self._reported, self._best))
        return reports


def _is_kept(number: int) -> bool:
    """All up to 32, and then 16 for each doubling."""
    return number % (1 << max(0, number.bit_length() - 5)) == 0


class Scores:
    """Follows the run in `folder`. With `is_new`, the run that is there now is an old attempt."""

    def __init__(self, folder: Path, key: str | None, mode: str | None, is_new: bool) -> None:
        self._folder, self._key, self._mode = folder, key or "", mode or "min"
        self._old = self._stamp() if is_new else None
        self.run: Run | None = None

    def _stamp(self) -> tuple[int, int] | None:
        try:
            found = own_file(self._folder, INFO_FILE).stat()
        except FileNotFoundError:
            return None
        return found.st_ino, found.st_mtime_ns

    def read_on(self) -> list[Report]:
        if self.run is None or not self.run.refresh():
            if self._stamp() in (None, self._old):
                return []
            self.run = Run(self._folder, modes={self._key: self._mode})
            self._course = Course(self._key, self._mode)
        return [report for rows in self.run.read_on() for report in self._course.add(rows)]

    @property
    def best(self) -> float | None:
        """The best finite value, the same that `show` and `compare` give."""
        found = self.run and self.run.history.best.get(self._key)
        return found.value if found else None

    @property
    def last(self) -> float | None:
        found = self.run and self.run.history.last.get(self._key)
        return found.value if found and is_number(found.value) else None

    @property
    def names(self) -> list[str]:
        """Of all numbers that the run has logged."""
        run = self.run
        return [key for key in run.results if is_number(run.history.last[key].value)] if run else []
