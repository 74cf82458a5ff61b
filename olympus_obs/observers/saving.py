"""The state dict of a list.

    version       the format's
    clock         the counts, and under `loop` all else that the list itself remembers
    <each key>    that observer's state dict

On several ranks every entry but `version` is `{"rank<r>": (entry,)}`. The tuples, here and
under `loop`, are what torch.distributed.checkpoint stores whole instead of key by key.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from ..accumulators.series import series_in
from ..data.position import LoaderPosition
from ..masking import is_masked, masked, with_secrets_of, without_secrets
from ..packing import pack, unpack
from ..problems import warn
from ..ranks import Ranks
from ..runs.info import jsonable
from .machine import RunState
from .members import RESERVED_KEYS, Members, Snapshot

VERSION = 2


class SavedPart(Protocol):
    def reset(self) -> None: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class Saving:
    def __init__(
        self,
        state: RunState,
        members: Members,
        ranks: Ranks,
        position: LoaderPosition,
        parts: dict[str, SavedPart],
    ) -> None:
        self._state, self._clock, self._members = state, state.clock, members
        self._ranks, self._position = ranks, position
        self.parts: dict[str, SavedPart] = {"costs": members, "place": position, **parts}
        self._stamp: tuple[Any, float] = (None, 0.0)

    def _seconds(self, event: float) -> float:
        """The clock's seconds, read once an event so that saving twice gives equal states."""
        moment = (self._clock.batches, event)
        if self._stamp[0] != moment:
            self._stamp = (moment, self._clock.seconds)
        return self._stamp[1]

    def state_dict(self, event: float) -> dict[str, Any]:
        loop: dict[str, Any] = self._state.state_dict()
        loop["run"]["trial"] = self._state.trial and masked(jsonable(self._state.trial))
        loop |= {name: part.state_dict() for name, part in self.parts.items()}
        loop["types"] = {m.key: type(m.given).__name__ for m in self._members}
        loop["ranks"] = self._ranks.size
        clock = self._clock.state_dict() | {"seconds": self._seconds(event), "loop": (loop,)}
        entries = {"clock": pack(clock, "The list's own state")}
        for member in self._members:
            # Observer.state_dict has made a copy; one that overrides it may not have.
            copy = type(member.observer).state_dict.__qualname__ != "Observer.state_dict"
            where = f"The state of {member.key}"
            entries[member.key] = without_secrets(
                pack(member.observer.state_dict(), where, copy=copy)
            )
        if self._ranks.size > 1:
            entries = {k: {f"rank{self._ranks.rank}": (entry,)} for k, entry in entries.items()}
        return {"version": VERSION, **entries}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> dict[str, list[str]]:
        entries, moved = self._own_entries(state)
        clock = unpack(entries["clock"])
        (loop,) = clock["loop"]
        if state["version"] == 1:
            _upgrade_version_1(clock, loop)
        keys = self._members.by_key
        types = {k: type(member.given).__name__ for k, member in keys.items()}
        matching = [k for k in keys if k in entries and loop["types"].get(k, types[k]) == types[k]]
        differences = {
            "missing": [key for key in keys if key not in matching],
            "unexpected": [k for k in entries if k not in matching and k not in RESERVED_KEYS],
        }
        if strict and any(differences.values()):
            raise ValueError(
                f"This state is from a different list: {describe(differences)}. Build the same "
                "list, or pass strict=False to load what matches."
            )
        self._load_observers({key: entries[key] for key in matching})
        loop["events"].setdefault("in_steps", not clock["has_epochs"])
        self._clock.load_state_dict(clock)
        self._state.load_state_dict(loop)
        self._stamp = (None, 0.0)
        for name, part in self.parts.items():
            part.load_state_dict(loop[name])
        if moved:
            self._redistribute(loop["ranks"], matching)
        return differences

    def _own_entries(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        """This rank's entries; or another's, and true, if the state has none that fit."""
        if not isinstance(state, Mapping) or not all(state.get(key) for key in RESERVED_KEYS):
            raise ValueError(
                "This is not the state of an ObserverList: it is missing 'version' or 'clock'. "
                "If it was saved with a prefix, take that off the keys."
            )
        if not isinstance(state["version"], int) or state["version"] > VERSION:
            raise ValueError(
                f"This state has format version {state['version']}, newer than {VERSION}. "
                "Upgrade olympus_obs to load it."
            )
        entries = {key: entry for key, entry in state.items() if key != "version"}
        if "loop" in entries["clock"]:
            return entries, self._ranks.size > 1
        own, first = f"rank{self._ranks.rank}", min(entries["clock"])
        (loop,) = entries["clock"][first][0]["loop"]
        fits = own in entries["clock"] and loop["ranks"] == self._ranks.size
        return {key: entry[own if fits else first][0] for key, entry in entries.items()}, not fits

    def _load_observers(self, entries: Mapping[str, Any]) -> None:
        """All of them or, if one fails, none."""
        snapshots = []
        for key, entry in entries.items():
            observer = self._members.by_key[key].observer
            snapshots.append(Snapshot(observer))
            try:
                saved = unpack(entry)
                if is_masked(saved):
                    saved = with_secrets_of(observer.state_dict(), saved)
                observer.load_state_dict(saved)
            except Exception as error:
                for snapshot in snapshots:
                    with suppress(Exception):
                        snapshot.restore()
                error.add_note(f"The state does not fit the observer {key!r}. Nothing was loaded.")
                raise

    def _redistribute(self, saved_ranks: int, keys: list[str]) -> None:
        rank, size = self._ranks.rank, self._ranks.size
        roles = rank == 0, rank == min(1, size - 1)
        states = (self._members.by_key[key].observer.state for key in keys)
        everything = [series for state in states for series in series_in(state).values()]
        if rank and saved_ranks == size and any(s.is_ahead_of_the_ranks for s in everything):
            warn(
                "This is another rank's state, so it lacks this rank's batches since the last "
                "merge. Call obs.sync() before you save it."
            )
        for series in everything:
            series.redistribute(*roles)
        self._clock.redistribute(*roles)
        self._position.redistribute(saved_ranks / size)
        if rank == 0 and saved_ranks != size:
            warn(
                f"This run was saved by {saved_ranks} ranks and goes on with {size}. Weights, "
                "counts and metrics are kept. The order of the data and the random draws cannot "
                "be those of an unbroken run."
            )


def _upgrade_version_1(clock: dict[str, Any], loop: dict[str, Any]) -> None:
    clock["has_epochs"] = True
    loop["results"] |= {"best": {"min": {}, "max": {}}, "best_unknown": loop["results"]["measured"]}
    position = loop["place"]
    position |= {
        "set_by_others": {},
        "unset_epoch": position["epoch"] if position["passes"] else None,
    }
    for saved in position["passes"].values():
        saved |= {"batch_size": None, "offset": 0}


def joined_ranks(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One state that every rank can load, from each rank's own."""
    if len(states) == 1:
        return states[0]
    keys = [key for key in states[0] if key != "version"]
    entries = {k: {rank: e for state in states for rank, e in state[k].items()} for k in keys}
    return {"version": VERSION, **entries}


def describe(differences: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{kind} keys {', '.join(keys)}" for kind, keys in differences.items() if keys)
