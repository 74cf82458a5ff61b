"""Which target a loss holds each prediction to, and which targets it leaves out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ..probes.events import IGNORED, LossCall, Number

_ROWS_COMPARED = 16


def count_targets(targets: Tensor, ignore_index: int, weight: Tensor | None = None) -> Number:
    """The number of targets that count, or the sum of their classes' weights."""
    counted = (targets := targets.long()) != ignore_index
    if weight is None:
        return counted.count_nonzero().item() if targets.is_cpu else counted.sum()
    return (weight.to(targets.device)[targets * counted] * counted).sum()


def are_classes(targets: Any) -> TypeGuard[Tensor]:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def are_sequences(labels: Any) -> TypeGuard[Tensor]:
    return are_classes(labels) and labels.ndim == 2


class Alignment(NamedTuple):
    """Sequences are lined up at their ends, since a tuned prompt adds positions at the start."""

    #: 1 if a position predicts the next label, and 0 if it predicts its own.
    shift: int = 0
    #: That of logits with positions. None if it is not known.
    class_dim: int | None = None
    ignore_index: int = IGNORED
    class_weights: Tensor | None = None
    #: The number of classes that the loss had, which tells its predictions from another head's.
    classes: int = 0
    #: The targets that the loss got in this batch, in which padding may have been overwritten.
    given: Tensor | None = None

    def targets(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One for each position of the logits; `ignore_index` where nothing is predicted."""
        extra = logits.shape[1 if self.class_dim == -1 else 2] - labels.shape[1]
        labels = labels.to(logits.device, torch.long)
        return F.pad(labels, (extra - self.shift, self.shift), value=self.ignore_index)

    def weight(self, targets: Tensor) -> Number:
        return count_targets(targets, self.ignore_index, self.class_weights)

    def applied(self, predictions: Any, targets: Tensor) -> tuple[Tensor, int | None]:
        """The targets, with `IGNORED` for those left out; and the classes' dimension."""
        if predictions.shape != targets.shape and self.classes not in predictions.shape[1:]:
            return targets, None
        has_positions = self.class_dim is not None and predictions.ndim == 3 == targets.ndim + 1
        if has_positions and (self.shift or targets.shape[1] not in predictions.shape[1:]):
            targets = self.targets(predictions, targets)
        if self.ignore_index != IGNORED:
            targets = targets.long().masked_fill(targets.long() == self.ignore_index, IGNORED)
        given = self.given
        if given is not None and has_positions and given.numel() == targets[:, 1:].numel():
            given = F.pad(given.reshape(len(targets), -1), (0, 1), value=self.ignore_index)
        if given is not None and given.numel() == targets.numel():
            given = given.to(targets.device).reshape(targets.shape)
            left_out = given == self.ignore_index
            are_the_same = ((given == targets) | left_out).all()
            targets = targets.long().masked_fill(left_out & are_the_same, IGNORED)
        return targets, self.class_dim if has_positions else None


class Excerpt(NamedTuple):
    """What is kept of a cross-entropy's arguments: the targets, and the first scores that count."""

    call: LossCall
    targets: Tensor
    rows: Tensor | None
    class_weights: Tensor | None = None
    #: If it was not reduced: the mask that was then applied to its items, once that is known.
    masks: Sequence[Tensor] = ()


def first_rows(scores: Tensor, class_dim: int, counted: Tensor) -> Tensor:
    """Those that count come first. It waits for no device, and copies no more than it gives."""
    places = counted.flatten().byte().argsort(descending=True, stable=True)[:_ROWS_COMPARED]
    index = []
    for size in reversed(counted.shape):
        index.append(places.to(scores.device) % size)
        places = places // size
    return scores.detach().movedim(class_dim, -1)[tuple(index[::-1])].float().nan_to_num()


def alignments_seen(excerpts: list[Excerpt], logits: Any, labels: Any) -> list[Alignment]:
    """Those that give the same pairs of scores and targets as a cross-entropy was given.

    There are several if this batch cannot tell them apart, as when it has no target.
    """
    if not (are_sequences(labels) and isinstance(logits, Tensor) and logits.ndim == 3):
        return []
    errors = [
        (_error(alignment, excerpt, logits, labels), alignment)
        for excerpt in excerpts
        for alignment in _candidates(excerpt.call.ignored, excerpt.class_weights)
        if len(logits) == len(labels) and not logits.is_meta
    ]
    least = min((error for error, _ in errors), default=math.inf)
    best = {each[:2]: each for error, each in errors if error == least < math.inf}
    return list(best.values())


def _candidates(ignore_index: int, weights: Tensor | None = None) -> list[Alignment]:
    return [Alignment(shift, dim, ignore_index, weights) for dim in (-1, 1) for shift in (0, 1)]


def _error(alignment: Alignment, excerpt: Excerpt, logits: Tensor, labels: Tensor) -> float:
    """How far the call's scores are from the logits at the same targets; infinite if unlike."""
    class_dim = alignment.class_dim or 1
    if excerpt.rows is None or excerpt.call.classes != logits.shape[class_dim]:
        return math.inf
    given, targets = excerpt.targets.to(logits.device), alignment.targets(logits, labels)
    theirs, ours = given != alignment.ignore_index, targets != alignment.ignore_index
    if given.numel() == targets.numel():  # The loss may have got them with more left out.
        ours = ours if theirs.sum() == ours.sum() else theirs.reshape(ours.shape)
    if not given[theirs].long().equal(targets[ours]):
        return math.inf
    count = int(ours.sum())
    seen, own = excerpt.rows[:count].to(logits.device), first_rows(logits, class_dim, ours)[:count]
    # The model may have widened, scaled or normalized its logits, which keeps the best class.
    if not seen.gather(1, own.argmax(1, keepdim=True)).equal(seen.amax(1, keepdim=True)):
        return math.inf
    return (seen.log_softmax(1) - own.log_softmax(1)).nan_to_num().abs().sum().item()


def alignments_by_value(
    loss: Tensor, logits: Tensor, labels: Tensor, ignore_index: int
) -> list[Alignment]:
    """For a loss that is none of torch's: the one alignment whose cross-entropy equals it.

    In half precision, rounding is larger than the difference between alignments.
    """
    is_exact = {loss.dtype, logits.dtype} <= {torch.float32, torch.float64}
    if not is_exact or len(logits) != len(labels):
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
    scores = logits.movedim(alignment.class_dim or 1, -1)
    targets = alignment.targets(logits, labels)
    counted = targets[targets != alignment.ignore_index]
    if not len(counted) or counted.min() < 0 or counted.max() >= scores.shape[-1]:
        return math.nan
    # A sequence at a time, since each call copies its scores.
    sums = (
        F.cross_entropy(*pair, ignore_index=alignment.ignore_index, reduction="sum")
        for pair in zip(scores, targets, strict=True)
    )
    return sum(each.item() for each in sums) / len(counted)


class Aligner:
    """Learns a loop's alignment from its first batches, since comparing waits for the device."""

    def __init__(self) -> None:
        #: For a batch whose loss was not seen. None where there is nothing to line up.
        self.latest: Alignment | None = None
        self.settled = False

    def see(self, excerpt: Excerpt, predictions: Any, targets: Any) -> Alignment | None:
        call, given, usual = excerpt.call, excerpt.targets, self.latest or Alignment()
        if not self.settled:
            found = alignments_seen([excerpt], predictions, targets)
            self.settled, usual = len(found) < 2, next(iter(found), Alignment())
        alignment = usual._replace(ignore_index=call.ignored, classes=call.classes)
        self.latest = None if alignment[:3] == Alignment()[:3] else alignment
        # In a batch of samples or pixels, a mask is rather for hard examples than for padding.
        if excerpt.masks and any(map(are_sequences, (targets, given, given._base))):
            hidden = ~excerpt.masks[-1].reshape(given.shape)
            return alignment._replace(given=given.long().masked_fill(hidden, call.ignored))
        if not are_classes(targets) or (given.is_cpu and call.count == given.numel()):
            return self.latest
        is_theirs = (given.device, given.data_ptr()) == (targets.device, targets.data_ptr())
        return self.latest if is_theirs else alignment._replace(given=given)
