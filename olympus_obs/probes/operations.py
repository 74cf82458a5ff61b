"""Following how a loss is computed where it has no graph, as in a validation."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, overrides
from torch.utils.weak import WeakIdKeyDictionary

from .events import FUNCTIONS, IGNORED, Formula, LossCall, Number, Term, applied, beside
from .losses import KERNELS, weigh
from .modules import Shared, uncompiled
from .nodes import number_of

_LOSSES = {kernel.name: kernel._replace(reduction=3) for kernel in KERNELS}
_SIGNS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}
_TIMES, _OVER = {"mul", "rmul", "multiply"}, {"div", "truediv", "true_divide", "divide"}
_PASSING = {"float", "double", "to", "cpu", "detach", "clone", "squeeze", "nan_to_num", "type_as"}
_FLOORS = {"clamp", "clamp_min", "clip", "maximum"}
_INVERTING = {"reciprocal", "rdiv", "rtruediv"}
_ALIASES = {"clip": "clamp", "max": "maximum", "min": "minimum", "square": "pow"}
_ALIASES |= dict.fromkeys(_TIMES, "mul") | dict.fromkeys({*_OVER, "rdiv", "rtruediv"}, "div")
_INNER = {"dot", "inner", "matmul", "mm", "einsum"}
_FILLING = {"masked_fill", "where", "setitem"}
_MASKING = {*_TIMES, "masked_fill", "where", "masked_select", "getitem"}
_RESHAPING = {"view", "view_as", "reshape", "reshape_as", "flatten", "contiguous", "float"}
_KEEPING_DIVISORS = {*_TIMES, *_OVER, *_PASSING, "neg", "where", "masked_fill"}

Terms = tuple[Term, ...]


class TracedCall(NamedTuple):
    """A call of one of torch's losses, with its arguments."""

    call: LossCall
    scores: Tensor
    targets: Tensor
    class_weights: Tensor | None
    #: Whether a mask picked its input or overwrote targets, so that no later batch need be alike.
    varies: bool
    #: If it was not reduced: the masks that were applied to its items.
    masks: list[Tensor]


def is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _number(value: Any) -> Number:
    return number_of(value) if isinstance(value, Tensor) else value


def _is_mask(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in parts)


def _is_l1(args: tuple[Any, ...], kwargs: Any) -> bool:
    order = args[1] if args[1:] else kwargs.get("p", kwargs.get("ord"))
    return type(order) in (int, float) and order == 1


