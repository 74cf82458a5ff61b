"""The base of observers that sum batches up over a window."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, ClassVar, Generic

from ..hooks.batch import BadBatch, Batch, Blank, Leftover
from ..hooks.observer import Observer
from ..hooks.schedule import checked_count
from ..hooks.view import Clock
from ..stats.series import A, Series, Window


def checked_window(owner: str, window: Any) -> Window:
    if window in ("epoch", "global"):
        return str(window)
    return checked_count(owner, "window, unless it is 'epoch' or 'global',", window)


class Windowed(
    Observer, Generic[A], every={"batch": 1}, keep_defaults=True, same_on_ranks=("label", "window")
):
    """A subclass says what an empty summary is, how a batch adds to it, and what it comes to.

    Windows, log intervals, devices, ranks and resuming follow from that.
    """

    #: Fields of `state` that say what is summed up. A state in which they differ is refused.
    fixed_state: ClassVar[tuple[str, ...]] = ("name",)
    #: `"min"` or `"max"`, if one is better.
    better: str | None = None

    def __init__(self, name: str, window: Window) -> None:
        super().__init__()
        self.label = self.state.name = name
        self.window = checked_window(type(self).__name__, window)
        self.series: Series[A] = Series(self.empty, self.window)
        self.state.series = self.series
        self.batch = Batch(Clock(time.perf_counter))

    def empty(self) -> A:
        raise NotImplementedError

    def update(self, batch: Batch, series: Series[A]) -> None:
        """Checks the batch, raising `BadBatch`, and adds it to `series.next(batch.clock)`."""
        raise NotImplementedError

    def compute(self, summary: A) -> Any:
        """None where the value is undefined."""
        raise NotImplementedError

    def on_join_list(self, task: Any) -> None:
        observers = self.observers
        self.batch = observers.run.batch

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if context is None or type(context) is Blank:
            return
        batch = self.batch
        if context is not batch.context or input is not batch.input:  # A subclass changed them.
            batch = Batch(batch.clock)
            batch.fill(input, context)
        try:
            self.update(batch, self.series)
        except BadBatch as error:
            if not (type(context) is Leftover and error.kind is KeyError):
                raise error.blaming(self.name()) from None

    def values_of(self, summary: A) -> dict[str, Any]:
        result = self.compute(summary)
        return {} if result is None else {self.label: result}

    def value(self) -> dict[str, Any]:
        return self.values_of(self.series.current())

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        # A window of the user's choosing holds in logs too, and so does their own `value`.
        if self.window != "epoch" or type(self).value is not Windowed.value:
            return self.value()
        return self.values_of(self.series.take(reader))

    def modes(self) -> dict[str, str]:
        return {self.label: self.better} if self.better else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for field in self.fixed_state:
            own = getattr(self.state, field)
            if (saved := state_dict.get(field, own)) != own:
                raise ValueError(f"the saved state is of {saved!r}, not of {own!r}")
        super().load_state_dict(state_dict)
