"""One accumulator over time and ranks: a window, readers' intervals, and the peers' share."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from .accumulator import Accumulator, fetch

A = TypeVar("A", bound=Accumulator)
Window = int | str

#: What the window `"epoch"` covers in a run that has no epochs.
RECENT_BATCHES = 100


class Clock(Protocol):
    """What a window needs to know of the run."""

    epoch: int
    has_epochs: bool


class Share(NamedTuple):
    """One rank's part of a series, as state dicts."""

    epoch: int
    window: dict[str, Any]
    intervals: dict[str, dict[str, Any]]


class Series(Generic[A]):
    """A batch is added to one accumulator, however many views of it there are.

    A series in an observer's `state` is saved with it, read from the device together with all
    others, and merged across ranks. Reading or saving never regroups its sums, so the last bit
    of a result does not depend on when a bar was drawn or a checkpoint taken.
    """

    def __init__(self, empty: Callable[[], A], window: Window) -> None:
        self._empty = empty
        self.window = window
        self._intervals: dict[str, A] = {}
        self.clear()

    def clear(self) -> None:
        # The window is _closed, then _recent, then open.
        self._closed = self._empty()
        self._recent: deque[A] = deque()
        self.open = self._empty()
        self._filled = False
        self._epoch = 0
        self.span = 0  # The number of batches in a moving window.
        self._intervals = {reader: self._empty() for reader in self._intervals}
        self._last_taker: str | None = None
        self._peers: A | None = None
        self._peers_age = 0
        # All ranks' window and intervals, merged in one order so that ranks agree to the bit.
        self._agreed: tuple[A, dict[str, A]] | None = None
        #: While `clock.epoch` is this, `next` would give `open` and do nothing else.
        self.ready_for: int | None = None

    def next(self, clock: Clock) -> A:
        """The accumulator to which the current batch is added."""
        if clock.epoch != self.ready_for:
            self._advance(clock)
        return self.open

    def latest(self) -> A | None:
        """The accumulator of the last batch, unless a reader has taken that."""
        return self.open if self._filled else None

    def _advance(self, clock: Clock) -> None:
        self._agreed = None
        span = self.window if isinstance(self.window, int) else 0
        if self.window == "epoch" and not clock.has_epochs:
            span = RECENT_BATCHES
        self._enter(clock.epoch if self.window == "epoch" and not span else 0, span)
        if span:
            self._cut()
            if len(self._recent) == span:
                self._recent.popleft()
            self._peers_age += 1
            if self._peers_age >= span:
                self._peers = None
        else:
            self.ready_for = clock.epoch
        self._filled = True

    def _enter(self, epoch: int, span: int) -> None:
        if (epoch, span) != (self._epoch, self.span):
            self._cut()
            self._closed, self._recent, self._peers = self._empty(), deque(), None
            self._epoch, self.span = epoch, span

    def _cut(self) -> None:
        if not self._filled:
            return
        self._last_taker = None
        piece, self.open = self.open, self._empty()
        self._filled, self.ready_for = False, None
        for interval in self._intervals.values():
            interval.merge(piece)
        if self.span:
            self._recent.append(piece)
        else:
            self._closed.merge(piece)

    def _merged(self, parts: Iterable[A | None]) -> A:
        total = self._empty()
        for part in parts:
            if part is not None:
                total.merge(part)
        return total

    def _own(self) -> A:
        return self._merged((self._closed, *self._recent, self.open))

    def current(self) -> A:
        """The window, with other ranks' batches as of the last merge."""
        if self._agreed is not None:
            return self._agreed[0]
        total = self._merged((self._peers, self._closed, *self._recent, self.open))
        fetch([total])
        return total

    def take(self, reader: str) -> A:
        """The batches since `reader` last asked; at its first call, none."""
        if reader == self._last_taker and self._filled:  # Its interval is the open piece alone.
            own, unused = self.open, self._intervals.pop(reader)
            self._cut()
        else:
            self._cut()
            own, unused = self._intervals.get(reader) or self._empty(), self._empty()
        self._intervals[reader], self._last_taker = unused, reader
        return own if self._agreed is None else self._agreed[1].pop(reader, own)

    def accumulators(self) -> Iterator[A]:
        yield from (self._closed, *self._recent, self.open, *self._intervals.values())

    def share(self) -> Share:
        intervals = {r: self._merged((i, self.open)) for r, i in self._intervals.items()}
        states = {reader: interval.state_dict() for reader, interval in intervals.items()}
        return Share(self._epoch, self._own().state_dict(), states)

    def receive(self, shares: Sequence[Share], rank: int) -> None:
        """Takes every rank's `share()`, this one's among them."""
        # A rank that had no batch in this epoch still holds an earlier one.
        epoch = max(share.epoch for share in shares)
        self._enter(epoch, self.span)
        windows = [self._loaded(s.window) if s.epoch == epoch else None for s in shares]
        self._peers = self._merged(windows[:rank] + windows[rank + 1 :])
        self._peers_age = 0
        intervals = {
            reader: self._merged(self._loaded(s.intervals.get(reader)) for s in shares)
            for reader in self._intervals
        }
        self._agreed, self.ready_for = (self._merged(windows), intervals), None

    @property
    def is_ahead_of_the_ranks(self) -> bool:
        """Whether it has had a batch since the last merge."""
        return self._agreed is None and self._filled

    def redistribute(self, keeps_own: bool, takes_peers: bool) -> None:
        """After all ranks loaded one rank's state: each of its two parts goes to a single rank."""
        parts = [(self._own(), keeps_own), (self._peers, takes_peers)]
        self._cut()
        intervals = self._intervals | (self._agreed[1] if self._agreed else {})
        epoch, span = self._epoch, self.span
        self.clear()
        self._epoch, self.span = epoch, span
        self._peers = self._merged(part for part, mine in parts if not mine)
        own = self._merged(part for part, mine in parts if mine)
        if span:
            self._recent.append(own)
        else:
            self._closed = own
        if keeps_own:
            self._intervals = intervals

    def _loaded(self, state: dict[str, Any] | None) -> A:
        accumulator = self._empty()
        if state is not None:
            accumulator.load_state_dict(state)
        return accumulator

    def state_dict(self) -> tuple[dict[str, Any]]:
        """In a tuple, which torch.distributed.checkpoint stores whole, whatever its shape."""
        fetch(self.accumulators())
        agreed = None
        if self._agreed is not None:
            window, intervals = self._agreed
            agreed = window.state_dict(), {r: i.state_dict() for r, i in intervals.items()}
        state = {
            "closed": self._closed.state_dict(),
            "recent": [piece.state_dict() for piece in self._recent],
            "open": self.open.state_dict() if self._filled else None,
            "intervals": {r: interval.state_dict() for r, interval in self._intervals.items()},
            "peers": None if self._peers is None else self._peers.state_dict(),
            "peers_age": self._peers_age,
            "agreed": agreed,
            "epoch": self._epoch,
            "span": self.span,
        }
        return (state,)

    def load_state_dict(self, saved: tuple[dict[str, Any]]) -> None:
        (state,) = saved
        self._closed = self._loaded(state["closed"])
        self._recent = deque(map(self._loaded, state["recent"]))
        self.open, self._filled = self._loaded(state["open"]), state["open"] is not None
        self._intervals = {r: self._loaded(saved) for r, saved in state["intervals"].items()}
        self._peers = state["peers"] and self._loaded(state["peers"])
        self._peers_age, self._epoch, self.span = state["peers_age"], state["epoch"], state["span"]
        self._agreed = self.ready_for = self._last_taker = None
        if state["agreed"] is not None:
            window, intervals = state["agreed"]
            self._agreed = self._loaded(window), {r: self._loaded(i) for r, i in intervals.items()}


def fetch_states(states: Iterable[object]) -> None:
    """Brings all that these observers' states have on a device to the host, in one transfer."""
    fields = [field for state in states for field in vars(state).values()]
    inner = [each for field in fields if isinstance(field, Series) for each in field.accumulators()]
    fetch(inner + [field for field in fields if isinstance(field, Accumulator)])


def series_in(state: object) -> dict[str, Series[Any]]:
    return {name: field for name, field in vars(state).items() if isinstance(field, Series)}
