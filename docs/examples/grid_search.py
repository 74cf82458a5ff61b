"""A plain grid over learning rate and width on the digits, with no tuner.

Kill it and start it again: it goes on from the trial and epoch where it was.
"""

import itertools

import torch
import torch.nn.functional as F
from digits import classifier, digits
from torch.utils.data import DataLoader

import olympus_obs as oo


def run_trial(directory, uid, parameters, *observers):
    """Trains one model with a list of its own, and returns its validation loss."""
    torch.manual_seed(0)
    training, validation = digits()
    loader = DataLoader(training, 64, shuffle=True)
    model = classifier(parameters["width"])
    optimizer = torch.optim.Adam(model.parameters(), parameters["lr"])
    obs = oo.ObserverList(
        oo.Loss(),
        oo.Validation(DataLoader(validation, 256), loss_fn=F.cross_entropy),
        oo.Logger(directory),
        oo.Checkpointer(directory, {"model": model, "optimizer": optimizer}, keep_last=1),
        *observers,
        task=model,
    )
    obs.new_trial(parameters, uid)
    for _ in obs.epochs(8):
        for x, y in obs.batches(loader):
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            obs.record(loss=loss)
    return obs.value()["validation_loss"]


def main():
    table = oo.TrialTable("validation_loss", directory="runs/grid")
    for uid, (lr, width) in enumerate(itertools.product([0.001, 0.01, 0.1], [32, 128])):
        stopping = oo.EarlyStopping("validation_loss", patience=2)
        run_trial("runs/grid", uid, {"lr": lr, "width": width}, table, stopping)
    table.report()


if __name__ == "__main__":
    main()
