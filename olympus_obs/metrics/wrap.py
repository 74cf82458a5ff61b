"""Metrics of torchmetrics and torcheval as observers.

The wrapped metric does the arithmetic, but its state is held here, in parts: one for each rank,
or each batch of a moving window. So no `compute` of theirs ever starts a collective.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ..accumulators.accumulator import Accumulator
from ..accumulators.series import Window
from ..observers.batch import Batch, accelerator_of
from ..packing import pack, plain
from ..problems import warn
from .mergeable import MergeableMetric
from .options import KEYS, checked_keys

# For each metric inside the wrapped one, its state by name.
Part = list[dict[str, Any]]


class Parts(Accumulator):
    def __init__(self) -> None:
        self.parts: list[Part] = []

    def state_dict(self) -> dict[str, Any]:
        return {"parts": pack(self.parts, "The wrapped metric's state", copy=False, host=True)}


class _Library:
    def __init__(self, metric: Any, members: list[tuple[Any, list[str]]]) -> None:
        self.metric, self._members = metric, members

    def take(self) -> Part:
        return [{name: getattr(member, name) for name in names} for member, names in self._members]

    def holds(self, part: Part) -> bool:
        """False after a `compute`, or after another observer has used the same metric."""
        pairs = zip(self.take(), part, strict=True)
        return all(held[name] is state[name] for held, state in pairs for name in held)

    def put(self, part: Part) -> None:
        for (member, _), state in zip(self._members, part, strict=True):
            for name, value in state.items():
                setattr(member, name, value)

    def compute(self, parts: list[Part]) -> Any:
        raise NotImplementedError


class _TorchMetrics(_Library):
    def __init__(self, metric: Any) -> None:
        members = [member for member in metric.modules() if hasattr(member, "_reductions")]
        for member in members:
            member.sync_on_compute = member._to_sync = member.compute_with_cache = False
        super().__init__(metric, [(member, list(member._reductions)) for member in members])

    def compute(self, parts: list[Part]) -> Any:
        self.put(parts[0])
        for index, (member, _) in enumerate(self._members):
            member._update_count = 1
            for name, reduce in member._reductions.items() if len(parts) > 1 else ():
                # As the library joins the states of ranks.
                states = [part[index][name] for part in parts]
                if isinstance(states[0], list):
                    setattr(member, name, [item for state in states for item in state])
                else:
                    stacked = torch.stack(states)
                    setattr(member, name, reduce(stacked) if reduce else stacked)
        return self.metric.compute()


class _TorchEval(_Library):
    def __init__(self, metric: Any) -> None:
        super().__init__(metric, [(metric, list(metric._state_name_to_default))])

    def compute(self, parts: list[Part]) -> Any:
        copies = []
        for part in parts:
            self.put(part)
            copies.append(copy.copy(self.metric))
        return (copies[0].merge_state(copies[1:]) if copies[1:] else copies[0]).compute()


class Wrap(MergeableMetric[Parts], slow=True):
    """Any metric of torchmetrics or torcheval, which then resumes and merges like a built-in.

    It has no value in step rows. Whether it waits for a device is up to the metric, and one that
    keeps a window of its own takes no `window`.

    Args:
        metric: The metric, or a torchmetrics collection.
        name: The name of the value; for a collection, the prefix of its names.
        keys: The context's items that go to the metric's `update`, in order.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        oo.Wrap(torchmetrics.CohenKappa("multiclass", num_classes=3), "kappa")
    """

    def __init__(
        self,
        metric: Any,
        name: str,
        *,
        keys: Sequence[str] = KEYS,
        window: Window = "epoch",
    ) -> None:
        self._library: _Library
        if hasattr(metric, "_state_name_to_default"):
            self._library = _TorchEval(metric)
        elif isinstance(metric, torch.nn.Module) and hasattr(metric, "compute"):
            self._library = _TorchMetrics(metric)
        else:
            raise TypeError(f"Wrap needs a torchmetrics or torcheval metric, not {metric!r}.")
        self.metric, self.keys = metric, checked_keys("Wrap", keys)
        higher_is_better = getattr(metric, "higher_is_better", None)
        mode = None if higher_is_better is None else "max" if higher_is_better else "min"
        self._device = torch.device("cpu")
        self._name, self._warned = name, False
        super().__init__(name, window=window, mode=mode)

    def empty(self) -> Parts:
        return Parts()

    def _copied(self, value: Any) -> Any:
        return tree_map_only(
            (torch.Tensor, np.ndarray),
            lambda array: torch.as_tensor(array).detach().to(self._device, copy=True),
            value,
        )

    def update(self, summary: Parts, batch: Batch) -> None:
        items = [batch[key] for key in self.keys]
        if (device := accelerator_of(items) or torch.device("cpu")) != self._device:
            self._device = device
            self._library.put(self._copied(self._library.take()))
            self.metric.to(device)
        if not (summary.parts and self._library.holds(summary.parts[0])):
            self._library.put(self._copied(self._library.take()))  # reset() works in place.
            self.metric.reset()
            if summary.parts:
                self._library.put(self._copied(summary.parts[0]))
        self.metric.update(*self._copied(items))  # Many keep what they are given.
        summary.parts = [self._library.take()]

    def compute(self, summary: Parts) -> Any:
        if not summary.parts:
            return None
        try:
            return plain(self._library.compute(self._copied(summary.parts)))
        except ValueError as error:  # How both libraries say that there is too little data.
            if not self._warned:
                self._warned = True
                warn(f"{self._name} is left out while its metric cannot compute it: {error}")
            return None

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        """Not every such metric can be cut into intervals, so step rows leave it out."""
        return {}
