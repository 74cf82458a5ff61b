"""Following how a loss is computed where it has no graph, as in a validation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, overrides
from torch.utils.weak import WeakIdKeyDictionary

from .events import IGNORED, LossCall, Number
from .losses import KERNELS, weigh
from .modules import Shared, uncompiled

_LOSSES = {kernel.name: kernel._replace(reduction=3) for kernel in KERNELS}
_SIGNS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}
_TIMES, _OVER = {"mul", "rmul", "multiply"}, {"div", "truediv", "true_divide", "divide"}
_PASSING = {"float", "double", "to", "cpu", "detach", "clone", "squeeze", "nan_to_num", "type_as"}
_FLOORS = {"clamp", "clamp_min", "clip", "maximum"}
_FILLING = {"masked_fill", "where", "setitem"}
_KEEPING_DIVISORS = {*_TIMES, *_OVER, *_PASSING, "neg", "where"}


class TracedCall(NamedTuple):
    """A call of one of torch's losses, with its arguments."""

    call: LossCall
    scores: Tensor
    targets: Tensor
    class_weights: Tensor | None
    #: Whether a mask picked its input or overwrote targets, so that no later batch need be alike.
    varies: bool


class Summand(NamedTuple):
    """A term of a scalar. One that is no sum or mean of a tensor has only its `value`."""

    value: Any
    #: The shape of the tensor that was reduced.
    shape: torch.Size | None = None
    #: What torch's mean would divide by. None for a sum of products, which may be masked.
    items: Number = None
    #: What its sum was divided by, if it was.
    divisor: Number = None
    #: Whether that was done by a division, and not by `mean`.
    by_hand: bool = False
    #: The product of the Python numbers that it was multiplied by.
    factor: float = 1.0
    varies: bool = False
    source: TracedCall | None = None
    #: Gives the tensor that was reduced, if the trace was asked to keep those.
    unreduced: Callable[[], Tensor] | None = None


def is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_mask(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in parts)


def beside(number: Number, other: Any) -> Number:
    """`number` on the device of `other`, since a model may be spread over several."""
    are_tensors = isinstance(number, Tensor) and isinstance(other, Tensor)
    return number.to(other.device) if are_tensors and not number.is_cpu else number


