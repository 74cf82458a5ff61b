"""What a loop keeps outside `objects`: generators, a sampler's attributes and its own variables."""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import olympus_obs as oo
from tests.jobs import Killed

NOISE = None


def weight_after(loop, directory=None, kills=(), **options):
    for kill_at in (*kills, None):
        torch.manual_seed(0)
        model, obs = nn.Linear(1, 1, bias=False), SimpleNamespace(epochs=range, batches=iter)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if directory:
            checkpointer = oo.Checkpointer(directory, {"model": model, "sgd": optimizer}, **options)
            obs = oo.ObserverList(checkpointer.every(global_step=2, epoch=1))

        def loss_of(x, model=model, obs=obs, kill_at=kill_at):
            if kill_at and obs.clock.batches + 1 == kill_at:
                raise Killed
            return (model.weight.sum() - float(x)).square()

        def work(x, model=model, loss_of=loss_of):
            model.weight.data -= 0.1 * torch.autograd.grad(loss_of(x), model.weight)[0]

        with pytest.raises(Killed) if kill_at else contextlib.nullcontext():
            loop(obs, SimpleNamespace(model=model, sgd=optimizer, loss=loss_of, work=work))
    return model.weight.item()


def through(loader, obs, job):
    for _ in obs.epochs(3):
        for x in obs.batches(loader):
            job.work(x)


def in_the_loop(obs, job):
    rng = np.random.default_rng(0)
    for _ in obs.epochs(3):
        for x in obs.batches(rng.permutation(5)):
            job.work(x + rng.random())


def in_a_global_a_class_a_slot_and_a_default(obs, job):
    global NOISE
    NOISE = random.Random(1)

    class Data:
        __slots__ = ("own",)
        shared = np.random.RandomState(2)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return NOISE.random() + self.shared.rand() + self.own.random()

    data, fourth = Data(), random.Random(4)
    data.own = random.Random(3)
    through(DataLoader(data, collate_fn=lambda b, rng=fourth: b[0] + rng.random()), obs, job)


def in_the_model(obs, job):
    job.model.rng = random.Random(0)
    for _ in obs.epochs(3):
        for x in obs.batches(range(5)):
            job.work(x + job.model.rng.random())


def in_zipped_loaders(obs, job):
    a, b = (
        DataLoader(range(5), shuffle=True, generator=torch.Generator().manual_seed(i))
        for i in (0, 1)
    )
    for _ in obs.epochs(3):
        for x, y in obs.batches(zip(a, b, strict=True)):
            job.work(x + 2 * y)


def in_a_sampler_that_counts_and_shuffles(obs, job):
    class Buckets:
        def __init__(self):
            self.passes, self.batches = 0, [[i] for i in range(5)]

        def __iter__(self):
            self.passes += 1
            random.Random(self.passes).shuffle(self.batches)
            yield from self.batches

    through(DataLoader(range(5), batch_sampler=Buckets()), obs, job)


def in_lists_that_are_shuffled_in_place(obs, job):
    rows, indices, seen = [(x,) for x in range(5)], np.array([4, 1, 1, 3, 0]), [0, 0]
    for _ in obs.epochs(3):
        random.Random(0).shuffle(rows)
        np.random.default_rng(0).shuffle(indices)
        for i, (x,) in enumerate(obs.batches(rows)):
            job.work(x + 2 * indices[i])
            seen.append(x)


def only_for_a_printed_mean(obs, job):
    steps = waiting = 0
    for _ in obs.epochs(3):
        total = 0.0
        for x in obs.batches(range(5)):
            x = x + 1
            loss = job.loss(x)
            loss += 1
            loss.backward()
            waiting += 1
            if waiting == 1:
                job.sgd.step()
                job.sgd.zero_grad()
                waiting = 0
            total, steps = total + loss.item(), steps + 1
            loss = total / steps


@pytest.mark.parametrize(
    "loop",
    [
        in_the_loop,
        in_a_global_a_class_a_slot_and_a_default,
        in_the_model,
        in_zipped_loaders,
        in_a_sampler_that_counts_and_shuffles,
        in_lists_that_are_shuffled_in_place,
        only_for_a_printed_mean,
    ],
)
def test_a_resume_is_exact_at_any_batch(tmp_path, loop, capsys):
    assert weight_after(loop, tmp_path, [4, 6, 10, 11, 14]) == weight_after(loop)
    assert "batch 2, step 12" in capsys.readouterr().err


def counts_in_the_epoch(obs, job):
    for _ in obs.epochs(3):
        i = 0
        for x in obs.batches(range(5)):
            job.sgd.param_groups[0]["lr"] = 0.1 / (1 + i)
            job.work(x * job.sgd.param_groups[0]["lr"])
            i = i + 1


def carries_a_hidden_state(obs, job):
    for _ in obs.epochs(3):
        hidden = 0.0
        for x in obs.batches(range(5)):
            hidden = hidden / 2 + x
            job.loss(hidden).backward()
            job.work(hidden)


def draws_from_a_second_loader(obs, job):
    for _ in obs.epochs(3):
        others = iter(range(5))
        for _ in obs.batches(range(5)):
            x = next(others)
            job.loss(x).backward()
            job.work(x)


@pytest.mark.parametrize(
    "loop", [counts_in_the_epoch, carries_a_hidden_state, draws_from_a_second_loader]
)
def test_a_loop_that_carries_a_variable_is_saved_between_epochs(tmp_path, loop):
    with pytest.warns(oo.ObserverWarning, match="variable .* only between epochs"):
        assert weight_after(loop, tmp_path, [4, 10]) == weight_after(loop)
