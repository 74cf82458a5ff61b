"""The demo's training loop, bare and with metrics, a progress bar and a log.

It gives what each adds to a step, as a ratio to what the same adds by hand, and in Python calls.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from operator import sub
from pathlib import Path

import contenders
import ignite.engine
import ignite.handlers
import lightning
import torch
import torch.nn.functional as F
from tabulate import tabulate
from timing import counting_calls, other_version, prepare
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import olympus_obs as oo

sys.path.append(str(Path(__file__).parent.parent / "docs/examples"))
from digits import classifier, digits


class Terminal(io.StringIO):
    def isatty(self):
        return True


def bare(step, loader, epochs, directory):
    for _ in range(epochs):
        for x, y in loader:
            step(x, y)


def by_hand(step, loader, epochs, directory):
    """The same loss, accuracy and speed, with a bar, and a line of JSON every 10 steps."""
    with open(Path(directory, "log.jsonl"), "w", buffering=1) as file:
        for epoch in range(epochs):
            total = right = samples = 0
            began = time.perf_counter()
            for number, (x, y) in enumerate(bar := tqdm(loader), 1):
                loss, logits = step(x, y)
                total += loss.item() * y.size(0)
                right += (logits.argmax(1) == y).sum().item()
                samples += y.size(0)
                if number % 10 == 0:
                    row = {"loss": total / samples, "accuracy": right / samples}
                    row["samples_per_second"] = samples / (time.perf_counter() - began)
                    bar.set_postfix(row, refresh=False)
                    file.write(json.dumps({"epoch": epoch, "step": number, **row}) + "\n")


def metrics_by_hand(step, loader, epochs, directory):
    for _ in range(epochs):
        contenders.by_hand(step, loader, 10)()


def ours(step, loader, epochs, directory, oo=oo, count=5):
    stack = [oo.Loss, oo.Accuracy, oo.Speed, oo.Progress, partial(oo.Logger, directory)]
    obs = oo.ObserverList(*(make() for make in stack[:count]))
    for _ in obs.epochs(epochs):
        for x, y in obs.batches(loader):
            loss, logits = step(x, y)
            obs.record(loss=loss, predictions=logits)


def with_ignite(step, loader, epochs, directory):
    engine = contenders.ignite_engine(step)
    ignite.handlers.ProgressBar().attach(engine, output_transform=lambda output: output[0].item())
    with open(Path(directory, "log.csv"), "w", buffering=1) as file:
        engine.add_event_handler(
            ignite.engine.Events.ITERATION_COMPLETED(every=10),
            lambda: csv.writer(file).writerow(
                [engine.state.iteration, engine.state.output[0].item()]
            ),
        )
        engine.run(loader, epochs)


def with_lightning(step, loader, epochs, directory):
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=lightning.pytorch.loggers.CSVLogger(directory),
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(contenders.Module(step), loader)


def per_step(meter, loop, data, epochs):
    """How far `meter()` moves in a step, from the tenth on, so that no start or end counts."""
    readings, steps = [], itertools.count(1)

    def step(x, y):
        if next(steps) in (10, last):
            readings.append(meter())
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss, logits

    model = classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    loader = DataLoader(data, 32, shuffle=True)
    last = epochs * len(loader)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.redirect_stderr(Terminal()),
        contextlib.redirect_stdout(Terminal()),
    ):
        loop(step, loader, epochs, directory)
    return (readings[1] - readings[0]) / (last - 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--copies", type=int, default=40, help="of the data, for a long epoch")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("release", nargs="?", help="the folder of another version, to race too")
    args = parser.parse_args()
    data = TensorDataset(*(torch.cat([each] * args.copies) for each in digits()[0][:]))
    loops = {"bare loop": bare, "olympus_obs": ours, "by hand": by_hand}
    loops["by hand, no bar or log"] = metrics_by_hand
    loops |= {"wrappers alone": partial(ours, count=0), "Loss and Accuracy": partial(ours, count=2)}
    if not args.no_peers:
        loops |= {"Ignite": with_ignite, "Lightning": with_lightning}
    if args.release:
        loops["the release"] = partial(ours, oo=other_version(args.release))
    prepare()
    times = {name: [] for name in loops}
    for _ in range(args.rounds):
        for name, loop in loops.items():
            times[name].append(per_step(time.perf_counter, loop, data, args.epochs))
    with counting_calls() as count:
        calls = {name: per_step(count, loop, data, args.epochs) for name, loop in loops.items()}
    bare_best, rows = min(times["bare loop"]), []
    added = {
        name: statistics.median(map(sub, own, times["bare loop"])) for name, own in times.items()
    }
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, times["bare loop"], strict=True)]
        to_by_hand = added[name] / added["by hand"]
        row = min(own) * 1e6, min(own) / bare_best, *statistics.quantiles(ratios)
        rows.append((name, *row, to_by_hand, calls[name] - calls["bare loop"]))
    headers = "loop", "best us", "ratio", "by round: lower quartile", "median", "upper quartile"
    headers += "added / by hand", "added calls"
    print(tabulate(rows, headers, floatfmt=("", ".0f", *[".3f"] * 4, ".2f", ".1f")))


if __name__ == "__main__":
    main()