class Trace(overrides.TorchFunctionMode):
    """Notes the calls of torch's losses, and reads each scalar as a sum of sums and means."""

    def __init__(self, keeps_unreduced: bool = False) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self._keeps = keeps_unreduced
        #: By the id of a scalar tensor, which is held, or by the value of a float read from one.
        self._scalars: dict[Any, tuple[Any, tuple[Summand, ...]]] = {}
        #: What a mask picked, and all that was computed from that.
        self._picked = WeakIdKeyDictionary()
        #: Integers of which some were overwritten, and the integers computed from them.
        self._filled = WeakIdKeyDictionary()
        #: The count that a tensor was divided by; or for a count with a floor, that without it.
        self._divisors = WeakIdKeyDictionary()
        self._unreduced = WeakIdKeyDictionary()
        self._product = 0

    def summands_of(self, loss: Any) -> tuple[Summand, ...]:
        key = ("read", loss) if type(loss) is float else id(loss)
        if key in self._scalars:
            return self._scalars[key][1]
        return (Summand(loss.clone() if isinstance(loss, Tensor) else loss),)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        name = name[1:] if name in ("iadd", "isub", "imul", "idiv", "itruediv") else name
        # Torch's `l1_loss`, two frames up, does not pass its `weight` on to a mode.
        if func is F.l1_loss and (weight := sys._getframe(2).f_locals.get("weight")) is not None:
            kwargs = kwargs | {"weight": weight}
        is_known = bool(self._scalars) and any(id(arg) in self._scalars for arg in args[:2])
        before = [self.summands_of(arg) for arg in args[:2] if is_known and _is_number(arg)]
        result = func(*args, **kwargs)
        if before and type(result) is float:
            self._scalars["read", result] = None, before[0]
        written = args[0] if name == "setitem" and _is_mask(args[1]) else result
        if not args or not isinstance(written, Tensor):
            return result
        varies = self._follow_masks(name, args, written)
        if "reduction" in kwargs and name in _LOSSES and func.__module__ == F.__name__:
            summands = self._called(func, args, kwargs, result, varies)
        elif written.numel() != 1 or not isinstance(args[0], Tensor):
            return self._follow_divisors(name, args, kwargs, result)
        elif name in ("sum", "mean") and args[0].ndim and result.is_floating_point():
            summands = (self._reduced(name, args[0], result, varies),)
        else:
            if name in _FLOORS or (name in _PASSING and args[0] in self._divisors):
                self._divisors[result] = self._divisors.get(args[0], args[0].clone())
            summands = self._combined(name, args, before) if "alpha" not in kwargs else ()
        self._scalars.pop(id(result), None)
        if summands:
            self._scalars[id(result)] = result, summands
        return result

    def _follow_masks(self, name: str, args: tuple[Any, ...], written: Tensor) -> bool:
        filled = bool(self._filled.data) and any(arg in self._filled for arg in args[:2])
        picked = bool(self._picked.data) and any(arg in self._picked for arg in args[:2])
        if (filled or name in _FILLING) and written.dtype is torch.long:
            self._filled[written] = True
        if picked or name == "masked_select" or (name == "getitem" and _is_mask(args[1])):
            self._picked[written] = True
        return filled or picked

    def _follow_divisors(self, name: str, args: tuple[Any, ...], kwargs: Any, result: Any) -> Any:
        """As in `(errors * mask / mask.sum()).sum()`, or `errors.mean(0).sum()`."""
        first, second, *_ = *args, kwargs.get("dim")
        if not isinstance(first, Tensor) or not isinstance(result, Tensor) or not first.ndim:
            return result
        if first.is_nested:
            return result
        self._product = id(result) if name in _TIMES and not _is_number(second) else 0
        counts = isinstance(second, Tensor) or (
            type(second) is int and second in (len(first), first.numel())
        )
        if name in _OVER and _is_number(second) and counts:
            self._divisors[result] = second
        elif name == "mean" and type(second) is int and not second:
            self._divisors[result] = len(first)
        elif self._divisors.data and name in _KEEPING_DIVISORS:
            for arg in args:
                if isinstance(arg, Tensor) and arg.ndim and arg in self._divisors:
                    self._divisors[result] = self._divisors[arg]
        return result

    def _called(
        self, func: Any, args: tuple[Any, ...], options: Any, result: Tensor, varies: bool
    ) -> tuple[Summand, ...]:
        reduction = options["reduction"].removeprefix("batch")
        if options.get("reduce") is False or options.get("size_average") is False:
            reduction = "none" if options.get("reduce") is False else "sum"
        weights, ignored = options.get("weight"), options.get("ignore_index", IGNORED)
        call, _ = weigh(_LOSSES[func.__name__], (*args[:2], weights, reduction, ignored))
        if weights is not None and func in (F.mse_loss, F.l1_loss):  # These divide by their sum.
            call, varies = call._replace(weight=weights.sum()), True
        elif options["reduction"] == "batchmean":
            call = call._replace(weight=call.rows)
        self.calls.append(traced := TracedCall(call, args[0], args[1], weights, varies))
        if reduction == "none":
            self._unreduced[result] = traced
            return ()
        again = partial(
            func, *args, **options | dict.fromkeys({"size_average", "reduce"} & {*options})
        )
        # The mean of `ctc_loss` also divides each sequence's loss by its length.
        is_ctc_sum = func is F.ctc_loss and reduction == "sum"
        value = again(reduction="mean") * call.weight if is_ctc_sum else result.clone()
        divisor = call.weight if reduction == "mean" else None
        unreduced = partial(again, reduction="none")
        return (
            Summand(
                value, args[0].shape, call.weight, divisor, False, 1, varies, traced, unreduced
            ),
        )

    def _reduced(self, name: str, tensor: Tensor, result: Tensor, varies: bool) -> Summand:
        source, divisor = self._unreduced.get(tensor), self._divisors.get(tensor)
        items, by_hand = (
            tensor.numel() if source is None else source.call.weight,
            divisor is not None,
        )
        if name == "mean":
            divisor = tensor.numel() * (1 if divisor is None else divisor)
        items = None if id(tensor) == self._product else items
        unreduced = (lambda: tensor) if self._keeps else None
        return Summand(
            result.clone(), tensor.shape, items, divisor, by_hand, 1, varies, source, unreduced
        )

    def _combined(
        self, name: str, args: tuple[Any, ...], before: list[tuple[Summand, ...]]
    ) -> tuple[Summand, ...]:
        """The summands of a scalar that was computed from scalars with those `before`."""
        if not before or not _is_number(args[0]):
            return ()
        if name in _PASSING:
            return before[0]
        if name == "neg":
            return _scaled(before[0], -1)
        if len(before) < 2:
            return ()
        if name in _SIGNS:
            return _scaled(before[0], _SIGNS[name][0]) + _scaled(before[1], _SIGNS[name][1])
        first, second = (any(each.shape is not None for each in side) for side in before)
        if name in _TIMES and first != second:
            return _scaled(before[second], before[first][0].value)
        if name in _OVER and first:
            count = self._divisors.get(args[1], args[1]) if torch.is_tensor(args[1]) else args[1]
            return _divided(before[0], args[1], count)
        return ()


