"""A small training job in which every source of randomness matters."""

import itertools
import json
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Dataset

import olympus_obs as oo
from tests.support import untimed, untimed_log


class Killed(BaseException):
    """Stands in for the end of the process."""


@contextmanager
def killed_at(update):
    """For a script that the test cannot edit. It ends just before that step of any optimizer."""

    def count(*_):
        if next(updates) == update:
            raise Killed

    updates = itertools.count(1)
    with register_optimizer_step_pre_hook(count), pytest.raises(Killed):
        yield


def resumes_of(directory):
    resumes = json.loads((directory / "run.json").read_text())["resumes"]
    return [(each["global_step"], each["changed"], each["replay"]) for each in resumes]


class Noisy(Dataset):
    def __init__(self, size, noise=0.1):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.noise, self.reads = noise, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        noise = torch.rand(4) + random.random() + np.random.rand() if self.noise else 0
        return self.x[index] + self.noise * noise, self.x[index, :3].argmax()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def shuffled():
    return DataLoader(Noisy(18), 4, shuffle=True)


class Job:
    """Three epochs of five batches. `kill_at` counts batches. A resume must undo `seed`."""

    def __init__(self, loader=shuffled, seed=0, kill_at=None, accumulate=1):
        seed_all(seed)
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.loader, self.kill_at, self.accumulate = loader(), kill_at, accumulate

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def observers(self, directory, every=None, **checkpointing):
        validation = DataLoader(Noisy(10), 4, shuffle=True)
        checkpointer = oo.Checkpointer(
            directory, self.objects(), monitor="validation_loss", **checkpointing
        )
        return oo.ObserverList(
            checkpointer.every(**({"global_step": 2, "epoch": 1} if every is None else every)),
            oo.Logger(
                directory,
                interval=2,
                custom_keys={"loss": {"window_size": 3, "log_name": "loss_3"}},
                writers=[oo.CSVWriter()],
            ),
            oo.Validation(validation, loss_fn=F.cross_entropy).every(global_step=4, epoch=1),
            *(oo.Loss(), oo.Accuracy(), oo.F1(3), oo.AUROC(softmax=False), oo.Speed()),
            oo.NaNGuard(),
            oo.LearningRate(self.optimizer),
            task=self.model,
        )

    def step(self, obs, x, y):
        if obs.clock.batches + 1 == self.kill_at:
            raise Killed
        logits = self.model(x)
        loss = F.cross_entropy(logits, y)
        loss.backward()
        update = (obs.clock.batch + 1) % self.accumulate == 0 or obs.clock.batch == 4
        if update:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": loss, "predictions": logits, "targets": y, "update": update}

    def train(self, obs, epochs=3):
        for _ in obs.epochs(epochs):
            for x, y in obs.batches(self.loader):
                obs.record(**self.step(obs, x, y))
            self.scheduler.step()

    def weights(self):
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}

    def outcome(self, obs, directory):
        best = torch.load(obs["Checkpointer"].best_path)["objects"]["model"]
        counts = obs.clock.global_step, obs.clock.samples
        best = {name: tensor.tolist() for name, tensor in best.items()}
        return self.weights(), untimed(obs.value()), untimed_log(directory), counts, best
