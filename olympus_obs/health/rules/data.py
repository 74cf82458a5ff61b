"""The order in which samples come, and the time that they take."""

from __future__ import annotations

import weakref
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from torch.optim import Optimizer

from ...probes.events import CLASS_LOSSES, Source, WorkersDrew
from ...script.passes import TRAINS, Pass
from ..records import BackwardPass, LoadedBatch, SeenLoss
from ..rule import Rule

_MOST_SOURCES = 16


class SameOrder(Rule):
    """A sampler that shuffles gave the same order again. Not reported: data that is not shuffled,
    and another training from the same seed.
    """

    code = "same-order-each-epoch"
    #: With fewer different samples than this, chance may repeat an order.
    distinct = 10

    def start(self) -> None:
        #: The first samples of each source's latest pass, and of the one before if it trained.
        self._orders: dict[Source, tuple[Pass, list[str], list[str]]] = {}
        self._suspect: Pass | None = None

    def optimizer_found(self, optimizer: Optimizer) -> None:
        self._orders = {
            key: (*each[:2], []) for key, each in self._orders.items() if each[0].uses <= 1
        }
        self._suspect = None

    def batch_fetched(self, batch: LoadedBatch) -> None:
        pass_ = batch.pass_
        if not pass_.start.shuffles or batch.indices is None or batch.number >= self.distinct:
            return
        latest, order, before = self._orders.get(pass_.source, (None, [], []))
        if latest is not pass_:
            if len(self._orders) > _MOST_SOURCES:
                self._orders.clear()
            order, before = [], order if latest is not None and latest.state in TRAINS else before
            self._orders[pass_.source] = pass_, order, before
        if len(order) < self.distinct:
            order += map(str, batch.indices)
            self.facts.look_closely(1 + (len(order) < self.distinct))
            if len(set(order)) >= self.distinct and order == before:
                self._suspect = pass_

    def step_ended(self, optimizer: Optimizer) -> None:
        if (pass_ := self._suspect) is not None and pass_.state in TRAINS:
            fix = (
                "Call sampler.set_epoch(epoch) before each epoch."
                if pass_.start.sharded or pass_.start.sampler == "DistributedSampler"
                else "Seed torch, or the loader's generator, once and not in each epoch."
            )
            self.report(
                f"The {pass_.start.sampler} shuffles, but at step {self.facts.step} it gives the "
                f"samples in the same order as in the epoch before. {fix}"
            )


