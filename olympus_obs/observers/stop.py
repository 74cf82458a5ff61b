"""A request to stop."""

from __future__ import annotations

from typing import NamedTuple


class Stop(NamedTuple):
    reason: str
    #: What the run's status becomes.
    status: str = "stopped"
    #: Raised in the loop once the run has ended cleanly.
    error: BaseException | None = None

    @property
    def urgent(self) -> bool:
        """Whether the process is about to exit, so that nothing long should be begun."""
        return isinstance(self.error, SystemExit)


def stronger(first: Stop | None, second: Stop | None) -> Stop | None:
    """The first holds, unless only the second ends the process or raises."""
    if first is None or second is None:
        return first or second
    return max(first, second, key=lambda stop: (stop.urgent, stop.error is not None))
