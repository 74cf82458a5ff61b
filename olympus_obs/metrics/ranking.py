"""How well scores rank the targets. Exact, so every score is kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ..accumulators.ranked import Ranked
from ..accumulators.samples import Removable, Samples
from ..accumulators.series import Window
from ..accumulators.stage import Array, on_host, widest_float
from ..observers.batch import BadBatch, Batch
from ..observers.schedule import checked_choice
from .labels import check_classes, counted_among, raise_faults, screened
from .mergeable import IDENTITY, MergeableMetric, series_of
from .options import KEYS, checked_type
from .shapes import Pair, Pairing, as_tensor, pair_of, where

_IGNORED, _FAULTY = -1, -2
_ROUNDING = 1e-3
# Beyond so many scores, a step row has the average precision once this share of the window is new.
_MANY_SCORES, _NEW_SHARE = 100_000, 1 / 64


class Scored(Removable):
    """Scores `(M, C)`, and targets `(M,)` or, for several labels, `(M, C)`."""

    def __init__(self) -> None:
        self.scores = Samples()
        self.targets = Samples()
        # What earlier reads have sorted, so that a read pays only for the rows since.
        self._ranked: list[Ranked] = []
        self._rows = self._faults = 0
        self._are_logits = False

    def ranked(self, pooled: bool, may_be_logits: bool) -> tuple[list[Ranked], int]:
        """Each column, or all as one if `pooled`; and the number of faulty targets.

        Logits are told from probabilities here, since a look at each batch would stall a device,
        and a small batch of logits can look like probabilities.
        """
        for part, sign in ((self, 1), (self._removed, -1)):
            if part is None or (rows := part._unread()) is None:
                continue
            scores, targets = rows
            self._faults += sign * int(np.count_nonzero(targets == _FAULTY))
            if targets.ndim == 1 and (ignored := targets == _IGNORED).any():
                scores, targets = scores[~ignored], targets[~ignored]
            if self._are_logits:
                scores = torch.from_numpy(scores).double().softmax(1).numpy()
            elif may_be_logits and targets.ndim == 1 < scores.shape[1] and _are_logits(scores):
                self._are_logits, self._ranked, self._faults = True, [], 0
                self._rows = (self._removed or self)._rows = 0
                return self.ranked(pooled, True)
            self._rank(scores, targets, sign, pooled)
        return self._ranked, self._faults

    def size(self) -> int:
        return len(self.scores) - (0 if self._removed is None else len(self._removed.scores))

    def _unread(self) -> tuple[Array, Array] | None:
        scores, targets = self.scores.result(self._rows), self.targets.result(self._rows)
        self._rows = len(self.scores)
        return None if scores is None or targets is None else (scores, targets)

    def _rank(self, scores: Array, targets: Array, sign: int, pooled: bool) -> None:
        columns = scores.shape[1]
        if not self._ranked:
            self._ranked = [Ranked() for _ in range(1 if pooled else columns)]
        for column in range(columns):
            own = scores[:, column]
            if targets.ndim == 1:
                positive = targets == (column if columns > 1 else 1)
            else:
                kept = targets[:, column] != _IGNORED
                own, positive = own[kept], targets[kept, column] == 1
            self._ranked[0 if pooled else column].change(own, positive, sign)


def _are_logits(scores: Array) -> bool:
    return bool(((scores < -_ROUNDING) | (scores > 1 + _ROUNDING)).any())


class _Ranking(
    MergeableMetric[Scored],
    slow=True,
    same_on_ranks=(IDENTITY, "average", "softmax", "multilabel", "_pairing"),
):
    default_name: ClassVar[str]
    area: ClassVar[Callable[[Ranked], float]]

    _follows_the_loss = True

    def __init__(
        self,
        *,
        average: str | None = "macro",
        ignore_index: int | None = -100,
        class_dim: int | None = None,
        softmax: bool | None = None,
        multilabel: bool | None = None,
        keys: Sequence[str] = KEYS,
        name: str | None = None,
        window: Window = "epoch",
    ) -> None:
        owner, choices = type(self).__name__, ("macro", "weighted", "micro", "none", None)
        self.average = checked_choice(owner, "average", average, choices) or "none"
        self.softmax = checked_type(owner, "softmax", softmax, bool, optional=True)
        self.multilabel = checked_type(owner, "multilabel", multilabel, bool, optional=True)
        if softmax and multilabel:
            raise ValueError(f"{owner}: softmax=True is for one class a sample, not multilabel.")
        self._pairing = Pairing(keys, class_dim, ignore_index).checked(self)
        _, self.class_dim, self.ignore_index, _ = self._pairing
        mode = None if self.average == "none" else "max"
        super().__init__(name or self.default_name, window=window, mode=mode)
        self.state.columns = None

    def empty(self) -> Scored:
        return Scored()

    def update(self, summary: Scored, batch: Batch) -> None:
        scores, targets = map(on_host, self._rows_of(pair_of(batch, self._pairing)))
        columns = scores.shape[1]
        if self.state.columns not in (None, columns):
            raise BadBatch(f"got {columns} scores a sample, after {self.state.columns} before.")
        classes, counted = self._classes(columns), counted_among(targets, self.ignore_index)
        check_classes(targets, classes, "target", counted)
        if isinstance(scores, torch.Tensor):
            targets, faulty = screened(targets, classes, counted)
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
            targets = where(faulty, _FAULTY, where(counted, targets, _IGNORED)).int()
        else:
            targets = where(counted, targets.astype(np.int32), _IGNORED)
        self.state.columns = columns
        summary.scores.add(scores)
        summary.targets.add(targets)

    def _classes(self, columns: int) -> int:
        return 2 if self.multilabel else max(columns, 2)

    def _rows_of(self, pair: Pair) -> tuple[Any, Any]:
        if self.multilabel:
            return pair.label_columns()
        if not pair.is_elementwise():
            scores = pair.class_scores()
            scores = scores.reshape(-1, scores.shape[-1])
            if self.softmax:
                scores = as_tensor(scores)  # In 32 bits, confident scores would all tie at 1.
                scores = scores.softmax(1, dtype=widest_float(scores.device))
            return scores, pair.targets.reshape(-1)
        shape = tuple(pair.predictions.shape)
        if self.multilabel is None and len(shape) == 2 and shape[1] > 1:
            raise BadBatch(
                f"got scores and targets of shape {shape}. If each column is a label, pass "
                "multilabel=True. To rank all scores together, pass multilabel=False. For classes, "
                "give targets of shape (N,)."
            )
        return pair.predictions.reshape(-1, 1), pair.targets.reshape(-1)

    def compute(self, summary: Scored) -> Any:
        columns, faults = summary.ranked(self.average == "micro", self.softmax is None)
        raise_faults(self, faults, self._classes(self.state.columns or len(columns)))
        area = type(self).area
        defined = {c: area(c) for c in columns if c.positives and c.negatives}
        if not defined:
            return None
        if self.average == "none" and (len(columns) > 1 or self.multilabel):
            return [defined.get(column, math.nan) for column in columns]
        weights = [c.positives if self.average == "weighted" else 1 for c in defined]
        return sum(w * a for w, a in zip(weights, defined.values(), strict=True)) / sum(weights)


class AUROC(_Ranking):
    """The chance that a positive outscores a negative, with a tie as half.

    One score a target is binary. Scores `(N, C, ...)` rank each class against the rest.

    A class that lacks positives or negatives is left out. Scores `(N, 2)` give the mean over both
    classes; for the positive class alone, as scikit-learn reports it, give one score a sample.

    Args:
        average: "macro", "weighted", "micro", or None for a list by class.
        ignore_index: Targets of this value do not count, nor do those that the loss left out.
            With None, all count.
        class_dim: The dimension of the scores that has the classes. By default it is the
            one that the loss took, and else 1.
        softmax: Whether to turn scores for several classes into probabilities first. By default
            that is done unless all scores in the window lie between 0 and 1.
        multilabel: Whether each of the columns of targets `(N, C)` is a label of 0 or 1. If
            False, all are ranked together. Such targets need one or the other.
        keys: The context's items that are the predictions and the targets.
        name: The name of the value, in place of "auroc".
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.AUROC())
    """

    default_name = "auroc"
    area = Ranked.auroc


class AveragePrecision(_Ranking):
    """The mean precision, with each positive's score as the threshold.

    Args:
        average, ignore_index, class_dim, softmax, multilabel, keys, window: As for `AUROC`.
        name: The name of the value, in place of "average_precision".

    Example:
        obs = oo.ObserverList(oo.AveragePrecision())
    """

    default_name = "average_precision"
    area = Ranked.average_precision

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        """The `reader` of `task` gets a long window's value only once enough of it is new.

        Each new score changes every term of the sum, so a value in each row would be quadratic.
        """
        series, clock = series_of(self), self.observers.clock
        if series.window != "epoch" and clock.global_step != clock.max_steps:
            read_at = vars(self.state).setdefault("read_at", {})
            batches = min(clock.position, series.span or clock.position)
            scores = series.current().size() * (self.state.columns or 0)
            is_soon = clock.position - read_at.get(reader, 0) < _NEW_SHARE * batches
            if is_soon and scores > _MANY_SCORES:
                return {}
            read_at[reader] = clock.position
        return super().on_read_interval(task, reader)
