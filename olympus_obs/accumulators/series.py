"""One accumulator over time and ranks: a window, readers' intervals, and the peers' share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Protocol

from .accumulator import A, Accumulator
from .moving import MovingWindow
from .samples import Removable
from .stage import Stage, fetch

Window = int | str

#: What the window `"epoch"` covers in a run that has no epochs.
RECENT_BATCHES = 100


class Epochs(Protocol):
    """What a series needs to know of the clock."""

    epoch: int
    has_epochs: bool


class SeriesPart(NamedTuple):
    """One rank's part of a series, as state dicts."""

    #: The window's epoch and span.
    place: tuple[int, int]
    window: dict[str, Any]
    intervals: dict[str, dict[str, Any]]
    #: Whether `window` has only the batches since the last merge.
    is_news: bool
    #: Whether so much has left a moving window that the ranks had better start anew.
    is_worn: bool


def _merged(empty: Callable[[], A], parts: Iterable[A | None]) -> A:
    total = empty()
    for part in parts:
        if part is not None:
            total.merge(part)
    return total


class Series(Generic[A]):
    """A batch is added to one accumulator, however many views of it there are.

    A series in an observer's `state` is saved with it, read from the device together with all
    others, and merged across ranks. Reading or saving never regroups its sums, so the last bit
    of a result does not depend on when a bar was drawn or a checkpoint taken.
    """

    def __init__(self, empty: Callable[[], A], window: Window) -> None:
        self._empty, self._merged = empty, partial(_merged, empty)
        self.window = window
        self._intervals: dict[str, A] = {}
        self.clear()

    def clear(self) -> None:
        # The window is _closed, then _recent, then open.
        self.open: A | None = None
        self._begin(0, 0)
        self._intervals = {reader: self._empty() for reader in self._intervals}
        self._last_taker: str | None = None
        self._peers_age = 0
        # All ranks' window and intervals, merged in one order so that ranks agree to the bit.
        self._agreed: tuple[A, dict[str, A]] | None = None
        #: Whether it has had a batch since the last merge.
        self.is_ahead_of_the_ranks = False
        #: While `clock.epoch` is this, a batch goes to `open` and nothing else has to happen.
        self.ready_for: int | None = None

    def _begin(self, epoch: int, span: int, first: int = 0) -> None:
        self._epoch, self.span = epoch, span  # The span is the batches in a moving window.
        self._closed: A | None = None
        self._recent: MovingWindow[A] = MovingWindow(self._merged, first)
        self._peers: A | None = None
        # Where every sample is kept, these last from one read or merge to the next, and so does
        # what they have sorted. Each has the number of the window's first batch when it was made.
        self._kept: tuple[A, int] | None = None
        self._sent: tuple[A, A, int] | None = None  # All ranks' samples, and the peers'.
        self._unsent: A | None = None

    @cached_property
    def _kinds(self) -> tuple[bool, bool]:
        empty = self._empty()
        return empty.keeps_samples(), isinstance(empty, Removable)

    def _lasts(self) -> bool:
        """Whether one summary can follow the window, so that a read pays only for the changes."""
        keeps_samples, removable = self._kinds
        return keeps_samples and (removable or not self.span)

    def _is_worn(self, first: int) -> bool:
        """What has been removed from a summary takes memory until a new one is made."""
        return self._recent.first - first > self.span

    def _place(self, clock: Epochs) -> tuple[int, int]:
        if self.window == "epoch":
            return (clock.epoch, 0) if clock.has_epochs else (0, RECENT_BATCHES)
        return 0, self.window if isinstance(self.window, int) else 0

    def target(self, clock: Epochs) -> A:
        """Where the current batch belongs. The window moves on only at `commit`."""
        goes_on = not self.span and self._place(clock) == (self._epoch, 0)
        return self.open if goes_on and self.open is not None else self._empty()

    def commit(self, summary: A, clock: Epochs) -> None:
        self._enter(*self._place(clock))
        if self.span:
            self._cut()
            while len(self._recent) >= self.span:
                self._recent.drop_oldest()
            self._peers_age += 1
            if self._peers_age >= self.span:
                self._peers = None
        else:
            self.ready_for = clock.epoch
        self.open, self._agreed, self.is_ahead_of_the_ranks = summary, None, True

    def pass_over(self, clock: Epochs) -> None:
        """A batch adds nothing, but the window of an earlier epoch is over all the same."""
        if (place := self._place(clock))[0] != self._epoch:
            self._enter(*place)
            self._agreed, self.is_ahead_of_the_ranks = None, True

    def next(self, clock: Epochs) -> A:
        """`target` and `commit` in one, for a batch that is sure to be added."""
        if clock.epoch == self.ready_for and self.open is not None:
            return self.open
        self.commit(summary := self.target(clock), clock)
        return summary

    def _enter(self, epoch: int, span: int) -> None:
        if (epoch, span) != (self._epoch, self.span):
            self._cut()
            self._begin(epoch, span)

    def _cut(self) -> None:
        if (piece := self.open) is None:
            return
        self.open = self.ready_for = self._last_taker = None
        for interval in self._intervals.values():
            interval.merge(piece)
        if self.span:
            return self._recent.append(piece)
        if self._closed is None:
            self._closed = self._empty()
        self._closed.merge(piece)
        if self._unsent is not None:
            self._unsent.merge(piece)

    def _own(self, peers: A | None = None) -> A:
        fetch(self.stages())
        return self._merged((peers, self._closed, *self._recent.blocks(), self.open))

    def current(self) -> A:
        """The window, with other ranks' batches as of the last merge."""
        if self._agreed is not None:
            return self._agreed[0]
        if self._peers is self._closed is None and self.open is not None and not self.span:
            fetch(self.open.stages())
            return self.open  # It is the whole window.
        if self._peers is not None or not self._lasts():
            return self._own(self._peers)
        fetch(self.stages())
        self._cut()
        if not self.span:
            return self._empty() if self._closed is None else self._closed
        if self._kept is None or self._is_worn(self._kept[1]):
            self._kept = self._merged(self._recent), self._recent.first
        else:
            self._recent.add_changes("reads", self._kept[0])
        self._recent.mark("reads")
        return self._kept[0]

    def take(self, reader: str) -> A:
        """The batches since `reader` last asked; at its first call, none."""
        ready_for = self.ready_for
        if reader == self._last_taker and self.open is not None:  # That piece is all of them.
            own, unused = self.open, self._intervals.pop(reader)
            self._cut()
        else:
            self._cut()
            own = self._intervals[reader] if reader in self._intervals else self._empty()
            unused = self._empty()
        self._intervals[reader], self._last_taker = unused, reader
        if ready_for is not None:  # So that the next batch need not find its place anew.
            self.open, self.ready_for = self._empty(), ready_for
        return own if self._agreed is None else self._agreed[1].pop(reader, own)

    def stages(self) -> Iterator[Stage]:
        """All that may hold tensors on a device."""
        parts = [self._closed, *self._recent.unread(), self.open, self._unsent]
        parts += self._intervals.values()
        return (stage for part in parts if part is not None for stage in part.stages())

    def share(self) -> SeriesPart:
        if self._sent is None:
            window = self._own()
        else:
            self._cut()
            window = self._merged((self._unsent,))
            self._recent.add_changes("ranks", window)
        intervals = {r: self._merged((i, self.open)) for r, i in self._intervals.items()}
        states = {reader: interval.state_dict() for reader, interval in intervals.items()}
        is_worn = self._sent is not None and self._is_worn(self._sent[2])
        place = self._epoch, self.span
        return SeriesPart(place, window.state_dict(), states, self._sent is not None, is_worn)

    def receive(self, shares: Sequence[SeriesPart], rank: int) -> None:
        """Takes every rank's `share()`, this one's among them."""
        # A rank that has had no batch in this window still holds an earlier one.
        self._enter(*(place := max(share.place for share in shares)))
        is_news = {share.is_news for share in shares if share.place == place}
        if len(is_news) > 1:  # One rank alone has loaded a state. The next merge is whole.
            self._sent = self._unsent = None
            return
        windows = [self._loaded(s.window) if s.place == place else None for s in shares]
        peers, whole = self._merged(windows[:rank] + windows[rank + 1 :]), self._merged(windows)
        first = self._recent.first
        if self._sent is not None:
            self._sent[0].merge(whole)
            self._sent[1].merge(peers)
            whole, peers, first = self._sent
        self._sent = self._unsent = None
        if self._lasts() and not any(share.is_worn for share in shares):
            self._cut()
            self._recent.mark("ranks")
            self._sent, self._unsent = (whole, peers, first), self._empty()
        intervals = {
            reader: self._merged(self._loaded(s.intervals.get(reader)) for s in shares)
            for reader in self._intervals
        }
        self._peers, self._peers_age, self._agreed = peers, 0, (whole, intervals)
        self.ready_for, self.is_ahead_of_the_ranks = None, False

    def redistribute(self, keeps_own: bool, takes_peers: bool) -> None:
        """After all ranks loaded one rank's state: each of its two parts goes to a single rank."""
        parts = [(self._own(), keeps_own), (self._peers, takes_peers)]
        self._cut()
        intervals = self._intervals | (self._agreed[1] if self._agreed else {})
        epoch, span = self._epoch, self.span
        self.clear()
        self._begin(epoch, span)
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
        fetch(self.stages())
        agreed = None
        if self._agreed is not None:
            window, intervals = self._agreed
            agreed = window.state_dict(), {r: i.state_dict() for r, i in intervals.items()}
        state = {
            "closed": (self._empty() if self._closed is None else self._closed).state_dict(),
            "recent": [piece.state_dict() for piece in self._recent],
            "first": self._recent.first,
            "open": None if self.open is None else self.open.state_dict(),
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
        self._begin(state["epoch"], state["span"], state.get("first", 0))
        self._closed = self._loaded(state["closed"])
        for piece in state["recent"]:
            self._recent.append(self._loaded(piece))
        self.open = None if state["open"] is None else self._loaded(state["open"])
        self._intervals = {r: self._loaded(saved) for r, saved in state["intervals"].items()}
        self._peers = None if state["peers"] is None else self._loaded(state["peers"])
        self._peers_age = state["peers_age"]
        self._agreed = self.ready_for = self._last_taker = None
        if state["agreed"] is not None:
            window, intervals = state["agreed"]
            self._agreed = self._loaded(window), {r: self._loaded(i) for r, i in intervals.items()}
        self.is_ahead_of_the_ranks = self._agreed is None and self.open is not None


def series_in(state: object) -> dict[str, Series[Any]]:
    return {name: field for name, field in vars(state).items() if isinstance(field, Series)}


def fetch_states(states: Iterable[object]) -> None:
    """Brings the series and accumulators in observers' states to the host, in one transfer."""
    fields = (field for state in states for field in vars(state).values())
    fetch(s for field in fields if isinstance(field, Series | Accumulator) for s in field.stages())
