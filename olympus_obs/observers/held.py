"""Usual batches that have ended and are not yet sent, as plain numbers and bytes.

A training step pushes our code out of the processor's caches, and fetching it back costs more than
the arithmetic of a small batch. So hooks cost far less for a series of batches than for each.
"""

from __future__ import annotations

import threading
from typing import Any

from .batch import Observed


class HeldBatches:
    __slots__ = ("batches", "calls", "ended", "is_being_sent", "lock")

    def __init__(self, batches: list[Any]) -> None:
        #: Of each: its loss and size, and its `Labels` if it has predictions.
        self.batches = batches
        #: The hooks that were due when the first was held.
        self.calls: list[Any] = []
        self.ended = 0.0, 0.0
        self.is_being_sent = False
        #: Another thread that reads a value sends the batches itself, and the loop waits for that.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldBatches, (self.batches,)

    def joined(self) -> Observed:
        losses, sizes, labels = zip(*self.batches, strict=True)
        context = Observed(loss=losses[-1], batch_size=sum(sizes))
        context.weight, context.length, context.ended = sizes[-1], len(sizes), self.ended
        context.earlier = list(zip(losses[:-1], sizes[:-1], strict=True))
        if labels[0] is not None:
            scores, targets, classes = zip(*labels, strict=True)
            context.labels = b"".join(scores), b"".join(targets), classes[0]
        return context
