"""`epochs`, `batches` and `steps`: ranges that send the events, resume and stop."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..bus.loop import Events
from ..bus.run import Body
from ..data.loaders import length_of
from ..data.position import Place
from ..hooks.batch import Blank, Leftover
from ..problems import warn
from ..ranks import Ranks

T = TypeVar("T")

_RESULTS = frozenset({"loss", "predictions"})
_IF_HELD = "If a break left a wrapper that a variable still holds, del that variable first."


class Wrappers:
    def __init__(self, events: Events, place: Place, ranks: Ranks) -> None:
        self._events, self._place, self._ranks = events, place, ranks
        self._run, self._clock = events.run, events.clock
        self.reset()

    def reset(self) -> None:
        #: Whether the latest `batches()` was left before its end.
        self.cut_short = False
        self._may_record = False  # An epoch's body that has no `batches()` is one batch.
        # Once a body has closed a micro-batch: its input, and the samples that had results.
        self._input: Any = None
        self._weight = 0

    @contextmanager
    def _loop(self) -> Iterator[None]:
        """A `break` and an exception look alike from here, so neither sends nor saves."""
        outer = self._run.body
        try:
            yield
        except BaseException:
            self._run.body = outer if self._run.running else Body.NONE
            self._run.smooth, self._input, self._weight = False, None, 0
            if self._events.sent and not self._events.recorded:
                self._events.drop_batch()
            if outer == Body.NONE:
                self._run.replaying = False
                self._run.leave()
            raise

    def _begin(self) -> None:
        self._events.close_batch()
        self._run.begin(may_restore=True)
        if self._run.unsettled and self._run.body == Body.NONE:
            self._run.settle(Body.EPOCH)

    def _set_out(self, done: int, wanted: int, unit: str) -> None:
        self._events.watch.restart(self._clock.batches)  # The ETA leaves out a pause before this.
        stop = self._run.stopping.in_force
        if self._clock.position and (stop or done >= wanted) and self._ranks.rank == 0:
            why = f"it was stopped ({stop.reason})" if stop else f"{done} {unit} are done"
            print(f"Nothing to train: {why}.", file=sys.stderr, flush=True)

    def epochs(self, count: int) -> Iterator[int]:
        events, run, clock = self._events, self._run, self._clock
        if not clock.has_epochs:
            clock.max_steps = None
        clock.max_epochs, clock.has_epochs = count, True
        self._begin()
        self._set_out(clock.epoch, count, "epochs")
        with self._loop():
            while clock.epoch < count and run.running and not run.stopping.halted:
                epoch = clock.epoch + 1
                if clock.batch and not self._place.resumes_in(clock.epoch):
                    warn_of_mid_epoch(clock.batch)
                events.start_epoch(epoch)
                self._place.enter_epoch(clock.epoch)
                run.replaying = clock.batch > 0 and self._place.resumes_in(clock.epoch)
                run.body, self._may_record, self.cut_short = Body.EPOCH, True, False
                yield epoch
                # The whole body is over, so no save may point into it.
                run.body, run.replaying, self._input, self._weight = Body.BATCH, False, None, 0
                events.close_batch()
                run.body, self._may_record, self.cut_short = Body.NONE, False, False
                if run.running and clock.epoch == epoch:  # The body called end_epoch().
                    run.settle(Body.EPOCH)
                elif run.running and not run.stopping.halted:
                    events.close_epoch()
        events.end_train()

    def _begin_batches(self) -> None:
        events, run, clock = self._events, self._run, self._clock
        if run.body == Body.BATCH:
            raise RuntimeError(
                "batches() cannot run inside the body of batches() or steps(). Use a plain "
                f"loop there, with record(update=False, ...) for each micro-batch. {_IF_HELD}"
            )
        if run.body == Body.NONE and run.running:  # Outside epochs(), each call is an epoch.
            if self.cut_short and (clock.batch or events.sent) and not run.stopping.halted:
                events.epoch_implied = True
            if events.epoch_implied:
                events.close_epoch()
        fresh = not run.started
        self._begin()
        if fresh and clock.epoch:
            warn(
                f"The run goes on after epoch {clock.epoch}, but the loop around batches() does "
                "not know. Use epochs(), or start its range from start_or_resume().epoch."
            )
        if run.body == Body.EPOCH and run.unsettled:
            run.pass_by()

    def _open(self, loader: Iterable[T]) -> Iterator[T]:
        run, clock, place = self._run, self._clock, self._place
        try:
            inputs = place.open(loader, clock.epoch)
        except Exception:
            self._exit_if_signalled(save=False)
            raise
        run.replaying = run.replaying and place.resumes_in(clock.epoch)
        length = length_of(loader)
        clock.epoch_length = length and length + clock.batch - place.taken
        return inputs

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        events, run, clock, place = self._events, self._run, self._clock, self._place
        self._begin_batches()
        outer, stopping, watch, timer = run.body, run.stopping, events.watch, clock.timer
        inner, self._may_record = Body.BATCH, False
        if stopping.halted:
            return
        with self._loop():
            self.cut_short = True
            watch.shows_data = True
            asked = timer()
            inputs = self._open(loader)
            asked = max(asked, watch.now)  # Skipping to a checkpoint is no wait for data.
            while True:
                try:
                    input = next(inputs)
                except StopIteration:
                    break
                except Exception:
                    self._exit_if_signalled(save=place.taken > 0)
                    raise
                watch.data += timer() - asked
                run.body = inner
                events.start_batch(clock.batch + 1, input)
                try:
                    yield input
                except GeneratorExit:
                    place.taken += bool(events.recorded)
                    place.close()
                    raise
                place.taken += 1
                self._finish_body(outer)
                if not run.smooth and (stopping.halted or not run.running):
                    return
                asked = timer()
        place.close()
        self.cut_short = False
        events.epoch_implied = outer == Body.NONE

    def _exit_if_signalled(self, *, save: bool) -> None:
        """A signal for the whole job kills the loader's workers too."""
        stop = self._run.stopping.agreed
        if stop is not None and stop.error is not None and stop.urgent:
            if save:
                self._run.settle(Body.BATCH)  # It raises the error, unless an update is half done.
            self._run.close(stop.status)
            raise stop.error

    def steps(self, count: int) -> Iterator[int]:
        events, run, clock = self._events, self._run, self._clock
        if run.body != Body.NONE:
            raise RuntimeError(
                f"steps() is for loops with no epochs. Inside epochs(), use batches(). {_IF_HELD}"
            )
        clock.max_steps, clock.has_epochs = count, False
        self._begin()
        self._set_out(clock.global_step, count, "steps")
        with self._loop():
            while clock.global_step < count and run.running and not run.stopping.halted:
                step = clock.global_step + 1
                run.body = Body.BATCH
                events.start_batch(clock.batch + 1, None)
                yield step
                if clock.global_step < step and not events.sent:  # Only micro-batches so far.
                    events.start_batch(clock.batch + 1, None)
                if self._weight and events.sent and _RESULTS.isdisjoint(events.recorded or ()):
                    events.recorded = leftover = Leftover(events.recorded or {})
                    leftover.weight = self._weight
                self._finish_body(Body.NONE)
        events.end_train()

    def _finish_body(self, outer: Body) -> None:
        self._run.body, self._input, self._weight = outer, None, 0
        if self._events.sent:
            self._events.close_batch()
        elif self._run.unsettled:
            self._run.settle(Body.BATCH)

    def record(self, /, **context: Any) -> None:
        events = self._events
        if not events.sent:
            if self._run.body != Body.BATCH and not (self._may_record and self._run.body):
                raise RuntimeError(
                    "record() belongs in the body of batches() or steps(). Elsewhere, use "
                    "end_batch() for a batch's results, or publish() for other values."
                )
            events.start_batch(self._clock.batch + 1, self._input)
        if context:
            events.record(context)
        if "update" in context and not context["update"]:
            self._close_micro_batch()

    def _close_micro_batch(self) -> None:
        events, samples = self._events, self._clock.own_samples
        recorded, self._input = events.recorded or {}, events.input
        if len(recorded) == 1:
            events.recorded = Blank(update=False)
        events.close_batch()
        if not _RESULTS.isdisjoint(recorded):
            self._weight += self._clock.own_samples - samples


def warn_of_mid_epoch(batches: int) -> None:
    warn(
        f"The run goes on {batches} batches into an epoch. The loop has to skip those itself "
        "(see clock.batch) or they are trained again; epochs() with batches() does it exactly."
    )
