"""What an observer may know of the run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from threading import get_ident
from types import MappingProxyType
from typing import Any

from ..data.randomness import Generator
from ..probes.stream import IN_HOOKS
from ..ranks import Ranks
from .batch import Batch
from .clock import Clock
from .machine import OUTSIDE, RunState, Stop, Trial
from .measurements import Best, Measurement, Measurements
from .stopwatch import Stopwatch

__all__ = ["Best", "Clock", "Measurement", "Oversized", "RunView", "Stop", "Trial"]


class Oversized(list[Any]):
    """The items of a published floating tensor that is too large for a log's row."""

    LIMIT = 100_000

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.tolist())
        self.shape = tuple(tensor.shape)


class RunView:
    """A list's run, to read and not to change. An observer has it as `self.observers.run`.

    Args:
        state, measurements, watch, ranks, batch, generators: The list's own parts. Only a list
            makes a view.

    Example:
        def on_end_batch(self, task, step, input=None, context=None):
            if not self.observers.run.accumulating:
                print("an update is over")
    """

    def __init__(
        self,
        state: RunState,
        measurements: Measurements,
        watch: Stopwatch,
        ranks: Ranks,
        batch: Batch,
        generators: Sequence[Generator],
    ) -> None:
        self._state, self._measurements, self._watch = state, measurements, watch
        self._ranks, self._batch, self._generators = ranks, batch, generators

    @property
    def status(self) -> str:
        """Either "new" or "running"; at the end "complete", "failed" or a stop's own."""
        return self._state.status

    @property
    def running(self) -> bool:
        """Whether the run has begun and is not closed."""
        return self._state.running

    @property
    def started(self) -> bool:
        """Whether there is something to go on from, in this process or restored."""
        return self._state.started

    @property
    def identity(self) -> object:
        """An object that is replaced when the list begins another run."""
        return self._state.identity

    @property
    def trial(self) -> Trial | None:
        """The `number`, `parameters` and `uid` of the latest trial."""
        return self._state.trial

    @property
    def accumulating(self) -> bool:
        """Whether the last batch was a micro-batch."""
        return self._state.accumulating

    @property
    def in_body(self) -> bool:
        """Whether the loop is in the body of a wrapper, so that more of that body will run."""
        return self._state.body != OUTSIDE

    @property
    def replaying(self) -> bool:
        """Whether a resumed epoch's body is doing again what it did before the checkpoint."""
        return self._state.replaying

    @property
    def stop(self) -> Stop | None:
        """The stop that all ranks know of: its `reason`, `status` and `error`."""
        return self._state.stop_agreed

    @property
    def stopping(self) -> bool:
        """Whether that stop has come into force, which it does at a safe point."""
        return self._state.stop_in_force is not None

    @property
    def halted(self) -> bool:
        """Whether that safe point is over. Nothing later is saved, or counts for a decision."""
        return self._state.halted

    @property
    def shared(self) -> bool:
        """Whether other ranks take part in what happens now."""
        return self._ranks.size > 1 and self._state.phase != "closed"

    @property
    def in_hook(self) -> bool:
        """Whether an observer of this list is running, and not the user's loop."""
        return self._watch.in_hook

    @staticmethod
    def any_in_hook() -> bool:
        """Whether this thread is in a hook of any list."""
        return get_ident() in IN_HOOKS.values()

    @property
    def batch(self) -> Batch:
        """The batch whose hooks are running. It is one object for the life of the list."""
        return self._batch

    @property
    def timing(self) -> Stopwatch:
        """Where the time goes, by the list's timer. It is one object for the life of the list.

        Read its `began`, `now`, `paused`, `data`, `shows_data`, `origin`, `device`, `pace()`
        and `eta()`.
        """
        return self._watch

    @property
    def generators(self) -> Sequence[Generator]:
        """The loop's own random generators, as far as `watch_objects` was told of them."""
        return tuple(self._generators)

    @property
    def prefix(self) -> str:
        """What the list puts before the name of each value."""
        return self._measurements.prefix

    @property
    def measured(self) -> Set[str]:
        """The names of the values that a validation or `publish` has given."""
        return self._measurements.names

    @property
    def undelivered(self) -> Sequence[Mapping[str, Any]]:
        """Measured values that all ranks have, and whose `on_measurement` is still to come."""
        return self._measurements.undelivered(shared=self.shared)

    def best(self, name: str, mode: str) -> Best | None:
        """The lowest measurement of `name` if `mode` is "min", or for "max" the highest."""
        return self._measurements.best[mode].get(name)

    @property
    def annotations(self) -> Mapping[str, Any]:
        """The facts that observers have posted with `annotate`."""
        return MappingProxyType(self._measurements.annotations)
