"""Counting each validation sample once, however the ranks divide the data."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ..data.loaders import samplers_of
from ..hooks.observer import Observer
from ..ranks import Ranks
from ..stats.accumulator import bytes_of
from ..stats.series import series_in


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
        columns: dict[int, list[torch.Tensor]] = {}
        rows: list[Any] = []
        for leaf in _leaves(batch, set()):
            if not _is_numeric(leaf):
                rows.append(ascii(leaf).encode())
            elif (array := torch.atleast_1d(torch.as_tensor(leaf))).numel():
                column = bytes_of(array).cpu().reshape(len(array), -1)
                columns.setdefault(len(array), []).append(column)
        rows += [row for each in columns.values() for row in torch.cat(each, 1).numpy()]
        # Squared, since a checksum's bits are linear and swapped labels could cancel out.
        self.identity += sum(zlib.crc32(row) ** 2 for row in rows)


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
