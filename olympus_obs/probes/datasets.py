"""Telling which data a loader goes over, from its objects' attributes and from its batches."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from .events import Source

_SAMPLED = 32  # So many items of an array stand for it.
_ROW_VALUES = 256  # So many values of a row stand for it.
_DEPTH = 4
_INDICES = (list, tuple, range, np.ndarray)

_numbers = count()
_known: dict[int, tuple[int, int | None]] = {}  # By the id of a dataset that is alive.


def weakly(thing: Any) -> weakref.ref[Any] | None:
    return weakref.ref(thing) if type(thing).__weakrefoffset__ else None


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided


def _sample_of(thing: Any, depth: int) -> Any:
    """Values from all over the arrays and lists that `thing` holds. Empty if there are none."""
    if _is_plain(thing) or (type(thing) is np.ndarray and thing.ndim):
        if not thing.ndim or 0 in thing.shape:
            return thing.tolist()
        places = np.linspace(0, np.prod(thing.shape) - 1, _SAMPLED, dtype=np.int64)
        values = thing[np.unravel_index(places, thing.shape)].tolist()
        return tuple(thing.shape), _items(values, depth)
    if type(thing).__name__ in ("DataFrame", "Series") and thing.__module__.startswith("pandas"):
        return _sample_of(thing.iloc[:: len(thing) // _SAMPLED + 1].to_numpy(), depth)
    if type(thing) is dict:  # Only its arrays, since all splits share a vocabulary.
        arrays = (each for each in islice(thing.values(), _SAMPLED) if hasattr(type(each), "shape"))
        return [_sample_of(each, depth) for each in arrays]
    if type(thing) in (list, tuple) and thing:
        return len(thing), _items(thing[:: len(thing) // _SAMPLED + 1], depth)
    if isinstance(thing, data.Dataset) and depth:
        return [sample for each in _held(thing) if (sample := _sample_of(each, depth - 1))]
    return ()


def _items(items: Any, depth: int) -> list[Any]:
    return [
        each if type(each) in (int, float, str) else depth and _sample_of(each, depth - 1)
        for each in items
    ]


def _identify(dataset: Any) -> tuple[int, int | None]:
    """Not by its id, which another dataset may get once this one is freed."""
    if (known := _known.get(id(dataset))) is not None:
        return known
    sample = _sample_of(dataset, _DEPTH)
    content = hash(str(sample)) if sample else None
    if weakly(dataset) is None:
        return hash((id(dataset), content)), content
    _known[id(dataset)] = next(_numbers), content
    weakref.finalize(dataset, _known.pop, id(dataset))
    return _known[id(dataset)]


def _as_indices(indices: Any) -> Any:
    if isinstance(indices, _INDICES) or _is_plain(indices):
        if isinstance(indices, list | tuple) and indices and not np.isscalar(indices[0]):
            return None  # Whole batches, which may differ in length.
        array = np.asarray(indices)
        if array.ndim == 1 and array.dtype.kind in "iu" and array.min(initial=0) >= 0:
            return array
    return None


def _held(thing: Any) -> list[Any]:
    return list(getattr(thing, "__dict__", {}).values())


def _transformed_by(dataset: Any) -> Any:
    """The `Subset` that a dataset holds beside nothing but functions, as to augment one split."""
    held = [each for each in _held(dataset) if each is not None and not callable(each)]
    return held[0] if len(held) == 1 and isinstance(held[0], data.Subset) else None


def source_of(dataset: Any, sampler: Any) -> Source:
    is_subset = isinstance(sampler, data.SubsetRandomSampler)
    chosen = _as_indices(sampler.indices if is_subset else sampler)
    wrappers: list[int] = []
    while len(wrappers) < _DEPTH:
        if isinstance(dataset, data.Subset):
            if (indices := _as_indices(dataset.indices)) is None:
                break
            chosen = indices if chosen is None else indices[chosen[chosen < len(indices)]]
            dataset = dataset.dataset
        elif (subset := _transformed_by(dataset)) is not None:
            wrappers, dataset = [*wrappers, _identify(dataset)[0]], subset
        else:
            break
    flags = hash((*wrappers, *(each for each in _held(dataset) if type(each) in (str, bool))))
    if chosen is None:
        is_own = isinstance(sampler, data.Sampler) and not sampler.__module__.startswith("torch")
        joined = dataset.datasets[:_SAMPLED] if type(dataset) is data.ConcatDataset else ()
        parts = () if is_own else tuple(source_of(each, None) for each in joined)
        own = _identify(sampler)[0] if is_own else None
        return Source(*_identify(dataset), None, own, flags, parts)
    bits = np.zeros(chosen.max(initial=0) + 1, bool)
    bits[chosen] = True
    packed = np.packbits(bits, bitorder="little").tobytes()
    return Source(*_identify(dataset), int.from_bytes(packed, "little"), None, flags)


def length_of(dataset: Any, sampler: Any) -> int | None:
    """The samples of a pass, if torch's own code and Python's can tell."""
    if type(sampler) is data.SubsetRandomSampler:
        return length_of(sampler.indices, None)
    if type(sampler) in (data.DistributedSampler, data.WeightedRandomSampler):
        return int(sampler.num_samples)
    if sampler is not None and type(sampler) not in (data.SequentialSampler, data.RandomSampler):
        return length_of(sampler, None)
    if given := getattr(sampler, "_num_samples", None):
        return int(given)
    if type(dataset) is data.Subset:
        return length_of(dataset.indices, None)
    is_safe = type(dataset) in (*_INDICES, Tensor, data.TensorDataset)
    return len(dataset) if is_safe else None


def tensors_in(batch: Any, depth: int = _DEPTH) -> Iterator[Tensor]:
    """Through plain containers, and the `data` in which a `UserDict` keeps its items."""
    if isinstance(batch, Tensor):
        yield batch
    elif depth and isinstance(batch, dict | list | tuple):
        for item in dict.values(batch) if isinstance(batch, dict) else batch[:_SAMPLED]:
            yield from tensors_in(item, depth - 1)
    elif depth:
        yield from tensors_in(getattr(batch, "__dict__", {}).get("data"), depth - 1)


def row_hashes(tensor: Tensor, most: int | None = None) -> tuple[int, ...]:
    """One for each sample, from values all over it. Empty if reading would wait for a device."""
    if not _is_plain(tensor) or not tensor.ndim or not tensor.numel() or tensor.is_complex():
        return ()
    rows = tensor.detach()[:most]
    rows = rows if rows.ndim == 2 else rows.reshape(rows.shape[0], -1)
    # An odd stride does not fall in step with the columns.
    if (stride := rows.shape[1] // _ROW_VALUES | 1) > 1:
        rows = rows[:, ::stride]
    # A copy, since `numpy()` keeps a tensor from ever being resized.
    values = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format).numpy()
    return tuple(map(hash, values.view(f"V{4 * values.shape[1]}").ravel().tolist()))
