"""The mean loss, and its exponential."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..accumulators.accumulator import ByName
from ..accumulators.scalars import Mean
from ..accumulators.series import Window
from ..accumulators.stage import on_host, widest_float
from ..losses.weighing import BY_BATCH, WEIGHED, loss_of
from ..observers.batch import Batch, Joined, Observed
from ..probes.copying import Copier
from .labels import check_classes
from .mergeable import MergeableMetric
from .next_token import IGNORED
from .options import KEYS
from .shapes import Pairing, as_tensor, by_piece, pair_of


class MeanOfTerms(Mean):
    """Terms of a loss that are means over different things have to be averaged apart."""

    _others: ByName[Mean] | None = None

    def others(self) -> ByName[Mean]:
        if self._others is None:
            self._others = ByName(Mean)
        return self._others

    def merge(self, other: Self) -> None:
        self.total.merge(other.total)
        self.weight.merge(other.weight)
        if other._others is not None:
            self.others().merge(other._others)

    def result(self) -> float | None:
        if not self._others:
            return super().result()
        return loss_of({"": super().result()} | {n: m.result() for n, m in self._others.items()})

    def by_batch(self) -> float | None:
        """The mean of the batches' own losses, if their terms could not be told apart."""
        return dict(self._others.items()).get(BY_BATCH, Mean()).result() if self._others else None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (
            {"_others": self._others.state_dict()} if self._others else {}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "_others" in state:
            self.others()
        super().load_state_dict(state)


class Loss(MergeableMetric[MeanOfTerms]):
    """The mean of `loss` over all that its batches counted.

    A batch weighs its `tokens` or `batch_size`, if one is recorded. Otherwise it weighs what its
    loss was seen to be a mean over: the targets that one of torch's losses counted, with their
    classes' weights; what a mask picked; or what a sum was divided by. The terms of a loss are
    averaged apart, and a function such as a root is taken of the whole mean. A sum over the batch
    becomes its mean, or if it is masked or has several terms, the mean a sample. Where nothing can
    be seen, a batch weighs its integer targets that are not -100, or its samples.

    If terms weigh differently and the graph does not show their values, there is no `loss`, but
    `loss_by_batch`: the mean of the batches' losses.

    Args:
        name: The name of the value.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.Loss(name="recent_loss", window=50))
    """

    _follows_the_loss = True

    def __init__(self, *, name: str = "loss", window: Window = "epoch") -> None:
        super().__init__(name, window=window, mode="min")

    def empty(self) -> MeanOfTerms:
        return MeanOfTerms()

    on_plan_series = MergeableMetric.on_plan_series

    def update(self, summary: MeanOfTerms, batch: Batch) -> bool | None:
        context, losses = batch.context, batch.losses
        if type(context) is Joined:  # One by one, so that no last bit depends on the series.
            for own, size in zip(context.losses, context.sizes, strict=True):
                summary.add(own, size)
            return None
        loss = context.get("loss")
        if type(context) is dict:
            is_usual = type(loss) is Tensor and batch.tokens is None and WEIGHED not in context
            labels = batch.copier and is_usual and (batch.shared.get(Copier) or batch.copy_labels())
            if is_usual and losses.is_mean_of_samples(loss, labels[1] if labels else batch.targets):
                summary.add(loss.item(), batch.size)
                return None
        elif type(context) is Observed and context.weighed is None:
            for earlier, weight in context.earlier:
                summary.add(earlier, weight)
            if type(loss) is float and losses.is_idle:
                summary.add(loss, context.weight)
                return None
        loss = batch.number("loss")
        mean, weight, _, others, _ = batch.weighed()
        if weight is None or batch.tokens is not None:
            weight = batch.weight_of("loss")
        summary.add(loss if mean is None else mean, weight)
        for name, term, term_weight in others:
            summary.others()[name].add(term, term_weight)
        return None

    def compute(self, summary: MeanOfTerms) -> Any:
        loss = summary.result()
        return {"by_batch": summary.by_batch()} if loss is None else loss


class Perplexity(Loss):
    """`exp` of the mean loss. Where there is no loss, it takes the cross-entropy of the logits.

    Args:
        ignore_index: Targets of this value do not count, nor do those that the loss left out.
        class_dim: The dimension of the logits that has the classes. By default it is the
            one that the loss took, and else 1.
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
        class_dim: int | None = None,
        keys: Sequence[str] = KEYS,
        name: str = "perplexity",
        window: Window = "epoch",
    ) -> None:
        super().__init__(name=name, window=window)
        ignore_index = IGNORED if ignore_index is None else ignore_index
        self._pairing = Pairing(keys, class_dim, ignore_index).checked(self)
        _, self.class_dim, self.ignore_index, _ = self._pairing

    def update(self, summary: MeanOfTerms, batch: Batch) -> bool | None:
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

    def compute(self, summary: MeanOfTerms) -> Any:
        loss = summary.result()
        return {"by_batch": _exp(summary.by_batch())} if loss is None else _exp(loss)


def _exp(loss: float | None) -> float | None:
    try:
        return None if loss is None else math.exp(loss)
    except OverflowError:
        return math.inf
