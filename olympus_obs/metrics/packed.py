"""The tuned way into a stage for the usual CPU batch: as bytes, with hardly a call of NumPy.

A training step pushes NumPy's code out of the processor's cache, and fetching it back costs more
than the arithmetic of a small batch. A test holds this path to `labels.any_labels`.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..accumulators.accumulator import Counter
from ..losses.alignment import Alignment
from ..losses.weighing import WEIGHED
from ..observers.batch import Batch, Joined, Observed
from ..probes.copying import FEW_SCORES, LOW_BYTES, Copier, as_labels, copier_of_labels
from ..probes.events import IGNORED
from .options import KEYS
from .shapes import Pairing

_FULL = 2**16  # Bytes.
_SERIES = (Joined, Observed)
_FLOAT, _WHOLE, _UNSIGNED = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint64)


def packed_labels(batch: Batch, pairing: Pairing) -> tuple[Any, tuple[int, bool]] | None:
    """For CPU scores `(N, C)` whose targets `(N,)` are all classes and all count; else None."""
    keys, class_dim, ignore_index, _ = pairing
    if keys != KEYS or (ignore_index is not None and ignore_index >= 0):
        return None
    if type(context := batch.context) in _SERIES and (labels := context.labels):
        return (labels, (labels[2], True)) if class_dim in (None, 1, -1) else None
    scores, targets = context.get("predictions"), batch.targets
    if not (type(scores) is type(targets) is Tensor and scores.is_cpu):
        return None
    if (batch.losses.may_align or WEIGHED in context) and (seen := batch.weighed().alignment):
        is_asked = ignore_index == IGNORED and class_dim in (None, -1)
        return _padded_labels(scores, targets, seen) if is_asked else None
    if class_dim not in (None, 1, -1):
        return None
    if small := batch.shared.get(Copier):
        return small, (small[2], True)
    try:
        count, classes = shape = scores.shape
        batch.copier = copier = copier_of_labels(shape)
        if copier:
            copied = copier.copy(scores, targets) or copier.copy(scores.data.contiguous(), targets)
            if small := as_labels(copied, classes):
                return small, (classes, True)
        if classes < 2 or scores.dtype is not torch.float32:
            return None
        scores, targets = scores.data.numpy(), targets.numpy()
        if targets.dtype is not _WHOLE or targets.shape != (count,):
            return None
        unsigned = targets.view(_UNSIGNED)  # A negative target is then too large as well.
        if unsigned.item(unsigned.argmax()) >= classes or not scores.flags.c_contiguous:
            return None
    except (TypeError, ValueError, RuntimeError):  # Other types and shapes, or no byte.
        return None
    return (scores.argmax(1).tobytes(), targets.tobytes(), -classes), (classes, True)


def _padded_labels(scores: Tensor, targets: Tensor, seen: Alignment) -> Any:
    """For sequences `(N, T, C)` whose positions predict their own targets."""
    shape, classes = scores.shape, seen.classes
    is_usual = seen.class_dim == -1 and not seen.shift and seen.given is None and classes > 1
    if not (
        is_usual and targets.is_cpu and targets.ndim == 2 and shape == (*targets.shape, classes)
    ):
        return None
    if scores.dtype is not torch.float32 or targets.dtype is not torch.int64:
        return None
    labels = targets.numpy()
    labels = labels[counted := labels != seen.ignore_index]
    unsigned = labels.view(_UNSIGNED)
    if not (len(labels) and scores.is_contiguous()) or unsigned[unsigned.argmax()] >= classes:
        return None
    predicted = scores.data.numpy().argmax(2)[counted]
    return (predicted.tobytes(), labels.tobytes(), -classes), (classes, True)


class LabelCounter(Counter):
    """Takes what `packed_labels` gives too."""

    __slots__ = ("_layout", "_predictions", "_targets")

    def __init__(self) -> None:
        super().__init__()
        #: With scores and single bytes, the number of classes. With 64-bit labels, minus that.
        self._layout = 0
        self._predictions, self._targets = bytearray(), bytearray()

    def add(self, rows: Any, kind: Any) -> None:
        if type(rows) is not tuple:
            return super().add(rows, kind)
        predictions, targets, layout = rows
        if layout != self._layout or len(self._predictions) > _FULL:
            self._unpack()
            self._layout = layout
        self._predictions += predictions
        self._targets += targets

    def _unpack(self) -> None:
        classes, predictions, targets = self._layout, self._predictions, self._targets
        if not targets:
            return
        self._predictions, self._targets = bytearray(), bytearray()
        if classes > 0:
            scores = np.ndarray((len(targets), classes), _FLOAT, predictions)
            self.count_bytes(scores.argmax(1).tobytes()[LOW_BYTES], targets, classes)
        else:
            rows = np.frombuffer(predictions + targets, _WHOLE).reshape(2, -1)
            self.count(rows.T, (-classes, True))

    def count_bytes(self, predicted: bytes, targets: bytearray, classes: int) -> None:
        """Like `count`, for labels of one byte that are all classes and all count."""
        rows = np.frombuffer(predicted + targets, np.uint8).astype(_WHOLE).reshape(2, -1)
        self.count(rows.T, (classes, True))

    def flush(self) -> None:
        self._unpack()
        super().flush()

    def merge(self, other: Self) -> None:
        if len(other._predictions) > FEW_SCORES:
            other._unpack()  # Or each read would take this arg-max again.
        super().merge(other)
        if other._targets:
            self.add((other._predictions, other._targets, other._layout), None)
