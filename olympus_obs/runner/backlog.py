"""Reading and logging a script's output many lines at a time, while it comes fast."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from threading import RLock, get_ident
from typing import Any

from .messages import remark

#: A row's step, epoch and elapsed seconds.
RowPosition = tuple[int, int, float]
#: It gives the present position, or None where that is not settled.
Locator = Callable[[], RowPosition | None]

#: No more writes than this wait, and no longer ones.
_MAX_ITEMS, _MAX_LENGTH = 100, 1000
#: So many writes within `_MAX_SECONDS` are a flood.
_FLOOD = 1000
#: Output waits only after an interval of the log with so few seconds, and so many writes.
_MAX_SECONDS, _MIN_ITEMS = 0.5, 5


class Backlog:
    """A step leaves the processor's caches cold, so ten lines cost little more to read than one.

    While a fast loop writes at most of its steps, that waits for the log's next row, with the
    position at which it was written. So does a flood of output, for a hundred lines. At all
    other times it is read at once.

    Args:
        flush: Is called after items were read, to write what they gave.
        locator: Gives the `Locator` for a flood in the calling thread, if that may wait.
    """

    def __init__(
        self,
        flush: Callable[[], None] = lambda: None,
        locator: Callable[[], Locator | None] = lambda: None,
    ) -> None:
        self._flush, self._locator = flush, locator
        self._items: deque[list[Any]] = deque()  # Each has its reader, itself and its position.
        self._lock = RLock()
        #: It is None while no output may wait. Only that of this thread ever does.
        self._locate: Locator | None = None
        self._thread = 0
        self._since = self._counted_at = 0.0
        self._count, self._has_failed = 0, False
        #: That of the item which is being read late.
        self.position: RowPosition | None = None

    def add(self, read: Callable[[Any], None], item: Any) -> None:
        self._count += 1
        if get_ident() == self._thread:
            items = self._items
            if self._locate and len(item) < _MAX_LENGTH:
                if item == "\n" and items and items[-1][0] is read:
                    items[-1][1] += item  # `print` writes a line's end apart from the line.
                    return
                if (position := self._locate()) and position[2] - self._since < _MAX_SECONDS:
                    if len(items) >= _MAX_ITEMS:
                        self._since = position[2]
                        self._read(items)
                    return items.append([read, item, position])
            self.release()
        self._read(deque([[read, item, None]]))
        if self._count >= _FLOOD and not self._locate and not self._items:
            self._look_for_flood()

    def _look_for_flood(self) -> None:
        began, self._counted_at, self._count = self._counted_at, time.perf_counter(), 0
        locate = self._locator() if self._counted_at - began < _MAX_SECONDS else None
        if locate and (position := locate()):
            self._locate, self._thread, self._since = locate, get_ident(), position[2]

    def release(self) -> None:
        """Before any other row is written. Nothing waits again until output has come fast."""
        self._locate = None
        if self._items:
            self._read(self._items)

    def forget(self) -> None:
        """In a forked process. What waits is its parent's."""
        self._locate, self._lock = None, RLock()
        self._items.clear()

    def end_interval(self, seconds: float, locate: Locator) -> None:
        """In the loop's thread, before the interval's row is written."""
        self.release()
        if self._count >= _MIN_ITEMS and seconds - self._since < _MAX_SECONDS:
            self._locate, self._thread = locate, get_ident()
        self._count, self._since = 0, seconds

    def _read(self, items: deque[list[Any]]) -> None:
        """After Ctrl-C, the items that are left go on waiting."""
        with self._lock:
            outer = self.position  # Reading may give a warning, which is output too.
            try:
                try:
                    while items and not self._has_failed:
                        read, item, self.position = items.popleft()
                        read(item)
                finally:
                    self.position = outer
                    self._flush()
            except Exception as error:
                self._has_failed, name = True, type(error).__name__
                remark(f"the script's output and numbers are kept no more, after {name}: {error}")
            if self._has_failed:
                items.clear()
