"""FSDP2 jobs on two ranks. `torchrun` runs them all in one launch, since a launch is slow.

Each check's name and traceback, or None if it passed, go to `rank<r>.json`.
"""

import errno
import json
import math
import os
import resource
import signal
import sys
import traceback
import warnings
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import olympus_obs as oo
from tests.jobs import Killed


class Net(nn.Module):
    """Its sizes do not divide evenly, two weights are tied, and one never has a gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(4, 5).requires_grad_(False), nn.BatchNorm1d(5)
        self.middle, self.twin = nn.Linear(5, 5), nn.Linear(5, 5)
        self.twin.weight = self.middle.weight
        self.last, self.unused = nn.Linear(5, 3), nn.Linear(1, 1)

    def forward(self, x):
        x = F.dropout(self.norm(self.first(x)), 0.2, self.training)
        return self.last(self.twin(self.middle(x).tanh()))


def data(size):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return TensorDataset(x, x[:, :3].argmax(1))


def whole(state):
    return {
        k: (t.full_tensor() if isinstance(t, DTensor) else t).tolist() for k, t in state.items()
    }


class Job:
    def __init__(self, directory, sharded=True, more=(), **options):
        self.model = model = Net()
        if sharded:
            fully_shard(model.last)
            fully_shard(model)
        self.optimizer = torch.optim.Adam(model.parameters(), 0.05)
        self.average = {}  # A fresh process has no twin to lay these out by.
        objects = {"model": model, "optimizer": self.optimizer, "average": self.average}
        self.checkpointer = oo.Checkpointer(directory, objects, **options).every(global_step=2)
        self.obs = oo.ObserverList(
            oo.Loss(), self.checkpointer, *more, task=model, distributed=sharded, sync_every=1
        )
        self.rank = dist.get_rank() if sharded else 0
        torch.manual_seed(self.rank)

    def train(self, steps, body=lambda job, step: None):
        with self.obs as obs:
            for step in obs.steps(steps):
                x = torch.randn(6, 4)
                self.optimizer.zero_grad()
                (loss := F.cross_entropy(self.model(x), x[:, :3].argmax(1))).backward()
                self.optimizer.step()
                weight = self.model.last.weight.detach()
                self.average["last"] = (self.average.get("last", weight) + weight) / 2
                obs.record(loss=loss)
                body(self, step)
        return self

    def state(self):
        """All that is the same on every rank, and so can be compared across numbers of ranks."""
        moments = self.optimizer.state_dict()["state"]
        parameters = dict(self.model.named_parameters())
        return whole(parameters | self.average), {str(i): whole(m) for i, m in moments.items()}

    def outcome(self):
        return whole(self.model.state_dict()), self.state(), self.obs.value()


@cache
def unbroken(folder):
    return Job(folder / "unbroken").train(5).outcome()


def at(when, action, rank=None):
    return lambda job, step: step == when and rank in (None, job.rank) and action(job)


def kill(job):
    raise Killed


def names(directory):
    dist.barrier()
    found = sorted(path.name.split("-")[-1] for path in directory.glob("checkpoints/*"))
    dist.barrier()
    return found


def on_first(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def a_killed_run_goes_on_exactly(root):
    options = {"background": True, "trainable_only": True}
    with pytest.raises(Killed):
        Job(root, **options).train(5, at(3, kill))
    assert Job(root, **options).train(5).outcome() == unbroken(root.parent)
    assert names(root) == ["step4.pt", "step4.shards", "step5.pt", "step5.shards"]


def no_rank_holds_the_whole_and_tied_weights_are_stored_once(root):
    job = Job(root).train(2)
    saved = torch.load(job.checkpointer.latest_path)["objects"]["model"]
    assert saved["twin.weight"]["key"] == saved["middle.weight"]["key"]
    assert job.checkpointer.latest_path.name.startswith("000001")
    job = Job(root).train(2)
    moments = job.optimizer.state[job.model.last.weight]["exp_avg"]
    for tensor in (moments, job.model.last.weight, job.average["last"]):
        assert tensor.to_local().shape == (2 - job.rank, 5)
    assert job.model.unused.weight not in job.optimizer.state


def the_best_is_kept_loaded_and_exported(root):
    def body(job, step):
        job.obs.publish(score=abs(step - 1))
        states[step] = whole(job.model.state_dict())

    states = {}
    job = Job(root, monitor="score", mode="min", keep_last=1, trainable_only=True).train(4, body)
    path = job.checkpointer.export(root / "best.safetensors", best=True)
    if job.rank == 0:
        assert whole(load_file(path)) == states[1]
    job.checkpointer.load_best()
    assert whole(job.model.state_dict()) == states[1]
    assert names(root) == ["step1.pt", "step1.shards", "step4.pt", "step4.shards"]


def the_best_is_tested_on_all_samples(root):
    def loader(size):
        return DataLoader(data(size), 4, sampler=DistributedSampler(data(size), shuffle=False))

    validation = oo.Validation(loader(6), loss_fn=F.cross_entropy).every(global_step=4)
    job = Job(root, more=[validation], monitor="score", mode="min")
    before = job.train(4, lambda job, step: job.obs.publish(score=abs(step - 2))).state()
    found = job.checkpointer.test(loader(9))
    assert job.state() == before
    job.checkpointer.export(root / "best.pt", best=True)
    dist.barrier()
    plain, (x, y) = Net().eval(), data(9).tensors
    plain.load_state_dict(torch.load(root / "best.pt"))
    if job.rank == 0:  # Each rank has running statistics of its own, so the loss is only near.
        assert found["test_loss"] == pytest.approx(F.cross_entropy(plain(x), y).item(), rel=0.05)


def a_damaged_shard_falls_back_on_every_rank(root):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    Job(root).train(5)
    for name, spoil in (("__1_0.distcp", flip), ("__0_0.distcp", os.unlink), (".metadata", flip)):
        path = oo.Checkpointer(root, {}).latest_path.with_suffix(".shards") / name
        on_first(lambda: spoil(path))  # noqa: B023
        trained = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job = Job(root).train(5, lambda job, step: trained.append(step))  # noqa: B023
        assert (trained, job.outcome()) == ([5], unbroken(root.parent))
        assert any(f"shard {name} is" in str(w.message) for w in caught) == (job.rank == 0)


def a_full_disk_on_one_rank_raises_on_all(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    fill = at(3, lambda job: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1])), rank=1)
    Job(root).train(2)
    for background in (False, True):
        try:
            with pytest.raises(OSError, match="__1_0") as caught:
                Job(root, background=background).train(50, fill)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (caught.value.errno, names(root)) == (errno.EFBIG, ["step2.pt", "step2.shards"])


def state_that_one_rank_cannot_save_raises_on_all(root):
    with pytest.raises(TypeError, match="'odd'"):
        Job(root).train(4, at(1, lambda job: job.average.update(odd=object()), rank=1))


def one_ranks_infinite_shard_displaces_nothing(root):
    spoil = at(4, lambda job: job.model.last.bias.data.to_local().fill_(math.inf), rank=1)
    with pytest.raises(FloatingPointError, match=r"last\.bias"):
        Job(root, more=[oo.NaNGuard()], keep_last=1).train(6, spoil)
    assert names(root) == ["step2.pt", "step2.shards"]


def sigterm_to_one_rank_saves_on_all(root):
    with pytest.raises(SystemExit, match="143"):
        Job(root).train(5, at(3, lambda job: signal.raise_signal(signal.SIGTERM), rank=1))
    assert "step3.shards" in names(root)
    assert Job(root).train(5).outcome() == unbroken(root.parent)


def validation_on_uneven_shards_is_exact_and_resumes(root):
    def job(directory):
        loader = DataLoader(rows, 16, sampler=DistributedSampler(rows, shuffle=False))
        validation = oo.Validation(loader, loss_fn=F.cross_entropy).every(global_step=2)
        return Job(root / directory, more=[validation], monitor="validation_loss")

    rows = data(33)
    with pytest.raises(Killed):
        job("killed").train(4, at(3, kill))
    resumed = job("killed").train(4)
    assert resumed.outcome() == job("whole").train(4).outcome()
    path = resumed.checkpointer.export(root / "weights.pt")
    dist.barrier()
    (plain := Net().eval()).load_state_dict(torch.load(path))
    loss = F.cross_entropy(plain(rows.tensors[0]), rows.tensors[1]).item()
    assert resumed.obs.value()["validation_loss"] == pytest.approx(loss, rel=1e-5)


def a_plain_checkpoint_goes_on_sharded(root):
    plain = Job(root / f"plain{dist.get_rank()}", sharded=False).train(2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This run was saved by 1 ranks")
        dist.barrier()
        job = Job(root / "plain0").train(2)
    assert job.state() == plain.state()
    job.average.clear()
    job.train(3)


def a_forward_pass_that_leaves_whole_parameters_misleads_nothing(root):
    def look(job, step=None):
        with torch.no_grad():
            job.model(torch.ones(2, 4))

    job = Job(root, trainable_only=True)
    job.model.last.set_reshard_after_forward(False)
    look(job.train(2, look))
    assert not any(isinstance(p, DTensor) for p in job.model.parameters())
    path = job.checkpointer.export(root / "weights.pt")
    dist.barrier()
    assert torch.equal(torch.load(path)["first.weight"], Net().first.weight)


def left_for_other_numbers_of_ranks(root):
    state = Job(root).train(3).state()
    on_first(lambda: (root / "state.json").write_text(json.dumps(state)))


CHECKS = [
    *(a_killed_run_goes_on_exactly, no_rank_holds_the_whole_and_tied_weights_are_stored_once),
    *(the_best_is_kept_loaded_and_exported, a_damaged_shard_falls_back_on_every_rank),
    *(a_full_disk_on_one_rank_raises_on_all, state_that_one_rank_cannot_save_raises_on_all),
    *(one_ranks_infinite_shard_displaces_nothing, sigterm_to_one_rank_saves_on_all),
    *(a_plain_checkpoint_goes_on_sharded, left_for_other_numbers_of_ranks),
    *(validation_on_uneven_shards_is_exact_and_resumes, the_best_is_tested_on_all_samples),
    a_forward_pass_that_leaves_whole_parameters_misleads_nothing,
]

if __name__ == "__main__":
    warnings.simplefilter("error", oo.ObserverWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    folder, outcomes = Path(sys.argv[1]), {}
    for check in CHECKS:
        try:
            outcomes[check.__name__] = check(folder / check.__name__)
        except BaseException:
            outcomes[check.__name__] = traceback.format_exc()
        (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()
