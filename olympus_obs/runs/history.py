"""What a log comes to: last values, best values and the epoch table, in one pass.

The best is chosen among whole epochs, validations and published values. The noisier step rows count
only for a value that has none of those.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .columns import Columns
from .modes import script_modes
from .rows import Row


class Reading(NamedTuple):
    """A value, and where in the run it was logged."""

    value: Any
    global_step: int
    epoch: int

    @property
    def place(self) -> int:
        """Equal for the same weights. A loop without batches has only its epochs to go by."""
        return self.global_step or -self.epoch


class History:
    """A summary of the rows added so far, which keeps the newest `table_rows` of its table.

    `modes` gives "min" or "max" for each value that has a best. The script's own numbers join it
    as they come.
    """

    def __init__(self, modes: Mapping[str, str], table_rows: int | None = None) -> None:
        self.global_step = 0
        self.epoch = 0
        self.finished_epochs = 0
        self.last: dict[str, Reading] = {}
        #: The keys of result rows, which a validation or `publish` gave.
        self.measured: set[str] = set()
        self.table_length = 0
        self.modes = dict(modes)
        #: What the latest row of training covers: a finished epoch, or else a range of steps.
        self.covered: int | range | None = None
        self._first: dict[str, Reading] = {}
        self._last_step_row = 0
        self._last_epoch_row: int | None = None
        self._best_of_steps: dict[str, Reading | None] = {}
        self._best_of_others: dict[str, Reading | None] = {}
        self._table_rows = table_rows
        self._table: dict[int, Row] = {}

    @property
    def best(self) -> dict[str, Reading]:
        """The best finite values. Step rows are noisy, so they count only if no others do."""
        merged = self._best_of_steps | self._best_of_others
        return {key: reading for key, reading in merged.items() if reading is not None}

    @property
    def table(self) -> list[Row]:
        """A row for each epoch, joined with its latest results; without epochs, for each result."""
        return list(self._table.values())

    def take_score(self, key: str, best: float | None, last: float | None) -> None:
        """For a trial that has no log: all that its search knows, which is not when."""
        if last is not None:
            self.last[key] = Reading(last, 0, 0)
            self._best_of_others[key] = None if best is None else Reading(best, 0, 0)

    def measured_once(self, key: str) -> bool:
        """Whether `key` is a result of one step only, as a final test is."""
        first, last = self._first.get(key), self.last.get(key)
        return bool(key in self.measured and first and last and first.place == last.place)

    def add(self, rows: list[Row], groups: list[Columns]) -> None:
        """Takes in `rows`, of which `groups` are the columns."""
        self.global_step, self.epoch = rows[-1]["global_step"], rows[-1]["epoch"]
        ends = [g.rows[-1]["global_step"] for g in groups if g.kind == "epoch"]
        end = self._last_epoch_row = max(ends, default=self._last_epoch_row)
        # A run's last few steps get their row after the epoch's, which says more.
        latest = rows
        if end == self.global_step:
            latest = [row for row in rows if row["kind"] != "step" or row["global_step"] != end]
        for key in dict.fromkeys(key for group in groups for key in group.keys):
            if reading := _first_reading(reversed(rows), key):
                said = _first_reading(reversed(latest), key) or self.last.get(key)
                self.last[key] = said if said and said.place == reading.place else reading
                if key not in self._first:
                    self._first[key] = _first_reading(rows, key) or reading
                    self.modes = script_modes([key]) | self.modes
        self._cover(latest, groups)
        for group in groups:
            finished = group.rows[-1]["epoch"] - (group.kind != "epoch")
            self.finished_epochs = max(self.finished_epochs, finished)
            if group.kind == "result":
                self.measured.update(group.keys)
            for key in self.modes.keys() & group.keys:
                if not group.of_steps:
                    self._improve(self._best_of_others, key, group)
                elif key not in self._best_of_others:
                    self._improve(self._best_of_steps, key, group)
        if self._table_rows != 0 and not all(group.of_steps for group in groups):
            self._join([row for row in rows if row["kind"] != "step"])

    def _cover(self, rows: list[Row], groups: list[Columns]) -> None:
        """A step row covers the steps since the step row before it."""
        steps = [row["global_step"] for g in groups if g.of_steps for row in g.rows[-2:]]
        before, self._last_step_row = [0, self._last_step_row, *steps][-2:]
        if row := next((row for row in reversed(rows) if row["kind"] != "result"), None):
            step = row["global_step"]
            since = range(min(before + 1, step), step + 1)
            self.covered = since if row["kind"] == "step" else row["epoch"]

    def _improve(self, best: dict[str, Reading | None], key: str, group: Columns) -> None:
        rows, values = group.numbers(key)
        if not values:
            return
        pick = min if self.modes[key] == "min" else max
        value = pick(filter(math.isfinite, values), default=None)
        held = best.setdefault(key, None)
        if value is not None and (held is None or pick(held.value, value) != held.value):
            row = rows[values.index(value)]
            best[key] = Reading(value, row["global_step"], row["epoch"])

    def _join(self, rows: list[Row]) -> None:
        # Outside an epoch a row's place is its step, negated so that the two cannot clash.
        places = [row["epoch"] or -row["global_step"] for row in rows]
        new = [place for place in dict.fromkeys(places) if place not in self._table]
        self.table_length += len(new)
        if self._table_rows is None:
            self._table |= {place: {} for place in new}
        else:
            kept = [*self._table, *new][-self._table_rows :]
            self._table = {place: self._table.get(place, {}) for place in kept}
        # A confusion matrix for every epoch would fit neither a cell nor the memory.
        left_out = ["kind", *(k for k, last in self.last.items() if isinstance(last.value, list))]
        for place, row in zip(places, rows, strict=True):
            if place in self._table:
                self._table[place] |= row
                for key in left_out:
                    self._table[place].pop(key, None)


def _first_reading(rows: Iterable[Row], key: str) -> Reading | None:
    row = next((row for row in rows if row.get(key) is not None), None)
    return None if row is None else Reading(row[key], row["global_step"], row["epoch"])
