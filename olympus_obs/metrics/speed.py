"""How fast training goes, and how long it has left."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..accumulators.accumulator import Accumulator
from ..accumulators.scalars import Total
from ..accumulators.series import Window
from ..observers.batch import Batch, Joined, Leftover, Observed
from ..observers.observer import schedule_of
from ..observers.view import Measurement
from .mergeable import MergeableMetric, series_of
from .options import checked_type


class Laps(Accumulator):
    __slots__ = ("batches", "data", "samples", "seconds", "tokens", "updates", "updating")

    def __init__(self) -> None:
        self.batches = self.samples = self.updates = 0
        #: `updating` is the seconds of those updates, with their micro-batches in earlier laps.
        self.seconds = self.data = self.updating = 0.0
        self.tokens = Total()


@dataclass(slots=True)
class _LapStart:
    """Where the lap under way began."""

    time: float = 0.0
    data: float = 0.0
    batches: int = 0
    updates: int = 0
    #: The seconds of the micro-batches since the last update; and whether there ever was one.
    unfinished: float = 0.0
    accumulates: bool = False
    first: bool = True
    #: Whether the laps so far are another process's.
    stale: bool = False
    #: Whether the lap began at an epoch's end, so that it may hold other work than a batch.
    between_epochs: bool = False


class Speed(MergeableMetric[Laps]):
    """`step_time`, `update_time`, `data_time`, `epoch_time`, `eta`, and rates a second.

    Rates are for the whole job, and leave out the time in observers and between epochs.
    `update_time` is given if an update takes several batches. A loop that tells only of its
    batches' ends does not show where an epoch's first batch begins, so that one is not timed.

    `step_time` includes the wait for data, which is `data_time` under `batches()` or `new_batch`.
    `eta` includes validation and saving. Rates and `eta` are measured anew after a resume.

    The rates are `samples_per_second` and, if the loop records `tokens`, `tokens_per_second`.

    Args:
        flops_per_sample: The floating-point operations of training on one sample, for `mfu`.
        peak_flops: The operations a second of which one device is capable, for `mfu`.
        name: A prefix for the names of the values.
        window: "epoch", "global", or a number of the latest batches.

    Example:
        obs = oo.ObserverList(oo.Speed(flops_per_sample=6e9, peak_flops=312e12))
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
        for option, flops in (("flops_per_sample", flops_per_sample), ("peak_flops", peak_flops)):
            if flops is not None and not checked_type("Speed", option, flops, Real) > 0:
                raise ValueError(f"Speed: {option} must be above 0, not {flops}.")
        super().__init__(name or "", window=window)
        self.flops_per_sample, self.peak_flops = flops_per_sample, peak_flops
        self.state.this_epoch, self.state.epoch_time = 0.0, None
        self._epoch_time = f"{name}_epoch_time" if name else "epoch_time"
        self._mark, self._epoch_began = _LapStart(), 0

    def empty(self) -> Laps:
        return Laps()

    on_plan_series = MergeableMetric.on_plan_series

    def on_join_list(self, task: Any) -> None:
        super().on_join_list(task)
        self._watch, self._clock = self.observers.run.timing, self.observers.clock
        self._start_lap()

    def _start_lap(self) -> None:
        watch, mark = self._watch, self._mark
        mark.time, mark.data = watch.began - watch.paused, watch.data
        mark.batches, mark.updates, mark.first = self._clock.batches, self._clock.global_step, True
        mark.between_epochs = False

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self._start_lap()
        self._mark.unfinished, self._epoch_began = 0.0, self._clock.earlier_batches

    def on_loader_restored(self, task: Any, restored: list[Any]) -> None:
        self._start_lap()

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self.on_start_train(task)
        self._mark.stale = True

    def on_start_epoch(self, task: Any, epoch: int) -> None:
        if self._clock.epoch_open:  # Or else this comes with the epoch's end.
            between_epochs = self._mark.between_epochs
            self._start_lap()
            self._mark.between_epochs = between_epochs

    def on_start_pass(self, task: Any) -> None:
        if self._clock.epoch_open or self._clock.batch:
            self._skip_lap()
        else:
            self._start_lap()

    def _skip_lap(self) -> None:
        """The time since the lap began is part of the epoch, but of no step."""
        self.state.this_epoch += max(0.0, self._watch.began - self._watch.paused - self._mark.time)
        self._start_lap()

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        if not self._clock.batch:  # The loop's own validation, between epochs.
            self._start_lap()

    def update(self, summary: Laps, batch: Batch) -> bool:
        watch, mark, clock = self._watch, self._mark, self._clock
        if mark.first:
            if clock.batches <= watch.origin[1]:  # The run began only when this batch was over.
                self._start_lap()
                return False
            if mark.between_epochs:
                self._skip_lap()
                return False
            mark.first = False
            if mark.stale:  # This batch goes to a new summary, and the given one is dropped.
                mark.stale = False
                series_of(self).clear()
                self.update(series_of(self).next(clock), batch)
                return False
        position = clock.earlier_batches + clock.batch
        batches, mark.batches = position - mark.batches, position
        copies = batches  # Only under a schedule does a batch stand for all since the last.
        now, data, step = watch.began - watch.paused, watch.data, clock.global_step
        if type(context := batch.context) is Joined:
            batches, copies, (now, data) = len(context.sizes), 1, context.lap_end
        elif type(context) is Observed and context.length > 1:
            batches, copies = context.length, 1
        elif batches != 1 and not schedule_of(self).throttled:
            batches = copies = 1
        seconds, updates = now - mark.time, step - mark.updates
        summary.seconds += seconds
        self.state.this_epoch += seconds
        summary.data += data - mark.data
        mark.time, mark.data, mark.updates = now, data, step
        if updates < batches:
            mark.accumulates = True
        if updates:
            summary.updates += updates
            summary.updating += mark.unfinished + seconds
            mark.unfinished = 0.0
        else:
            mark.unfinished += seconds
        summary.batches += batches if batch.size or type(batch.context) is not Leftover else 0
        summary.samples += batch.size * copies
        if batch.tokens is not None:
            summary.tokens.add(batch.number("tokens"), copies)
        return True

    def on_device_wait(self, task: Any, seconds: float) -> None:
        mark = self._mark
        if (laps := series_of(self).open) is not None and not mark.first:
            laps.seconds += seconds
            if self.observers.run.accumulating:
                mark.unfinished += seconds
            else:
                laps.updating += seconds
            self.state.this_epoch += seconds
            mark.time += seconds

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        now = self._watch.began - self._watch.paused
        self.state.epoch_time = self.state.this_epoch + max(0.0, now - self._mark.time)
        self.state.this_epoch, mark = 0.0, self._mark
        # An epoch of one batch has no other to be timed by.
        mark.between_epochs = self._clock.batches - self._epoch_began > 1
        mark.time, mark.first, self._epoch_began = now, True, self._clock.batches

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        """It times epochs too, so a run with no batches is no reason to warn."""

    def compute(self, summary: Laps) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if summary.batches:
            values["step_time"] = summary.seconds / summary.batches
            if self._mark.accumulates and summary.updates:
                values["update_time"] = summary.updating / summary.updates
            if self._watch.shows_data:
                values["data_time"] = summary.data / summary.batches
            if summary.seconds > 0:
                values |= self._rates(summary, self.observers.ranks.size)
        if self.state.epoch_time is not None:
            values["epoch_time"] = self.state.epoch_time
        return values and values | {"eta": self._watch.eta()}

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        values = super().on_read_interval(task, reader)
        values.pop(self._epoch_time, None)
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
