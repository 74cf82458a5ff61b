"""What the body of a wrapper records, and the batches that this comes to."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..probes.optimizers import around_steps_of
from ..problems import check_flags
from .batch import Blank, Leftover, describe, snapshot
from .loop import Loop
from .machine import BATCH, EPOCH, OUTSIDE

_RESULTS = frozenset({"loss", "predictions"})


class MicroBatches(list[Any]):
    """The batches of one update. It sees which of them a `for` loop has got to."""

    def __init__(self, batches: Iterable[Any]) -> None:
        super().__init__(batches)
        self._at: list[int] = []

    def __iter__(self) -> Iterator[Any]:
        outer = self._at
        try:
            for index, batch in enumerate(super().__iter__()):
                self._at = [*outer, index]
                yield batch
        finally:
            self._at = outer

    def under_way(self, closed: int) -> Any:
        """The batch that is in a loop over this list, or else the one after `closed` others."""
        index = self._at[-1] if self._at else closed
        return self[index] if index < len(self) else None


class StepWatcher:
    """Tells an update from a micro-batch, where a loop that accumulates gradients does not say."""

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self._hooked = 0
        self._stepped = [False]  # In a list, so that the optimizers' hooks hold nothing else.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooked": 0}  # A copy of an optimizer has no hooks.

    def start_body(self) -> None:
        stepped = self._stepped

        def note(optimizer: Optimizer) -> None:
            stepped[0] = True

        for optimizer in self.optimizers[self._hooked :]:
            weakref.finalize(self, around_steps_of(optimizer, after=note))
        self._hooked, stepped[0] = len(self.optimizers), False

    @property
    def none_stepped(self) -> bool:
        """Whether optimizers are watched, and none has stepped since `start_body`."""
        return bool(self._hooked) and not self._stepped[0]


class Body:
    def __init__(self, loop: Loop) -> None:
        self._state, self._clock = loop.lifecycle.state, loop.lifecycle.state.clock
        self._loop, self._recording, self.updates = loop, loop.recording, StepWatcher()
        self.forget_micro_batches()

    def forget_micro_batches(self) -> None:
        # Once a body has closed a micro-batch: its input, and the samples that had results.
        self._input: Any = None
        self.closed = self._weight = 0
        self._group: MicroBatches | None = None

    @property
    def has_results(self) -> bool:
        return bool(self._recording.context)

    def record(self, context: dict[str, Any]) -> None:
        state, recording = self._state, self._recording
        if not state.batch_sent:
            if state.body != BATCH and not (state.body == EPOCH and state.body_is_a_batch):
                raise RuntimeError(
                    "record() belongs in the body of batches() or steps(). Elsewhere, use "
                    "end_batch() for a batch's results, or publish() for other values."
                )
            self._loop.start_batch(self._clock.batch + 1, self._input)
        if self._group is not None and not _RESULTS.isdisjoint(context):
            recording.input = self._group.under_way(self.closed)
        if recording.context is None:
            recording.context = context or None
        elif repeated := recording.context.keys() & context.keys():
            raise ValueError(
                f"record() got {', '.join(map(repr, sorted(repeated)))} twice for one batch. Give "
                "each value its own name, or pass update=False to close a micro-batch."
            )
        else:
            recording.context |= context
        # Scalars count as they are now, since a loop may go on to `loss /= 4`. On the CPU,
        # noting the number is many times cheaper than a copy of the tensor.
        on_device = False
        for key, value in context.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                if value.is_cpu:
                    recording.scalars.append((key, value, value.item()))
                else:
                    on_device = True
        if on_device and recording.context:
            recording.context |= snapshot(context)
        if "update" in context:
            if type(update := context["update"]) is str:
                check_flags("record()", update=update)
            if not update:
                self._close_micro_batch()

    def _close_micro_batch(self) -> None:
        recording, samples = self._recording, self._clock.own_samples
        recorded = recording.context or {}
        self._input = recording.input if self._group is None else None
        if len(recorded) == 1:
            recording.context = Blank(update=False)
        self.closed += 1
        self._loop.close_batch()
        if not _RESULTS.isdisjoint(recorded):
            self._weight += self._clock.own_samples - samples

    def assume_no_update(self) -> None:
        """Unless the body has said which it was."""
        recording, context = self._recording, self._recording.context
        if self._state.batch_sent and "update" not in (context or ()):
            recording.context = {**context, "update": False} if context else Blank(update=False)

    def start(self, input: Any) -> None:
        self._state.enter_body(BATCH)
        if isinstance(input, MicroBatches):
            self._group, input = input, input[0]
        self._loop.start_batch(self._clock.batch + 1, input)

    def finish_step(self, step: int) -> None:
        """A body of `steps()` is one update, whatever its micro-batches said."""
        state, recording = self._state, self._recording
        if self._clock.global_step < step and not state.batch_sent:
            self._loop.start_batch(self._clock.batch + 1, None)
        context = recording.context or {}
        if self._weight and state.batch_sent and _RESULTS.isdisjoint(context):
            recording.context = leftover = Leftover(context)
            leftover.weight = self._weight
        elif self._group is not None and len(self._group) > 1 and not self.closed:
            # What was recorded once for the whole update stands for all of its samples.
            size = sum(describe(batch, None)[1] for batch in self._group)
            recording.input = None
            recording.context = (
                {"batch_size": size, **context} if context else Blank(batch_size=size)
            )
        self.finish(OUTSIDE)

    def finish(self, outer: int) -> None:
        state = self._state
        state.enter_body(outer)
        if self.closed or self._group is not None:
            self.forget_micro_batches()
        if state.batch_sent:
            self._loop.end_batch(state.batch_number, None, None, outer)
        elif state.unsettled:
            self._loop.lifecycle.settle(BATCH)

    def abandon(self) -> None:
        """After a break or an exception. A batch that has results counts at the next event."""
        self.forget_micro_batches()
        if not self.has_results:
            self._state.drop_batch()
            self._recording.clear()
