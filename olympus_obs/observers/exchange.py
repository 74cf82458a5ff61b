"""What ranks tell each other: counts and stops every few updates, and at a merge their sums too."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..accumulators.series import series_in
from ..ranks import IN_PASSING, Ranks
from .machine import RunState, Stop
from .measurements import Measurement, Measurements
from .members import Members
from .observer import modes_of, schedule_of
from .triggers import Triggers


class RankStatus(NamedTuple):
    """What one rank sends; or, as `exchange` returns it, what all agreed on."""

    samples: int
    tokens: int
    seconds: float
    spent: dict[str, float]
    global_step: int
    batches: int
    stop: Stop | None
    published: list[Measurement]
    shares: dict[tuple[str, str], Any]


class Exchange:
    def __init__(
        self,
        ranks: Ranks,
        state: RunState,
        measurements: Measurements,
        members: Members,
        triggers: Triggers,
        sync_every: int,
    ) -> None:
        self.ranks, self.sync_every = ranks, sync_every
        self._state, self._measurements = state, measurements
        self._members, self._triggers = members, triggers

    def connect(self) -> None:
        self.sign()
        self.ranks.connect()

    def sign(self) -> None:
        """Notes all that decides when this rank communicates, for others to compare."""
        described = []
        for member in self._members:
            observer = member.observer
            schedule = {"epoch": observer.frequency_epoch, "batch": observer.frequency_batch}
            periods = {u: n for u, n in {**schedule, **schedule_of(observer).triggers}.items() if n}
            settings = [f"{n}={getattr(observer, n)!r}" for n in member.traits.same_on_ranks]
            names = ", ".join([type(observer).__name__, *settings, *modes_of(observer)])
            described.append(f"{member.key} ({names}) every {periods}")
        self.ranks.sign("; ".join([*described, f"sync_every={self.sync_every}"]))

    def exchange(self, point: str = IN_PASSING, *, merge: bool = False) -> RankStatus | None:
        """Stops and published values take effect here, on all ranks at once."""
        clock, rank = self._state.clock, self.ranks.rank
        members = self._members if merge else ()
        series = {(m.key, n): s for m in members for n, s in series_in(m.observer.state).items()}
        # Counts that are still on a device are read only if something needs them.
        needs_tokens = merge or any(t.unit == "tokens" for t in self._triggers.measured)
        own = RankStatus(
            clock.own_samples,
            int(clock.own_tokens.read() if needs_tokens else clock.own_tokens.host),
            clock.seconds,
            {member.key: member.seconds for member in self._members},
            clock.global_step,
            clock.batches + clock.behind,
            self._state.stop_requested,
            self._measurements.outbox,
            {key: each.share() for key, each in series.items()},
        )
        everyone = self.ranks.gather(point, own)
        if not everyone:
            return None
        samples, tokens = sum(f.samples for f in everyone), sum(f.tokens for f in everyone)
        clock.meet_peers(samples - own.samples, tokens - own.tokens)
        if merge:  # Ranks that took different numbers of batches fall into step again.
            clock.catch_up(max(f.global_step for f in everyone), max(f.batches for f in everyone))
        for status in everyone:
            self._state.agree_stop(status.stop)
        self._measurements.receive([status.published for status in everyone])
        for key, each in series.items():
            each.receive([status.shares[key] for status in everyone], rank)
        return everyone[0]._replace(samples=samples, tokens=tokens)
