"""An observer made of plain functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .observer import Observer


class Callback(Observer, every={"epoch": 1, "batch": 1, "trial": 1}, keep_defaults=True):
    """An observer made of plain functions, which are called each time unless it is throttled.

    Args:
        hooks: Functions by the name of their hook, which take that hook's arguments. Other
            keywords are those of `Observer`.

    Example:
        oo.Callback(on_end_epoch=lambda task, epoch, context: print(epoch)).every(epoch=5)
    """

    def __init__(self, **hooks: Callable[..., object] | int | str) -> None:
        options: dict[str, Any] = {n: hooks.pop(n) for n in list(hooks) if not n.startswith("on_")}
        super().__init__(**options)
        for name, function in hooks.items():
            if not callable(function):
                raise TypeError(f"Callback: {name} must be a function, not {function!r}.")
            setattr(self, name, function)
