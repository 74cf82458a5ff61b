"""Accumulators of one number a batch."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import torch

from .accumulator import Accumulator, Array, Leaf, Number, has_float64, widest_float
from .samples import Samples


class Total(Leaf):
    """A sum of numbers, or of arrays of one shape, in 64 bits."""

    __slots__ = ()

    def __init__(self) -> None:
        self.host = 0
        self.remote = ()

    def add(self, value: Any, scale: float = 1) -> None:
        if not isinstance(value, torch.Tensor):
            self.host = self.host + value * scale
        elif has_float64(value.device):
            if self.remote:
                self.remote = (torch.add(self.remote[0], value, alpha=scale),)
            else:
                self.remote = (value.to(torch.float64) * scale,)
        else:
            self._add_compensated(value.to(torch.float32) * scale)

    def _add_compensated(self, value: torch.Tensor) -> None:
        # Without float64, a second float32 collects what each addition rounds away (two-sum).
        if not self.remote:
            self.remote = (value, torch.zeros_like(value))
            return
        before, lost = self.remote
        total = before + value
        taken = total - before
        error = (before - (total - taken)) + (value - taken)
        self.remote = (total, lost + error.nan_to_num(0.0, 0.0, 0.0))

    def merge(self, other: Self) -> None:
        self.host = self.host + other.host
        if not self.remote:
            self.remote = other.remote
        else:
            for part in other.remote:
                self.add(part)

    def land(self, arrays: list[Array]) -> None:
        for array in arrays:
            self.host = self.host + (array.astype(np.float64) if array.ndim else array.item())


class Statistic(Accumulator):
    """Reduces numbers to one."""

    __slots__ = ()

    def add(self, value: Number, weight: Number) -> None:
        raise NotImplementedError

    def result(self) -> float | None:
        """None until a number has been added."""
        raise NotImplementedError


class Mean(Statistic):
    __slots__ = ("total", "weight")

    def __init__(self) -> None:
        self.total = Total()
        self.weight = Total()

    def add(self, value: Number, weight: Number) -> None:
        """With weight 0 nothing is added, even if `value` is NaN."""
        if type(value) is float and type(weight) is int:
            if weight:
                self.total.host += value * weight
                self.weight.host += weight
        elif isinstance(weight, torch.Tensor):
            weight = weight.to(widest_float(weight.device))
            self.total.add(torch.where(weight != 0, weight * value, 0))
            self.weight.add(weight)
        elif weight:
            self.total.add(value, weight)
            self.weight.add(weight)

    def result(self) -> float | None:
        weight = self.weight.read()
        return self.total.read() / weight if weight else None


class Sum(Statistic):
    __slots__ = ("count", "total")

    def __init__(self) -> None:
        self.count = 0
        self.total = Total()

    def add(self, value: Number, weight: Number) -> None:
        self.count += 1
        self.total.add(value)

    def result(self) -> float | None:
        return self.total.read() if self.count else None


class Median(Statistic):
    """Keeps every number: 8 bytes a batch."""

    __slots__ = ("values",)

    def __init__(self) -> None:
        self.values = Samples()

    def add(self, value: Number, weight: Number) -> None:
        if isinstance(value, torch.Tensor):
            self.values.add(value.to(widest_float(value.device), copy=True).reshape(1))
        else:
            self.values.add(np.array([value], np.float64))

    def result(self) -> float | None:
        values = self.values.joined()
        return None if values is None else float(np.median(values))


class _Choice(Leaf, Statistic):
    """Keeps one of the numbers."""

    __slots__ = ()
    #: Each chooses between the old and the new number.
    on_host: ClassVar[Any]
    on_device: ClassVar[Any]

    def __init__(self) -> None:
        self.host = None
        self.remote = ()

    def add(self, value: Number, weight: Number = 1) -> None:
        if isinstance(value, torch.Tensor):
            value = value.to(widest_float(value.device), copy=True)
            self.remote = (self.on_device(self.remote[0], value) if self.remote else value,)
        else:
            self.host = value if self.host is None else self.on_host(self.host, value)

    def merge(self, other: Self) -> None:
        if other.host is not None:
            self.add(other.host)
        for value in other.remote:
            self.add(value)

    def land(self, arrays: list[Array]) -> None:
        self.add(arrays[0].item())

    def result(self) -> float | None:
        result: float | None = self.read()
        return result


class Min(_Choice):
    __slots__ = ()
    on_host = staticmethod(lambda old, new: new if new < old or new != new else old)
    on_device = staticmethod(torch.minimum)


class Max(_Choice):
    __slots__ = ()
    on_host = staticmethod(lambda old, new: new if new > old or new != new else old)
    on_device = staticmethod(torch.maximum)


class Last(_Choice):
    __slots__ = ()
    on_host = on_device = staticmethod(lambda old, new: new)

    def add(self, value: Number, weight: Number = 1) -> None:
        self.remote = ()
        super().add(value)


_METHODS: dict[str, type[Statistic]] = {
    "mean": Mean,
    "sum": Sum,
    "min": Min,
    "max": Max,
    "median": Median,
    "last": Last,
}


def statistic(method: str, owner: str) -> type[Statistic]:
    if method not in _METHODS:
        raise ValueError(f"{owner} has no method {method!r}. Use one of: {', '.join(_METHODS)}.")
    return _METHODS[method]
