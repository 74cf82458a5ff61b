"""Trains a small CNN on Fashion-MNIST, and checks the observers against a direct computation.

The data set is by Zalando Research (Xiao, Rasul and Vollgraf, 2017). Give the folder of its four
idx files; Debian's package dataset-fashion-mnist installs them in the default one.
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo


def read_split(folder, name):
    def read(kind, header_bytes):
        with gzip.open(folder / f"{name}-{kind}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=header_bytes))

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255
    return TensorDataset(images, read("labels-idx1", 8).long())


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--run", default="runs/fashion")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.005)
    args = parser.parse_args()

    torch.manual_seed(0)
    loader = DataLoader(read_split(args.data, "train"), batch_size=128, shuffle=True)
    held_out = read_split(args.data, "t10k")
    model = nn.Sequential(
        block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader))

    metrics = oo.Accuracy(), oo.Recall(10, average=None), oo.ConfusionMatrix(10)
    validation = oo.Validation(DataLoader(held_out, 512), *metrics, loss_fn=F.cross_entropy)
    obs = oo.ObserverList(
        oo.Loss(),
        oo.Accuracy(),
        oo.Speed(),
        oo.LearningRate(optimizer),
        oo.Progress(),
        validation.every(epoch=1, global_step=150),
        oo.Logger(args.run),
        oo.Checkpointer(args.run, {"model": model, "optimizer": optimizer, "scheduler": scheduler}),
        task=model,
        parameters={"lr": args.lr, "epochs": args.epochs},
    )
    for _ in obs.epochs(args.epochs):
        for x, y in obs.batches(loader):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            obs.record(loss=loss, predictions=logits)
    values = obs.report()

    x, y = held_out.tensors
    with torch.no_grad():
        logits = model.eval()(x).double()
    loss, accuracy = (
        F.cross_entropy(logits, y).item(),
        (logits.argmax(1) == y).sum().item() / len(y),
    )
    print(f"\nAll {len(y):,} images at once: loss {loss:.6f}, accuracy {accuracy:.4f}")
    assert math.isclose(values["validation_loss"], loss, rel_tol=1e-6)
    assert values["validation_accuracy"] == accuracy


if __name__ == "__main__":
    main()
