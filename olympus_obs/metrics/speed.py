"""How fast training goes, and how long it has left."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..hooks.batch import Leftover
from ..hooks.observer import schedule_of
from ..hooks.view import Measurement
from ..stats.accumulator import Accumulator
from ..stats.scalars import Total
from ..stats.series import Window
from .windowed import Windowed


class Laps(Accumulator):
    __slots__ = ("batches", "data", "samples", "seconds", "tokens")

    def __init__(self) -> None:
        self.batches = self.samples = 0
        self.seconds = self.data = 0.0
        self.tokens = Total()


@dataclass(slots=True)
class _Mark:
    """Where the lap under way began."""

    time: float = 0.0
    data: float = 0.0
    batches: int = 0
    first: bool = True
    #: Whether the laps so far are another process's.
    stale: bool = False


class Speed(Windowed[Laps], every={"batch": 1, "epoch": 1}):
    """Rates are for the whole job, and leave out the time in observers and between epochs.

    `mfu` needs `flops_per_sample`, and the `peak_flops` a second of one device.
    """

    priority = 100

    def __init__(
        self,
        flops_per_sample: float | None = None,
        peak_flops: float | None = None,
        *,
        name: str = "",
        window: Window = "epoch",
    ) -> None:
        if any(flops is not None and not flops > 0 for flops in (flops_per_sample, peak_flops)):
            raise ValueError("Speed: flops_per_sample and peak_flops must be above 0.")
        super().__init__(name, window)
        self.flops_per_sample, self.peak_flops = flops_per_sample, peak_flops
        self.state.this_epoch, self.state.epoch_time = 0.0, None
        self._mark = _Mark()

    def empty(self) -> Laps:
        return Laps()

    def on_join_list(self, task: Any) -> None:
        observers = self.observers
        super().on_join_list(task)
        self._watch = observers.run.timing
        self._start_lap()

    def _start_lap(self) -> None:
        watch, mark = self._watch, self._mark
        mark.time, mark.data = watch.began - watch.paused, watch.data
        mark.batches, mark.first = self.batch.clock.batches, True

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self._start_lap()

    def on_loader_restored(self, task: Any, placed: list[Any]) -> None:
        self._start_lap()

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self._start_lap()
        self._mark.stale = True

    def on_start_epoch(self, task: Any, epoch: int) -> None:
        if self.batch.clock.epoch_open:  # Or else this comes with the epoch's end.
            self._start_lap()

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        if not self.batch.clock.batch:  # The loop's own validation, between epochs.
            self._start_lap()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        watch, batch, series, mark = self._watch, self.batch, self.series, self._mark
        clock, batches = batch.clock, 1
        if mark.first:
            if clock.batches <= watch.origin[1]:  # The run began only when this batch was over.
                return self._start_lap()
            if mark.stale:
                series.clear()
            mark.first = mark.stale = False
        if schedule_of(self).throttled:  # This batch stands for all since the last.
            batches, mark.batches = clock.batches - mark.batches, clock.batches
        now = watch.began - watch.paused
        laps = series.open if series.ready_for == clock.epoch else series.next(clock)
        laps.seconds += now - mark.time
        self.state.this_epoch += now - mark.time
        laps.data += watch.data - mark.data
        mark.time, mark.data = now, watch.data
        laps.batches += batches if batch.size or type(context) is not Leftover else 0
        laps.samples += batch.size * batches
        if batch.tokens is not None:
            laps.tokens.add(batch.tokens, batches)

    def on_device_wait(self, task: Any, seconds: float) -> None:
        if (laps := self.series.latest()) is not None and not self._mark.first:
            laps.seconds += seconds
            self.state.this_epoch += seconds
            self._mark.time += seconds

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        now = self._watch.began - self._watch.paused
        self.state.epoch_time = self.state.this_epoch + max(0.0, now - self._mark.time)
        self.state.this_epoch, self._mark.time = 0.0, now

    def values_of(self, summary: Laps) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if summary.batches:
            watch, ranks = self.observers.run.timing, self.observers.ranks.size
            values["step_time"] = summary.seconds / summary.batches
            if watch.shows_data:
                values["data_time"] = summary.data / summary.batches
            if summary.seconds > 0:
                values |= self._rates(summary, ranks)
        if self.state.epoch_time is not None:
            values["epoch_time"] = self.state.epoch_time
        if values and (eta := self.observers.run.timing.eta()) is not None:
            values["eta"] = eta
        return {f"{self.label}_{key}": v for key, v in values.items()} if self.label else values

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        values = super().on_read_interval(task, reader)
        values.pop(f"{self.label}_epoch_time" if self.label else "epoch_time", None)
        return values

    def _rates(self, laps: Laps, ranks: int) -> dict[str, float]:
        # Merged laps add up the ranks' seconds too, so a ratio is always one rank's.
        per_rank = laps.samples / laps.seconds
        rates = {"samples_per_second": per_rank * ranks} if laps.samples else {}
        if tokens := laps.tokens.read():
            rates["tokens_per_second"] = tokens / laps.seconds * ranks
        if self.flops_per_sample and self.peak_flops:
            rates["mfu"] = per_rank * self.flops_per_sample / self.peak_flops
        return rates
