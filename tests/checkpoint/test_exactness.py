"""No checkpoint is written from which a run would go on otherwise than an unbroken one."""

import contextlib
import copy
import io
import itertools

import pytest
import torch
from torch import nn
from tqdm import tqdm

import olympus_obs as oo
from olympus_obs.checkpoint.objects import Objects
from tests.jobs import Killed


class Plain:
    epochs, batches = range, iter


def weights_after(loop, directory=None, kills=(), epochs=3, stop=False):
    for kill_at in (*kills, None):
        torch.manual_seed(0)
        model, obs = nn.Linear(1, 1), Plain
        optimizers = [torch.optim.SGD([p], 0.01) for p in model.parameters()]
        if directory:
            objects = {"model": model, "first": optimizers[0], "second": optimizers[1]}
            obs = oo.ObserverList(oo.Checkpointer(directory, objects).every(global_step=1, epoch=1))

        def work(x, *updates, model=model, obs=obs, optimizers=optimizers, kill_at=kill_at):
            if kill_at and obs.clock.batches + 1 == kill_at:
                if not stop:
                    raise Killed
                obs.request_stop("pre-empted")
            model(torch.tensor([x / 4])).square().backward()
            for optimizer, update in zip(optimizers, itertools.cycle(updates)):
                if update:
                    optimizer.step()
                    optimizer.zero_grad()

        with pytest.raises(Killed) if kill_at and not stop else contextlib.nullcontext():
            loop(obs, work, epochs)
    return [p.item() for p in model.parameters()]


def own_counter(obs, work, epochs):
    count = 0
    for _ in obs.epochs(epochs):
        for x in obs.batches(range(8)):
            count += 1
            work(x, count % 3 == 0)


def leftovers(obs, work, epochs):
    for _ in obs.epochs(epochs):
        for x in obs.batches(range(8)):
            work(x, x % 3 == 2)


def two_paces(obs, work, epochs):
    for _ in obs.epochs(epochs):
        for x in obs.batches(range(8)):
            work(x, True, x % 4 == 3)


def through_a_bar(obs, work, epochs):
    for _ in obs.epochs(epochs):
        bar = tqdm(obs.batches(range(8)), file=io.StringIO())
        for i, x in enumerate(bar):
            work(x + i, i % 3 == 2)


def sliced(obs, work, epochs):
    for _ in obs.epochs(epochs):
        for x in itertools.islice(obs.batches(range(8)), 6):
            work(x, True)


def zipped(obs, work, epochs):
    for _ in obs.epochs(epochs):
        for x, y in zip(obs.batches(range(8)), range(8), strict=False):
            work(x + y, True)


@pytest.mark.parametrize("loop", [own_counter, leftovers, two_paces])
def test_no_gradient_of_a_micro_batch_is_lost(tmp_path, loop):
    assert weights_after(loop, tmp_path, [2, 3, 6, 9, 11, 12, 17]) == weights_after(loop)


def test_a_stop_between_micro_batches_says_how_to_keep_its_work(tmp_path):
    with pytest.warns(oo.ObserverWarning, match="update=False"):
        assert weights_after(own_counter, tmp_path, [11], stop=True) == weights_after(own_counter)


def test_a_run_that_ended_between_two_updates_is_extended_exactly(tmp_path):
    weights_after(leftovers, tmp_path, epochs=1)
    assert weights_after(leftovers, tmp_path) == weights_after(leftovers)


@pytest.mark.parametrize("loop", [through_a_bar, sliced, zipped])
def test_a_loop_that_counts_is_saved_between_epochs(tmp_path, loop, capsys):
    with pytest.warns(oo.ObserverWarning, match="only between epochs"):
        assert weights_after(loop, tmp_path, [4, 11]) == weights_after(loop)
    assert "Resuming after epoch 1, step" in capsys.readouterr().err


def test_what_is_inside_batches_or_inside_the_bar_is_no_counter(tmp_path, capsys):
    def loop(obs, work, epochs):
        for _ in obs.epochs(epochs):
            pairs = obs.batches(zip(range(8), range(8), strict=True))
            for i, (x, y) in tqdm(enumerate(pairs), file=io.StringIO()):
                work(x + y + i, True)

    assert weights_after(loop, tmp_path, [4]) == weights_after(loop)
    assert "batch 3, step 3" in capsys.readouterr().err


# A job that is cut short


def phase(directory, model, timer, seconds=1):
    checkpointer = oo.Checkpointer(directory, {"model": model})
    obs = oo.ObserverList(oo.TimeLimit(100), checkpointer, timer=timer)
    for _ in obs.epochs(3):
        timer.advance(seconds)
        model.weight.data += 1
    return obs.clock.epoch


def test_no_run_starts_from_the_weights_of_one_that_ran_out_of_time(tmp_path, timer):
    model = nn.Linear(2, 2)
    assert phase(tmp_path / "first", model, timer, 60) == 2
    for later in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"first is unfinished \(TimeLimit"):
            phase(tmp_path / "second", later, timer)
    assert phase(tmp_path / "another model", nn.Linear(2, 2), timer) == 3
    assert [phase(tmp_path / name, model, timer) for name in ("first", "second")] == [3, 3]


def test_a_list_that_ran_out_of_time_repeats_its_loop_but_starts_no_other(tmp_path, timer):
    obs = oo.ObserverList(oo.TimeLimit(100), oo.Checkpointer(tmp_path, {}), timer=timer)

    def loop(count):
        return [epoch for epoch in obs.epochs(count) if not timer.advance(60)]

    assert loop(3) == [1, 2]
    with pytest.raises(RuntimeError, match=r"last loop .* is unfinished"):
        loop(5)
    assert loop(3) + loop(5) == [3, 4, 5]


# Devices


class Average:
    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


def test_tensors_go_back_to_the_device_where_the_object_has_them(tmp_path):
    def resumed(device):
        average = Average(mean=torch.ones(2, device=device), count=torch.ones(()))
        list(oo.ObserverList(oo.Checkpointer(tmp_path, {"average": average})).steps(1))
        return [each.device.type for each in average.tensors.values()]

    assert [resumed("cpu"), resumed("meta")] == [["cpu", "cpu"], ["meta", "cpu"]]


def test_tensors_that_are_made_late_go_back_to_the_device_where_they_were(tmp_path):
    model, late = nn.Linear(1, 1, device="meta"), Average()
    before = Objects({"average": Average(mean=torch.ones(2, device="meta"))})
    devices = before.devices(before.states())
    on_host = {"average": {"mean": torch.ones(2)}}  # As torch.load gives an accelerator's tensors.
    Objects({"model": model, "average": late}).load(on_host, tmp_path, devices=devices)
    assert late.tensors["mean"].is_meta
