"""Calling a user's `loss_fn`, and seeing what its result is a mean over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..looking.losses import LossCall, count_targets, source_of, watching_losses

Pair = tuple[Any, Any]
_HALF = (torch.float16, torch.bfloat16)


class BatchLoss(NamedTuple):
    loss: Any
    #: What it counts for; None for the batch's size.
    weight: Any
    #: The losses of torch's that were seen on the way.
    calls: list[LossCall]


class Criterion:
    """A `loss_fn` during one pass. Its first batch shows how it wants to be called."""

    def __init__(self, loss_fn: Callable[..., Any]) -> None:
        self._loss_fn = loss_fn
        self._form: tuple[int, bool] | None = None
        self._watching = True
        self._direct: tuple[Any, dict[str, Any]] | None = None
        self.ignore_index: int = ignored_by(loss_fn)

    def __call__(self, *pairs: Pair) -> BatchLoss:
        """The loss of the first of these predictions and targets that `loss_fn` takes."""
        if self._form is not None:
            index, widen = self._form
            return self._mean(*(_widened(pairs[index]) if widen else pairs[index]))
        errors = []
        for index, pair in enumerate(pairs):
            for widen in (True, False) if _has_half(pair) else (False,):
                try:
                    mean = self._mean(*(_widened(pair) if widen else pair))
                except Exception as error:
                    errors += [] if widen else [error]
                else:
                    self._form = index, widen
                    errors.clear()  # They and this frame would keep each other alive.
                    return mean
        raise errors[0]

    def _mean(self, predictions: Any, targets: Any) -> BatchLoss:
        calls: list[LossCall] = []
        if self._watching:
            with watching_losses() as calls:
                loss = self._loss_fn(predictions, targets)
            call = source_of(loss, calls)
            if call is None or _is_direct(call, predictions, targets):
                self._watching = False
                self._direct = None if call is None else (call.function, call.options)
        else:
            loss, call = self._loss_fn(predictions, targets), None
            if self._direct:
                function, options = self._direct
                call = LossCall(function, (predictions, targets), options, loss)
        loss = loss if call is None else call.mean()
        if call is None or not call.has_classes:
            return BatchLoss(loss, loss_weight(targets, self._loss_fn), calls)
        self.ignore_index = call.options["ignore_index"]
        return BatchLoss(loss, call.count, calls)


def _is_direct(call: LossCall, *pair: Any) -> bool:
    """Whether the call got the batch as it was and no other tensor, so later ones need no watch."""
    same = list(map(id, call.args)) == list(map(id, pair))
    return same and not any(map(torch.is_tensor, call.options.values()))


def _has_half(pair: Pair) -> bool:
    return any(torch.is_tensor(leaf) and leaf.dtype in _HALF for leaf in tree_leaves(pair))


def _widened(pair: Pair) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype in _HALF else t, pair)


def _options_of(loss_fn: Any) -> Any:
    return getattr(loss_fn, "keywords", None) or getattr(loss_fn, "__dict__", {})


def ignored_by(loss_fn: Any) -> Any:
    return _options_of(loss_fn).get("ignore_index", -100)


def are_classes(targets: Any) -> bool:
    if isinstance(targets, np.ndarray):
        return targets.dtype.kind in "biu"
    return isinstance(targets, torch.Tensor) and not targets.is_floating_point()


def loss_weight(targets: Any, loss_fn: Any) -> Any:
    """What a mean loss over integer targets was divided by; None for other targets."""
    if not are_classes(targets):
        return None
    options = _options_of(loss_fn)
    by_class = isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) or "weight" in options
    weights = options.get("weight", getattr(loss_fn, "weight", None)) if by_class else None
    return count_targets(torch.as_tensor(targets), ignored_by(loss_fn), weights)
