"""The mean of any function of the context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..accumulators.scalars import Mean
from ..accumulators.series import Window
from ..observers.batch import Batch
from .mergeable import MergeableMetric
from .options import KEYS, checked_keys
from .shapes import numbers


class Average(MergeableMetric[Mean]):
    """The mean of all the values that `fn` returns. Each of them weighs the same.

    Args:
        name: The name of the value.
        fn: Takes the items `keys` of the context, detached, and returns a tensor, an array, a
            list or a number. For a mean over samples it returns a value for each sample.
        keys: The items of the context that `fn` takes, in order.
        window: "epoch", "global", or a number of the latest batches.
        mode: "min" or "max", if one is better.

    Example:
        oo.Average("confidence", lambda predictions, targets: predictions.softmax(1).amax(1))
    """

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        *,
        keys: Sequence[str] = KEYS,
        window: Window = "epoch",
        mode: str | None = None,
    ) -> None:
        super().__init__(name, window=window, mode=mode)
        if not callable(fn):
            raise TypeError(f"Average: fn must be a function of the context's items, not {fn!r}.")
        self.fn, self.keys = fn, checked_keys("Average", keys)
        self._what = f"the result of the function for {name!r}"

    def empty(self) -> Mean:
        return Mean()

    def update(self, summary: Mean, batch: Batch) -> None:
        with torch.no_grad():
            values = self.fn(*(batch[key] for key in self.keys))
        summary.add(numbers(values, self._what))

    def compute(self, summary: Mean) -> Any:
        return summary.result()
