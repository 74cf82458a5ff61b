"""One rule for all loop styles: a batch or an epoch gets start, new and end, once each.

Whatever call the loop leaves out is implied.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..hooks.batch import Batch, Blank, accelerator_of, describe
from ..problems import warn
from .dispatcher import Call, Dispatcher
from .exchange import Exchange
from .run import Body, Run
from .triggers import Triggers

# How many of the three events were sent before the work.
NOTHING, START, START_AND_NEW = 0, 1, 2

_SEQUENCES, _DICTS = (tuple, list), (dict, Blank)
_only_results = frozenset({"targets", "batch_size", "tokens", "update"}).isdisjoint


class Events:
    def __init__(
        self, run: Run, dispatcher: Dispatcher, triggers: Triggers, exchange: Exchange, batch: Batch
    ) -> None:
        self.run, self.dispatcher, self.batch = run, dispatcher, batch
        self.clock, self.watch = batch.clock, dispatcher.watch
        self._triggers, self._exchange = triggers, exchange
        self._warned: set[str] = set()
        self._quiet_until = 0  # No trigger is due before this update.
        self.reset()

    def reset(self) -> None:
        # The open batch.
        self.sent = NOTHING
        self._step = 0
        self.input: Any = None
        self.recorded: dict[str, Any] | None = None
        self._scalars: list[tuple[str, Tensor, Any]] = []
        self._data_seconds: float | None = None
        # The open epoch.
        self._epoch_sent = NOTHING
        self._epoch = 0
        self._restored = False  # It was opened before a resume, and nothing has happened since.
        self._withheld: tuple[int, Any] | None = None  # Its end, which came after a stop.
        #: Whether a `batches()` outside `epochs()` has run out, which implies an epoch's end.
        self.epoch_implied = False
        # What `new_*` closed last, so that an `end_*` of the same number is not counted again.
        self._closed_batch: int | None = None
        self._closed_epoch: int | None = None

    # Batches

    def new_batch(self, step: int, input: Any, context: Any) -> None:
        after_end = self.sent == NOTHING
        if self.run.body != Body.BATCH:
            self.close_batch()
        self._closed_batch = None
        if context is not None:
            self.end_batch(step, input, context)
            self._closed_batch, self.run.smooth = step, False
        elif self.sent == NOTHING:
            self.run.begin()
            waited = self.clock.timer() - self.watch.now
            self.start_batch(step, input)
            self._data_seconds = waited if after_end else None
            self.sent = START_AND_NEW
            self._send_early("batch", step, input, None)

    def start_batch(self, step: int, input: Any) -> None:
        if not self.run.smooth:
            self._prepare(step)
        self.sent, self._step, self.input = START, step, input
        if self.dispatcher.starts_batches:
            self.dispatcher.send_due("start_batch", step, input)

    def record(self, context: dict[str, Any]) -> None:
        """Scalars count as they are now, since a loop may go on to `loss /= 4`.

        On the CPU, noting the number is many times cheaper than a copy of the tensor.
        """
        if self.recorded is None:
            self.recorded, self._scalars = context, []
        elif repeated := self.recorded.keys() & context.keys():
            raise ValueError(
                f"record() got {', '.join(map(repr, sorted(repeated)))} twice for one batch. Give "
                "each value its own name, or pass update=False to close a micro-batch."
            )
        else:
            self.recorded |= context
        for key, value in context.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                if value.is_cpu:
                    self._scalars.append((key, value, value.item()))
                else:
                    self.recorded[key] = value.detach().clone()

    def close_batch(self) -> None:
        """Ends the open batch, if there is one, with what was recorded for it."""
        if self.sent:
            if (context := self.recorded) is None:
                context = Blank() if self.sent == START else None
            else:
                for key, tensor, number in self._scalars:
                    if tensor.item() != number:
                        context[key] = torch.full_like(tensor, number)
                self._scalars = []
            self._data_seconds = None
            self.end_batch(self._step, self.input, context, True)

    def drop_batch(self) -> None:
        self.sent, self.input, self.recorded = NOTHING, None, None

    def end_batch(
        self, step: int, input: Any = None, context: Any = None, implied: bool = False
    ) -> None:
        """Every batch comes through here, so the usual case calls nothing that it need not."""
        run = self.run
        if not run.smooth and not self._prepare_end(step, input, context, implied):
            return
        if sent := self.sent:
            input = self.input if input is None else input
            self.sent, self.input, self.recorded = NOTHING, None, None
            if self._data_seconds is not None:
                self.watch.add_data(self._data_seconds)
        clock, dispatcher = self.clock, self.dispatcher
        # The two commonest batches are sized here, as `describe` would do it.
        if input is None and context is None:
            targets, size, tokens, update = None, 1, None, True
        elif (
            type(input) in _SEQUENCES
            and (context is None or (type(context) in _DICTS and _only_results(context)))
            and len(input) == 2
            and type(targets := input[1]) is Tensor
            and (shape := targets.shape)
        ):
            size, tokens, update = shape[0], None, True
        else:
            targets, size, tokens, update = describe(input, context)
            if tokens is not None:
                clock.own_tokens.add(tokens)
        clock.batch += 1
        clock.own_samples += size
        if update:
            clock.global_step += 1
        run.accumulating = not update
        if step % dispatcher.stride and clock.global_step < self._quiet_until:
            calls = dispatcher.usual[sent]
        else:
            calls = self._due(step, sent)
        if calls:
            batch = self.batch
            batch.input, batch.context, batch.targets = input, context, targets
            batch.size, batch.tokens = size, tokens
            try:
                dispatcher.run(calls, (dispatcher.task, step, input, context))
            finally:
                batch.input = batch.context = batch.targets = batch.labels = batch.shared = None
        if run.unsettled:
            run.settle(Body.BATCH)

    def _due(self, step: int, sent: int) -> list[Call]:
        triggers, exchange, updated = self._triggers, self._exchange, not self.run.accumulating
        due = triggers.due_by_step() if updated else []
        if not self.run.shared:
            due += triggers.due_by_measure(self.clock)
            self._quiet_until = 0 if triggers.measured else triggers.next_step()
        elif updated and self.clock.global_step % exchange.sync_every == 0:
            agreed = self.run.exchange_in_passing()
            due += triggers.due_by_measure(agreed, agreed.spent) if agreed else []
        if due or not step % self.dispatcher.stride:
            return self.dispatcher.due_after_batch(step, sent, due)
        return self.dispatcher.usual[sent]

    def _prepare_end(self, step: int, input: Any, context: Any, implied: bool) -> bool:
        """All that is rare before the end of a batch. False if the batch has ended already."""
        if self._closed_batch == step and not self.sent:
            self._closed_batch = None
            self._warn_of_double_end("batch")
            return False
        if self.run.left and not implied:
            self.close_batch()
        late = not self.run.running
        self._prepare(step)
        if late:
            self.watch.restart(self.clock.batches + 1)
        self.watch.device = self.watch.device or accelerator_of((context, input, self.input))
        self.run.smooth = not self.run.stopping.halted or self.run.stopping.ignored
        return True

    def _prepare(self, step: int) -> None:
        if not hasattr(step, "__index__"):
            raise TypeError(f"A batch's step must be a whole number, not {type(step).__name__}.")
        self.run.begin()
        self._notice_ignored_stop()
        if not self.dispatcher.usual:
            self.dispatcher.plan_batches()
            self._triggers.plan()
            self._exchange.sign()
        self._quiet_until = 0
        self._restored, self._closed_batch, self._closed_epoch = False, None, None

    # Epochs

    def new_epoch(self, epoch: int, context: Any) -> None:
        self.close_batch()
        self.run.begin()
        opened, has_batches = self._epoch_sent != NOTHING, self.clock.batch > 0
        restored, self._restored = self._restored, False
        if context is None and opened and epoch == self._epoch and restored:
            return
        if context is not None or (epoch == self._epoch if opened else has_batches):
            if context is not None and opened and epoch != self._epoch:
                self.close_epoch()
            self.end_epoch(epoch, context)
            self._closed_epoch = epoch
            return
        if opened and not has_batches:
            self._warn_of_unclear_epochs()
        self.close_epoch()
        self._notice_ignored_stop()
        self.start_epoch(epoch)
        self._epoch_sent = START_AND_NEW
        self._send_early("epoch", epoch, None)

    def start_epoch(self, epoch: int) -> None:
        self._closed_epoch, self.run.smooth = None, False
        if self._epoch_sent == NOTHING:
            self._epoch_sent, self._epoch, self.clock.epoch_open = START, epoch, True
            self.dispatcher.send_due("start_epoch", epoch)

    def close_epoch(self) -> None:
        """Ends the open epoch, if there is one."""
        if self._epoch_sent or self.epoch_implied:
            number = self._epoch if self._epoch_sent else self.clock.epoch + 1
            self.end_epoch(number, None if self._epoch_sent == START_AND_NEW else {})

    def end_epoch(self, epoch: int, context: Any) -> None:
        self.close_batch()
        self.run.begin()
        stopping = self.run.stopping
        if self._closed_epoch == epoch:
            self._closed_epoch = None
            return self._warn_of_double_end("epoch")
        under_way = self.clock.batch or self._epoch_sent
        if under_way and stopping.halted and not stopping.ignored and self._withheld is None:
            self._withheld = epoch, context
            return
        self._notice_ignored_stop()
        self._warn_of_unmet_frequencies()
        sent, self._epoch_sent = self._epoch_sent, NOTHING
        self.epoch_implied, self._closed_batch = False, None
        self.run.finish_epoch()
        if sent < START:
            self.dispatcher.send_due("start_epoch", epoch)
        if sent < START_AND_NEW:
            self.dispatcher.send_due("new_epoch", epoch, context)
        self.dispatcher.send_due("end_epoch", epoch, context)
        self.run.settle(Body.EPOCH)

    def end_train(self, *, close_epoch: bool = True) -> None:
        if self.run.status == "new":
            self.run.begin()
        if not self.run.running:
            return
        self.run.body = Body.NONE
        self.close_batch()
        self.run.begin()
        if self._epoch_sent == START_AND_NEW and not self.clock.batch:
            self._warn_of_unclear_epochs()
        if close_epoch and not self.run.stopping.halted:
            self.close_epoch()
        self._withheld = None
        self.run.end()

    def _send_early(self, unit: str, *args: Any) -> None:
        try:
            self.dispatcher.send_due(f"new_{unit}", *args)
        except Exception as error:
            error.add_note(
                f"The loop called new_{unit}() before the work, so this hook had no results. "
                f"Use on_end_{unit}, which always has them."
            )
            raise

    # Warnings

    def _notice_ignored_stop(self) -> None:
        stopping = self.run.stopping
        if stopping.in_force is None or stopping.ignored:
            return
        stopping.ignored = True
        warn(
            f"The run was stopped ({stopping.in_force.reason}), but the loop goes on. Nothing "
            "more is saved. Add `if obs.should_stop: break` after end_batch() and end_epoch()."
        )
        if self._withheld is not None:
            withheld, self._withheld = self._withheld, None
            self.end_epoch(*withheld)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _warn_of_double_end(self, unit: str) -> None:
        self._warn_once(
            f"end_{unit}() was ignored, since new_{unit}() had closed that {unit} already. "
            f"Call end_{unit}() alone, or call new_{unit}() before the work, with no context."
        )

    def _warn_of_unclear_epochs(self) -> None:
        self._warn_once(
            "With no batch after it, there is no telling whether new_epoch() opens an epoch or "
            "closes one. It was taken to open one. Call end_epoch() after each epoch instead."
        )

    def _warn_of_unmet_frequencies(self) -> None:
        for _, member, _ in self.dispatcher.hooks("end_batch") + self.dispatcher.hooks("new_batch"):
            every = member.observer.frequency_new_batch
            if 0 < self.clock.batch < every and not member.met:
                member.met = True
                warn(
                    f"{member.key} is due every {every} batches of an epoch, but this epoch had "
                    f"{self.clock.batch}. To count across epochs, use every(global_step={every})."
                )

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch_sent": self._epoch_sent,
            "epoch": int(self._epoch),
            "batch_sent": self.sent if self.sent == START_AND_NEW else NOTHING,
            "step": int(self._step),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._epoch_sent, self._epoch, self._restored = state["epoch_sent"], state["epoch"], True
        self.sent, self._step = state["batch_sent"], state["step"]
