"""Which label a model's own loss holds each position of its logits to."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ..probes.operations import Count, LossCall, count_targets

_ROWS_COMPARED = 16


class Alignment(NamedTuple):
    """Sequences are lined up at their ends, since a tuned prompt adds positions at the start."""

    #: 1 if a position predicts the next label, and 0 if it predicts its own.
    shift: int = 0
    class_dim: int = -1
    ignore_index: int = -100
    class_weights: Tensor | None = None

    def targets(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One for each position of the logits; `ignore_index` where nothing is predicted."""
        extra = logits.shape[1 if self.class_dim == -1 else 2] - labels.shape[1]
        labels = labels.to(logits.device, torch.long)
        return F.pad(labels, (extra - self.shift, self.shift), value=self.ignore_index)

    def weight(self, targets: Tensor) -> Count:
        return count_targets(targets, self.ignore_index, self.class_weights)


def are_sequences(labels: Any) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def shift_seen(calls: list[LossCall], logits: Any, labels: Any) -> int | None:
    """The shift between these logits and labels in a cross-entropy, if the calls settle it."""
    if not (are_sequences(labels) and isinstance(logits, Tensor) and logits.ndim == 3):
        return None
    found = alignments_seen(calls, logits, labels)
    return found[0].shift if len(found) == 1 else None


def alignments_seen(calls: list[LossCall], logits: Tensor, labels: Tensor) -> list[Alignment]:
    """Those that give the same pairs of scores and targets as a cross-entropy was given.

    There are several if this batch cannot tell them apart, as when it has no target.
    """
    if len(logits) != len(labels):
        return []
    errors = [
        (_error(alignment, call, logits, labels), alignment)
        for call in calls
        # A loss that is reduced by hand may go on to leave out other positions.
        if call.has_classes and call.reduction != "none" and call.args[0].ndim > 1
        for alignment in _candidates(call.options["ignore_index"], call.options["weight"])
    ]
    least = min((error for error, _ in errors), default=math.inf)
    best = {each[:2]: each for error, each in errors if error == least < math.inf}
    return list(best.values())


def _candidates(ignore_index: int, weights: Tensor | None = None) -> list[Alignment]:
    return [Alignment(shift, dim, ignore_index, weights) for dim in (-1, 1) for shift in (0, 1)]


def _error(alignment: Alignment, call: LossCall, logits: Tensor, labels: Tensor) -> float:
    """How far the call's scores are from the logits at the same targets; infinite if unlike."""
    scores, given = call.args[0].movedim(1, -1), call.args[1].to(logits.device)
    logits_last, targets = (
        logits.movedim(alignment.class_dim, -1),
        alignment.targets(logits, labels),
    )
    theirs, ours = given != alignment.ignore_index, targets != alignment.ignore_index
    if scores.shape[-1] != logits_last.shape[-1] or not given[theirs].long().equal(targets[ours]):
        return math.inf
    seen, own = _some_rows(scores, theirs), _some_rows(logits_last, ours)
    # The model may have widened, scaled or normalized its logits, which keeps the best class.
    if not seen.gather(1, own.argmax(1, keepdim=True)).equal(seen.amax(1, keepdim=True)):
        return math.inf
    return (seen.log_softmax(1) - own.log_softmax(1)).nan_to_num().abs().sum().item()


def _some_rows(scores: Tensor, counted: Tensor) -> Tensor:
    places = counted.nonzero()
    places = places[:: max(1, len(places) // _ROWS_COMPARED)].to(scores.device)
    return scores[places.unbind(1)].float().nan_to_num().to(counted.device)


def alignments_by_value(
    loss: Tensor, logits: Tensor, labels: Tensor, ignore_index: int
) -> list[Alignment]:
    """For a loss that is none of torch's: the one alignment whose cross-entropy equals it.

    In half precision, rounding is larger than the difference between alignments.
    """
    if not {loss.dtype, logits.dtype} <= {torch.float32, torch.float64}:
        return []
    if len(logits) != len(labels):
        return []
    if bool((labels == ignore_index).all()):
        return _candidates(ignore_index)
    value = loss.item()
    found = [
        each
        for each in _candidates(ignore_index)
        if math.isclose(_cross_entropy(each, logits, labels), value, rel_tol=1e-5)
    ]
    return found if len(found) == 1 else []


def _cross_entropy(alignment: Alignment, logits: Tensor, labels: Tensor) -> float:
    scores, targets = logits.movedim(alignment.class_dim, -1), alignment.targets(logits, labels)
    counted = targets[targets != alignment.ignore_index]
    if not len(counted) or counted.min() < 0 or counted.max() >= scores.shape[-1]:
        return math.nan
    # A sequence at a time, since each call copies its scores.
    sums = (
        F.cross_entropy(*pair, ignore_index=alignment.ignore_index, reduction="sum")
        for pair in zip(scores, targets, strict=True)
    )
    return sum(each.item() for each in sums) / len(counted)
