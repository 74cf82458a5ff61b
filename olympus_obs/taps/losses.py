"""One call of a loss of torch's own, and what can be read from its arguments."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ..accumulators.stage import Number, widest_float
from . import private

IGNORED = -100
CLASS_LOSSES = ("cross_entropy", "nll_loss")
#: Nodes of the graph that pass values on as they are.
PASSING = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy")

# Scores up to this many are kept until the update, where many batches are judged at once.
_FEW_SCORES = 4096
_FEW_TARGETS = 512


class Detail(IntEnum):
    """How much of a classification a listener needs."""

    NONE = 0
    LABELS = 1
    SCORES = 2


def number_of(tensor: Tensor) -> Number:
    """A Python number on the CPU. Elsewhere a copy, so that nothing waits for the device."""
    if tensor.is_cpu:
        return tensor.item()
    return tensor.detach().reshape(()).to(widest_float(tensor.device), copy=True)


def kind_of(node: Any) -> str:
    """ "Softmax" for a `SoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


class LossCall:
    """The graph owns it, as a note on the loss's node, so it lives no longer than the graph."""

    def __init__(self, name: str, reduction: str, args: tuple[Any, ...]) -> None:
        scores, targets = args[:2]
        self.name, self.reduction = name, reduction
        #: Whether the targets are the numbers of classes.
        self.classifies = name in CLASS_LOSSES and targets.ndim < scores.ndim > 1
        self.rows: int = scores.shape[0] if scores.ndim else 1
        #: The batch's size, or 0 where sequences were flattened and it is no longer known.
        self.samples = self.rows
        self.has_tokens = False
        #: What a sum is over, and what torch divides a mean by.
        self.count: Number = self.rows
        self.weight: Number = scores.numel()
        if name in CLASS_LOSSES:
            self.count = self.weight = scores.numel() // scores.shape[min(1, scores.ndim - 1)]
        self.predictions: Tensor | None = None
        self.targets: Tensor | None = None
        #: The pass over a loader whose batch it scores, until that pass is known to train.
        self.pass_: object = None
        #: What a listener has noted about the input.
        self.remark: Any = None

    def read_classes(self, args: tuple[Any, ...], detail: Detail) -> None:
        scores, targets, class_weights, _, ignored = args[:5]
        # A copy, since the loop may fill the same tensor with the next batch of the update.
        if class_weights is None and _none_ignored(targets, ignored):
            self.targets = targets.to(torch.long, copy=True)
        else:
            counted = targets != ignored
            self.count = self.weight = number_of(counted.count_nonzero())
            if class_weights is not None:
                weights = class_weights.detach()[targets.long().where(counted, 0)]
                self.weight = number_of((weights * counted).sum())
            self.targets = targets.long().where(counted, IGNORED)
        self.predictions = scores.detach()
        if detail < Detail.SCORES and scores.numel() > _FEW_SCORES:
            self.predictions = self.predictions.argmax(1)
        shape = _shape_before_flattening(scores)
        self.has_tokens = scores.ndim == 3 or len(shape) == 3
        if shape:
            self.samples = 0

    def labels(self) -> Tensor:
        assert self.predictions is not None and self.targets is not None
        scored = self.predictions.ndim > self.targets.ndim
        return self.predictions.argmax(1) if scored else self.predictions

    def sums(self, result: Tensor) -> tuple[Number, Number]:
        """What it adds to a mean over many calls: to the total, and to the weight."""
        if self.reduction == "none":
            total = number_of(result.detach().sum(dtype=widest_float(result.device)))
            return total, self.count if self.classifies else result.numel()
        value, weight = number_of(result), self.weight
        if self.reduction == "sum":
            return value, self.count
        if isinstance(weight, Tensor):  # The mean of no targets is NaN.
            return torch.where(weight != 0, value * weight, 0), weight
        return value * weight if weight else 0.0, weight


def _none_ignored(targets: Tensor, ignored: int) -> bool:
    """True only where it is cheap to know. A short list costs less than any operator of torch's."""
    is_short = targets.is_cpu and targets.ndim == 1 and len(targets) <= _FEW_TARGETS
    return is_short and ignored not in targets.tolist()


def _shape_before_flattening(scores: Tensor) -> tuple[int, ...]:
    """Empty unless the rows of `scores` were made from several axes."""
    node = scores.grad_fn
    while node is not None and kind_of(node) in (*PASSING, "LogSoftmax"):
        shape = private.shape_before(node)
        if len(shape) > 2 and shape[0] != len(scores) == math.prod(shape[:-1]):
            return shape
        node = node.next_functions[0][0]
    return ()
