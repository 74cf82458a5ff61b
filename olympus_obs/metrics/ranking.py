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
from ..problems import warn
from .labels import check_classes, counted_among, raise_faults, screened
from .mergeable import IDENTITY, MergeableMetric, series_of
from .options import KEYS, checked_type
from .shapes import Pair, Reading, as_tensor, pair_of, where

_IGNORED, _FAULTY = -1, -2
_ROUNDING = 1e-3
# Beyond so many scores, a step row has the average precision once this share of the window is new.
_MANY_SCORES, _NEW_SHARE = 100_000, 1 / 64

_ARGS = """

    One score a target is binary. Scores `(N, C, ...)` rank each class against the rest.

    Args:
        average: "macro", "weighted", "micro", or None for a list by class.
        ignore_index: Targets of this value do not count.
        class_dim: The dimension of the scores that has the classes.
        softmax: Whether to turn scores for several classes into probabilities first. By default
            they are ranked as given, with a warning if they look like logits.
        multilabel: Whether each of the columns of targets `(N, C)` is a label of 0 or 1. By
            default all are ranked together, with a warning.
        keys: The context's items that are the predictions and the targets.
        name: The name of the value, in place of "{name}".
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.{cls}(softmax=True))
    """


class Scored(Removable):
    """Scores `(M, C)`, and targets `(M,)` or, for several labels, `(M, C)`."""

    def __init__(self) -> None:
        self.scores = Samples()
        self.targets = Samples()
        # What earlier reads have sorted, so that a read pays only for the rows since.
        self._ranked: list[Ranked] = []
        self._rows = self._faults = 0

    def ranked(self, pooled: bool, see: Callable[[Array], None]) -> tuple[list[Ranked], int]:
        """Each column, or all as one if `pooled`; and the number of faulty targets."""
        for part, sign in ((self, 1), (self._removed, -1)):
            if part is not None and (rows := part._unread()) is not None:
                self._faults += sign * int(np.count_nonzero(rows[1] == _FAULTY))
                self._rank(*rows, sign, pooled, see)
        return self._ranked, self._faults

    def size(self) -> int:
        return len(self.scores) - (0 if self._removed is None else len(self._removed.scores))

    def _unread(self) -> tuple[Array, Array] | None:
        scores, targets = self.scores.result(self._rows), self.targets.result(self._rows)
        self._rows = len(self.scores)
        return None if scores is None or targets is None else (scores, targets)

    def _rank(
        self, scores: Array, targets: Array, sign: int, pooled: bool, see: Callable[[Array], None]
    ) -> None:
        columns = scores.shape[1]
        if not self._ranked:
            self._ranked = [Ranked() for _ in range(1 if pooled else columns)]
        if targets.ndim == 1 and (ignored := targets == _IGNORED).any():
            scores, targets = scores[~ignored], targets[~ignored]
        if targets.ndim == 1 and columns > 1:
            see(scores)
        for column in range(columns):
            own = scores[:, column]
            if targets.ndim == 1:
                positive = targets == (column if columns > 1 else 1)
            else:
                kept = targets[:, column] != _IGNORED
                own, positive = own[kept], targets[kept, column] == 1
            self._ranked[0 if pooled else column].change(own, positive, sign)


class _Ranking(
    MergeableMetric[Scored],
    slow=True,
    same_on_ranks=(IDENTITY, "average", "softmax", "multilabel", "_reading"),
):
    default_name: ClassVar[str]
    area: ClassVar[Callable[[Ranked], float]]

    def __init__(
        self,
        *,
        average: str | None = "macro",
        ignore_index: int | None = -100,
        class_dim: int = 1,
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
        self._reading = Reading(keys, class_dim, ignore_index).checked(self)
        _, self.class_dim, self.ignore_index, _ = self._reading
        self._may_warn = softmax is None
        mode = None if self.average == "none" else "max"
        super().__init__(name or self.default_name, window=window, mode=mode)
        self.state.columns = None

    def empty(self) -> Scored:
        return Scored()

    def update(self, summary: Scored, batch: Batch) -> None:
        scores, targets = map(on_host, self._rows_of(pair_of(batch, self._reading)))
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
        unsaid = self.multilabel is None and self.state.columns is None
        if unsaid and len(shape) == 2 and shape[1] > 1:
            warn(
                f"{type(self).__name__} ranks all of the {shape} scores together. If you mean "
                "that, pass multilabel=False. For classes, give targets of shape (N,); for a "
                "multi-label mean, pass multilabel=True."
            )
        return pair.predictions.reshape(-1, 1), pair.targets.reshape(-1)

    def _warn_of_logits(self, scores: Array) -> None:
        # This waits for a read, since a look at the values on a device would stall it.
        are_logits = self._may_warn and (scores > _ROUNDING).any()
        if are_logits and ((scores < -_ROUNDING) | (scores > 1 + _ROUNDING)).any():
            self._may_warn = False
            warn(
                f"{type(self).__name__} got scores for several classes that are neither "
                "probabilities nor their logs, and ranks them as given. For logits, pass "
                "softmax=True. To rank them as they are, pass softmax=False."
            )

    def compute(self, summary: Scored) -> Any:
        columns, faults = summary.ranked(self.average == "micro", self._warn_of_logits)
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
    __doc__ = "The chance that a positive outscores a negative, with a tie as half." + _ARGS.format(
        name="auroc", cls="AUROC"
    )
    default_name = "auroc"
    area = Ranked.auroc


class AveragePrecision(_Ranking):
    __doc__ = "The mean precision, with each positive's score as the threshold." + _ARGS.format(
        name="average_precision", cls="AveragePrecision"
    )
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
