"""Watching the arguments that reach torch's loss functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .models import uncompiled

Count = Tensor | int


@dataclass
class LossCall:
    """One call of a loss in `torch.nn.functional`, which torch's loss modules call too."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Tensor
    #: Whether the result was changed in place afterwards, as by `loss /= n`.
    changed: bool = False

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

    @cached_property
    def count(self) -> Count | None:
        """What the mean of a cross-entropy is divided by; None for other losses."""
        if not self.has_classes:
            return None
        return count_targets(self.args[1], self.options["ignore_index"], self.options["weight"])

    def mean(self) -> Tensor:
        """The result as it would have been with the usual reduction."""
        if self.reduction != "sum":
            return self.result
        if self.count is not None:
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
    """The call whose unchanged result is `loss`, as a tensor or as a number."""
    for call in reversed(calls):
        if call.changed or call.result.ndim:
            continue
        if loss is call.result or (type(loss) is float and loss == call.result.item()):
            return call
    return None


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if "reduction" in kwargs and getattr(func, "__module__", None) == F.__name__:
            self.calls.append(LossCall(func, args, kwargs, result))
        elif args and result is args[0] and getattr(func, "__name__", "").endswith("_"):
            for call in self.calls:
                call.changed |= call.result is result
        return result


@contextmanager
def watching_losses() -> Iterator[list[LossCall]]:
    """The calls that this thread makes in the block. It slows each of torch's operations a bit."""
    with uncompiled(), _Watch() as watch:
        yield watch.calls


def is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1
