"""The mean loss, and its exponential."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from ..hooks.batch import Batch
from ..stats.accumulator import widest_float
from ..stats.scalars import Mean
from ..stats.series import Series, Window
from .shapes import as_tensor, scores_by_row
from .windowed import Windowed


class Loss(Windowed[Mean]):
    """The mean of `loss`, weighted by `tokens` if given and else by the batch's size."""

    better = "min"

    def __init__(self, *, name: str = "loss", window: Window = "epoch") -> None:
        super().__init__(name, window)
        self._tuned = type(self).update is Loss.update

    def empty(self) -> Mean:
        return Mean()

    def update(self, batch: Batch, series: Series[Mean]) -> None:
        loss = batch.number("loss")
        series.next(batch.clock).add(loss, batch.weight_of("loss"))

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        """`update` for a CPU tensor without its five calls, which cost more than its sum."""
        batch, series = self.batch, self.series
        if (
            self._tuned
            and context
            and context is batch.context
            and type(loss := context.get("loss")) is torch.Tensor
            and loss.is_cpu
            and not loss.ndim
            and batch.tokens is None
            and (size := batch.size)
        ):
            mean = (
                series.open if series.ready_for == batch.clock.epoch else series.next(batch.clock)
            )
            mean.total.host += loss.item() * size
            mean.weight.host += size
        else:
            super().on_end_batch(task, step, input, context)

    def compute(self, summary: Mean) -> Any:
        return summary.result()


class Perplexity(Loss):
    """`exp` of the mean loss. Where there is no loss, it takes the cross-entropy of the logits."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        class_dim: int = 1,
        name: str = "perplexity",
        window: Window = "epoch",
    ) -> None:
        super().__init__(name=name, window=window)
        self.ignore_index, self.class_dim = ignore_index, class_dim

    def update(self, batch: Batch, series: Series[Mean]) -> None:
        if batch.context.get("loss") is not None or "predictions" not in batch.context:
            return super().update(batch, series)
        scores, targets = map(as_tensor, scores_by_row(batch, self.class_dim))
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        losses = F.cross_entropy(
            scores, targets.long(), ignore_index=self.ignore_index, reduction="none"
        )
        count = (targets != self.ignore_index).sum()
        mean = losses.sum(dtype=widest_float(losses.device)) / count
        summary = series.next(batch.clock)
        summary.add(*((mean.item(), count.item()) if mean.is_cpu else (mean, count)))

    def compute(self, summary: Mean) -> Any:
        loss = summary.result()
        try:
            return None if loss is None else math.exp(loss)
        except OverflowError:
            return math.inf
