"""The replay check: steps that a resume runs again should log what they logged before."""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..runs.modes import mode_by_name
from ..runs.rows import POSITION_KEYS, PROGRESS_KEYS, Row

UNCHECKED, EQUAL, CLOSE, DIFFERS = "unchecked", "equal", "close", "differs"

#: The relative difference that counts as rounding. Accelerators compute in fewer bits.
TOLERANCE, TOLERANCE_ON_ACCELERATOR = 1e-4, 1e-2
_NEAR_ZERO = 1e-7

# The names that people give to timings and memory, which no two runs share.
_ABOUT_THE_MACHINE = re.compile(
    r"(?<![a-z])((wall|run)?times?|timestamp|sec(ond)?s?|ms|minutes|hours|elapsed|duration|wall"
    r"|(wall)?clock|latency|dt|eta|speed|throughput|[fist]ps|mfu|[gt]?flops|util(ization)?|mem(ory)?"
    r"|v?ram|rss|bytes|[kmg]i?b|pid)(?![a-z])|[_/]s$",
    re.IGNORECASE,
)


def is_repeatable(name: str) -> bool:
    """A name that ends in a metric, as `speed_mae` does, is a result whatever it is of."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)
    last = re.split(r"[\W_]", name.lower())[-1]
    return not _ABOUT_THE_MACHINE.search(name) or (last != "cost" and bool(mode_by_name(last)))


class Position(NamedTuple):
    """Where a checkpoint was saved."""

    global_step: int
    finished_epochs: int
    current_epoch: int

    def precedes(self, row: Row) -> bool:
        """Whether `row` is surely later. One at this very position may be on either side."""
        epoch = self.finished_epochs if row["kind"] == "epoch" else self.current_epoch
        return bool(row["global_step"] > self.global_step or row["epoch"] > epoch)


class Difference(NamedTuple):
    name: str
    old: Any
    new: Any


class _Places:
    """Says what each row of a log covers. Only rows that cover the same can be compared."""

    def __init__(self) -> None:
        self._since: int | None = None

    def of(self, row: Row) -> tuple[Any, ...]:
        since = None
        if row["kind"] == "step":
            since, self._since = self._since, row["global_step"]
        return row["kind"], row["global_step"], row["epoch"], since


class Replay:
    """Compares new rows with rewound ones. The first row that is not exactly equal decides.

    Values whose mode is "max" count right answers, and so jump where rounding changes a single
    prediction.
    """

    def __init__(self, rewound: Iterable[Row], start: Position, modes: Mapping[str, str]) -> None:
        self.verdict = UNCHECKED
        #: What made the verdict "differs" or "close".
        self.difference: Difference | None = None
        self._start, self._counted = start, {n for n, mode in modes.items() if mode == "max"}
        self._old_places, self._new_places = _Places(), _Places()
        self._rewound: Iterator[Row] = iter(rewound)
        self._next = next(self._rewound, None)
        self._last_step = -1
        self._waiting: dict[tuple[Any, ...], deque[Any]] = defaultdict(deque)

    def is_over(self, global_step: int) -> bool:
        passed = self._next is None and global_step > self._last_step
        return passed or self.verdict in (CLOSE, DIFFERS)

    def check(self, row: Row, left_out: Collection[str], tolerance: float) -> None:
        pairs = [pair for pair in self._pairs(row) if pair.name not in left_out]
        unequal = [pair for pair in pairs if not _agree(pair.old, pair.new, 0)]
        far = [pair for pair in unequal if not _agree(pair.old, pair.new, tolerance)]
        if len(far) < len(unequal):  # Rounding is at work.
            far = [p for p in far if p.name not in self._counted and not isinstance(p.new, list)]
        if pairs:
            self.verdict = DIFFERS if far else CLOSE if unequal else EQUAL
            self.difference = next(iter(far or unequal), None)

    def _pairs(self, row: Row) -> Iterator[Difference]:
        while (old := self._next) is not None and old["global_step"] <= row["global_step"]:
            place = self._old_places.of(old)
            for name, value in self._comparable(old):
                self._waiting[place, name].append(value)
            self._last_step = max(self._last_step, old["global_step"])
            self._next = next(self._rewound, None)
        place = self._new_places.of(row)
        for name, value in self._comparable(row):
            if olds := self._waiting.get((place, name)):
                yield Difference(name, olds.popleft(), value)
                if not olds:
                    del self._waiting[place, name]

    def _comparable(self, row: Row) -> Iterator[tuple[str, Any]]:
        """Text is left out, since it may be a date or a path. So is what only ended a run."""
        for name, value in row.items() if self._start.precedes(row) else ():
            ours = name in POSITION_KEYS or name in PROGRESS_KEYS
            if not ours and _is_numbers(value) and is_repeatable(name):
                yield name, value


class Verdict(NamedTuple):
    #: "equal", "close", "differs", or "unchecked" if no number is in both logs.
    verdict: str
    #: Of the first row that is not exactly equal.
    global_step: int | None = None
    difference: Difference | None = None


def compare_logs(
    old: Iterable[Row], new: Iterable[Row], modes: Mapping[str, str], tolerance: float = TOLERANCE
) -> Verdict:
    """Compares two whole logs, as far as both go. `modes` are those of `run.json`."""
    replay = Replay(old, Position(-1, -1, -1), modes)
    for row in new:
        replay.check(row, (), tolerance)
        if replay.verdict in (CLOSE, DIFFERS):
            return Verdict(replay.verdict, row["global_step"], replay.difference)
    return Verdict(replay.verdict)


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float)


def _agree(old: Any, new: Any, tolerance: float) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(_agree(a, b, tolerance) for a, b in pairs)
    if old == new or (old != old and new != new):
        return True
    if not tolerance or not isinstance(old, float) or not isinstance(new, float):
        return False
    return math.isclose(old, new, rel_tol=tolerance, abs_tol=_NEAR_ZERO)
