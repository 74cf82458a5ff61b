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
        self._state, self._clock, self._view = state, state.clock, view
        self._measurements, self._dispatcher = measurements, dispatcher
        self._values, self._exchange = values, exchange
        self._left_at = 0.0
        self._deferred: BaseException | None = None

    def begin(self, *, may_restore: bool = False, start_epoch: int | None = None) -> None:
        """Starts or resumes the run, unless it is running."""
        state, clock, send = self._state, self._clock, self._dispatcher.send
        self.raise_deferred()
        if state.phase == "left":
            state.come_back()
            self._dispatcher.watch.pause_since(self._left_at)
            send("enter_loop")
            return
        if state.running:
            return
        self._exchange.connect()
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
        self._dispatcher.watch.restart(clock.batches)
        state.owe_exchange()
        self.settle(EPOCH if state.stop_requested or self._view.shared else OUTSIDE)

    def request_stop(self, stop: Stop) -> None:
        """Safe to call from a signal handler."""
        self._state.request_stop(stop)
        if not self._view.shared:
            self._state.agree_stop(stop)

    def defer(self, error: BaseException) -> None:
        """Keeps an `error` that cannot reach the loop now, for the loop's next call."""
        self._deferred = error

    def raise_deferred(self) -> None:
        if (error := self._deferred) is not None:
            self._deferred = None
            if self._state.phase != "closed":
                self.close("failed" if isinstance(error, Exception) else "stopped")
            raise error

    def annotate(self, name: str, value: Any) -> None:
        self._dispatcher.send("annotate_run", name, self._measurements.annotate(name, value))

    def merge(self, point: str, *, read: bool) -> None:
        """Waits for the device, and makes all ranks' values one. Every rank must get here."""
        several = self._exchange.ranks.size > 1
        self._values.wait_for_device(read=read or several)
        if several:
            self._place_published()
            self._exchange.exchange(point, merge=True)

    def periodic_exchange(self) -> RankStatus | None:
        self._place_published()
        self._state.request_safe_point()
        return self._exchange.exchange()

    def _place_published(self) -> None:
        if self._state.body != BATCH:
            self._measurements.place(shared=self._view.shared)

    def _deliver(self) -> None:
        """Tells observers of new measurements."""
        self._place_published()
        while self._measurements.ready:
            self._dispatcher.send("measurement", self._measurements.take())
            self._place_published()
            self._state.owe_exchange()

    def settle(self, after: int) -> None:
        """What follows an event: its measurements, then the safe point, then a stop.

        `after` says whether a batch, an epoch or neither has just ended.
        """
        state = self._state
        self._deliver()
        if not state.can_settle(after):
            return
        state.request_safe_point()
        while state.unsettled:
            while state.owes_exchange and self._view.shared:  # So that decisions take effect now.
                state.owe_exchange(False)
                self._exchange.exchange("a decision")
                self._deliver()
            state.enter_safe_point(after)
            if not state.halted:
                self._dispatcher.send("safe_point", not state.accumulating)
                self._deliver()
            state.leave_safe_point()
        state.finish_settling()
        if state.stop_in_force is not None and state.stop_in_force.error is not None:
            self.end()

    def end(self) -> None:
        state = self._state
        if state.phase not in ("running", "left"):
            return
        state.end()
        try:
            self.merge("the end", read=False)
            if state.stop_agreed is not state.stop_in_force:
                self.settle(EPOCH)
            self._dispatcher.send("end_train", self._clock.global_step)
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
        if (trial := self._state.trial) is not None and not self._state.trial_over:
            self._state.close_trial()
            self._dispatcher.send_due("end_trial", *trial)

    def leave(self) -> None:
        """The loop is out of its wrappers, and may or may not come back."""
        if self._state.phase == "running":
            self._state.leave()
            try:
                self._dispatcher.send_regardless("leave_loop")
            finally:
                self._left_at = self._clock.timer()

    def close(self, status: str) -> None:
        """Lets go of everything, and sends no event of the loop."""
        self._state.close(status)
        try:
            self._dispatcher.send_regardless("close_run", status)
        finally:
            self._dispatcher.send_regardless("leave_loop")
