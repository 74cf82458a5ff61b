import pytest

import olympus_obs as oo
from olympus_obs.extend import schedule_of
from tests.support import Recorder, through_a_file


def noting(calls, **schedule):
    def note(task, step, input, context):
        calls.append(observer.observers.clock.batches)

    observer = oo.Callback(on_end_batch=note).every(**schedule)
    return observer


def train(obs, epochs, length, context=lambda step: {}, until=None):
    for epoch in range(obs.clock.epoch + 1, epochs + 1):
        for step in range(obs.clock.batch + 1, length + 1):
            obs.end_batch(step, None, context(step))
            if obs.clock.batches == until:
                return
        obs.end_epoch(epoch)


def test_a_frequency_divides_the_number_that_the_loop_passed():
    recorder = Recorder(epoch=2, batch=3)
    obs = oo.ObserverList(recorder, Recorder(batch=2))
    for epoch in range(3):
        for step in range(7):
            obs.end_batch(step)
        obs.end_epoch(epoch)
    assert recorder.named("end_batch") == recorder.named("start_batch") == [0, 3, 6] * 3
    assert recorder.named("end_epoch") == [0, 2]
    assert [obs.should_run(recorder, "new_batch", step) for step in (3, 4)] == [True, False]


def test_global_step_counts_across_epochs_and_a_resume_does_not_repeat_it():
    calls = []
    first = oo.ObserverList(noting(calls, global_step=4))
    train(first, 3, 3, until=4)
    second = oo.ObserverList(noting(calls, global_step=4))
    second.load_state_dict(through_a_file(first.state_dict()))
    train(second, 3, 3)
    assert calls == [4, 8]


def test_global_step_counts_updates_under_accumulation():
    calls = []
    obs = oo.ObserverList(noting(calls, global_step=5))
    train(obs, 4, 10, lambda step: {"update": step in (4, 8, 10)})
    assert calls == [18, 34]


@pytest.mark.parametrize("until", range(1, 12))
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"samples": 10}, [3, 5, 8, 10]),
        ({"tokens": 250}, [3, 5, 8, 10]),
        ({"seconds": 5}, [3, 5, 8, 10]),
        ({"samples": 2}, list(range(1, 13))),
        ({"samples": 20, "global_step": 5, "batch": 4}, [4, 5, 10]),
    ],
)
def test_a_trigger_is_due_once_when_a_multiple_is_crossed(timer, schedule, expected, until):
    def context(step):
        timer.advance(2)
        return {"batch_size": 4, "tokens": 100}

    calls = []
    first = oo.ObserverList(noting(calls, **schedule), timer=timer)
    first.start_train()
    train(first, 2, 6, context, until)
    state = through_a_file(first.state_dict())
    timer.advance(1000)
    second = oo.ObserverList(noting(calls, **schedule), timer=timer)
    second.load_state_dict(state)
    second.start_train()
    train(second, 2, 6, context)
    assert calls == expected
    assert second.clock.seconds == 24


@pytest.mark.parametrize("resume_at", [None, 150, 500])
def test_a_budget_caps_an_observers_share_of_the_time(timer, resume_at):
    def build():
        slow = oo.Callback(on_end_batch=lambda *args: timer.advance(5)).every(budget=0.05)
        return oo.ObserverList(slow, timer=timer)

    obs = build()
    obs.start_train()
    for step in range(1, 1001):
        timer.advance(1)
        obs.end_batch(step)
        cost = obs.costs()["Callback"]
        assert cost["calls"] <= 1 or cost["seconds"] <= 0.05 * obs.clock.seconds + 1e-9
        if step == resume_at:
            state, obs = obs.state_dict(), build()
            obs.load_state_dict(state)
            obs.start_train()
    assert obs.costs()["Callback"] == {"seconds": 50, "calls": 10}


def test_a_change_takes_effect_after_append():
    recorder = Recorder()
    obs = oo.ObserverList(recorder)
    for step in range(1, 13):
        obs.end_batch(step)
        if step == 2:
            recorder.every(batch=5)
        if step == 10:
            recorder.frequency_batch = 0
            recorder.every(global_step=12)
    assert recorder.named("end_batch") == [1, 2, 5, 10, 12]


def test_a_default_schedule_gives_way_but_the_users_stays():
    validation = oo.Validation([]).every(global_step=5)
    assert validation.frequency_epoch == 0
    assert schedule_of(validation.every(epoch=2)).triggers == {"global_step": 5}
    assert Recorder(epoch=3).every(global_step=5).frequency_new_epoch == 3
    assert schedule_of(oo.Checkpointer("unused", {}).every(epoch=2)).triggers == {}


def test_a_metric_samples_only_when_given_a_batch_trigger():
    obs = oo.ObserverList(
        oo.Loss(name="all").every(epoch=2), oo.Loss(name="sampled").every(global_step=2)
    )
    train(obs, 1, 4, lambda step: {"loss": step})
    assert obs.value() == {"all": 2.5, "sampled": 3.0}


def test_a_batch_frequency_that_no_batch_meets_warns():
    with pytest.warns(oo.ObserverWarning, match="global_step=100") as caught:
        train(oo.ObserverList(Recorder(batch=100)), 3, 5)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Recorder().every(5), TypeError, "batch=5"),
        (lambda: Recorder(batch=-1), ValueError, "Recorder.*negative"),
        (lambda: Recorder().every(seconds=-1), ValueError, "negative"),
        (lambda: Recorder().every(batch=1.5), ValueError, "whole"),
        (lambda: Recorder().every(epoch="2"), TypeError, "number"),
        (lambda: Recorder().every(budget=5), ValueError, "share"),
        (lambda: Recorder(priority="URGENT"), ValueError, "HIGH"),
    ],
)
def test_a_bad_schedule_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
