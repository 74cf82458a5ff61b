"""The program whose files are kept here. `python -m tests.formats.program FOLDER` writes a set."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo
from tests.jobs import Killed, seed_all
from tests.ranks import on_ranks


def noise(*shape):
    return torch.tensor(np.random.randn(*shape), dtype=torch.float32)


def search(directory, kill_at=None):
    """One trial of three epochs of four batches. Gives the list, the weights and the table.

    All draws are from NumPy's global generator, whose numbers are the same in every version.
    """
    seed_all(0)
    x = noise(16, 4)
    data = TensorDataset(x, x[:, :3].argmax(1))
    model = nn.Linear(4, 3, bias=False)
    model.weight.data = noise(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    table = oo.TrialTable("validation_loss", directory=directory)
    checkpointer = oo.Checkpointer(directory, objects, keep_last=1, monitor="validation_loss")
    obs = oo.ObserverList(
        *(oo.Loss(), oo.Accuracy(), oo.Speed(), oo.LearningRate(optimizer), oo.NaNGuard(), table),
        oo.Validation(DataLoader(data, 8), loss_fn=F.cross_entropy),
        oo.EarlyStopping("validation_loss"),
        oo.TrialReporter(lambda step, value: False, "validation_loss"),
        oo.Logger(directory, 1, custom_keys={"loss": {"window_size": 3}}, writers=[oo.CSVWriter()]),
        checkpointer.every(global_step=6, samples=1000),
        task=model,
    )
    obs.new_trial({"lr": 0.1}, "a")
    for _ in obs.epochs(3):
        for x, y in obs.batches(DataLoader(data, 4, sampler=np.random.permutation(16).tolist())):
            if obs.clock.global_step == kill_at:
                raise Killed
            loss = F.cross_entropy(logits := model(x + noise(4) / 10), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            obs.record(loss=loss, predictions=logits)
        scheduler.step()
    return obs, model.weight.flatten().tolist(), table


def metrics():
    """By name, lists that between them hold each kind of accumulator."""
    classifying = oo.ObserverList(
        *(oo.Loss(), oo.Perplexity(window=2), oo.Memory(), oo.Speed(), oo.AUROC()),
        *(oo.Accuracy(), oo.Accuracy(2, average="macro"), oo.AveragePrecision()),
        *(kind(3) for kind in (oo.Precision, oo.Recall, oo.F1, oo.MeanIoU, oo.ConfusionMatrix)),
        *(oo.Scalar("loss", way, name=way) for way in ("sum", "min", "max", "median", "last")),
        oo.Wrap(torchmetrics.CohenKappa("multiclass", num_classes=3), "kappa"),
    )
    return {"classifying": classifying, "regressing": oo.ObserverList(oo.MAE(), oo.MSE(), oo.R2())}


def feed(lists, steps):
    for step in steps:
        scores = (torch.arange(18.0).reshape(6, 3) * step % 7).softmax(1)
        context = {"predictions": scores, "loss": 1 / step, "tokens": step}
        lists["classifying"].end_batch(step, (None, torch.arange(6) % 3), context)
        lists["regressing"].end_batch(step, (None, scores.flip(0)), context)
    return lists


def count_on_ranks(rank, directory, epochs):
    obs = oo.ObserverList(
        oo.Scalar("x", "sum", "global"), oo.Checkpointer(directory, {}, 1), distributed=True
    )
    for _ in obs.epochs(epochs):
        obs.record(x=10**rank)
    return obs.value()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with contextlib.suppress(Killed):
        search(folder / "search", kill_at=7)
    for name, obs in feed(metrics(), (1, 2, 3)).items():
        torch.save(obs.state_dict(), folder / f"{name}.pt")
    on_ranks(2, count_on_ranks, folder / "ranks", 1)
    for lock in folder.rglob(".lock"):
        lock.unlink()
