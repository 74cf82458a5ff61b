"""What `--set` asks for, and how its text becomes a value."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..masking import masked
from .messages import refuse

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0"), False)
#: `weight_decay = 0` may become a fraction, and `epochs = 5` may not.
_COUNT = re.compile(
    r"(?<![a-z])(n|num|epochs?|steps|iters|iterations|size|seed|dim|layers|heads|hidden|workers)"
    r"(?![a-z])",
    re.IGNORECASE,
)


class Changes:
    """The texts by name. Each source of parameters takes those that it knows."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)
        self.taken: set[str] = set()

    def take(self, name: str, convert: Callable[[str], Any]) -> Any:
        self.taken.add(name)
        try:
            return convert(self.texts[name])
        except ValueError as error:
            given = masked(f"{name}={self.texts[name]}")
            refuse(f"--set {given}: {masked(str(error))}")

    def refuse_the_rest(self, names: Iterable[str]) -> None:
        if unknown := [name for name in self.texts if name not in self.taken]:
            refuse(no_such_parameter(unknown, names))


def no_such_parameter(unknown: Iterable[str], names: Iterable[str]) -> str:
    known = ", ".join(names) or "none from argparse, Hydra or a constant at its top level"
    return f"--set {', '.join(unknown)}: the script has no such parameter. It has {known}."


def literal(text: str) -> Any:
    """What `text` is in Python, or else the text."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    return {"true": True, "false": False, "null": None}.get(text, text)


def converted(old: Any, name: str, text: str) -> Any:
    """`text` as a value of the kind that `old` is."""
    if isinstance(old, str):
        return text
    if isinstance(old, bool):
        if text.lower() not in _SWITCHES:
            raise ValueError("it needs true or false.")
        return _SWITCHES[text.lower()]
    new = literal(text)
    if old is None or new is None:
        return new
    if isinstance(old, int | float):
        try:
            number = new if type(new) in (int, float) else float(text)
        except ValueError:
            raise ValueError("it needs a number.") from None
        if isinstance(old, int) and number % 1 == 0:
            return int(number)
        if isinstance(old, int) and _COUNT.search(name):
            raise ValueError("it needs a whole number.")
        return float(number)
    if isinstance(old, list | tuple):
        if not isinstance(new, list | tuple):
            new = [converted(old[0] if old else None, name, word) for word in words_of(text)]
        return tuple(new) if isinstance(old, tuple) else list(new)
    if not isinstance(new, type(old)):
        raise ValueError(f"it needs a {type(old).__name__}, as Python writes one.")
    return new


def words_of(text: str) -> list[str]:
    """The items of `[1, 2]`, `1,2` or `1 2`."""
    items = literal(text)
    if isinstance(items, list | tuple):
        return list(map(str, items))
    return re.findall(r"[^\s,]+", text.strip("[]()"))
