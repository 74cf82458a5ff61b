"""An update's loss, from the backward passes that it was accumulated over.

What a pass sends backward is a multiple, its *share*, of the mean over its batch. Where the shares
follow a known pattern, the loss is the mean over all those batches together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from ..probes.events import Formula, Number, Term, is_plain
from .weighing import (
    Weighed,
    Weigher,
    before_factors,
    is_one,
    is_summed,
    main_term,
    merged,
    per,
    total,
)

#: For each backward pass, the samples of its batch; 0 if that is unknown, or if an earlier pass
#: had the same batch.
Sizes = Sequence[int]


class UpdateLoss(NamedTuple):
    value: Number
    #: What it counts for among the losses of other updates.
    weighed: Weighed = Weighed()
    #: False if it is only the sum of what was sent backward, which may be a multiple of the loss.
    sure: bool = True
    #: If it is one loss function's sum divided by something: by the call's "weight", as torch's
    #: mean is, or by its "count", "rows" or "items", or by the batch's "size".
    per: str | None = None


def share_a_batch(sizes: Sizes) -> bool:
    return bool(sizes[0]) and not any(sizes[1:])


def _rows(loss: Formula) -> int:
    return next((term.call.rows for term in loss.terms if term.call is not None), 0)


def _counts(sizes: Sizes, losses: list[Formula]) -> dict[str, list[Number]]:
    """What each loss may be a sum over: a list for each way of counting that is known."""
    terms = [main_term(loss) or Term(None) for loss in losses]
    ways = {"weight": [term.weight for term in terms]} if len(losses[0].terms) == 1 else {}
    ways |= {name: [getattr(t.call, name, None) for t in terms] for name in ("count", "rows")}
    ways["size"] = [size or None for size in sizes]
    return {name: way for name, way in ways.items() if all(each is not None for each in way)}


def _per(loss: Formula, way: str = "weight") -> str | None:
    """`UpdateLoss.per`, for a loss whose factors are all accounted for."""
    term, *others = loss.terms
    if others or term.is_product or (call := term.call) is None:
        return None
    if is_plain(term.weight) and not term.summed and call.reduction == "none":
        if term.weight == call.items:
            return "items"
        return way if is_plain(call.weight) and term.weight == call.weight else None
    return way if term.weight is call.weight else None


def may_be_short(loss: Formula) -> bool:
    """Whether an update with this one pass may be a part of the usual group."""
    return any(type(each) is not int for each in loss.factors) and not is_summed(loss)


class Accumulation:
    """That of one optimizer. It remembers the usual factor, by which it knows a short group, and a
    long one that has the last epoch's leftovers.
    """

    def __init__(self) -> None:
        self._usual: set[tuple[str, int, float]] = set()
        self._was_unsure, self.weigher = False, Weigher()

    def mean_of(
        self, sizes: Sizes, losses: list[Formula], whole: bool, has_rivals: bool
    ) -> UpdateLoss:
        """`whole` is false if the gradients of other passes were thrown away before these. It
        `has_rivals` if other optimizers have losses of their own.
        """
        if len(losses) == 1:
            mean = self._of_one(sizes, losses, whole)
        else:
            mean = self._of_many(sizes, losses, has_rivals)
        self._was_unsure = not mean.sure
        return mean

    def _of_one(self, sizes: Sizes, losses: list[Formula], whole: bool) -> UpdateLoss:
        (loss,) = losses
        weighed = self.weigher.weighed(loss, sizes[0])
        if loss.factors and not weighed.was_sum and (mean := self.by_shares(sizes, losses)):
            return mean
        is_rescaled = weighed.mean is not None and (weighed.was_sum or not weighed.others)
        value = merged([(loss.value, sizes[0], weighed)])[0] if is_rescaled else loss.value
        if not loss.factors and (weighed.was_sum or len(loss.terms) == 1):
            return UpdateLoss(value, weighed, True, _per(loss))
        term, summed = main_term(loss) or Term(None), is_summed(loss)
        # A divisor on a device cannot be compared. Where targets are classes, it is their count.
        is_count = len(loss.factors) == 1 and _divisor_of(loss) is not None and summed
        is_count = is_count and term.call is not None and bool(term.call.classes)
        is_sure = not self._was_unsure and (whole or summed or not loss.factors)
        return UpdateLoss(value, weighed, is_sure, _per(loss) if is_count else None)

    def _of_many(self, sizes: Sizes, losses: list[Formula], has_rivals: bool) -> UpdateLoss:
        sent, rows = total([loss.value for loss in losses]), [_rows(loss) for loss in losses]
        if share_a_batch(sizes) and set(rows) == {sizes[0]}:  # As for real and fake samples.
            return UpdateLoss(sent)
        names = {tuple(term.call and term.call.name for term in loss.terms) for loss in losses}
        is_alike = len({each[:1] for each in names}) == 1
        if is_alike and (mean := self.by_shares(sizes, losses)):
            return mean
        is_a_pair = len(sizes) == 2 and rows[0] == rows[1] > 0 and not sizes[0]
        if has_rivals and is_a_pair and _are_undivided(losses):  # The same, with no loader.
            return UpdateLoss(sent)
        if len(names) > 1 or (share_a_batch(sizes) and sum(rows) != sizes[0]):
            return UpdateLoss(sent, sure=False)
        ways = _counts(sizes, losses) if all(map(is_summed, losses)) else {}
        way, counts = next(iter(ways.items()), ("weight", None))
        if counts is not None and all(_divisor_of(loss) is not None for loss in losses):
            # A count on a device cannot be compared, but the sums can be had without it.
            sums = total([loss.value / _divisor_of(loss) for loss in losses])
            weighed = Weighed(None, total(counts))
            return UpdateLoss(sums / weighed.weight, weighed, True, _per(losses[0], way))
        are_sums = self.weigher.weighed(losses[0], sizes[0]).was_sum and losses[0].factors
        if self._was_unsure or not (_are_undivided(losses) or (are_sums and not ways)):
            return UpdateLoss(sent, sure=False)
        return self.together(sizes, losses)._replace(per=_per(losses[0], way))

    def by_shares(self, sizes: Sizes, losses: list[Formula]) -> UpdateLoss | None:
        """It tries the outer factors, one more at a time, since the others may be the loss's."""
        summed, products = all(map(is_summed, losses)), [1.0] * len(losses)
        ways = _counts(sizes, losses) if summed else {"weight": products}
        ways = {way: counts for way, counts in ways.items() if all(map(is_plain, counts))}
        by_level = zip_longest(*(loss.factors for loss in losses), fillvalue=1.0)
        for level, factors in enumerate(by_level, 1):
            if not all(map(is_plain, factors)):
                break
            products = [a * b for a, b in zip(products, factors, strict=True)]
            for way, counts in ways.items():
                shares = [a * b for a, b in zip(products, counts, strict=True)]
                by_sample = [a / (size or 1) for a, size in zip(shares, sizes, strict=True)]
                steady = _steady(way, products, shares, by_sample)
                is_usual = any(place or sum(shares) < 1 for _, place, _ in steady & self._usual)
                if is_one(sum(shares)) and (summed or len(shares) > 1):
                    self._usual = steady
                elif not (is_usual or (summed and all(map(is_one, shares)))):
                    continue
                own = [before_factors(loss, level) for loss in losses]
                if summed:
                    own = list(map(_mean_of_sum, losses, shares, counts))
                mean = self.together(sizes, own)
                is_all = level == len(losses[0].factors)
                return mean._replace(per=_per(losses[0], way) if is_all else None)
        return None

    def together(self, sizes: Sizes, losses: list[Formula]) -> UpdateLoss:
        """Each of the `losses` is that of its own batch."""
        sized = zip(losses, sizes, strict=True)
        weighed = [(loss.value, size, self.weigher.weighed(loss, size)) for loss, size in sized]
        return UpdateLoss(*merged(weighed))


def _steady(way: str, *measures: list[float]) -> set[tuple[str, int, float]]:
    """Those that are the same for all parts, as a short group's will be too."""
    rounded = [{float(f"{number:.5g}") for number in each} for each in measures]
    return {(way, place, min(each)) for place, each in enumerate(rounded) if len(each) == 1}


def _mean_of_sum(loss: Formula, share: float, count: Number) -> Formula:
    return Formula(per(loss.value, share), (), (Term(None, weight=count),))


def _divisor_of(loss: Formula) -> Number:
    """The product of the factors up to the innermost that is on a device, if one is."""
    on_device = [index for index, each in enumerate(loss.factors) if not is_plain(each)]
    if not on_device or any(each is None for each in loss.factors):
        return None
    return math.prod(loss.factors[: on_device[-1] + 1])


def _are_undivided(losses: list[Formula]) -> bool:
    """In `loss / 4 + penalty` the penalty is undivided, but that says nothing of the loss."""
    if any(
        loss.factors or not any(term.factor in (1, -1) for term in loss.terms) for loss in losses
    ):
        return False
    by_term = zip(*([term.factor for term in loss.terms] for loss in losses), strict=False)
    return not any(None not in factors and is_one(abs(sum(factors))) for factors in by_term)
