"""Kills a training job with SIGKILL at random moments, and compares it with an unbroken run.

Each round starts the job in a new folder, kills it once, and runs it again to its end.
"""

import argparse
import collections
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # An optimizer's first step imports it. Better once than in every child.
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import olympus_obs as oo

FORK = multiprocessing.get_context("fork")
TIMINGS = ("_time", "_per_second", "eta")


class Noisy(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 16, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(16) + random.random() + np.random.rand()
        return self.x[index] + 0.1 * noise, self.x[index, :4].argmax()


def job(directory, background, validating):
    def validate(batch):
        validating.value = True
        logits = model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "predictions": logits}

    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpointer = oo.Checkpointer(
        directory, objects, monitor="validation_loss", background=background
    )
    obs = oo.ObserverList(
        *(oo.Loss(), oo.Accuracy(), oo.F1(4), oo.Speed(), oo.LearningRate(optimizer)),
        oo.Validation(DataLoader(Noisy(100), 16), step=validate).every(global_step=8, epoch=1),
        oo.Callback(on_measurement=lambda *_: setattr(validating, "value", False)),
        oo.Logger(directory, interval=3, writers=[oo.CSVWriter()]),
        checkpointer.every(global_step=5, epoch=1),
        task=model,
    )
    loader = DataLoader(Noisy(200), 8, shuffle=True)
    for _ in obs.epochs(3):
        for x, y in obs.batches(loader):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            loss.backward()
            update = obs.clock.batch % 2 == 0
            if update:
                optimizer.step()
                optimizer.zero_grad()
            obs.record(loss=loss, predictions=logits, update=update)
        scheduler.step()
    best = torch.load(checkpointer.best_path)["objects"]["model"]
    torch.save((model.state_dict(), best, obs.value()), directory / "outcome.pt")


def untimed(values):
    return {name: value for name, value in values.items() if not name.endswith(TIMINGS)}


def outcome(directory):
    *models, values = torch.load(directory / "outcome.pt")
    weights = [{name: tensor.tolist() for name, tensor in model.items()} for model in models]
    lines = [len((directory / n).read_bytes().splitlines()) for n in ("train.log", "metrics.csv")]
    return weights, untimed(values), [untimed(row) for row in oo.read_log(directory)], lines


def run(directory, background, kill_after=None):
    """Where the kill landed; None if the job got to its end."""
    validating = FORK.RawValue("b")
    process = FORK.Process(target=job, args=(directory, background, validating))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"The job in {directory} failed.")
    if process.exitcode == 0:
        return None
    if any(directory.glob("checkpoints/*.partial")):
        return "in a save"
    return "in validation" if validating.value else "elsewhere"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--background", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in ("Checkpointer", "Logger", "Validation", "F1", "CSVWriter"):
        getattr(oo, name)
    moments, landed, exact = random.Random(0), collections.Counter(), 0
    with tempfile.TemporaryDirectory() as root:
        began = time.perf_counter()
        run(Path(root, "whole"), background=False)
        duration, expected = time.perf_counter() - began, outcome(Path(root, "whole"))
        while landed.total() < args.kills:
            directory = Path(root, "killed")
            if where := run(directory, args.background, moments.uniform(0, duration)):
                landed[where] += 1
                run(directory, args.background)
                exact += outcome(directory) == expected
            shutil.rmtree(directory)
    print(f"{exact} of {args.kills} resumed runs equal the unbroken one. Kills: {dict(landed)}")
    sys.exit(exact != args.kills)


if __name__ == "__main__":
    main()
