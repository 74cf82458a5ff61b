"""A Logger's `custom_keys`: other summaries of a value, over other windows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..accumulators.scalars import Statistic, statistic
from ..accumulators.series import Series
from ..metrics.options import checked_window
from ..observers.batch import BadBatch
from ..observers.host import Host
from .lines import is_timing

CustomKeys = Mapping[str, Mapping[str, Any] | Sequence[Mapping[str, Any]]]

_OPTIONS = ("method_name", "window_size", "log_name")


@dataclass
class _Epoch:
    """A clock on which what is measured just after an epoch's last batch is still in that epoch."""

    epoch: int
    has_epochs: bool


class Measured:
    """The values that are published or validated under one name, each counted once.

    Every rank gets all of them, so this series is kept out of the sight of the ranks' merge.
    """

    def __init__(self, key: str, series: Series[Statistic]) -> None:
        self._key, self.series = key, series
        self._waiting: list[float] = []
        self._taken_early = 0  # Of the values whose `receive` is still to come.
        #: Whether the values have come once a batch. None before the first.
        self.steady: bool | None = None
        #: Whether the key's values come from somewhere else.
        self.unused = False

    def receive(self, values: Mapping[str, Any]) -> None:
        if self.unused or not isinstance(number := values.get(self._key), int | float):
            return
        if self._taken_early:
            self._taken_early -= 1
        else:
            self._waiting.append(number)

    def has_news(self, observers: Host) -> bool:
        """A row is written before the values of its own step are delivered, so this looks ahead."""
        coming = (values.get(self._key) for values in observers.run.undelivered)
        numbers = [number for number in coming if isinstance(number, int | float)]
        self._waiting += numbers[self._taken_early :]
        self._taken_early = len(numbers)
        return bool(self._waiting)

    def end_batch(self, observers: Host) -> None:
        if not self.unused and (self.has_news(observers) or self.steady is not None):
            self.steady = self.steady is not False and len(self._waiting) == 1
            self._add(observers)

    def end_epoch(self, observers: Host) -> None:
        """A window of batches takes its values with the next batch."""
        open_ended = not isinstance(self.series.window, int)
        if open_ended and not self.unused and not self.steady and self.has_news(observers):
            self.steady = False
            self._add(observers)

    def _add(self, observers: Host) -> None:
        clock = observers.clock
        statistic = self.series.next(_Epoch(clock.current_epoch, clock.has_epochs))
        for number in self._waiting:
            statistic.add(number, 1)
        self._waiting = []

    def state_dict(self) -> tuple[Any, ...]:
        return self.series.state_dict(), self._waiting, self._taken_early, self.steady, self.unused

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        series, waiting, self._taken_early, self.steady, self.unused = state
        self._waiting = list(waiting)
        self.series.load_state_dict(series)


class CustomKey:
    """`series` takes the key's value at each batch, weighed by that batch."""

    def __init__(self, key: str, options: Any, interval: int, by_epoch: bool) -> None:
        owner = f"Logger's custom key {key!r}"
        if not isinstance(options, Mapping) or options.keys() - _OPTIONS:
            raise ValueError(f"{owner} takes a dict of {', '.join(_OPTIONS)}, not {options!r}.")
        window = checked_window(owner, options.get("window_size", interval))
        if window == "epoch" and not by_epoch:
            raise ValueError(f"{owner} has the window 'epoch', which needs by_epoch=True.")
        self.key, self.label = key, options.get("log_name") or key
        method = options.get("method_name", "mean")
        for name, text in {"name": key, "log_name": self.label, "method_name": method}.items():
            if not isinstance(text, str):
                raise TypeError(f"{owner} needs a text as its {name}, not {text!r}.")
        if self.label == key and is_timing(key):
            raise ValueError(f"{owner} would replace a timing. Give it a log_name.")
        empty = statistic("last" if method == "current" else method, owner)
        self.series: Series[Statistic] = Series(empty, window)
        self.measured = Measured(key, Series(empty, window))
        self._sums = method == "sum"

    def result(self) -> float | None:
        """A window in which nothing was measured has the value that still stands, or a sum of 0."""
        if self.measured.steady is False:
            result = self.measured.series.current().result()
            if result is not None or self._sums:
                return 0 if result is None else result
        return self.series.current().result()


def parse(custom_keys: CustomKeys | None, interval: int, by_epoch: bool) -> list[CustomKey]:
    if not isinstance(custom_keys or {}, Mapping):
        raise TypeError(
            "Logger: custom_keys is a dict by the values' names, such as "
            f"{{'loss': {{'method_name': 'max'}}}}, not {custom_keys!r}."
        )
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
        measured = custom.measured
        if measured.steady is None and not measured.unused:
            measured.unused = not measured.has_news(observers)
        weight = 1 if is_timing(custom.key) else batch.weight_of(custom.key)
        custom.series.next(batch.clock).add(number, weight)
