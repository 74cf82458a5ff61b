"""Kills a training job with SIGKILL at random moments, and compares it with an unbroken run.

Each round starts the job in a new folder, kills it once, and runs it again to its end. A round
passes if weights, values and logs are equal, the replay check agrees, and nothing warned.
Only every tenth round may be killed before the first checkpoint, which leaves nothing to resume.
"""

import argparse
import collections
import gc
import importlib
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # An optimizer's first step imports it. Better once than in every child.
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import olympus_obs as oo

FORK = multiprocessing.get_context("fork")
TIMINGS = ("_time", "_per_second", "_seconds", "eta")


class Noisy(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 16, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(16) + random.random() + np.random.rand()
        return self.x[index] + 0.1 * noise, self.x[index, :4].argmax()


def loader_of(size, batch_size, shuffle):
    data = Noisy(size)
    if dist.is_initialized():
        return DataLoader(data, batch_size, sampler=DistributedSampler(data, shuffle=shuffle))
    return DataLoader(data, batch_size, shuffle=shuffle)


def job(directory, background, validating):
    def validate(batch):
        validating.value = True
        logits = model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "predictions": logits}

    sharded = dist.is_initialized()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))
    if sharded:
        fully_shard(model)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank() if sharded else 0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpointer = oo.Checkpointer(
        directory, objects, monitor="validation_loss", background=background
    )
    obs = oo.ObserverList(
        *(oo.Loss(), oo.Accuracy(), oo.F1(4), oo.Speed(), oo.LearningRate(optimizer)),
        oo.Validation(loader_of(33, 16, False), step=validate).every(global_step=6, epoch=1),
        oo.Callback(on_measurement=lambda *_: setattr(validating, "value", False)),
        oo.Logger(directory, interval=1, writers=[oo.CSVWriter()]),
        checkpointer.every(global_step=4, epoch=1),
        task=model,
        distributed=sharded,
    )
    loader = loader_of(104 * (1 + sharded), 8, True)
    for _ in obs.epochs(2):
        for x, y in obs.batches(loader):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            loss.backward()
            update = obs.clock.batch % 2 == 0
            if update:
                optimizer.step()
                optimizer.zero_grad()
            obs.record(loss=loss, predictions=logits, update=update)
        scheduler.step()
    checkpointer.export(directory / "best.pt", best=True)
    weights = {k: getattr(t, "full_tensor", t.clone)() for k, t in model.state_dict().items()}
    if not sharded or dist.get_rank() == 0:
        torch.save((weights, obs.value()), directory / "outcome.pt")


def process(directory, background, validating, rank, ranks, store):
    sys.stderr = (directory / "stderr.txt").open("a", buffering=1)
    warnings.simplefilter("always", oo.ObserverWarning)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    job(directory / "run", background, validating)
    if ranks > 1:
        dist.barrier()
    (directory / f"modules{rank}.json").write_text(json.dumps(list(sys.modules)))
    os._exit(0)


def run(directory, background, ranks, kill_after=None):
    """Where the kill landed; None if the job got to its end."""
    directory.mkdir(exist_ok=True)
    validating, store = FORK.RawValue("b"), directory / f"store{kill_after}"
    processes = [
        FORK.Process(target=process, args=(directory, background, validating, rank, ranks, store))
        for rank in range(ranks)
    ]
    for each in processes:
        each.start()
    processes[0].join(kill_after or 300)
    killed = processes[0].exitcode is None
    for each in random.sample(processes, ranks):
        each.kill()
    for each in processes:
        each.join()
    if processes[0].exitcode != 0 and not (killed and kill_after):
        raise RuntimeError(f"The job failed:\n{(directory / 'stderr.txt').read_text()}")
    if processes[0].exitcode == 0:
        return None
    files = directory / "run/checkpoints"
    orphans = [path for path in files.glob("*.shards") if not path.with_suffix(".pt").exists()]
    if orphans or any(files.glob("*.partial")):
        return "in a save"
    return "in validation" if validating.value else "elsewhere"


def untimed(values):
    return {name: value for name, value in values.items() if not name.endswith(TIMINGS)}


def outcome(directory):
    last, values = torch.load(directory / "outcome.pt")
    models = last, torch.load(directory / "best.pt")
    weights = [{name: tensor.tolist() for name, tensor in model.items()} for model in models]
    lines = [len((directory / n).read_bytes().splitlines()) for n in ("train.log", "metrics.csv")]
    return weights, untimed(values), [untimed(row) for row in oo.read_log(directory)], lines


def one_round(root, background, ranks, duration, expected, number):
    """Where the kill landed, the replay check's verdict, and what went wrong."""
    directory, moments = root / str(number), random.Random(number)
    while True:
        where = run(directory, background, ranks, moments.uniform(0, duration))
        if where and (number % 10 == 9 or any(directory.glob("run/checkpoints/*.pt"))):
            break
        shutil.rmtree(directory)
    run(directory, background, ranks)
    resumes = json.loads((directory / "run/run.json").read_text()).get("resumes", [])
    replay = resumes[-1]["replay"] if resumes else "no checkpoint yet"
    said = (directory / "stderr.txt").read_text().splitlines()
    faults = [line for line in said if "ObserverWarning" in line]
    if resumes and replay not in ("equal", "unchecked"):
        faults.append(f"The replay is {replay!r}.")
    if outcome(directory / "run") != expected:
        faults.append("The outcome differs.")
    shutil.rmtree(directory)
    return where, replay, faults


def import_what_it_needs(directory):
    """Here and once, so that a forked job imports nothing."""
    for name in json.loads((directory / "modules0.json").read_text()):
        if name not in sys.modules:
            with suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--sharded", action="store_true", help="FSDP2 on 2 ranks")
    parser.add_argument("--jobs", type=int, default=2, help="rounds that run at once")
    args = parser.parse_args(arguments)
    ranks = 2 if args.sharded else 1
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        run(root / "first", False, ranks)
        import_what_it_needs(root / "first")
        began = time.perf_counter()
        run(root / "whole", False, ranks)
        # Rounds that share the cores are slower. A kill that comes too late is drawn again.
        duration = (time.perf_counter() - began) * max(1.2, ranks * args.jobs / os.cpu_count())
        play = partial(
            one_round, root, args.background, ranks, duration, outcome(root / "whole/run")
        )
        with ProcessPoolExecutor(args.jobs, FORK) as pool:
            landed, replays, faults = zip(*pool.map(play, range(args.kills)), strict=True)
    print(f"{faults.count([])} of {args.kills} resumed runs equal the unbroken one, unwarned.")
    print(f"Kills: {dict(collections.Counter(landed))}")
    print(f"Replay: {dict(collections.Counter(replays))}")
    for number, found in enumerate(faults):
        for fault in found:
            print(f"Round {number}: {fault}")
    return any(faults)


if __name__ == "__main__":
    sys.exit(main())
