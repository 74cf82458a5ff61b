"""Lining predictions up with targets, with no broadcasting.

What is on the CPU comes back as NumPy arrays, whose calls cost a fraction of torch's. What is on
an accelerator stays there, as tensors. The metrics' arithmetic reads the same for both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..hooks.batch import BadBatch, Batch

_NUMPY_FLOATS = (torch.float32, torch.float64)


class Misfit(BadBatch):
    """The predictions are not of the kind that the metric is for."""


def as_tensor(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(array.copy())


def is_floating(array: Any) -> bool:
    return array.is_floating_point() if isinstance(array, torch.Tensor) else array.dtype.kind == "f"


def on_host(array: Any) -> Any:
    """A NumPy array if it is on the CPU: a view, or for half precision a float32 copy."""
    if not isinstance(array, torch.Tensor) or not array.is_cpu:
        return array
    narrow = array.is_floating_point() and array.dtype not in _NUMPY_FLOATS
    return (array.float() if narrow else array).numpy()


def _array(batch: Batch, key: str) -> Any:
    value = batch.item(key)
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise Misfit(
            f"needs {key!r} to be a tensor or an array of numbers, not a {type(value).__name__}.",
            TypeError,
        )
    return array


def pair_of(batch: Batch) -> tuple[Any, Any]:
    """Predictions and targets on one device. Tensors are still tensors."""
    predictions, targets = pair = _array(batch, "predictions"), _array(batch, "targets")
    for array in pair:
        if isinstance(array, torch.Tensor) and not array.is_cpu:
            return (
                as_tensor(predictions).to(array.device, non_blocking=True),
                as_tensor(targets).to(array.device, non_blocking=True),
            )
    return pair


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether they differ only by dimensions of size 1, after the first."""
    return first == second or (
        [n for n in first if n != 1] == [n for n in second if n != 1]
        and (*first, 1)[0] == (*second, 1)[0]
    )


def _has_classes(predictions: Any, targets: Any, class_dim: int) -> bool:
    shape = list(predictions.shape)
    if not is_floating(predictions) or not -len(shape) <= class_dim < len(shape):
        return False
    return shape.pop(class_dim) > 1 and same_shape(shape, list(targets.shape))


def check_class_scores(predictions: Any, targets: Any, class_dim: int) -> None:
    if _has_classes(predictions, targets, class_dim):
        return
    fix = "Give floating scores (N, C, ...) or labels (N, ...), for targets (N, ...)."
    if _has_classes(predictions, targets, -1):
        fix = "If the classes are in the last dimension, pass class_dim=-1."
    raise mismatch(predictions, targets, fix)


def mismatch(predictions: Any, targets: Any, fix: str) -> Misfit:
    return Misfit(
        f"got predictions of shape {tuple(predictions.shape)} and targets of shape "
        f"{tuple(targets.shape)}, which do not match. {fix}"
    )


def scores_by_row(batch: Batch, class_dim: int) -> tuple[Any, Any]:
    """Scores `(M, C)` and targets `(M,)`."""
    scores, targets = pair_of(batch)
    check_class_scores(scores, targets, class_dim)
    move: Any = torch.movedim if isinstance(scores, torch.Tensor) else np.moveaxis
    rows = move(scores, class_dim, -1).reshape(-1, scores.shape[class_dim])
    return on_host(rows), on_host(targets).reshape(-1)
