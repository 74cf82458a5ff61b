"""The accumulator for what cannot be summed up: it keeps every sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from .accumulator import Accumulator
from .stage import Array, Stage, on_host, owned


class Samples(Accumulator):
    """Keeps a copy of every row that it is given, for a value that needs them all at once.

    Example:
        errors = Samples()
        errors.add(torch.tensor([0.5, 2.0]))
        numpy.quantile(errors.result(), 0.9)
    """

    def __init__(self) -> None:
        self._stage = Stage()

    def __len__(self) -> int:
        return self._stage.rows

    def add(self, rows: Any) -> None:
        """`rows` is a tensor or an array with the samples in its first dimension, or a number."""
        rows = on_host(rows)
        rows = owned(rows) if isinstance(rows, Tensor) else np.array(rows)
        self._stage.add(rows if rows.ndim else rows.reshape(1))

    def result(self, start: int = 0) -> Array | None:
        """The rows from `start` on, as one NumPy array of the caller's own; None if none."""
        return np.array(self._stage.read(start)) if len(self) > start else None

    def merge(self, other: Self) -> None:
        self._stage.extend(other._stage)

    def keeps_samples(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"host": [self._stage.read()] if len(self) else []}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for chunk in state["host"]:
            self._stage.add(chunk)
