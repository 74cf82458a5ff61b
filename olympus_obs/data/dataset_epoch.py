"""Calling a dataset's `set_epoch`, unless the user's code or the loader does."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from ..problems import user_frames


def _settings(dataset: Any) -> dict[str, Any]:
    """The numbers and texts in which a dataset could keep its epoch."""
    settings = {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:  # Shared with its workers.
            value = value.item()
        with suppress(AttributeError):
            value = value.value  # Or shared as a multiprocessing.Value.
        if isinstance(value, int | float | str | None):
            settings[name] = value
    named = {n: value for n, value in settings.items() if n.lower().rstrip("_").endswith("epoch")}
    return named or settings


class DatasetEpoch:
    """Someone else sets the epoch if the dataset is not as the last pass left it."""

    def __init__(self, set_by_others: bool | None = None) -> None:
        #: None until that has been seen either way.
        self.set_by_others = set_by_others
        self._left: tuple[int, dict[str, Any]] | None = None

    def set(self, loader: Any, epoch: int) -> None:
        dataset: Any = getattr(loader, "dataset", None)
        if self.set_by_others or hasattr(loader, "set_epoch") or not hasattr(dataset, "set_epoch"):
            return
        settings = _settings(dataset)
        if self._left is not None and self._left[0] == id(dataset):
            self.set_by_others = settings != self._left[1]
        elif self.set_by_others is None and _looks_set(settings):
            return self.note(loader)
        if not self.set_by_others:
            dataset.set_epoch(epoch)
        self.note(loader)

    def note(self, loader: Any) -> None:
        if hasattr(dataset := getattr(loader, "dataset", None), "set_epoch"):
            self._left = id(dataset), _settings(dataset)


def _looks_set(settings: dict[str, Any]) -> bool:
    """At first sight. If the dataset does not show its epoch, the calling code has to tell."""
    epochs = [value for name, value in settings.items() if "epoch" in name.lower()]
    if epochs:
        return any(isinstance(epoch, int | float) and epoch > 0 for epoch in epochs)
    return any("set_epoch" in frame.f_code.co_names for frame in user_frames())
