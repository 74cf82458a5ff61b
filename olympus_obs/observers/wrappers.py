"""`epochs`, `batches` and `steps`: ranges that send the events, resume and stop."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from ..data.loaders import description_of, length_of
from ..data.position import LoaderPosition
from ..problems import say, warn
from .body import Body, MicroBatches
from .holding import Holder
from .iteration import Batches, SizedBatches, is_break
from .loop import Loop
from .machine import BATCH, EPOCH, OUTSIDE

T = TypeVar("T")

_IF_HELD = "If a break left a wrapper that a variable still holds, del that variable first."


class Wrappers:
    """Each takes the list as `owner` only to hold it, since the loop may have no other hold."""

    # A wrapper may be closed as the interpreter exits, when modules are being taken apart.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, loop: Loop, body: Body, holder: Holder, position: LoaderPosition) -> None:
        self._loop, self._body, self._holder, self._position = loop, body, holder, position
        self._lifecycle = life = loop.lifecycle
        self._state, self._clock, self._ranks = life.state, life.state.clock, life.exchange.ranks
        self._dispatcher, self._watch = life.dispatcher, life.dispatcher.watch

    def _break_out(self, outer: int, finish: Callable[[], None] | None) -> None:
        """The loop has left a wrapper early, which ran in the body of `outer`.

        After an exception nothing is sent or saved. After a `break` from the outermost wrapper,
        `finish` ends the step or epoch whose work is done. That cannot wait for the next call:
        there may be none, and by then the model may have other weights.
        """
        state = self._state
        try:
            if finish and outer == OUTSIDE and state.phase == "running" and not state.halted:
                finish()
        except BaseException as error:  # Python would ignore it here, in a generator's finalizer.
            say(f"Ending the loop after its break raised {error!r}.")
            self._lifecycle.defer(error)
        state.break_out(outer)
        self._body.abandon()
        if outer == OUTSIDE:
            self._lifecycle.leave()

    def _begin(self, loader: Iterable[Any] | None = None) -> None:
        self._loop.close_batch()
        if loader is not None and self._state.phase not in ("running", "left"):
            self._lifecycle.annotate("first_loader", description_of(loader))
        self._loop.begin(may_restore=True)
        if self._state.unsettled and self._state.body == OUTSIDE:
            self._lifecycle.settle(EPOCH)

    def _start_counting(self, done: int, wanted: int, unit: str) -> None:
        self._watch.restart(self._clock.batches)  # The ETA leaves out a pause before this.
        stop = self._state.stop_in_force
        if self._clock.position and (stop or done >= wanted) and self._ranks.rank == 0:
            why = f"it was stopped ({stop.reason})" if stop else f"{done} {unit} are done"
            say(f"Nothing to train: {why}.")

    # epochs()

    def epochs(self, owner: object, count: int) -> Generator[int, None, None]:
        state, clock, loop, position = self._state, self._clock, self._loop, self._position
        steps = clock.max_steps if clock.has_epochs else None
        clock.set_totals(max_epochs=count, max_steps=steps, has_epochs=True)
        self._begin()
        if clock.epoch < count:
            self._finish_steps()
        self._start_counting(clock.epoch, count, "epochs")
        outer = state.body
        try:
            self._dispatcher.send("enter_wrapper")
            while clock.epoch < count and state.running and not state.halted:
                epoch = clock.epoch + 1
                if clock.batch and not position.go_back_into(clock.epoch):
                    warn_of_mid_epoch(clock.batch)
                loop.start_epoch(epoch)
                position.enter_epoch(clock.epoch)
                state.set_replaying(clock.batch > 0 and position.resumes_in(clock.epoch))
                state.enter_epoch_body()
                yield epoch
                self._finish_epoch_body(epoch)
        except BaseException as error:
            if not self._is_exiting():
                finish = partial(self._break_epoch, epoch) if _is_break(error) else None
                self._break_out(outer, finish)
            raise
        if clock.epoch >= count and clock.batch and position.resumes_in(clock.epoch):
            state.start_pass()  # The checkpoint's pass stays open, for a later loop to finish.
        loop.end_train()

    def _finish_epoch_body(self, epoch: int) -> None:
        state, clock = self._state, self._clock
        state.set_replaying(False)
        state.enter_body(BATCH)  # The whole body is over, so no save may point into it.
        self._body.forget_micro_batches()
        self._loop.close_batch()
        state.leave_epoch_body()
        if state.running and clock.epoch == epoch:  # The body called end_epoch().
            self._lifecycle.settle(EPOCH)
        elif state.running and not state.halted:
            self._loop.close_epoch()

    def _break_epoch(self, epoch: int) -> None:
        """An epoch that has had all its batches is over. Any other stays open for a resume."""
        state, clock = self._state, self._clock
        self._loop.close_batch()
        if clock.epoch == epoch:  # The body called end_epoch().
            is_whole = True
        elif state.cut_short:
            is_usual = clock.epoch > 0 and clock.batch * clock.epoch == clock.earlier_batches
            is_whole = is_usual or clock.batch == clock.epoch_length
        else:  # A break may come before the batches, and some loops tell of no batch at all.
            is_whole = not state.replaying and bool(clock.batch or not clock.earlier_batches)
        if is_whole:
            self._finish_epoch_body(epoch)
        else:
            state.start_pass()

    def _finish_steps(self) -> None:
        """Epochs that follow `steps()` begin at their first batch."""
        if self._state.in_steps:
            self._state.finish_steps()
            self._position.abandon_pass()
            self._clock.set_totals(max_steps=None, has_epochs=True)

    # batches()

    def batches(self, owner: object, loader: Iterable[T], limit: int | None) -> Batches[T]:
        may_resume = not self._state.started or self._position.resumes_in(self._clock.epoch)
        position, length = self._position if may_resume else None, length_of(loader)
        batches = self._batches(owner, loader, limit)
        if length is None:
            return Batches(batches, self._clock, position)
        sized = SizedBatches(batches, self._clock, position)
        sized.length = length if limit is None else min(length, limit)
        return sized

    def _begin_batches(self, loader: Iterable[Any]) -> None:
        state, clock = self._state, self._clock
        if state.body == BATCH:
            raise RuntimeError(
                "batches() cannot run inside the body of batches() or steps(). Use a plain "
                f"loop there, with record(update=False, ...) for each micro-batch. {_IF_HELD}"
            )
        if state.body == OUTSIDE and state.running:  # Outside epochs(), each call is an epoch.
            if state.cut_short and (clock.batch or state.batch_sent) and not state.halted:
                state.imply_epoch_end()
            if state.epoch_implied:
                self._loop.close_epoch()
        fresh = not state.started
        self._begin(loader)
        if state.body == OUTSIDE:
            self._finish_steps()
        if fresh and clock.epoch:
            warn(
                f"The run goes on after epoch {clock.epoch}, but the loop around batches() does "
                "not know. Use epochs(), or start its range from start_or_resume().epoch."
            )
        if state.body == EPOCH and state.unsettled:
            # The model is about to move on, and no run could resume from inside this body.
            self._dispatcher.send("safe_point", False)

    def _batches(
        self, owner: object, loader: Iterable[T], limit: int | None
    ) -> Generator[T, None, None]:
        state, clock, position = self._state, self._clock, self._position
        self._begin_batches(loader)
        outer = state.body
        if state.halted:
            return
        loop, body, dispatcher = self._loop, self._body, self._dispatcher
        watch, timer, updates = self._watch, clock.timer, body.updates
        holder = self._holder
        asked: float | None = None  # Since when the loop waits for the loader, if it does.
        try:
            state.start_pass()
            holder.rest()
            dispatcher.send("start_pass")
            inputs, asked = self._open_pass(loader, clock.epoch, limit)
            for input in inputs:
                watch.data += timer() - asked
                asked = None
                if state.steady and not dispatcher.starts_batches:  # The same, in fewer calls.
                    state.open_body(clock.batch + 1)
                    loop.recording.input = input
                else:
                    body.start(input)
                if accumulates := clock.earlier_batches + clock.batch > clock.global_step:
                    updates.start_body()
                try:
                    yield input
                except GeneratorExit:
                    if not self._is_exiting():
                        position.count(body.has_results)
                        position.close()
                    raise
                position.count(1)
                if accumulates and updates.none_stepped:
                    body.assume_no_update()
                if state.steady and state.batch_sent and not body.closed:  # Likewise.
                    is_early = accumulates or clock.batch < holder.rests_until
                    if is_early or not holder.hold(input, outer):
                        loop.end_batch(state.batch_number, None, None, outer)
                else:
                    body.finish(outer)
                if not state.steady and (state.halted or not state.running):
                    return
                asked = timer()
        except BaseException as error:
            if not self._is_exiting():
                try:
                    if asked is not None and isinstance(error, Exception):
                        self._exit_if_signalled(save=position.taken > 0)
                finally:
                    is_done = body.has_results and _is_break(error)
                    self._break_out(outer, partial(body.finish, outer) if is_done else None)
            raise
        position.close()
        state.finish_pass()

    def _open_pass(
        self, loader: Iterable[T], epoch: int, limit: int | None
    ) -> tuple[Iterator[T], float]:
        """The loader's batches from where the run stands, and when the wait for the first began."""
        state, clock, position = self._state, self._clock, self._position
        asked = clock.timer()
        try:
            position.begin_pass(loader, epoch)  # A dataset's length may depend on its epoch.
            self._lifecycle.annotate("loader", description_of(loader))
            inputs = position.open(loader, self._send)
        except Exception:
            self._exit_if_signalled(save=False)
            raise
        state.set_replaying(state.replaying and position.resumes_in(epoch))
        if clock.has_epochs:
            length = position.length(loader, limit)
            clock.set_totals(epoch_length=length and length + clock.batch - position.taken)
        if limit is not None:
            inputs = itertools.islice(inputs, max(0, limit - position.taken))
        self._watch.add_data(0.0)
        return inputs, max(asked, self._watch.now)  # Skipping to a checkpoint is no wait for data.

    def _send(self, event: str, *args: Any) -> None:
        if event == "loader_restored":
            self._watch.restart(self._clock.batches)
        self._dispatcher.send(event, *args)

    def _exit_if_signalled(self, *, save: bool) -> None:
        """A signal for the whole job kills the loader's workers too."""
        stop = self._state.stop_agreed
        if stop is not None and stop.error is not None and stop.urgent:
            if save:
                self._lifecycle.settle(BATCH)  # It raises the error, unless an update is half done.
            self._lifecycle.close(stop.status)
            raise stop.error

    # steps()

    def steps(
        self, owner: object, count: int, loader: Iterable[Any] | None, accumulate: int | None
    ) -> Generator[Any, None, None]:
        state, clock, position, body = self._state, self._clock, self._position, self._body
        if state.body != OUTSIDE:
            raise RuntimeError(
                f"steps() is for loops with no epochs. Inside epochs(), use batches(). {_IF_HELD}"
            )
        clock.set_totals(max_steps=count, has_epochs=False)
        self._begin(loader)
        if clock.global_step < count:
            state.start_steps()
        elif not state.in_steps and (clock.epoch or clock.epoch_open):  # Epochs have followed.
            clock.set_totals(max_steps=None, has_epochs=True)
            if clock.epoch_open:  # The run stays open, for `epochs()` to finish that epoch.
                state.start_pass()
                return self._lifecycle.leave()
        self._start_counting(clock.global_step, count, "steps")
        stream = None if loader is None else self._rounds(loader)
        try:
            self._dispatcher.send("enter_wrapper")
            while clock.global_step < count and state.running and not state.halted:
                step = clock.global_step + 1
                if stream is None:
                    body.start(None)
                    yield step
                else:
                    rounds, batches = zip(*itertools.islice(stream, accumulate or 1), strict=True)
                    input = batches[0] if accumulate is None else MicroBatches(batches)
                    body.start(input)
                    try:
                        yield step, input
                    except GeneratorExit:
                        position.count(body.has_results * rounds.count(rounds[-1]))
                        raise
                    position.count(rounds.count(rounds[-1]))
                body.finish_step(step)
        except BaseException as error:
            if not self._is_exiting():
                is_done = body.has_results and _is_break(error)
                self._break_out(OUTSIDE, partial(body.finish_step, step) if is_done else None)
            raise
        self._loop.end_train()

    def _rounds(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """The loader's batches over and over, each with the number of its round."""
        position, timer = self._position, self._clock.timer
        position.go_back_into(position.epoch)
        for number in itertools.count(position.epoch):
            empty = not position.resumes_in(number)  # A resumed round may have no batch left.
            inputs, asked = self._open_pass(loader, number, None)
            try:
                for input in inputs:
                    self._watch.data += timer() - asked
                    empty = False
                    yield number, input
                    asked = timer()
            except Exception:
                self._exit_if_signalled(save=position.taken > 0)
                raise
            position.close()
            if empty:
                raise ValueError(
                    "steps() got no batch: its loader is empty or exhausted. Pass one that can be "
                    "gone through again and again, such as a DataLoader or a list."
                )


def _is_break(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) and is_break()


def warn_of_mid_epoch(batches: int) -> None:
    warn(
        f"The run goes on {batches} batches into an epoch. The loop has to skip those itself "
        "(see clock.batch) or they are trained again; epochs() with batches() does it exactly."
    )
