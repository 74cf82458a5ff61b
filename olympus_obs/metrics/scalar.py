"""Any number that the loop puts in the context."""

from __future__ import annotations

from typing import Any

from ..hooks.batch import Batch
from ..problems import warn
from ..stats.scalars import Statistic, statistic
from ..stats.series import Series, Window
from .windowed import Windowed


class Scalar(Windowed[Statistic], same_on_ranks=("label", "window", "key", "method")):
    """The mean, sum, min, max, median or last of `context[key]`.

    Batches without the key are passed over, as a gradient's norm exists only at updates.
    """

    fixed_state = ("name", "method")

    def __init__(
        self, key: str, method: str = "mean", window: Window = "epoch", *, name: str | None = None
    ) -> None:
        self.key, self.method = key, method
        self._statistic = statistic(method, "Scalar")
        super().__init__(name or key, window)
        self.state.seen, self.state.method = False, method
        self._other_keys: list[str] = []

    def empty(self) -> Statistic:
        return self._statistic()

    def update(self, batch: Batch, series: Series[Statistic]) -> None:
        if batch.context.get(self.key) is not None:
            number = batch.number(self.key)
            series.next(batch.clock).add(number, batch.weight_of(self.key))
            self.state.seen = True
        elif not self.state.seen:
            self._other_keys = list(map(str, batch.context))

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        if self._other_keys and not self.state.seen:
            warn(
                f"Scalar never found {self.key!r} in a context. The last one had "
                f"{', '.join(self._other_keys)}. Pass it to end_batch() or record()."
            )

    def compute(self, summary: Statistic) -> Any:
        return summary.result()
