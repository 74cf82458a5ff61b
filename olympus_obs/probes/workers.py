"""The probe of the random generators that a loader's workers draw from.

A forked worker inherits it, notes which generators its first batch has moved, and leaves that in
memory that it shares with the loop.
"""

from __future__ import annotations

import mmap
import random
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .datasets import weakly
from .events import WorkersDrew
from .patching import Function, patch
from .stream import LOCAL

_WORKERS, _GENERATORS, _DEPTH, _ITEMS = 8, 16, 6, 32
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
# For each worker, a row with the id of its dataset, and a row for each generator.
_SHAPE = _WORKERS, 1 + _GENERATORS, 2
_shared = np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(_SHAPE))), np.int64).reshape(_SHAPE)


def _held_by(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        return [*named, *(cell.cell_contents for cell in thing.__closure__ or ())]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if type(thing) is dict:
        return list(islice(thing.values(), _ITEMS))
    if type(thing) in (list, tuple):
        return list(thing[:_ITEMS])
    own, kind = getattr(thing, "__dict__", None), vars(type(thing))
    if type(own) is not dict or type(thing).__module__ == "builtins":
        return []
    return [*own.values(), kind.get("__getitem__"), kind.get("__call__")]


def _generators(*roots: Any) -> Iterator[Any]:
    yield from (torch.default_generator, random._inst, np.random.mtrand._rand)
    level = list(roots)
    for _ in range(_DEPTH):
        level = list({id(each): each for thing in level for each in _held_by(thing)}.values())
        yield from (each for each in level if isinstance(each, _KINDS))
        level = level[: _ITEMS**2]


def _state_of(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return hash(generator.get_state().numpy().tobytes())
    if isinstance(generator, np.random.RandomState):
        _, keys, *rest = generator.get_state()
        return hash((np.asarray(keys).tobytes(), *rest))
    is_numpy = isinstance(generator, np.random.Generator)
    return hash(repr(generator.bit_generator.state if is_numpy else generator.getstate()))


def _probe_fetch(original: Function) -> Function:
    def fetch(self: Any, indices: Any) -> Any:
        worker = data._utils.worker._worker_info
        if worker is None or worker.id >= _WORKERS or vars(self).get("_has_fetched"):
            return original(self, indices)
        self._has_fetched, rows = True, _shared[worker.id]
        rows[:] = 0
        try:
            generators = list(_generators(self.dataset, self.collate_fn))[:_GENERATORS]
            before = list(map(_state_of, generators))
        except Exception:  # Such as a `SystemRandom`, which has no state.
            return original(self, indices)
        batch = original(self, indices)
        for row, generator, state in zip(rows[1:], generators, before, strict=False):
            if (after := _state_of(generator)) != state:
                row[:] = state, 0 if isinstance(generator, np.random.Generator) else after
        rows[0] = id(self.dataset)
        return batch

    return fetch


def _probe_delivery(original: Function) -> Function:
    def _process_data(self: Any, *args: Any) -> Any:
        if self._num_yielded == self._num_workers - 1 and WorkersDrew in LOCAL.stream.handlers:
            draws = tuple(
                tuple((number, row[0], row[1]) for number, row in enumerate(rows[1:]) if row[0])
                for rows in _shared[: self._num_workers].tolist()
                if rows[0][0] == id(self._dataset)
            )
            _shared[: self._num_workers, 0] = 0
            LOCAL.stream.queued.append(WorkersDrew(weakly(self._dataset), draws))
        return original(self, *args)

    return _process_data


def _probe_worker(original: Function) -> Function:
    def _worker_loop(*args: Any, **kwargs: Any) -> Any:
        patch(ExitStack(), data._utils.fetch._MapDatasetFetcher, "fetch", _probe_fetch)
        return original(*args, **kwargs)

    return _worker_loop


def install(undo: ExitStack) -> None:
    patch(undo, data.dataloader._MultiProcessingDataLoaderIter, "_process_data", _probe_delivery)
    patch(undo, data._utils.worker, "_worker_loop", _probe_worker)
