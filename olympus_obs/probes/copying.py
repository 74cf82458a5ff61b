"""Copying a small CPU batch's scores and targets as bytes, with no operator of torch's."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .private import memory

#: Scores in a batch, up to which a copy costs less than an arg-max.
FEW_SCORES = 4096
LOW_BYTES = slice(0 if sys.byteorder == "little" else 7, None, 8)  # Of 64-bit numbers.
_FLOAT, _WHOLE = torch.float32, torch.int64

#: The bytes of 32-bit scores `(N, C)`, a byte for each target, and `C`.
Labels = tuple[bytes, bytes, int]


class Copier:
    """For scores of one shape."""

    __slots__ = ("_classes", "_known", "_rows", "_scores_at", "_shape", "_targets_at", "_zeros")

    def __init__(self, rows: int, classes: int) -> None:
        self._shape, self._rows, self._classes = (rows, classes), (rows,), classes
        self._scores_at, self._targets_at = memory(4 * rows * classes), memory(8 * rows)
        self._known, self._zeros = bytes(range(classes)), 7 * rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, self._shape

    def copy(self, scores: Any, targets: Any) -> Labels | None:
        """None for any other kind of batch, or if a target is no class."""
        try:
            if not (
                type(scores) is type(targets) is Tensor
                and scores.shape == self._shape
                and targets.shape == self._rows
                and scores.dtype is _FLOAT
                and targets.dtype is _WHOLE
                and scores.is_cpu
                and targets.is_cpu
                and scores.is_contiguous()
                and targets.is_contiguous()
                and (of_scores := scores.data_ptr())
                and (of_targets := targets.data_ptr())
            ):
                return None
        except RuntimeError:  # It is sparse or nested.
            return None
        labels = (wide := self._targets_at(of_targets).raw)[LOW_BYTES]
        if wide.count(0) != self._zeros + labels.count(0) or labels.translate(None, self._known):
            return None
        return self._scores_at(of_scores).raw, labels, self._classes


@functools.lru_cache(256)
def copier_for(shape: tuple[int, ...]) -> Copier | None:
    """None unless `shape` is that of a few scores of classes."""
    is_small = len(shape) == 2 and 2 <= shape[1] <= 256 and 0 < shape[0] * shape[1] <= FEW_SCORES
    return Copier(*shape) if is_small else None
