"""Turning what the taps see into a list's ordinary events."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch.optim import Optimizer

from ..observers.batch import Observed
from ..observers.observer_list import ObserverList
from .backward import Backward
from .context import Rates, context_of
from .evaluation import Evaluation, Sums, means
from .loop import Deliberate, Listener, Loop
from .losses import Detail
from .passes import LoaderPass
from .updates import Update

_SHARED_EVERY = 10


class Driver(Listener):
    """It sends one batch for each update, so a micro-batch is no event of the list's."""

    detail = Detail.SCORES
    obs: ObserverList
    loop: Loop

    def __init__(self) -> None:
        self._rates = Rates()
        self._waited = self._aside = 0.0
        self._sent = 0
        self._started_at: float | None = None
        # On several ranks, evaluations wait for a point that every rank comes to.
        self._unshared: list[tuple[str, Sums]] = []
        self._owes_sharing = True

    def start(self, obs: ObserverList) -> None:
        self.obs = obs
        self.send(obs.start_train)
        self._started_at = obs.clock.timer()

    def send(self, event: Any, *args: Any, **kwargs: Any) -> None:
        """What the user's own observers raise is for the user's code to see."""
        try:
            event(*args, **kwargs)
        except Exception as error:
            raise Deliberate(error) from None

    def context_of(self, update: Update) -> Observed:
        context = context_of(update)
        context.update(self._rates.take(update, self.loop.updates.several))
        return context

    # What the loop tells

    def fetched(self, pass_: LoaderPass, seconds: float) -> None:
        if not self.loop.backwards and self._started_at is not None:
            self._pass_over_setup()

    def _pass_over_setup(self) -> None:
        """What comes before the first batch, such as building the model, is no part of a step."""
        assert self._started_at is not None
        self.obs.discount_time(self._started_at)
        self._started_at = self.obs.clock.timer()
        self._waited, self._aside = self.loop.waited, self.loop.aside

    def backward_begins(self, backward: Backward) -> None:
        if self.loop.backwards == 1 and self._started_at is not None and not backward.passes:
            self._pass_over_setup()
        if self._owes_sharing and self._sent:
            self._share_evaluations()

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._rates.note(optimizer)

    def epoch_begins(self, pass_: LoaderPass) -> None:
        self._owes_sharing = True
        self.obs.set_totals(has_epochs=True)

    def updated(self, update: Update) -> None:
        obs = self.obs
        if not obs.run.running:
            return
        if not self._sent:
            fed = any(part.passes for turn in update.turns for part in turn.parts[:1])
            obs.set_totals(has_epochs=fed or self.loop.feed.epoch is not None)
            self._share_evaluations()
        self._sent += 1
        self._note_times()
        self.send(obs.end_batch, obs.clock.batch + 1, None, self.context_of(update))
        self._owes_sharing = self._owes_sharing or not obs.clock.global_step % _SHARED_EVERY

    def _note_times(self) -> None:
        loop, obs = self.loop, self.obs
        if loop.aside > self._aside:
            obs.discount_time(obs.clock.timer() - (loop.aside - self._aside))
        if loop.waited > self._waited:
            obs.note_data_wait(loop.waited - self._waited)
        self._waited, self._aside = loop.waited, loop.aside

    def epoch_ended(self) -> None:
        if self.obs.run.running and self.obs.clock.batch:
            self._note_times()
            self.send(self.obs.end_epoch, self.obs.clock.epoch + 1, {})

    def evaluated(self, evaluation: Evaluation) -> None:
        name = self.loop.splits.name_of(evaluation.pass_)
        sums = evaluation.sums(name, self.loop.updates.function, self.loop.updates.terms)
        if self.obs.run.shared:
            self._unshared.append((name, sums))
        else:
            self.publish(means([sums]))

    def publish(self, values: dict[str, float]) -> None:
        if values:
            self._note_times()
            self.send(self.obs.publish, **values)

    def _share_evaluations(self) -> None:
        """A script may evaluate on one rank alone, so no rank may wait for another there."""
        self._owes_sharing = False
        if not self.obs.run.shared:
            return
        own, self._unshared = self._unshared, []
        merged: dict[tuple[str, int], list[Sums]] = {}
        for evaluations in self.obs.ranks.gather("the script's evaluations", own):
            seen: Counter[str] = Counter()
            for name, sums in evaluations:
                seen[name] += 1
                merged.setdefault((name, seen[name]), []).append(sums)
        for shares in merged.values():
            self.publish(means(shares))

    def group_ends(self) -> None:
        if self.obs.run.shared:
            self.finish()

    def finish(self) -> None:
        self.loop.flush()
        if self.obs.run.running:
            self._share_evaluations()
            self.send(self.obs.end_train)
