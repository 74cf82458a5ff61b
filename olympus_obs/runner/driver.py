"""Turning what the interpreter reads into a list's ordinary events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import torch

from ..health.observer import Health
from ..listening import Connection, listen
from ..losses.weighing import total
from ..metrics.accuracy import Accuracy
from ..metrics.confusion import F1, ConfusionMatrix, MeanIoU, Precision, Recall
from ..metrics.loss import Loss
from ..metrics.mergeable import MergeableMetric
from ..metrics.scalars import Scalar, Scalars
from ..metrics.speed import Speed
from ..observers.batch import Observed
from ..observers.observer import Callback, Observer
from ..observers.observer_list import ObserverList
from ..probes.events import Detail, GroupEnding, Term
from ..probes.stream import Deliberate
from ..probes.subscribing import Subscription
from ..problems import warn
from ..script.evaluations import Evaluation, Share, means
from ..script.listener import Listener
from ..script.passes import Pass
from ..script.updates import Update

#: Ranks share their evaluations so often, and an evaluation on a device with no loader is read.
INTERVAL = 10
_WITHOUT_SCORES = (Loss, Scalar, Scalars, Speed, ConfusionMatrix, F1, MeanIoU, Precision, Recall)


def detail_for(observers: Iterable[Observer]) -> Detail:
    """Large scores are kept until the update only for an observer that may need them."""

    def needs_scores(observer: Any) -> bool:
        if type(observer) is Accuracy:
            return bool(observer.top_k != 1)
        if isinstance(observer, MergeableMetric):
            return type(observer) not in _WITHOUT_SCORES
        return isinstance(observer, Callback) or not observer.__module__.startswith("olympus_obs.")

    observers = list(observers)
    if observers and all(type(each) is Health for each in observers):
        return Detail.NONE  # It reads the losses of its close looks itself.
    return Detail.SCORES if any(map(needs_scores, observers)) else Detail.LABELS


class Driver(Listener):
    """It sends one batch for each update, so a micro-batch is no event of the list's.

    Ranks talk to each other only where an update is made. In a backward pass one stage of a
    pipeline waits for the next, and a script may evaluate on one rank alone.
    """

    obs: ObserverList
    connection: Connection

    def __init__(self) -> None:
        self._waited = self._idle = 0.0
        self._unshared: list[tuple[str, Share]] = []
        self._owes_sharing = False
        self._read_at: dict[str, int] = {}

    def connect(self, timer: Callable[[], float]) -> None:
        """To the calling thread's loop."""
        self.connection = listen(self, timer)
        self.interpreter = self.connection.interpreter
        self._group_end = Subscription({GroupEnding: self._end_with_group}, self.connection.fail)
        self._waited, self._idle = self.interpreter.timesheet.seconds["data"], 0.0

    def disconnect(self) -> None:
        self.connection.remove(self)
        self._group_end.close()

    @property
    def is_connected(self) -> bool:
        return self in self.connection.listeners

    def start(self, obs: ObserverList) -> None:
        self.obs, self._clock, self._timing = obs, obs.clock, obs.run.timing
        sheet = self.interpreter.timesheet
        self._phases_before = dict(sheet.seconds)
        self._waited, self._idle = sheet.seconds["data"], sheet.idle
        self.send(obs.start_train)
        obs.run.batch.losses.stop()  # Each update comes with its weight, so it need keep nothing.
        self._owes_sharing = self._is_shared = obs.run.shared

    def send(self, event: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """What the user's own observers raise is for the user's code to see."""
        sheet, obs = self.interpreter.timesheet, self.obs
        if sheet.idle > self._idle:
            obs.discount_time(self._clock.timer() - (sheet.idle - self._idle))
        if (waited := sheet.seconds["data"]) > self._waited:
            obs.note_data_wait(waited - self._waited)
        self._waited, self._idle = waited, sheet.idle
        try:
            event(*args, **kwargs)
        except Exception as error:
            if self.is_for_the_script(error):
                raise Deliberate(error) from None
            raise
        sheet.mark = self._timing.now  # The observers' time is no phase of the loop's.

    def is_for_the_script(self, error: Exception) -> bool:
        return True

    def failed(self, error: Exception) -> None:
        warn(f"Observing has stopped at {type(error).__name__}: {error}. The loop goes on.")

    # What the interpreter tells

    def step_started(self, ends_epoch: bool) -> None:
        if self._owes_sharing:
            self._share_evaluations()

    def updated(self, update: Update) -> None:
        obs, clock = self.obs, self._clock
        if not clock.batch:
            if not obs.run.running:
                return
            obs.set_totals(has_epochs=bool(clock.epoch) or self.interpreter.feed.source is not None)
        if self._owes_sharing:
            self._share_evaluations()
        context = Observed(update.losses, batch_size=update.size)
        context.weight, context.weighed = update.weight, update.weighed
        context.weights = update.weights
        context.update(update.rates)
        if (terms := update.classified) and type(terms[0].predictions) is tuple:
            context.labels = terms[0].predictions
        elif terms:
            joined = (terms[0].predictions, terms[0].targets) if not terms[1:] else _joined(terms)
            context["predictions"], context["targets"] = joined
            if terms[0].has_tokens:
                context["tokens"] = total([term.call.count for term in terms if term.call])
        if update.skipped:
            context["update"] = False
        if update.ended is None:
            self.send(obs.end_batch, clock.batch + 1, None, context)
        else:
            context.length, context.earlier = update.length, update.earlier
            self._send_series(context, update.ended)
        if self._is_shared and not clock.global_step % INTERVAL:
            self._owes_sharing = self.interpreter.is_step_wanted = True

    def _send_series(self, context: Observed, ended: float) -> None:
        """If something else has cut it short, the time since its end is no part of it."""
        clock = self._clock
        clock.batch += context.length - 1
        clock.global_step += context.length - 1
        timer = clock.timer
        if (clock.global_step + 1) % self.period:
            clock.timer = repeat(ended).__next__
        try:
            self.send(self.obs.end_batch, clock.batch + 1, None, context)
        finally:
            clock.timer = timer

    def epoch_started(self, pass_: Pass) -> None:
        if hasattr(self, "obs") and not self._clock.has_epochs:
            self._clock.set_batches_aside()  # Those that had no loader are of no epoch.

    def epoch_ended(self) -> None:
        if self.obs.run.running and self._clock.batch:
            self.send(self.obs.end_epoch, self._clock.epoch + 1, {})
            self._owes_sharing = self.interpreter.is_step_wanted = self._is_shared

    def evaluated(self, evaluation: Evaluation) -> None:
        if evaluation.pass_ is None and evaluation.is_on_device():
            # A loop may take such a loss at every step, and must not wait for the device there.
            step = evaluation.step
            if step - self._read_at.setdefault(evaluation.name, 0) in range(1, INTERVAL):
                return
            self._read_at[evaluation.name] = step
        share = evaluation.share(self.interpreter.rounds)
        if self.obs.run.shared:
            self._unshared.append((evaluation.name, share))
        else:
            is_a_shard = evaluation.pass_ is not None and evaluation.pass_.start.sharded
            self.publish_evaluation(evaluation.name + "_shard" * is_a_shard, means([share]))

    def publish_evaluation(self, name: str, values: dict[str, float]) -> None:
        if values:
            self.send(self.obs.publish, **{f"{name}_{key}": each for key, each in values.items()})

    def _share_evaluations(self) -> None:
        self._owes_sharing = False
        if not self.obs.run.shared:
            return
        own, self._unshared = self._unshared, []
        merged: dict[tuple[str, int], list[Share]] = {}
        for evaluations in self.obs.ranks.gather("the script's evaluations", own):
            seen: Counter[str] = Counter()
            for name, share in evaluations:
                seen[name] += 1
                merged.setdefault((name, seen[name]), []).append(share)
        for (name, _), shares in merged.items():
            self.publish_evaluation(name, means(shares))

    # The end

    def _end_with_group(self, event: GroupEnding) -> None:
        if hasattr(self, "obs") and self.obs.run.shared:
            self.finish()

    def note_time(self) -> None:
        """Posts where the run's time has gone so far."""
        now, whole = self.interpreter.timesheet.seconds, self._clock.seconds
        phases = {name: seconds - self._phases_before[name] for name, seconds in now.items()}
        self.obs.annotate(time=phases | {"other": max(0.0, whole - sum(phases.values()))})

    def before_the_end(self) -> None:
        """All of the loop has been sent, and the run is about to end."""

    def finish(self) -> None:
        self.interpreter.flush()
        if self.obs.run.running:
            self._share_evaluations()
            self.before_the_end()
            self.send(self.obs.end_train)
        self.note_time()


def _joined(terms: list[Term]) -> tuple[torch.Tensor, torch.Tensor]:
    predictions, targets = [t.predictions for t in terms], [t.targets for t in terms]
    if len({each.shape[1:] for each in predictions}) > 1 or len({t.ndim for t in targets}) > 1:
        pairs = zip(predictions, targets, strict=True)
        predictions = [(p.argmax(1) if p.ndim > t.ndim else p).flatten() for p, t in pairs]
        targets = [each.flatten() for each in targets]
    return torch.cat(predictions), torch.cat(targets)
