"""A plain PyTorch script that knows nothing of olympus_obs. It has one mistake.

olympus-obs run docs/examples/plain.py
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=0.005)
parser.add_argument("--hidden", type=int, default=128)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels))
training, validation = random_split(digits, [0.8, 0.2])
model = nn.Sequential(
    nn.Linear(64, args.hidden), nn.ReLU(), nn.Dropout(0.2), nn.Linear(args.hidden, 10)
)
optimizer = torch.optim.Adam(model.parameters(), args.lr)

for epoch in range(1, args.epochs + 1):
    for x, y in DataLoader(training, batch_size=32, shuffle=True):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        losses = [F.cross_entropy(model(x), y) * len(y) for x, y in DataLoader(validation, 128)]
    print(f"epoch {epoch}: validation loss {sum(losses) / len(validation):.4f}")
