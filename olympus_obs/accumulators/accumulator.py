"""Summaries that merge, and the two ways in which they reduce what a step has staged."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable, ItemsView, Iterator, Mapping
from numbers import Number
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from torch import Tensor

from .stage import Stage, owned

_FULL = 2**16  # Rows of labels.
_WORTH_REDUCING = 4096
# What may wait on a device for want of a read: 65,536 batches, or about 4 million numbers.
_MOST_WAITING, _A_CALL = 2**22, 64
_ARRAYS = (np.ndarray, tuple)
_CHOICES = "Use Min(), Max() or Last() for such a number, and ByName(...) for several of a kind."


class Accumulator:
    """A summary of some batches. Merging two gives the summary of all their batches.

    Args:
        **fields: Other accumulators; and numbers, NumPy arrays and lists, which start at 0 or
            empty, and merge by `+`. They become attributes.
            In a subclass, every attribute without a leading underscore is a field.

    Example:
        summary = Accumulator(errors=Mean(), worst=Max(), batches=0)
    """

    # Summaries that each step adds to have slots, since Python reads those quickest.
    _slots: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._slots = tuple(n for base in cls.__mro__ for n in vars(base).get("__slots__", ()))

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def merge(self, other: Self) -> None:
        """Takes in `other`, whose batches came later. `other` keeps its meaning."""
        for name in (*self._slots, *self.__dict__):
            if name[0] == "_":
                continue
            if isinstance(field := getattr(self, name), Accumulator):
                field.merge(getattr(other, name))
            else:
                setattr(self, name, field + getattr(other, name))

    def stages(self) -> Iterator[Stage]:
        """All that may hold tensors on a device."""
        for name in (*self._slots, *self.__dict__):
            if isinstance(field := getattr(self, name), Accumulator):
                yield from field.stages()
            elif isinstance(field, Stage):
                yield field

    def keeps_samples(self) -> bool:
        """Whether it only keeps every sample, so that no result depends on how it was merged."""
        fields = fields_of(self).values()
        return bool(fields) and all(
            isinstance(f, Accumulator) and f.keeps_samples() for f in fields
        )

    def state_dict(self) -> dict[str, Any]:
        """The fields, on the host."""
        fields = fields_of(self).items()
        return {n: f.state_dict() if isinstance(f, Accumulator) else f for n, f in fields}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Fills an empty accumulator from `state`."""
        for name, saved in state.items():
            if isinstance(field := getattr(self, name), Accumulator):
                field.load_state_dict(saved)
            else:
                setattr(self, name, saved)


A = TypeVar("A", bound=Accumulator)


def fields_of(accumulator: Accumulator) -> dict[str, Any]:
    names = *accumulator._slots, *vars(accumulator)
    return {name: getattr(accumulator, name) for name in names if name[0] != "_"}


class Counter(Accumulator):
    """Stages rows of labels, and counts many batches of them at once, wherever they are.

    Counts are whole numbers, so it does not matter when or where that happens.
    """

    def __init__(self) -> None:
        self._stage = Stage()
        self._kind: Any = None

    def count(self, rows: Any, kind: Any) -> None:
        """Adds an array or a tensor of rows to the fields."""
        raise NotImplementedError

    def add(self, rows: Any, kind: Any) -> None:
        """Takes the rows over. They are counted together with others of the same `kind`."""
        if kind != self._kind:
            self.flush()
            self._kind = kind
        stage = self._stage
        stage.add(rows)
        if stage.rows >= _FULL:
            self.flush()

    def flush(self) -> None:
        if self._stage.chunks:
            stage, self._stage = self._stage, Stage()
            for rows in stage.runs():
                self.count(rows, self._kind)

    def merge(self, other: Self) -> None:
        if (stage := other._stage).chunks:
            if not stage.on_device and (len(stage.chunks) > 1 or stage.rows > _WORTH_REDUCING):
                other.flush()  # Or each read would count these rows again.
            for rows in other._stage.chunks:
                self.add(rows, other._kind)
        super().merge(other)

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return super().state_dict()


class _Staged(tuple[Any, ...]):
    """Stands for a tensor that has gone to a stage: that stage's key, and the shape."""


