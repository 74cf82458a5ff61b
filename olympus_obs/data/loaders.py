"""What we rely on in data loaders."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from .holders import generators_in, generators_in_reach
from .randomness import Generator, NamedGenerators, untouched_random


def check_loader(owner: str, loader: Any) -> None:
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise TypeError(f"{owner} needs a loader, such as a DataLoader or a list, not {loader!r}.")


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def inside_progress_bar(loader: Any) -> Any:
    """The loader itself, if it comes wrapped in tqdm."""
    tqdm = sys.modules.get("tqdm.std")
    return (
        inside_progress_bar(loader.iterable) if tqdm and isinstance(loader, tqdm.tqdm) else loader
    )


def batch_size_of(loader: Any) -> Any:
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if type(size := getattr(owner, "batch_size", None)) is int:
            return size
    return None


def description_of(loader: Any) -> dict[str, int | None]:
    loader = inside_progress_bar(loader)
    samples = length_of(getattr(loader, "dataset", None))
    return {"length": length_of(loader), "batch_size": batch_size_of(loader), "samples": samples}


def has_default_batches(loader: Any) -> bool:
    """Whether it cuts the order that its sampler gives into batches, and does nothing else."""
    return (
        type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader.batch_sampler) is BatchSampler
    )


class _Rest(Sampler[Any]):
    def __init__(self, sampler: Any, skipped: int) -> None:
        self.sampler, self._skipped = sampler, skipped

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self._skipped, None)


def without_first_samples(loader: Any, count: int) -> Any:
    """A copy, for one pass, of a loader that `has_default_batches`."""
    rest, own = copy.copy(loader), loader.batch_sampler
    sampler = BatchSampler(_Rest(own.sampler, count), own.batch_size, own.drop_last)
    vars(rest).update(batch_sampler=sampler, _iterator=None)  # A DataLoader refuses setattr.
    return rest


def samplers_of(loader: Any) -> list[Any]:
    """The samplers and batch samplers of a loader, however they are nested."""
    found: dict[int, Any] = {}
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(loader, name, None)) is not None and inner is not loader:
            for each in (inner, *samplers_of(inner)):
                found[id(each)] = each
    return list(found.values())


def generators_of(loader: Any) -> list[Generator]:
    return generators_in_reach(inside_progress_bar(loader))


def held_generators(loader: Any) -> NamedGenerators:
    """The generators in a loader, its samplers, its datasets and their transforms, by path."""
    return generators_in(inside_progress_bar(loader))


def keeps_own_state(loader: Any) -> bool:
    # Accelerate's state misses an epoch's order, and starts again after its last batch.
    return hasattr(loader, "load_state_dict") and not hasattr(loader, "use_stateful_dataloader")


def stateful_samplers_of(loader: Any) -> list[Any]:
    """Those that the loader's own state does not cover."""
    samplers = [] if keeps_own_state(loader) else samplers_of(loader)
    return [sampler for sampler in samplers if hasattr(sampler, "load_state_dict")]


def is_warm(loader: Any) -> bool:
    """Whether it is past a first iterator that draws otherwise than later ones do.

    Persistent workers get their seed only once, and Accelerate makes a stateful loader's first
    iterator in advance.
    """
    if getattr(loader, "use_stateful_dataloader", False):
        return not loader._initial_iter_for_state_dict
    return bool(getattr(loader, "persistent_workers", False)) and loader._iterator is not None


def warm_up(loader: Any) -> None:
    with untouched_random(generators_of(loader)):
        iter(getattr(loader, "base_dataloader", loader))


def unloaded_batches(loader: Any, batches: Iterator[Any]) -> Iterator[Any] | None:
    """An iterator that moves `batches` on without loading anything, where that is exact.

    It is not with workers, whose generators have to go through the samples that they load.
    """
    plain = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return getattr(batches, "_sampler_iter", None) if plain and not loader.num_workers else None