class SortedLabels(Rule):
    """All through an epoch, each class came in one run. Not reported: a loader that shuffles,
    batches that are sorted only within, the losses of a GAN, and labels that come back.
    """

    code = "sorted-labels"
    #: The least mean length of a run and updates of an epoch; and the most that one class has.
    run, updates, largest_share = 5, 4, 0.9
    most_labels = 4096

    def start(self) -> None:
        #: Each class so far, in order, with the backward pass that it was first seen in.
        self._runs: dict[float, int] = {}
        self._labels = self._latest = 0
        self._pass: Pass | None = None

    def loss_called(self, loss: SeenLoss) -> None:
        call, targets = loss.call, loss.target
        is_unbatched = call.name in CLASS_LOSSES and not targets.ndim
        if call.classes or is_unbatched or call.name.startswith("binary_cross"):
            if is_unbatched or targets.numel() == call.rows <= self.most_labels:
                labels = targets.detach().flatten().clone()
                self.if_trained(loss, partial(self._look, labels, self.facts.line()))
        elif call.name == "cross_entropy" and targets.ndim == 2:
            self.if_trained(loss, partial(self._look, targets.argmax(1), self.facts.line()))

    def _look(self, labels: Any, line: str, backward: BackwardPass) -> None:
        pass_, self._line = backward.pass_, line
        if self.facts.has_rivals or len(backward.calls) > 1 or (pass_ and pass_.start.shuffles):
            return self.stop()
        self.read([labels], partial(self._add, pass_, self.facts.backwards))

    def _add(self, pass_: Pass | None, update: int, labels: list[float]) -> None:
        self._latest = update
        if pass_ is not self._pass and self._runs:
            # Only a second pass over the same classes shows that it was no one task of many.
            is_again = pass_ and self._pass and labels[:1] == list(self._runs)[:1]
            return self._judge() if is_again else self.stop()
        self._pass = pass_
        for label, _ in groupby(labels):
            classes = list(self._runs)
            if label % 1 or label in classes[:-1]:
                is_monotonic = classes in (sorted(classes), sorted(classes, reverse=True))
                is_restart = label == next(iter(classes), None) and len(set(labels)) <= len(classes)
                is_sure = pass_ is None and is_restart and (is_monotonic or len(classes) > 4)
                return self._judge() if is_sure and label == labels[0] else self.stop()
            self._runs.setdefault(label, update)
        self._labels += len(labels)
        if pass_ is None or len(self._runs) == 1:
            self.facts.look_closely()

    def run_ended(self) -> None:
        if self._pass is not None and self._pass.is_complete and len(self._runs) > 2:
            self._judge()

    def _judge(self) -> None:
        spans = [b - a for a, b in pairwise([*self._runs.values(), self._latest])]
        is_long = self._labels >= max(60, self.run * len(spans)) and sum(spans) >= self.updates
        if is_long and max(spans) <= self.largest_share * sum(spans):
            fix = (
                "Give the DataLoader shuffle=True" if self._pass else "Shuffle the rows each epoch"
            )
            self.report(
                f"The labels of the loss{self._line} came sorted by class, one after the other of "
                f"{len(spans)} classes, so each step unlearns the classes before. {fix}."
            )
        self.stop()


class RepeatedSamples(Rule):
    """A loader's workers give the same samples, or draw the same random numbers as each other or as
    in the epoch before. The latter is seen only in forked workers. Not reported: fixed noise in
    held-out data, and duplicates that the data itself has.
    """

    code = "repeated-samples"
    share, least_rows, most_rows = 0.8, 16, 16_384

    def start(self) -> None:
        self._pass: Pass | None = None
        #: The rows that the first worker has given in that pass, and the second.
        self._rows: tuple[list[int], list[int]] = [], []
        self._drew: WorkersDrew | None = None
        self._draws: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()
        self._suspects: list[tuple[Pass, str]] = []

    def workers_drew(self, event: WorkersDrew) -> None:
        self._drew = event
        self.facts.look_closely()

    def batch_fetched(self, batch: LoadedBatch) -> None:
        pass_, workers = batch.pass_, batch.pass_.start.workers
        if self._drew is not None:
            self._compare_draws(self._drew, pass_)
        if workers < 2 or self.facts.epochs or len(self._rows[0]) > self.most_rows:
            return
        if self._pass is None or (self._pass is not pass_ and self._pass.state not in TRAINS):
            self._pass, self._rows = pass_, ([], [])
        if self._pass is pass_ and batch.number % workers < 2:
            self._rows[batch.number % workers].extend(batch.rows)
            if batch.indices is None:  # Each may shuffle its own copy, so all have to be seen.
                self.facts.look_closely(workers + 1)
            if batch.number % workers and batch.number < 16 * workers:
                self._compare_rows(pass_, in_order=True)

    def _compare_draws(self, event: WorkersDrew, pass_: Pass) -> None:
        self._drew, dataset = None, event.dataset and event.dataset()
        if dataset is None or not (draws := [each for own in event.draws for each in own]):
            return
        earlier, self._draws[dataset] = self._draws.get(dataset, set()), set(draws)
        # Equal states after a batch suffice, even where each had its own before.
        ends = {(number, after or before) for number, before, after in draws}
        if len(ends) < len(draws):
            seen = "The workers of the training loader draw the same random numbers as each other"
        elif earlier.intersection(draws):
            seen = "The training loader's workers draw the same random numbers in each epoch"
        else:
            return
        fix = (
            "Each gets a copy of the generator as it is. Seed it in a worker_init_fn with "
            "torch.initial_seed(), or draw from torch's own."
        )
        self._suspects.append((pass_, f"{seen}, so the augmentations repeat. {fix}"))

    def _compare_rows(self, pass_: Pass, in_order: bool) -> None:
        first, second = self._rows
        own, other = set(first), set(second)
        is_varied = len(own) >= max(self.least_rows, self.share * len(first))
        is_same = first == second if in_order else len(own & other) >= self.share * len(own)
        if is_varied and is_same and (in_order or pass_.last_indices is None):
            message = (
                f"The {pass_.start.workers} workers of the training loader give the same samples, "
                "so each comes that often in an epoch. Give each worker its own part of the data, "
                "or its own seed, by torch.utils.data.get_worker_info()."
            )
            self._suspects.append((pass_, message))

    def backward_started(self, backward: BackwardPass) -> None:
        suspects, self._suspects = self._suspects, []
        for pass_, message in suspects:
            if pass_.state in TRAINS:
                self.report(message)

    def epoch_ended(self) -> None:
        if self._pass is not None:
            self._compare_rows(self._pass, in_order=False)
        self._pass, self._rows = None, ([], [])

    def optimizer_found(self, optimizer: Optimizer) -> None:
        if self.facts.updates:  # Another training may start from the same seed.
            self._draws.clear()
            self._suspects = []


