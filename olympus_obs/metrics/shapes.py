"""Lining predictions up with targets, with no broadcasting and no large copy.

What is on the CPU goes on as NumPy arrays, whose calls cost a fraction of torch's. What is on an
accelerator stays there, as tensors. The metrics' arithmetic reads the same for both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..accumulators.stage import as_numbers
from ..losses.alignment import are_classes
from ..observers.batch import BadBatch, Batch, Observed, is_floating
from .next_token import CLASSES_FIRST, IGNORED
from .options import KEYS, checked_keys, checked_type

_PIECE = 2**17  # Scores, which then stay in a processor's cache.
_PIECES_ON_A_DEVICE = 32  # There, each piece costs launches.


class Misfit(BadBatch):
    """The predictions are not of the kind that the metric is for."""


class Pairing(NamedTuple):
    """Which items of the context a metric compares, and how. Equal ones share their work."""

    keys: Sequence[str]
    #: None for the one that the loss took, or else 1.
    class_dim: int | None = 1
    ignore_index: int | None = None
    threshold: float | None = None

    def checked(self, metric: object) -> Pairing:
        owner = type(metric).__name__
        return Pairing(
            checked_keys(owner, self.keys, 2),
            checked_type(owner, "class_dim", self.class_dim, Integral, optional=True),
            checked_type(owner, "ignore_index", self.ignore_index, Integral, optional=True),
            checked_type(owner, "threshold", self.threshold, Real, optional=True),
        )


class Pair(NamedTuple):
    """Predictions and targets on one device. Tensors are still tensors."""

    predictions: Any
    targets: Any
    class_dim: int

    def is_elementwise(self) -> bool:
        """Whether there is one prediction for each target."""
        return _same_shape(self.predictions.shape, self.targets.shape)

    def has_classes(self, dim: int) -> bool:
        shape = list(self.predictions.shape)
        if not is_floating(self.predictions) or not -len(shape) <= dim < len(shape):
            return False
        return shape.pop(dim) > 1 and _same_shape(shape, list(self.targets.shape))

    def class_scores(self) -> Any:
        """A view of the scores with the classes last."""
        if self.has_classes(self.class_dim):
            return moved_last(self.predictions, self.class_dim)
        if self.has_classes(-1):
            raise self.mismatch("If the classes are in the last dimension, pass class_dim=-1.")
        if self.has_classes(1):
            raise self.mismatch("If the classes are in the second dimension, pass class_dim=1.")
        raise self.mismatch(
            "Give floating scores (N, C, ...) or labels (N, ...), for targets (N, ...). To compare "
            "other items of the context, pass keys=."
        )

    def label_columns(self, labels: int | None = None) -> tuple[Any, Any]:
        """Predictions and targets `(M, labels)`, with a column for each label of a sample."""
        shape, dim = self.predictions.shape, self.class_dim
        has_labels = len(shape) > 1 and -len(shape) <= dim < len(shape)
        if not (has_labels and self.is_elementwise() and labels in (None, shape[dim])):
            raise self.mismatch(
                f"With multilabel=True, give both as (N, {labels or 'C'}), or name the labels' "
                "dimension with class_dim=."
            )
        pair = (moved_last(each.reshape(shape), dim).reshape(-1, shape[dim]) for each in self[:2])
        return tuple(pair)

    def mismatch(self, fix: str) -> Misfit:
        return Misfit(f"got {self.shapes()}, which do not match. {fix}")

    def shapes(self) -> str:
        return (
            f"predictions of shape {tuple(self.predictions.shape)} and targets of shape "
            f"{tuple(self.targets.shape)}"
        )


def pair_of(batch: Batch, pairing: Pairing) -> Pair:
    predictions, targets = (numbers(batch[key], repr(key)) for key in pairing.keys)
    for array in (predictions, targets):
        if isinstance(array, Tensor) and not array.is_cpu:
            predictions, targets = _beside(array, predictions), _beside(array, targets)
            break
    class_dim, ignore_index, marked = pairing.class_dim, pairing.ignore_index, False
    follows = ignore_index is not None and pairing.keys == KEYS
    if hasattr(batch.context.get(pairing.keys[0]), CLASSES_FIRST):
        class_dim, marked = 1, True
    elif follows and are_classes(targets) and (alignment := batch.weighed().alignment):
        (targets, seen), marked = alignment.applied(predictions, targets), True
        class_dim = class_dim or seen
    if marked and ignore_index not in (IGNORED, None):
        targets = where(targets == IGNORED, ignore_index, targets)
    if class_dim is None and predictions.ndim == 3 == targets.ndim + 1:
        _check_class_dim(batch, pairing, predictions.shape)
    return Pair(predictions, targets, 1 if class_dim is None else class_dim)


def _check_class_dim(batch: Batch, pairing: Pairing, shape: Sequence[int]) -> None:
    """A batch with its classes last would have been refused, unless it has as many positions."""
    if shape[1] != shape[2] or isinstance(batch.context, Observed):  # That is as the loss got it.
        batch.classes_first.add(pairing.keys)
    elif pairing.keys not in batch.classes_first:
        raise BadBatch(
            f"got scores of shape {tuple(shape)}, with as many positions as classes. Say where the "
            "classes are, with class_dim=1 or class_dim=-1."
        )


def _beside(other: Tensor, array: Any) -> Tensor:
    # CUDA has read pageable memory by the time that the call returns. Pinned memory, or a copy to
    # another kind of device, may be read after the loop has written the next batch there.
    tensor = as_tensor(array)
    return tensor.to(other.device, non_blocking=other.is_cuda and not tensor.is_pinned())


def numbers(value: Any, what: str) -> Any:
    """A detached tensor, or a NumPy array. `what` names the value in an error."""
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    try:
        return as_numbers(value)
    except TypeError as error:
        wanted = "a tensor or an array of numbers"
        raise Misfit(
            f"needs {what} to be {wanted}, not a {type(value).__name__}. {error}", TypeError
        ) from None


def _same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether they differ only by dimensions of size 1, after the first."""
    return first == second or (
        [n for n in first if n != 1] == [n for n in second if n != 1]
        and (*first, 1)[0] == (*second, 1)[0]
    )


