"""The cost of checkpoints, log rows and trials."""

import itertools
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
from timing import prepare, race, show

import olympus_obs as oo


def checkpoints(root):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(50)))
    running = []

    def clean():
        while running:
            running.pop().end_train()
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        os.sync()

    def plain():
        with open(root / "plain.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def ours(background):
        clean()
        checkpointer = oo.Checkpointer(root, {"model": model}, background=background)
        obs = oo.ObserverList(oo.Loss(), checkpointer)
        obs.end_batch(1, None, {"loss": 1})
        running.append(obs)
        return lambda: obs.end_epoch(1)

    entrants = {
        "torch.save and fsync": lambda: clean() or plain,
        "Checkpointer": lambda: ours(False),
        "Checkpointer, background": lambda: ours(True),
    }
    show("A checkpoint of 200 MB holds the loop up", race(entrants, 25)[0], unit=("ms", 1e3))
    clean()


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
    prepare()
    for benchmark in (checkpoints, log_rows, trials):
        with tempfile.TemporaryDirectory() as directory:
            benchmark(Path(directory))
