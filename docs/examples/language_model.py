"""A character-level language model: no epochs, accumulated gradients, and tokens a second.

It learns from a text file, by default the source of Python's argparse. Kill it and start it
again: it goes on to the same weights.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import olympus_obs as oo

LENGTH, ROWS, MICRO_BATCHES = 48, 16, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 32)
        self.recurrent = nn.GRU(32, 96, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(96, 256))

    def forward(self, x):
        """Scores (N, C, T), as cross_entropy takes them."""
        return self.head(self.recurrent(self.embedding(x))[0]).transpose(1, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=argparse.__file__)
    parser.add_argument("--run", default="runs/language_model")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    windows = torch.tensor(list(args.text.read_bytes())).unfold(0, LENGTH + 1, LENGTH)
    training, held_out = windows[: -len(windows) // 10], windows[-len(windows) // 10 :]
    validation = [(rows[:, :-1], rows[:, 1:]) for rows in held_out.split(64)]
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    objects = {"model": model, "optimizer": optimizer}

    obs = oo.ObserverList(
        oo.Loss(),
        oo.Scalar("gradient_norm"),
        oo.Speed(),
        oo.NaNGuard(),
        oo.Progress(),
        oo.Validation(validation, oo.Perplexity(), loss_fn=F.cross_entropy).every(global_step=50),
        oo.Logger(args.run),
        oo.Checkpointer(args.run, objects, monitor="validation_loss").every(global_step=20),
        task=model,
    )
    for _ in obs.steps(args.steps):
        for micro in range(1, MICRO_BATCHES + 1):
            rows = training[torch.randint(len(training), (ROWS,))]
            loss = F.cross_entropy(model(rows[:, :-1]), rows[:, 1:])
            (loss / MICRO_BATCHES).backward()
            obs.record(
                loss=loss, batch_size=ROWS, tokens=ROWS * LENGTH, update=micro == MICRO_BATCHES
            )
        obs.record(gradient_norm=nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
    obs.report()


if __name__ == "__main__":
    main()
