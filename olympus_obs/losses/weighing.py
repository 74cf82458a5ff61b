"""What a batch's loss is a mean over, so that batches add up to the loss of all their samples.

The wrappers and `run` read a `Formula` from the graph, and a validation from a trace. All weigh it
here. This module imports no torch.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ..probes.events import FUNCTIONS, Formula, LossCall, Number, Term, beside, is_plain, times

#: The item of a context under which a `Validation` hands its metrics a `Weighed`.
WEIGHED = "weighed"
#: Among `Weighed.others`, where terms cannot be told apart: the loss of each batch as a whole.
BY_BATCH = "by batch"
_UNTOLD, _LOOP = "untold", "loop"
# More terms of one function come from a loop over positions or samples, and not from heads.
_MOST_ALIKE, _MOST_HEADS = 3, 12

#: A name, a mean, and the weight of that.
Entry = tuple[str, Number, Number]


class Weighed(NamedTuple):
    """A batch's loss as a mean, and how its predictions meet its targets."""

    #: None where the loss is a mean as it was given.
    mean: Number = None
    #: What the mean is over. None for the batch's size.
    weight: Number = None
    #: An `Alignment`, where there is something to line up.
    alignment: Any = None
    #: Further means, which are averaged apart. `loss_of` puts them together again.
    others: tuple[Entry, ...] = ()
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


def loss_of(means: Mapping[str, float | None], path: str = "") -> float | None:
    """From the means over all batches, by their names; "" is that of `Weighed.mean`.

    A name such as "log 0" has the factor of a function, and "log 0/0/" begins the names of its
    first argument. It is None if terms that could not be told apart turn out to weigh differently.
    """
    if means.get(path + _LOOP) is not None:
        return means.get(path + BY_BATCH)
    terms, untold = [], []
    for name, mean in means.items():
        own = name.removeprefix(path)
        if mean is None or not name.startswith(path) or "/" in own or own == BY_BATCH:
            continue
        if (kind := own.partition(" ")[0]) == _UNTOLD:
            untold.append(mean)
        elif kind not in FUNCTIONS:
            terms.append(mean)
        elif mean:
            names, function = FUNCTIONS[kind]
            arguments = [loss_of(means, f"{name}/{place}/") for place in range(len(names))]
            if None in arguments:
                return None
            try:
                terms.append(mean * function(*arguments))
            except (ArithmeticError, ValueError):
                terms.append(math.nan)
    if any(abs(each - untold[0]) > 1e-6 * abs(each) for each in untold):
        return None
    return sum(terms) if terms else None


def merged(batches: Sequence[tuple[Number, int, Weighed]]) -> tuple[Number, Weighed]:
    """The loss of micro-batches together, each given with its value and its samples."""
    pairs: dict[str, list[tuple[Number, Number]]] = {}
    for value, samples, (mean, weight, _, others, _) in batches:
        own = "", value if mean is None else mean, samples or 1 if weight is None else weight
        for name, mean, weight in own, *others:
            pairs.setdefault(name, []).append((mean, weight))
    (_, mean, weight), *rest = entries = [(name, *_mean_of(each)) for name, each in pairs.items()]
    means = {name: m for name, m, weight in entries if not is_plain(weight) or weight}
    if any("/" in name or name == BY_BATCH for name in pairs):
        value = loss_of(means) if all(map(is_plain, means.values())) else None
    else:
        value = total(means.values() or [math.nan])
    if value is None:  # Only the metric can tell, since it may wait for the device.
        value = _mean_of([(value, samples or 1) for value, samples, _ in batches])[0]
    return value, Weighed(mean, weight, None, tuple(rest))


def _mean_of(pairs: list[tuple[Number, Number]]) -> tuple[Number, Number]:
    """A batch with no target has a mean of NaN, and no weight."""
    sums = [
        mean * weight if is_plain(weight) else (weight * mean).where(weight != 0, 0)
        for mean, weight in pairs
        if not is_plain(weight) or weight
    ]
    weight = total(weight for _, weight in pairs)
    return total(sums) / weight if sums else math.nan, weight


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
    is_opaque = not any(term.summed or term.has_mean for term in loss.terms)
    if is_opaque and len(calls) == 1 and calls[0].reduction == "mean":
        return Formula(loss.value, (), (Term(calls[0], weight=calls[0].weight),))
    return loss