class Trace(overrides.TorchFunctionMode):
    """Notes the calls of torch's losses, and reads each scalar as a sum of sums and means."""

    def __init__(self, keeps_unreduced: bool = False) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self._keeps = keeps_unreduced
        #: If it keeps them: what gives the items of a term, by the id of the term's `shape`.
        self.unreduced: dict[int, tuple[Any, Callable[[], Tensor]]] = {}
        #: By the id of a scalar tensor, which is held, or by the value of a float read from one.
        self._scalars: dict[Any, tuple[Any, Terms]] = {}
        #: What a mask picked, and all that was computed from that.
        self._picked = WeakIdKeyDictionary()
        #: Integers of which some were overwritten, and the integers computed from them.
        self._filled = WeakIdKeyDictionary()
        #: The count that a tensor was divided by; or for a count with a floor, that without it.
        self._divisors = WeakIdKeyDictionary()
        self._sources = WeakIdKeyDictionary()
        self._reciprocals, self._stacks = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._product = 0

    def _terms_of(self, loss: Any) -> Terms:
        key = ("read", loss) if type(loss) is float else id(loss)
        if key in self._scalars:
            return self._scalars[key][1]
        return (Term(None, value=loss.clone() if isinstance(loss, Tensor) else loss),)

    def formula_of(self, loss: Any) -> Formula:
        return _formula(self._terms_of(loss), loss if _is_number(loss) else None)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        name = name[1:] if name in ("iadd", "isub", "imul", "idiv", "itruediv") else name
        # Torch's `l1_loss`, two frames up, does not pass its `weight` on to a mode.
        if func is F.l1_loss and (weight := sys._getframe(2).f_locals.get("weight")) is not None:
            kwargs = kwargs | {"weight": weight}
        is_known = bool(self._scalars) and any(id(arg) in self._scalars for arg in args[:2])
        before = [self._terms_of(arg) for arg in args[:2] if is_known and _is_number(arg)]
        result = func(*args, **kwargs)
        if before and type(result) is float:
            self._scalars["read", result] = None, before[0]
        if name == "stack" and args and self._scalars and all(map(is_scalar, args[0])):
            self._stacks[result] = tuple(t for each in args[0] for t in self._terms_of(each))
        written = args[0] if name == "setitem" and _is_mask(args[1]) else result
        if not args or not isinstance(written, Tensor):
            return result
        varies = self._follow_masks(name, args, written)
        if self._sources.data:
            self._follow_unreduced(name, args, written)
        if "reduction" in kwargs and name in _LOSSES and func.__module__ == F.__name__:
            terms = self._called(func, args, kwargs, result, varies)
        elif name in _INNER and is_scalar(result):
            terms = (Term(None, 1.0, True, value=result.clone(), varies=True, is_product=True),)
        elif written.numel() != 1 or not isinstance(args[0], Tensor):
            return self._follow_divisors(name, args, kwargs, result)
        elif name in ("sum", "mean") and args[0] in self._stacks:
            terms = _scaled(self._stacks[args[0]], 1 if name == "sum" else 1 / len(args[0]))
        elif name.endswith("norm") and _is_l1(args, kwargs) and args[0].ndim:
            terms = (self._reduced("sum", args[0], result, varies)._replace(call=None),)
        elif (
            name.removeprefix("nan") in ("sum", "mean")
            and args[0].ndim
            and result.is_floating_point()
        ):
            terms = (self._reduced(name, args[0], result, varies),)
        else:
            if name in _FLOORS or (name in _PASSING and args[0] in self._divisors):
                self._divisors[result] = self._divisors.get(args[0], args[0].clone())
            elif name in _INVERTING and _is_number(args[0]):
                self._reciprocals[result] = args[0].clone()
            terms = self._combined(name, args, kwargs, before, result) if before else ()
        self._scalars.pop(id(result), None)
        if terms:
            self._scalars[id(result)] = result, terms
        return result

    def _follow_masks(self, name: str, args: tuple[Any, ...], written: Tensor) -> bool:
        filled = bool(self._filled.data) and any(arg in self._filled for arg in args[:2])
        picked = bool(self._picked.data) and any(arg in self._picked for arg in args[:2])
        if (filled or name in _FILLING) and written.dtype is torch.long:
            self._filled[written] = True
        is_ragged = name in ("cat", "concat") and written.ndim == 1 and written.is_floating_point()
        if (
            picked
            or is_ragged
            or name == "masked_select"
            or (name == "getitem" and _is_mask(args[1]))
        ):
            self._picked[written] = True
        return filled or picked

    def _follow_unreduced(self, name: str, args: tuple[Any, ...], written: Tensor) -> None:
        if name == "getitem" and not _is_mask(args[1]):
            return
        tensors = [arg for arg in args[:2] if isinstance(arg, Tensor)]
        for items, other in zip(tensors, tensors[::-1], strict=True):
            if (source := self._sources.get(items)) is None:
                continue
            if name in _RESHAPING:
                self._sources[written] = source
            elif name in _MASKING and other is not items and other.shape == items.shape:
                mask = other == 0 if name == "masked_fill" else other != 0
                source.masks.append(mask | (items == 0))

    def _follow_divisors(self, name: str, args: tuple[Any, ...], kwargs: Any, result: Any) -> Any:
        """As in `(errors * mask / mask.sum()).sum()`, or `errors.mean(0).sum()`."""
        first, second, *_ = *args, kwargs.get("dim")
        if not isinstance(first, Tensor) or not isinstance(result, Tensor) or not first.ndim:
            return result
        if first.is_nested:
            return result
        is_product = name in _FILLING or (name in _TIMES and not _is_number(second))
        self._product = id(result) if is_product else 0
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
    ) -> Terms:
        reduction = options["reduction"].removeprefix("batch")
        if options.get("reduce") is False or options.get("size_average") is False:
            reduction = "none" if options.get("reduce") is False else "sum"
        weights, ignored = options.get("weight"), options.get("ignore_index", IGNORED)
        call, _ = weigh(_LOSSES[func.__name__], (*args[:2], weights, reduction, ignored))
        if weights is not None and func in (F.mse_loss, F.l1_loss):  # These divide by their sum.
            call, varies = call._replace(weight=weights.sum()), True
        elif options["reduction"] == "batchmean":
            call = call._replace(weight=call.rows)
        self.calls.append(traced := TracedCall(call, args[0], args[1], weights, varies, []))
        if reduction == "none":
            self._sources[result] = traced
            return ()
        again = partial(
            func, *args, **options | dict.fromkeys({"size_average", "reduce"} & {*options})
        )
        shape = self._keep(args[0], partial(again, reduction="none"))
        term = Term(call, 1.0, reduction == "sum", call.weight, value=result.clone())
        return (term._replace(shape=shape, varies=varies),)

    def _keep(self, tensor: Tensor, items: Callable[[], Tensor]) -> tuple[int, ...]:
        shape = tensor.shape
        if self._keeps:
            self.unreduced[id(shape)] = shape, items
        return shape

    def _reduced(self, name: str, tensor: Tensor, result: Tensor, varies: bool) -> Term:
        call = source.call if (source := self._sources.get(tensor)) else None
        summed = name.endswith("sum")
        items: Number = tensor.numel()
        if name.startswith("nan"):
            call, varies, items = None, True, (~tensor.isnan()).sum()
        return Term(
            call,
            summed=summed,
            weight=call.weight if call and summed else items,
            value=result.clone(),
            shape=self._keep(tensor, lambda: tensor),
            divisor=self._divisors.get(tensor),
            varies=varies,
            is_product=id(tensor) == self._product,
        )

    def _combined(
        self, name: str, args: tuple[Any, ...], kwargs: Any, before: list[Terms], made: Tensor
    ) -> Terms:
        """The terms of a scalar that was `made` from scalars with those `before`."""
        if not _is_number(args[0]):
            return ()
        if name in _PASSING:
            return before[0]
        if name == "neg":
            return _scaled(before[0], -1)
        if name in _SIGNS and len(before) == 2:
            first, second = _SIGNS[name]
            return _scaled(before[0], first) + _scaled(before[1], second * kwargs.get("alpha", 1))
        holds = [any(term.summed or term.has_mean for term in side) for side in before]
        if name in _TIMES and holds in ([True, False], [False, True]):
            side = holds[0]
            number = before[side][0].value if len(before[side]) == 1 else args[side]
            is_reciprocal = torch.is_tensor(args[side]) and args[side] in self._reciprocals
            count = self._reciprocals[args[side]] if is_reciprocal else None
            return _scaled(before[not side], number, count)
        is_counted = any(term.summed or term.is_product for term in before[0])
        if name in _OVER and holds[1:] and holds[0] and (is_counted or not holds[1]):
            count = self._divisors.get(args[1], args[1]) if torch.is_tensor(args[1]) else args[1]
            inverse = 1 / args[1] if torch.is_tensor(args[1]) or args[1] else math.nan
            return _scaled(before[0], inverse, count.clone() if torch.is_tensor(count) else count)
        return _function(name, args, kwargs, before, made)


