"""Restoring a plain dict or list in place, so that all who hold it see the saved values."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def refill(live: Any, saved: Any, seen: set[int] | None = None) -> Any:
    """`live` with the contents of `saved`; or `saved`, where `live` cannot hold them.

    Inner dicts and lists are kept too, and so are tensors that an optimizer may be training.
    """
    seen = set() if seen is None else seen
    if id(live) in seen:  # One object stood under two keys, whose values have parted since.
        return saved
    if isinstance(live, dict) and isinstance(saved, dict):
        seen.add(id(live))
        old = live if isinstance(live, defaultdict) and live.default_factory else None
        items = {
            key: refill(live.get(key) if old is None else old[key], item, seen)
            for key, item in saved.items()
        }
        live.clear()
        for key, item in items.items():
            live[key] = item
        return live
    if isinstance(live, list) and isinstance(saved, list):
        seen.add(id(live))
        kept = [refill(old, item, seen) for old, item in zip(live, saved, strict=False)]
        live[:] = kept + saved[len(kept) :]
        return live
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        if live.requires_grad and live.is_leaf and live.shape == saved.shape:
            with torch.no_grad():
                return live.copy_(saved)
        return saved.to(live.device)
    return saved
