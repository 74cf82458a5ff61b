"""An update's loss, from the backward passes that it was accumulated over.

What a pass sends backward is a multiple, its *share*, of the mean over its batch. Where the shares
follow a known pattern, the loss is the mean over all those batches together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..probes.events import Formula, LossCall, Number, Term
from .passes import Pass


class Part(NamedTuple):
    """A backward pass."""

    loss: Formula | None
    #: The samples of its batch; 0 if that is unknown, or if an earlier pass had the same batch.
    size: int = 0
    passes: Sequence[Pass] = ()
    #: The ids of what it reaches and the losses that it holds, if its graph was walked.
    leaves: frozenset[int] | None = None
    calls: tuple[LossCall, ...] = ()


class Mean(NamedTuple):
    value: Number
    #: What it counts for among the means of other updates. None for the batch's size.
    weight: Number = None
    #: False if it is only the sum of what was sent backward, which may be a multiple of the loss.
    sure: bool = True
    #: If it is one loss function's sum divided by something: by the call's "weight", as torch's
    #: mean is, or by its "count", "rows" or "items", or by the batch's "size".
    per: str | None = None


def _is_one(number: float) -> bool:
    return math.isclose(number, 1, rel_tol=1e-5)


def _is_plain(number: Number) -> bool:
    return isinstance(number, int | float)


def total(numbers: Sequence[Number]) -> Number:
    """With no 0 to start from, which would be one more operation on a device."""
    first = numbers[0]
    on_device = next((each for each in numbers if not _is_plain(each)), None)
    if on_device is not None:  # The parts of a model may be on several.
        first, *rest = (n if _is_plain(n) else n.to(on_device.device) for n in numbers)
        return sum(rest, first)
    return sum(numbers)


def main_term(loss: Formula) -> Term | None:
    """The one that says what the loss is a mean over: the only one of torch's, or of classes."""
    if len(loss.terms) == 1:
        return loss.terms[0]
    called = [term for term in loss.terms if term.call is not None]
    if len(called) > 1:
        called = [term for term in called if term.call is not None and term.call.classes]
    return called[0] if len(called) == 1 else None


def share_a_batch(parts: Sequence[Part]) -> bool:
    return bool(parts[0].size) and not any(part.size for part in parts[1:])


def _rows(loss: Formula) -> int:
    return next((term.call.rows for term in loss.terms if term.call is not None), 0)


def _counts(parts: Sequence[Part], losses: list[Formula]) -> dict[str, list[Number]]:
    """What each loss may be a sum over: a list for each way of counting that is known."""
    terms = [main_term(loss) or Term(None) for loss in losses]
    ways = {"weight": [term.weight for term in terms]} if len(losses[0].terms) == 1 else {}
    ways |= {name: [getattr(t.call, name, None) for t in terms] for name in ("count", "rows")}
    ways["size"] = [part.size or None for part in parts]
    return {name: way for name, way in ways.items() if all(each is not None for each in way)}


def _per(loss: Formula, way: str = "weight") -> str | None:
    """`Mean.per`, for a loss whose factors are all accounted for."""
    term, *others = loss.terms
    if others or (call := term.call) is None:
        return None
    if _is_plain(term.weight) and not term.summed and call.reduction == "none":
        if term.weight == call.items:
            return "items"
        return way if _is_plain(call.weight) and term.weight == call.weight else None
    return way if term.weight is call.weight else None


def _is_summed(loss: Formula) -> bool:
    term = main_term(loss)
    return term is not None and term.summed and (len(loss.terms) == 1 or term.factor == 1)


def may_be_short(parts: Sequence[Part]) -> bool:
    loss = parts[0].loss if len(parts) == 1 else None
    return loss is not None and bool(loss.factors) and not _is_summed(loss)


