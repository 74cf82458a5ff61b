"""The life of a run: its start, the safe points between events, and its end."""

from __future__ import annotations

from typing import Any

from .dispatcher import Dispatcher
from .exchange import Exchange, RankStatus
from .machine import BATCH, EPOCH, OUTSIDE, RunState, Stop
from .measurements import Measurements
from .values import Values
from .view import RunView


class Lifecycle:
    def __init__(
        self,
        state: RunState,
        view: RunView,
        measurements: Measurements,
        dispatcher: Dispatcher,
        values: Values,
        exchange: Exchange,
    ) -> None:
        self.state, self._clock, self.view = state, state.clock, view
        self._measurements, self.dispatcher = measurements, dispatcher
        self._values, self.exchange = values, exchange
        self._left_at = 0.0
        self._deferred: BaseException | None = None

    def begin(self, *, may_restore: bool = False, start_epoch: int | None = None) -> None:
        """Starts or resumes the run, unless it is running."""
        state, clock, send = self.state, self._clock, self.dispatcher.send
        self.raise_deferred()
        if state.phase == "left":
            state.come_back()
            self.dispatcher.watch.pause_since(self._left_at)
            send("enter_loop")
            return
        if state.running:
            return
        self.exchange.connect()
        state.begin(resumed=start_epoch is not None)
        try:
            send("prepare_run", may_restore and not state.started)
            resumed = state.started
            state.start_clock()
            if resumed:
                send("resume_train", clock.epoch + 1 if start_epoch is None else start_epoch)
            else:
                send("start_train", clock.global_step)
            send("enter_loop")
        except BaseException:
            self.close("failed")
            raise
        self.dispatcher.watch.restart(clock.batches)
        state.owe_exchange()
        self.settle(EPOCH if state.stop_requested or self.view.shared else OUTSIDE)

    def request_stop(self, stop: Stop) -> None:
        """Safe to call from a signal handler."""
        self.state.request_stop(stop)
        if not self.view.shared:
            self.state.agree_stop(stop)

    def defer(self, error: BaseException) -> None:
        """Keeps an `error` that cannot reach the loop now, for the loop's next call."""
        self._deferred = error

    def raise_deferred(self) -> None:
        if (error := self._deferred) is not None:
            self._deferred = None
            if self.state.phase != "closed":
                self.close("failed" if isinstance(error, Exception) else "stopped")
            raise error

    def annotate(self, name: str, value: Any) -> None:
        self.dispatcher.send("annotate_run", name, self._measurements.annotate(name, value))

    def merge(self, point: str, *, read: bool) -> None:
        """Waits for the device, and makes all ranks' values one. Every rank must get here."""
        several = self.exchange.ranks.size > 1
        self._values.wait_for_device(read=read or several)
        if several:
            self._place_published()
            self.exchange.exchange(point, merge=True)

    def periodic_exchange(self) -> RankStatus | None:
        self._place_published()
        self.state.request_safe_point()
        return self.exchange.exchange()

    def _place_published(self) -> None:
        if self.state.body != BATCH:
            self._measurements.place(shared=self.view.shared)

    def _deliver(self) -> None:
        """Tells observers of new measurements."""
        self._place_published()
        while self._measurements.ready:
            self.dispatcher.send("measurement", self._measurements.take())
            self._place_published()
            self.state.owe_exchange()

    def settle(self, after: int) -> None:
        """What follows an event: its measurements, then the safe point, then a stop.

        `after` says whether a batch, an epoch or neither has just ended.
        """
        state = self.state
        self._deliver()
        if not state.can_settle(after):
            return
        state.request_safe_point()
        while state.unsettled:
            while state.owes_exchange and self.view.shared:  # So that decisions take effect now.
                state.owe_exchange(False)
                self.exchange.exchange("a decision")
                self._deliver()
            state.enter_safe_point(after)
            if not state.halted:
                self.dispatcher.send("safe_point", not state.accumulating)
                self._deliver()
            state.leave_safe_point()
        state.finish_settling()
        if state.stop_in_force is not None and state.stop_in_force.error is not None:
            self.end()

    def end(self) -> None:
        state = self.state
        if state.phase not in ("running", "left"):
            return
        state.end()
        try:
            self.merge("the end", read=False)
            if state.stop_agreed is not state.stop_in_force:
                self.settle(EPOCH)
            self.dispatcher.send("end_train", self._clock.global_step)
            state.owe_exchange()
            self.settle(EPOCH)
        except BaseException:
            self.close("failed")
            raise
        self.close(state.stop_agreed.status if state.stop_agreed else "complete")
        self.end_trial()
        if state.stop_agreed is not None and state.stop_agreed.error is not None:
            raise state.stop_agreed.error

    def end_trial(self) -> None:
        if (trial := self.state.trial) is not None and not self.state.trial_over:
            self.state.close_trial()
            self.dispatcher.send_due("end_trial", *trial)

    def leave(self) -> None:
        """The loop is out of its wrappers, and may or may not come back."""
        if self.state.phase == "running":
            self.state.leave()
            try:
                self.dispatcher.send_regardless("leave_loop")
            finally:
                self._left_at = self._clock.timer()

    def close(self, status: str) -> None:
        """Lets go of everything, and sends no event of the loop."""
        self.state.close(status)
        try:
            self.dispatcher.send_regardless("close_run", status)
        finally:
            self.dispatcher.send_regardless("leave_loop")
