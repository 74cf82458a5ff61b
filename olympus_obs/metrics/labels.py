"""From scores to labels, once a batch for all the metrics that need them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hooks.batch import BadBatch, Batch
from .shapes import Misfit, check_class_scores, is_floating, on_host, pair_of, same_shape

#: Predicted labels and targets, as vectors; and the number of classes, if the scores show it.
Labels = tuple[Any, Any, int | None]

_BLOCK = 2**18
_WHOLE, _UNSIGNED = np.dtype(np.int64), np.dtype(np.uint64)


def labels_of(batch: Batch, class_dim: int, threshold: float | None) -> Labels:
    labels = usual_labels(batch) if abs(class_dim) == 1 else None
    if labels is None:
        shared = batch.sharing()
        key = (class_dim, threshold)
        shared[key] = labels = shared.get(key) or _labels(batch, class_dim, threshold)
    return labels


def usual_labels(batch: Batch) -> Labels | None:
    """`_labels` for CPU scores `(N, C)` whose targets `(N,)` are all classes; else None.

    For a small batch, the general checks and masks cost several times the arg-max.
    """
    if (known := batch.labels) is not None:
        return known  # type: ignore[no-any-return]
    scores, targets = batch.context.get("predictions"), batch.targets
    if not (type(scores) is type(targets) is Tensor and scores.is_cpu):
        return None
    try:
        scores, targets = scores.numpy(force=True), targets.numpy()
        (count, classes), (same_count,) = scores.shape, targets.shape
    except (TypeError, ValueError, RuntimeError):  # bfloat16, or other shapes.
        return None
    if count == same_count > 0 and targets.dtype is _WHOLE and scores.dtype.char in "fd":
        unsigned = targets.view(_UNSIGNED)  # A negative target is then too large as well.
        if unsigned.item(unsigned.argmax()) < classes > 1:
            batch.labels = labels = scores.argmax(1), targets, classes
            return labels
    return None


def _labels(batch: Batch, class_dim: int, threshold: float | None) -> Labels:
    predictions, targets = pair_of(batch)
    classes = None
    if not same_shape(predictions.shape, targets.shape):
        check_class_scores(predictions, targets, class_dim)
        predicted, classes = argmax(predictions, class_dim), predictions.shape[class_dim]
    elif not is_floating(predictions):
        predicted = on_host(predictions)
    elif threshold is None:
        raise Misfit(
            f"got one score for each target (shape {tuple(predictions.shape)}), and needs a "
            "threshold: threshold=0 for logits, or threshold=0.5 for probabilities. "
            "For labels, pass integers."
        )
    else:  # A NaN counts as the greater, as in an arg-max.
        predicted, classes = ~(on_host(predictions) <= threshold), 2
    return predicted.reshape(-1), on_host(targets).reshape(-1), classes


def argmax(scores: Any, dim: int) -> Any:
    """As `torch.argmax`, which on the CPU is many times slower than NumPy's."""
    if isinstance(scores, Tensor) and not scores.is_cpu:
        return scores.argmax(dim)
    if scores.itemsize >= 4 or dim % scores.ndim == 0 or not len(scores):
        return on_host(scores).argmax(dim)
    # Half precision is widened in blocks that stay in the cache.
    rows = max(1, _BLOCK * len(scores) // max(1, scores.nbytes))
    blocks = (scores[start : start + rows] for start in range(0, len(scores), rows))
    return np.concatenate([on_host(block).argmax(dim) for block in blocks])


def within_top(scores: Tensor, targets: Tensor, k: int) -> Tensor:
    """For scores `(M, C)`. As in an arg-max, a NaN is greatest and a tie goes to the first."""
    targets = targets.long().clamp(0, scores.shape[1] - 1)[:, None]
    own = scores.gather(1, targets)
    earlier = torch.arange(scores.shape[1], device=scores.device) < targets
    ahead = torch.where(earlier, ~(scores < own), ~(scores <= own))
    ahead &= ~own.isnan() | (earlier & scores.isnan())
    return ahead.sum(1) < k


def screened(labels: Any, classes: int, counted: Any, what: str) -> tuple[Any, Any]:
    """`labels` as int64 classes, and which of the `counted` ones were no class.

    On the host those raise at once. On a device the caller adds them up, and raises at a read.
    """
    if isinstance(labels, Tensor):
        whole = labels.long().clamp(0, classes - 1)
        return whole, (whole != labels) & counted
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64).clip(0, classes - 1)
    faulty = (whole != labels) & counted
    if faulty.any():
        raise BadBatch(f"got the {what} {labels[faulty][0]}, {no_class(classes)}")
    return whole, faulty


def counted_among(targets: Any, ignore_index: int | None) -> Any:
    if ignore_index is None:
        return (targets == targets) | True
    # torch would wrap -100 around in uint8.
    widen = isinstance(targets, Tensor) and not targets.is_floating_point()
    return (targets.long() if widen else targets) != ignore_index


def no_class(classes: int | None) -> str:
    which = (
        "the classes" if classes is None or classes > 2**60 else f"the classes 0 to {classes - 1}"
    )
    return f"which is none of {which}. Check the labels, or set ignore_index."


def raise_faults(owner: object, count: float, classes: int | None) -> None:
    if count:
        raise ValueError(
            f"{type(owner).__name__} got {count:.0f} times a label {no_class(classes)}"
        )
