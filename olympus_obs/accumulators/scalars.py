"""Accumulators that reduce numbers to one."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from .accumulator import Accumulator, Reduction
from .halves import Halves
from .samples import Removable, Samples
from .stage import Array, as_numbers, check_shapes, on_host, widest_float

_REALS = (float, int)


def widened(values: Any) -> Any:
    """In 64 bits where the device has them: a tensor on an accelerator, or else a NumPy array."""
    if isinstance(values := on_host(as_numbers(values)), Tensor):
        return values.to(widest_float(values.device))
    return np.array(values, np.float64)


def _ready(value: Any) -> Any:
    """A Python number, a NumPy array of its own, or a tensor on an accelerator."""
    if isinstance(value, int | float) or (isinstance(value, Tensor) and not value.is_cpu):
        return value
    return array if (array := widened(value)).ndim else array.item()


def _items(values: Any) -> tuple[Any, int]:
    """A single number as it is, or several as a vector; and how many they are."""
    if not getattr(values := _ready(values), "ndim", 0):
        return values, 1
    return widened(values).reshape(-1), math.prod(values.shape)


def _plus(total: Any, value: Any, scale: Any) -> Any:
    return _sum(total, value * scale) if scale else total


def _sum(first: Any, second: Any) -> Any:
    if type(first) is not np.ndarray and type(second) is not np.ndarray:
        return first + second
    # A sum starts at 0, which fits any shape. Broadcasting anything else would count it twice.
    check_shapes("Total", *(np.shape(each) for each in (first, second) if np.ndim(each) or each))
    return first + second


class Total(Reduction):
    """A sum in 64 bits of numbers, or of arrays of one shape, item by item. `read()` gives it.

    Example:
        by_class = Total()
        by_class.add(probabilities.sum(0))
        by_class.read()
    """

    __slots__ = ("_calls", "host")

    def __init__(self) -> None:
        self.host, self._calls = 0, None

    def add(self, value: Any, scale: Any = 1) -> None:
        """Adds `value` times the number `scale`. With scale 0 nothing is added, even a NaN."""
        if type(value) is int and type(scale) is int and self._calls is None:
            self.host = self.host + value * scale
        else:
            self.fold(_plus, _ready(value), _ready(scale))

    combined = staticmethod(_sum)

    def merge(self, other: Self) -> None:
        # Each row of a log merges several plain numbers, for which the general way is slow.
        if (
            self._calls is other._calls is None
            and type(self.host) in _REALS
            and type(other.host) in _REALS
        ):
            self.host += other.host
        else:
            super().merge(other)


class Statistic(Accumulator):
    """Reduces numbers to one."""

    def add(self, values: Any, weight: Any = 1) -> None:
        """`values` is a number, or a list, array or tensor of them. Each weighs `weight`."""
        raise NotImplementedError

    def result(self) -> float | None:
        """None until a number has been added."""
        raise NotImplementedError


class Mean(Statistic):
    """The weighted mean. A number of weight 0 adds nothing, even if it is NaN.

    Example:
        mean = Mean()
        mean.add(torch.tensor([1.0, 3.0]))
        mean.add(5.0, weight=2)
        assert mean.result() == 3.5
    """

    __slots__ = ("total", "weight")

    def __init__(self) -> None:
        self.total = Total()
        self.weight = Total()

    def add(self, values: Any, weight: Any = 1) -> None:
        total = self.total
        # A CPU loss comes this way every step, and the general calls cost ten times its sum.
        if type(values) is float and type(weight) is int and weight and total._calls is None:
            total.host += values * weight
            self.weight.host += weight
            return
        if getattr(weight := _ready(weight), "ndim", 0):
            raise ValueError(
                f"Mean takes one weight for all values, not weights of shape {tuple(weight.shape)}."
                " Keep two Sums, of the weighted values and of the weights."
            )
        values, count = _items(values)
        total.add(values.sum() if getattr(values, "ndim", 0) else values, weight)
        self.weight.add(weight, count)

    def result(self) -> float | None:
        weight, total = self.weight.read(), self.total.read()
        return total / weight if weight else None


class Sum(Statistic):
    """The sum, which takes no notice of weights.

    Example:
        hits = Sum()
        hits.add(predicted == targets)
    """

    def __init__(self) -> None:
        self.count = 0
        self.total = Total()

    def add(self, values: Any, weight: Any = 1) -> None:
        values, count = _items(values)
        self.count += count
        self.total.add(values.sum() if getattr(values, "ndim", 0) else values)

    def result(self) -> float | None:
        return self.total.read() if self.count else None


class Median(Removable, Statistic):
    """The median, which takes no notice of weights. It keeps every number.

    Example:
        median = Median()
        median.add([1, 9, 2])
        assert median.result() == 2
    """

    def __init__(self) -> None:
        self.values = Samples()
        # What earlier reads have sorted, so that a read pays only for what has changed.
        self._halves: Halves | None = None
        self._read = self._nans = 0

    def add(self, values: Any, weight: Any = 1) -> None:
        self.values.add(widened(values).reshape(-1))

    def _unread(self) -> Array:
        """The numbers since the last call. NaNs, which have no order, are only counted."""
        numbers, self._read = self.values.result(self._read), len(self.values)
        if numbers is None:
            return np.empty(0)
        ordered: Array = numbers[numbers == numbers]
        self._nans += len(numbers) - len(ordered)
        return ordered

    def result(self) -> float | None:
        added, gone = self._unread(), self._removed
        if self._halves is None:
            self._halves, added = Halves(added), added[:0]
        self._halves.change(added, added[:0] if gone is None else gone._unread())
        has_nan = self._nans > (0 if gone is None else gone._nans)
        return math.nan if has_nan else self._halves.middle()


class _Choice(Reduction, Statistic):
    """Keeps one of the numbers."""

    #: The choice among a vector's numbers; and whether a new number displaces the old one.
    among: ClassVar[Any]
    displaces: ClassVar[Any]

    def __init__(self) -> None:
        self.host = None

    def add(self, values: Any, weight: Any = 1) -> None:
        values, count = _items(values)
        if count:
            chosen = _ready(self.among(values)) if getattr(values, "ndim", 0) else values
            self.fold(self.combined, chosen)

    @classmethod
    def combined(cls, first: Any, second: Any) -> Any:
        displaced = second is not None and (first is None or cls.displaces(first, second))
        return second if displaced else first

    def result(self) -> float | None:
        result: float | None = self.read()
        return result


class Min(_Choice):
    """The least number, or NaN if there was one.

    Example:
        least = Min()
        least.add(margins)
    """

    among = staticmethod(lambda values: values.min())
    displaces = staticmethod(lambda old, new: new < old or new != new)


class Max(_Choice):
    """The greatest number, or NaN if there was one.

    Example:
        worst = Max()
        worst.add(errors.abs())
    """

    among = staticmethod(lambda values: values.max())
    displaces = staticmethod(lambda old, new: new > old or new != new)


class Last(_Choice):
    """The latest number.

    Example:
        latest = Last()
        latest.add(temperature)
    """

    among = staticmethod(lambda values: values[-1])
    displaces = staticmethod(lambda old, new: True)


_METHODS: dict[str, type[Statistic]] = {
    "mean": Mean,
    "sum": Sum,
    "min": Min,
    "max": Max,
    "median": Median,
    "last": Last,
}


def statistic(method: str, owner: str) -> type[Statistic]:
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"{owner} has no method {method!r}. Use one of: {', '.join(_METHODS)}.")
    return _METHODS[method]


class Moments(Reduction):
    """For each column of the rows added, `read()` gives `(count, mean, squared deviations)`.

    Example:
        moments = Moments()
        moments.add(torch.tensor([1.0, 3.0]))
        count, mean, squares = moments.read()  # The variance is squares / count.
    """

    def __init__(self) -> None:
        self.host = ()

    def add(self, rows: Any) -> None:
        """`rows` is a tensor or an array with the samples in its first dimension, or a number."""
        rows = widened(rows)
        if not len(rows := rows if rows.ndim else rows.reshape(1)):
            return
        # Measured from the first row, a constant column has no deviation at all.
        shifted = rows - rows[0]
        centre = shifted.mean(0)
        self.fold(_with, len(rows), rows[0] + centre, ((shifted - centre) ** 2).sum(0))

    def combined(self, first: Any, second: Any) -> Any:
        return _with(first, *second) if second else first


def _with(moments: tuple[Any, ...], count: int, mean: Any, squares: Any) -> tuple[Any, ...]:
    """Chan's rule."""
    if not moments:
        return count, mean, squares
    before, old_mean, old_squares = moments
    check_shapes("Moments", np.shape(old_mean), np.shape(mean))
    gap, share = mean - old_mean, count / (before + count)
    squares = old_squares + squares + gap * gap * (before * share)
    return before + count, old_mean + gap * share, squares
