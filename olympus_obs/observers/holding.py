"""Which batches of `batches()` are held, so that a series of them is sent as one."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..probes.copying import Copier, as_labels, copier_of_labels
from .batch import describe
from .loop import Loop
from .machine import BATCH, START
from .triggers import Triggers

#: A series has at most so many batches, and its last one ends within so many seconds.
_LONGEST, _SECONDS = 32, 0.1
#: A shorter series costs more than it saves. After one, `_REST` batches are sent as they end.
_SHORTEST, _REST = 3, 16
_KEYS = frozenset({"loss", "predictions", "targets"})


class Holder:
    """A usual batch is one whole update, and is like an earlier one that the observers took.

    It records a CPU loss that is a plain mean of its samples, and at most a few scores of classes
    beside that. Nothing is due at its end but the hooks of observers that take a series.
    """

    def __init__(self, loop: Loop, triggers: Triggers) -> None:
        life = self._lifecycle = loop.lifecycle
        self._state, self._clock, self._recording = life.state, life.state.clock, loop.recording
        self._dispatcher, self._watch = life.dispatcher, life.dispatcher.watch
        self._triggers, self._held = triggers, life.dispatcher.held
        self._losses, self._ranks = life.view.batch.losses, life.exchange.ranks
        #: The batches that the latest series has, or None after a rest; and that it may have.
        self._length: Any = None
        self._most = 0
        self._keys: tuple[str, ...] = ()
        self._copier: Copier | None = None
        #: No batch is held before the epoch has had so many.
        self.rests_until = 0

    def rest(self) -> None:
        self._length, self.rests_until = None, self._clock.batch + _REST

    def hold(self, input: Any, outer: int) -> bool:
        """Ends the batch whose body is over, in the body of `outer`; or else gives false."""
        state, held, recording = self._state, self._held, self._recording
        context, scalars, labels = recording.context, recording.scalars, None
        if not (held.batches or self._plan(context or {})) or state.unsettled:
            return False
        if len(scalars) != 1 or not context or tuple(context) != self._keys:
            return False
        if (copier := self._copier) and type(input) is list and len(input) == len(context) == 2:
            targets, size = input[1], copier.rows  # As `describe` has it, or else the copy fails.
        else:
            targets, size, _, _ = describe(input, context)
        if copier:
            labels = as_labels(copier.copy(context["predictions"], targets), copier.classes)
            if labels is None or size != copier.rows:
                return False
            targets = labels[1]
        key, loss, number = scalars[0]
        if key != "loss" or type(loss) is not Tensor or type(size) is not int or not size:
            return False
        is_mean = self._losses.is_mean_of_samples(loss, targets)
        if not is_mean or (now := self._clock.timer()) >= held.deadline:
            return False
        recording.input, recording.context, recording.scalars = None, None, []
        with held.lock:
            watch = self._watch
            watch.now, held.lap_end = now, (now - watch.paused, watch.data)
            state.finish_batch(size, None, True, outer)
            held.batches.append((number, size, labels))
            self._length += 1
            if self._length < self._most:
                return True
            self._dispatcher.send_held()
        if state.unsettled:
            self._lifecycle.settle(BATCH)
        return True

    def _plan(self, context: dict[str, Any]) -> bool:
        """Whether a series may begin with the batch that has recorded this."""
        held, length, self._length = self._held, self._length, 0
        if length is not None and length < _SHORTEST:
            self.rest()
            return False
        if (length is None or not held.calls) and not self._is_like_the_last(context):
            return False
        updates, seconds = self._triggers.quiet_for()
        self._most = min(_LONGEST, updates, self._dispatcher.longest_series(self._clock.batch))
        held.deadline = self._watch.now + min(_SECONDS, seconds)
        return self._most > 1

    def _is_like_the_last(self, context: dict[str, Any]) -> bool:
        """A batch of a new form is sent alone, so that an observer can refuse it at once."""
        if self._watch.device or self._ranks.size > 1 or not _KEYS.issuperset(context):
            return False
        scores, held = context.get("predictions"), self._held
        copier = copier_of_labels(scores.shape) if type(scores) is Tensor else None
        if copier is None and "predictions" in context:
            return False
        last = held.calls, self._keys, self._copier
        held.calls, self._keys, self._copier = form = (
            self._dispatcher.usual[START],
            tuple(context),
            copier,
        )
        return form == last