class DataBound(Rule):
    """Over 60% of the time goes to waiting for data. Not reported: waits of under 2 ms a batch, and
    the wait for an epoch's first batch.
    """

    code = "data-bound"
    # Any loader is slower than a toy model, and there is nothing to mend in so short a wait.
    share, slow, batches, batches_at_end = 0.6, 0.002, 40, 5

    def start(self) -> None:
        self._batches = self._slow = 0
        self._seconds = self._waited = 0.0

    def look_started(self) -> None:
        self._readings: tuple[object, float, float] | None = None

    def backward_started(self, backward: BackwardPass) -> None:
        facts, pass_, before = self.facts, backward.pass_, self._readings
        if facts.run is None or facts.clock is None:
            return
        timing = facts.run.timing
        if pass_ is not None:
            place, data = (pass_, pass_.batches), facts.interpreter.timesheet.seconds["data"]
        else:
            place, data = (facts.clock.epoch, facts.clock.batch + 1), timing.data  # type: ignore[assignment]
        if before is not None and place == before[0]:
            return
        now = self._readings = place, backward.time - timing.paused, data
        # An epoch's first batch waits for workers to start, and follows whatever the loop did.
        if before is None or place[1] == 1:
            return
        seconds, waited = now[1] - before[1], now[2] - before[2]
        self._batches, self._slow = self._batches + 1, self._slow + (waited >= self.slow)
        self._seconds, self._waited = self._seconds + seconds, self._waited + waited
        if waited >= self.slow and waited > self.share * seconds:
            self.facts.look_closely(8)
        if self._batches == self.batches:
            self._judge()

    def run_ended(self) -> None:
        if self._batches >= self.batches_at_end and self.facts.backwards < 2 * self.batches:
            self._judge()

    def _judge(self) -> None:
        batches, slow, seconds, waited = self._batches, self._slow, self._seconds, self._waited
        self.start()
        # Workers deliver in bursts, so not every batch is slow. One hitch is not enough either.
        is_steady = waited >= self.slow * batches and slow >= max(4, batches / 5)
        if waited > self.share * seconds and is_steady:
            self.report(
                f"The loop spent {min(1, waited / seconds):.0%} of its last {batches} batches "
                f"waiting for data, {waited / batches * 1000:.3g} ms a batch. Give the DataLoader "
                "more num_workers, or prepare the samples ahead."
            )
