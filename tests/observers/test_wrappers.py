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


def test_a_scalar_counts_as_it_was_when_recorded():
    obs = oo.ObserverList(oo.Loss(), oo.Scalar("other"))
    for _ in obs.steps(1):
        for micro in range(4):
            loss = torch.tensor(2.0, requires_grad=True) * 1
            obs.record(loss=loss, update=micro == 3)
            loss /= 4
        obs.record(other=loss)
        loss.zero_()
    assert obs.value() == {"loss": 2, "other": 0.5}


def test_micro_batches_of_one_input_weigh_the_same():
    obs = oo.ObserverList(oo.Loss())
    for _ in obs.batches([(None, torch.zeros(8))]):
        obs.record(loss=1, update=False)
        obs.record(loss=3)
    assert obs.value() == {"loss": 2}


def test_a_step_of_micro_batches_alone_may_record_more_after_them(timer):
    obs = oo.ObserverList(oo.Loss(), oo.Scalar("norm"), oo.Speed(), timer=timer)
    for step in obs.steps(2):
        for _ in range(2):
            timer.advance(1)
            obs.record(loss=step, batch_size=step, update=False)
        obs.record(norm=3 * step)
    expected = {"loss": 10 / 6, "norm": 5, "step_time": 1, "samples_per_second": 1.5, "eta": 0}
    expected["update_time"] = 2
    assert (obs.value(), obs.clock.global_step, obs.clock.samples) == (expected, 2, 6)


def test_batches_after_a_break_in_a_plain_range_are_a_new_epoch(timer):
    sampler = torch.utils.data.DistributedSampler(range(20), 1, 0)
    loader = torch.utils.data.DataLoader(range(20), 10, sampler=sampler)
    obs, seen = oo.ObserverList(oo.Loss(), oo.Speed(), timer=timer), set()
    for epoch in range(3):
        for batch in obs.batches(loader):
            timer.advance(2)
            obs.record(loss=epoch)
            seen.add(tuple(batch.tolist()))
            break
        timer.advance(100)
    obs.end_train()
    assert (len(seen), obs.value()["loss"], obs.value()["samples_per_second"]) == (3, 2, 5)


def test_a_pause_after_a_break_is_no_part_of_the_eta(timer):
    obs = oo.ObserverList(oo.Speed(), timer=timer)
    for last in (5, 10):
        timer.advance(1000)
        for step in obs.steps(20):
            timer.advance(1)
            obs.record(batch_size=1)
            if step == last:
                break
    assert obs.value() == {"step_time": 1, "samples_per_second": 1, "eta": 10}


@pytest.mark.parametrize(
    ("sample", "collate"),
    [
        (lambda i: (torch.zeros(3), (0, 1.0)), None),
        (lambda i: (torch.zeros(3), "text"), None),
        (
            lambda i: (torch.zeros(3, 2), {"boxes": torch.zeros(i)}),
            lambda b: [*zip(*b, strict=True)],
        ),
        (lambda i: (torch.zeros(3, 2), torch.zeros(i)), lambda b: [*zip(*b, strict=True)]),
    ],
)
def test_nested_targets_are_counted_by_sample(sample, collate):
    obs = oo.ObserverList()
    for _ in obs.batches(
        torch.utils.data.DataLoader([*map(sample, range(10))], 4, collate_fn=collate)
    ):
        pass
    assert obs.clock.samples == 10