def is_over_the_batch(term: Term, samples: int, sizes: Container[int] = ()) -> bool:
    """A penalty on the weights is not, nor is a mean over classes or over a few other losses."""
    if term.function is not None:
        inner = (each for argument in term.function.arguments for each in argument.terms)
        return any(is_over_the_batch(each, samples, sizes) for each in inner)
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
    is_batched: bool


class Weigher:
    """That of one loop. What a short batch would leave in doubt, the first batch decides."""

    def __init__(self) -> None:
        #: By the functions of a loss's first terms: "sum", "reciprocal" as in `1 / n * total`, or
        #: "other".
        self._sums: dict[tuple[str, ...], str] = {}
        #: The means that are averaged apart, each with its weight for a sample; 0 if sparse.
        self._apart: dict[str, float] | None = None
        self._alike = 0
        #: Of the first batch: its samples; what its means were multiplied by, if that was a count;
        #: and what each of its sums was divided by.
        self._samples, self._multiplier, self._divisors = 0, 0, list[Number]()
        #: For each function of means in the first batch, the weighers of its arguments.
        self._functions: dict[str, list[Weigher]] = {}

    def weighed(self, loss: Formula, samples: int, sizes: Container[int] = ()) -> Weighed:
        """`samples` is 0 if unknown. `sizes` are the numbers of items in the batch's tensors."""
        if len(loss.terms) == 1 == len(self._apart or ()) and (call := loss.terms[0].call):
            term = loss.terms[0]  # One of torch's means, as before, takes no further call.
            is_more = term.summed or term.is_product or self._multiplier or self._functions
            if call.reduction == "mean" and not is_more:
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
        count = 0 if is_divided else _count_multiplied_by(terms, samples)
        if self._apart is None:
            self._samples, self._multiplier = samples, count * (count > 2)
            self._divisors = [term.divisor for term in terms]
        factor = self._factor_of_a_mean(terms, samples, count)
        if factor == 1 or loss.value is None:
            weighed = self._apart_from_each_other(loss.value, terms, samples, sizes)
            return weighed._replace(was_sum=bool(self._multiplier))
        terms = [term.scaled(factor, None if self._multiplier else 1 / factor) for term in terms]
        weighed = self._apart_from_each_other(loss.value * factor, terms, samples, sizes)
        mean = loss.value * factor if weighed.mean is None else weighed.mean
        return weighed._replace(mean=mean, was_sum=bool(self._multiplier))

    def _factor_of_a_mean(self, terms: list[Term], samples: int, count: int) -> float:
        """A mean times its count is a sum. And a sum that is divided by the usual size of a batch
        is less than the mean of a short one.
        """
        if self._multiplier:
            is_constant = all(self._multiplier in term.multipliers for term in terms)
            return 1 / (count or (self._multiplier if is_constant else 1))
        if not 0 < samples < self._samples or not 0 < len(terms) == len(self._divisors):
            return 1
        is_constant = all(
            term.summed
            and type(term.divisor) is int is type(usual)
            and term.divisor == usual
            and not usual % self._samples
            and not (term.call and term.call.classes and term.call.items > samples)
            and not (term.is_product and usual != self._samples)
            for term, usual in zip(terms, self._divisors, strict=True)
        )
        return self._samples / samples if is_constant else 1

    def _of_functions(
        self, terms: list[Term], samples: int, sizes: Container[int]
    ) -> tuple[list[Entry], list[Number]]:
        """A function is taken of its arguments' means over all batches. Also gives their values."""
        entries: dict[str, tuple[Number, Number]] = dict.fromkeys(self._functions, (0.0, samples))
        values, seen = [], Counter[str]()
        for term in terms:
            if (function := term.function) is None or not is_over_the_batch(term, samples, sizes):
                continue
            name = f"{function.name} {seen[function.name]}"
            seen[function.name] += 1
            if self._apart is None:
                self._functions[name] = [Weigher() for _ in function.arguments]
            weighers = zip(self._functions.get(name, ()), function.arguments, strict=False)
            inner = [weigher.weighed(each, samples, sizes) for weigher, each in weighers]
            if self._apart is None and any(each.was_sum for each in inner):
                del self._functions[name]  # It grows with the batch, so it is the batch's own.
            if name not in self._functions:
                continue
            entries[name] = function.factor, samples
            values.append(term.value)
            for place, (each, argument) in enumerate(zip(inner, function.arguments, strict=True)):
                mean = argument.value if each.mean is None else each.mean
                own = "", mean, samples if each.weight is None else each.weight
                entries |= {f"{name}/{place}/{n}": (m, w) for n, m, w in (own, *each.others)}
        return [(name, *each) for name, each in entries.items()], values

    def _apart_from_each_other(
        self, value: Number, terms: list[Term], samples: int, sizes: Container[int]
    ) -> Weighed:
        means = _means_of(terms, samples, sizes)
        functions, values = self._of_functions(terms, samples or 1, sizes)
        alike = max(Counter(mean.name.rpartition(" ")[0] for mean in means).values(), default=0)
        if self._apart is None:
            are_heads = alike <= _MOST_HEADS and samples > 1 and any(m.is_sparse for m in means)
            is_a_loop = (alike > _MOST_ALIKE and not are_heads) or alike == samples > 1
            self._apart = {} if is_a_loop else {m.name: _density(m, samples) for m in means}
            self._alike = alike
        apart = self._apart
        is_by_sample = alike == samples == len(terms) and not apart
        weight = samples if is_by_sample else means[0].weight if means else None
        if value is None or (not functions and (not means or not apart)):
            return Weighed(None, weight)
        if not functions and len(apart) == len(means) == 1:
            return Weighed(None, weight)
        whole = BY_BATCH, value, samples or 1
        if alike != self._alike > _MOST_ALIKE:  # They were no heads, but a loop over positions.
            return Weighed(value, weight, None, (whole, (_LOOP, 0.0, 1)))
        # One term may lack its value. It is the rest.
        unknown = [m for m in means if m.value is None and m.name in apart]
        new = {mean.name for mean in means if mean.is_sparse and mean.name.endswith(" 0")}
        known = [m for m in means if m.value is not None and (m.name in apart or m.name in new)]
        rest = value - beside(total([*values, *(mean.value for mean in known)] or [0]), value)
        if len(untold := [mean for mean in unknown if mean.is_batched]) > 1:
            functions += [(f"{_UNTOLD} {mean.name}", rest, mean.weight) for mean in untold]
        functions += [whole] * (len(untold) > 1 or alike > _MOST_ALIKE)
        if unknown:
            known, rest = [*known, unknown[0]._replace(value=rest)], 0.0
        elif len(known) + len(values) == len(terms):  # A mean of nothing is NaN, and spoils none.
            rest = (0.0 if math.isnan(rest) else rest) if is_plain(rest) else rest.nan_to_num()
        found = {name: (0.0, density * samples) for name, density in apart.items()}
        found |= {mean.name: (mean.value, mean.weight) for mean in known}
        mean, weight = found.pop(next(iter(apart))) if apart else (0.0, samples or 1)
        others = [(name, *each) for name, each in found.items()]
        return Weighed(total([mean, rest]), weight, None, (*others, *functions))


