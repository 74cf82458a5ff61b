"""Reading the output of a fast loop several steps at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

#: A row's step, epoch and elapsed seconds.
RowPosition = tuple[int, int, float]

_MAX_ITEMS = 1000
#: Output waits only after an interval of the log with so few seconds, and so many writes.
_MAX_SECONDS, _MIN_ITEMS = 0.5, 5


class Backlog:
    """A step leaves the processor's caches cold, so ten lines cost little more to read than one.

    While a fast loop writes at most of its steps, that waits for the log's next row, with the
    position at which it was written. At all other times it is read at once.
    """

    def __init__(self) -> None:
        self._items: deque[tuple[Callable[[Any], None], Any, RowPosition]] = deque()
        #: It gives None where the position is not settled. It is None itself while nothing waits.
        self._locate: Callable[[], RowPosition | None] | None = None
        self._thread = self._count = 0
        self._since = 0.0
        #: That of the item which is being read late.
        self.position: RowPosition | None = None

    def add(self, read: Callable[[Any], None], item: Any) -> None:
        self._count += 1
        if self._locate and get_ident() == self._thread:
            # `print` writes a line's end apart from the line.
            position = self._items[-1][2] if item == "\n" and self._items else self._locate()
            if position and position[2] - self._since < _MAX_SECONDS and self._count < _MAX_ITEMS:
                return self._items.append((read, item, position))
            self.release()
        read(item)

    def release(self) -> None:
        """Before any other row is written. Nothing waits again until an interval has ended."""
        self._locate = None
        while self._items:
            read, item, self.position = self._items.popleft()
            try:
                read(item)
            finally:
                self.position = None

    def end_interval(self, seconds: float, locate: Callable[[], RowPosition | None]) -> None:
        """In the loop's thread, before the interval's row is written."""
        self.release()
        if self._count >= _MIN_ITEMS and seconds - self._since < _MAX_SECONDS:
            self._locate, self._thread = locate, get_ident()
        self._count, self._since = 0, seconds
