"""Running a function on real gloo processes."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import olympus_obs as oo

_CONTEXT = multiprocessing.get_context("forkserver")
# What is not imported here, each rank of each test imports again.
_CONTEXT.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
        *("torchmetrics", "torcheval.metrics", "pytest", "olympus_obs.task"),
        *(f"olympus_obs.{module}" for module in oo._BUILT_INS),
    ]
)


def _rank(folder, rank, size, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", oo.ObserverWarning)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    try:
        outcome = function(rank, *args), None
        dist.barrier()
    except BaseException:
        outcome = None, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


def on_ranks(size, function, *args, seconds=90):
    """What `function(rank, *args)` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _CONTEXT.Process(target=_rank, args=(folder, rank, size, function, args))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        paths = [Path(folder, str(rank)) for rank in range(size)]
        outcomes = [pickle.loads(p.read_bytes()) if p.exists() else (None, "hung") for p in paths]
    failures = [f"Rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]
