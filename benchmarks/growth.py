"""Every built-in with a Logger, at some steps and at ten times as many.

Ten times the steps should take about ten times as long. The exit status is 1 if any case takes
more than 13 times.
"""

import argparse
import io
import itertools
import os
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torchmetrics
from timing import prepare

import olympus_obs as oo

LIMIT = 13
CLASSES = 5

numbers = itertools.count()  # Of the runs' folders, alike on all ranks.
generator = torch.Generator().manual_seed(0)
SCORES = torch.randn(64, 32, CLASSES, generator=generator).softmax(2)
TARGETS = torch.randint(CLASSES, (32,), generator=generator)


def classifying(obs, step):
    scores = SCORES[step % len(SCORES)] * (1 - step * 1e-6)  # No two batches are alike.
    obs.record(loss=scores[0, 0], x=scores[0, 1], predictions=scores, targets=TARGETS)


def regressing(obs, step):
    obs.record(predictions=SCORES[step % len(SCORES)], targets=SCORES[0])


def publishing(values):
    def body(obs, step):
        obs.record(loss=1.0)
        if step % 10 == 0:
            obs.publish(**values(step))

    return body


def training(obs, step):
    optimizer.zero_grad()
    loss = model(SCORES[step % len(SCORES)]).square().mean()
    loss.backward()
    optimizer.step()
    obs.record(loss=loss)


