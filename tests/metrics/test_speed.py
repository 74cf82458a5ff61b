import pytest
import torch

import olympus_obs as oo


def test_rates_leave_validation_out_and_the_eta_takes_it_in(timer):
    def validate(batch):
        timer.advance(5)
        return {"loss": 1.0}

    validation = oo.Validation([None], step=validate).every(global_step=25)
    obs = oo.ObserverList(validation, oo.Speed(2, 1280), timer=timer)
    for step in obs.steps(100):
        if step == 51:
            break
        timer.advance(0.1)
        obs.record(batch_size=32)
    expected = {"samples_per_second": 320, "eta": 15, "step_time": 0.1, "mfu": 0.5}
    assert obs.value() == pytest.approx(expected | {"validation_loss": 1})


def test_the_rate_after_a_resume_is_this_processs(timer):
    first = oo.ObserverList(oo.Speed(), timer=timer)
    for _ in first.steps(600):
        timer.advance(7)
        first.record(tokens=500)
    timer.advance(10**6)
    second = oo.ObserverList(oo.Speed(), timer=timer)
    second.load_state_dict(first.state_dict())
    for step in second.steps(800):
        if step == 621:
            break
        timer.advance(0.5)
        second.record(tokens=500)
    assert (second.value()["tokens_per_second"], second.value()["eta"]) == (1000, 90)


def test_data_time_is_given_only_where_the_loop_shows_it(timer):
    def loader():
        for batch in range(4):
            timer.advance(1)
            yield batch

    wrapped, announced, plain = (oo.ObserverList(oo.Speed(), timer=timer) for _ in range(3))
    for _ in wrapped.epochs(2):
        for _ in wrapped.batches(loader()):
            timer.advance(2)
    for obs in (announced, plain):
        obs.start_train()
        for step in loader():
            if obs is announced:
                obs.new_batch(step)
            timer.advance(2)
            obs.end_batch(step)
    assert [obs.value().get("data_time") for obs in (wrapped, announced, plain)] == [1, 1, None]
    assert [obs.value()["step_time"] for obs in (wrapped, announced, plain)] == [3, 3, 3]
    assert wrapped.value()["epoch_time"] == 12


def test_neither_an_unseen_start_nor_the_loops_own_validation_counts(timer):
    obs = oo.ObserverList(oo.Speed(window="global"), timer=timer)
    timer.advance(500)
    for epoch in (1, 2):
        for step in range(3):
            timer.advance(2)
            obs.end_batch(step, None, {"batch_size": 10})
        timer.advance(100)
        obs.end_epoch(epoch)
    assert obs.value()["samples_per_second"] == 5


def test_sampling_keeps_the_rates(timer):
    obs = oo.ObserverList(oo.Speed().every(global_step=4), timer=timer)
    for _ in obs.steps(12):
        timer.advance(2)
        obs.record(batch_size=10, tokens=100)
    assert (obs.value()["samples_per_second"], obs.value()["tokens_per_second"]) == (5, 50)


def test_the_learning_rate_is_the_one_that_the_step_used():
    a, b = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    sgd = torch.optim.SGD([a], lr=1.0, momentum=0.5)
    adam = torch.optim.Adam([{"params": [a]}, {"params": [b], "lr": 2.0, "name": "head"}], lr=3.0)
    scheduler = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)
    obs = oo.ObserverList(oo.LearningRate(sgd), oo.LearningRate(adam))
    assert obs.value() == {}
    for _ in obs.steps(2):
        sgd.step()
        adam.step()
        scheduler.step()
    groups = {"lr_0": 3, "momentum_0": 0.9, "lr_head": 2, "momentum_head": 0.9}
    assert obs.value() == {"lr": 0.5, "momentum": 0.5} | groups


def test_memory_is_the_peak_in_bytes():
    obs = oo.ObserverList(oo.Memory())
    assert obs.value() == {}
    obs.end_batch(1)
    torch.ones(2**25).sum()
    assert 2**27 < obs.value()["peak_memory_bytes"] < 2**36


def test_memory_is_given_for_each_device_that_is_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device=0: [5, 0, 9][device])
    obs = oo.ObserverList(oo.Memory())
    obs.end_batch(1)
    peaks = {k.removeprefix("peak_device_"): v for k, v in obs.value().items() if "device" in k}
    assert peaks == {"memory_bytes": 9, "0_memory_bytes": 5, "2_memory_bytes": 9}


def test_an_update_of_several_batches_has_its_own_time(timer):
    obs = oo.ObserverList(oo.Speed(), timer=timer)
    for _ in obs.epochs(2):
        for _ in obs.batches(range(10)):  # An update spans the epochs' border.
            timer.advance(2)
            obs.record(batch_size=1, update=(obs.clock.batches + 1) % 4 == 0)
        assert (obs.value()["step_time"], obs.value()["update_time"]) == (2, 8)
    stepping = oo.ObserverList(oo.Speed(), timer=timer)
    for _ in stepping.steps(3):
        for _ in range(4):
            timer.advance(2)
            stepping.record(loss=1, batch_size=1, update=False)
        timer.advance(1)
    assert stepping.value()["update_time"] == 9


@pytest.mark.parametrize("style", ["wrappers", "two passes", "new_batch", "end_batch"])
def test_work_between_passes_is_part_of_the_epoch_and_of_no_step(style, timer):
    obs = oo.ObserverList(oo.Speed(window="global"), timer=timer)
    if style in ("wrappers", "two passes"):
        for _ in obs.epochs(3):
            for length in [4] if style == "wrappers" else [2, 2]:
                timer.advance(12.5 * length)
                for _ in obs.batches(range(length)):
                    timer.advance(2)
        assert obs.value()["epoch_time"] == 58
    else:
        obs.start_train()
        for epoch in (1, 2, 3):
            for step in range(4):
                if style == "new_batch":
                    obs.new_batch(step)
                timer.advance(2)
                obs.end_batch(step)
            obs.end_epoch(epoch)
            timer.advance(50)
    assert obs.value()["step_time"] == 2
