"""Calling a user's `loss_fn`, and seeing what its result is a mean over."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from ..probes.operations import LossCall, count_targets, source_of
from .counting import LossCounter, Warn

Pair = tuple[Any, Any]
_HALF = (torch.float16, torch.bfloat16)


class Criterion:
    """A `loss_fn` during one pass. Its first batch shows how it wants to be called."""

    def __init__(self, loss_fn: Callable[..., Any], warn: Warn) -> None:
        self._loss_fn, self._warn = loss_fn, warn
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
        if self._form is None and _says_sum(self._loss_fn) and source_of(loss, calls) is None:
            self._warn(
                "sum",
                "Validation's loss_fn has reduction='sum', and it cannot see what the sum is over, "
                "so its value grows with the size of the batches. Use reduction='mean'.",
            )
        loss, weight = self.counter.count(loss, calls, {"targets": targets})
        return loss, loss_weight(targets, self._loss_fn) if weight is None else weight, calls


def _fields_of(leaf: Any) -> dict[str, Any]:
    """Those of a dataclass, which torch's trees take for a leaf."""
    is_instance = is_dataclass(leaf) and not isinstance(leaf, type)
    return {f.name: getattr(leaf, f.name, None) for f in fields(leaf)} if is_instance else {}


def _has_half(tree: Any) -> bool:
    return any(
        leaf.dtype in _HALF if torch.is_tensor(leaf) else _has_half(_fields_of(leaf))
        for leaf in tree_leaves(tree)
    )


def _widened(tree: Any) -> Any:
    def widen(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return leaf.float() if leaf.dtype in _HALF else leaf
        if _has_half(values := _fields_of(leaf)):
            leaf = copy.copy(leaf)
            for name, value in _widened(values).items():
                object.__setattr__(leaf, name, value)  # It may be frozen.
        return leaf

    return tree_map(widen, tree)


def _options_of(loss_fn: Any) -> Any:
    return getattr(loss_fn, "keywords", None) or getattr(loss_fn, "__dict__", {})


def _says_sum(loss_fn: Any) -> bool:
    return bool(getattr(loss_fn, "reduction", _options_of(loss_fn).get("reduction")) == "sum")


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