class Reduction(Accumulator):
    """Folds floating numbers into `host`: always on the host, and in the order of their coming.

    Numbers on a device are staged until a read. So a result has the same bits on any device, and
    whenever it was read or saved.
    """

    host: Any
    #: The folds that wait, as `(function, arguments)`, and their tensors by type and device.
    _calls: list[Any] | None = None
    _stages: dict[Any, Stage]
    _load: int

    def combined(self, first: Any, second: Any) -> Any:
        """The `host` of two summaries together."""
        raise NotImplementedError

    def fold(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Sets `host` to `function(host, *arguments)`, as soon as all of them are on the host."""
        if self._calls is None and not any(isinstance(each, Tensor) for each in arguments):
            self.host = function(self.host, *arguments)
        else:
            self._waiting().append((function, tuple(map(self._staged, arguments))))
            self._bear(_A_CALL)

    def _waiting(self) -> list[Any]:
        if self._calls is None:
            self._calls, self._stages, self._load = [], {}, 0
        return self._calls

    def _staged(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        key = argument.dtype, argument.device
        self._stages.setdefault(key, Stage()).add(owned(argument).reshape(-1))
        self._load += argument.numel() - 1
        return _Staged((key, argument.shape))

    def _bear(self, load: int) -> None:
        self._load += load
        if self._load > _MOST_WAITING:
            self.read()

    def merge(self, other: Self) -> None:
        if other._calls is not None and not any(s.on_device for s in other.stages()):
            other.read()
        if self._calls is None and other._calls is None:
            self.host = self.combined(self.host, other.host)
            return
        self._waiting().append((None, (other.host, list(other._calls or ()))))
        for key, stage in other._stages.items() if other._calls else ():
            self._stages.setdefault(key, Stage()).extend(stage)
        self._bear(other._load if other._calls else _A_CALL)

    def read(self) -> Any:
        """`host`, with all that was staged in it. This waits for the device."""
        if self._calls is not None:
            numbers = {k: s.read().astype("float64") for k, s in self._stages.items() if s.rows}
            self.host = self._replayed(self.host, self._calls, numbers)
            self._calls, self._stages = None, {}
        # Summaries share their arrays, so the caller gets its own to change.
        return copy.deepcopy(self.host) if isinstance(self.host, _ARRAYS) else self.host

    def _replayed(self, host: Any, calls: list[Any], numbers: dict[Any, Any]) -> Any:
        def landed(key: Any, shape: tuple[int, ...]) -> Any:
            size = math.prod(shape)
            array, numbers[key] = numbers[key][:size], numbers[key][size:]
            return array.reshape(shape) if shape else array.item()

        for function, arguments in calls:
            if function is None:  # A merge, whose own folds come first.
                host = self.combined(host, self._replayed(arguments[0], arguments[1], numbers))
            else:
                host = function(host, *(landed(*a) if type(a) is _Staged else a for a in arguments))
        return host

    def stages(self) -> Iterator[Stage]:
        return iter(self._stages.values() if self._calls else ())

    def state_dict(self) -> dict[str, Any]:
        return {"host": self.read()}


class ByName(Accumulator, Generic[A]):
    """An accumulator for each name, made at its first use. Ranks need not have the same names.

    Args:
        empty: Makes one of the accumulators.

    Example:
        by_source = ByName(Mean)
        by_source["books"].add(losses)
        {name: mean.result() for name, mean in by_source.items()}
    """

    def __init__(self, empty: Callable[[], A]) -> None:
        if not callable(empty):
            raise TypeError("ByName takes what makes an accumulator, as in ByName(Mean).")
        self._empty = empty
        self.parts: dict[Any, A] = {}

    def __getitem__(self, name: Any) -> A:
        if name not in self.parts:
            if hasattr(name, "item"):  # Equal tensors would be different keys.
                return self[name.item()]
            self.parts[name] = self._empty()
        return self.parts[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.parts)

    def get(self, name: Any) -> A | None:
        """The accumulator for `name`, if that has been used."""
        return self.parts.get(name)

    def items(self) -> ItemsView[Any, A]:
        """The names and their accumulators."""
        return self.parts.items()

    def merge(self, other: Self) -> None:
        for name, part in other.items():
            self[name].merge(part)

    def stages(self) -> Iterator[Stage]:
        return (stage for part in self.parts.values() for stage in part.stages())

    def keeps_samples(self) -> bool:
        return self._empty().keeps_samples()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            self[name].load_state_dict(saved)


def check_summary(summary: Any, empty: Any, where: str, *, used: bool) -> None:
    """`summary` and `empty` come from two calls of `empty()`. The first may have been `used`."""
    if not isinstance(summary, Accumulator):
        raise TypeError(
            f"{where} gave a {type(summary).__name__}. Give an accumulator, such as Mean(), or "
            "several as Accumulator(hits=Sum(), seen=Sum())."
        )
    if summary is empty:
        raise TypeError(f"{where} is the same object each time. Make a new one at each call.")
    if type(summary).merge is not Accumulator.merge:
        return
    for name, field in fields_of(summary).items():
        place = f"{where}.{name}"
        if hasattr(Accumulator, name):
            raise TypeError(f"{place} hides a method of Accumulator. Give the field another name.")
        if not hasattr(empty, name):
            raise TypeError(f"{place} is missing, but update() sets it. Start it at 0.")
        if isinstance(field, Accumulator):
            check_summary(field, getattr(empty, name), place, used=used)
        elif isinstance(field, Tensor):
            raise TypeError(
                f"{place} {'has become' if used else 'is'} a tensor. Add tensors to a Sum() or a "
                "Total(), which count in 64 bits, hold no graph, and merge across devices."
            )
        elif not used and not _adds_nothing(field):
            raise TypeError(
                f"{place} is {field!r}. A field that is no accumulator merges by +, so it has to "
                f"start as 0, an array of zeros or an empty list. {_CHOICES}"
            )


def _adds_nothing(field: Any) -> bool:
    if isinstance(field, Number | np.ndarray):
        return bool(np.all(field == 0))
    return isinstance(field, list | tuple | collections.Counter) and not field
