"""The cost of checkpoints, log rows and trials."""

import argparse
import itertools
import json
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import prepare, race, show
from torch.distributed.fsdp import fully_shard

import olympus_obs as oo


def saving(root, rounds, ranks=1):
    """The seconds that a checkpoint of 200 MB holds the loop up, beside a bare save."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(50)))
    running, together = [], dist.barrier if ranks > 1 else lambda: None
    if ranks > 1:
        fully_shard(model)

    def clean():
        while running:
            running.pop().end_train()
        together()
        if ranks == 1 or dist.get_rank() == 0:
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            os.sync()
        together()

    def plain():
        with open(root / "plain.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def sharded():
        dcp.save(model.state_dict(), storage_writer=dcp.FileSystemWriter(root, sync_files=True))

    def ours(**options):
        clean()
        checkpointer = oo.Checkpointer(root, {"model": model}, **options)
        obs = oo.ObserverList(oo.Loss(), checkpointer, distributed=ranks > 1)
        obs.end_batch(1, None, {"loss": 1})
        running.append(obs)
        together()
        return lambda: obs.end_epoch(1)

    name, bare = ("dcp.save and fsync", sharded) if ranks > 1 else ("torch.save and fsync", plain)
    entrants = {
        name: lambda: clean() or bare,
        "Checkpointer": ours,
        "Checkpointer, background": lambda: ours(background=True),
    }
    if ranks == 1:
        model[1:].requires_grad_(False)
        entrants["Checkpointer, trainable_only, 2% trained"] = lambda: ours(trainable_only=True)
    seconds = race(entrants, rounds)[0]
    clean()
    return seconds


def checkpoints(root, rounds=25):
    show("A checkpoint of 200 MB holds the loop up", saving(root, rounds), unit=("ms", 1e3))


def _saving_rank(rank, root, rounds):
    prepare()
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    seconds = saving(root / "run", rounds, ranks=2)
    if rank == 0:
        show("The same with FSDP2 on 2 ranks", seconds, unit=("ms", 1e3))
    dist.destroy_process_group()


def sharded_checkpoints(root, rounds=25):
    torch.multiprocessing.spawn(_saving_rank, (root, rounds), nprocs=2)


def kept_checkpoints(root, rounds=3):
    def keeping(steps):
        obs = oo.ObserverList(oo.Checkpointer(tempfile.mkdtemp(dir=root), {}, 10**6).every(batch=1))
        return lambda: list(obs.steps(steps))

    entrants = {f"{steps:,} saves": partial(keeping, steps) for steps in (200, 2000)}
    show("Keeping every checkpoint", race(entrants, rounds)[0], unit=("ms", 1e3))


def log_rows(root, steps=2000):
    context = {"loss": 1.5, "predictions": torch.randn(64, 10), "targets": torch.randint(10, (64,))}

    def logging(earlier_rows):
        logger = oo.Logger(root / str(earlier_rows), 1)
        obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.Speed(), logger)
        for step in range(earlier_rows):
            obs.end_batch(step, None, context)
        return obs

    def spent_in_logger(obs):
        before = obs.costs()["Logger"]["seconds"]
        for step in range(steps):
            obs.end_batch(step, None, context)
        return obs.costs()["Logger"]["seconds"] - before

    def by_hand():
        row = {"step": 1, **lists["a new log"].value()}
        with open(root / "plain.jsonl", "a", buffering=1) as file:
            began = time.perf_counter()
            for _ in range(steps):
                file.write(json.dumps(row) + "\n")
            return time.perf_counter() - began

    lists = {"a new log": logging(0), "after 200,000 rows": logging(200_000)}
    rounds = [
        {f"Logger, {name}": spent_in_logger(obs) for name, obs in lists.items()}
        | {"json.dumps and write of a ready row": by_hand()}
        for _ in range(7)
    ]
    show("A log row", {name: min(each[name] for each in rounds) for name in rounds[0]}, steps)


def trials(root, count=10_000):
    table, uids, open_lists = oo.TrialTable("loss", directory=root), itertools.count(), []

    def start(*more):
        obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.Speed(), table, *more)
        obs.new_trial({"lr": (uid := next(uids)) / count, "seed": 0}, uid)
        obs.start_or_resume()
        open_lists.append(obs)

    def finish():
        while open_lists:
            with open_lists.pop() as obs:
                obs.end_batch(1, None, {"loss": 1 / len(obs), "predictions": [1], "targets": [1]})
                obs.end_epoch(1)

    def with_files():
        start(oo.Logger(root), oo.Checkpointer(root, {}))

    entrants = {
        "metrics and a table on disk": lambda: finish() or start,
        "with Logger and Checkpointer too": lambda: finish() or with_files,
    }
    show("Building a list and starting a trial", race(entrants, 50)[0], unit=("ms", 1e3))
    for _ in range(count - 100):
        start()
        finish()

    def read_files():
        return [json.loads(path.read_bytes()) for path in (root / "trials").iterdir()]

    entrants = {
        "TrialTable.report()": lambda: (
            lambda: oo.TrialTable("loss", directory=root).report(print_fun=len)
        ),
        "reading its files": lambda: read_files,
    }
    show(f"A table of {count:,} trials", race(entrants, 3)[0], unit=("ms", 1e3))


if __name__ == "__main__":
    saves = checkpoints, sharded_checkpoints, kept_checkpoints
    benchmarks = {each.__name__: each for each in (*saves, log_rows, trials)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--rounds", type=int, help="for the benchmarks of checkpoints")
    args = parser.parse_args()
    prepare()
    for benchmark in map(benchmarks.get, args.only):
        options = {"rounds": args.rounds} if args.rounds and benchmark in saves else {}
        with tempfile.TemporaryDirectory() as directory:
            benchmark(Path(directory), **options)
