"""The summaries of the latest batches, whose whole can be had without merging them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

from .accumulator import A

_FAN_OUT = 4


class MovingWindow(Generic[A]):
    """Batches are numbered, and merged into aligned blocks of 4, 16, 64 and so on when first read.

    So the grouping of the sums depends on those numbers alone, and not on when they were read.
    """

    def __init__(self, merged: Callable[[Iterable[A]], A], first: int = 0) -> None:
        self._merged = merged
        self._blocks: dict[tuple[int, int], A] = {}  # By first batch and size.
        self.first = self._end = self._read = first
        # For each follower: the batch up to which it has had them, and those dropped since.
        self._followers: dict[str, tuple[int, list[A]]] = {}

    def __len__(self) -> int:
        return self._end - self.first

    def __iter__(self) -> Iterator[A]:
        return (self._blocks[number, 1] for number in range(self.first, self._end))

    def append(self, batch: A) -> None:
        self._blocks[self._end, 1] = batch
        self._end += 1

    def drop_oldest(self) -> None:
        for end, dropped in self._followers.values():
            if self.first < end:
                dropped.append(self._blocks[self.first, 1])
        size = 1
        while self._blocks.pop((self.first, size), None) is not None:
            size *= _FAN_OUT
        self.first += 1

    def mark(self, follower: str) -> None:
        """Notes that `follower` has the window as it is now."""
        self._followers[follower], self._read = (self._end, []), self._end

    def add_changes(self, follower: str, summary: Any) -> None:
        """Adds the batches that came since the follower's mark, and removes those that left."""
        end, dropped = self._followers[follower]
        for number in range(max(end, self.first), self._end):
            summary.merge(self._blocks[number, 1])
        for batch in dropped:
            summary.remove(batch)

    def unread(self) -> Iterator[A]:
        """The batches that have come since the last call of `blocks` or `mark`."""
        return (self._blocks[n, 1] for n in range(max(self._read, self.first), self._end))

    def blocks(self) -> list[A]:
        """The fewest blocks that cover the window, oldest first."""
        blocks, start, self._read = [], self.first, self._end
        while start < self._end:
            size = 1
            while start % (size * _FAN_OUT) == 0 and start + size * _FAN_OUT <= self._end:
                size *= _FAN_OUT
            blocks.append(self._block(start, size))
            start += size
        return blocks

    def _block(self, start: int, size: int) -> A:
        if (start, size) not in self._blocks:
            part = size // _FAN_OUT
            parts = (self._block(first, part) for first in range(start, start + size, part))
            self._blocks[start, size] = self._merged(parts)
        return self._blocks[start, size]
