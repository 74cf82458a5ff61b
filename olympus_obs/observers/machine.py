"""The state of a run, and every way in which it changes.

Nothing here calls an observer, prints or communicates. The bus reads the fields and calls the
methods, and no other file assigns to a field.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ..accumulators.stage import Number
from .clock import Clock

#: A run is "left" when a break or an exception took the loop out of its outermost wrapper.
Phase = Literal["new", "running", "left", "ending", "closed"]

TRANSITIONS: dict[Phase, dict[str, Phase]] = {
    "new": {"begin": "running", "close": "closed"},
    "running": {"leave": "left", "end": "ending", "close": "closed"},
    "left": {"come back": "running", "end": "ending", "close": "closed"},
    "ending": {"close": "closed"},
    "closed": {"begin": "running", "load": "new", "close": "closed"},
}
_RUNNING = frozenset({"running", "left", "ending"})

#: How many of a batch's or an epoch's three events (start, new, end) were sent before its work.
NOTHING, START, START_AND_NEW = 0, 1, 2
#: Whose body the loop is in, or what has just ended. An inner unit has the higher number.
OUTSIDE, EPOCH, BATCH = 0, 1, 2


class Trial(NamedTuple):
    number: int
    parameters: Any
    uid: Any


class Stop(NamedTuple):
    reason: str
    #: What the run's status becomes.
    status: str = "stopped"
    #: Raised in the loop once the run has ended cleanly.
    error: BaseException | None = None

    @property
    def urgent(self) -> bool:
        """Whether the process is about to exit, so that nothing long should be begun."""
        return isinstance(self.error, SystemExit)


def _stronger(first: Stop | None, second: Stop | None) -> Stop | None:
    """The first holds, unless only the second ends the process or raises."""
    if first is None or second is None:
        return first or second
    return max(first, second, key=lambda stop: (stop.urgent, stop.error is not None))


class RunState:
    # With slots, reading a field stays quick however many there are.
    __slots__ = (
        *("clock", "identity", "phase", "outcome", "started", "trial", "trial_over", "trials"),
        *("batch_sent", "batch_number", "batch_closed_by_new", "accumulating"),
        *("epoch_sent", "epoch_number", "epoch_closed_by_new", "epoch_implied", "epoch_restored"),
        *("body", "body_is_a_batch", "cut_short", "replaying", "in_steps"),
        *("steady", "unsettled", "owes_exchange"),
        *("stop_requested", "stop_agreed", "stop_in_force", "halted", "stop_ignored"),
    )

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.trials = 0
        self.reset()

    def reset(self) -> None:
        """Forgets the run, and keeps only the count of trials."""
        self.clock.reset()
        #: Tells this run from the next one of the same list.
        self.identity = object()
        self.phase: Phase = "new"
        self.outcome = "complete"
        #: Whether there is something to go on from, in this process or restored.
        self.started = False
        self.trial: Trial | None = None
        self.trial_over = False
        #: Whether the last batch was a micro-batch, after which no run could be resumed.
        self.accumulating = False
        self.body = OUTSIDE
        #: An epoch's body that has no `batches()` is one batch.
        self.body_is_a_batch = False
        #: Whether the latest `batches()` was left before its end.
        self.cut_short = False
        #: Whether a resumed epoch's body is doing again what it did before the checkpoint.
        self.replaying = False
        #: Whether the batches since the last epoch were those of `steps()`.
        self.in_steps = False
        # An ordinary batch tests these two flags, and nothing else.
        self.steady = False  # The next batch may take the fast path.
        self.unsettled = False  # A safe point is due after this event.
        self.owes_exchange = False
        self._clear_batch_and_epoch()
        self._clear_stop()

    # The run

    def _move(self, event: str) -> None:
        if event not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"A run that is {self.phase} cannot {event}.")
        self.phase, self.steady = TRANSITIONS[self.phase][event], False

    @property
    def running(self) -> bool:
        return self.phase in _RUNNING

    @property
    def status(self) -> str:
        """Either "new" or "running"; at the end "complete", "failed" or a stop's own."""
        return "running" if self.running else "new" if self.phase == "new" else self.outcome

    def begin(self, *, resumed: bool) -> None:
        if self.phase == "closed":
            self._clear_stop()
        self._move("begin")
        self.started = self.started or resumed

    def start_clock(self) -> None:
        """Observers have had their chance to restore a checkpoint."""
        self.started = self.owes_exchange = True
        self.clock.start()

    def leave(self) -> None:
        self._move("leave")

    def come_back(self) -> None:
        self._move("come back")

    def end(self) -> None:
        self._move("end")
        self.body, self.accumulating = OUTSIDE, False

    def close(self, outcome: str) -> None:
        self._move("close")
        self.outcome, self.body = outcome, OUTSIDE
        self.clock.stop()

    # Trials

    @property
    def in_trial(self) -> bool:
        return self.trial is not None and not self.trial_over

    def open_trial(self, parameters: Any, uid: Any) -> Trial:
        """The next trial; or the open one again, if it was restored and is now named anew."""
        self.trials += not self.in_trial
        self.trial, self.trial_over = Trial(self.trials, parameters, uid), False
        return self.trial

    def close_trial(self) -> None:
        self.trial_over = True

    # Batches and epochs

    def _clear_batch_and_epoch(self) -> None:
        self.batch_sent = self.epoch_sent = NOTHING
        self.batch_number = self.epoch_number = 0
        # What `new_*` closed last, so that an `end_*` of the same number is not counted again.
        self.batch_closed_by_new: int | None = None
        self.epoch_closed_by_new: int | None = None
        #: Whether a `batches()` outside `epochs()` is over, which implies an epoch's end.
        self.epoch_implied = False
        #: Whether the epoch was opened before a resume, and nothing has happened since.
        self.epoch_restored = False

    def unsteady(self) -> None:
        """The next batch has to take the slow path, as after a change of schedule."""
        self.steady = False

    def prepare_batch(self, *, ending: bool) -> None:
        """The slow path of a batch was taken. Those after its end need not take it."""
        self.epoch_restored = False
        self.batch_closed_by_new = self.epoch_closed_by_new = None
        self.steady = ending and (not self.halted or self.stop_ignored)

    def open_batch(self, number: int, sent: int) -> None:
        self.batch_sent, self.batch_number = sent, number

    def open_body(self, number: int) -> None:
        """The loop enters the body of `batches()` or `steps()`, whose batch has this number."""
        self.body, self.batch_sent, self.batch_number = BATCH, START, number

    def drop_batch(self) -> None:
        self.batch_sent = NOTHING

    def finish_batch(
        self, samples: int, tokens: Number | None, update: bool, outer: int | None = None
    ) -> None:
        """If a wrapper's body ends with the batch, the loop is back in that of `outer`."""
        clock = self.clock
        self.batch_sent = NOTHING
        if outer is not None:
            self.body = outer
        clock.batch += 1
        clock.own_samples += samples
        if tokens is not None:
            clock.own_tokens.add(tokens)
        if update:
            clock.global_step += 1
        self.accumulating = not update

    def note_batch_closed_by_new(self, number: int | None) -> None:
        self.batch_closed_by_new = number
        self.steady = self.steady and number is None

    def open_epoch(self, number: int, sent: int) -> None:
        self.epoch_sent, self.epoch_number, self.clock.epoch_open = sent, number, True

    def note_epoch_closed_by_new(self, number: int | None) -> None:
        self.epoch_closed_by_new, self.steady = number, False

    def take_epoch_restored(self) -> bool:
        restored, self.epoch_restored = self.epoch_restored, False
        return restored

    def imply_epoch_end(self) -> None:
        self.epoch_implied = True

    def finish_epoch(self) -> None:
        self.epoch_sent, self.epoch_implied, self.batch_closed_by_new = NOTHING, False, None
        self.steady = False
        self.unsettled = self.owes_exchange = True
        self.clock.finish_epoch()

    # The bodies of wrappers

    def enter_body(self, body: int) -> None:
        self.body = body

    def enter_epoch_body(self) -> None:
        self.body, self.body_is_a_batch, self.cut_short = EPOCH, True, False

    def leave_epoch_body(self) -> None:
        self.body, self.body_is_a_batch, self.cut_short = OUTSIDE, False, False

    def start_pass(self) -> None:
        self.body_is_a_batch, self.cut_short = False, True

    def finish_pass(self) -> None:
        self.cut_short, self.epoch_implied = False, self.body == OUTSIDE

    def start_steps(self) -> None:
        self.in_steps = True

    def finish_steps(self) -> None:
        """Epochs follow, and the batches of `steps()` belong to none of them."""
        self.in_steps = self.steady = False
        self.clock.set_batches_aside()

    def set_replaying(self, replaying: bool) -> None:
        self.replaying = replaying

    def break_out(self, outer: int) -> None:
        """A break or an exception left a wrapper that ran in the body of `outer`."""
        self.body, self.steady = outer if self.running else OUTSIDE, False
        self.replaying = self.replaying and outer != OUTSIDE

    # Stops. One is requested on a rank, agreed by all, and in force from the next safe point.

    def _clear_stop(self) -> None:
        self.stop_requested: Stop | None = None
        self.stop_agreed: Stop | None = None
        self.stop_in_force: Stop | None = None
        #: The stop's own safe point is over: nothing more is saved, or counts for a decision.
        self.halted = False
        #: The loop went on nonetheless.
        self.stop_ignored = False

    def request_stop(self, stop: Stop) -> None:
        self.stop_requested = _stronger(self.stop_requested, stop)

    def agree_stop(self, stop: Stop | None) -> None:
        self.stop_agreed, self.unsettled = _stronger(self.stop_agreed, stop), True

    def ignore_stop(self) -> None:
        self.stop_ignored = True

    @property
    def should_stop(self) -> bool:
        return self.halted or (self.stop_agreed is not None and not self.accumulating)

    # Safe points

    def request_safe_point(self) -> None:
        self.unsettled = True

    def owe_exchange(self, owes: bool = True) -> None:
        """A decision may have been made, which all ranks have to hear of before they go on."""
        self.owes_exchange = owes

    def can_settle(self, after: int) -> bool:
        """A safe point waits until the wrapper's body that it would fall in is over."""
        return self.running and self.body < max(after, EPOCH)

    def enter_safe_point(self, after: int) -> None:
        """A stop comes into force only after a whole update or an epoch."""
        self.unsettled = False
        if after != OUTSIDE and not self.accumulating:
            self.stop_in_force = self.stop_agreed

    def leave_safe_point(self) -> None:
        self.halted = self.stop_in_force is not None
        self.steady = self.steady and not self.halted

    def finish_settling(self) -> None:
        """What had to wait for an update or for a batch's end is due at the next safe point."""
        self.unsettled = self.accumulating or self.stop_agreed is not self.stop_in_force

    # Saving

    def state_dict(self) -> dict[str, dict[str, Any]]:
        run = {"started": self.started, "accumulating": self.accumulating, "trials": self.trials}
        events = {
            "epoch_sent": self.epoch_sent,
            "epoch": int(self.epoch_number),
            # A wrapper starts its batch again. A loop that called new_batch() does not.
            "batch_sent": self.batch_sent if self.batch_sent == START_AND_NEW else NOTHING,
            "step": int(self.batch_number),
            "in_steps": self.in_steps,
        }
        return {"run": run | {"trial": self.trial, "trial_over": self.trial_over}, "events": events}

    def load_state_dict(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        run, events = state["run"], state["events"]
        if self.phase == "closed":
            self._move("load")
        if not self.running:
            self._clear_stop()
        self.started, self.accumulating, self.steady = run["started"], run["accumulating"], False
        if not self.in_trial:  # A trial that the loop has opened is kept.
            self.trials, self.trial_over = run["trials"], run["trial_over"]
            self.trial = run["trial"] and Trial(*run["trial"])
        self._clear_batch_and_epoch()
        self.epoch_sent, self.epoch_number = events["epoch_sent"], events["epoch"]
        self.batch_sent, self.batch_number = events["batch_sent"], events["step"]
        self.in_steps = events.get("in_steps", False)
        self.epoch_restored = True
