"""The program whose files are kept here. `python -m tests.formats.program FOLDER` writes a set."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.distributed.fsdp import fully_shard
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
    regressing = oo.ObserverList(oo.MAE(), oo.MSE(), oo.R2())
    own = oo.ObserverList(
        oo.Average("confidence", lambda scores: scores.amax(1), keys=("predictions",), window=2),
        *(oo.Scalars(), oo.Scalar("returns"), oo.Accuracy(soft_targets=True)),
        *(oo.F1(3, multilabel=True, threshold=0.3), oo.AUROC(multilabel=True)),
    )
    return {"classifying": classifying, "regressing": regressing, "own": own}


def feed(lists, steps):
    for step in steps:
        scores = (torch.arange(18.0).reshape(6, 3) * step % 7).softmax(1)
        context = {"predictions": scores, "loss": 1 / step, "tokens": step}
        lists["classifying"].end_batch(step, (None, torch.arange(6) % 3), context)
        lists["regressing"].end_batch(step, (None, scores.flip(0)), context)
        labels = torch.eye(3).repeat(2, 1)
        lists["own"].end_batch(step, (None, labels), context | {"returns": [step] * step})
    return lists


def count_on_ranks(rank, directory, epochs):
    obs = oo.ObserverList(
        oo.Scalar("x", "sum", "global"), oo.Checkpointer(directory, {}, 1), distributed=True
    )
    for _ in obs.epochs(epochs):
        obs.record(x=10**rank)
    return obs.value()


def tune(directory, kill_at=None, sharded=False):
    """Trains a head on a frozen base, and unfreezes a bias on the way."""
    seed_all(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    for parameter in model.parameters():
        parameter.data = noise(*parameter.shape)
    model[0].requires_grad_(False)
    if sharded:
        fully_shard(model)
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1, momentum=0.9)
    objects = {"model": model, "optimizer": optimizer}
    checkpointer = oo.Checkpointer(directory, objects, 1, keep_every=3, trainable_only=True)
    obs = oo.ObserverList(
        *(oo.Loss(), oo.Gradients(), oo.Health(), oo.Logger(directory, 1)),
        checkpointer.every(global_step=3),
        task=model,
        parameters={"lr": 0.1},
        distributed=sharded,
    )
    with obs:
        for step, x in obs.steps(9, [noise(4, 4) for _ in range(4)]):
            if step == kill_at:
                raise Killed
            if step == 2 and not sharded:
                optimizer.add_param_group({"params": [model[0].bias.requires_grad_()]})
            (loss := F.cross_entropy(model(x), x[:, :3].argmax(1))).backward()
            optimizer.step()
            optimizer.zero_grad()
            obs.record(loss=loss)
            if step % 4 == 0:
                obs.publish(picture=oo.Image(x), note=oo.Text(f"{step}"), x=oo.Histogram(x))
    whole = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return torch.cat([tensor.flatten() for tensor in whole]).tolist()


def tune_on_ranks(rank, directory, kill_at=None):
    with contextlib.suppress(Killed):
        return tune(directory, kill_at, sharded=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with contextlib.suppress(Killed):
        search(folder / "search", kill_at=7)
    for name, obs in feed(metrics(), (1, 2, 3)).items():
        torch.save(obs.state_dict(), folder / f"{name}.pt")
    on_ranks(2, count_on_ranks, folder / "ranks", 1)
    for kill_at in (5, 8):  # So that the folder holds a resume too.
        with contextlib.suppress(Killed):
            tune(folder / "tuned", kill_at)
    on_ranks(2, tune_on_ranks, folder / "sharded", 8)
    for lock in folder.rglob(".lock"):
        lock.unlink()
