"""What a loader holds goes on after a resume, and the loop's own `set_epoch` stands."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, Subset

import olympus_obs as oo
from tests.jobs import Killed

GENERATORS = {
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand(1, generator=g).item(),
    ),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "legacy": (np.random.RandomState, lambda g: g.rand()),
    "python": (random.Random, lambda g: g.random()),
}


class Noise:
    def __init__(self, kind, seed=1):
        self.kind, self.rng = kind, GENERATORS[kind][0](seed)

    def __call__(self):
        return GENERATORS[self.kind][1](self.rng)

    def __iter__(self):
        return iter(sorted(range(4), key=lambda _: self()))


class Reseeded(Noise):
    def set_epoch(self, epoch):
        self.epoch = epoch
        self.rng.seed(epoch)


class Counting:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(4), 4))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Transformed(Dataset):
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + sum(transform() for transform in self.transforms)


def noisy(kind):
    data = Subset(ConcatDataset([Transformed(Noise(kind))]), range(4))
    return DataLoader(data, 2, sampler=Noise(kind, 2))


def in_a_closure():
    rng = random.Random(0)
    return DataLoader(range(4), 2, collate_fn=lambda rows: torch.tensor(rows) + rng.random())


def seen_by(directory, build, kill_at=None, passes=1, before=lambda loader, epoch: None):
    seen, loader = [], build()
    checkpointer = oo.Checkpointer(directory, {"seen": seen})
    obs = oo.ObserverList(checkpointer.every(global_step=3, epoch=1))
    for epoch in obs.epochs(3):
        before(loader, epoch)
        for _ in range(passes):
            for batch in obs.batches(loader):
                if len(seen) == kill_at:
                    raise Killed
                seen.append(batch.tolist())
    return seen


def assert_exact(tmp_path, build, **options):
    for kill_at in (2, 3, 4, 5):
        with pytest.raises(Killed):
            seen_by(tmp_path / "killed", build, kill_at, **options)
    resumed = seen_by(tmp_path / "killed", build, **options)
    assert resumed == seen_by(tmp_path / "whole", build, **options)
    return resumed


@pytest.mark.parametrize(
    "build",
    [
        *(lambda kind=kind: noisy(kind) for kind in GENERATORS),
        lambda: DataLoader(range(4), 2, sampler=Reseeded("python")),
        lambda: DataLoader(range(4), 2, sampler=Counting()),
        in_a_closure,
    ],
)
def test_what_a_loader_holds_goes_on(tmp_path, build):
    assert_exact(tmp_path, build)


@pytest.mark.parametrize("sampler", [Counting, lambda: Noise("numpy")])
def test_two_passes_share_a_sampler(tmp_path, sampler):
    assert_exact(tmp_path, lambda: DataLoader(range(4), 2, sampler=sampler()), passes=2)


def distributed():
    return DataLoader(range(8), 4, sampler=DistributedSampler(range(8), 1, 0))


def orders(epochs):
    loader = distributed()
    return [b.tolist() for n in epochs for _ in [loader.sampler.set_epoch(n)] for b in loader]


@pytest.mark.parametrize("epochs", [(0, 1, 2), (1, 2, 3), (7, 7, 7), (1001, 1002, 1003)])
def test_the_loops_own_epoch_stands(tmp_path, epochs):
    def before(loader, epoch):
        loader.sampler.set_epoch(epochs[epoch - 1])

    assert assert_exact(tmp_path, distributed, before=before) == orders(epochs)


def test_the_epoch_is_set_for_each_list_that_uses_the_loader(tmp_path):
    loader, expected = distributed(), orders((1, 2, 3))
    assert assert_exact(tmp_path, distributed) == expected
    assert [seen_by(tmp_path / name, lambda: loader) for name in "ab"] == [expected] * 2
