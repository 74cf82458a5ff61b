"""The types and priorities that a configuration may name. Nothing else can be built from a file."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

#: Each entry gives its class when called, so that a built-in is imported only if it is named.
TYPES: dict[str, Callable[[], Any]] = {}
PRIORITIES = {
    "HIGHEST": 200,
    "VERY_HIGH": 150,
    "HIGH": 50,
    "ABOVE_NORMAL": 25,
    "NORMAL": 0,
    "BELOW_NORMAL": -25,
    "LOW": -50,
    "VERY_LOW": -250,
    "LOWEST": -400,
}


def register(cls: T) -> T:
    """Lets a configuration name the observer or writer class `cls`, as `{"type": "ItsName"}`."""
    if not isinstance(cls, type):
        raise TypeError(f"@register goes on a class, not on {cls!r}.")
    if cls.__name__ in TYPES and (known := TYPES[cls.__name__]()).__module__ != cls.__module__:
        raise ValueError(
            f"The type {cls.__name__!r} is registered already, by {known.__module__}. "
            "Give your class another name."
        )
    TYPES[cls.__name__] = lambda: cls
    return cls


def nearest(name: object, names: Iterable[object], cutoff: float = 0.6) -> str | None:
    """The valid name that `name` is most like, whatever its case."""
    lowered = {str(each).lower(): str(each) for each in names}
    matches = difflib.get_close_matches(str(name).lower(), lowered, 1, cutoff)
    return lowered[matches[0]] if matches else None


def suggestion(name: object, names: Iterable[object]) -> str:
    """A sentence to follow the news that `name` is not among `names`."""
    valid = sorted(map(str, names))
    meant = nearest(name, valid)
    return f"Did you mean {meant!r}?" if meant else f"Available: {', '.join(valid) or 'nothing'}."
