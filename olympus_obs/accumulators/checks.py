"""Mistakes in a user's summary that would give a wrong number once two are merged."""

from __future__ import annotations

from collections import Counter
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from .accumulator import Accumulator, fields_of

_CHOICES = "Use Min(), Max() or Last() for such a number, and ByName(...) for several of a kind."


def check_summary(summary: Any, empty: Any, where: str, *, used: bool) -> None:
    """`summary` and `empty` come from two calls of `empty()`. The first may have been `used`."""
    if not isinstance(summary, Accumulator):
        raise TypeError(
            f"{where} gave a {type(summary).__name__}. Give an accumulator, such as Mean(), or "
            "several as Accumulator(hits=Sum(), seen=Sum())."
        )
    if summary is empty:
        raise TypeError(f"{where} is the same object each time. Make a new one at each call.")
    if type(summary).merge is not Accumulator.merge:
        return
    for name, field in fields_of(summary).items():
        place = f"{where}.{name}"
        if hasattr(Accumulator, name):
            raise TypeError(f"{place} hides a method of Accumulator. Give the field another name.")
        if not hasattr(empty, name):
            raise TypeError(f"{place} is missing, but update() sets it. Start it at 0.")
        if isinstance(field, Accumulator):
            check_summary(field, getattr(empty, name), place, used=used)
        elif isinstance(field, Tensor):
            raise TypeError(
                f"{place} {'has become' if used else 'is'} a tensor. Add tensors to a Sum() or a "
                "Total(), which count in 64 bits, hold no graph, and merge across devices."
            )
        elif not used and not _adds_nothing(field):
            raise TypeError(
                f"{place} is {field!r}. A field that is no accumulator merges by +, so it has to "
                f"start as 0, an array of zeros or an empty list. {_CHOICES}"
            )


def _adds_nothing(field: Any) -> bool:
    if isinstance(field, Number | np.ndarray):
        return bool(np.all(field == 0))
    return isinstance(field, list | tuple | Counter) and not field
