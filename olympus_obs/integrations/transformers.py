"""Driving a list from the Trainer of transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..observers.observer_list import ObserverList
from ..problems import require
from .driver import checked_list

if TYPE_CHECKING:
    from transformers import TrainerCallback


def transformers_callback(obs: ObserverList) -> TrainerCallback:
    """A callback for `Trainer(callbacks=[...])`, whose checkpoints then hold the list's state.

    Each update is a batch with the Trainer's own loss, and what it evaluates is published.

    Args:
        obs: The list that gets the Trainer's events.
    """
    require("transformers", "transformers")
    from .transformers_hooks import ObserverCallback

    return ObserverCallback(checked_list("transformers_callback", obs))
