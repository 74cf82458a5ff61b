"""Passes over DataLoaders, and which of them feed training."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ..hooks.batch import arrays_in

_WHOLE_SET = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_ORDER_KEPT = 32
_MOST_AHEAD = 1024
# A loop may read this many batches for one update before it trains on the first.
_SHORT_PASS = 16
_MOST_FRESH = 8


class Source(NamedTuple):
    """Equal for loaders that go over the same samples, since many loops build theirs anew."""

    dataset: int
    kind: str
    length: int | None
    subset: object


def _length(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _sampler_of(loader: Any) -> Any:
    sampler = loader.batch_sampler
    if sampler is None:
        return loader.sampler
    sampler = getattr(sampler, "batch_sampler", sampler)  # Accelerate wraps it.
    return getattr(sampler, "sampler", sampler)


class LoaderPass:
    """It holds neither the loader nor a batch."""

    def __init__(self, loader: Any, now: float) -> None:
        dataset, sampler = loader.dataset, _sampler_of(loader)
        streams = isinstance(dataset, data.IterableDataset)
        subset = None
        if not streams and not isinstance(sampler, _WHOLE_SET):
            indices = getattr(sampler, "indices", ())
            subset = type(sampler).__name__, _length(sampler), str(indices[:_ORDER_KEPT])
        size = None if streams else _length(dataset)
        self.source = Source(id(dataset), type(dataset).__name__, size, subset)
        self.dataset = weakref.ref(dataset) if hasattr(dataset, "__weakref__") else None
        self.length = None if streams else _length(loader)
        self.sampler = type(sampler).__name__
        self.sharded = isinstance(sampler, data.DistributedSampler)
        self.shuffles = sampler.shuffle if self.sharded else isinstance(sampler, _SHUFFLING)
        self.workers: int = loader.num_workers
        self.began = now
        self.iterator: Any = None
        #: The first indices that the sampler gave.
        self.order: list[Any] = []
        self.taken = 0
        self.ended = False
        #: Whether a backward pass has used one of its batches.
        self.trains = False
        #: How many batches the loop had read ahead when it trained on the first.
        self.lead = 0
        #: Whether it was read without gradients.
        self.evaluates = False
        #: Whether a loss was taken before it ended, and whether the latest loss had no graph.
        self.scored = self.scored_plainly = False
        #: The sizes of the batches that no backward pass has used yet.
        self.sizes: deque[int] = deque(maxlen=_MOST_AHEAD)
        self._by_indices = not streams and loader.batch_sampler is not None
        self._asked: deque[int] = deque(maxlen=_MOST_AHEAD)

    def note_indices(self, indices: Any) -> None:
        if self._by_indices and isinstance(indices, list):
            self._asked.append(len(indices))
            if len(self.order) < _ORDER_KEPT:
                self.order += indices[:_ORDER_KEPT]

    def note_batch(self, batch: Any) -> None:
        self.taken += 1
        self.evaluates = self.evaluates or not torch.is_grad_enabled()
        if self._asked:
            self.sizes.append(self._asked.popleft())
        else:
            self.sizes.append(next((len(array) for array in arrays_in(batch) if array.ndim), 0))

    @property
    def abandoned(self) -> bool:
        return not self.ended and self.iterator() is None

    @property
    def complete(self) -> bool:
        return self.ended or self.taken == self.length

    def may_train(self) -> bool:
        if self.trains or self.evaluates:
            return self.trains
        if self.scored_plainly:  # A training step may take such a loss too, to print it.
            return self.taken == 1 and not self.complete and not self.abandoned
        return not self.ended or (not self.scored and self.taken <= _SHORT_PASS)


class Feed:
    """An epoch is a pass over the loader that feeds training. Of several, that is the first."""

    def __init__(self) -> None:
        #: The pass of the epoch under way.
        self.epoch: LoaderPass | None = None
        #: The passes that gave a batch since the last backward pass, the latest last.
        self.fresh: list[LoaderPass] = []
        self._source: Source | None = None

    def note_batch(self, pass_: LoaderPass) -> None:
        if pass_ not in self.fresh:
            self.fresh = [*self.fresh[1 - _MOST_FRESH :], pass_]

    def claim(self, known: LoaderPass | None) -> tuple[list[LoaderPass], LoaderPass | None]:
        """At a backward pass: the passes that feed it, and the one that starts an epoch, if any.

        `known` is a pass that surely does, and all of whose batches it uses.
        """
        if known is not None:
            known.sizes = deque([sum(known.sizes)])
        fresh, self.fresh, epoch = self.fresh, [], self.epoch
        if epoch is not None and (not fresh or fresh == [epoch]):
            return [epoch], None
        feeding = [pass_ for pass_ in fresh if pass_ is known or pass_.may_train()]
        if any(not pass_.ended for pass_ in feeding):
            feeding = [p for p in feeding if p.trains or not p.ended or p.source == self._source]
        feeding.sort(key=lambda p: (p is not epoch, p.source != self._source, p.scored_plainly))
        for pass_ in feeding:
            if not pass_.trains:
                pass_.trains, pass_.lead = True, pass_.taken - 1
        if not feeding:
            return [epoch] if epoch else [], None
        first = feeding[0]
        if first is epoch or first.abandoned:
            return feeding, None
        if epoch is None or epoch.complete or epoch.abandoned or epoch.source == first.source:
            self._source = first.source
            return feeding, first
        return feeding, None
