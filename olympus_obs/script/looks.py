"""Looking closely, then backing off: which updates get the costly checks."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle

#: So many updates are looked at: at the start, after a change, and each time in between.
AT_START, AFTER_A_CHANGE, IN_BETWEEN = 48, 4, 3
# The updates between two looks. They are primes, so as not to fall in step with a loop's period.
_GAPS = (139, 131, 149, 127)


class Looks:
    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self.closely = True
        #: The updates until that changes.
        self.left = AT_START
        self._gaps, self._on_change = cycle(_GAPS), on_change

    def look(self, updates: int = AFTER_A_CHANGE) -> None:
        """Looks closely from now on, for at least so many updates."""
        if self.closely:
            self.left = max(self.left, updates)
        else:
            self.closely, self.left = True, updates
            self._on_change(True)

    def count_update(self, updates: int = 1) -> None:
        self.left -= updates
        if self.left <= 0:
            self.closely = not self.closely
            self.left = IN_BETWEEN if self.closely else next(self._gaps)
            self._on_change(self.closely)
