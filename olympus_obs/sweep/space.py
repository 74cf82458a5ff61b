"""The values that a sweep may try, as `--vary` gives them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..masking import masked
from ..runs.sweeps import Dimension

Values = dict[str, Any]

_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]+)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MEANT_AS_RANGE = re.compile(r"\d\s*\.\.|\.\.\s*[\w+-]")
_PATH_OR_NESTED = re.compile(r'[/\\[({"]')
_WORDS = {"true": True, "false": False}


class Space:
    """Each of `options` is `NAME=a,b,c`, `NAME=a..b` or `NAME=a..b:log`.

    A comma inside brackets or double quotes belongs to its value, as in `[64,64],[128,128]`.
    Text with a slash is a path and never a range. A trial's `Values` are typed and masked, as
    they are stored and shown; the script gets the items of a list as they were written.
    """

    def __init__(self, options: Sequence[str]) -> None:
        self.dimensions: dict[str, Dimension] = {}
        self._texts: dict[str, list[str]] = {}
        self._spellings: dict[str, str] = {}
        for option in options:
            try:
                self._add(option)
            except ValueError as error:
                raise ValueError(f"--vary {masked(option)}: {error}.") from None

    def _add(self, option: str) -> None:
        spelling, equals, spec = (part.strip() for part in option.partition("="))
        name = stored_name(spelling)
        if not name or not equals:
            raise ValueError("write NAME=a,b,c for a list, or NAME=a..b for a range")
        if name in self.dimensions:
            raise ValueError(f"{name} is varied twice")
        self._spellings[name], items = spelling.lstrip("-"), _items(spec)
        if not all(items):
            raise ValueError("the list has an empty value" if any(items) else "the list is empty")
        if _MEANT_AS_RANGE.search(spec) and not _PATH_OR_NESTED.search(spec):
            self.dimensions[name] = _range(spec)
            return
        if spec.endswith(":log"):
            raise ValueError(":log goes with a range, as in 0.001..0.1:log")
        values = [_typed(item) for item in items]
        if len(set(values)) < len(values):
            raise ValueError("the list has a value twice")
        shown = [masked({name: value})[name] for value in values]
        if len(set(shown)) < len(shown):
            raise ValueError("secrets are not stored, so these values could not be told apart")
        self.dimensions[name], self._texts[name] = Dimension(shown), items

    @property
    def grid_size(self) -> int | None:
        """The number of combinations, if there is no range."""
        sizes = [len(texts) for texts in self._texts.values()]
        return math.prod(sizes) if len(sizes) == len(self.dimensions) else None

    def settings(self, values: Mapping[str, Any]) -> list[str]:
        """`NAME=VALUE` for each of a trial's values, as `--set` takes them."""
        return [f"{self._spellings[name]}={self._text(name, v)}" for name, v in values.items()]

    def _text(self, name: str, value: Any) -> str:
        listed = self.dimensions[name].values
        return repr(value) if listed is None else self._texts[name][listed.index(value)]


def stored_name(name: str) -> str:
    """As a run's parameters have it: `--batch-size` is `batch_size`."""
    return name.lstrip("-+").replace("-", "_")


def grid_point(dimensions: Mapping[str, Dimension], index: int) -> Values:
    """That combination of the lists, counted from 0 with the last list changing fastest."""
    values = {}
    for name, dimension in reversed(list(dimensions.items())):
        assert dimension.values is not None
        index, place = divmod(index, len(dimension.values))
        values[name] = dimension.values[place]
    return {name: values[name] for name in dimensions}


def _items(spec: str) -> list[str]:
    items, start, depth = [], 0, 0
    for token in re.finditer(r'"[^"]*"|[][(){},]', spec):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if token[0] == "," and not depth:
            items.append(spec[start : token.start()])
            start = token.end()
    if depth:
        raise ValueError("its brackets do not match")
    return [item.strip() for item in (*items, spec[start:])]


def _typed(text: str) -> Any:
    """Digits such as 007, or more than a float holds, are a name and stay text."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text) and not text.lstrip("+-").isdecimal() and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _range(spec: str) -> Dimension:
    ends, colon, scale = spec.partition(":")
    numbers = [_typed(end.strip()) for end in ends.split("..")]
    if len(numbers) != 2 or "..." in ends or any(type(n) not in (int, float) for n in numbers):
        raise ValueError("a range is two numbers and nothing else, as in 1..8 or 0.001..0.1:log")
    if colon and scale != "log":
        raise ValueError(f"only :log may follow a range, not :{scale}")
    low, high = map(float, numbers) if float in map(type, numbers) else numbers
    if low > high:
        raise ValueError("the range is reversed. Put its lower end first")
    if not math.isfinite(high - low):
        raise ValueError("the range is wider than a float can hold")
    if colon and low <= 0:
        raise ValueError(":log needs a range above 0")
    return Dimension(None, low, high, log=bool(colon))
