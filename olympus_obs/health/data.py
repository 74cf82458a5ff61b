"""An order of samples that repeats, and a loop that mostly waits for them."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from ..observers.host import Host
from ..taps.backward import Backward
from ..taps.passes import LoaderPass, Source
from .check import Check, Examination

# With fewer different samples than this, chance may repeat an order.
_DISTINCT = 10

_WINDOW, _WINDOW_AT_END = 40, 5
# Any loader is slower than a toy model, and there is nothing to mend in so short a wait.
_SLOW = 0.002
_MOST = 0.6


class SameOrder(Check):
    codes = ("same-order-each-epoch",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._latest: dict[Source, tuple[LoaderPass, LoaderPass | None]] = {}
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._suspect: LoaderPass | None = None

    def backward_begins(self, backward: Backward) -> None:
        for pass_ in backward.passes:
            if not pass_.shuffles:
                continue
            latest, before = self._latest.get(pass_.source, (None, None))
            if latest is not pass_:
                if len(self._latest) > _DISTINCT:
                    self._latest.clear()
                self._latest[pass_.source] = pass_, (before := latest)
            if before is not None and len(pass_.order) >= _DISTINCT:
                self._latest[pass_.source] = pass_, None
                length = min(len(before.order), len(pass_.order))
                order = list(map(str, pass_.order[:length]))
                if len(set(order)) >= _DISTINCT and order == list(map(str, before.order[:length])):
                    self._suspect = pass_

    def step_ended(self, optimizer: Optimizer) -> None:
        pass_, self._suspect = self._suspect, None
        if optimizer not in self._optimizers:  # Another training may start from the same seed.
            self._optimizers.add(optimizer)
            self._latest = {key: (latest, None) for key, (latest, _) in self._latest.items()}
            return
        if pass_ is None:
            return
        fix = (
            "Call sampler.set_epoch(epoch) before each epoch."
            if pass_.sharded
            else "Seed torch, or the loader's generator, once and not in each epoch."
        )
        self.report(
            f"The {pass_.sampler} shuffles, but at step {self.examination.step} it gives the "
            f"samples in the same order as in the epoch before. {fix}"
        )


class DataBound(Check):
    codes = ("data-bound",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._readings: tuple[float, float, float] | None = None
        self._start_anew()

    def _start_anew(self) -> None:
        self._batches = self._slow = 0
        self._seconds = self._waited = 0.0

    def batch_ended(self, observers: Host) -> None:
        timing, before = observers.run.timing, self._readings
        now = self._readings = (
            timing.began - timing.paused,
            timing.data,
            self.examination.loop.waited,
        )
        # An epoch's first batch waits for workers to start, and follows whatever the loop did.
        if before is None or observers.clock.batch == 1:
            return
        waited = max(now[1] - before[1], now[2] - before[2])
        self._batches, self._slow = self._batches + 1, self._slow + (waited >= _SLOW)
        self._seconds, self._waited = self._seconds + now[0] - before[0], self._waited + waited
        if self._batches == _WINDOW:
            self._judge()

    def run_ends(self, observers: Host) -> None:
        if self._batches >= _WINDOW_AT_END and observers.clock.batches < 2 * _WINDOW:
            self._judge()

    def _judge(self) -> None:
        batches, slow, seconds, waited = self._batches, self._slow, self._seconds, self._waited
        self._start_anew()
        # Workers deliver in bursts, so not every batch is slow. One hitch is not enough either.
        if waited > _MOST * seconds and waited >= _SLOW * batches and slow >= max(4, batches / 5):
            self.report(
                f"The loop spent {min(1, waited / seconds):.0%} of its last {batches} batches "
                f"waiting for data, {waited / batches * 1000:.3g} ms a batch. Give the DataLoader "
                "more num_workers, or prepare the samples ahead."
            )
