"""Counting each validation sample once, however the ranks divide the data."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ..accumulators.series import series_in
from ..data.loaders import samplers_of
from ..observers.observer import Observer
from ..ranks import Ranks
from .batches import spare_of


def without_padding(loader: Any) -> Iterator[tuple[Any, str, Any]]:
    """The settings with which its samplers neither repeat nor drop samples to even ranks out."""
    for sampler in samplers_of(loader):
        if isinstance(sampler, DistributedSampler):
            total = len(sampler.dataset)  # type: ignore[arg-type]
            yield sampler, "drop_last", False
            yield sampler, "total_size", total
            yield sampler, "num_samples", len(range(sampler.rank, total, sampler.num_replicas))
        elif hasattr(sampler, "even_batches"):  # Accelerate's.
            yield sampler, "even_batches", False
    if hasattr(loader, "slice_fn"):  # Accelerate's dispatcher pads with the first slice it takes.
        cut, calls = loader.slice_fn, itertools.count(loader._drop_last)

        def slice_fn(batch: Any, rows: slice, **options: Any) -> Any:
            return cut(batch, rows if next(calls) else slice(0), **options)

        yield loader, "slice_fn", slice_fn


class Shard:
    """Tells whether two ranks saw the same samples, in whichever order."""

    def __init__(self, loader: Any) -> None:
        samplers = [s for s in samplers_of(loader) if isinstance(s, DistributedSampler)]
        self._known = bool(samplers)
        self.identity: int = samplers[0].rank if samplers else 0

    def see(self, batch: Any) -> None:
        if self._known:
            return
        # A row's checksum covers its place in all the tensors of the same length.
        rows: dict[int, np.ndarray] = {}
        for leaf in _leaves(batch, set()):
            if not _is_numeric(leaf):
                # Squared, since a checksum's bits are linear and swapped labels could cancel out.
                self.identity += zlib.crc32(ascii(leaf).encode()) ** 2
            elif (array := torch.atleast_1d(torch.as_tensor(leaf))).numel():
                rows[len(array)] = _mixed(rows.get(len(array), np.uint64(1)) + _checksums(array))
        self.identity = (self.identity + sum(int(each.sum()) for each in rows.values())) % 2**64


def _checksums(array: torch.Tensor) -> np.ndarray:
    """One for each row: its words times fixed factors, which reads it once and copies nothing."""
    flat = array.detach().cpu().resolve_conj().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    rows = flat.view(torch.uint8).reshape(len(array), -1).numpy()
    # The sign of a float64 would be a word's top bit, and two of those cancel out.
    word = np.dtype(np.uint32 if array.dtype == torch.float64 else np.uint64)
    whole = rows.shape[1] - rows.shape[1] % word.itemsize
    words, rest = rows[:, :whole].view(word), rows[:, whole:]
    factors = _factors((words.shape[1] + word.itemsize).bit_length())
    sums: np.ndarray = np.einsum("ij,j->i", words, factors[: words.shape[1]])
    return sums + rest @ factors[words.shape[1] :][: rest.shape[1]]  # type: ignore[no-any-return]


@functools.lru_cache(8)
def _factors(bits: int) -> np.ndarray:
    odd: np.ndarray = _mixed(np.arange(1, 2**bits + 1, dtype=np.uint64)) | np.uint64(1)
    return odd


def _mixed(words: np.ndarray) -> np.ndarray:
    """Spreads each bit over the word, so that a sum over rows shows which values share a row."""
    for _ in range(2):
        words = words * np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(32)
    return words


def _leaves(value: Any, seen: set[int]) -> Iterator[Any]:
    """The data in containers and in the fields of objects, such as a batch of graphs."""
    if isinstance(value, Mapping):
        parts: Iterable[Any] = value.values()
    elif isinstance(value, tuple | list):
        parts = value
    elif (
        getattr(value, "__dict__", None) and not _is_numeric(value) and not isinstance(value, type)
    ):
        parts = () if id(value) in seen else vars(value).values()
        seen.add(id(value))
    else:
        yield value
        return
    for part in parts:
        yield from _leaves(part, seen)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def in_step(
    batches: Iterator[Any], ranks: Ranks, sharded: Callable[[], bool]
) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether it counts.

    A sharded model needs all ranks in each forward pass, so one that has run out of batches repeats
    its last until all have. One that had none borrows another's. A `step` may show only in its
    first batch that its model is sharded.
    """
    end, last = object(), None
    while True:
        batch = next(batches, end)
        counts = batch is not end
        if sharded():
            point = "a validation batch of a sharded model"
            everyone = ranks.gather(point, (counts, counts or last is not None))
            if not any(goes_on for goes_on, _ in everyone):
                return
            if not all(has_one for _, has_one in everyone):
                lends = ranks.rank == everyone.index((True, True))
                lent = [each for each in ranks.gather(point, [batch] * lends) if each]
                last = lent[0][0]
        elif not counts:
            return
        batch = batch if counts else last
        last = spare_of(batch)
        yield batch, counts


def merge_shards(
    ranks: Ranks, point: str, metrics: Iterable[Observer], shard: Shard, batches: int
) -> int:
    """Gives the metrics the sums over all distinct shards. Returns all ranks' batches."""
    series = [each for metric in metrics for each in series_in(metric.state).values()]
    everyone = ranks.gather(point, (shard.identity, batches, [each.share() for each in series]))
    distinct: dict[int, Any] = {}
    for identity, _, shares in everyone:
        distinct.setdefault(identity, shares)
    for index, each in enumerate(series):
        each.receive([shares[index] for shares in distinct.values()], 0)
    return sum(count for _, count, _ in everyone)
