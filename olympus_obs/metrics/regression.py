"""Errors of numbers against numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..accumulators.accumulator import Accumulator
from ..accumulators.scalars import Mean, Moments, Total, widened
from ..accumulators.series import Window
from ..observers.batch import BadBatch, Batch
from .mergeable import MergeableMetric
from .options import KEYS
from .shapes import Pairing, pair_of


def _errors_and_targets(batch: Batch, pairing: Pairing) -> tuple[Any, Any]:
    """Both `(M, columns)`, in 64 bits. Only targets of two dimensions have several columns."""
    pair = pair_of(batch, pairing)
    if not pair.is_elementwise():
        raise pair.mismatch("Give one prediction for each target, or name others with keys=.")
    columns = pair.targets.shape[1] if pair.targets.ndim == 2 else 1
    predictions, targets = (widened(each).reshape(-1, columns) for each in pair[:2])
    with np.errstate(invalid="ignore"):
        return predictions - targets, targets


class _MeanError(MergeableMetric[Mean]):
    power: int

    def __init__(self, keys: Sequence[str], name: str, window: Window) -> None:
        super().__init__(name, window=window, mode="min")
        self._pairing = Pairing(keys).checked(self)

    def empty(self) -> Mean:
        return Mean()

    def update(self, summary: Mean, batch: Batch) -> None:
        summary.add(abs(_errors_and_targets(batch, self._pairing)[0]) ** self.power)

    def compute(self, summary: Mean) -> Any:
        return summary.result()


class MAE(_MeanError):
    """The mean absolute error.

    Args:
        keys: The context's items that are the predictions and the targets.
        name: The name of the value.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.MAE(keys=("depth", "true_depth"), name="depth_error"))
    """

    power = 1

    def __init__(
        self, *, keys: Sequence[str] = KEYS, name: str = "mae", window: Window = "epoch"
    ) -> None:
        super().__init__(keys, name, window)


class MSE(_MeanError):
    """The mean squared error.

    Args:
        keys: The context's items that are the predictions and the targets.
        name: The name of the value.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.MSE())
    """

    power = 2

    def __init__(
        self, *, keys: Sequence[str] = KEYS, name: str = "mse", window: Window = "epoch"
    ) -> None:
        super().__init__(keys, name, window)


class Fit(Accumulator):
    def __init__(self) -> None:
        self.squared_errors = Total()
        self.targets = Moments()


class R2(MergeableMetric[Fit]):
    """The share of the targets' variance that is explained; for `(N, D)`, the columns' mean.

    Args:
        keys: The context's items that are the predictions and the targets.
        name: The name of the value.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.R2())
    """

    def __init__(
        self, *, keys: Sequence[str] = KEYS, name: str = "r2", window: Window = "epoch"
    ) -> None:
        super().__init__(name, window=window, mode="max")
        self._pairing = Pairing(keys).checked(self)
        self.state.columns = None

    def empty(self) -> Fit:
        return Fit()

    def update(self, summary: Fit, batch: Batch) -> bool:
        errors, targets = _errors_and_targets(batch, self._pairing)
        if self.state.columns not in (None, columns := targets.shape[1]):
            raise BadBatch(
                f"got {columns} outputs a sample, after {self.state.columns} before. "
                "Flatten predictions and targets of varying length."
            )
        if len(targets):
            self.state.columns = columns
            summary.squared_errors.add((errors * errors).sum(0))
            summary.targets.add(targets)
        return len(targets) > 0

    def compute(self, summary: Fit) -> Any:
        moments = summary.targets.read()
        if not moments or not (varies := moments[2] != 0).any():
            return None
        errors = summary.squared_errors.read()
        # As in scikit-learn, a constant column among others scores 1 if it is met, and else 0.
        each = np.where(varies, 1 - errors / np.where(varies, moments[2], 1), errors == 0)
        return float(each.mean())
