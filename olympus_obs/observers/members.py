"""The observers of a list: their keys, their order, and the state that they came with."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ..packing import pack, unpack
from .observer import Observer, traits_of
from .schedule import checked_priority

RESERVED_KEYS = ("version", "clock")


class Snapshot:
    """An observer's state now, to be put back exactly."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._names = set(vars(observer.state))
        self._state: dict[str, Any] | Exception
        try:
            self._state = pack(observer.state_dict(), type(observer).__name__)
        except Exception as error:  # It only matters if the snapshot is ever needed.
            self._state = error.with_traceback(None)

    def restore(self) -> None:
        if isinstance(self._state, Exception):
            raise self._state
        for name in set(vars(self._observer.state)) - self._names:
            delattr(self._observer.state, name)
        self._observer.load_state_dict(unpack(self._state))


class Member:
    """An observer in a list. `given` was appended; `observer`, usually the same, gets events."""

    __slots__ = ("calls", "fresh", "given", "key", "met", "observer", "seconds", "traits")

    def __init__(self, key: str, given: Observer, observer: Observer) -> None:
        self.key = key
        self.given = given
        self.observer = observer
        self.traits = traits_of(observer)
        self.fresh = Snapshot(observer)
        self.seconds = 0.0
        self.calls = 0
        #: Whether a batch has met its frequency, or it has been told that none did.
        self.met = False


class Members:
    def __init__(self) -> None:
        self.by_key: dict[str, Member] = {}
        self._ordered: list[Member] | None = None

    def free_key(self, observer: Observer, key: str | None) -> str:
        name = type(observer).__name__
        if any(member.given is observer for member in self.by_key.values()):
            raise ValueError(f"This {name} is in the list already. Make another instance.")
        if key is None:
            keys = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            return next(k for k in keys if k not in self.by_key and k not in RESERVED_KEYS)
        if not isinstance(key, str):
            raise TypeError(f"The key of {name} must be text, not {key!r}.")
        if key in self.by_key or key in RESERVED_KEYS:
            raise ValueError(f"The key {key!r} is taken. Give {name} another.")
        return key

    def add(self, member: Member) -> None:
        self.by_key[member.key] = member

    def clear(self) -> None:
        self.by_key = {}

    def reorder(self) -> None:
        self._ordered = None

    def __iter__(self) -> Iterator[Member]:
        """In call order."""
        if self._ordered is None:
            self._ordered = sorted(
                self.by_key.values(), key=lambda m: -checked_priority(m.key, m.observer.priority)
            )
        return iter(self._ordered)

    def costs(self) -> dict[str, dict[str, float]]:
        return {m.key: {"seconds": m.seconds, "calls": m.calls} for m in self}

    def reset(self) -> None:
        for member in self:
            member.fresh.restore()
            member.seconds, member.calls = 0.0, 0

    def state_dict(self) -> dict[str, Any]:
        return self.costs()

    def load_state_dict(self, costs: dict[str, Any]) -> None:
        for member in self:
            if member.key in costs:
                member.seconds = costs[member.key]["seconds"]
                member.calls = costs[member.key]["calls"]
