"""What the body of a wrapper records, and the batches that this comes to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .batch import Blank, Leftover, describe
from .lifecycle import Lifecycle
from .loop import Loop
from .machine import BATCH, EPOCH, OUTSIDE, RunState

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


class Body:
    def __init__(self, state: RunState, loop: Loop, lifecycle: Lifecycle) -> None:
        self._state, self._clock, self._loop = state, state.clock, loop
        self._lifecycle, self._recording = lifecycle, loop.recording
        self.forget_micro_batches()

    def forget_micro_batches(self) -> None:
        # Once a body has closed a micro-batch: its input, and the samples that had results.
        self._input: Any = None
        self._closed = self._weight = 0
        self._group: MicroBatches | None = None

    @property
    def has_results(self) -> bool:
        return bool(self._recording.context)

    def record(self, context: dict[str, Any]) -> None:
        state = self._state
        if not state.batch_sent:
            if state.body != BATCH and not (state.body == EPOCH and state.body_is_a_batch):
                raise RuntimeError(
                    "record() belongs in the body of batches() or steps(). Elsewhere, use "
                    "end_batch() for a batch's results, or publish() for other values."
                )
            self._loop.start_batch(self._clock.batch + 1, self._input)
        if self._group is not None and not _RESULTS.isdisjoint(context):
            self._recording.set_input(self._group.under_way(self._closed))
        if context:
            self._recording.add(context)
        if "update" in context and not context["update"]:
            self._close_micro_batch()

    def _close_micro_batch(self) -> None:
        recording, samples = self._recording, self._clock.own_samples
        recorded = recording.context or {}
        self._input = recording.input if self._group is None else None
        if len(recorded) == 1:
            recording.set_context(Blank(update=False))
        self._closed += 1
        self._loop.close_batch()
        if not _RESULTS.isdisjoint(recorded):
            self._weight += self._clock.own_samples - samples

    def assume_no_update(self) -> None:
        """Unless the body has said which it was."""
        context = self._recording.context
        if self._state.batch_sent and "update" not in (context or ()):
            self._recording.set_context(
                {**context, "update": False} if context else Blank(update=False)
            )

    def start_step(self, input: Any) -> None:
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
            leftover = Leftover(context)
            leftover.weight = self._weight
            recording.set_context(leftover)
        elif self._group is not None and len(self._group) > 1 and not self._closed:
            # What was recorded once for the whole update stands for all of its samples.
            size = sum(describe(batch, None)[1] for batch in self._group)
            recording.set_input(None)
            recording.set_context(
                {"batch_size": size, **context} if context else Blank(batch_size=size)
            )
        self.finish(OUTSIDE)

    def finish(self, outer: int) -> None:
        state = self._state
        state.enter_body(outer)
        if self._closed or self._group is not None:
            self.forget_micro_batches()
        if state.batch_sent:
            self._loop.close_batch()
        elif state.unsettled:
            self._lifecycle.settle(BATCH)

    def abandon(self) -> None:
        """After a break or an exception. A batch that has results counts at the next event."""
        self.forget_micro_batches()
        if not self.has_results:
            self._loop.drop_batch()
