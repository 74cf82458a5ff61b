"""Telling an update from a micro-batch, where the loop does not say."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer


class StepWatcher:
    """Watches the optimizers, but only once the loop is seen to accumulate gradients."""

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self._hooked = 0
        self._stepped = [False]  # In a list, so that the optimizers' hooks hold nothing else.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooked": 0}  # A copy of an optimizer has no hooks.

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
