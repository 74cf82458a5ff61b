"""What `Health` and `olympus-obs run` add to a script, as ratios to the bare script.

python benchmarks/watching.py [step] [calls] [start] [flat] [memory] [peak] [parameters] [--quick]
"""

import argparse
import compileall
import contextlib
import ctypes
import io
import itertools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from operator import sub, truediv
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from tabulate import tabulate
from timing import counting_calls, prepare
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import olympus_obs as oo
from olympus_obs.cli.main import main as olympus_obs

FORK = multiprocessing.get_context("fork")
BLOCK = 140  # Steps. It holds about one close look, and 14 log rows.
AFTER_A_PAUSE = 20  # Steps that are not timed: `run` has taken the others' turns for a slow step.
LONG = 5600  # The batches of a long epoch.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KINDS = "plain", "printing", "clipped", "scaled", "accumulated", "two terms"
SCRIPT = """
import torch
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.nn.functional.cross_entropy(model(torch.ones(2, 4)), torch.tensor([0, 1])).backward()
optimizer.step()
"""
LARGE = """
import resource, sys, torch
from torch.nn.functional import cross_entropy
model = torch.nn.Linear(256, classes := int(sys.argv[1]))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches = [(torch.randn(512, 256), torch.randint(classes, (512,))) for _ in range(8)]
for _ in range(2):
    for x, y in batches:
        (cross_entropy(model(x), y) / 8).backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    cross_entropy(model(x), y)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def training(width, depth=2, batch=64, batches=LONG, wrap=iter, kind="plain"):
    """An endless loop, which yields after each step."""
    torch.manual_seed(0)
    hidden = [m for _ in range(depth - 1) for m in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    inputs = torch.randn(batch * batches, 64)
    data = TensorDataset(inputs, inputs[:, :10].argmax(1))
    scaler = torch.amp.GradScaler("cpu") if kind == "scaled" else None
    while True:
        for number, (x, y) in enumerate(wrap(DataLoader(data, batch, shuffle=True)), 1):
            loss = F.cross_entropy(scores := model(x), y)
            if kind == "two terms":
                loss = loss + 1e-4 * scores.square().mean()
            (
                scaler.scale(loss) if scaler else loss / 4 if kind == "accumulated" else loss
            ).backward()
            if kind == "clipped":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if scaler:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            elif kind != "accumulated" or not number % 4:
                optimizer.step()
                optimizer.zero_grad()
            if kind == "printing":
                print(f"Epoch [1/5], Step [{number}/{batches}], Loss: {loss.item():.4f}")
            yield


def seconds_a_step(loop, steps):
    began = time.process_time()
    for _ in itertools.islice(loop, steps):
        pass
    return (time.process_time() - began) / steps


def bare(work):
    return work(iter)


def under_health(work):
    with oo.ObserverList(oo.Health()) as obs:
        return work(obs.batches)


def under_run(work):
    """The command itself, on a script that calls `work`."""
    results, quiet = [], mock.patch.object(sys, "__stderr__", io.StringIO())
    task = mock.patch.object(sys, "work", lambda: results.append(work(iter)), create=True)
    with tempfile.TemporaryDirectory() as folder, quiet, task:
        (script := Path(folder, "train.py")).write_text("import sys; sys.work()")
        assert not olympus_obs(["run", "--dir", f"{folder}/run", str(script)])
        assert "unobserved" not in sys.__stderr__.getvalue()
    return results[0]


CONTENDERS = {"bare": bare, "Health": under_health, "run": under_run}


def serve(contender, shape, pipe):
    def work(wrap):
        seconds_a_step(loop := training(**shape, wrap=wrap), BLOCK)
        while pipe.recv():
            seconds_a_step(loop, AFTER_A_PAUSE)
            pipe.send(seconds_a_step(loop, BLOCK))

    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        contender(work)


def take_turns(turns, names, shape):
    """The probes are global, so each contender has a process. A turn is a block of steps."""
    pipes, seconds = {}, {name: [] for name in names}
    for name in names:
        pipes[name], theirs = FORK.Pipe()
        FORK.Process(target=serve, args=(CONTENDERS[name], shape, theirs)).start()
    for _, (name, pipe) in itertools.product(range(turns), pipes.items()):
        pipe.send(True)
        seconds[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    for process in multiprocessing.active_children():
        process.join()
    return seconds


def compare(turns, names=CONTENDERS, starts=1, **shape):
    """The bare seconds a step, and each contender's ratio to that: the median over all turns.

    Where a process's memory lies makes it up to 1% faster or slower, so they start several times.
    """
    found = [take_turns(turns, names, shape) for _ in range(starts)]
    seconds = {name: [turn for each in found for turn in each[name]] for name in names}
    bare = seconds["bare"]
    ratios = {name: statistics.median(map(truediv, own, bare)) for name, own in seconds.items()}
    return statistics.median(bare), ratios


def step(quick):
    def miss(width):
        loop = training(width, batches=80)
        return min(seconds_a_step(loop, 20) for _ in range(1 if quick else 4)) - 0.005

    width = next(width for width in itertools.count(512, 32) if miss(width) >= 0)
    width = min(width - 32, width - 16, width, key=lambda width: abs(miss(width)))
    rows, targets = [], {"Health": "1.02", "run": "1.05"}
    turns, starts = (2, 1) if quick else (5, 10)
    for kind, names in {"plain": CONTENDERS, "printing": ("bare", "run")}.items():
        bare, ratios = compare(turns, names, starts, width=width, kind=kind)
        rows += [
            (kind, n, bare * ratio * 1e3, ratio, targets.get(n)) for n, ratio in ratios.items()
        ]
    return rows, ("loop", f"a step, width {width}", "ms", "ratio", "target")


def calls(quick):
    """Python calls, over a whole epoch but its first step, which looks through the heap."""
    steps, rows = 100 if quick else LONG, []

    def counted(kind, wrap):
        next(loop := training(8, batch=4, batches=steps + 1, wrap=wrap, kind=kind))
        with counting_calls() as count:
            seconds_a_step(loop, steps)
        loop.close()
        return count() / steps

    for kind in KINDS[:1] if quick else KINDS:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            bare, *ours = (each(partial(counted, kind)) for each in CONTENDERS.values())
        rows.append((kind, *(count - bare for count in ours)))
    return [*rows, ("target", 40, 80)], ("calls added to a step", "Health", "run")


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield (inputs := torch.randn(1000, 16)), inputs[:, :4].argmax(1)


def memory(quick):
    """What Python holds under `Health`, as the samples that it has seen go up."""
    optimizer, rows = torch.optim.SGD((model := nn.Linear(16, 4)).parameters(), 0.1), []
    marks = (100, 200) if quick else (100, 1000, 10_000)
    tracemalloc.start()
    with oo.ObserverList(oo.Health()) as obs:
        batches = itertools.islice(DataLoader(Endless(), None), marks[-1])
        for number, (x, y) in enumerate(obs.batches(batches), 1):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if number in marks:
                rows.append((1000 * number, tracemalloc.get_traced_memory()[0] / 2**20))
    tracemalloc.stop()
    return rows, ("Health, up to sample", "MiB")


def start(quick):
    """The best of several rounds. The package has its bytecode, as pip leaves it."""
    compileall.compile_dir(oo.__path__[0], quiet=2)
    commands = {"python": [], "run": ["-m", "olympus_obs", "run"]}
    seconds = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        for number, name in itertools.product(range(1 if quick else 9), commands):
            options = ["--dir", f"{folder}/{number}"] * (name == "run")
            began, used = time.perf_counter(), sum(os.times()[2:4])
            command = [sys.executable, *commands[name], *options, script]
            subprocess.run(command, check=True, capture_output=True)
            seconds[name].append((time.perf_counter() - began, sum(os.times()[2:4]) - used))
    bare, ours = ([*map(min, zip(*found, strict=True))] for found in seconds.values())
    rows = [("python", *bare), ("run", *ours), ("added", *map(sub, ours, bare), "0.5")]
    return rows, ("a script of one step", "s", "CPU s", "target")


def peak(quick):
    """The script's own peak, with large logits that are accumulated, and then evaluated."""
    importing = "import olympus_obs.cli.main, olympus_obs.runner.launch, olympus_obs.runner.session"
    ways = {
        "python": ([], LARGE),
        "python, with our import": ([], importing + LARGE),
        "run": (["-m", "olympus_obs", "run"], LARGE),
    }
    mebibytes = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (ours, text) in ways.items():
            (script := Path(folder, "train.py")).write_text(text)
            command = [sys.executable, *ours, script, "1000" if quick else "50000"]
            done = subprocess.run(command, check=True, capture_output=True, cwd=folder)
            mebibytes[name] = int(done.stdout) / 1024
    bare, imported, ours = mebibytes.values()
    rows = [(name, size, size - bare) for name, size in mebibytes.items()]
    rows[-1] += ((ours - (imported - bare)) / bare, "1.05")
    return rows, (
        "a language model's head",
        "peak MiB",
        "added",
        "ratio, less the import",
        "target",
    )


