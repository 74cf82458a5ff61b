"""Ending a run whose loss is not finite."""

from __future__ import annotations

import math
from typing import Any

from ..accumulators.scalars import Mean
from ..metrics.mergeable import MergeableMetric, series_of
from ..observers.batch import Batch


class NaNGuard(MergeableMetric[Mean]):
    """Raises `FloatingPointError` on a loss that is not finite.

    On an accelerator or several ranks it does so at the next log row, epoch's end or checkpoint.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.NaNGuard())
    """

    priority = -100

    def __init__(self) -> None:
        super().__init__("nan_guard", window="global")
        self.state.checked_at = 0
        self._raised = self._suspect = False

    def empty(self) -> Mean:
        return Mean()

    def update(self, summary: Mean, batch: Batch) -> bool:
        loss = batch.number("loss")
        if type(loss) is float and math.isfinite(loss):
            return False
        self._suspect = type(loss) is float
        summary.add(loss, batch.weight_of("loss"))
        return True

    def compute(self, summary: Mean) -> Any:
        return summary.result()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        # The loop has dealt with it. Until now, every save would have raised.
        if self._raised and context and "loss" in context:
            self._raised = False
            series_of(self).clear()
        super().on_end_batch(task, step, input, context)
        if self._suspect:
            self._suspect = False
            if not self.observers.run.shared:
                self._check(f"at step {self.observers.clock.global_step}")

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.on_values_merged(task)
        super().on_end_epoch(task, epoch, context)

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self.on_values_merged(task)
        super().on_end_train(task, step)

    def on_weights_not_finite(self, task: Any, problem: str) -> None:
        raise FloatingPointError(f"NaNGuard: {problem}, so no checkpoint is saved.")

    def on_values_merged(self, task: Any) -> None:
        self.observers.wait_for_device(read=True)
        since, self.state.checked_at = self.state.checked_at, self.observers.clock.global_step
        self._check(f"between steps {since} and {self.state.checked_at}")

    def _check(self, when: str) -> None:
        mean = series_of(self).current().result()
        if mean is not None and not math.isfinite(mean):
            self._raised = True
            raise FloatingPointError(f"NaNGuard: the loss became {mean} {when}.")

    def value(self) -> dict[str, Any]:
        return {}
