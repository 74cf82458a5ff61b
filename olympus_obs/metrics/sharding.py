"""Counting each validation sample once, however the ranks divide the data."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ..observers.batch import arrays_in
from ..observers.loaders import samplers_of
from ..observers.observer import Observer
from ..observers.ranks import Ranks
from ..observers.series import series_in
from ..stats.accumulator import bytes_of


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


class Shard:
    """Tells whether two ranks saw the same samples, in whichever order."""

    def __init__(self, loader: Any) -> None:
        samplers = [s for s in samplers_of(loader) if isinstance(s, DistributedSampler)]
        self._known = bool(samplers)
        self.identity: int = samplers[0].rank if samplers else 0

    def see(self, batch: Any) -> None:
        if self._known:
            return
        arrays = [torch.as_tensor(a) for a in arrays_in(batch) if a.ndim and _is_numeric(a)]
        arrays = [array for array in arrays if len(array) == len(arrays[0]) and array.numel()]
        if not arrays:
            self.identity += zlib.crc32(ascii(batch).encode())
            return
        columns = [bytes_of(array).cpu() for array in arrays]
        rows = torch.cat([column.reshape(len(arrays[0]), -1) for column in columns], 1).numpy()
        # Squared, since a checksum's bits are linear and swapped labels could cancel out.
        self.identity += sum(zlib.crc32(row) ** 2 for row in rows)


def _is_numeric(array: Any) -> bool:
    return isinstance(array, torch.Tensor) or array.dtype.kind in "biuf"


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
