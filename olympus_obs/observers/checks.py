"""Mistakes in an observer that show at `append`, long before its hooks are due."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..problems import warn
from .observer import Observer, schedule_of
from .schedule import FREQUENCIES, checked_period, checked_priority, unit_of

_HOOKS = {
    name: list(inspect.signature(hook).parameters)[1:]
    for name, hook in vars(Observer).items()
    if name.startswith("on_")
}
_SYNONYMS = {"begin": "start", "before": "start", "after": "end", "training": "train"}
_SYNONYMS |= {"step": "batch", "iteration": "batch"}
# Methods that passed, since reading signatures would be half of the cost of starting a trial.
_fitting: set[tuple[str, object]] = set()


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
        signature = inspect.signature(hook)
    except ValueError:  # Some functions written in C do not tell.
        return
    try:
        signature.bind(*_HOOKS[name])
    except TypeError as error:
        raise TypeError(
            f"{owner}.{name}{signature} cannot be called as {name}({', '.join(_HOOKS[name])}): "
            f"{error}."
        ) from None
    if inspect.ismethod(hook):
        _fitting.add((name, hook.__func__))


@functools.cache
def _near_miss(name: str) -> str | None:
    words = sorted(_SYNONYMS.get(word, word) for word in name.split("_"))
    reordered = [hook for hook in _HOOKS if sorted(hook.split("_")) == words]
    return next(iter(reordered or difflib.get_close_matches(name, _HOOKS, 1, 0.86)), None)
