"""What a batch's loss is a mean over, so that batches add up to the loss of all their samples.

The wrappers and `run` read a `Formula` from the graph, and a validation from a trace. All weigh it
here. This module imports no torch.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ..probes.events import Formula, LossCall, Number, Term, beside, is_plain, times

#: The item of a context under which a `Validation` hands its metrics a `Weighed`.
WEIGHED = "weighed"
_ROOT = "root of "
_MOST_ALIKE = 3  # More terms of one function come from a loop, as over positions or samples.


class Weighed(NamedTuple):
    """A batch's loss as a mean, and how its predictions meet its targets."""

    #: None where the loss is a mean as it was given.
    mean: Number = None
    #: What the mean is over. None for the batch's size.
    weight: Number = None
    #: An `Alignment`, where there is something to line up.
    alignment: Any = None
    #: Further terms of the loss, which are means over something else: name, mean and weight.
    others: tuple[tuple[str, Number, Number], ...] = ()
    #: Whether the loss was a sum over the batch, and has been divided.
    was_sum: bool = False


def total(numbers: Iterable[Number]) -> Number:
    """With no 0 to start from, which would be one more operation on a device."""
    first, *rest = numbers
    for each in rest:
        first = first + beside(each, first)
    return first


def per(amount: Number, weight: Number) -> Number:
    """The mean. That of nothing is never counted, so it may be anything."""
    return amount if is_plain(weight) and not weight else amount / beside(weight, amount)


def term_of(name: str, mean: Number) -> Number:
    """What one of `Weighed.others` adds to the loss. Of a root, the square has been averaged."""
    return mean * (abs(mean) + 1e-30) ** -0.5 if name.startswith(_ROOT) else mean


def main_term(loss: Formula) -> Term | None:
    """The only one; or the only one of torch's losses, or of those over classes."""
    if len(loss.terms) == 1:
        return loss.terms[0]
    called = [term for term in loss.terms if term.call is not None]
    if len(called) > 1:
        called = [term for term in called if term.call is not None and term.call.classes]
    return called[0] if len(called) == 1 else None


def is_summed(loss: Formula) -> bool:
    """Whether it is a sum before its outer factors, with at most a penalty or a mean added."""
    if loss.terms and all(term.is_bare_sum for term in loss.terms):
        return True
    term = main_term(loss)
    return term is not None and term.is_bare_sum and term.factor == 1


def before_factors(loss: Formula, number: int) -> Formula:
    """As it was before the last `number` of its factors."""
    value, factors = loss.value / math.prod(loss.factors[:number]), loss.factors[number:]
    return loss._replace(value=value, factors=factors, divisors=loss.divisors[number:])


def or_its_call(loss: Formula, calls: Sequence[LossCall]) -> Formula:
    """Some unknown function of the one mean that was taken is held to count as that does."""
    is_opaque = not any(term.summed or term.weight is not None for term in loss.terms)
    if is_opaque and len(calls) == 1 and calls[0].reduction == "mean":
        return Formula(loss.value, (), (Term(calls[0], weight=calls[0].weight),))
    return loss


def is_over_the_batch(term: Term, samples: int, sizes: Container[int] = ()) -> bool:
    """A penalty on the weights is not, nor is a mean over classes or over a few other losses."""
    if term.varies or (term.divisor is not None and not is_plain(term.divisor)):
        return True
    if (call := term.call) is not None:
        return bool(call.classes) or not term.is_bare_sum or not call.rows % (samples or 1)
    if (shape := term.shape) is None:
        return term.weight is not None
    return samples in (*shape[:2], term.divisor) or math.prod(shape) in sizes


class _Mean(NamedTuple):
    name: str
    value: Number
    weight: Number
    #: Whether a batch may have nothing for it to be a mean over.
    is_sparse: bool