model = torch.nn.Linear(CLASSES, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def case(*makers, body=classifying, **options):
    """Each maker is given the run's folder. `options` go to the Logger."""
    return makers, body, options


def plain(cls, *args, **options):
    return lambda folder: cls(*args, **options)


def often(maker):
    return lambda folder: maker(folder).every(global_step=20)


def metric_cases(steps):
    classifiers = {
        **{name: getattr(oo, name) for name in ("Loss", "Perplexity", "Accuracy", "Speed")},
        **{name: getattr(oo, name) for name in ("AUROC", "AveragePrecision")},
        **{n: partial(getattr(oo, n), CLASSES) for n in ("Precision", "Recall", "F1", "MeanIoU")},
        "ConfusionMatrix": partial(oo.ConfusionMatrix, CLASSES),
        "Average": partial(oo.Average, "confidence", lambda scores, targets: scores.amax(1)),
        "Scalars": oo.Scalars,
        "Scalars median": partial(oo.Scalars, "median"),
        **{f"Scalar {m}": partial(oo.Scalar, "x", m) for m in ("mean", "max", "median")},
    }
    for label, window in {"global": "global", "100000": 100_000, "steps/2": steps // 2}.items():
        for name, cls in classifiers.items():
            yield f"{name} window={label}", case(plain(cls, window=window))
        for name in ("MAE", "MSE", "R2"):
            maker = plain(getattr(oo, name), window=window)
            yield f"{name} window={label}", case(maker, body=regressing)
        for method in ("mean", "median"):
            keys = {"loss": {"method_name": method, "window_size": window}}
            yield f"custom_keys {method} window={label}", case(custom_keys=keys)
    kappa = partial(torchmetrics.CohenKappa, "multiclass", num_classes=CLASSES)
    yield "Wrap", case(lambda _: oo.Wrap(kappa(), "kappa"))


def other_cases():
    loss = plain(oo.Loss)
    validation = often(plain(oo.Validation, [0], step=lambda batch: {"loss": 1.0}))
    saver = partial(oo.Checkpointer, objects={"model": model})
    new_column = publishing(lambda step: {f"value {step}": 1.0})
    yield from {
        "Logger": case(loss),
        "Progress": case(loss, lambda _: oo.Progress(file=io.StringIO())),
        "Memory": case(plain(oo.Memory)),
        "LearningRate": case(plain(oo.LearningRate, optimizer)),
        "Callback": case(plain(oo.Callback, on_end_batch=lambda *args: None)),
        "Gradients": case(plain(oo.Gradients), body=training),
        "Health": case(plain(oo.Health), body=training),
        "NaNGuard": case(plain(oo.NaNGuard)),
        "TimeLimit": case(plain(oo.TimeLimit, 1e6)),
        "Validation": case(validation),
        "Evaluate": case(often(plain(oo.Evaluate, lambda: {"score": 1.0}))),
        "EarlyStopping": case(validation, plain(oo.EarlyStopping, "validation_loss", patience=1e6)),
        "Checkpointer": case(loss, often(saver)),
        "Checkpointer keep_last=10**6": case(loss, often(partial(saver, keep_last=10**6))),
        "Text": case(body=publishing(lambda step: {"sample": oo.Text("a")})),
        "CSVWriter": case(loss, writers=[oo.CSVWriter()]),
        "CSVWriter, a new column each row": case(body=new_column, writers=[oo.CSVWriter()]),
        "TensorBoardWriter": case(loss, writers=[oo.TensorBoardWriter()]),
    }.items()


def seconds_for(steps, makers, body, options, parent):
    """The processor's time, which other work on the machine disturbs least."""
    folder = Path(parent, str(next(numbers)))
    observers = [*(make(folder) for make in makers), oo.Logger(folder, **options)]
    obs = oo.ObserverList(*observers, distributed=dist.is_initialized())
    began = time.process_time()
    for step in obs.steps(steps):
        body(obs, step)
    return time.process_time() - began


def on_any_rank(flag):
    flags = torch.tensor(int(flag))
    if dist.is_initialized():
        dist.all_reduce(flags)
    return bool(flags)


def measure(ranks, args, parent, shown=True):
    """Each case's median round. One that looks bad gets more rounds."""
    worst, order = 0.0, (args.steps, 10 * args.steps, args.steps)
    cases = {steps: chosen(args, ranks, steps) for steps in set(order)}
    for name, parts in cases[args.steps].items():
        seconds_for(50, *parts, parent)  # Imports and caches.
        rounds = []
        for done in range(1, 3 * args.rounds + 1):
            # Short runs on both sides of the long one meet much the same load on the machine.
            before, long, after = (seconds_for(n, *cases[n][name], parent) for n in order)
            rounds.append(((before + after) / 2, long))
            once, tenfold = sorted(rounds, key=lambda pair: pair[1] / pair[0])[(done - 1) // 2]
            if done >= args.rounds and not on_any_rank(tenfold / once > LIMIT):
                break
        worst = max(worst, ratio := tenfold / once)
        if shown:
            verdict = "  too much" * (ratio > LIMIT)
            print(f"{name:44}{once:8.3f} s{tenfold:8.3f} s{ratio:7.1f}{verdict}", flush=True)
    return worst


def chosen(args, ranks, steps):
    cases = dict([*metric_cases(steps), *other_cases()])
    if ranks > 1:
        kinds = (
            "Loss ",
            "AUROC ",
            "AveragePrecision ",
            "Scalar median ",
            "Checkpointer",
            "Validation",
        )
        cases = {f"{n}, {ranks} ranks": c for n, c in cases.items() if n.startswith(kinds)}
    return {name: parts for name, parts in cases.items() if re.search(args.only, name)}


def on_rank(rank, args, parent, worst):
    prepare()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group(
        "gloo", init_method=Path(parent, "store").as_uri(), rank=rank, world_size=2
    )
    found = measure(2, args, Path(parent, "ranks"), shown=rank == 0)
    if rank == 0:
        worst.fill_(found)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern in the names of the cases to run")
    args = parser.parse_args()
    prepare()
    print(f"{'steps':44}{args.steps:10,}{10 * args.steps:10,}{'ratio':>7}")
    on_ranks = torch.zeros(()).share_memory_()
    with tempfile.TemporaryDirectory() as parent:
        worst = measure(1, args, parent)
        if chosen(args, 2, args.steps):
            torch.multiprocessing.spawn(on_rank, (args, parent, on_ranks), nprocs=2)
    return int(max(worst, on_ranks.item()) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
