"""Calling `set_epoch` of a loader, its samplers and its dataset, unless the user's code does."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..problems import code_in_reach, user_frames
from .loaders import samplers_of

#: The settings with which the last pass, of any list, left each object that has `set_epoch`.
_left: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def order_of(loader: Any) -> list[tuple[Any, int]]:
    """What decides the order of a pass, each with the number that its first epoch has."""
    return [*((sampler, 1) for sampler in samplers_of(loader)), (loader, 0)]


def note_epochs(*owners: Any) -> None:
    for owner in owners:
        if hasattr(owner, "set_epoch"):
            with suppress(TypeError):  # It has no hash, so each pass sees it for the first time.
                _left[owner] = _settings(owner)


class EpochSetter:
    """Someone else sets the epoch of an object that is not as the last pass left it."""

    def __init__(self) -> None:
        #: None until that has been seen either way.
        self.set_by_others: bool | None = None

    def set(self, owners: Iterable[tuple[Any, int]], finished: int) -> None:
        """Sets the epoch of all `owners` or of none, since one may pass it on to another."""
        owners = [(owner, first) for owner, first in owners if hasattr(owner, "set_epoch")]
        if self.set_by_others or not owners:
            return
        if not any(self._is_set(owner, finished) for owner, _ in owners):
            for owner, first in owners:
                owner.set_epoch(first + finished)
        note_epochs(*(owner for owner, _ in owners))

    def _is_set(self, owner: Any, finished: int) -> bool:
        settings, left = _settings(owner), None
        with suppress(TypeError):
            left = _left.get(owner)
        if left is not None and (finished or settings != left):
            self.set_by_others = self.set_by_others or settings != left
            return self.set_by_others
        if self.set_by_others is not None:
            return self.set_by_others
        epochs = [value for name, value in settings.items() if _names_an_epoch(name)]
        if left is None and any(isinstance(epoch, int | float) and epoch > 0 for epoch in epochs):
            self.set_by_others = _caller_sets_an_epoch() or None
            return True
        # `set_epoch(0)` leaves no trace, and nor does one whose number is kept out of sight.
        return not (epochs and finished) and _caller_sets_an_epoch()


def _names_an_epoch(name: str) -> bool:
    """Accelerate's loaders call it `iteration`."""
    return name == "iteration" or (
        name.lower().rstrip("_").endswith("epoch") and "per_" not in name
    )


def _settings(owner: Any) -> dict[str, Any]:
    """The numbers and texts in which an object could keep its epoch."""
    settings = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:  # Shared with its workers.
            value = value.item()
        with suppress(AttributeError):
            value = value.value  # Or shared as a multiprocessing.Value.
        if isinstance(value, int | float | str | None):
            settings[name] = value
    return {name: value for name, value in settings.items() if _names_an_epoch(name)} or settings


def _caller_sets_an_epoch() -> bool:
    return any("set_epoch" in code.co_names for f in user_frames() for code in code_in_reach(f))
