"""The types that a configuration may name. Nothing else can be built from a file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

#: Each entry gives its class when called, so that a built-in is imported only if it is named.
TYPES: dict[str, Callable[[], Any]] = {}


def register(cls: T) -> T:
    """Lets a configuration name this observer or writer class, as `{"type": "ItsName"}`."""
    if not isinstance(cls, type):
        raise TypeError(f"@register goes on a class, not on {cls!r}.")
    if cls.__name__ in TYPES and (known := TYPES[cls.__name__]()).__module__ != cls.__module__:
        raise ValueError(
            f"The type {cls.__name__!r} is registered already, by {known.__module__}. "
            "Give your class another name."
        )
    TYPES[cls.__name__] = lambda: cls
    return cls
