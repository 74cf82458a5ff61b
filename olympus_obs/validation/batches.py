"""Bringing held-out batches to the model."""

from __future__ import annotations

import copy
import itertools
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset, Subset

from ..data.loaders import inside_progress_bar
from ..observers.batch import TARGET_NAMES


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), None)


def target_key(batch: Any) -> str | None:
    keys = TARGET_NAMES if isinstance(batch, Mapping) else ()
    return next((key for key in keys if key in batch), None)


def moved(batch: Any, device: torch.device | None, loader: Any) -> Any:
    """The batch on `device`. Whatever has `to` moves itself, and the loader's own stays put."""
    if device is None or device.type == "cpu":
        return batch
    # Only a copy from the host to CUDA is safe without waiting, and only if nobody writes to its
    # pinned source meanwhile. A DataLoader pins a new buffer for each batch.
    ahead = device.type == "cuda" and isinstance(loader, DataLoader)

    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(device, non_blocking=ahead and item.is_cpu)
        if _moves_itself(item):
            own = copy.copy(item)  # A tokenizer's batch and a batch of graphs move in place.
            return own if (result := own.to(device)) is None else result
        if isinstance(item, Mapping):  # Of a type that torch cannot put together again.
            return moved(dict(item), device, loader)
        return item

    return tree_map(move, batch, is_leaf=_moves_itself)


def spare_of(batch: Any) -> Any:
    """The batch for another try, since a step may take the labels out of its dict."""
    return batch.copy() if isinstance(batch, dict | UserDict) else batch


def _moves_itself(item: Any) -> bool:
    return callable(getattr(type(item), "to", None)) and not isinstance(item, nn.Module)


@contextmanager
def changed(settings: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each `(owner, attribute, value)` for a while."""
    before = []
    try:
        for owner, name, value in settings:
            before.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(before):
            setattr(owner, name, value)


class OwnIterator:
    """Some loaders keep their iterator: for persistent workers, or for `state_dict`.

    If training uses the same loader, a pass through that iterator would end its epoch.
    """

    def __init__(self) -> None:
        self._kept: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnIterator, ()  # A copy goes without the workers.

    @contextmanager
    def lent_to(self, loader: Any) -> Iterator[None]:
        own = {"_iterator": self._kept, "_initial_iter_for_state_dict": False}
        names = own.keys() & vars(loader) if isinstance(loader, DataLoader) else ()
        with changed((loader, name, own[name]) for name in names):
            yield
            self._kept = loader._iterator if names and loader.persistent_workers else None


def classes_of(loader: Any) -> list[str] | None:
    """The names in `classes` of the loader's dataset, or of the one that this is a part of."""
    dataset = getattr(inside_progress_bar(loader), "dataset", None)
    while isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    classes = classes.tolist() if hasattr(classes, "tolist") else classes  # type: ignore[union-attr]
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else None


class Indices:
    """Stands in for a loader's sampler, to tell which samples each batch has.

    One serves all passes, since the iterator of persistent workers keeps its sampler.
    """

    def __init__(self) -> None:
        self._sampler: Any = None
        self._drawn: deque[Any] = deque()
        self._count: int | None = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Indices, ()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._drawn.clear()
        for indices in self._sampler:
            self._drawn.append(copy.copy(indices))
            yield indices

    @contextmanager
    def lent_to(self, loader: Any, shared: bool) -> Iterator[None]:
        loader = getattr(loader := inside_progress_bar(loader), "base_dataloader", loader)
        samples = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self._count = None if shared or samples else 0
        self._drawn.clear()
        if not samples or not getattr(loader, "in_order", True):
            yield
            return
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler, vars(loader)[name] = vars(loader)[name], self  # It refuses setattr.
        try:
            yield
        finally:
            vars(loader)[name] = self._sampler

    def of_next_batch(self, size: int) -> list[int] | None:
        if self._count is not None:
            self._count += size
            return list(range(self._count - size, self._count))
        try:
            return [int(i) for i in torch.as_tensor(self._drawn.popleft()).reshape(-1).tolist()]
        except (IndexError, TypeError, ValueError, RuntimeError):  # None, or keys of another kind.
            return None
