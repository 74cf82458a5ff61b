"""Telling an update from a micro-batch, where the loop does not say."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ..problems import warn


class Updates:
    """Watches the optimizers, but only once the loop is seen to accumulate gradients."""

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self._hooked = 0
        self._stepped = [False]  # In a list, so that the optimizers' hooks hold nothing else.
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooked": 0}  # A copy of an optimizer has no hooks.

    def reset(self) -> None:
        self._unfinished = self._lost = False

    def start_body(self) -> None:
        stepped = self._stepped

        def note(*_: Any) -> None:
            stepped[0] = True

        for optimizer in self.optimizers[self._hooked :]:
            weakref.finalize(self, optimizer.register_step_post_hook(note).remove)
        self._hooked, stepped[0] = len(self.optimizers), False

    @property
    def none_stepped(self) -> bool:
        """Whether optimizers are watched, and none has stepped since `start_body`."""
        return bool(self._hooked) and not self._stepped[0]

    def start_pass(self) -> None:
        if self._lost:
            warn(
                "The run had ended between two updates, and no checkpoint holds the gradients of "
                "its last micro-batches, so it does not go on exactly as one long run would. "
                "To avoid this, step the optimizer at each epoch's last batch too."
            )
        self.reset()

    def end_pass(self, accumulating: bool) -> None:
        self._unfinished = accumulating

    def state_dict(self) -> dict[str, bool]:
        return {"unfinished": self._lost or (self._unfinished and self.none_stepped)}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._unfinished, self._lost = False, state["unfinished"]
