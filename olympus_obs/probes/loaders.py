"""The probes of data loaders. They sit on the iterators, which loaders of other libraries share."""

from __future__ import annotations

import math
from collections import deque
from contextlib import ExitStack
from itertools import count
from operator import length_hint
from typing import Any
from weakref import ref

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import data

from .datasets import length_of, row_hashes, source_of, tensors_in, weakly
from .events import BatchFetched, PassEnded, PassStarted, build
from .patching import Function, patch
from .private import never_compile
from .stream import LOCAL, Stream

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_ATTRIBUTE = "_olympus_obs_pass"
_MOST_AHEAD = 1024
_HASHED_ROWS, _HASHED_TENSORS = 1024, 4
_MOST_SOURCES = 256
_numbers = count()


class _Progress:
    """Of one pass. The iterator holds it, so it is freed when the loop lets go of that."""

    def __init__(self, iterator: Any) -> None:
        self.number = next(_numbers)
        # An iterator with persistent workers serves many passes, each with another of these.
        self.sampler_iterator = iterator._sampler_iter
        #: What the sampler has given and the loop has yet to get, where the order is the same.
        self.asked: deque[Any] | None = None
        in_order = getattr(iterator, "_in_order", True) and not iterator._num_yielded
        if in_order and iterator._auto_collation and iterator._dataset_kind == 0:
            self.asked = deque(maxlen=_MOST_AHEAD)
        self.unhashed = 0
        self.samples: int | None = None
        #: The stream that was told of its start, until it is told of its end.
        self.stream: Stream | None = None

    def __del__(self) -> None:
        if self.stream is not None and self.stream.subscribers:
            self.stream.queued.append(PassEnded(self.number, False, self.stream.timer()))


def _progress_of(iterator: Any) -> _Progress:
    progress: _Progress | None = vars(iterator).get(_ATTRIBUTE)
    if progress is None or progress.sampler_iterator is not iterator._sampler_iter:
        progress = vars(iterator)[_ATTRIBUTE] = _Progress(iterator)
    return progress


def _samples_of(iterator: Any, first: Any) -> int | None:
    """Torch's plain samplers have asked the dataset for its length, and their iterators show it."""
    batching = iterator._index_sampler
    if type(batching) is not data.BatchSampler or iterator._num_yielded:
        return None
    frame = getattr(iterator._sampler_iter, "gi_frame", None)
    inner = None if frame is None else frame.f_locals.get("sampler_iter")
    if type(batching.sampler) is data.SequentialSampler:
        return len(first) + length_hint(inner)
    if type(batching.sampler) is data.RandomSampler and inner is not None:
        return inner.gi_frame.f_locals.get("n") if inner.gi_frame else len(first)
    return None


def _started(stream: Stream, iterator: Any, progress: _Progress) -> PassStarted:
    dataset, outer = iterator._dataset, iterator._index_sampler
    batching = getattr(outer, "__dict__", {}).get("batch_sampler", outer)  # Accelerate wraps it.
    sampler = getattr(batching, "__dict__", {}).get("sampler", batching)
    length = None
    if type(outer) is data.BatchSampler and (
        samples := length_of(dataset, sampler) or progress.samples
    ):
        length = (math.floor if outer.drop_last else math.ceil)(samples / outer.batch_size)
    source = source_of(dataset, sampler)
    is_distributed = isinstance(sampler, data.DistributedSampler)
    if source not in stream.hashed and stream.attention.detail:
        stream.hashed = {source, *(stream.hashed if len(stream.hashed) < _MOST_SOURCES else ())}
        progress.unhashed = _HASHED_ROWS
    progress.stream = stream
    return PassStarted(
        progress.number,
        source,
        length,
        weakly(dataset),
        type(sampler).__name__,
        sampler.shuffle if is_distributed else isinstance(sampler, _SHUFFLING),
        (is_distributed and sampler.num_replicas > 1) or batching is not outer,
        iterator._num_workers,
    )


