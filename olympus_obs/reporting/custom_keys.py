"""A Logger's `custom_keys`: other summaries of a value, over other windows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..hooks.batch import BadBatch
from ..hooks.host import Host
from ..metrics.windowed import checked_window
from ..stats.scalars import Statistic, statistic
from ..stats.series import Series
from .lines import is_timing

CustomKeys = Mapping[str, Mapping[str, Any] | Sequence[Mapping[str, Any]]]

_OPTIONS = ("method_name", "window_size", "log_name")


class CustomKey:
    def __init__(self, key: str, options: Any, interval: int, by_epoch: bool) -> None:
        owner = f"Logger's custom key {key!r}"
        if not isinstance(options, Mapping) or options.keys() - _OPTIONS:
            raise ValueError(f"{owner} takes a dict of {', '.join(_OPTIONS)}, not {options!r}.")
        window = checked_window(owner, options.get("window_size", interval))
        if window == "epoch" and not by_epoch:
            raise ValueError(f"{owner} has the window 'epoch', which needs by_epoch=True.")
        self.key, self.label = key, options.get("log_name") or key
        if self.label == key and is_timing(key):
            raise ValueError(f"{owner} would replace a timing. Give it a log_name.")
        method = options.get("method_name", "mean")
        empty = statistic("last" if method == "current" else method, owner)
        self.series: Series[Statistic] = Series(empty, window)


def parse(custom_keys: CustomKeys | None, interval: int, by_epoch: bool) -> list[CustomKey]:
    parsed: dict[str, CustomKey] = {}
    for key, given in (custom_keys or {}).items():
        for options in given if isinstance(given, list | tuple) else [given]:
            custom = CustomKey(key, options, interval, by_epoch)
            if custom.label in parsed:
                twice = "replace {!r} twice" if custom.label == key else "repeat the log_name {!r}"
                raise ValueError(
                    f"Logger's custom_keys {twice.format(custom.label)}. Give each a log_name."
                )
            parsed[custom.label] = custom
    return list(parsed.values())


def add_batch(customs: list[CustomKey], observers: Host, reader: str) -> None:
    """A key that is not in the context is another observer's value, over this batch alone."""
    batch, values = observers.run.batch, None
    for custom in customs:
        if batch.context is not None and batch.context.get(custom.key) is not None:
            try:
                number = batch.number(custom.key)
            except BadBatch as error:
                raise error.blaming("Logger") from None
        else:
            values = observers.read_values(reader, quick=True) if values is None else values
            if not isinstance(number := values.get(custom.key), int | float):  # type: ignore[assignment]
                continue
        weight = 1 if is_timing(custom.key) else batch.weight_of(custom.key)
        custom.series.next(batch.clock).add(number, weight)
