"""Usual batches that have ended and are not yet sent, as plain numbers and bytes.

A training step pushes our code out of the processor's caches, and fetching it back costs more than
the arithmetic of a small batch. So hooks cost far less for a series of batches than for each.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from operator import mul
from typing import Any

from .batch import Joined


class HeldBatches:
    __slots__ = ("batches", "calls", "deadline", "is_being_sent", "lap_end", "lock", "unsent")

    def __init__(self, batches: list[Any]) -> None:
        #: Of each: its loss and size, and its `Labels` if it has predictions. The list is shared
        #: with the metrics, which must not hold on to `calls`.
        self.batches = batches
        #: The hooks that are to get them; and once that has begun, those that have not yet.
        self.calls: list[Any] = []
        self.unsent: Iterator[Any] | None = None
        #: A batch that ends at this time or later is no part of the series.
        self.deadline = -math.inf
        self.lap_end = 0.0, 0.0
        self.is_being_sent = False
        #: Another thread that reads a value sends the batches itself, and the loop waits for that.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldBatches, (self.batches,)

    def close(self) -> Joined:
        """Ends the series, and gives its context."""
        self.deadline, self.unsent = -math.inf, self.unsent or iter(self.calls)
        losses, sizes, labels = zip(*self.batches, strict=True)
        context = Joined(batch_size=(size := sum(sizes)), loss=sum(map(mul, losses, sizes)) / size)
        context.losses, context.sizes, context.lap_end = losses, sizes, self.lap_end
        if labels[0] is not None:
            scores, targets, classes = zip(*labels, strict=True)
            context.labels = b"".join(scores), b"".join(targets), classes[0]
        return context
