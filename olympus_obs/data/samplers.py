"""What a sampler or a stream with no `state_dict` keeps between passes: a count, or an order."""

from __future__ import annotations

import copy
import pickle
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from .loaders import samplers_of


class MovedAttributes:
    """The whole numbers, and lists and arrays of them, that samplers change in a pass."""

    def __init__(self) -> None:
        #: A checksum of each as the script built it. One that is built otherwise is not restored.
        self._built: dict[str, int] = {}
        self._at_start: dict[str, bytes] = {}
        self._moved: set[str] = set()

    def note_start(self, loader: Any) -> None:
        self._at_start = {key: _bytes(vars(s)[name]) for key, s, name in _attributes(loader)}
        self._built = {key: zlib.crc32(data) for key, data in self._at_start.items()} | self._built

    def note_moves(self, loader: Any) -> None:
        for key, sampler, name in _attributes(loader):
            if key in self._at_start and self._at_start[key] != _bytes(vars(sampler)[name]):
                self._moved.add(key)

    def state_dict(self, loader: Any) -> dict[str, Any]:
        self.note_moves(loader)
        return {
            key: {
                "built": self._built[key],
                "at_start": pickle.loads(self._at_start[key]),  # These bytes were never in a file.
                "now": copy.copy(vars(sampler)[name]),
            }
            for key, sampler, name in _attributes(loader)
            if key in self._moved and key in self._at_start
        }

    def restore(self, loader: Any, saved: Mapping[str, Any] | None, moment: str) -> None:
        for key, sampler, name in _attributes(loader):
            entry, live = (saved or {}).get(key), vars(sampler)[name]
            if entry and entry["built"] == zlib.crc32(_bytes(live)):
                self._moved.add(key)
                self._built[key] = entry["built"]
                vars(sampler)[name] = copy.deepcopy(entry[moment])


def _bytes(value: Any) -> bytes:
    return pickle.dumps(value, protocol=4)


def _is_indices(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) in (int, str) and _is_indices(item) for key, item in value.items())
    if type(value) is list:
        return set(map(type, value)) <= {int} or all(map(_is_indices, value))
    return type(value) is int or (type(value) is np.ndarray and value.dtype.kind in "iu")


def _attributes(loader: Any) -> Iterator[tuple[str, Any, str]]:
    """Torch's samplers keep nothing, and one that is told the epoch has moved on already."""
    dataset = getattr(loader, "dataset", loader)
    streams = {"dataset": dataset} if isinstance(dataset, IterableDataset) else {}
    for index, each in (*enumerate(samplers_of(loader)), *streams.items()):
        is_torchs = type(each).__module__.startswith("torch.")
        if not (is_torchs or hasattr(each, "load_state_dict") or hasattr(each, "set_epoch")):
            for name, value in list(getattr(each, "__dict__", {}).items()):
                # A stream's lists are its data.
                if type(value) is int if each is dataset else _is_indices(value):
                    yield f"{index}.{name}", each, name
