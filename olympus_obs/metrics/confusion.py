"""Metrics of how labels and targets meet. Those in one list share the work on each batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ..accumulators.scalars import Total
from ..accumulators.series import Window
from ..accumulators.stage import Array, on_host
from ..accumulators.tally import Tally
from ..losses.weighing import WEIGHED
from ..observers.batch import BadBatch, Batch, is_floating
from ..observers.schedule import checked_choice, checked_count
from . import labels
from .mergeable import IDENTITY, MergeableMetric
from .next_token import IGNORED
from .options import KEYS, checked_type
from .packed import LabelCounter
from .shapes import Pair, Pairing, pair_of

_AVERAGES = ("macro", "micro", "weighted", "binary", "none", None)
_MULTILABEL = (2, None)  # The kind of rows that have each sample's labels in turn.


class Meetings(LabelCounter):
    """A tally of the codes that `metric` gives to a predicted label and its target."""

    def __init__(self, size: int, metric: _FromLabels) -> None:
        super().__init__()
        self._codes, self._classes = metric.codes, metric.num_classes
        self._ignore_index = metric.ignore_index
        self.tally = Tally(size)
        self.faults = Total()
        self.multilabel_batches = 0

    def count(self, rows: Any, kind: tuple[int, bool | None]) -> None:
        predicted, targets, counted = rows[:, 0], rows[:, 1], None
        if not kind[1]:
            classes = 2 if kind == _MULTILABEL else self._classes
            counted = labels.counted_among(targets, self._ignore_index)
            targets, faulty_targets = labels.screened(targets, classes, counted)
            predicted, faulty = labels.screened(predicted, classes, counted)
            self.faults.add((faulty | faulty_targets).sum())
        if kind == _MULTILABEL:
            _tally_labels(self.tally, predicted, targets, counted, self._classes)
        else:
            for codes in self._codes(predicted, targets, self._classes):
                self.tally.add(codes, counted)


def _tally_labels(tally: Tally, predicted: Any, targets: Any, counted: Any, count: int) -> None:
    """In the codes of `_Ratio`, for rows that have the `count` labels of each sample in turn."""
    on_device = isinstance(targets, torch.Tensor)
    rows = (
        torch.arange(len(targets), device=targets.device) if on_device else np.arange(len(targets))
    )
    tally.add(rows % count + count * (1 - predicted), counted & (targets == 1))
    tally.add(rows % count + 2 * count, counted & (predicted == 1))


class _FromLabels(
    MergeableMetric[Meetings],
    slow=True,
    same_on_ranks=(IDENTITY, "num_classes", "average", "multilabel", "_pairing"),
):
    default_name: ClassVar[str]
    #: Whether it comes to one number that is better if higher, and can take several labels.
    is_ratio: ClassVar[bool] = False

    _follows_the_loss = True

    def __init__(
        self,
        num_classes: int | None = None,
        average: str | None = "macro",
        ignore_index: int | None = -100,
        *,
        class_dim: int | None = None,
        threshold: float | None = None,
        multilabel: bool | None = None,
        keys: Sequence[str] = KEYS,
        name: str | None = None,
        window: Window = "epoch",
    ) -> None:
        owner = type(self).__name__
        self.average = checked_choice(owner, "average", average, _AVERAGES) or "none"
        if average == "binary" and num_classes not in (None, 2):
            raise ValueError(f"{owner}: average='binary' is for 2 classes, not {num_classes}.")
        self.multilabel = checked_type(owner, "multilabel", multilabel, bool, optional=True)
        if not self.is_ratio or average == "binary":
            if multilabel:
                what = "average='binary'" if self.is_ratio else "a matrix"
                raise ValueError(f"{owner}: multilabel=True does not go with {what}.")
            self.multilabel = False
        num_classes = 2 if average == "binary" else num_classes
        self.num_classes = checked_count(owner, "num_classes", num_classes, least=2)
        self._pairing = Pairing(keys, class_dim, ignore_index, threshold).checked(self)
        _, self.class_dim, self.ignore_index, self.threshold = self._pairing
        mode = "max" if self.is_ratio and self.average != "none" else None
        super().__init__(name or self.default_name, window=window, mode=mode)
        self.state.padding = IGNORED  # The class that the loss leaves out, which no average covers.

    @staticmethod
    def codes(predicted: Any, targets: Any, classes: int) -> tuple[Any, ...]:
        """What to tally for each sample."""
        raise NotImplementedError

    def update(self, summary: Meetings, batch: Batch) -> None:
        pairing, classes = self._pairing, self.num_classes
        if self.multilabel or (self.multilabel is None and pairing.threshold is not None):
            pair = pair_of(batch, pairing)
            if self.multilabel or self._shows_several_labels(pair):
                summary.add(self._label_rows(pair), _MULTILABEL)
                summary.multilabel_batches += 1
                return
        rows, kind = labels.labels_of(batch, pairing)
        if (
            weighed := batch.shared.get(WEIGHED) or batch.context.get(WEIGHED)
        ) and weighed.alignment:
            self.state.padding = weighed.alignment.ignore_index
        if kind[0] == labels.ANY_CLASS:
            labels.check_classes(rows[:, 1], classes, "target")
            labels.check_classes(rows[:, 0], classes, "predicted label")
        elif kind[0] != classes:
            raise BadBatch(
                f"has num_classes={classes}, but the scores are for {kind[0]} classes: it got "
                f"{pair_of(batch, pairing).shapes()}."
            )
        summary.add(rows, kind)

    def _shows_several_labels(self, pair: Pair) -> bool:
        if not (pair.is_elementwise() and is_floating(pair.predictions)):
            return False
        shape = pair.targets.shape
        if self.num_classes == 2 and len(shape) == 2 and shape[1] > 1:
            raise BadBatch(
                f"got scores and targets of shape {tuple(shape)}. If each column is a label, pass "
                f"num_classes={shape[1]} and multilabel=True. To pool them as two classes, pass "
                "multilabel=False."
            )
        return self.num_classes > 2

    def _label_rows(self, pair: Pair) -> Any:
        predictions, targets = pair.label_columns(self.num_classes)
        predicted = labels.decided(pair, predictions, self.threshold).reshape(-1)
        if isinstance(targets := on_host(targets).reshape(-1), torch.Tensor):
            return labels.staged(predicted, targets, 2, None)[0]
        counted = labels.counted_among(targets, self.ignore_index)
        labels.check_classes(targets, 2, "target", counted)
        labels.check_classes(predicted, 2, "predicted label", counted)
        return np.array((predicted, targets), np.int64).T

    def counts(self, summary: Meetings) -> Array:
        summary.flush()
        classes = 2 if summary.multilabel_batches else self.num_classes
        labels.raise_faults(self, summary.faults.read(), classes)
        return summary.tally.counts()


class ConfusionMatrix(_FromLabels):
    """Counts, with a row for each target and a column for each prediction.

    Args:
        num_classes, ignore_index, class_dim, threshold, keys, window: As for `Precision`.
        average: Only "binary" has an effect: it stands for 2 classes.
        multilabel: A matrix cannot take several labels a sample, so this cannot be true.
        name: The name of the value, in place of "confusion_matrix".

    Example:
        obs = oo.ObserverList(oo.ConfusionMatrix(10))
    """

    default_name = "confusion_matrix"

    def empty(self) -> Meetings:
        return Meetings(self.num_classes**2, self)

    @staticmethod
    def codes(predicted: Any, targets: Any, classes: int) -> tuple[Any, ...]:
        return (targets * classes + predicted,)

    def compute(self, summary: Meetings) -> Any:
        counts = self.counts(summary)
        return counts.reshape(self.num_classes, -1).tolist() if counts.any() else None


class _Ratio(_FromLabels):
    """Needs three counts a class, not the whole matrix: hits, misses and predictions."""

    is_ratio = True
    #: From the hits, targets and predictions of each class: its numerator and denominator.
    ratio: ClassVar[Any]

    def empty(self) -> Meetings:
        return Meetings(3 * self.num_classes, self)

    @staticmethod
    def codes(predicted: Any, targets: Any, classes: int) -> tuple[Any, ...]:
        return targets + classes * (predicted != targets), predicted + 2 * classes

    def compute(self, summary: Meetings) -> Any:
        hits, misses, predicted = counts = self.counts(summary).reshape(3, -1)
        actual = hits + misses
        if not counts.any():
            return None
        above, below = type(self).ratio(hits, actual, predicted)
        if self.average == "micro":
            return float(above.sum() / max(below.sum(), 1))
        each = above / np.maximum(below, 1)
        if self.average == "binary":
            return float(each[1]) if below[1] else None
        if self.average == "none":
            return each.tolist()
        if self.average == "weighted":
            return float(np.average(each, weights=actual)) if actual.any() else 0.0
        if summary.multilabel_batches:  # As in scikit-learn, a label that never occurs counts.
            return float(each.mean())
        ignored = () if self.ignore_index is None else (self.ignore_index, self.state.padding)
        occurs = (actual + predicted > 0) & ~np.isin(np.arange(self.num_classes), ignored)
        return float(each[occurs].mean())


class Precision(_Ratio):
    """Of the samples predicted to be of a class, the share that are.

    A class that is among neither targets nor predictions stays out of a macro average; with several
    labels a sample, it counts as 0. Ties and NaN go as in `torch.argmax`. A label that is no class
    raises, on an accelerator at the next read.

    Args:
        num_classes: The number of classes, or of labels.
        average: "macro", "micro", "weighted", "binary", or None for a list by class.
        ignore_index: Targets of this value do not count, nor do those that the loss left out.
            With None, all count.
        class_dim: The dimension of the scores that has the classes. By default it is the
            one that the loss took, and else 1.
        threshold: For one score a target: above this, it predicts 1.
        multilabel: Whether each of the columns of targets (N, C) is a label of 0 or 1. By
            default that is so if there is a threshold and more than 2 classes.
        keys: The context's items that are the predictions and the targets.
        name: The name of the value, in place of "precision".
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.Precision(10))
    """

    default_name = "precision"
    ratio = staticmethod(lambda hits, actual, predicted: (hits, predicted))


class Recall(_Ratio):
    """Of the samples of a class, the share that are predicted to be.

    Args:
        num_classes, average, ignore_index, class_dim, threshold, multilabel, keys, window:
            As for `Precision`.
        name: The name of the value, in place of "recall".

    Example:
        obs = oo.ObserverList(oo.Recall(10))
    """

    default_name = "recall"
    ratio = staticmethod(lambda hits, actual, predicted: (hits, actual))


class F1(_Ratio):
    """The harmonic mean of precision and recall.

    Args:
        num_classes, average, ignore_index, class_dim, threshold, multilabel, keys, window:
            As for `Precision`.
        name: The name of the value, in place of "f1".

    Example:
        obs = oo.ObserverList(oo.F1(10))
    """

    default_name = "f1"
    ratio = staticmethod(lambda hits, actual, predicted: (2 * hits, actual + predicted))


class MeanIoU(_Ratio):
    """Intersection over union, or the Jaccard index.

    Args:
        num_classes, average, ignore_index, class_dim, threshold, multilabel, keys, window:
            As for `Precision`.
        name: The name of the value, in place of "mean_iou".

    Example:
        obs = oo.ObserverList(oo.MeanIoU(10))
    """

    default_name = "mean_iou"
    ratio = staticmethod(lambda hits, actual, predicted: (hits, actual + predicted - hits))
