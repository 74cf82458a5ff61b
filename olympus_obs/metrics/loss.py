"""The mean loss, and its exponential."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..accumulators.scalars import Mean
from ..accumulators.series import Window
from ..accumulators.stage import on_host, widest_float
from ..observers.batch import Batch
from .labels import check_classes
from .mergeable import MergeableMetric
from .next_token import IGNORED
from .options import KEYS
from .shapes import Pairing, as_tensor, by_piece, pair_of


class Loss(MergeableMetric[Mean]):
    """The mean of `loss`, weighted by `tokens` if given and else by the batch's size.

    Args:
        name: The name of the value.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.Loss(name="recent_loss", window=50))
    """

    def __init__(self, *, name: str = "loss", window: Window = "epoch") -> None:
        super().__init__(name, window=window, mode="min")

    def empty(self) -> Mean:
        return Mean()

    def update(self, summary: Mean, batch: Batch) -> bool | None:
        context = batch.context
        loss = context.get("loss")
        is_usual = type(loss) is Tensor and type(context) is dict and batch.tokens is None
        if is_usual and loss.is_cpu and not loss.ndim:  # The same, in two calls fewer each step.
            summary.add(loss.item(), batch.size)
        else:
            summary.add(batch.number("loss"), batch.weight_of("loss"))
        return None

    def compute(self, summary: Mean) -> Any:
        return summary.result()


class Perplexity(Loss):
    """`exp` of the mean loss. Where there is no loss, it takes the cross-entropy of the logits.

    Args:
        ignore_index: Targets of this value do not count.
        class_dim: The dimension of the logits that has the classes.
        keys: The context's items that are the logits and the targets. If they are not the
            default, the context's loss is another head's, and is not used.
        name: The name of the value.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.Perplexity())
    """

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        class_dim: int = 1,
        keys: Sequence[str] = KEYS,
        name: str = "perplexity",
        window: Window = "epoch",
    ) -> None:
        super().__init__(name=name, window=window)
        ignore_index = IGNORED if ignore_index is None else ignore_index
        self._pairing = Pairing(keys, 1 if class_dim is None else class_dim, ignore_index).checked(
            self
        )
        _, self.class_dim, self.ignore_index, _ = self._pairing

    def update(self, summary: Mean, batch: Batch) -> bool | None:
        context, pairing = batch.context, self._pairing
        has_logits_alone = context.get("loss") is None and "predictions" in context
        if pairing.keys == KEYS and not has_logits_alone:
            return super().update(summary, batch)
        pair = pair_of(batch, pairing)
        scores, targets = pair.class_scores(), as_tensor(pair.targets).reshape(-1).long()
        counted: Any = targets != pairing.ignore_index
        check_classes(on_host(targets), scores.shape[-1], "target", on_host(counted))
        losses = by_piece(lambda piece, rows: self._losses(as_tensor(piece), targets[rows]), scores)
        summary.total.add(losses.sum(dtype=widest_float(losses.device)))
        summary.weight.add(counted.sum())
        return None

    def _losses(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        ignored: Any = self.ignore_index
        return F.cross_entropy(scores, targets, ignore_index=ignored, reduction="none")

    def compute(self, summary: Mean) -> Any:
        loss = summary.result()
        try:
            return None if loss is None else math.exp(loss)
        except OverflowError:
            return math.inf
