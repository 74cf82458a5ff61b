"""How many predictions were right, with small batches judged many at a time."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from torch import Tensor, float32

from ..hooks.batch import Batch
from ..stats.accumulator import Accumulator
from ..stats.scalars import Total
from ..stats.series import Series

_SMALL = 4096  # Scores in a batch.
_MOST_BYTES = 2**16
_LABELS = [bytes(range(classes)) for classes in range(257)]


class _Queue(Accumulator):
    """Its fields are no part of the sums, so they are neither merged nor saved."""

    __slots__: tuple[str, ...] = ("classes", "scores", "targets")

    def __init__(self) -> None:
        self.classes = 0
        self.scores, self.targets = bytearray(), bytearray()


class Hits(_Queue):
    __slots__ = ("counted", "on_device", "right")

    def __init__(self) -> None:
        super().__init__()
        self.right = self.counted = 0
        #: Right, counted and faulty targets.
        self.on_device = Total()

    def catch_up(self) -> None:
        if self.targets:
            scores = np.ndarray((len(self.targets), self.classes), np.float32, self.scores)
            right = scores.argmax(1).astype(np.uint8) == np.frombuffer(self.targets, np.uint8)
            self.right += right.tobytes().count(1)
            self.counted += len(right)
            self.scores, self.targets = bytearray(), bytearray()

    def merge(self, other: Self) -> None:
        other.catch_up()
        super().merge(other)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return super().state_dict()


def put_off(batch: Batch, series: Series[Hits]) -> bool:
    """Checks and queues a small CPU batch of `(N, C)` and `(N,)`. False for any other.

    A training step pushes NumPy's code out of the processor's cache, and fetching it back costs
    more than a small arg-max.
    """
    scores, targets = batch.context.get("predictions"), batch.targets
    if not (
        type(scores) is type(targets) is Tensor
        and scores.dtype is float32
        and scores.is_cpu
        and targets.is_cpu
    ):
        return False
    try:
        array = scores.numpy(force=True)
        count, classes = array.shape
        if count * classes > _SMALL or not 1 < classes <= 256 or targets.ndim != 1:
            return False
        labels = bytearray(targets.tolist())
    except (TypeError, ValueError, RuntimeError):  # Another shape, or a target that is no byte.
        return False
    if len(labels) != count or labels.translate(None, _LABELS[classes]):
        return False
    hits = series.open if series.ready_for == batch.clock.epoch else series.next(batch.clock)
    if classes != hits.classes or len(hits.scores) > _MOST_BYTES:
        hits.catch_up()
        hits.classes = classes
    hits.scores += array.tobytes()
    hits.targets += labels
    return True
