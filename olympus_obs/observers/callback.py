"""An observer made of plain functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..hooks.observer import Observer


class Callback(Observer):
    """`Callback(on_end_epoch=fn)` calls `fn(task, epoch, context)`, each time unless throttled.

    Other keywords are those of `Observer`.
    """

    default_schedule: ClassVar[Mapping[str, float]] = {"epoch": 1, "batch": 1, "trial": 1}
    independent_units = True

    def __init__(self, **hooks: Callable[..., object] | int | str) -> None:
        options: dict[str, Any] = {n: hooks.pop(n) for n in list(hooks) if not n.startswith("on_")}
        super().__init__(**options)
        for name, function in hooks.items():
            if not callable(function):
                raise TypeError(f"Callback: {name} must be a function, not {function!r}.")
            setattr(self, name, function)
