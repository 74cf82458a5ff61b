"""What a batch's loss is a mean over, so that batches add up to the loss of all their samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..probes.events import IGNORED, Number
from ..probes.operations import Summand, Trace, TracedCall, beside, tracing
from .alignment import Aligner, Alignment, Excerpt, are_classes, count_targets, first_rows

#: The item of a context under which a `Validation` hands its metrics a `Weighed`.
WEIGHED = "weighed"
#: A batch's parts, by their key, place or name.
Parts = Mapping[Any, Any]


class Weighed(NamedTuple):
    """A batch's loss as a mean, and how its predictions meet its targets."""

    #: None where the loss is a mean as it was given.
    mean: Number = None
    #: What the mean is over. None for the batch's size.
    weight: Number = None
    alignment: Alignment | None = None
    #: Further terms of the loss, which are means over something else: name, mean and weight.
    others: tuple[tuple[str, Number, Number], ...] = ()


def options_of(loss_fn: Any) -> Mapping[str, Any]:
    return getattr(loss_fn, "keywords", None) or getattr(loss_fn, "__dict__", {})


def loss_weight(targets: Any, loss_fn: Any = None) -> Number:
    """What a mean loss over integer targets was divided by, as far as `loss_fn` says; else None."""
    if isinstance(targets, np.ndarray) and targets.dtype.kind in "biu":
        targets = torch.as_tensor(targets)
    if not are_classes(targets):
        return None
    options = options_of(loss_fn)
    by_class = isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) or "weight" in options
    weights = options.get("weight", getattr(loss_fn, "weight", None)) if by_class else None
    return count_targets(targets, options.get("ignore_index", IGNORED), weights)


def per(total: Number, weight: Number) -> Number:
    """The mean. That of nothing is never counted, so it may be anything."""
    return total / beside(weight, total) if isinstance(weight, Tensor) or weight else total


def excerpt_of(traced: TracedCall) -> Excerpt:
    rows = first_rows(traced.scores, 1, traced.targets != traced.call.ignored)
    return Excerpt(traced.call, traced.targets, rows, traced.class_weights)


def _total(summands: list[Summand]) -> Number:
    return sum(beside(each.value, summands[0].value) for each in summands)


class TracedLosses:
    """Weighs the losses of one pass over held-out data.

    It traces batches until one has shown that the weight of later ones follows from their parts,
    since tracing is slow and runs compiled code as it was written. `by_sample` traces all.
    """

    def __init__(self, by_sample: bool = False) -> None:
        self.watching, self._by_sample = True, by_sample
        self.aligner = Aligner()
        #: Of the latest traced batch: the one sum or mean that its loss was, if it was no more.
        self.only: Summand | None = None
        #: The cross-entropy that weighed the latest traced batch, if one did.
        self.source: TracedCall | None = None
        #: Whether the weights are numbers of targets; and whether the loss is one of torch's means.
        self.counts_targets = self.is_plain_mean = False
        self._weight_of: Callable[[Parts, int], Number] | None = None
        self._has_weighed = self._summed = False
        self._times_reciprocal: bool | None = None

    def watch(self) -> AbstractContextManager[Trace | None]:
        return tracing(self._by_sample) if self.watching or self._by_sample else nullcontext()

    def weighed(
        self, loss: Any, trace: Trace | None, parts: Parts, samples: int, is_counted: bool
    ) -> Weighed:
        """If it `is_counted` by the user, it is a mean, unless it is one of torch's sums."""
        if trace is None:
            weight = None if self._weight_of is None else self._weight_of(parts, samples)
            return Weighed(per(loss, weight) if self._summed else None, weight)
        summands, self._weight_of = trace.summands_of(loss), None
        batched = [each for each in summands if _is_over_the_batch(each, parts, samples)]
        means = [each for each in batched if each.divisor is not None]
        sums = [each for each in batched if each.divisor is None]
        rest = [each for each in summands if not any(each is mean for mean in means)]
        if len(means) == samples > 2:  # The loss went through the samples one by one.
            means = batched = []
        self.only = batched[0] if len(batched) == 1 else None
        has_sum = any(each.source is not None for each in sums)
        is_all_sums = len(sums) == sum(isinstance(each.value, Tensor) for each in summands)
        if is_counted and not (has_sum and len(summands) == 1):
            sums, has_sum = [], False
        self._summed = bool(sums) and is_all_sums and not self._are_scaled(sums, samples)
        if has_sum and not is_all_sums:
            raise ValueError(
                "Validation got a loss that adds a mean or a penalty to a sum over the batch, so "
                "its value would depend on the size of the batches. Use reduction='mean', or "
                "divide the sum by the batch's size; or return tokens or batch_size from step=."
            )
        if self._summed:
            weight = sums[0].items if len(sums) == 1 else None
            weight = samples if weight is None else weight
            weighed = Weighed(per(_total(sums), weight), weight)
        elif len(means) > 1:
            weighed = Weighed(_total([means[0], *rest]), abs(means[0].divisor), None, _named(means))
        elif means or (sums and is_all_sums):
            weighed = Weighed(None, abs(means[0].divisor if means else 1 / sums[0].factor))
        else:
            weighed = Weighed(None, _weight_of_calls(trace.calls, samples))
        sources = [each.source for each in batched] if batched else trace.calls
        self.source = next((each for each in sources if each and each.call.classes), None)
        self._has_weighed |= weighed.weight is not None and (self._summed or not is_counted)
        self.counts_targets = self.source is not None and weighed.weight is not None
        only = self.only or Summand(None, varies=True)
        self.is_plain_mean = bool(means and only.source) and not (only.varies or only.by_hand)
        if self.only is not None and (self._summed or means):
            self._weight_of = _predictor(self.only, parts, samples)
        self.watching = self._has_weighed and self._weight_of is None
        return weighed

    def _are_scaled(self, sums: list[Summand], samples: int) -> bool:
        """As in `(1 / n) * total`. The first batch decides, since a last may have 1 or 2 rows."""
        if self._times_reciprocal is None:
            factor, shape = abs(sums[0].factor), sums[0].shape or torch.Size()
            counts = {samples, shape.numel()} - {1}
            self._times_reciprocal = any(math.isclose(factor * n, 1) for n in counts)
        return self._times_reciprocal

    def lined_up(self, predictions: Any, targets: Any, traced: bool) -> Alignment | None:
        """For the batch that was last weighed."""
        source, self.source, self.only = self.source, None, None
        if not traced or source is None:
            return self.aligner.latest
        alignment = self.aligner.see(excerpt_of(source), predictions, targets)
        self.watching |= not self.aligner.settled or (source.varies and predictions is not None)
        return alignment

    def sample_losses(self, samples: int) -> Tensor | None:
        """Of the batch that was last weighed, if its loss is the mean or the sum of such."""
        if (only := self.only) is None or only.unreduced is None or only.by_hand:
            return None
        each, source = only.unreduced(), only.source
        if not each.ndim or len(each) % samples or (only.varies and len(each) != samples):
            return None
        each = each.reshape(samples, -1).float() * only.factor
        if source is not None and source.call.classes:
            return each.sum(1) / (source.targets != source.call.ignored).reshape(samples, -1).sum(1)
        return each.sum(1) if source is not None and source.call.name == "kl_div" else each.mean(1)