def flat(quick):
    steps, rows = 500 if quick else 20_000, []

    def work(wrap):
        loop = training(8, batch=4)
        for part in range(1, 6):
            seconds = seconds_a_step(loop, steps)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            rows.append((part * steps, seconds * 1e6, peak, sys.getallocatedblocks()))

    under_run(work)
    return rows, ("run, up to step", "us a step", "peak MiB", "objects")


def parameters(quick):
    rows = []
    for depth in (2, 20) if quick else (2, 20, 200):
        bare, ratios = compare(2 if quick else 7, width=16, depth=depth)
        added = [(ratios[name] - 1) * bare * 1e6 for name in ("Health", "run")]
        rows.append((2 * depth + 2, bare * 1e6, *added))
    return rows, ("parameter tensors", "bare us", "Health adds", "run adds")


def main():
    parts = {each.__name__: each for each in (step, calls, start, flat, memory, peak, parameters)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    prepare()
    # By chance, glibc hands a process's large tensors back at each step, which costs it up to 10%.
    for parameter in M_TRIM_THRESHOLD, M_MMAP_THRESHOLD:
        ctypes.CDLL(None).mallopt(parameter, 2**25)
    for name in options.parts or parts:
        print(tabulate(*parts[name](options.quick), floatfmt=".3f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
