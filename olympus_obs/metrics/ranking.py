"""How well scores rank the targets. Exact, so every score is kept."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
import torch

from ..hooks.batch import BadBatch, Batch
from ..hooks.schedule import checked_choice
from ..problems import warn
from ..stats.accumulator import Accumulator, Array
from ..stats.samples import Samples
from ..stats.series import Series, Window
from .labels import counted_among, raise_faults, screened
from .shapes import on_host, pair_of, same_shape, scores_by_row
from .windowed import Windowed

_IGNORED, _FAULTY = -1, -2


class Scored(Accumulator):
    __slots__ = ("scores", "targets")

    def __init__(self) -> None:
        self.scores = Samples()
        self.targets = Samples()


class _Ranking(
    Windowed[Scored], slow=True, same_on_ranks=("label", "window", "average", "ignore_index")
):
    """One score a target is binary. Scores `(N, C, ...)` are one against the rest, as given."""

    default_name: ClassVar[str]
    better = "max"

    def __init__(
        self,
        *,
        average: str | None = "macro",
        ignore_index: int | None = -100,
        class_dim: int = 1,
        name: str | None = None,
        window: Window = "epoch",
    ) -> None:
        choices = ("macro", "weighted", "none", None)
        self.average = checked_choice(type(self).__name__, "average", average, choices) or "none"
        self.ignore_index, self.class_dim = ignore_index, class_dim
        super().__init__(name or self.default_name, window)
        self.state.columns = None

    def area(self, positives: Array, negatives: Array) -> float:
        """From the sorted scores of each, of which neither is empty."""
        raise NotImplementedError

    def empty(self) -> Scored:
        return Scored()

    def update(self, batch: Batch, series: Series[Scored]) -> None:
        scores, targets = pair_of(batch)
        if same_shape(scores.shape, targets.shape):
            if self.state.columns is None and scores.ndim == 2 and scores.shape[1] > 1:
                warn(
                    f"{self.name()} ranks all of the {tuple(scores.shape)} scores together. If "
                    "you mean that, flatten them. For classes, give targets of shape (N,); for a "
                    "mean over several labels, Wrap a multi-label metric."
                )
            scores, targets = on_host(scores).reshape(-1, 1), on_host(targets).reshape(-1)
        else:
            scores, targets = scores_by_row(batch, self.class_dim)
        columns = scores.shape[1]
        if self.state.columns not in (None, columns):
            raise BadBatch(f"got {columns} scores a sample, after {self.state.columns} before.")
        counted = counted_among(targets, self.ignore_index)
        targets, faulty = screened(targets, max(columns, 2), counted, "target")
        if isinstance(scores, torch.Tensor):
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32), copy=True)
            targets = targets.masked_fill(~counted, _IGNORED).masked_fill(faulty, _FAULTY).int()
        else:
            scores, targets = scores.copy(), np.where(counted, targets, _IGNORED).astype(np.int32)
        self.state.columns = columns
        scored = series.next(batch.clock)
        scored.scores.add(scores)
        scored.targets.add(targets)

    def modes(self) -> dict[str, str]:
        return {} if self.average == "none" else super().modes()

    def compute(self, summary: Scored) -> Any:
        scores, targets = summary.scores.joined(), summary.targets.joined()
        if scores is None or targets is None:
            return None
        columns = scores.shape[1]
        raise_faults(self, int(np.count_nonzero(targets == _FAULTY)), max(columns, 2))
        if (ignored := targets == _IGNORED).any():
            scores, targets = scores[~ignored], targets[~ignored]
        if columns == 1:
            return self._against_the_rest(scores[:, 0], targets == 1)
        areas = [self._against_the_rest(scores[:, c], targets == c) for c in range(columns)]
        defined = {c: area for c, area in enumerate(areas) if area is not None}
        if not defined:
            return None
        if self.average == "none":
            return [defined.get(c, math.nan) for c in range(columns)]
        weights = np.bincount(targets)[list(defined)] if self.average == "weighted" else None
        return float(np.average(list(defined.values()), weights=weights))

    def _against_the_rest(self, scores: Array, positive: Array) -> float | None:
        positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
        if not len(positives) or not len(negatives):
            return None
        if np.isnan(positives[-1]) or np.isnan(negatives[-1]):
            return math.nan
        return self.area(positives, negatives)


class AUROC(_Ranking):
    """The chance that a positive outscores a negative, with a tie as half."""

    default_name = "auroc"

    def area(self, positives: Array, negatives: Array) -> float:
        below = int(np.searchsorted(negatives, positives, "left").sum())
        not_above = int(np.searchsorted(negatives, positives, "right").sum())
        return (below + not_above) / (2 * len(positives) * len(negatives))


class AveragePrecision(_Ranking):
    """The mean, over the positives, of the precision with that score as the threshold."""

    default_name = "average_precision"

    def area(self, positives: Array, negatives: Array) -> float:
        true = len(positives) - np.searchsorted(positives, positives)
        false = len(negatives) - np.searchsorted(negatives, positives)
        return float(np.mean(true / (true + false)))
