"""The accumulator for what cannot be summed up: it keeps every sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from .accumulator import Accumulator
from .stage import Array, Stage, as_numbers, check_shapes, on_host, owned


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
        rows = on_host(as_numbers(rows))
        rows = owned(rows) if isinstance(rows, Tensor) else np.array(rows)
        self._take(rows if rows.ndim else rows.reshape(1))

    def _take(self, rows: Any) -> None:
        if rows.shape[0]:
            if (chunks := self._stage.chunks) and chunks[0].shape[1:] != rows.shape[1:]:
                check_shapes("Samples", chunks[0].shape[1:], rows.shape[1:])
            self._stage.add(rows)

    def result(self, start: int = 0) -> Array | None:
        """The rows from `start` on, as one NumPy array of the caller's own; None if none."""
        return np.array(self._stage.read(start)) if len(self) > start else None

    def merge(self, other: Self) -> None:
        for rows in other._stage.chunks:
            self._take(rows)

    def keeps_samples(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"host": [self._stage.read()] if len(self) else []}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for chunk in state["host"]:
            self._stage.add(chunk)


class Removable(Accumulator):
    """Keeps samples whose order does not matter, and lets some be taken out again.

    They stay in its fields and are noted in `_removed` as well, so both only grow. What one read
    has sorted then serves the next, even as a window moves on.
    """

    _removed: Self | None = None

    def merge(self, other: Self) -> None:
        super().merge(other)
        if other._removed is not None:
            self._note_as_removed(other._removed)

    def remove(self, other: Self) -> None:
        """Undoes `merge(other)`. It may also come before that merge."""
        self._note_as_removed(other)
        if other._removed is not None:
            super().merge(other._removed)

    def _note_as_removed(self, other: Self) -> None:
        if self._removed is None:
            self._removed = type(self)()
        Accumulator.merge(self._removed, other)

    def state_dict(self) -> dict[str, Any]:
        removed = {} if self._removed is None else {"_removed": self._removed.state_dict()}
        return super().state_dict() | removed

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "_removed" in state:
            self._removed = type(self)()  # type: ignore[assignment]
        super().load_state_dict(state)
