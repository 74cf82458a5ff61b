"""Calling a user's `loss_fn`, and seeing what its result is a mean over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..looking.losses import LossCall, count_targets
from .counting import LossCounter, Warn

Pair = tuple[Any, Any]
_HALF = (torch.float16, torch.bfloat16)


class Criterion:
    """A `loss_fn` during one pass. Its first batch shows how it wants to be called."""

    def __init__(self, loss_fn: Callable[..., Any], warn: Warn) -> None:
        self._loss_fn = loss_fn
        self._form: tuple[int, bool] | None = None
        self.counter = LossCounter(warn, ignored_by(loss_fn), by_terms=False)

    def add_loss(self, context: dict[str, Any], *pairs: Pair) -> list[LossCall]:
        """Adds the loss of the first of these predictions and targets that `loss_fn` takes.

        Returns the calls of torch's losses that were seen on the way.
        """
        context["loss"], weight, calls = self._first_taken(pairs)
        if "tokens" not in context and "batch_size" not in context:
            context["tokens"] = weight
        return calls

    def _first_taken(self, pairs: tuple[Pair, ...]) -> tuple[Any, Any, list[LossCall]]:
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

    def _mean(self, predictions: Any, targets: Any) -> tuple[Any, Any, list[LossCall]]:
        with self.counter.watch() as calls:
            loss = self._loss_fn(predictions, targets)
        loss, weight = self.counter.count(loss, calls, {"targets": targets})
        return loss, loss_weight(targets, self._loss_fn) if weight is None else weight, calls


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
