"""Reading a value as the type of the setting that it replaces.

YAML goes by looks, so that 007 is 7 and `no` is false. A setting that is text needs them as they
were written.
"""

from __future__ import annotations

import dataclasses
import typing
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from ..registry import PRIORITIES

#: Words that stand in for a number or a flag, as in `batch_size: auto` or `window: epoch`.
_STAND_INS = {"auto", "all", "none", "off", "inf", "min", "max", "full", "epoch", "run", "global"}
_STAND_INS |= {"???", *(name.lower() for name in PRIORITIES)}


def declared(hint: Any) -> Any:
    """An example of a dataclass's types: a value for each field whose type settles it."""
    arguments = [each for each in typing.get_args(hint) if each is not NoneType]
    origin = typing.get_origin(hint)
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint if isinstance(hint, type) else type(hint))
        return {field.name: declared(hints[field.name]) for field in dataclasses.fields(hint)}
    if origin in (typing.Union, UnionType):
        return declared(arguments[0]) if len(arguments) == 1 else ...
    if origin in (list, tuple) and arguments:
        return [declared(arguments[0])]
    return "" if hint is str or hint is Path else None


def as_setting(value: Any, written: Any, examples: list[Any], *, override: bool) -> Any:
    """`value` in the type of the first example that has one. `written` is the same tree, as text.

    An example of `...` allows any type. A file's value becomes text only if its spelling would be
    lost, and its numbers stay as they are.
    """
    if isinstance(value, dict) and len(value) == len(written):
        return {
            key: as_setting(item, text, [below(e, key) for e in examples], override=override)
            for (key, item), text in zip(value.items(), written.values(), strict=True)
        }
    if isinstance(value, list):
        items = [_item_of(example) for example in examples]
        pairs = zip(value, written, strict=True)
        return [as_setting(item, text, items, override=override) for item, text in pairs]
    if not isinstance(value, int | float) or written.lower() in ("true", "false"):
        return value
    if isinstance(example := typed_example(examples), str | Path):
        return written if override or written != str(value) else value
    if not override or isinstance(value, bool):
        return value
    if isinstance(example, bool):
        return bool(value) if value in (0, 1) else value
    if isinstance(example, int) and isinstance(value, float) and value.is_integer():
        return int(value)
    return float(value) if isinstance(example, float) and abs(value) < 2**53 else value


def below(example: Any, key: Any) -> Any:
    """The example for one key or index of a setting."""
    if isinstance(example, list | tuple) and isinstance(key, int) and example:
        return example[min(key, len(example) - 1)]
    return example.get(key) if isinstance(example, dict) else None


def _item_of(example: Any) -> Any:
    """A new list replaces the old one whole, so only a type that all items share carries over."""
    is_list = isinstance(example, list | tuple)
    return example[0] if is_list and len(set(map(type, example))) == 1 else None


def is_stand_in(text: str) -> bool:
    """Whether `text` may take the place of a value of any type, as a reference to one does."""
    is_reference = text.startswith("${") and text.find("}") == len(text) - 1
    return is_reference or text.lower() in _STAND_INS


def typed_example(examples: list[Any]) -> Any:
    """The first that settles the setting's type."""
    return next(filter(_has_a_type, examples), None)


def _has_a_type(example: Any) -> bool:
    return not is_stand_in(example) if isinstance(example, str) else example is not None
