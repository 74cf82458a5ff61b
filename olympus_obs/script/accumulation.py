"""An update's loss, from the backward passes that it was accumulated over.

What a pass sends backward is a multiple, its *share*, of the mean over its batch. Where the shares
follow a known pattern, the loss is the mean over all those batches together.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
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
    #: If it is one loss function's mean: 1, or the items of a sample if it is the mean for one.
    scale: float | None = None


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


def _counts(parts: Sequence[Part], losses: list[Formula]) -> Iterator[list[Number]]:
    """What each loss may be a sum over: a list for each way of counting that is known."""
    terms = [main_term(loss) or Term(None) for loss in losses]
    ways: list[list[Number]] = [[term.weight for term in terms]] * (len(losses[0].terms) == 1)
    ways += [[getattr(term.call, name, None) for term in terms] for name in ("count", "rows")]
    ways.append([part.size or None for part in parts])
    return (way for way in ways if all(count is not None for count in way))


def _is_summed(loss: Formula) -> bool:
    term = main_term(loss)
    return term is not None and term.summed and (len(loss.terms) == 1 or term.factor == 1)


def may_be_short(parts: Sequence[Part]) -> bool:
    loss = parts[0].loss if len(parts) == 1 else None
    return loss is not None and bool(loss.factors) and not _is_summed(loss)


class Accumulation:
    """That of one optimizer. It remembers the usual share, by which it knows a short group."""

    def __init__(self) -> None:
        self._share: float | None = None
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
            return Mean(loss.value, weight, True, term.call and 1.0)
        if mean := self._by_shares(parts, losses):
            return mean
        if summed and term.call is not None and not loss.factors:
            return self._combined(losses, next(_counts(parts, losses)))
        if summed and term.call is None and weight is None and len(loss.factors) == 1:
            weight = None if loss.factors[0] is None else 1 / loss.factors[0]
        is_whole = summed and len(loss.factors) == len(loss.terms) == 1 and term.call is not None
        is_sure = not self._was_unsure and (whole or summed or not loss.factors)
        return Mean(loss.value, weight, is_sure, 1.0 if is_whole else None)

    def _of_many(self, parts: Sequence[Part], losses: list[Formula]) -> Mean:
        if mean := self._by_shares(parts, losses):
            return mean
        sent, rows = total([loss.value for loss in losses]), [_rows(loss) for loss in losses]
        if share_a_batch(parts) and set(rows) == {parts[0].size}:  # As for real and fake samples.
            return Mean(sent)
        names = {tuple(term.call and term.call.name for term in loss.terms) for loss in losses}
        if len(names) > 1 or (share_a_batch(parts) and sum(rows) != parts[0].size):
            return Mean(sent, sure=False)
        counts = next(_counts(parts, losses), None) if all(map(_is_summed, losses)) else None
        if counts is not None and all(_divisor_of(loss) is not None for loss in losses):
            # A count on a device cannot be compared, but the sums can be had without it.
            sums = total([loss.value / _divisor_of(loss) for loss in losses])
            return Mean(sums / total(counts), total(counts), True, self._scale(losses, counts))
        if self._was_unsure or not _are_undivided(losses):
            return Mean(sent, sure=False)
        return self._combined(losses, counts or [1.0] * len(parts), counts, parts)

    def _by_shares(self, parts: Sequence[Part], losses: list[Formula]) -> Mean | None:
        """It tries the outer factors, one more at a time, since the others may be the loss's."""
        summed, ones = all(map(_is_summed, losses)), [1.0] * len(losses)
        ways = [way for way in _counts(parts, losses) if all(map(_is_plain, way))] if summed else []
        products = ones
        for factors in zip(*(loss.factors for loss in losses), strict=False):
            if not all(map(_is_plain, factors)):
                break
            products = [a * b for a, b in zip(products, factors, strict=True)]
            for counts in ways if summed else [ones]:
                shares = [a * b for a, b in zip(products, counts, strict=True)]
                is_short = sum(shares) < 1 and all(share == self._share for share in shares)
                if len(shares) > 1 and _is_one(sum(shares)):
                    self._share = shares[0] if min(shares) == max(shares) else None
                elif not (is_short or (summed and all(map(_is_one, shares)))):
                    continue
                mean = self._combined(losses, shares, counts if summed else None, parts)
                is_all = all(
                    _is_one(math.prod(_plain(each.factors)) / product)
                    for each, product in zip(losses, products, strict=True)
                )
                return mean if is_all else mean._replace(scale=None)
        return None

    def _combined(
        self,
        losses: list[Formula],
        shares: list[Number],
        counts: list[Number] | None = None,
        parts: Sequence[Part] = (),
    ) -> Mean:
        """The mean of the parts' means. `counts` are what summed losses are sums over."""
        if len(losses) == 1 and not parts:
            counts = shares
        terms = [main_term(loss) for loss in losses]
        weights = counts or [term and term.weight for term in terms]
        is_known = all(weight is not None for weight in weights)
        if not is_known:
            weights = [part.size for part in parts]
            weights = weights if all(weights) else [1] * len(losses)
        # A batch with no target has a mean of NaN, and no weight.
        sums = [
            loss.value * (weight / share)
            if _is_plain(weight)
            else _times(loss.value / share, weight)
            for loss, share, weight in zip(losses, shares, weights, strict=True)
            if not _is_plain(weight) or weight
        ]
        weight = total(weights)
        value = total(sums) / weight if sums else math.nan
        return Mean(value, weight if is_known else None, True, self._scale(losses, counts))

    @staticmethod
    def _scale(losses: list[Formula], counts: list[Number] | None) -> float | None:
        term, *others = losses[0].terms
        if others or term.call is None:
            return None
        is_known = counts and _is_plain(counts[0]) and _is_plain(term.weight) and counts[0]
        return term.weight / counts[0] if counts and is_known else 1.0


def _plain(factors: Sequence[Number]) -> list[float]:
    return [factor if _is_plain(factor) else math.nan for factor in factors]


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
