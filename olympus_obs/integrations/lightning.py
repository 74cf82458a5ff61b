"""Driving a list from Lightning's Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..observers.observer_list import ObserverList
from ..problems import require
from .driver import checked_list

if TYPE_CHECKING:
    from lightning.pytorch import Callback


def lightning_callback(obs: ObserverList) -> Callback:
    """A callback for `Trainer(callbacks=[...])`, whose checkpoints then hold the list's state.

    What `training_step` returns is the context, and what validation logs is published. With
    several optimizers, the list counts one step for each batch in which any of them stepped,
    where Lightning's `global_step` counts each optimizer's step. It needs the extra `lightning`.

    Args:
        obs: The list that gets the trainer's events. When it asks to stop, the trainer stops.

    Example:
        trainer = Trainer(callbacks=[oo.integrations.lightning_callback(obs)])
    """
    require("lightning.pytorch", "lightning")
    from .lightning_hooks import ObserverCallback

    return ObserverCallback(checked_list("lightning_callback", obs))