def _is_over_the_batch(summand: Summand, parts: Parts, samples: int) -> bool:
    """A penalty on the weights is not, nor is a mean over classes or over a few other losses."""
    if (shape := summand.shape) is None:
        return False
    divisor, source = summand.divisor, summand.source
    if summand.varies or isinstance(divisor, Tensor) or shape[:1] == (samples,):
        return True
    if source is not None and (divisor is not None or source.call.classes):
        return True
    if divisor == samples or (source is not None and not source.call.rows % samples):
        return True
    return any(
        isinstance(part, Tensor) and part.numel() == shape.numel() for part in parts.values()
    )


def _named(means: list[Summand]) -> tuple[tuple[str, Number, Number], ...]:
    """All but the first, under names that stay the same if a batch lacks a term of another kind."""
    kinds = [each.source.call.name if each.source else "mean" for each in means]
    return tuple(
        (f"{kinds[place]} {kinds[:place].count(kinds[place])}", each.value, abs(each.divisor))
        for place, each in enumerate(means)
        if place
    )


def _weight_of_calls(calls: list[TracedCall], samples: int) -> Number:
    """For a loss that is some function of cross-entropies which are alike, such as their stack."""
    shapes = {each.targets.shape for each in calls if each.call.classes}
    are_reduced = all(each.call.classes and each.call.reduction != "none" for each in calls)
    is_by_sample = len(calls) == samples > 2
    return calls[0].call.weight if len(shapes) == 1 and are_reduced and not is_by_sample else None


def _predictor(
    summand: Summand, parts: Parts, samples: int
) -> Callable[[Parts, int], Number] | None:
    """What gives a later batch's weight from its parts, if anything does."""
    source, shape = summand.source, summand.shape
    if summand.varies or summand.by_hand or shape is None or summand.items is None:
        return None
    tensors = [(key, part) for key, part in parts.items() if isinstance(part, Tensor)][::-1]
    if source is not None and source.call.classes:
        ignored, weights = source.call.ignored, source.class_weights
        keys = [key for key, part in tensors if _are_targets(part, source)]
        if keys and (source.call.reduction != "none" or summand.divisor is None):
            return lambda parts, _: count_targets(parts[keys[0]], ignored, weights)
    elif keys := [key for key, part in tensors if part.shape == shape]:
        is_by_item = isinstance(summand.items, int) and summand.items == shape.numel()
        return (lambda parts, _: parts[keys[0]].numel()) if is_by_item else None
    is_by_sample = shape[:1] == (samples,) == (shape.numel(),) and source is None
    return (lambda _, samples: samples) if is_by_sample else None


def _are_targets(part: Tensor, source: TracedCall) -> bool:
    given = source.targets
    if part.numel() != given.numel() or part.is_floating_point():
        return False
    if (part.device, part.data_ptr()) == (given.device, given.data_ptr()):
        return True
    # A copy of a sequence with no padding may be one whose padding would have been masked.
    tells = part.ndim < 2 or bool((given == source.call.ignored).any())
    return tells and given.flatten().equal(part.flatten().to(given))