def _fetched(stream: Stream, iterator: Any, batch: Any, began: float) -> BatchFetched:
    ended, attention = stream.timer(), stream.attention
    if stream.unstepped is not None:
        stream.unstepped()
    progress = iterator.__dict__.get(_ATTRIBUTE)
    if progress is None or progress.stream is not stream:
        progress = _progress_of(iterator)
        stream.deliver(_started(stream, iterator, progress))
        began, stream.loader_setup = began - stream.loader_setup, 0.0
    indices = progress.asked.popleft() if progress.asked else None
    size, grad_enabled = len(indices) if type(indices) is list else 0, torch.is_grad_enabled()
    fields = began, ended, grad_enabled, indices
    if size and not (progress.unhashed > 0 or attention.closely or attention.evaluating):
        return build(BatchFetched, (progress.number, size, *fields, (), (), (), ()))
    tensors = [each for each in tensors_in(batch) if each.ndim]
    size = size or (tensors[0].shape[0] if tensors else 0)
    rows: tuple[int, ...] = ()
    labels = inputs = rows
    if progress.unhashed > 0:
        by_sample = [each for each in tensors if each.shape[0] == size][:_HASHED_TENSORS]
        columns = list(map(row_hashes, by_sample))
        rows = tuple(map(hash, zip(*filter(None, columns), strict=True)))
        labels = columns[1] if columns[1:] and by_sample[1].numel() == size else ()
        inputs = columns[0] if columns else ()
        progress.unhashed -= size or _HASHED_ROWS
    weak = tuple(map(ref, tensors))
    return BatchFetched(progress.number, size, *fields, rows, weak, labels, inputs)


def _exhausted(stream: Stream, iterator: Any) -> PassEnded | None:
    progress = _progress_of(iterator)
    if progress.stream is not stream:
        return None
    if stream.unstepped is not None:
        stream.unstepped()
    elif stream.witness is not None:
        stream.witness.mark()
    progress.stream = None
    return PassEnded(progress.number, True, stream.timer())


def _probe_next(original: Function) -> Function:
    """torch.compile ends its graph at a loader anyway, so this need not hide from it."""

    def __next__(self: Any) -> Any:
        if BatchFetched not in (stream := LOCAL.stream).handlers:
            return original(self)
        began, busy, stream.busy = stream.timer(), stream.busy, True
        try:
            batch = original(self)
        except StopIteration:
            stream.busy = busy
            stream.emit(_exhausted, stream, self)
            raise
        finally:
            stream.busy = busy
        routine = stream.routine
        if routine is None or not routine.fetched(self.__dict__.get(_ATTRIBUTE), batch, began):
            stream.emit(_fetched, stream, self, batch, began)
        return batch

    return __next__


def _probe_indices(original: Function) -> Function:
    def _next_index(self: Any) -> Any:
        indices = original(self)
        progress = self.__dict__.get(_ATTRIBUTE)
        if progress is None or progress.sampler_iterator is not self._sampler_iter:
            progress = _progress_of(self)
            progress.samples = _samples_of(self, indices)
        if progress.asked is not None:
            progress.asked.append(indices)
        return indices

    return _next_index


def _probe_iter(original: Function) -> Function:
    def __iter__(self: Any) -> Any:
        if is_dynamo_compiling():
            return original(self)
        stream = LOCAL.stream
        began, iterator = stream.timer(), original(self)
        stream.loader_setup = stream.timer() - began  # Starting workers is a wait for data too.
        return iterator

    return __iter__


def install(undo: ExitStack) -> None:
    iterator = getattr(data.dataloader, "_BaseDataLoaderIter", None)
    patch(undo, iterator, "__next__", _probe_next)
    patch(undo, iterator, "_next_index", _probe_indices)
    patch(undo, data.DataLoader, "__iter__", _probe_iter)
    never_compile(_progress_of, _samples_of, _Progress.__init__, _Progress.__del__)
