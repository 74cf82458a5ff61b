"""The run's state alone, with no observer and no loop."""

import itertools

import pytest

from olympus_obs.observers.clock import Clock
from olympus_obs.observers.machine import (
    BATCH,
    EPOCH,
    OUTSIDE,
    START,
    START_AND_NEW,
    RunState,
    Stop,
)

MOVES = {
    "begin": lambda state: state.begin(resumed=False),
    "leave": RunState.leave,
    "come back": RunState.come_back,
    "end": RunState.end,
    "close": lambda state: state.close("failed"),
}
WAYS = {
    "new": [],
    "running": ["begin"],
    "left": ["begin", "leave"],
    "ending": ["begin", "end"],
    "closed": ["begin", "end", "close"],
}
ALLOWED = {
    ("new", "begin"): "running",
    ("closed", "begin"): "running",
    ("running", "leave"): "left",
    ("left", "come back"): "running",
    ("running", "end"): "ending",
    ("left", "end"): "ending",
} | {(phase, "close"): "closed" for phase in WAYS}


def state_in(phase):
    state = RunState(Clock(lambda: 0.0))
    for move in WAYS[phase]:
        MOVES[move](state)
    return state


def settle(state, after):
    state.enter_safe_point(after)
    state.leave_safe_point()
    state.finish_settling()


@pytest.mark.parametrize(("phase", "move"), list(itertools.product(WAYS, MOVES)))
def test_each_move_from_each_phase(phase, move):
    state = state_in(phase)
    if (phase, move) in ALLOWED:
        MOVES[move](state)
    else:
        with pytest.raises(RuntimeError, match=f"{phase} cannot {move}"):
            MOVES[move](state)
    assert state.phase == ALLOWED.get((phase, move), phase)


def test_the_status_that_users_see():
    statuses = [state_in(phase).status for phase in WAYS]
    assert statuses == ["new", "running", "running", "running", "failed"]


def test_batches_and_epochs_move_the_clock():
    state = state_in("running")
    state.open_epoch(1, START)
    for update in (False, True, False):
        state.finish_batch(4, 10, update)
    clock = state.clock
    assert (clock.batch, clock.global_step, clock.samples, clock.tokens) == (3, 1, 12, 30)
    assert (state.accumulating, clock.current_epoch) == (True, 1)
    state.finish_epoch()
    assert (clock.epoch, clock.batch, clock.batches, state.epoch_sent) == (1, 0, 3, 0)


def test_a_stop_waits_for_all_ranks_and_then_for_an_update():
    state = state_in("running")
    state.request_stop(stop := Stop("enough"))
    settle(state, BATCH)
    assert not state.should_stop
    state.agree_stop(stop)
    state.finish_batch(1, None, update=False)
    settle(state, BATCH)
    assert (state.should_stop, state.halted, state.unsettled) == (False, False, True)
    state.finish_batch(1, None, update=True)
    settle(state, OUTSIDE)
    assert (state.should_stop, state.halted) == (True, False)
    settle(state, BATCH)
    assert (state.stop_in_force, state.halted, state.unsettled) == (stop, True, False)
    state.close("stopped")
    state.begin(resumed=True)
    assert not state.should_stop


def test_a_stop_that_ends_the_process_beats_an_earlier_one():
    state = state_in("running")
    for stop in (Stop("a"), Stop("b", error=SystemExit()), Stop("c", error=ValueError())):
        state.agree_stop(stop)
    assert state.stop_agreed.reason == "b"


def test_a_safe_point_never_falls_inside_a_body_of_its_own_kind():
    state, found = state_in("running"), set()
    for body, after in itertools.product((OUTSIDE, EPOCH, BATCH), repeat=2):
        state.enter_body(body)
        found |= {(body, after)} if state.can_settle(after) else set()
    assert found == {(OUTSIDE, OUTSIDE), (OUTSIDE, EPOCH), (OUTSIDE, BATCH), (EPOCH, BATCH)}


@pytest.mark.parametrize(("sent", "kept"), [(START, 0), (START_AND_NEW, START_AND_NEW)])
def test_a_loaded_state_is_ready_to_begin(sent, kept):
    state, other = state_in("running"), state_in("closed")
    state.start_clock()
    state.open_trial({"lr": 1}, "a")
    state.open_epoch(3, START)
    state.open_batch(7, sent)
    other.load_state_dict(state.state_dict())
    assert (other.phase, other.started, other.trial) == ("new", True, (1, {"lr": 1}, "a"))
    assert (other.epoch_number, other.batch_sent, other.epoch_restored) == (3, kept, True)