def by_piece(function: Callable[[Any, slice], Any], scores: Any) -> Any:
    """`function(piece, its place among the rows)` over scores `(..., C)` in pieces `(m, C)`.

    The results are joined. The temporaries take a bounded amount of memory.
    """
    most, rows, start = _PIECE, math.prod(scores.shape[:-1]), 0
    if isinstance(scores, Tensor) and not scores.is_cpu:
        most = max(32 * _PIECE, scores.numel() // _PIECES_ON_A_DEVICE)
    whole: Any = None
    for piece in _split(scores, most):
        place = slice(start, start := start + piece.shape[0])
        result = function(piece, place)
        if whole is None:
            if start == rows:
                return result
            # Small results that stayed between the temporaries would keep their memory from reuse.
            shape = (rows, *result.shape[1:])
            is_tensor = isinstance(result, Tensor)
            whole = result.new_empty(shape) if is_tensor else np.empty(shape, result.dtype)
        whole[place] = result
    return whole


def _split(scores: Any, most: int) -> Iterator[Any]:
    size = math.prod(scores.shape)
    if size <= most or scores.ndim == 1:
        yield scores.reshape(-1, scores.shape[-1])
    elif count := most * len(scores) // size:
        tensor = isinstance(scores, Tensor)
        parts = (
            scores.split(count) if tensor else np.split(scores, range(count, len(scores), count))
        )
        yield from parts if scores.ndim == 2 else (p.reshape(-1, scores.shape[-1]) for p in parts)
    else:
        for row in scores:
            yield from _split(row, most)


def as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array.copy())


def moved_last(array: Any, dim: int) -> Any:
    return array.movedim(dim, -1) if isinstance(array, Tensor) else np.moveaxis(array, dim, -1)


def where(condition: Any, chosen: Any, others: Any) -> Any:
    choose: Any = torch.where if isinstance(condition, Tensor) else np.where
    return choose(condition, chosen, others)
