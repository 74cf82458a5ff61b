"""Checks of the options that several metrics take."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

from ..accumulators.series import Window
from ..observers.schedule import checked_count

#: The items of the context that a metric compares, unless it is given other `keys`.
KEYS = ("predictions", "targets")

_KINDS = {str: "text", bool: "True or False", Integral: "a whole number", Real: "a number"}


def checked_type(owner: str, name: str, value: Any, kind: type, optional: bool = False) -> Any:
    if (optional and value is None) or (kind is bool and value in (True, False)):
        return value
    # An array or a tensor of one item stands for that item.
    item = value.item() if getattr(value, "shape", None) == () else value
    if kind is Integral and isinstance(item, float) and item.is_integer():
        item = int(item)
    if kind is str and type(item) is int:  # A name may be a number, as from `enumerate`.
        item = str(item)
    if not isinstance(item, kind) or isinstance(item, bool):
        also = " or None" if optional else ""
        raise TypeError(f"{owner}: {name} must be {_KINDS[kind]}{also}, not {value!r}.")
    return item


def check_fits(owner: str, name: str, value: Any, fits: bool, wanted: str) -> None:
    """For an option that no single type describes."""
    if not fits:
        raise TypeError(f"{owner}: {name} must be {wanted}, not a {type(value).__name__}.")


def checked_window(owner: str, window: Any) -> Window:
    if window in ("epoch", "global"):
        return str(window)
    return checked_count(owner, "window, unless it is 'epoch' or 'global',", window)


def checked_keys(owner: str, keys: Any, count: int | None = None) -> tuple[str, ...]:
    names = () if isinstance(keys, str) or not hasattr(keys, "__iter__") else tuple(keys)
    if not names or not all(isinstance(n, str) for n in names) or count not in (None, len(names)):
        example = KEYS if count or not isinstance(keys, str) else (keys,)
        raise TypeError(
            f"{owner}: keys must be {count or 'a list of'} names of items in the context, such as "
            f"{example}, not {keys!r}."
        )
    return names
