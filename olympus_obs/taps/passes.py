"""Passes over DataLoaders, and which of them feed training."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ..observers.batch import arrays_in

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_ORDER_KEPT = 32
_SAMPLED = 101
_MOST_AHEAD = 1024
# A loop may read this many batches for one update before it trains on the first.
_SHORT_PASS = 16
_MOST_FRESH = 8

_tokens: dict[int, object] = {}  # By the id of a data set that is alive.


class Source(NamedTuple):
    """Equal for loaders that go over the same samples, since many loops build theirs anew."""

    #: The identity, type and length of the data set that is beneath any `Subset`.
    dataset: object
    kind: str
    length: int | None
    #: The length and the first indices of each subset, starting with that of the whole data set.
    subsets: tuple[tuple[int, str], ...]

    def overlaps(self, other: Source) -> bool:
        """Whether one is a part of the other. Different subsets are taken to be a split."""
        depth = min(len(self.subsets), len(other.subsets))
        return self[:3] == other[:3] and self.subsets[:depth] == other.subsets[:depth]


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


def _identity(dataset: Any) -> object:
    """Not its id, which another data set may get once this one is freed."""
    tensors = dataset.tensors if type(dataset) is data.TensorDataset else ()
    if tensors and all(map(_is_plain, tensors)):  # Loops wrap the same tensors anew.
        return hash(str([_sample_of(tensor) for tensor in tensors]))
    if not hasattr(dataset, "__weakref__"):
        return id(dataset)
    if (key := id(dataset)) not in _tokens:
        _tokens[key] = object()
        weakref.finalize(dataset, _tokens.pop, key)
    return _tokens[key]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.numel() > 0


def _sample_of(tensor: torch.Tensor) -> list[Any]:
    """Values from all over it."""
    places = np.linspace(0, tensor.numel() - 1, _SAMPLED, dtype=np.int64)
    return tensor.detach()[np.unravel_index(places, tensor.shape)].tolist()


def _source_of(dataset: Any, sampler: Any) -> tuple[Source, Any]:
    """Also returns the data set that is beneath any `Subset`."""
    chosen: list[Any] = []
    if isinstance(sampler, data.SubsetRandomSampler):
        chosen.append(sampler.indices)
    elif isinstance(sampler, Sequence):
        chosen.append(sampler)
    while isinstance(dataset, data.Subset):
        chosen.append(dataset.indices)
        dataset = dataset.dataset
    subsets = tuple((len(indices), str(indices[:_ORDER_KEPT])) for indices in reversed(chosen))
    length = None if isinstance(dataset, data.IterableDataset) else _length(dataset)
    return Source(_identity(dataset), type(dataset).__name__, length, subsets), dataset


class LoaderPass:
    """It holds neither the loader nor a batch."""

    def __init__(self, loader: Any, now: float) -> None:
        dataset, sampler = loader.dataset, _sampler_of(loader)
        streams = isinstance(dataset, data.IterableDataset)
        self.source, whole = _source_of(dataset, sampler)
        self.dataset = weakref.ref(whole) if hasattr(whole, "__weakref__") else None
        #: It tells this loader's indices from those of a loader that works inside it.
        self.dataset_id = id(dataset)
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
        #: Whether another pass began after its first batch and before any backward pass.
        self.passed_over = False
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
        self._last_length = 0

    def note_new_pass(self) -> None:
        for pass_ in self.fresh:
            pass_.passed_over = pass_.passed_over or (pass_.taken == 1 and not pass_.trains)

    def end_epoch(self) -> None:
        assert self.epoch is not None
        self._last_length = self.epoch.taken
        self.epoch = None

    def epoch_is_whole(self) -> bool:
        """A loop may leave every pass after the same number of batches."""
        epoch = self.epoch
        return epoch is not None and (epoch.complete or epoch.taken == self._last_length)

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
        if epoch in feeding and epoch.abandoned:
            # `zip` takes one batch more from its first loader when the second has run out.
            feeding = [pass_ for pass_ in feeding if not pass_.trains] or feeding
        if any(not pass_.ended for pass_ in feeding):
            feeding = [p for p in feeding if p.trains or not p.ended or p.source == self._source]
        feeding = [p for p in feeding if not self._is_peek(p, feeding[-1])]
        for pass_ in feeding:
            # It was no peek after all, but the outer of two loaders that are read in step.
            if epoch and pass_.passed_over and not pass_.trains and pass_.taken == epoch.taken == 2:
                pass_.sizes.popleft()
                pass_.trains, self._source = True, pass_.source
                self.epoch = epoch = pass_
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

    def _is_peek(self, pass_: LoaderPass, latest: LoaderPass) -> bool:
        """Scripts take a batch to look at, as in `next(iter(loader))`, and train on others."""
        if pass_ is latest or pass_.trains or pass_.complete or latest.abandoned:
            return False
        if pass_.scored_plainly and latest.trains:  # One batch of an evaluation that goes on later.
            return True
        is_expected = pass_.source == self._source != latest.source
        return pass_.abandoned or (pass_.passed_over and pass_.taken == 1 and not is_expected)
