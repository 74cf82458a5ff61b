"""Calling hooks: who is due, in which order, and what each costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from threading import get_ident
from typing import Any

from ..probes.stream import IN_HOOKS
from ..problems import warn
from .batch import Batch
from .held import HeldBatches
from .members import Member, Members, own_hook
from .observer import Observer
from .schedule import FREQUENCIES, unit_of
from .stopwatch import Stopwatch

Call = tuple[Callable[..., Any], Member, str | None]

#: The events of a batch. A loop may have had the first one or two sent before the work.
BATCH_EVENTS = ("start_batch", "new_batch", "end_batch")
_NEVER = 2**29 - 3  # A prime that is quick to divide by; meeting it merely takes the slow path.


@cache
def _frequency_name(event: str) -> str:
    unit = unit_of(event := event.removeprefix("on_"))
    return FREQUENCIES[unit] if unit else f"frequency_{event}"


def should_run(observer: Observer, name: str, step: int | None) -> bool:
    """Whether the frequency of `observer` makes it due for the event `name` at `step`."""
    frequency: int = getattr(observer, _frequency_name(name), 1)
    return frequency == 1 or (frequency > 0 and (step is None or step % frequency == 0))


class Dispatcher:
    def __init__(self, members: Members, watch: Stopwatch, batch: Batch, task: Any) -> None:
        self.members = members
        self.watch = watch
        self.task = task
        self._batch, self.held = batch, HeldBatches(batch.held)
        self.replan()

    def replan(self) -> None:
        self.send_held()
        self.held.calls = []
        self.members.reorder()
        self._hooks: dict[str, list[Call]] = {}
        #: By the number of batch events already sent: the calls for a batch whose number is no
        #: multiple of `stride`, and which crosses no trigger. Empty until `plan_batches`.
        self.usual: list[list[Call]] = []
        self._after_batch: list[tuple[int, int, Call]] = []
        self.stride = _NEVER
        self.starts_batches = True
        #: The `on_plan_series` of all that each batch goes to, if all have one.
        self._planners: list[Callable[[Any], int]] = []

    def plan_batches(self) -> None:
        self.starts_batches = bool(self.hooks("start_batch"))
        self._after_batch = [
            (index, member.observer.frequency_new_batch, (_after(hook, event), member, event))
            for index, event in enumerate(BATCH_EVENTS)
            for hook, member, _ in self.hooks(event)
        ]
        self.usual = [
            [call for index, every, call in self._after_batch if index >= sent and every == 1]
            for sent in range(len(BATCH_EVENTS))
        ]
        self.stride = math.gcd(*(every for _, every, _ in self._after_batch if every > 1)) or _NEVER
        observers = [member.observer for _, member, _ in self.usual[0]]
        # What a subclass does with a batch, its base cannot know.
        if not self.starts_batches and all("on_plan_series" in vars(type(o)) for o in observers):
            self._planners = [observer.on_plan_series for observer in observers]

    def longest_series(self, batches: int) -> int:
        """How many batches may be sent as one, after so many of this epoch."""
        longest = self.stride - batches % self.stride - 1 if self._planners else 0
        for planner in self._planners:
            if (most := planner(self.task)) < longest:
                longest = most
        return longest

    def send_held(self) -> None:
        """It comes before any other event, and before any value or state is read.

        If Ctrl-C or an error cuts it short, the next call goes on with the hooks that are left.
        """
        held, batch, watch = self.held, self._batch, self.watch
        with held.lock:
            if held.is_being_sent or not held.batches:
                return
            try:
                held.is_being_sent = True  # First, since a signal handler may read a value.
                context, ended = held.close(), watch.now
                batch.open(None, context, None, context["batch_size"], None)
                self.run(held.unsent or (), (self.task, batch.clock.batch, None, context))
                held.unsent, held.batches[:] = None, ()
                watch.now += ended - watch.began  # For the pace, which counts no batch since then.
                for _, member, _ in held.calls:
                    member.calls += len(context.sizes) - 1
            finally:
                held.is_being_sent, batch.context, batch.shared = False, None, {}

    def due_after_batch(self, step: int, sent: int, triggered: Collection[Member]) -> list[Call]:
        calls = []
        for index, every, call in self._after_batch:
            if every and step % every == 0:
                call[1].met = True
                if index >= sent:
                    calls.append(call)
            elif index and call[1] in triggered:
                calls.append(call)
        return calls

    def warn_of_unmet_frequencies(self, batches: int) -> None:
        for _, member, _ in self.hooks("end_batch") + self.hooks("new_batch"):
            every = member.observer.frequency_new_batch
            if 0 < batches < every and not member.met:
                member.met = True
                warn(
                    f"{member.key} is due every {every} batches of an epoch, but this epoch had "
                    f"{batches}. To count across epochs, use every(global_step={every})."
                )

    def hooks(self, event: str) -> list[Call]:
        calls = self._hooks.get(event)
        if calls is None:
            found = ((own_hook(member.observer, f"on_{event}"), member) for member in self.members)
            calls = self._hooks[event] = [(hook, member, event) for hook, member in found if hook]
        return calls

    def due(self, event: str, number: int | None) -> list[Call]:
        calls = self.hooks(event)
        return calls and [call for call in calls if should_run(call[1].observer, event, number)]

    def send(self, event: str, *args: Any) -> None:
        """To all that have the hook."""
        if calls := self.hooks(event):
            self.run(calls, (self.task, *args))

    def send_due(self, event: str, number: int, *args: Any) -> None:
        """To those whose frequency divides `number`."""
        if calls := self.due(event, number):
            self.run(calls, (self.task, number, *args))

    def send_regardless(self, event: str, *args: Any) -> None:
        """To all, even if some raise. For cleaning up."""
        errors = []
        for call in self.hooks(event):
            try:
                self.run([call], (self.task, *args))
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def run(self, calls: Iterable[Call], args: tuple[Any, ...]) -> None:
        watch = self.watch
        if self.held.batches:
            self.send_held()
        if watch in IN_HOOKS:  # Sent from within a hook, whose time this is.
            for hook, _, _ in calls:
                hook(*args)
            return
        timer = watch.clock.timer
        watch.began = watch.now = began = timer()
        try:
            IN_HOOKS[watch] = get_ident()
            for hook, member, event in calls:  # noqa: B007 (the note below names them)
                hook(*args)
                member.seconds += (now := timer()) - watch.now
                member.calls += 1
                watch.now = now
        except Exception as error:
            where = f" in on_{event}" if event else ""
            error.add_note(f"Raised by the observer {member.key!r}{where}.")
            raise
        finally:
            IN_HOOKS.pop(watch, None)
            if watch.device is None:
                watch.paused += watch.now - began
            else:
                watch.pause_on_device()


def _after(hook: Callable[..., Any], event: str) -> Callable[..., Any]:
    """`hook`, taking the arguments of an after-batch hook."""
    return partial(_without_context, hook) if event == "start_batch" else hook


def _without_context(hook: Callable[..., Any], task: Any, step: int, input: Any, _: Any) -> None:
    hook(task, step, input)
