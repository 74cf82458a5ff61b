"""A request to stop, on its way to taking effect."""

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


def _stronger(first: Stop | None, second: Stop | None) -> Stop | None:
    """The first holds, unless only the second ends the process or raises."""
    if first is None or second is None:
        return first or second
    return max(first, second, key=lambda stop: (stop.urgent, stop.error is not None))


class Stopping:
    """A stop is requested on a rank, agreed by all, and in force from the next safe point."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.requested: Stop | None = None
        self.agreed: Stop | None = None
        self.in_force: Stop | None = None
        #: The stop's own safe point is over: nothing more is saved, or counts for a decision.
        self.halted = False
        #: The loop went on nonetheless.
        self.ignored = False

    def request(self, stop: Stop) -> None:
        self.requested = _stronger(self.requested, stop)

    def agree(self, stop: Stop | None) -> None:
        self.agreed = _stronger(self.agreed, stop)
