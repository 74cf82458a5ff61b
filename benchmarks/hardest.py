"""How many wrong labels `HardestSamples` finds among the held-out images of Fashion-MNIST.

python benchmarks/hardest.py [folder of the idx files] [--epochs N] [--run FOLDER]

The data set is by Zalando Research (Xiao, Rasul and Vollgraf, 2017). Debian's package
dataset-fashion-mnist installs it in the default folder. With --run, `olympus-obs report FOLDER`
shows the gallery.
"""

import argparse
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import olympus_obs as oo

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "docs/examples/fashion_mnist.py"))
CLASSES = "T-shirt Trouser Pullover Dress Coat Sandal Shirt Sneaker Bag Boot"
FLIPPED, KEPT = 50, 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--run")
    args = parser.parse_args()

    torch.manual_seed(0)
    loader = DataLoader(EXAMPLE["read_split"](args.data, "train"), 128, shuffle=True)
    held_out = EXAMPLE["read_split"](args.data, "t10k")
    held_out.classes, labels = CLASSES.split(), held_out.tensors[1]
    flipped = torch.randperm(len(labels))[:FLIPPED]
    labels[flipped] = (labels[flipped] + torch.randint(1, 10, (FLIPPED,))) % 10

    block = EXAMPLE["block"]
    model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, args.epochs * len(loader))
    hardest = oo.HardestSamples(KEPT)
    metrics = hardest, oo.Accuracy(), oo.ConfusionMatrix(10)
    validation = oo.Validation(DataLoader(held_out, 512), *metrics, loss_fn=F.cross_entropy)
    obs = oo.ObserverList(validation, *[oo.Logger(args.run)] if args.run else [], task=model)
    for _ in obs.epochs(args.epochs):
        for x, y in obs.batches(loader):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()

    found = {sample["index"] for sample in hardest.samples} & set(flipped.tolist())
    print(f"Accuracy on the labels as flipped: {obs.value()['validation_accuracy']:.4f}")
    print(f"{len(found)} of the {FLIPPED} flipped labels are among the {KEPT} hardest samples.")


if __name__ == "__main__":
    main()