class Accumulation:
    """That of one optimizer. It remembers the usual factor, by which it knows a short group."""

    def __init__(self) -> None:
        self._usual: tuple[str, float] | None = None
        self._was_unsure = False

    def mean_of(self, parts: Sequence[Part], whole: bool = True) -> Mean | None:
        """`whole` is false if the gradients of other parts were thrown away before these."""
        losses = [part.loss for part in parts if part.loss and part.loss.value is not None]
        if len(losses) < len(parts):
            return None
        mean = (
            self._of_one(parts, losses, whole) if len(parts) == 1 else self._of_many(parts, losses)
        )
        self._was_unsure = not mean.sure
        return mean

    def _of_one(self, parts: Sequence[Part], losses: list[Formula], whole: bool) -> Mean:
        (loss,) = losses
        term, summed = main_term(loss) or Term(None), _is_summed(loss)
        weight = term.weight
        if len(loss.terms) == 1 and not (summed or loss.factors):
            return Mean(loss.value, weight, True, _per(loss))
        if mean := self._by_shares(parts, losses):
            return mean
        if summed and term.call is not None and not loss.factors:
            way, counts = next(iter(_counts(parts, losses).items()))
            return _mean_of_means(parts, losses, counts, counts)._replace(per=_per(loss, way))
        is_divided = summed and len(loss.factors) == 1 and loss.factors[0] is not None
        if is_divided and term.call is None and weight is None:
            weight = 1 / loss.factors[0]
        # A divisor on a device cannot be compared. Where targets are classes, it is their count.
        is_count = is_divided and not _is_plain(loss.factors[0]) and term.call and term.call.classes
        is_sure = not self._was_unsure and (whole or summed or not loss.factors)
        return Mean(loss.value, weight, is_sure, _per(loss) if is_count else None)

    def _of_many(self, parts: Sequence[Part], losses: list[Formula]) -> Mean:
        if mean := self._by_shares(parts, losses):
            return mean
        sent, rows = total([loss.value for loss in losses]), [_rows(loss) for loss in losses]
        if share_a_batch(parts) and set(rows) == {parts[0].size}:  # As for real and fake samples.
            return Mean(sent)
        names = {tuple(term.call and term.call.name for term in loss.terms) for loss in losses}
        if len(names) > 1 or (share_a_batch(parts) and sum(rows) != parts[0].size):
            return Mean(sent, sure=False)
        ways = _counts(parts, losses) if all(map(_is_summed, losses)) else {}
        way, counts = next(iter(ways.items()), ("weight", None))
        if counts is not None and all(_divisor_of(loss) is not None for loss in losses):
            # A count on a device cannot be compared, but the sums can be had without it.
            sums = total([loss.value / _divisor_of(loss) for loss in losses])
            return Mean(sums / total(counts), total(counts), True, _per(losses[0], way))
        if self._was_unsure or not _are_undivided(losses):
            return Mean(sent, sure=False)
        mean = _mean_of_means(parts, losses, counts or [1.0] * len(parts), counts)
        return mean._replace(per=_per(losses[0], way))

    def _by_shares(self, parts: Sequence[Part], losses: list[Formula]) -> Mean | None:
        """It tries the outer factors, one more at a time, since the others may be the loss's."""
        summed, products = all(map(_is_summed, losses)), [1.0] * len(losses)
        ways = _counts(parts, losses) if summed else {"weight": products}
        ways = {way: counts for way, counts in ways.items() if all(map(_is_plain, counts))}
        by_level = zip(*(loss.factors for loss in losses), strict=False)
        for level, factors in enumerate(by_level, 1):
            if not all(map(_is_plain, factors)):
                break
            products = [a * b for a, b in zip(products, factors, strict=True)]
            for way, counts in ways.items():
                shares = [a * b for a, b in zip(products, counts, strict=True)]
                is_short = sum(shares) < 1 and {(way, each) for each in products} == {self._usual}
                if _is_one(sum(shares)) and (summed or len(shares) > 1):
                    self._usual = (way, products[0]) if len(set(products)) == 1 else None
                elif not (is_short or (summed and all(map(_is_one, shares)))):
                    continue
                mean = _mean_of_means(parts, losses, shares, counts if summed else None)
                is_all = level == len(losses[0].factors)
                return mean._replace(per=_per(losses[0], way) if is_all else None)
        return None


def _mean_of_means(
    parts: Sequence[Part], losses: list[Formula], shares: list[Number], counts: list[Number] | None
) -> Mean:
    """`counts` are what summed losses are sums over."""
    weights = counts or [(term := main_term(loss)) and term.weight for loss in losses]
    if not (is_known := all(weight is not None for weight in weights)):
        weights = [part.size for part in parts]
        weights = weights if all(weights) else [1] * len(losses)
    # A batch with no target has a mean of NaN, and no weight.
    sums = [
        loss.value * (weight / share) if _is_plain(weight) else _times(loss.value / share, weight)
        for loss, share, weight in zip(losses, shares, weights, strict=True)
        if not _is_plain(weight) or weight
    ]
    weight = total(weights)
    return Mean(total(sums) / weight if sums else math.nan, weight if is_known else None)


def _times(mean: Number, weight: Number) -> Number:
    return (weight * mean).where(weight != 0, 0)


def _divisor_of(loss: Formula) -> Number:
    """The product of the factors up to the innermost that is on a device, if one is."""
    on_device = [index for index, each in enumerate(loss.factors) if not _is_plain(each)]
    if not on_device or any(each is None for each in loss.factors):
        return None
    return math.prod(loss.factors[: on_device[-1] + 1])


def _are_undivided(losses: list[Formula]) -> bool:
    """In `loss / 4 + penalty` the penalty is undivided, but that says nothing of the loss."""
    if any(loss.factors or not any(term.factor == 1 for term in loss.terms) for loss in losses):
        return False
    by_term = zip(*([term.factor for term in loss.terms] for loss in losses), strict=False)
    return not any(None not in factors and _is_one(sum(factors)) for factors in by_term)
