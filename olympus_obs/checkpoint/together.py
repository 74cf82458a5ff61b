"""What the ranks do together for a checkpoint: failing alike, and handing state to rank 0."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..packing import pack
from ..ranks import Ranks


@contextmanager
def together(ranks: Ranks, point: str) -> Iterator[None]:
    """If the body raises on any rank, all raise the error of the first such rank."""
    if ranks.size == 1:
        yield
        return
    own = None
    try:
        yield
    except Exception as error:
        own = error
    for rank, failure in enumerate(ranks.gather(point, own and _sendable(own))):
        if failure is not None:
            if own is not None and rank == ranks.rank:
                raise own
            failure.add_note(f"This happened on rank {rank}, at {point}.")
            raise failure


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _as_bytes(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def gathered_by_first(state: Any, ranks: Ranks) -> list[Any]:
    """Every rank's `state` on rank 0, and its own on the others."""
    if ranks.size == 1:
        return [state]
    # Plain pickling, as collectives do it, fails for some of torch's types.
    others = ranks.gather("gathering a checkpoint", _as_bytes(state) if ranks.rank else b"")[1:]
    loaded = (torch.load(io.BytesIO(data), "cpu", weights_only=True) for data in others)
    return [state] if ranks.rank else [state, *loaded]


def unlike_first_rank(parts: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Those of this rank's `parts` that differ from rank 0's."""
    parts = pack(parts, "The objects", copy=False, host=True)
    own = {name: zlib.crc32(_as_bytes(part)) for name, part in parts.items()}
    first = ranks.gather("comparing objects", own)[0]
    return {name: parts[name] for name in own if own[name] != first.get(name)}