def _count_multiplied_by(terms: list[Term], samples: int) -> int:
    """The size of the batch, or the count of the only mean, if that multiplies all terms."""
    if any(term.is_bare_sum for term in terms) or not any(term.has_mean for term in terms):
        return 0
    counts = [samples, *(term.weight for term in terms if len(terms) == 1)]
    found = (n for n in counts if type(n) is int and all(n in t.multipliers for t in terms))
    return next(found, 0)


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


def _means_of(terms: Sequence[Term], samples: int, sizes: Container[int]) -> list[_Mean]:
    """Those over the batch come first. A name stays if a batch lacks a term of another function."""
    means: list[_Mean] = []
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
        is_batched = is_over_the_batch(term, samples, sizes) or (len(terms) == 1 and term.summed)
        kind, is_sparse = _function_of(term), term.varies or bool(term.call and term.call.classes)
        weight = weight if is_batched else samples or 1
        means.append(_Mean(f"{kind} {seen[kind]}", term.value, weight, is_sparse, is_batched))
        seen[kind] += 1
    return sorted(means, key=lambda mean: not mean.is_batched)


def _density(mean: _Mean, samples: int) -> float:
    """A term that needs no targets counts as 0 where it is left out, as a lazy penalty is."""
    is_dense = not mean.is_sparse and is_plain(mean.weight)
    return mean.weight / (samples or 1) if is_dense else 0
