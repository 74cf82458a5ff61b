"""Summaries that merge, and the two ways in which they reduce what a step has staged."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from .stage import Stage, owned

_FULL = 2**16  # Rows of labels.
_WORTH_REDUCING = 4096
# What may wait on a device for want of a read: 65,536 batches, or about 4 million numbers.
_MOST_WAITING, _A_CALL = 2**22, 64
_ARRAYS = (np.ndarray, tuple)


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
