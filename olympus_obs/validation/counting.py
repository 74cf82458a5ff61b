"""Seeing what a batch's loss is a mean over, so that batches can be weighed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..observers.batch import TARGET_NAMES
from ..probes.operations import (
    Count,
    LossCall,
    count_targets,
    is_scalar,
    source_of,
    summed_term_of,
    watching_losses,
)

#: Gives a warning, unless one on that topic was given before.
Warn = Callable[[str, str], None]


def items_of(batch: Any) -> dict[Any, Any]:
    """The parts of a batch that may be its targets, by their key, place or name."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    return {name: getattr(batch, name, None) for name in TARGET_NAMES}


class LossCounter:
    """For the losses of one pass. It watches torch's loss functions until a batch has shown that
    later ones can be counted without that, since watching is slow and runs compiled code as it was
    written.

    With `by_terms`, a loss that is made of several cross-entropies, or of one and a penalty, counts
    as the first of them does, and one that is their mean taken by hand counts by their targets.
    """

    def __init__(self, warn: Warn, ignore_index: int = -100, by_terms: bool = True) -> None:
        self._warn, self._by_terms = warn, by_terms
        self.watching = True
        #: The target that the loss was seen to leave out.
        self.ignore_index = ignore_index
        self._targets_key: Any = None
        self._summed = self._by_items = False

    def watch(self) -> AbstractContextManager[list[LossCall]]:
        return watching_losses() if self.watching else nullcontext([])

    def count(
        self, loss: Any, calls: list[LossCall], items: Mapping[Any, Any]
    ) -> tuple[Any, Count | None]:
        """The loss as a mean, and its weight if that was seen. `items` are the batch's parts."""
        if self.watching:
            return self._look(loss, calls, items)
        if self._targets_key is None or self._targets_key not in items:
            return loss, None
        count = count_targets(items[self._targets_key], self.ignore_index)
        if self._summed and (isinstance(count, Tensor) or count):
            loss = loss / count
        return loss, count

    def _look(
        self, loss: Any, calls: list[LossCall], items: Mapping[Any, Any]
    ) -> tuple[Any, Count | None]:
        if source := source_of(loss, calls):
            loss = source.mean()
        else:
            self._check_terms(loss, calls)
        call = source or self._first_term(calls)
        self._summed, self._targets_key = call is not None and call.reduction == "sum", None
        if call is None:
            self.watching = self._by_items
            terms = [c for c in calls if c.has_classes and c.reduction != "mean"]
            by_hand = self._by_terms and terms and is_scalar(loss)
            return loss, self._count_by_hand(loss, terms, items) if by_hand else None
        if call.has_classes:
            self.ignore_index = call.options["ignore_index"]
            self._targets_key = _key_of_targets(items, call)
            self.watching = self._targets_key is None
            return loss, call.count
        # Once batches have counted by their items, all must, or the weights would not compare.
        is_ctc = call.function.__name__ == "ctc_loss"
        self._by_items |= call.masked or is_ctc or call.item_weights is not None
        self.watching = self._by_items or self._summed
        return loss, call.count if self._by_items else None

    def _count_by_hand(
        self, loss: Tensor, terms: list[LossCall], items: Mapping[Any, Any]
    ) -> Count | None:
        """The targets of these cross-entropies, if the loss is their total divided by that."""
        total, count = sum(c.result.sum().item() for c in terms), sum(c.count for c in terms)
        if count and not math.isclose(total / float(count), loss.item(), rel_tol=1e-5):
            # Earlier batches may have agreed only because they had no padding.
            return sum(c.args[1].numel() for c in terms) if self._by_items else None
        self.ignore_index = terms[0].options["ignore_index"]
        if count and len(terms) == 1 and self.ignore_index == -100:
            self._targets_key = _key_of_targets(items, terms[0])
        self._by_items, self.watching = True, self._targets_key is None
        return count

    def _first_term(self, calls: list[LossCall]) -> LossCall | None:
        terms = [call for call in calls if call.reduction != "none"]
        alike = len({call.args[1].shape for call in terms if call.has_classes}) == 1
        means = all(call.has_classes and call.reduction == "mean" for call in terms)
        return terms[0] if self._by_terms and alike and means else None

    def _check_terms(self, loss: Any, calls: list[LossCall]) -> None:
        if (call := summed_term_of(loss, calls)) and call.args[0].shape[:1] != (1,):
            self._warn(
                "sum",
                f"Validation got a loss that adds other terms to {call.function.__name__} with "
                "reduction='sum', so its value grows with the size of the batches. Divide it by "
                "that size.",
            )


def _key_of_targets(items: Mapping[Any, Any], call: LossCall) -> Any:
    return next((key for key, item in items.items() if _are_targets(item, call)), None)


def _are_targets(item: Any, call: LossCall) -> bool:
    """Whether the call's count can be had from this part of each batch, as it is."""
    given = call.args[1]
    if call.masked or call.options["weight"] is not None or not isinstance(item, Tensor):
        return False
    if item.numel() != given.numel() or item.is_floating_point():
        return False
    if (item.device, item.data_ptr()) == (given.device, given.data_ptr()):
        return True
    # A copy of a sequence with no padding may be one whose padding would have been masked.
    tells = (item.ndim < 2 and not call.filled) or bool(
        (given == call.options["ignore_index"]).any()
    )
    return tells and given.flatten().equal(item.flatten().to(given))
