"""What ranks tell each other: flags in passing, and with them, at a merge, their sums."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ranks import IN_PASSING, Ranks
from ..state.clock import Clock
from ..state.stop import Stop, Stopping
from ..stats.series import series_in
from .members import Members
from .results import Measurement, Results
from .triggers import Triggers


class Flags(NamedTuple):
    """One rank's news; or, as `exchange` returns it, what all agreed on."""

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
        clock: Clock,
        members: Members,
        triggers: Triggers,
        results: Results,
        stopping: Stopping,
        sync_every: int,
    ) -> None:
        self.ranks, self.sync_every = ranks, sync_every
        self._clock, self._members, self._triggers = clock, members, triggers
        self._results, self._stopping = results, stopping

    def sign(self) -> None:
        """Notes all that decides when this rank communicates, for others to compare."""
        described = []
        for member in self._members:
            observer = member.observer
            schedule = {"epoch": observer.frequency_epoch, "batch": observer.frequency_batch}
            periods = {u: n for u, n in (schedule | dict(observer.triggers)).items() if n}
            settings = [f"{n}={getattr(observer, n)!r}" for n in observer.same_on_all_ranks]
            names = ", ".join([type(observer).__name__, *settings, *observer.modes()])
            described.append(f"{member.key} ({names}) every {periods}")
        self.ranks.signature = "; ".join([*described, f"sync_every={self.sync_every}"])

    def exchange(self, point: str = IN_PASSING, *, merge: bool = False) -> Flags | None:
        """Stops and published values take effect here, on all ranks at once."""
        clock, rank = self._clock, self.ranks.rank
        members = self._members if merge else ()
        series = {(m.key, n): s for m in members for n, s in series_in(m.observer.state).items()}
        # Counts that are still on a device are read only if something needs them.
        needs_tokens = merge or any(t.unit == "tokens" for t in self._triggers.measured)
        own = Flags(
            clock.own_samples,
            int(clock.own_tokens.read() if needs_tokens else clock.own_tokens.host),
            clock.seconds,
            {member.key: member.seconds for member in self._members},
            clock.global_step,
            clock.batches + clock.behind,
            self._stopping.requested,
            self._results.outbox,
            {key: each.share() for key, each in series.items()},
        )
        everyone = self.ranks.gather(point, own)
        if not everyone:
            return None
        samples, tokens = sum(f.samples for f in everyone), sum(f.tokens for f in everyone)
        clock.peer_samples, clock.peer_tokens = samples - own.samples, tokens - own.tokens
        if merge:  # Ranks that took different numbers of batches fall into step again.
            clock.global_step = max(flags.global_step for flags in everyone)
            clock.behind = max(flags.batches for flags in everyone) - clock.batches
        for flags in everyone:
            self._stopping.agree(flags.stop)
        self._results.receive([flags.published for flags in everyone])
        for key, each in series.items():
            each.receive([flags.shares[key] for flags in everyone], rank)
        return everyone[0]._replace(samples=samples, tokens=tokens)
