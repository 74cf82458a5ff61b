"""The share of predictions that are right."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..hooks.batch import BadBatch, Batch
from ..hooks.schedule import checked_choice, checked_count
from ..stats.accumulator import Accumulator
from ..stats.scalars import Total
from ..stats.series import Series, Window
from ..stats.tally import Tally
from .hits import Hits, put_off
from .labels import counted_among, labels_of, raise_faults, screened, usual_labels, within_top
from .shapes import as_tensor, on_host, scores_by_row
from .windowed import Windowed

_ANY_CLASS = 2**62
_MACRO_CLASSES = 2**16


class HitsByClass(Accumulator):
    __slots__ = ("faults", "tally")

    def __init__(self) -> None:
        #: Two codes a class: a miss, then a hit.
        self.tally = Tally(2 * _MACRO_CLASSES)
        self.faults = Total()


class Accuracy(
    Windowed[Any],
    same_on_ranks=("label", "window", "top_k", "average", "ignore_index", "threshold"),
):
    """`average="macro"` is the mean over the classes that occur among the targets."""

    better = "max"

    def __init__(
        self,
        top_k: int = 1,
        ignore_index: int | None = -100,
        class_dim: int = 1,
        threshold: float | None = None,
        average: str = "micro",
        *,
        name: str | None = None,
        window: Window = "epoch",
    ) -> None:
        self.top_k = checked_count("Accuracy", "top_k", top_k)
        self.average = checked_choice("Accuracy", "average", average, ("micro", "macro"))
        self.ignore_index, self.class_dim, self.threshold = ignore_index, class_dim, threshold
        ignores_a_class = ignore_index is not None and ignore_index >= 0
        self._usual = (top_k, abs(class_dim), average, ignores_a_class) == (1, 1, "micro", False)
        self._tuned = self._usual and type(self).update is Accuracy.update
        super().__init__(name or ("accuracy" if top_k == 1 else f"top{top_k}_accuracy"), window)

    def empty(self) -> Hits | HitsByClass:
        return Hits() if self.average == "micro" else HitsByClass()

    def update(self, batch: Batch, series: Series[Any]) -> None:
        if self._usual and (labels := usual_labels(batch)):  # There is nothing to mask.
            hits = series.next(batch.clock)
            hits.right += int(np.count_nonzero(labels[0] == labels[1]))
            hits.counted += len(labels[1])
            return
        if self.top_k == 1:
            predicted, targets, classes = labels_of(batch, self.class_dim, self.threshold)
            right = predicted == targets
        else:
            right, targets, classes = self._within_top(batch)
        classes = classes or _ANY_CLASS
        counted = counted_among(targets, self.ignore_index)
        if self.average == "macro":
            return self._update_by_class(batch, series, right, targets, counted, classes)
        _, faulty = screened(targets, classes, counted, "target")
        hits = series.next(batch.clock)
        if isinstance(right, torch.Tensor):
            hits.on_device.add(torch.stack((right & counted, counted, faulty)).sum(1))
        else:
            hits.right += int(np.count_nonzero(right & counted))
            hits.counted += int(np.count_nonzero(counted))

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        batch = self.batch
        own = context and context is batch.context and input is batch.input
        if not (own and self._tuned and not self.series.span and put_off(batch, self.series)):
            super().on_end_batch(task, step, input, context)

    def _within_top(self, batch: Batch) -> tuple[Any, Any, int]:
        scores, targets = scores_by_row(batch, self.class_dim)
        classes = scores.shape[1]
        if self.top_k > classes:
            raise BadBatch(f"has top_k={self.top_k}, but the scores have only {classes} classes.")
        right = within_top(as_tensor(scores), as_tensor(targets), self.top_k)
        return on_host(right), targets, classes

    def _update_by_class(
        self,
        batch: Batch,
        series: Series[Any],
        right: Any,
        targets: Any,
        counted: Any,
        classes: int,
    ) -> None:
        if _MACRO_CLASSES < classes < _ANY_CLASS:
            raise BadBatch(
                f"averages over {_MACRO_CLASSES:,} classes at most. Use Recall for more."
            )
        targets, faulty = screened(targets, min(classes, _MACRO_CLASSES), counted, "target")
        hits = series.next(batch.clock)
        hits.tally.add(hits.tally.only(2 * targets + right, counted))
        hits.faults.add(faulty.sum())

    def compute(self, summary: Hits | HitsByClass) -> Any:
        if isinstance(summary, HitsByClass):
            raise_faults(self, summary.faults.read(), None)
            counts = summary.tally.counts().reshape(-1, 2)
            counts = counts[counts.any(1)]
            return float(np.mean(counts[:, 1] / counts.sum(1))) if len(counts) else None
        summary.catch_up()
        right, counted = summary.right, summary.counted
        if isinstance(more := summary.on_device.read(), np.ndarray):
            raise_faults(self, more[2], None)
            right, counted = right + int(more[0]), counted + int(more[1])
        return right / counted if counted else None
