"""Trains a small classifier on scikit-learn's digits, with logs and checkpoints.

Kill it at any moment and start it again: it goes on to the same result.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo


def digits():
    """Training and validation sets."""
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    held_out = torch.arange(len(y)) % 5 == 0
    return TensorDataset(x[~held_out], y[~held_out]), TensorDataset(x[held_out], y[held_out])


def classifier(width=128):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="runs/digits", help="the folder for logs and checkpoints")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--fresh", action="store_true", help="start anew, and keep the old files")
    args = parser.parse_args()

    torch.manual_seed(0)
    training, validation = digits()
    loader = DataLoader(training, batch_size=32, shuffle=True)
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters(), args.lr)

    obs = oo.ObserverList(
        oo.Loss(),
        oo.Accuracy(),
        oo.Speed(),
        oo.Progress(),
        oo.Validation(DataLoader(validation, batch_size=256), loss_fn=F.cross_entropy),
        oo.Logger(args.run),
        oo.Checkpointer(args.run, {"model": model, "optimizer": optimizer}, resume=not args.fresh),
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
            obs.record(loss=loss, predictions=logits)
    obs.report()


if __name__ == "__main__":
    main()
