"""Callbacks for other libraries' trainers. Each imports its library only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..observers.observer_list import ObserverList
from ..problems import require
from .adapter import checked_list

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from transformers import TrainerCallback


def lightning_callback(obs: ObserverList) -> Callback:
    """A callback for `Trainer(callbacks=[...])`, whose checkpoints then hold the list's state.

    What `training_step` returns is the context, and what validation logs is published. With
    several optimizers, the list counts one step for each batch in which any of them stepped,
    where Lightning's `global_step` counts each optimizer's step. It needs the extra `lightning`.

    The module must be built on `lightning.pytorch`, and is the list's task unless that has one. The
    names that validation logs must differ from the list's own. `min_epochs` and `min_steps` can
    overrule a stop. After a resume in mid-epoch, Lightning decides the order of the data. For
    several devices, use the strategy "ddp".

    Args:
        obs: The list that gets the trainer's events. When it asks to stop, the trainer stops.

    Example:
        trainer = Trainer(callbacks=[oo.integrations.lightning_callback(obs)])
    """
    require("lightning.pytorch", "lightning")
    from .lightning import LightningCallback

    return LightningCallback(checked_list("lightning_callback", obs))


def transformers_callback(obs: ObserverList) -> TrainerCallback:
    """A callback for `Trainer(callbacks=[...])`, whose checkpoints then hold the list's state.

    Each update is a batch with the Trainer's own loss, and what it evaluates is published. A loss
    that the Trainer takes over tokens is weighed by them, and any other by its rows. With
    `load_best_model_at_end`, the run ends before those weights are loaded.

    The model is the list's task unless that has one. A NaN loss, which the Trainer hides by
    default, is shown. Whether the Trainer saves after a stop is up to its `save_strategy`.

    Args:
        obs: The list that gets the Trainer's events.
    """
    require("transformers", "transformers")
    from .transformers import TransformersCallback

    return TransformersCallback(checked_list("transformers_callback", obs))
