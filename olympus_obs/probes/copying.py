"""Copying a small CPU batch's scores and targets as bytes, with no operator of torch's."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .private import memory, never_compile

#: Scores in a batch, up to which a copy costs less than an arg-max.
FEW_SCORES = 4096
LOW_BYTES = slice(0 if sys.byteorder == "little" else 7, None, 8)  # Of 64-bit numbers.
_CLASSES = [bytes(range(classes)) for classes in range(257)]
_WHOLE = torch.int64

#: The bytes of 32-bit scores `(N, C)`, a byte for each target, and `C`.
Labels = tuple[bytes, bytes, int]


class Copier:
    """For scores `(N, C)` of one shape and type, and their 64-bit targets `(N,)`."""

    __slots__ = ("_column", "_scores_at", "_shape", "_targets_at", "classes", "dtype", "rows")

    def __init__(self, rows: int, classes: int, dtype: torch.dtype) -> None:
        self.rows, self.classes, self.dtype = rows, classes, dtype
        self._shape, self._column = (rows, classes), (rows,)
        self._scores_at = memory(dtype.itemsize * rows * classes)
        self._targets_at = memory(8 * rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, (*self._shape, self.dtype)

    def copy(self, scores: Any, targets: Any) -> tuple[bytes, bytes] | None:
        """None for any other kind of batch."""
        try:
            if (
                type(scores) is type(targets) is Tensor
                and scores.shape == self._shape
                and targets.shape == self._column
                and scores.dtype is self.dtype
                and targets.dtype is _WHOLE
                and scores.is_cpu
                and targets.is_cpu
                and scores.is_contiguous()
                and targets.is_contiguous()
                and (of_scores := scores.data_ptr())
                and (of_targets := targets.data_ptr())
            ):
                return self._scores_at(of_scores).raw, self._targets_at(of_targets).raw
        except RuntimeError:  # It is sparse or nested.
            pass
        return None


def as_labels(copied: tuple[bytes, bytes] | None, classes: int) -> Labels | None:
    """For a copy of 32-bit scores of up to 256 classes. None if a target is no class."""
    if copied is None:
        return None
    scores, wide = copied
    widened = bytearray(len(wide))
    widened[LOW_BYTES] = labels = wide[LOW_BYTES]
    if widened != wide or labels.translate(None, _CLASSES[classes]):
        return None
    return scores, labels, classes


def tensors_of(labels: Labels) -> tuple[Tensor, Tensor]:
    scores = torch.frombuffer(bytearray(labels[0]), dtype=torch.float32)
    return scores.view(-1, labels[2]), torch.tensor(list(labels[1]), device="cpu")


@functools.lru_cache(256)
def copier_of_labels(shape: tuple[int, ...]) -> Copier | None:
    """None unless `shape` is that of a few scores, whose copies `as_labels` can take."""
    is_small = len(shape) == 2 and 2 <= shape[1] <= 256 and 0 < shape[0] * shape[1] <= FEW_SCORES
    return Copier(shape[0], shape[1], torch.float32) if is_small else None


never_compile(Copier.__init__, Copier.copy)
