"""Errors of numbers against numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..hooks.batch import BadBatch, Batch
from ..stats.accumulator import Accumulator, widest_float
from ..stats.moments import Moments
from ..stats.scalars import Mean, Total
from ..stats.series import Series, Window
from .shapes import mismatch, on_host, pair_of, same_shape
from .windowed import Windowed


def _errors_and_targets(batch: Batch) -> tuple[Any, Any]:
    """Both `(M, columns)`, in 64 bits. Only targets of two dimensions have several columns."""
    predictions, targets = pair_of(batch)
    if not same_shape(predictions.shape, targets.shape):
        raise mismatch(predictions, targets, "Give one prediction for each target.")
    columns = targets.shape[1] if targets.ndim == 2 else 1
    predictions, targets = (
        a.to(widest_float(a.device)) if isinstance(a, torch.Tensor) else a.astype(np.float64)
        for a in (on_host(predictions).reshape(-1, columns), on_host(targets).reshape(-1, columns))
    )
    with np.errstate(invalid="ignore"):
        return predictions - targets, targets


class _MeanError(Windowed[Mean]):
    better = "min"
    power: int

    def empty(self) -> Mean:
        return Mean()

    def update(self, batch: Batch, series: Series[Mean]) -> None:
        errors = _errors_and_targets(batch)[0].reshape(-1)
        mean = series.next(batch.clock)
        total = (abs(errors) ** self.power).sum()
        mean.total.add(total if isinstance(total, torch.Tensor) else float(total))
        mean.weight.add(len(errors))

    def compute(self, summary: Mean) -> Any:
        return summary.result()


class MAE(_MeanError):
    """The mean absolute error."""

    power = 1

    def __init__(self, *, name: str = "mae", window: Window = "epoch") -> None:
        super().__init__(name, window)


class MSE(_MeanError):
    """The mean squared error."""

    power = 2

    def __init__(self, *, name: str = "mse", window: Window = "epoch") -> None:
        super().__init__(name, window)


class Fit(Accumulator):
    __slots__ = ("squared_errors", "targets")

    def __init__(self) -> None:
        self.squared_errors = Total()
        self.targets = Moments()


class R2(Windowed[Fit]):
    """The share of the targets' variance that is explained; for `(N, D)`, the columns' mean."""

    better = "max"

    def __init__(self, *, name: str = "r2", window: Window = "epoch") -> None:
        super().__init__(name, window)
        self.state.columns = None

    def empty(self) -> Fit:
        return Fit()

    def update(self, batch: Batch, series: Series[Fit]) -> None:
        errors, targets = _errors_and_targets(batch)
        if self.state.columns not in (None, columns := targets.shape[1]):
            raise BadBatch(
                f"got {columns} outputs a sample, after {self.state.columns} before. "
                "Flatten predictions and targets of varying length."
            )
        if len(targets):
            self.state.columns = columns
            fit = series.next(batch.clock)
            fit.squared_errors.add((errors * errors).sum(0))
            fit.targets.add(targets)

    def compute(self, summary: Fit) -> Any:
        moments = summary.targets.read()
        if not moments or not (varies := moments[2] != 0).any():
            return None
        errors = summary.squared_errors.read()
        # As in scikit-learn, a constant column among others scores 1 if it is met, and else 0.
        each = np.where(varies, 1 - errors / np.where(varies, moments[2], 1), errors == 0)
        return float(each.mean())
