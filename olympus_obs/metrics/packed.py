"""The tuned way into a stage for the usual CPU batch: as bytes, with hardly a call of NumPy.

A training step pushes NumPy's code out of the processor's cache, and fetching it back costs more
than the arithmetic of a small batch. A test holds this path to `labels.any_labels`.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from torch import Tensor

from ..hooks.batch import Batch
from ..stats.accumulator import Counter
from .options import KEYS
from .shapes import Reading

_SMALL = 2**14  # Bytes of scores, up to which the arg-max waits too.
_FULL = 2**17
_CLASSES = [bytes(range(classes)) for classes in range(257)]
_FLOAT, _WHOLE, _UNSIGNED = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint64)


def packed_labels(batch: Batch, reading: Reading) -> tuple[Any, tuple[int, bool]] | None:
    """For CPU scores `(N, C)` whose targets `(N,)` are all classes and all count; else None."""
    keys, class_dim, ignore_index, _ = reading
    scores, targets = batch.context.get("predictions"), batch.targets
    if not (type(scores) is type(targets) is Tensor and scores.is_cpu and keys == KEYS):
        return None
    if class_dim not in (1, -1) or (ignore_index is not None and ignore_index >= 0):
        return None
    try:
        scores = scores.numpy(force=True)
        count, classes = scores.shape
        if classes < 2 or scores.dtype is not _FLOAT or targets.shape != (count,):
            return None
        if scores.nbytes <= _SMALL and classes <= 256 and targets.is_cpu:
            if (labels := bytearray(targets.tolist())).translate(None, _CLASSES[classes]):
                return None
            return (scores.tobytes(), labels, (classes, True)), (classes, True)
        targets = targets.numpy()
        unsigned = targets.view(_UNSIGNED)  # A negative target is then too large as well.
        fits = targets.dtype is _WHOLE and unsigned.item(unsigned.argmax()) < classes
    except (TypeError, ValueError, RuntimeError):  # Other types and shapes, or no byte.
        return None
    if not (fits and scores.flags.c_contiguous):
        return None
    return (scores.argmax(1).tobytes(), targets.tobytes(), (classes, False)), (classes, True)


class LabelCounter(Counter):
    """Takes what `packed_labels` gives too."""

    #: The number of classes, and whether `_predictions` are scores and `_targets` single bytes.
    _layout = (0, False)
    _predictions: Any = b""
    _targets: Any = b""

    def add(self, rows: Any, kind: Any) -> None:
        if type(rows) is not tuple:
            return super().add(rows, kind)
        predictions, targets, layout = rows
        if layout != self._layout or len(self._predictions) > _FULL:
            self._unpack()
            self._layout, self._predictions, self._targets = layout, bytearray(), bytearray()
        self._predictions += predictions
        self._targets += targets

    def _unpack(self) -> None:
        (classes, are_scores), predictions, targets = self._layout, self._predictions, self._targets
        if not targets:
            return
        self._predictions, self._targets = bytearray(), bytearray()
        rows = np.empty((2, len(targets) // (1 if are_scores else 8)), _WHOLE)
        if are_scores:
            np.frombuffer(predictions, _FLOAT).reshape(-1, classes).argmax(1, out=rows[0])
        else:
            rows[0] = np.frombuffer(predictions, _WHOLE)
        rows[1] = np.frombuffer(targets, np.uint8 if are_scores else _WHOLE)
        super().add(rows.T, (classes, True))

    def flush(self) -> None:
        self._unpack()
        super().flush()

    def merge(self, other: Self) -> None:
        if len(other._predictions) > _SMALL // 4:
            other.flush()  # Or each read would take this arg-max again.
        super().merge(other)
        if other._targets:
            self.add((other._predictions, other._targets, other._layout), None)
