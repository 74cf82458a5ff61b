"""Watching the arguments that reach torch's loss functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .modules import uncompiled

Count = Tensor | int
_ADDING = {"add", "add_", "sub", "sub_", "__radd__", "__iadd__", "__rsub__", "__isub__"}
_FILLING = {"masked_fill", "masked_fill_", "where", "__setitem__"}


@dataclass
class LossCall:
    """One call of a loss in `torch.nn.functional`, which torch's loss modules call too."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Tensor
    #: Whether it got only what a boolean mask picked, as in `logits[mask]`.
    masked: bool = False
    #: Whether some of its targets may have been overwritten, as by `labels.masked_fill(pad, -100)`.
    filled: bool = False
    #: Whether the result was changed in place afterwards, as by `loss /= n`.
    changed: bool = False
    #: The tensors that are the result plus or minus other terms.
    totals: list[Tensor] = field(default_factory=list)

    @property
    def reduction(self) -> str:
        if self.options.get("reduce") is False:
            return "none"
        return "sum" if self.options.get("size_average") is False else self.options["reduction"]

    @property
    def has_classes(self) -> bool:
        """Whether it is a cross-entropy whose targets are the numbers of classes."""
        by_class = self.function in (F.cross_entropy, F.nll_loss)
        return by_class and not self.args[1].is_floating_point()

    @property
    def item_weights(self) -> Tensor | None:
        """Those whose sum the mean is divided by. Other losses divide by their items' number."""
        return self.options.get("weight") if self.function in (F.mse_loss, F.l1_loss) else None

    @cached_property
    def count(self) -> Count:
        """What the mean is divided by, up to a factor that is the same in every batch."""
        if self.has_classes:
            return count_targets(self.args[1], self.options["ignore_index"], self.options["weight"])
        if self.item_weights is not None:
            return self.item_weights.sum()
        lengths = self.args[3] if self.function is F.ctc_loss else self.args[0]
        return torch.as_tensor(lengths).numel()

    def mean(self) -> Tensor:
        """The result as it would have been with the usual reduction."""
        if self.reduction != "sum":
            return self.result
        if self.has_classes:
            return self.result / self.count
        # The "mean" of `kl_div` is not that of a sample.
        reduction = "batchmean" if self.function is F.kl_div else "mean"
        legacy = dict.fromkeys(self.options.keys() & {"size_average", "reduce"})
        return self.function(*self.args, **self.options | legacy | {"reduction": reduction})


def count_targets(targets: Tensor, ignore_index: int, weight: Tensor | None = None) -> Count:
    """The number of targets that count, or the sum of their classes' weights."""
    if weight is None and type(targets) is Tensor and targets.is_cpu:
        # NumPy takes a third of the time, which shows beside a small model.
        return int(np.count_nonzero(targets.numpy() != ignore_index))
    targets = targets.long()
    counted = targets != ignore_index
    return counted.sum() if weight is None else (weight[targets * counted] * counted).sum()


def source_of(loss: Any, calls: list[LossCall]) -> LossCall | None:
    """The call whose unchanged result is `loss`."""
    return next((c for c in reversed(calls) if not c.changed and _same(loss, c.result)), None)


def summed_term_of(loss: Any, calls: list[LossCall]) -> LossCall | None:
    """A call with `reduction="sum"` whose result is a term of `loss`, undivided."""
    summed = (call for call in calls if call.reduction == "sum")
    return next((call for call in summed if any(_same(loss, t) for t in call.totals)), None)


def _same(loss: Any, result: Tensor) -> bool:
    return not result.ndim and (loss is result or (type(loss) is float and loss == result.item()))


def _is_mask(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in parts)


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        #: What a mask picked, and what was computed from that.
        self._masked = WeakIdKeyDictionary()
        #: Integers of which some were overwritten, and the integers computed from them.
        self._filled = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Torch's `l1_loss`, two frames up, does not pass its `weight` on to a mode.
        if func is F.l1_loss and (weight := sys._getframe(2).f_locals.get("weight")) is not None:
            kwargs = kwargs | {"weight": weight}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        written = args[0] if name == "__setitem__" and _is_mask(args[1]) else result
        if not args or not isinstance(written, Tensor):
            return result
        filled = bool(self._filled.data) and any(arg in self._filled for arg in args[:2])
        if (filled or name in _FILLING) and written.dtype is torch.long:
            self._filled[written] = True
        if written is not result:
            return result
        masked = bool(self._masked.data) and any(arg in self._masked for arg in args[:2])
        if "reduction" in kwargs and getattr(func, "__module__", None) == F.__name__:
            self.calls.append(LossCall(func, args, kwargs, result, masked, filled))
        elif masked or name == "masked_select" or (name == "__getitem__" and _is_mask(args[1])):
            self._masked[result] = True
        if name in _ADDING or (result is args[0] and name.endswith("_")):
            self._follow_results(name in _ADDING, args, result)
        return result

    def _follow_results(self, adds: bool, args: tuple[Any, ...], result: Tensor) -> None:
        for call in self.calls:
            terms = call.totals if call.changed else [call.result, *call.totals]
            is_total = adds and any(arg is term for arg in args for term in terms)
            call.changed |= call.result is result
            call.totals = [t for t in call.totals if t is not result] + [result] * is_total


@contextmanager
def watching_losses() -> Iterator[list[LossCall]]:
    """The calls that this thread makes in the block. It slows each of torch's operations a bit."""
    with uncompiled(), _Watch() as watch:
        yield watch.calls


def is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1
