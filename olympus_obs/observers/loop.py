"""One rule for all loop styles: a batch or an epoch gets start, new and end, once each.

Whatever call the loop leaves out is implied.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..problems import warn
from .batch import Blank, accelerator_of, describe
from .dispatcher import Call
from .lifecycle import Lifecycle
from .machine import BATCH, EPOCH, NOTHING, OUTSIDE, START, START_AND_NEW
from .triggers import Triggers

_DOUBLE_END = (
    "end_{0}() was ignored, since new_{0}() had closed that {0} already. "
    "Call end_{0}() alone, or call new_{0}() before the work, with no context."
)
_UNCLEAR_EPOCH = (
    "With no batch after it, there is no telling whether new_epoch() opens an epoch or "
    "closes one. It was taken to open one. Call end_epoch() after each epoch instead."
)


class Recording:
    """What the loop has told of the open batch so far."""

    __slots__ = ("context", "input", "scalars")

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type[Recording], tuple[()]]:
        return Recording, ()  # A loss that has a graph cannot be copied.

    def clear(self) -> None:
        self.input: Any = None
        self.context: dict[str, Any] | None = None
        #: The context's CPU scalars, each with its key and the number that it was recorded as.
        self.scalars: list[tuple[str, torch.Tensor, Any]] = []


class Loop:
    def __init__(
        self, lifecycle: Lifecycle, triggers: Triggers, resets: list[Callable[[], None]]
    ) -> None:
        self.lifecycle, self._triggers, self._resets = lifecycle, triggers, resets
        self._state, self._clock = lifecycle.state, lifecycle.state.clock
        self._view, self._batch = lifecycle.view, lifecycle.view.batch
        self._dispatcher, self._watch = lifecycle.dispatcher, lifecycle.dispatcher.watch
        self._exchange = lifecycle.exchange
        self.recording = Recording()
        self._warned: set[str] = set()
        self._quiet_until = 0  # No trigger is due before this update.
        self._data_seconds: float | None = None  # The wait before the latest new_batch().
        self._withheld: tuple[int, Any] | None = None  # An epoch's end that came after a stop.

    # The run

    def reset(self) -> None:
        """Makes the list as it was before its first run."""
        self._dispatcher.send_held()
        for reset in self._resets:
            reset()
        self.forget_open_batch()

    def forget_open_batch(self) -> None:
        self.recording.clear()
        self._data_seconds = self._withheld = None
        self.replan()

    def replan(self) -> None:
        self._dispatcher.replan()
        self._state.unsteady()

    def drop_observers(self) -> None:
        self._dispatcher.members.by_key.clear()
        self._triggers.reset()
        self.forget_open_batch()

    def begin(self, *, may_restore: bool = False, start_epoch: int | None = None) -> None:
        if self._state.trial_over and not self._state.running:
            self.reset()
        self.lifecycle.begin(may_restore=may_restore, start_epoch=start_epoch)

    def end_train(self) -> None:
        state = self._state
        self.lifecycle.raise_deferred()
        if state.phase == "new":
            self.begin()
        if state.phase not in ("running", "left"):
            return
        state.enter_body(OUTSIDE)
        self.close_batch()
        self.begin()
        if state.epoch_sent == START_AND_NEW and not self._clock.batch:
            self._warn_once(_UNCLEAR_EPOCH)
        if not state.cut_short and not state.halted:
            self.close_epoch()
        self._withheld = None
        self.lifecycle.end()

    def settle_soon(self) -> None:
        """Asks for a safe point, which comes at once if the loop is between events."""
        state = self._state
        state.request_safe_point()
        if self._watch.in_hook or state.phase == "new":
            return
        if state.phase == "left":
            self.close_batch()
            self.begin()
        if not state.batch_sent:
            self.lifecycle.settle(OUTSIDE)

    # Batches

    def new_batch(self, step: int, input: Any, context: Any) -> None:
        state = self._state
        after_end = state.batch_sent == NOTHING
        if state.body != BATCH:
            self.close_batch()
        state.note_batch_closed_by_new(None)
        if context is not None:
            self.end_batch(step, input, context)
            state.note_batch_closed_by_new(step)
        elif state.batch_sent == NOTHING:
            self.begin()
            if self._clock.epoch and not self._clock.batch:
                self._watch.mark()
                self._dispatcher.send("start_pass")
            waited = self._clock.timer() - self._watch.now
            self.start_batch(step, input)
            self._data_seconds = waited if after_end else None
            state.open_batch(step, START_AND_NEW)
            self._send_early("batch", step, input, None)

    def start_batch(self, step: int, input: Any) -> None:
        if not self._state.steady:
            self._prepare(step, ending=False)
        self._state.open_batch(step, START)
        self.recording.clear()
        self.recording.input = input
        if self._dispatcher.starts_batches:
            self._dispatcher.send_due("start_batch", step, input)

    def close_batch(self) -> None:
        """Ends the open batch, if there is one, with what was recorded for it."""
        if self._state.batch_sent:
            self.end_batch(self._state.batch_number, None, None, self._state.body)

    def end_batch(self, step: int, input: Any, context: Any, outer: int | None = None) -> None:
        """Every batch comes through here, so the usual case calls nothing that it need not.

        With `outer`, the loop has not called `end_batch`: the context is what it recorded, and
        it goes on in that body.
        """
        state, dispatcher, recording = self._state, self._dispatcher, self.recording
        if self._batch.held:
            dispatcher.send_held()
        if outer is not None:
            context, self._data_seconds = recording.context, None
            if context is None:
                context = Blank() if state.batch_sent == START else None
            else:
                for key, tensor, number in recording.scalars:
                    if tensor.item() != number:
                        context[key] = torch.full_like(tensor, number)
        if not state.steady and not self._prepare_end(step, input, context, outer is not None):
            return
        if sent := state.batch_sent:
            input = recording.input if input is None else input
            recording.input, recording.context, recording.scalars = None, None, []
            if self._data_seconds is not None:
                self._watch.add_data(self._data_seconds)
                self._watch.mark()
        if input is None and context is None:
            targets, size, tokens, update = None, 1, None, True
        else:
            try:
                targets, size, tokens, update = describe(input, context)
            except Exception:
                state.drop_batch()  # Or the next event would count it, with no results.
                raise
        state.finish_batch(size, tokens, update, outer)
        if step % dispatcher.stride and self._clock.global_step < self._quiet_until:
            calls = dispatcher.usual[sent]
        else:
            calls = self._due(step, sent)
        if calls:
            batch = self._batch
            if type(size) is int and context is not None:  # As `open` does, without the call.
                batch.input, batch.context, batch.targets = input, context, targets
                batch.size, batch.tokens = size, tokens
            else:
                batch.open(input, context, targets, size, tokens)
            try:
                dispatcher.run(calls, (dispatcher.task, step, input, context))
            finally:
                batch.input = batch.context = batch.targets = None
                if batch.shared:
                    batch.shared = {}
        if state.unsettled:
            self.lifecycle.settle(BATCH)

    def _due(self, step: int, sent: int) -> list[Call]:
        triggers, updated = self._triggers, not self._state.accumulating
        due = triggers.due_by_step() if updated else []
        if not self._view.shared:
            due += triggers.due_by_measure(self._clock)
            self._quiet_until = 0 if triggers.measured else triggers.next_step()
        elif updated and self._clock.global_step % self._exchange.sync_every == 0:
            agreed = self.lifecycle.periodic_exchange()
            due += triggers.due_by_measure(agreed, agreed.spent) if agreed else []
        if due or not step % self._dispatcher.stride:
            return self._dispatcher.due_after_batch(step, sent, due)
        return self._dispatcher.usual[sent]

    def _prepare_end(self, step: int, input: Any, context: Any, implied: bool) -> bool:
        """All that is rare before the end of a batch. False if the batch has ended already."""
        state, watch = self._state, self._watch
        if state.batch_closed_by_new == step and not state.batch_sent:
            state.note_batch_closed_by_new(None)
            self._warn_once(_DOUBLE_END.format("batch"))
            return False
        if state.phase == "left" and not implied:
            self.close_batch()
        late = not state.running
        self._prepare(step, ending=True)
        if late:
            watch.restart(self._clock.batches + 1)
        watch.device = watch.device or accelerator_of((context, input, self.recording.input))
        return True

    def _prepare(self, step: int, *, ending: bool) -> None:
        if not hasattr(step, "__index__"):
            raise TypeError(f"A batch's step must be a whole number, not {type(step).__name__}.")
        self.begin()
        self._notice_ignored_stop()
        if not self._dispatcher.usual:
            self._dispatcher.plan_batches()
            self._triggers.plan()
            self._exchange.sign()
        self._quiet_until = 0
        self._state.prepare_batch(ending=ending)

    # Epochs

    def new_epoch(self, epoch: int, context: Any) -> None:
        state = self._state
        self.close_batch()
        self.begin()
        opened, has_batches = state.epoch_sent != NOTHING, self._clock.batch > 0
        same = opened and epoch == state.epoch_number
        if state.take_epoch_restored() and context is None and same:
            return
        if context is not None or same or (has_batches and not opened):
            if opened and not same:
                self.close_epoch()
            self.end_epoch(epoch, context)
            state.note_epoch_closed_by_new(epoch)
        else:
            if opened and not has_batches:
                self._warn_once(_UNCLEAR_EPOCH)
            self.close_epoch()
            self._notice_ignored_stop()
            self.start_epoch(epoch)
            state.open_epoch(state.epoch_number, START_AND_NEW)
            self._send_early("epoch", epoch, None)

    def start_epoch(self, epoch: int) -> None:
        self._state.note_epoch_closed_by_new(None)
        if self._state.epoch_sent == NOTHING:
            self._state.open_epoch(epoch, START)
            self._dispatcher.send_due("start_epoch", epoch)

    def close_epoch(self) -> None:
        """Ends the open epoch, if there is one."""
        state = self._state
        if state.epoch_sent or state.epoch_implied:
            number = state.epoch_number if state.epoch_sent else self._clock.epoch + 1
            self.end_epoch(number, None if state.epoch_sent == START_AND_NEW else {})

    def end_epoch(self, epoch: int, context: Any) -> None:
        state, send = self._state, self._dispatcher.send_due
        self.close_batch()
        self.begin()
        if state.epoch_closed_by_new == epoch:
            state.note_epoch_closed_by_new(None)
            return self._warn_once(_DOUBLE_END.format("epoch"))
        under_way = self._clock.batch or state.epoch_sent
        if under_way and state.halted and not state.stop_ignored and self._withheld is None:
            self._withheld = epoch, context
            return
        self._notice_ignored_stop()
        self._dispatcher.warn_of_unmet_frequencies(self._clock.batch)
        sent = state.epoch_sent
        self.lifecycle.merge(f"the end of epoch {self._clock.epoch + 1}", read=False)
        state.finish_epoch()
        if sent < START:
            send("start_epoch", epoch)
        if sent < START_AND_NEW:
            send("new_epoch", epoch, context)
        send("end_epoch", epoch, context)
        self.lifecycle.settle(EPOCH)

    # Trials

    def new_trial(self, parameters: Any, uid: Any) -> None:
        state = self._state
        if state.trial is not None and not state.trial_over:
            if state.started and state.phase == "new" and str(uid) == str(state.trial.uid):
                state.open_trial(parameters, uid)  # It was open in the state that was loaded.
                return
            if state.phase == "left":  # Nobody ended it, so an exception did.
                self.lifecycle.close("failed")
            self.end_trial()
        if state.trial_over:
            self.reset()
        trained = self._clock.position > 0 or state.batch_sent or state.phase == "closed"
        if trained:
            self.end_train()
        self._dispatcher.send_due("new_trial", *state.open_trial(parameters, uid))
        if trained:
            self.lifecycle.end_trial()

    def end_trial(self) -> None:
        if self._state.running:
            self.end_train()
        if self._state.trial is None:
            self.new_trial({}, self._state.trials + 1)
        self.lifecycle.end_trial()

    # Warnings and notes

    def _send_early(self, unit: str, *args: Any) -> None:
        try:
            self._dispatcher.send_due(f"new_{unit}", *args)
        except Exception as error:
            error.add_note(
                f"The loop called new_{unit}() before the work, so this hook had no results. "
                f"Use on_end_{unit}, which always has them."
            )
            raise

    def _notice_ignored_stop(self) -> None:
        state = self._state
        if state.stop_in_force is None or state.stop_ignored:
            return
        state.ignore_stop()
        warn(
            f"The run was stopped ({state.stop_in_force.reason}), but the loop goes on. Nothing "
            "more is saved. Add `if obs.should_stop: break` after end_batch() and end_epoch()."
        )
        if self._withheld is not None:
            withheld, self._withheld = self._withheld, None
            self.end_epoch(*withheld)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