def _formula(terms: Terms, value: Any) -> Formula:
    found = [
        term._replace(**{n: _number(getattr(term, n)) for n in ("value", "weight", "divisor")})
        for term in terms
        if is_scalar(term.value)
    ]
    return Formula(_number(value), (), tuple(found))


def _function(
    name: str, args: tuple[Any, ...], kwargs: Any, before: list[Terms], made: Tensor
) -> Terms:
    """The operator may have overwritten its first argument, whose value is that of its terms."""
    if (function := _ALIASES.get(name, name)) not in FUNCTIONS:
        return ()
    given = [_formula(side, sum(beside(term.value, made) for term in side)) for side in before]
    given = given[::-1] if name.startswith("r") else given
    named = [kwargs.get(each) for each in FUNCTIONS[function][0][len(args) :]]
    rest = [2] if name == "square" else [*args[len(given) :], *named]
    constants = [Formula(_number(each)) if _is_number(each) else None for each in rest]
    term = applied(function, made.clone(), [*given, *constants])
    return () if term.function is None else (term,)


def _scaled(terms: Terms, factor: Number, count: Number = None) -> Terms:
    """If the factor is one over a `count`, the sums among the terms become one mean."""
    if count is not None and len(sums := [term for term in terms if term.is_bare_sum]) > 1:
        value = sum(beside(term.value, sums[0].value) for term in sums)
        merged = sums[0]._replace(value=value, weight=1, is_product=True)
        terms = merged, *(term for term in terms if not term.is_bare_sum)
    scaled = tuple(term.scaled(factor, count) for term in terms)
    if count is None and torch.is_tensor(factor):  # It is taken for a constant.
        return tuple(
            new._replace(factor=old.factor) for new, old in zip(scaled, terms, strict=True)
        )
    return scaled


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
