"""From scores to labels, once a batch for all the metrics that need them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..accumulators.stage import on_host, widest_float
from ..observers.batch import BadBatch, Batch, is_floating
from .packed import packed_labels
from .shapes import Misfit, Pair, Pairing, by_piece, pair_of

#: What is staged: rows `(M, 2)` of a predicted label and its target, or their packed form. Then the
#: number of classes, and whether the rows are clean: each target is a class, and counts.
Labels = tuple[Any, tuple[int, bool]]

#: The number of classes where the predictions do not show it.
ANY_CLASS = 2**62


def labels_of(batch: Batch, pairing: Pairing) -> Labels:
    shared = batch.shared
    labels: Labels | None = shared.get(pairing) if shared else None
    if labels is None:
        labels = shared[pairing] = packed_labels(batch, pairing) or any_labels(batch, pairing)
    return labels


def any_labels(batch: Batch, pairing: Pairing) -> Labels:
    pair = pair_of(batch, pairing)
    if pair.is_elementwise():
        classes = 2 if is_floating(pair.predictions) else ANY_CLASS
        predicted = decided(pair, pair.predictions, pairing.threshold)
    else:
        scores = pair.class_scores()
        predicted, classes = argmax(scores), scores.shape[-1]
    return staged(predicted, pair.targets, classes, pairing.ignore_index)


def decided(pair: Pair, predictions: Any, threshold: float | None) -> Any:
    """Labels from one prediction for each target."""
    if not is_floating(predictions):
        return on_host(predictions)
    if threshold is None:
        others = ""
        if predictions.ndim > 1 and predictions.shape[-1] > 1:
            others = " If the targets are shares of the classes, use Accuracy(soft_targets=True)."
        raise Misfit(
            f"got one score for each target ({pair.shapes()}), and needs a threshold: threshold=0 "
            f"for logits, or threshold=0.5 for probabilities. For labels, pass integers.{others}"
        )
    return ~(on_host(predictions) <= threshold)  # A NaN counts as the greater, as in an arg-max.


def staged(predicted: Any, targets: Any, classes: int, ignore_index: int | None) -> Labels:
    """On the host, a target that is no class raises at once. A device's are screened later."""
    predicted, targets = predicted.reshape(-1), on_host(targets).reshape(-1)
    if isinstance(targets, Tensor):
        if targets.is_floating_point():  # Half precision would round the predicted labels.
            targets = targets.to(widest_float(targets.device))
        return torch.stack((predicted, targets), 1), (classes, False)
    if not (counted := counted_among(targets, ignore_index)).all():
        predicted, targets = predicted[counted], targets[counted]
    check_classes(targets, classes, "target")
    return np.array((predicted, targets), np.int64).T, (classes, True)


def argmax(scores: Any) -> Any:
    """Over the last dimension, as `torch.argmax`, which on the CPU is many times slower."""
    if isinstance(scores, Tensor) and not scores.is_cpu:
        return scores.argmax(-1)
    # NumPy would copy all scores that are not contiguous, and half precision has to be widened.
    if scores.itemsize >= 4 and (whole := on_host(scores)).flags.c_contiguous:
        return whole.argmax(-1)
    if scores.itemsize < 4 and isinstance(scores, Tensor):
        return by_piece(lambda piece, _: piece.float().numpy().argmax(1), scores)
    return by_piece(lambda piece, _: piece.argmax(1), on_host(scores))


def within_top(scores: Tensor, targets: Tensor, k: int) -> Tensor:
    """For scores `(M, C)`. As in an arg-max, a NaN is greatest and a tie goes to the first."""
    targets = targets.long().clamp(0, scores.shape[1] - 1)[:, None]
    own = scores.gather(1, targets)
    earlier = torch.arange(scores.shape[1], device=scores.device) < targets
    ahead = ~torch.where(earlier, scores < own, scores <= own)
    ahead &= ~own.isnan() | (earlier & scores.isnan())
    return ahead.sum(1, dtype=torch.int32) < k


def screened(labels: Any, classes: int, counted: Any) -> tuple[Any, Any]:
    """`labels` as int64 classes, and which of the `counted` ones were no class."""
    if isinstance(labels, Tensor):
        whole: Any = labels.long().clamp(0, classes - 1)
    else:
        with np.errstate(invalid="ignore"):
            whole = labels.astype(np.int64).clip(0, classes - 1)
    return whole, (whole != labels) & counted


def check_classes(labels: Any, classes: int, what: str, counted: Any = True) -> None:
    """For labels on the host. Those on a device are counted, and raise at a read."""
    if isinstance(labels, Tensor) or not labels.size:
        return
    if labels.dtype.kind != "f" and labels.min() >= 0 and int(labels.max()) < classes:
        return
    if (faulty := screened(labels, classes, counted)[1]).any():
        raise BadBatch(f"got the {what} {labels[faulty][0]}, {no_class(classes)}")


def counted_among(targets: Any, ignore_index: int | None) -> Any:
    if ignore_index is None:
        return (targets == targets) | True
    # torch would wrap -100 around in uint8.
    widen = isinstance(targets, Tensor) and not targets.is_floating_point()
    return (targets.long() if widen else targets) != ignore_index


def no_class(classes: int) -> str:
    which = "the classes" if classes == ANY_CLASS else f"the classes 0 to {classes - 1}"
    return f"which is none of {which}. Check the labels, or set ignore_index."


def raise_faults(owner: object, count: float, classes: int = ANY_CLASS) -> None:
    if count:
        raise ValueError(
            f"{type(owner).__name__} got {count:.0f} times a label {no_class(classes)}"
        )
