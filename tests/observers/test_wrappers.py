import pytest
import torch

import olympus_obs as oo
from tests.support import Recorder


def test_wrappers_count_from_one_and_send_start_before_the_work():
    recorder = Recorder()
    obs = oo.ObserverList(recorder)
    for epoch in obs.epochs(1):
        for batch in obs.batches("ab"):
            recorder.events.append((batch, epoch))
    assert recorder.events == [
        ("start_train", 0),
        ("start_epoch", 1),
        *[("start_batch", 1), ("a", 1), ("new_batch", 1), ("end_batch", 1)],
        *[("start_batch", 2), ("b", 1), ("new_batch", 2), ("end_batch", 2)],
        *[("new_epoch", 1), ("end_epoch", 1), ("end_train", 2)],
    ]


def test_record_merges_and_a_repeated_key_raises():
    obs = oo.ObserverList(oo.Scalar("d"), oo.Scalar("g"))
    for _ in obs.steps(1):
        obs.record(d=1)
        obs.record(g=2)
        with pytest.raises(ValueError, match="'g' twice"):
            obs.record(g=3)
    assert obs.value() == {"d": 1, "g": 2}
    with pytest.raises(RuntimeError, match="body"):
        obs.record(d=1)


def test_a_body_that_records_nothing_adds_nothing():
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy())
    batches = [(None, torch.tensor([n])) for n in range(4)]
    for _ in obs.epochs(1):
        for _, y in obs.batches(batches):
            if y % 2:
                obs.record(loss=y, predictions=y)
    assert (obs.value(), obs.clock.global_step) == ({"loss": 2, "accuracy": 1}, 4)


@pytest.mark.parametrize("last_is_an_update", [True, False])
def test_steps_counts_updates(last_is_an_update):
    obs = oo.ObserverList(oo.Loss())
    steps = []
    for step in obs.steps(3):
        steps.append(step)
        for micro in (1, 2):
            obs.record(loss=micro, tokens=10 * micro, update=last_is_an_update and micro == 2)
    assert (steps, obs.clock.global_step, obs.clock.tokens) == ([1, 2, 3], 3, 90)
    assert obs.value() == {"loss": 5 / 3}


def test_under_steps_a_mean_covers_the_last_100_batches():
    obs = oo.ObserverList(oo.Loss())
    for step in obs.steps(250):
        obs.record(loss=step)
    assert obs.value() == {"loss": 200.5}


def test_a_break_sends_nothing_and_the_next_event_counts_the_batch():
    recorder = Recorder()
    obs = oo.ObserverList(recorder, oo.Loss())
    for _ in obs.epochs(2):
        for loss in obs.batches([1, 3, 100]):
            obs.record(loss=loss)
            if loss == 3:
                break
        assert recorder.events[-1] == ("start_batch", 2)
    assert (obs.value(), obs.clock.global_step, obs.clock.epoch) == ({"loss": 2}, 4, 2)


def test_after_a_break_from_the_outermost_wrapper_end_train_ends_the_run():
    recorder = Recorder()
    obs = oo.ObserverList(recorder, oo.Loss())
    for step in obs.steps(9):
        obs.record(loss=step)
        if step == 3:
            break
    assert recorder.named("end_train") == []
    obs.end_train()
    assert (recorder.named("end_train"), obs.value()) == ([3], {"loss": 2})


def test_a_stop_ends_both_wrappers_and_leaves_the_epoch_open():
    recorder = Recorder()
    obs = oo.ObserverList(recorder)
    for epoch in obs.epochs(5):
        for batch in obs.batches(range(1, 5)):
            if (epoch, batch) == (2, 2):
                obs.request_stop("enough")
    assert (obs.clock.epoch, obs.clock.batch) == (1, 2)
    assert (recorder.named("end_epoch"), recorder.named("end_train")) == ([1], [6])


def test_batches_works_inside_a_plain_loop_over_epochs():
    obs = oo.ObserverList(oo.Loss())
    with obs:
        for epoch in range(3):
            for loss in obs.batches([1, 3]):
                obs.record(loss=loss + epoch)
    assert (obs.clock.epoch, obs.value()) == (3, {"loss": 4})


def test_values_published_in_a_body_belong_to_the_step_or_epoch_under_way():
    seen = []
    obs = oo.ObserverList(oo.Callback(on_measurement=lambda task, found: seen.append(tuple(found))))
    for _ in obs.epochs(1):
        for batch in obs.batches([1, 2]):
            if batch == 1:
                obs.publish(a=1)
        obs.publish(b=2)
    assert seen == [({"a": 1}, 1, 1), ({"b": 2}, 2, 1)]


def test_nested_wrappers_are_refused():
    obs = oo.ObserverList()
    with pytest.raises(RuntimeError, match="update=False"):
        for _ in obs.steps(2):
            next(obs.batches([1]))
