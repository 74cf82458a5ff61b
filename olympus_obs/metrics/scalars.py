"""Any numbers that the loop puts in the context, or that a function gets from it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from ..accumulators.accumulator import ByName
from ..accumulators.samples import Removable
from ..accumulators.scalars import Mean, Statistic, statistic
from ..accumulators.series import Window
from ..observers.batch import BadBatch, Batch
from ..observers.observer import modes_of, traits_of
from .mergeable import IDENTITY, MergeableMetric, check_same, value_name
from .options import KEYS, checked_keys, checked_type
from .shapes import numbers

_CONTEXTS_OWN = frozenset({"loss", "predictions", "targets", "batch_size", "tokens", "update"})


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

    A tensor of one item counts as a scalar, until its key has been recorded with another length.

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
    A name that had no number in an epoch, or since a log's last row, has no value there.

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
        self.state.has_had, self._goes_by_epoch = False, window == "epoch"
        self._taken: set[str] = set()
        self._known: set[int] = set()  # The observers whose names are all among those.

    def empty(self) -> ByName[Statistic]:
        return (Medians if self.method == "median" else ByName)(self._statistic)

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        # Many loops record no other scalar. One such batch is enough for the warning about that.
        if step == 1 or self.state.has_had or not _CONTEXTS_OWN.issuperset(context or ()):
            super().on_end_batch(task, step, input, context)

    def update(self, summary: ByName[Statistic], batch: Batch) -> None:
        found: dict[str, Any] = {}
        arrays = self.state.arrays
        for key, value in batch.context.items():
            if key in _CONTEXTS_OWN or key in arrays or not isinstance(key, str):
                continue
            if type(value) is float:
                found[key] = value
            elif _is_scalar(value):
                found[key] = batch.number(key)
            elif hasattr(value, "shape"):
                self.state.arrays += (key,)
        if not found and self._goes_by_epoch and batch.clock.has_epochs and self.state.has_had:
            return
        if not found:
            raise BadBatch("needs scalars beside the loss, as in record(kl=...).", KeyError)
        self.state.has_had = True
        weight, parts = batch.weight_of(""), summary.parts
        own = getattr(batch.context, "weights", None) or {}
        for key, number in found.items():
            (parts[key] if key in parts else summary[key]).add(number, own.get(key, weight))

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
            if named or given == {value_name(other)} or (given and traits_of(other).slow):
                self._known.add(id(other))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_same(state_dict.get("method", self.method), self.method)
        super().load_state_dict(state_dict)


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
