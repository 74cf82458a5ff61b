"""The scores of positives and of negatives, kept sorted as they come."""

from __future__ import annotations

import math

import numpy as np

from .stage import Array

_GROWTH, _SHORT = 4, 4096


class Ranked:
    """Each side is a few sorted runs of very different lengths, so new scores cost little."""

    def __init__(self) -> None:
        self._positives: list[Array] = []
        self._negatives: list[Array] = []
        self.positives = self.negatives = 0
        self._has_nan = False
        self._wins = 0  # Twice the pairs in which the positive is higher, and once the ties.

    def add(self, scores: Array, positive: Array) -> None:
        positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
        self._has_nan = self._has_nan or bool(np.isnan(scores).any())
        self._wins += 2 * len(negatives) * self.positives - _wins(negatives, self._positives)
        _insert(negatives, self._negatives)
        self._wins += _wins(positives, self._negatives)
        _insert(positives, self._positives)
        self.positives += len(positives)
        self.negatives += len(negatives)

    def auroc(self) -> float:
        return math.nan if self._has_nan else self._wins / (2 * self.positives * self.negatives)

    def average_precision(self) -> float:
        if self._has_nan:
            return math.nan
        for runs in (self._positives, self._negatives):
            runs[:] = [_merged(runs)]
        (positives,), (negatives,) = self._positives, self._negatives
        true = len(positives) - np.searchsorted(positives, positives)
        false = len(negatives) - np.searchsorted(negatives, positives)
        return float(np.mean(true / (true + false)))


def _wins(scores: Array, runs: list[Array]) -> int:
    wins = 0
    for run in filter(len, runs):
        below = run.searchsorted(scores)
        tied = run.take(below, mode="clip") == scores  # Only these need a second search.
        wins += 2 * int(below.sum())
        wins += int((run.searchsorted(scores[tied], "right") - below[tied]).sum())
    return wins


def _insert(run: Array, runs: list[Array]) -> None:
    runs.append(run)
    while len(runs) > 1 and len(runs[-2]) <= max(_GROWTH * len(runs[-1]), _SHORT):
        runs[-2:] = [_merged(runs[-2:])]


def _merged(runs: list[Array]) -> Array:
    # A stable sort finds the sorted stretches, and merges them in linear time.
    return runs[0] if len(runs) == 1 else np.sort(np.concatenate(runs), kind="stable")