class Weigher:
    """That of one loop. What a short batch would leave in doubt, the first batch decides."""

    def __init__(self) -> None:
        #: By the functions of a loss's first terms: "sum", "reciprocal" as in `1 / n * total`, or
        #: "other".
        self._sums: dict[tuple[str, ...], str] = {}
        #: The means that are averaged apart, each with its weight for a sample; 0 if sparse.
        self._apart: dict[str, float] | None = None

    def weighed(self, loss: Formula, samples: int, sizes: Container[int] = ()) -> Weighed:
        """`samples` is 0 if unknown. `sizes` are the numbers of items in the batch's tensors."""
        if len(loss.terms) == 1 == len(self._apart or ()) and (call := loss.terms[0].call):
            term = loss.terms[0]  # One of torch's means, as before, takes no further call.
            if call.reduction == "mean" and not (term.summed or term.is_product):
                return Weighed(None, term.weight)
        samples = samples or max((term.samples for term in loss.terms), default=0)
        is_divided = any(each is not None for each in loss.divisors)
        if is_divided or self._sums or (samples > 1 and self._apart is None):
            loss = loss._replace(terms=tuple(map(_without_division_by_one, loss.terms)))
        terms = list(loss.terms)
        for factor, divisor in zip_longest(loss.factors, loss.divisors):
            terms = [term.scaled(factor, divisor) for term in terms]
        if any(term.is_bare_sum for term in terms):
            key = tuple(map(_function_of, terms[:_MOST_ALIKE]))
            if key not in self._sums:
                self._sums[key] = _kind_of_sum(loss, terms, samples, sizes)
            if self._sums[key] == "sum" and loss.value is not None:
                is_by_item = len(terms) == 1 and not terms[0].is_product
                weight = terms[0].weight if is_by_item else samples or 1
                return Weighed(per(loss.value, weight), weight, was_sum=True)
            if self._sums[key] == "reciprocal":
                terms = [
                    t._replace(divisor=1 / t.factor) if t.is_bare_sum and t.factor else t
                    for t in terms
                ]
        if len(terms) > 1 and all(t.is_bare_sum for t in loss.terms) and loss.factors:
            terms = [terms[0]._replace(value=None, varies=True)]  # They were divided together.
        means = _means_of(terms, samples, sizes, len(terms) == 1)
        return self._apart_from_each_other(loss, means, samples)

    def _apart_from_each_other(self, loss: Formula, means: list[_Mean], samples: int) -> Weighed:
        alike = max(Counter(mean.name.rpartition(" ")[0] for mean in means).values(), default=0)
        if self._apart is None:
            is_a_loop = alike > _MOST_ALIKE or alike == samples > 1 or not means
            self._apart = {} if is_a_loop else {m.name: _density(m, samples) for m in means}
        apart = self._apart
        if loss.value is None or not apart or not means:
            is_by_sample = alike == samples == len(loss.terms) and not apart
            return Weighed(None, samples if is_by_sample else means[0].weight if means else None)
        if len(apart) == len(means) == 1 and not means[0].name.startswith(_ROOT):
            return Weighed(None, means[0].weight)
        # The graph does not show the value of a term that is written by hand. It is the rest.
        unknown = [mean for mean in means if mean.value is None][:1]
        new = {mean.name for mean in means if mean.is_sparse and mean.name.endswith(" 0")}
        known = [m for m in means if m.value is not None and (m.name in apart or m.name in new)]
        rest = loss.value - beside(total([mean.value for mean in known] or [0]), loss.value)
        if unknown and unknown[0].name in apart:
            known, rest = [*known, unknown[0]._replace(value=rest)], 0.0
        elif len(known) == len(loss.terms):  # A mean of no targets is NaN, and spoils no other.
            rest = (0.0 if math.isnan(rest) else rest) if is_plain(rest) else rest.nan_to_num()
        found = {name: (0.0, density * samples) for name, density in apart.items()}
        for name, value, weight, _ in known:
            found[name] = value * abs(value) if name.startswith(_ROOT) else value, weight
        first = next((name for name in apart if not name.startswith(_ROOT)), None)
        mean, weight = (0.0, means[0].weight) if first is None else found.pop(first)
        others = tuple((name, *each) for name, each in found.items())
        return Weighed(total([mean, rest]), weight, None, others)


def _without_division_by_one(term: Term) -> Term:
    """Unless the batch has one sample or one target, that 1 is a number of micro-batches."""
    is_by_one = is_plain(term.divisor) and term.divisor == 1
    has_one_item = is_plain(term.weight) and term.weight == 1
    return term._replace(divisor=None) if is_by_one and not has_one_item else term


def _function_of(term: Term) -> str:
    return "mean" if term.call is None else term.call.name


def _kind_of_sum(loss: Formula, terms: list[Term], samples: int, sizes: Container[int]) -> str:
    sums = [term for term in terms if term.is_bare_sum]
    if len(terms) > 1 or terms[0].call is None:
        sums = [term for term in sums if is_over_the_batch(term, samples, sizes)]
    if not sums or not (factor := sums[0].factor):  # Its divisor may be hidden.
        return "other"
    counts = samples, math.prod(sums[0].shape or ()), sums[0].weight
    is_half = abs(factor) == 0.5 and len(terms) > 1
    if not is_half and any(is_plain(n) and n > 1 and is_one(abs(factor) * n) for n in counts):
        return "reciprocal"
    return "sum" if is_summed(loss._replace(terms=tuple(terms))) else "other"


def is_one(number: float) -> bool:
    return math.isclose(number, 1, rel_tol=1e-5)


def _means_of(
    terms: Sequence[Term], samples: int, sizes: Container[int], is_alone: bool
) -> list[_Mean]:
    """Those over the batch come first. A name stays if a batch lacks a term of another function."""
    means: list[tuple[bool, _Mean]] = []
    seen: Counter[str] = Counter()
    for term in terms:
        weight, divisor = term.weight, term.divisor
        if term.summed and divisor is not None:  # A floor under a count of 0 does not count.
            weight = 0 if is_plain(weight) and not weight else abs(divisor)
        elif term.summed and term.factor is not None:
            continue
        elif weight is not None and divisor is not None:
            weight = abs(times(weight, divisor))
        if weight is None:
            continue
        is_batched = is_over_the_batch(term, samples, sizes) or (is_alone and term.summed)
        kind = _ROOT * term.is_root + _function_of(term)
        is_sparse = term.varies or bool(term.call and term.call.classes)
        mean = _Mean(f"{kind} {seen[kind]}", term.value, weight, is_sparse)
        means.append((not is_batched, mean if is_batched else mean._replace(weight=samples or 1)))
        seen[kind] += 1
    return [mean for _, mean in sorted(means, key=lambda each: each[0])]


def _density(mean: _Mean, samples: int) -> float:
    """A term that needs no targets counts as 0 where it is left out, as a lazy penalty is."""
    is_dense = not mean.is_sparse and is_plain(mean.weight)
    return mean.weight / (samples or 1) if is_dense else 0
