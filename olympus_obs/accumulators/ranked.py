"""The scores of positives and of negatives, kept sorted as they come and go."""

from __future__ import annotations

import math

import numpy as np

from .stage import Array

_GROWTH, _SHORT = 32, 8192


class _Side:
    """A few sorted runs of very different lengths, so that new scores cost little."""

    def __init__(self) -> None:
        self._runs: dict[int, list[Array]] = {1: [], -1: []}  # The added, and the removed.
        self.count = 0

    def change(self, run: Array, sign: int) -> None:
        self.count += sign * len(run)
        runs = self._runs[sign]
        runs.append(run)
        while len(runs) > 1 and len(runs[-2]) <= max(_GROWTH * len(runs[-1]), _SHORT):
            runs[-2:] = [_merged(runs[-2:])]
        if sign < 0 and len(runs[0]) * _GROWTH > max(self.count, _SHORT):
            self.whole()  # Fewer and shorter runs are quicker to search.

    def losses(self, scores: Array) -> int:
        """Twice the pairs in which one of `scores` is the higher, and once the ties."""
        return sum(sign * _wins(scores, run) for sign, runs in self._runs.items() for run in runs)

    def whole(self) -> Array:
        scores = _merged(self._runs[1])
        if self._runs[-1]:
            gone = _merged(self._runs[-1])
            among_equals = np.arange(len(gone)) - gone.searchsorted(gone)
            scores = np.delete(scores, scores.searchsorted(gone) + among_equals)
        self._runs = {1: [scores], -1: []}
        return scores


class Ranked:
    def __init__(self) -> None:
        self._positives, self._negatives = _Side(), _Side()
        self.positives = self.negatives = 0
        self._wins = 0  # Twice the pairs in which the positive is higher, and once the ties.

    def change(self, scores: Array, positive: Array, sign: int) -> None:
        """Adds the scores if `sign` is 1, and takes them out again if it is -1."""
        positives, negatives = scores[positive], scores[~positive]
        self.positives += sign * len(positives)
        self.negatives += sign * len(negatives)
        positives, negatives = _ordered(positives), _ordered(negatives)
        pairs = len(negatives) * self._positives.count
        self._wins += sign * (2 * pairs - self._positives.losses(negatives))
        self._negatives.change(negatives, sign)
        self._wins += sign * self._negatives.losses(positives)
        self._positives.change(positives, sign)

    def _has_nan(self) -> bool:
        return self.positives + self.negatives > self._positives.count + self._negatives.count

    def auroc(self) -> float:
        return math.nan if self._has_nan() else self._wins / (2 * self.positives * self.negatives)

    def average_precision(self) -> float:
        if self._has_nan():
            return math.nan
        positives, negatives = self._positives.whole(), self._negatives.whole()
        true = len(positives) - positives.searchsorted(positives)
        false = len(negatives) - negatives.searchsorted(positives)
        return float(np.mean(true / (true + false)))


def _ordered(scores: Array) -> Array:
    """Sorted, and without the NaNs, which a sort puts last."""
    scores = np.sort(scores)
    return scores[scores == scores] if len(scores) and scores[-1] != scores[-1] else scores


def _wins(scores: Array, run: Array) -> int:
    if not len(run):
        return 0
    below = run.searchsorted(scores)
    tied = run.take(below, mode="clip") == scores  # Only these need a second search.
    wins = 2 * int(np.add.reduce(below))
    if np.count_nonzero(tied):
        wins += int((run.searchsorted(scores[tied], "right") - below[tied]).sum())
    return wins


def _merged(runs: list[Array]) -> Array:
    # A stable sort finds the sorted stretches, and merges them in linear time.
    return runs[0] if len(runs) == 1 else np.sort(np.concatenate(runs), kind="stable")
