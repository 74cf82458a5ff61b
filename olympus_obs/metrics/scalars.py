"""Every number that the loop puts in the context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from ..accumulators.by_name import ByName
from ..accumulators.samples import Removable
from ..accumulators.scalars import Statistic, statistic
from ..accumulators.series import Window
from ..observers.batch import BadBatch, Batch
from ..observers.observer import modes_of, traits_of
from .mergeable import IDENTITY, MergeableMetric, check_same, value_name
from .scalar import Scalar

_CONTEXTS_OWN = frozenset({"loss", "predictions", "targets", "batch_size", "tokens", "update"})


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    if isinstance(value, np.ndarray | np.generic):
        return math.prod(value.shape) == 1 and value.dtype.kind in "biuf"
    return isinstance(value, int | float)


class Medians(ByName[Any], Removable):
    """A name stays when its numbers have left the window, and then has no value."""

    def remove(self, other: Self) -> None:
        for name, median in other.items():
            self[name].remove(median)


class Scalars(MergeableMetric[ByName[Statistic]], same_on_ranks=(IDENTITY, "method")):
    """A `Scalar` for every scalar that is recorded.

    It leaves out the context's own keys, such as `loss`, and names that other observers give.

    Args:
        method: "mean", "sum", "min", "max", "median" or "last".
        name: A prefix for the names of the values.
        window: "epoch", "global", or a number of the latest batches that had a scalar.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.Scalars())
        obs.record(loss=loss, kl=kl, reconstruction=error)
    """

    def __init__(self, method: str = "mean", *, name: str = "", window: Window = "epoch") -> None:
        self.method, self._statistic = method, statistic(method, "Scalars")
        super().__init__(name, window=window, optional=True)
        self.state.method = method
        self._prefix = f"{name}_" if name else ""
        # Keys that have had an array, whose one item in a batch of one sample is no scalar.
        self.state.arrays = ()
        self._taken: set[str] = set()
        self._known: set[int] = set()  # The observers whose names are all among those.

    def empty(self) -> ByName[Statistic]:
        return (Medians if self.method == "median" else ByName)(self._statistic)

    def update(self, summary: ByName[Statistic], batch: Batch) -> None:
        keys = []
        for key, value in batch.context.items():
            if key in _CONTEXTS_OWN or key in self.state.arrays or not isinstance(key, str):
                continue
            if _is_scalar(value):
                keys.append(key)
            elif hasattr(value, "shape"):
                self.state.arrays += (key,)
        if not keys:
            raise BadBatch("needs scalars beside the loss, as in record(kl=...).", KeyError)
        for key in keys:
            summary[key].add(batch.number(key), batch.weight_of(key))

    def compute(self, summary: ByName[Statistic]) -> dict[str, Any]:
        if summary.items() and hasattr(self, "observers"):
            self._note_others_names()
        free = ((k, s) for k, s in summary.items() if self._prefix + k not in self._taken)
        return {key: each.result() for key, each in free if key not in self.state.arrays}

    def _note_others_names(self) -> None:
        observers = self.observers
        prefix = f"{observers.name}_" if observers.name else ""
        self._taken.update(name.removeprefix(prefix) for name in observers.run.measured)
        for other in observers:
            if isinstance(other, Scalars) or id(other) in self._known:
                continue
            named = {str(value_name(other))} if isinstance(other, Scalar) else set()
            given = named or (other.value() or {}).keys()
            self._taken.update(given, modes_of(other))
            if named or (given and traits_of(other).slow):
                self._known.add(id(other))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_same(state_dict.get("method", self.method), self.method)
        super().load_state_dict(state_dict)
