"""The life of a run: its start, the safe points between events, and its end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from ..runs.info import jsonable
from ..state.stop import Stop, Stopping
from .dispatcher import Dispatcher
from .exchange import Exchange, Flags
from .results import Results


class Trial(NamedTuple):
    number: int
    parameters: Any
    uid: Any


class Body(IntEnum):
    """Which wrapper's body the loop is in. Its safe point waits until the body is over."""

    NONE = 0
    EPOCH = 1
    BATCH = 2


class Run:
    def __init__(
        self,
        dispatcher: Dispatcher,
        results: Results,
        exchange: Exchange,
        stopping: Stopping,
        reset_list: Callable[[], None],
    ) -> None:
        self._dispatcher, self._results, self._exchange = dispatcher, results, exchange
        self._clock, self._ranks = dispatcher.watch.clock, exchange.ranks
        self.stopping, self.reset_list = stopping, reset_list
        self.trials = 0
        self.reset()

    def reset(self) -> None:
        #: Tells this run from the next one of the same list.
        self.identity = object()
        #: "new", "running", and then "complete", "failed" or a stop's own.
        self.status = "new"
        #: Whether there is something to go on from, in this process or restored.
        self.started = False
        #: Whether a wrapper was left early, and nothing has been heard since.
        self.left = False
        self._left_at = 0.0
        self.trial: Trial | None = None
        self.trial_over = False
        self.body = Body.NONE
        self.accumulating = False
        #: Whether a resumed epoch's body is doing again what it did before the checkpoint.
        self.replaying = False
        # Two flags keep all of this off the path of an ordinary batch.
        self.smooth = False  # Nothing needs a look before the next batch.
        self.unsettled = False  # Something needs a look after this event.
        self._owes_exchange = False
        self._ending = False

    @property
    def running(self) -> bool:
        return self.status == "running"

    @property
    def shared(self) -> bool:
        """Whether other ranks take part in what happens now."""
        return self._ranks.size > 1 and self.status in ("new", "running")

    def begin(self, *, may_restore: bool = False, start_epoch: int | None = None) -> None:
        """Starts or resumes the run, unless it is running."""
        send = self._dispatcher.send
        if self.running:
            if self.left:
                self.left = False
                self._dispatcher.watch.pause_since(self._left_at)
                send("enter_loop")
            return
        if self.trial_over:
            self.reset_list()
        if self.status != "new":
            self.stopping.reset()
        self._exchange.sign()
        self._ranks.connect()
        self.status = "running"
        self.started = self.started or start_epoch is not None
        try:
            send("prepare_run", may_restore and not self.started)
            resumed, self.started = self.started, True
            self._clock.start()
            if resumed:
                send("resume_train", self._clock.epoch + 1 if start_epoch is None else start_epoch)
            else:
                send("start_train", self._clock.global_step)
            send("enter_loop")
        except BaseException:
            self.close("failed")
            raise
        self._dispatcher.watch.restart(self._clock.batches)
        self._owes_exchange = True
        self.settle(Body.EPOCH if self.stopping.requested or self.shared else Body.NONE)

    def request_stop(self, stop: Stop) -> None:
        """Safe to call from a signal handler."""
        self.stopping.request(stop)
        if not self.shared:
            self.stopping.agree(stop)
            self.unsettled = True

    def merge(self, point: str) -> None:
        """Makes all ranks' values one. Every rank must get here."""
        if self._ranks.size > 1:
            self._results.wait_for_device(read=True)
            self._place_published()
            self._exchange.exchange(point, merge=True)
            self.unsettled = True

    def exchange_in_passing(self) -> Flags | None:
        self._place_published()
        self.unsettled = True
        return self._exchange.exchange()

    def finish_epoch(self) -> None:
        self._results.wait_for_device(read=False)
        self.merge(f"the end of epoch {self._clock.epoch + 1}")
        self._clock.finish_epoch()
        self.smooth = False
        self.unsettled = self._owes_exchange = True

    def _place_published(self) -> None:
        if self.body != Body.BATCH:
            self._results.place(at_once=not self.shared)

    def deliver(self) -> None:
        """Tells observers of new measurements."""
        self._place_published()
        while self._results.ready:
            self._dispatcher.send("measurement", self._results.ready.pop(0))
            self._place_published()
            self._owes_exchange = True

    def settle(self, after: Body) -> None:
        """Draws the consequences of an event: measurements, then the safe point, then a stop.

        `after` says what has just ended. A stop waits for the end of a batch or an epoch.
        """
        self.deliver()
        if self.body >= max(after, Body.EPOCH) or not self.running:
            return
        stopping, resumable = self.stopping, not self.accumulating
        self.unsettled = True
        while self.unsettled:
            while self._owes_exchange and self.shared:  # So that decisions take effect now.
                self._owes_exchange = False
                self._exchange.exchange("a decision")
                self.deliver()
            self.unsettled = False
            if after and resumable:
                stopping.in_force = stopping.agreed
            if not stopping.halted:
                self._dispatcher.send("safe_point", resumable)
                self.deliver()
            stopping.halted = stopping.in_force is not None
        self.unsettled = not resumable or stopping.agreed is not stopping.in_force
        if stopping.in_force is not None:
            self.smooth = False
            if stopping.in_force.error is not None and not self._ending:
                self.end()

    def pass_by(self) -> None:
        """Inside an epoch's body, before the model moves on: no run could resume from here."""
        self._dispatcher.send("safe_point", False)

    def end(self) -> None:
        stopping = self.stopping
        self.body, self.accumulating, self._ending = Body.NONE, False, True
        try:
            self._results.wait_for_device(read=False)
            self.merge("the end")
            if stopping.agreed is not stopping.in_force:
                self.settle(Body.EPOCH)
            self._dispatcher.send("end_train", self._clock.global_step)
            self._owes_exchange = True
            self.settle(Body.EPOCH)
        except BaseException:
            self.close("failed")
            raise
        finally:
            self._ending = False
        self.close(stopping.agreed.status if stopping.agreed else "complete")
        self.end_trial()
        if stopping.agreed is not None and stopping.agreed.error is not None:
            raise stopping.agreed.error

    def end_trial(self) -> None:
        if self.trial is not None and not self.trial_over:
            self.trial_over = True
            self._dispatcher.send_due("end_trial", *self.trial)

    def leave(self) -> None:
        if self.running and not self.left:
            self.left, self.smooth = True, False
            try:
                self._dispatcher.send_regardless("leave_loop")
            finally:
                self._left_at = self._clock.timer()

    def close(self, status: str) -> None:
        """Lets go of everything, and sends no event of the loop."""
        self._clock.stop()
        self.status, self.smooth, self.left, self.body = status, False, False, Body.NONE
        try:
            self._dispatcher.send_regardless("close_run", status)
        finally:
            self._dispatcher.send_regardless("leave_loop")

    def state_dict(self) -> dict[str, Any]:
        return {
            "started": self.started,
            "accumulating": self.accumulating,
            "trials": self.trials,
            "trial": self.trial and jsonable(self.trial),
            "trial_over": self.trial_over,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.started, self.accumulating = state["started"], state["accumulating"]
        self.smooth = False
        if not self.running:
            self.status = "new"
            self.stopping.reset()
        if self.trial is None or self.trial_over:  # An open trial is the loop's own word.
            self.trials, self.trial_over = state["trials"], state["trial_over"]
            self.trial = state["trial"] and Trial(*state["trial"])
