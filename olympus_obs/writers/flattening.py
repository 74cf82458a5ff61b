"""Values as a row holds them: side by side, in JSON's types, with files for the large ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..observers.view import Oversized
from ..runs.info import jsonable
from ..runs.rows import POSITION_KEYS

_NUMBERS, _POSITION = frozenset((float, int)), frozenset(POSITION_KEYS)


def is_flat(values: Mapping[str, Any]) -> bool:
    """Whether they are all numbers, which `flattened` would leave as they are."""
    return _NUMBERS.issuperset(map(type, values.values())) and _POSITION.isdisjoint(values)


def flattened(
    values: Mapping[Any, Any], store: Callable[[str, Any], str | None], prefix: str = ""
) -> dict[str, Any]:
    """Nested names are joined. A name that the row itself needs gains an underscore.

    `store` gets each value that is too large for a row, and gives its file's path, if any.
    """
    flat = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        label = f"{name}_" if name in POSITION_KEYS else name
        if _is_large(value):
            if (path := store(name, value)) is not None:
                flat[label] = path
        elif isinstance(value, Mapping):
            flat |= flattened(value, store, f"{name}_")
        elif _holds_large(value):
            flat |= flattened(dict(enumerate(value)), store, f"{name}_")
        else:
            flat[label] = jsonable(value, strict=False)
    return flat


def _is_large(value: Any) -> bool:
    return isinstance(value, Oversized) or hasattr(value, "to_file")


def _holds_large(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_is_large(v) or _holds_large(v) for v in items if type(v) not in _NUMBERS)
