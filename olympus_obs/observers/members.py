"""The observers of a list: the checks at `append`, their keys and order, and their first state."""

from __future__ import annotations

import difflib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..packing import pack, unpack
from ..problems import warn
from ..signatures import signature
from .observer import Observer, schedule_of, traits_of
from .schedule import FREQUENCIES, checked_period, checked_priority, unit_of

RESERVED_KEYS = ("version", "clock")
_HOOKS = {
    name: list(signature(hook).parameters)[1:]
    for name, hook in vars(Observer).items()
    if name.startswith("on_")
}
_SYNONYMS = {"begin": "start", "before": "start", "after": "end", "training": "train"}
_SYNONYMS |= {"step": "batch", "iteration": "batch"}
# Methods that passed, since reading signatures would be half of the cost of starting a trial.
_fitting: set[tuple[str, object]] = set()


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

    __slots__ = (
        *("calls", "fresh", "given", "has_values", "key", "met", "observer", "seconds", "traits"),
    )

    def __init__(self, key: str, given: Observer, observer: Observer) -> None:
        self.key = key
        self.given = given
        self.observer = observer
        self.traits = traits_of(observer)
        own_value = getattr(observer.value, "__func__", None) is not Observer.value
        self.has_values = own_value or own_hook(observer, "on_read_interval") is not None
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

    def reorder(self) -> None:
        self._ordered = None

    def __iter__(self) -> Iterator[Member]:
        """In call order."""
        if self._ordered is None:
            self._ordered = sorted(
                self.by_key.values(), key=lambda m: -checked_priority(m.key, m.observer.priority)
            )
        return iter(self._ordered)

    def state_dict(self) -> dict[str, dict[str, float]]:
        """What each observer has cost."""
        return {m.key: {"seconds": m.seconds, "calls": m.calls} for m in self}

    def reset(self) -> None:
        for member in self:
            member.fresh.restore()
            member.seconds, member.calls = 0.0, 0

    def load_state_dict(self, costs: dict[str, Any]) -> None:
        for member in self:
            if member.key in costs:
                member.seconds = costs[member.key]["seconds"]
                member.calls = costs[member.key]["calls"]


def own_hook(observer: Observer, name: str) -> Callable[..., Any] | None:
    """The observer's hook of that name, unless it is the base class's empty one."""
    hook: Callable[..., Any] | None = getattr(observer, name, None)
    inherited = name in _HOOKS and getattr(hook, "__func__", None) is vars(Observer)[name]
    return None if inherited else hook


def check_observer(observer: object) -> None:
    if not isinstance(observer, Observer):
        hint = "Subclass Observer, or wrap a function in Callback(on_end_batch=...)."
        if isinstance(observer, type):
            hint = f"Pass an instance: {observer.__name__}()."
        raise TypeError(f"{observer!r} is not an Observer. {hint}")
    owner = type(observer).__name__
    if not hasattr(observer.state, "__dict__"):
        raise TypeError(
            f"{owner}.state is a {type(observer.state).__name__}, but has to stay a namespace. "
            "Set its fields, as in self.state.count = 0."
        )
    if not callable(observer.value):
        raise TypeError(
            f"{owner}.value hides the method value(). Give that attribute another name."
        )
    checked_priority(owner, observer.priority)
    periods = [checked_period(owner, u, getattr(observer, n)) for u, n in FREQUENCIES.items()]
    throttled = []
    for name in dir(observer):
        if not name.startswith("on_") or not callable(hook := own_hook(observer, name)):
            continue
        if name in _HOOKS:
            _check_signature(owner, name, hook)
            throttled += [name] if unit_of(name[3:]) else []
        elif meant := _near_miss(name):
            warn(f"{owner}.{name} is not a hook, so no loop calls it. Did you mean {meant}?")
    chosen = any(name in vars(observer) for name in FREQUENCIES.values()) or any(
        name in vars(base)
        for base in type(observer).__mro__
        if base is not Observer
        for name in FREQUENCIES.values()
    )
    if throttled and not (any(periods) or schedule_of(observer).triggers or chosen):
        unit = unit_of(throttled[0][3:])
        warn(
            f"{owner} defines {', '.join(throttled)}, but all its frequencies are 0, so it never "
            f"runs. Set frequency_new_{unit} = 1, or call .every({unit}=1)."
        )


def _check_signature(owner: str, name: str, hook: Callable[..., Any]) -> None:
    if inspect.ismethod(hook) and (name, hook.__func__) in _fitting:
        return
    try:
        accepted = signature(hook)
    except ValueError:  # Some functions written in C do not tell.
        return
    try:
        accepted.bind(*_HOOKS[name])
    except TypeError as error:
        raise TypeError(
            f"{owner}.{name}{accepted} cannot be called as {name}({', '.join(_HOOKS[name])}): "
            f"{error}."
        ) from None
    if inspect.ismethod(hook):
        _fitting.add((name, hook.__func__))


@functools.cache
def _near_miss(name: str) -> str | None:
    words = sorted(_SYNONYMS.get(word, word) for word in name.split("_"))
    reordered = [hook for hook in _HOOKS if sorted(hook.split("_")) == words]
    return next(iter(reordered or difflib.get_close_matches(name, _HOOKS, 1, 0.86)), None)
