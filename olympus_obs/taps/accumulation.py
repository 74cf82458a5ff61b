"""An update's loss, from the backward passes that it was accumulated over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..accumulators.stage import Number
from .backward import Backward


class GroupLoss(NamedTuple):
    value: Number
    #: False if it is only the sum of what was sent backward, which may be a multiple of the loss.
    sure: bool = True
    #: Whether every factor was there to take a mean, so that it equals the function's own value.
    unscaled: bool = True


def _is_one(number: float) -> bool:
    return math.isclose(number, 1, rel_tol=1e-5)


def _counts(parts: Sequence[Backward]) -> list[list[float]]:
    """What each part may be a sum over: a list for each way of counting that is known."""
    ways: list[list[object]] = [[part.size or None for part in parts]]
    for field in ("count", "rows", "weight"):
        ways.append([getattr(part.call, field, None) for part in parts])
    known = [[count for count in way if isinstance(count, int | float)] for way in ways]
    return [way for way in known if len(way) == len(parts)]


def _share_a_divisor(parts: Sequence[Backward]) -> bool:
    """One tensor for all was counted before the first part, so it is a count of the group."""
    return bool(set.intersection(*({d.data_ptr() for d in part.divisors} for part in parts)))


def _share_a_batch(parts: Sequence[Backward]) -> bool:
    first = parts[0]
    return bool(first.size) and all(p.passes == first.passes and not p.size for p in parts[1:])


def are_terms(parts: Sequence[Backward]) -> bool:
    """Whether each part covers the same whole batch, as a GAN's real and fake samples do."""
    if len(parts) == 1 or not _share_a_batch(parts):
        return False
    return all(part.terms and part.terms[0].rows == parts[0].size for part in parts)


def _are_batches(parts: Sequence[Backward]) -> bool:
    """Whether the parts are one loss on different samples, so that their mean is that loss."""
    if len({tuple(term.name for term in part.terms) for part in parts}) > 1:
        return False
    rows = sum(part.terms[0].rows for part in parts if part.terms)
    return not _share_a_batch(parts) or rows == parts[0].size


class Accumulation:
    """It remembers the usual divisor, by which it knows a group that was cut short."""

    def __init__(self) -> None:
        self._share: float | None = None

    def may_be_short(self, parts: Sequence[Backward]) -> bool:
        """Whether only the next group can tell, as in a loop that steps when `i % 4 == 0`."""
        part = parts[0]
        return self._share is None and len(parts) == 1 and bool(part.factors) and not part.summed

    def loss_of(self, parts: Sequence[Backward], whole: bool = True) -> GroupLoss | None:
        """`whole` is false if the gradients of other parts were thrown away before these."""
        values = [part.value for part in parts if part.value is not None]
        if not values or len(values) < len(parts):
            return None
        total, count, first = sum(values[1:], values[0]), len(parts), parts[0]
        if count == 1 and not first.factors:
            return GroupLoss(total)
        summed = all(part.summed for part in parts)
        depth = min(len(part.factors) for part in parts)
        shares, unscaled = [1.0] * count, summed or len(first.factors) <= 1
        for level in range(depth):
            factors = [part.factors[level] for part in parts]
            if None in factors:
                break
            shares = [s * (factor or 1) for s, factor in zip(shares, factors, strict=True)]
            if count > 1 and _is_one(sum(shares)):
                self._share = shares[0] if min(shares) == max(shares) else None
                return GroupLoss(total, unscaled=unscaled)
            if set(shares) == {self._share} and sum(shares) < 1:
                return GroupLoss(total / sum(shares), unscaled=unscaled)
        if count == 1:
            return GroupLoss(total, sure=whole or summed, unscaled=summed)
        if are_terms(parts):
            return GroupLoss(total, unscaled=False)
        if not any(part.factors or part.opaque for part in parts):
            return GroupLoss(total / count) if _are_batches(parts) else GroupLoss(total, sure=False)
        return self._from_sums(parts, total, shares) if summed else GroupLoss(total, sure=False)

    def _from_sums(
        self, parts: Sequence[Backward], total: Number, shares: list[float]
    ) -> GroupLoss:
        """Each part is a sum over samples or tokens, divided by their count or the group's."""
        for counts in _counts(parts):
            weights = [share * count for share, count in zip(shares, counts, strict=True)]
            if _is_one(sum(weights)):
                return GroupLoss(total)
            if all(map(_is_one, weights)):
                return GroupLoss(total / len(parts))
        return GroupLoss(total, sure=_share_a_divisor(parts))