def _scaled(summands: tuple[Summand, ...], factor: Number) -> tuple[Summand, ...]:
    is_tensor = isinstance(factor, Tensor)
    return tuple(
        Summand(each.value * beside(factor, each.value))
        if is_tensor and each.divisor is None  # That factor may be one over a count.
        else each._replace(
            value=each.value * beside(factor, each.value),
            factor=each.factor * (1 if is_tensor else factor),
        )
        for each in summands
    )


def _divided(summands: tuple[Summand, ...], number: Number, count: Number) -> tuple[Summand, ...]:
    """Sums that are divided together become one mean. A constant in its divisor does no harm."""
    count = count.clone() if isinstance(count, Tensor) else count
    sums = [each for each in summands if each.shape is not None and each.divisor is None]
    others = [each for each in summands if each.shape is None or each.divisor is not None]
    if sums:
        total = sum(beside(each.value, sums[0].value) for each in sums)
        others.insert(0, sums[0]._replace(value=total, divisor=1, by_hand=True))
    return tuple(
        each._replace(value=each.value / beside(number, each.value))._replace(
            divisor=each.divisor * beside(count, each.divisor), by_hand=True
        )
        if each.divisor is not None and (each.by_hand or isinstance(count, Tensor))
        else each._replace(value=each.value / beside(number, each.value))
        for each in others
    )


@Shared
def _hidden_from_fast_paths() -> Iterator[None]:
    """Torch's transformers leave their fast path under any mode, and then give other outputs."""
    original = overrides.has_torch_function

    def has_torch_function(tensors: Any) -> bool:
        if not isinstance(overrides._get_current_function_mode(), Trace):
            return original(tensors)
        with overrides._pop_mode_temporarily():
            return original(tensors)

    overrides.has_torch_function = has_torch_function  # type: ignore[assignment]
    try:
        yield
    finally:
        overrides.has_torch_function = original


@contextmanager
def tracing(keeps_unreduced: bool = False) -> Iterator[Trace]:
    """For what this thread does in the block. It slows each of torch's operations a bit."""
    with uncompiled(), _hidden_from_fast_paths, Trace(keeps_unreduced) as trace:
        yield trace
