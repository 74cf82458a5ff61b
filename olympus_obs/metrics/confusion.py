"""Metrics of how labels and targets meet. Those in one list share the work on each batch."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch

from ..hooks.batch import BadBatch, Batch
from ..hooks.schedule import checked_choice, checked_count
from ..stats.accumulator import Accumulator, Array
from ..stats.scalars import Total
from ..stats.series import Series, Window
from ..stats.tally import Tally
from .labels import counted_among, labels_of, raise_faults, screened
from .windowed import Windowed

_AVERAGES = ("macro", "micro", "weighted", "binary", "none", None)


class Meetings(Accumulator):
    __slots__ = ("faults", "tally")

    def __init__(self, size: int) -> None:
        self.tally = Tally(size)
        self.faults = Total()


class _FromLabels(
    Windowed[Meetings],
    slow=True,
    same_on_ranks=("label", "window", "num_classes", "average", "ignore_index", "threshold"),
):
    default_name: ClassVar[str]

    def __init__(
        self,
        num_classes: int | None = None,
        average: str | None = "macro",
        ignore_index: int | None = -100,
        *,
        class_dim: int = 1,
        threshold: float | None = None,
        name: str | None = None,
        window: Window = "epoch",
    ) -> None:
        owner = type(self).__name__
        self.average = checked_choice(owner, "average", average, _AVERAGES) or "none"
        if average == "binary" and num_classes not in (None, 2):
            raise ValueError(f"{owner}: average='binary' is for 2 classes, not {num_classes}.")
        num_classes = 2 if average == "binary" else num_classes
        self.num_classes = checked_count(owner, "num_classes", num_classes, least=2)
        self.ignore_index, self.class_dim, self.threshold = ignore_index, class_dim, threshold
        self._work = (type(self).codes, num_classes, ignore_index, class_dim, threshold)
        super().__init__(name or self.default_name, window)

    def codes(self, predicted: Any, targets: Any) -> Any:
        """What to tally, with the samples in the last dimension."""
        raise NotImplementedError

    def update(self, batch: Batch, series: Series[Meetings]) -> None:
        shared = batch.sharing()
        shared[self._work] = found = shared.get(self._work) or self._codes_and_faults(batch)
        meetings = series.next(batch.clock)
        meetings.tally.add(found[0])
        if found[1] is not None:
            meetings.faults.add(found[1])

    def _codes_and_faults(self, batch: Batch) -> tuple[Any, Any]:
        predicted, targets, scored = labels = labels_of(batch, self.class_dim, self.threshold)
        classes, ignored = self.num_classes, self.ignore_index
        if scored not in (None, classes):
            raise BadBatch(f"has num_classes={classes}, but the scores are for {scored} classes.")
        if labels is batch.labels and (ignored is None or ignored < 0):
            return self.codes(predicted, targets).reshape(-1), None
        counted = counted_among(targets, ignored)
        targets, faulty_targets = screened(targets, classes, counted, "target")
        predicted, faulty = screened(predicted, classes, counted, "predicted label")
        codes = self.empty().tally.only(self.codes(predicted, targets), counted)
        return codes.reshape(-1), (faulty | faulty_targets).sum()

    def counts(self, summary: Meetings) -> Array:
        raise_faults(self, summary.faults.read(), self.num_classes)
        return summary.tally.counts()


class ConfusionMatrix(_FromLabels):
    """Counts, with a row for each target and a column for each prediction."""

    default_name = "confusion_matrix"

    def empty(self) -> Meetings:
        return Meetings(self.num_classes**2)

    def codes(self, predicted: Any, targets: Any) -> Any:
        return targets * self.num_classes + predicted

    def compute(self, summary: Meetings) -> Any:
        counts = self.counts(summary)
        return counts.reshape(self.num_classes, -1).tolist() if counts.any() else None


class _Ratio(_FromLabels):
    """Needs three counts a class, not the whole matrix: hits, misses and predictions."""

    better = "max"

    def ratio(self, hits: Array, actual: Array, predicted: Array) -> tuple[Array, Array]:
        """The numerator and denominator for each class."""
        raise NotImplementedError

    def empty(self) -> Meetings:
        return Meetings(3 * self.num_classes)

    def codes(self, predicted: Any, targets: Any) -> Any:
        classes = self.num_classes
        rows = (targets + classes * (predicted != targets), predicted + 2 * classes)
        return torch.stack(rows) if isinstance(targets, torch.Tensor) else np.array(rows)

    def modes(self) -> dict[str, str]:
        return {} if self.average == "none" else super().modes()

    def compute(self, summary: Meetings) -> Any:
        hits, misses, predicted = self.counts(summary).reshape(3, -1)
        actual = hits + misses
        if not actual.any():
            return None
        above, below = self.ratio(hits, actual, predicted)
        if self.average == "micro":
            return float(above.sum() / below.sum())
        each = above / np.maximum(below, 1)
        if self.average == "binary":
            return float(each[1]) if below[1] else None
        if self.average == "none":
            return each.tolist()
        if self.average == "weighted":
            return float(np.average(each, weights=actual))
        occurs = (actual + predicted > 0) & (np.arange(self.num_classes) != self.ignore_index)
        return float(each[occurs].mean())


class Precision(_Ratio):
    """Of the samples predicted to be of a class, the share that are."""

    default_name = "precision"

    def ratio(self, hits: Array, actual: Array, predicted: Array) -> tuple[Array, Array]:
        return hits, predicted


class Recall(_Ratio):
    """Of the samples of a class, the share that are predicted to be."""

    default_name = "recall"

    def ratio(self, hits: Array, actual: Array, predicted: Array) -> tuple[Array, Array]:
        return hits, actual


class F1(_Ratio):
    """The harmonic mean of precision and recall."""

    default_name = "f1"

    def ratio(self, hits: Array, actual: Array, predicted: Array) -> tuple[Array, Array]:
        return 2 * hits, actual + predicted


class MeanIoU(_Ratio):
    """Intersection over union, or the Jaccard index."""

    default_name = "mean_iou"

    def ratio(self, hits: Array, actual: Array, predicted: Array) -> tuple[Array, Array]:
        return hits, actual + predicted - hits
