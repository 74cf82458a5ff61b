"""The middle of numbers that come and go, at a cost that depends only on how many do."""

from __future__ import annotations

import heapq
import math

import numpy as np

from .stage import Array


class _Heap:
    """A removed number waits in a second heap until it comes to the top."""

    def __init__(self, ascending: list[float]) -> None:
        self.numbers = ascending
        self.removed: list[float] = []

    def __len__(self) -> int:
        return len(self.numbers) - len(self.removed)

    def top(self) -> float:
        while self.removed and self.removed[0] == self.numbers[0]:
            heapq.heappop(self.removed)
            heapq.heappop(self.numbers)
        return self.numbers[0]

    def pass_top(self, other: _Heap) -> None:
        self.top()
        heapq.heappush(other.numbers, -heapq.heappop(self.numbers))


class Halves:
    """The lower half is negated, and has the middle number of an odd count."""

    def __init__(self, numbers: Array) -> None:
        numbers, half = np.sort(numbers), (len(numbers) + 1) // 2
        self._lower = _Heap((-numbers[:half])[::-1].tolist())
        self._upper = _Heap(numbers[half:].tolist())

    def change(self, added: Array, removed: Array) -> None:
        lower, upper = self._lower, self._upper
        border = -lower.top() if lower else -math.inf
        for number in added.tolist():
            if number < border:
                heapq.heappush(lower.numbers, -number)
            else:
                heapq.heappush(upper.numbers, number)
        for number in removed.tolist():
            if lower and number <= -lower.top():
                heapq.heappush(lower.removed, -number)
            else:
                heapq.heappush(upper.removed, number)
        surplus = len(lower) - (len(lower) + len(upper) + 1) // 2
        source, target = (lower, upper) if surplus > 0 else (upper, lower)
        for _ in range(abs(surplus)):
            source.pass_top(target)

    def middle(self) -> float | None:
        lower, upper = self._lower, self._upper
        if len(lower) > len(upper):
            return -lower.top()
        return (upper.top() - lower.top()) / 2 if lower else None
