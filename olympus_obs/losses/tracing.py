"""Weighing the losses of held-out data, which have no graph, by tracing how they are computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..probes.events import IGNORED, Formula, Number, Term
from ..probes.operations import Trace, TracedCall, tracing
from .alignment import Aligner, Alignment, Excerpt, are_classes, count_targets, first_rows
from .weighing import Weighed, Weigher, is_over_the_batch, or_its_call, per

#: A batch's parts, by their key, place or name.
Parts = Mapping[Any, Any]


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


def excerpt_of(traced: TracedCall) -> Excerpt:
    rows = first_rows(traced.scores, 1, traced.targets != traced.call.ignored)
    return Excerpt(traced.call, traced.targets, rows, traced.class_weights, traced.masks)


class TracedLosses:
    """Weighs the losses of one pass over held-out data.

    It traces batches until one has shown that the weight of later ones follows from their parts,
    since tracing is slow and runs compiled code as it was written. `by_sample` traces all.
    """

    def __init__(self, by_sample: bool = False) -> None:
        self.watching, self._by_sample = True, by_sample
        self.aligner, self._weigher = Aligner(), Weigher()
        #: Of the latest traced batch: the one sum or mean that its loss was, if it was no more;
        #: and the call of torch's that weighed it, if one did.
        self._only: Term | None = None
        self._source: TracedCall | None = None
        #: Whether the weights are numbers of targets; and whether the loss is one of torch's means.
        self.counts_targets = self.is_plain_mean = False
        self._weight_of: Callable[[Parts, int], Number] | None = None
        self._has_weighed = self._has_terms = self._summed = False
        self._is_first = True

    def watch(self) -> AbstractContextManager[Trace | None]:
        return tracing(self._by_sample) if self.watching or self._by_sample else nullcontext()

    def weighed(
        self, loss: Any, trace: Trace | None, parts: Parts, samples: int, is_counted: bool
    ) -> Weighed:
        """If it `is_counted` by the user, it is a mean, unless it is one of torch's sums."""
        if trace is None:
            weight = None if self._weight_of is None else self._weight_of(parts, samples)
            return Weighed(per(loss, weight) if self._summed else None, weight)
        formula = or_its_call(trace.formula_of(loss), [each.call for each in trace.calls])
        calls = {each.call.number: each for each in trace.calls}
        sizes = {part.numel() for part in parts.values() if isinstance(part, Tensor)}
        batched = [term for term in formula.terms if is_over_the_batch(term, samples, sizes)]
        if self._is_first and not is_counted:
            _check_unmixed(formula, batched)
        weighed = self._weigher.weighed(formula, samples, sizes)
        self._has_terms |= len(batched) > 1 or bool(weighed.others)
        only = self._only = None if self._has_terms else next(iter(batched), None)
        if is_counted and not (weighed.was_sum and len(formula.terms) == 1 and only and only.call):
            weighed = Weighed(None, weighed.weight)
        sources = [calls[term.call.number] for term in batched if term.call]
        source = self._source = next((each for each in sources if each.call.classes), None)
        self.counts_targets = source is not None and weighed.weight is not None
        if source is None and len(scored := [c for c in trace.calls if c.call.classes]) == 1:
            self._source = scored[0]  # It does not weigh the loss, but shows what was predicted.
        self._summed, self._is_first, self._weight_of = weighed.was_sum, False, None
        self._has_weighed |= weighed.weight is not None and (self._summed or not is_counted)
        self.is_plain_mean = False
        if only and weighed.weight is not None and only.divisor is None and not only.varies:
            self.is_plain_mean = only.call is not None and not (only.summed or self._summed)
            if self._summed == only.summed:
                self._weight_of = _predictor(only, source, weighed.weight, parts, samples)
        self.watching = self._has_weighed and self._weight_of is None
        return weighed

    def lined_up(self, predictions: Any, targets: Any, traced: bool) -> Alignment | None:
        """For the batch that was last weighed."""
        source, self._source = self._source, None
        if not traced or source is None:
            return self.aligner.latest
        alignment = self.aligner.see(excerpt_of(source), predictions, targets)
        is_masked = source.varies or bool(source.masks)
        self.watching |= not self.aligner.settled or (is_masked and predictions is not None)
        return alignment

    def sample_losses(self, trace: Trace | None, samples: int) -> Tensor | None:
        """Of the batch that was last weighed, if its loss is the mean or the sum of such."""
        only, source = self._only, self._source
        if trace is None or only is None or only.shape is None or only.divisor is not None:
            return None
        each = trace.unreduced[id(only.shape)][1]()
        is_whole = each.ndim and len(each) == samples and (only.call or not each.isnan().any())
        if not each.ndim or len(each) % samples or (only.varies and not is_whole):
            return None
        each = each.reshape(samples, -1).float() * (only.factor or 1)
        if source is not None and only.call is not None:
            return each.sum(1) / (source.targets != source.call.ignored).reshape(samples, -1).sum(1)
        return each.sum(1) if only.call and only.call.name == "kl_div" else each.mean(1)


def _check_unmixed(formula: Formula, batched: list[Term]) -> None:
    sums = [term for term in batched if term.is_bare_sum]
    if any(term.call for term in sums) and len(sums) < len(formula.terms):
        raise ValueError(
            "Validation got a loss that adds a mean or a penalty to a sum over the batch, so "
            "its value would depend on the size of the batches. Use reduction='mean', or "
            "divide the sum by the batch's size; or return tokens or batch_size from step=."
        )


def _predictor(
    term: Term, source: TracedCall | None, weight: Number, parts: Parts, samples: int
) -> Callable[[Parts, int], Number] | None:
    """What gives a later batch's weight from its parts, if anything does."""
    tensors = [(key, part) for key, part in parts.items() if isinstance(part, Tensor)][::-1]
    if source is not None:
        ignored, weights = source.call.ignored, source.class_weights
        keys = [key for key, part in tensors if _are_targets(part, source)]
        if keys and (source.call.reduction != "none" or term.summed):
            return lambda parts, _: count_targets(parts[keys[0]], ignored, weights)
    elif term.shape is not None and weight == math.prod(term.shape):
        if keys := [key for key, part in tensors if part.shape == term.shape]:
            return lambda parts, _: parts[keys[0]].numel()
        if term.shape == (samples,) and term.call is None:
            return lambda _, samples: samples
    return None


def _are_targets(part: Tensor, source: TracedCall) -> bool:
    given = source.targets
    if part.numel() != given.numel() or part.is_floating_point():
        return False
    if (part.device, part.data_ptr()) == (given.device, given.data_ptr()):
        return True
    # A copy of a sequence with no padding may be one whose padding would have been masked.
    tells = part.ndim < 2 or bool((given == source.call.ignored).any())
    return tells and given.flatten().equal(part.flatten().to(given))
