"""The share of predictions that are right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..accumulators.scalars import Max, Mean, Total
from ..accumulators.series import Window
from ..accumulators.stage import on_host
from ..accumulators.tally import Tally
from ..observers.batch import BadBatch, Batch, is_floating
from ..observers.schedule import checked_choice, checked_count
from . import labels
from .mergeable import IDENTITY, MergeableMetric
from .options import KEYS, checked_type
from .packed import LabelCounter, packed_labels
from .shapes import Pair, Pairing, as_tensor, by_piece, moved_last, pair_of

_MACRO_CLASSES = 2**16
_WHOLE_SHARE = 1.02  # 1, and the rounding of half precision.


class Hits(LabelCounter):
    def __init__(self, ignore_index: int | None) -> None:
        super().__init__()
        self._ignore_index = ignore_index
        self.right = self.counted = 0
        #: Right, counted and faulty targets among the rows that were staged on a device.
        self.on_device = Total()

    def count_bytes(self, predicted: bytes, targets: bytearray, classes: int) -> None:
        differences = int.from_bytes(predicted) ^ int.from_bytes(targets)
        self.right += differences.to_bytes(len(targets)).count(0)
        self.counted += len(targets)

    def count(self, rows: Any, kind: tuple[int, bool]) -> None:
        (classes, clean), right = kind, rows[:, 0] == rows[:, 1]
        if clean:
            self.right += int(np.count_nonzero(right))
            self.counted += len(right)
            return
        counted = labels.counted_among(rows[:, 1], self._ignore_index)
        _, faulty = labels.screened(rows[:, 1], classes, counted)
        stack: Any = torch.stack if isinstance(rows, torch.Tensor) else np.stack
        self.on_device.add(stack((right & counted, counted, faulty)).sum(1))


class HitsAndShares(Hits):
    def __init__(self, ignore_index: int | None) -> None:
        super().__init__(ignore_index)
        self.shares = Mean()
        self.largest_sum = Max()


class HitsByClass(LabelCounter):
    def __init__(self, ignore_index: int | None) -> None:
        super().__init__()
        self._ignore_index = ignore_index
        #: Two codes a class: a miss, then a hit.
        self.tally = Tally(2 * _MACRO_CLASSES)
        self.faults = Total()

    def count(self, rows: Any, kind: tuple[int, bool]) -> None:
        counted = labels.counted_among(rows[:, 1], self._ignore_index)
        targets, faulty = labels.screened(rows[:, 1], min(kind[0], _MACRO_CLASSES), counted)
        self.tally.add(2 * targets + (rows[:, 0] == rows[:, 1]), counted)
        self.faults.add(faulty.sum())


class Accuracy(
    MergeableMetric[Any], same_on_ranks=(IDENTITY, "top_k", "average", "soft_targets", "_pairing")
):
    """The share of the targets that are predicted rightly.

    Args:
        top_k: A prediction is right if the target is among this many highest scores.
        ignore_index: Targets of this value do not count, nor do those that the loss left out.
            With None, all count.
        class_dim: The dimension of the scores that has the classes. By default it is the
            one that the loss took, and else 1.
        threshold: For one score a target: above this, it predicts 1.
        average: "micro" over all targets, or "macro" over the classes that occur among them.
        soft_targets: Targets of the scores' shape are shares of the classes, as after mixup.
            A sample then counts for its share of the predicted classes.
        keys: The context's items that are the predictions and the targets.
        name: The name of the value. The default is "accuracy", or "top5_accuracy" and so on.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.Accuracy(), oo.Accuracy(top_k=5))
    """

    _follows_the_loss = True

    def __init__(
        self,
        top_k: int = 1,
        ignore_index: int | None = -100,
        class_dim: int | None = None,
        threshold: float | None = None,
        average: str = "micro",
        *,
        soft_targets: bool = False,
        keys: Sequence[str] = KEYS,
        name: str | None = None,
        window: Window = "epoch",
    ) -> None:
        self.top_k = checked_count("Accuracy", "top_k", top_k)
        self.average = checked_choice("Accuracy", "average", average, ("micro", "macro"))
        self.soft_targets = checked_type("Accuracy", "soft_targets", soft_targets, bool)
        if soft_targets and (average == "macro" or threshold is not None):
            raise ValueError("Accuracy: soft_targets goes with neither a threshold nor 'macro'.")
        self._pairing = Pairing(keys, class_dim, ignore_index, threshold).checked(self)
        _, self.class_dim, self.ignore_index, self.threshold = self._pairing
        name = name or ("accuracy" if top_k == 1 else f"top{top_k}_accuracy")
        super().__init__(name, window=window, mode="max")

    def empty(self) -> Hits | HitsByClass:
        kind = HitsByClass if self.average == "macro" else Hits
        return (HitsAndShares if self.soft_targets else kind)(self.ignore_index)

    def on_plan_series(self, task: Any) -> int:
        joins = self._pairing.class_dim in (None, 1, -1)  # Batches are joined along the first.
        return super().on_plan_series(task) if joins else 1

    def update(self, summary: Any, batch: Batch) -> bool | None:
        pairing = self._pairing
        if self.soft_targets and (pair := pair_of(batch, pairing)).is_elementwise():
            summary.shares.add(self._shares(pair))
            summary.largest_sum.add(
                pair.targets.reshape(pair.predictions.shape).sum(pair.class_dim)
            )
            return None
        if self.top_k == 1:
            shared = batch.shared  # As `labels_of`, in a call fewer each step.
            if (found := shared.get(pairing)) is None:
                found = packed_labels(batch, pairing) or labels.any_labels(batch, pairing)
            rows, kind = shared[pairing] = found
        else:
            rows, kind = self._top_labels(pair_of(batch, pairing))
        if kind[0] > _MACRO_CLASSES and self.average == "macro":
            if kind[0] < labels.ANY_CLASS:
                raise BadBatch(
                    f"averages over {_MACRO_CLASSES:,} classes at most. Use Recall for more."
                )
            labels.check_classes(rows[:, 1], _MACRO_CLASSES, "target")
        summary.add(rows, kind)
        return None

    def _classes_of(self, scores: Any) -> int:
        classes: int = scores.shape[-1]
        if self.top_k > classes:
            raise BadBatch(f"has top_k={self.top_k}, but the scores have only {classes} classes.")
        return classes

    def _top_labels(self, pair: Pair) -> labels.Labels:
        """The predicted label is the target where that is within the top, and else -1."""
        scores, targets = pair.class_scores(), as_tensor(pair.targets).reshape(-1)
        classes, k = self._classes_of(scores), self.top_k
        right = by_piece(lambda s, rows: labels.within_top(as_tensor(s), targets[rows], k), scores)
        predicted = on_host(torch.where(right, targets.long(), -1))
        return labels.staged(predicted, targets, classes, self.ignore_index)

    def _shares(self, pair: Pair) -> Any:
        shape, dim = pair.predictions.shape, pair.class_dim
        has_classes = len(shape) > 1 and -len(shape) <= dim < len(shape) and shape[dim] > 1
        if not (has_classes and is_floating(pair.predictions)):
            raise pair.mismatch(
                "With soft_targets=True, give floating scores and shares, both (N, C), or name "
                "the classes' dimension with class_dim=."
            )
        scores, shares = (moved_last(as_tensor(each).reshape(shape), dim) for each in pair[:2])
        self._classes_of(scores)
        if self.top_k == 1:
            chosen = as_tensor(labels.argmax(scores))
        else:
            order = {"dim": 1, "descending": True, "stable": True}
            chosen = by_piece(lambda piece, _: piece.argsort(**order)[:, : self.top_k], scores)
        chosen = chosen.reshape(*scores.shape[:-1], self.top_k)
        return (
            shares.gather(-1, chosen).to(torch.promote_types(shares.dtype, torch.float32)).sum(-1)
        )

    def compute(self, summary: Hits | HitsByClass) -> Any:
        summary.flush()
        if isinstance(summary, HitsByClass):
            labels.raise_faults(self, summary.faults.read())
            counts = summary.tally.counts().reshape(-1, 2)
            counts = counts[counts.any(1)]
            return float(np.mean(counts[:, 1] / counts.sum(1))) if len(counts) else None
        right, counted = summary.right, summary.counted
        if isinstance(more := summary.on_device.read(), np.ndarray):
            labels.raise_faults(self, more[2])
            right, counted = right + int(more[0]), counted + int(more[1])
        if isinstance(summary, HitsAndShares):
            if (summary.largest_sum.result() or 0) > _WHOLE_SHARE:
                raise ValueError(
                    "Accuracy(soft_targets=True) got targets that add up to more than 1 for a "
                    "sample. For several labels a sample, give a threshold in its place."
                )
            right += summary.shares.total.read()
            counted += summary.shares.weight.read()
        return right / counted if counted else None
