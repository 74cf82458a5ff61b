"""The accumulator for what cannot be summed up: it keeps every sample."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from .accumulator import Array, Leaf

_RUN = 256


def _extended(chunks: Any, new: Any, join: Callable[[Any], Any]) -> Any:
    """`chunks` and `new`. Each full run of small chunks is joined, to spare their overhead."""
    chunks += new
    if len(chunks) >= _RUN and len(chunks[-_RUN]) < _RUN * len(chunks[-1]) // 2:
        return chunks[:-_RUN] + type(chunks)([join(chunks[-_RUN:])])
    return chunks


class Samples(Leaf):
    """Arrays to be joined along their first dimension. `add` takes them over without a copy."""

    __slots__ = ()

    def __init__(self) -> None:
        self.host = []
        self.remote = ()

    def add(self, chunk: Array | torch.Tensor) -> None:
        if isinstance(chunk, torch.Tensor):
            self.remote = _extended(self.remote, (chunk,), torch.cat)
        else:
            self.host = _extended(self.host, [chunk], np.concatenate)

    def merge(self, other: Self) -> None:
        if other.host:
            self.host = _extended(self.host, other.host, np.concatenate)
        if other.remote:
            self.remote = _extended(self.remote, other.remote, torch.cat)

    def land(self, arrays: list[Array]) -> None:
        self.add(np.concatenate(arrays))

    def joined(self) -> Array | None:
        chunks = self.read()
        return np.concatenate(chunks) if chunks else None

    def state_dict(self) -> dict[str, Any]:
        joined = self.joined()
        return {"host": [] if joined is None else [joined]}
