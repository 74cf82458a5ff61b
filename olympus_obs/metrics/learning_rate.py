"""The optimizer's settings at its latest step."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ..observers.observer import Observer
from ..probes.optimizers import around_steps_of
from .options import checked_type


def checked_optimizer(owner: str, given: Any) -> torch.optim.Optimizer:
    optimizer = getattr(given, "optimizer", given)  # Accelerate and Lightning wrap it.
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{owner} needs an optimizer, not a {type(optimizer).__name__}.")
    return optimizer


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    settings = {}
    groups = optimizer.param_groups
    for index, group in enumerate(groups):
        suffix = f"_{group.get('name', index)}" if len(groups) > 1 else ""
        momentum = group["betas"][0] if "betas" in group else group.get("momentum")
        for name, value in (("lr", group.get("lr")), ("momentum", momentum)):
            if value is not None:  # Schedulers change a tensor in place.
                settings[name + suffix] = value.clone() if torch.is_tensor(value) else value
    return settings


class LearningRate(Observer):
    """`lr` and `momentum` (Adam's first beta) as they were at `optimizer.step()`.

    With several groups, each name ends in the group's `"name"` or index: `lr_0`, `lr_1`.

    Args:
        optimizer: The optimizer, or Accelerate's or Lightning's wrapper of it.
        name: A prefix for the names of the values.

    Example:
        obs = oo.ObserverList(oo.LearningRate(optimizer))
    """

    def __init__(self, optimizer: torch.optim.Optimizer, *, name: str = "") -> None:
        super().__init__()
        self.optimizer = checked_optimizer("LearningRate", optimizer)
        checked_type("LearningRate", "name", name, str, optional=True)
        self._prefix = f"{name}_" if name else ""
        self.state.settings = {}
        state = self.state  # The optimizer must not keep the observer alive.
        end = around_steps_of(
            self.optimizer, lambda own: setattr(state, "settings", _settings(own))
        )
        weakref.finalize(self, end)

    def value(self) -> dict[str, Any]:
        settings = self.state.settings
        if not settings and hasattr(self, "observers") and self.observers.clock.global_step:
            settings = _settings(self.optimizer)  # A GradScaler skips the first steps.
        return {self._prefix + key: float(value) for key, value in settings.items()}
