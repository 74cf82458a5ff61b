"""Any number that the loop puts in the context."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from ..accumulators.by_name import ByName
from ..accumulators.scalars import Mean, Statistic, statistic
from ..accumulators.series import Window
from ..observers.batch import BadBatch, Batch
from .mergeable import IDENTITY, MergeableMetric, check_same
from .options import checked_type
from .shapes import numbers


class ItemMean(Mean):
    """A mean of scalars, which weigh what their batches do, and of lists, whose items weigh 1.

    A tensor of one item may be either. Both means of those are kept until the matter is settled.
    """

    def __init__(self) -> None:
        super().__init__()
        self.vectors = ByName(Mean)
        self.lists = 0

    def result(self) -> float | None:
        vectors = self.vectors.get("by item" if self.lists else "by batch")
        if vectors is None:
            return super().result()
        whole = Mean()
        whole.merge(self)
        whole.merge(vectors)
        return whole.result()


class Scalar(MergeableMetric[Statistic], same_on_ranks=(IDENTITY, "key", "method")):
    """The mean, sum, min, max, median or last of `context[key]`.

    That is a scalar, which weighs what its batch does; or a list or 1-D tensor, whose items each
    weigh 1. Batches without it are passed over, as a gradient's norm exists only at updates.

    Args:
        key: The item of the context.
        method: "mean", "sum", "min", "max", "median" or "last".
        window: "epoch", "global", or a number of the latest batches that had the item.
        name: The name of the value, in place of `key`.

    Example:
        obs = oo.ObserverList(oo.Scalar("kl"), oo.Scalar("returns", "max", name="best_return"))
    """

    def __init__(
        self, key: str, method: str = "mean", window: Window = "epoch", *, name: str | None = None
    ) -> None:
        checked_type("Scalar", "key", key, str)
        self.key, self.method = key, method
        self._statistic = ItemMean if method == "mean" else statistic(method, "Scalar")
        super().__init__(name or key, window=window, optional=True)
        self.state.seen, self.state.method = "scalars", method

    def empty(self) -> Statistic:
        return self._statistic()

    def update(self, summary: Statistic, batch: Batch) -> bool:
        key, given = self.key, batch.context.get(self.key)
        is_list = isinstance(given, list | tuple | deque)
        if not is_list and getattr(given, "ndim", 0) != 1:
            summary.add(batch.number(key), batch.weight_of(key))
            return True
        if (
            items := numbers(list(given) if is_list else given, repr(key))
        ).ndim != 1 and items.shape[1:] != (1,):
            raise BadBatch(
                f"needs {key!r} to be a flat list, but it has shape {tuple(items.shape)}."
            )
        if is_list or len(items) != 1:
            self.state.seen = "lists"
        if not isinstance(summary, ItemMean):
            summary.add(items)
        elif len(items):
            summary.vectors["by item"].add(items)
            if self.state.seen == "lists":
                summary.lists += 1
            else:
                summary.vectors["by batch"].add(items, batch.weight_of(key))
        return len(items) > 0

    def compute(self, summary: Statistic) -> Any:
        return summary.result()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_same(state_dict.get("method", self.method), self.method)
        super().load_state_dict(state_dict)
