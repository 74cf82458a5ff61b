"""What the loop changes or carries, besides weights, comes back in a resume."""

import contextlib
import threading
from collections import defaultdict

import pytest
import torch
from torch import nn

import olympus_obs as oo
from tests.jobs import Killed


class Thawing:
    """Three layers, of which each epoch of three batches unfreezes one more."""

    def __init__(self, directory, kill_at=None, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
        self.model[:2].requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.model[2].named_parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 4)
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.checkpointer = oo.Checkpointer(directory, objects, **options)
        self.obs = oo.ObserverList(self.checkpointer.every(global_step=2, epoch=1))
        self.kill_at = kill_at

    def thaw(self):
        """It goes by what it sees, as `[p for p in ... if not p.requires_grad]` does."""
        layer = [layer for layer in self.model if not layer.weight.requires_grad][-1]
        named = list(layer.requires_grad_().named_parameters())
        self.optimizer.add_param_group({"params": named, "lr": 0.01, "initial_lr": 0.01})
        self.scheduler.base_lrs.append(0.01)

    def step(self):
        if self.obs.clock.global_step + 1 == self.kill_at:
            raise Killed
        self.optimizer.zero_grad()
        x = torch.full((1, 2), self.obs.clock.global_step + 1.0)
        self.model(x).square().sum().backward()
        self.optimizer.step()

    def train(self):
        for epoch in self.obs.epochs(3):
            if epoch > 1:
                self.scheduler.step()
                self.thaw()
            for _ in self.obs.batches(range(3)):
                self.step()

    def outcome(self):
        weights = [(p.tolist(), p.requires_grad) for p in self.model.parameters()]
        return weights, self.optimizer.state_dict()["param_groups"]


class InMidEpoch(Thawing):
    def train(self):
        for _ in self.obs.epochs(3):
            for _ in self.obs.batches(range(3)):
                if self.obs.clock.global_step in (1, 6):
                    self.thaw()
                self.step()


class UnderSteps(Thawing):
    def train(self):
        for step in self.obs.steps(9):
            if step in (2, 6):
                self.thaw()
            self.step()


class MeasuredBeforeTheLoop(Thawing):
    def train(self):
        if self.obs.start_or_resume().global_step:
            self.obs.publish(checked=1)
        super().train()


class WithoutWrappers(Thawing):
    def train(self):
        clock = self.obs.start_or_resume()
        for epoch in range(clock.epoch + 1, 4):
            if epoch > 1:
                self.thaw()
            for batch in range(clock.batch, 3):
                self.step()
                self.obs.end_batch(batch)
            self.obs.end_epoch(epoch)
        self.obs.end_train()


def outcome(job_class, directory, kills=(), **options):
    for kill_at in (*kills, None):
        job = job_class(directory, kill_at, **options)
        with pytest.raises(Killed) if kill_at else contextlib.nullcontext():
            job.train()
    return job.outcome()


@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The run goes on . batches into")
@pytest.mark.parametrize(
    "job_class", [Thawing, InMidEpoch, UnderSteps, MeasuredBeforeTheLoop, WithoutWrappers]
)
def test_unfreezing_and_added_groups_resume_exactly(tmp_path, job_class):
    whole = outcome(job_class, tmp_path / "whole")
    assert len(whole[1]) == 3
    assert outcome(job_class, tmp_path / "a", [3, 4, 5, 5, 7, 9], trainable_only=True) == whole


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_what_was_edited_in_the_script_wins(tmp_path):
    with pytest.raises(Killed):
        UnderSteps(tmp_path, 5).train()
    job = UnderSteps(tmp_path, on_change="ignore")
    job.model[2].bias.requires_grad_(False)
    job.model[0].bias.requires_grad_(True)
    assert list(job.obs.steps(4)) == []
    assert [p.requires_grad for p in job.model.parameters()] == [0, 1, 1, 1, 1, 0]


def test_a_group_that_the_script_no_longer_builds_is_not_added(tmp_path):
    def start(count):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()][:count])
        objects = {"model": model, "optimizer": optimizer}
        with oo.ObserverList(oo.Checkpointer(tmp_path, objects)) as obs:
            list(obs.steps(1))

    start(2)
    with pytest.raises(ValueError, match=r"\[1, 1\] parameters there, and \[1\] here"):
        start(1)


def test_a_best_from_before_a_group_was_added_loads(tmp_path):
    job = UnderSteps(tmp_path, monitor="score", mode="min")
    for step in job.obs.steps(3):
        if step == 2:
            first = [p.tolist() for p in job.model.parameters()]
            job.thaw()
        job.step()
        job.obs.publish(score=step)
    job.checkpointer.load_best()
    assert [p.tolist() for p in job.model.parameters()] == first
    assert [int(state["step"]) for state in job.optimizer.state.values()] == [1, 1, 2, 2]


def test_plain_containers_are_restored_in_place(tmp_path):
    def train(directory, steps):
        scale, losses, counts, seen = nn.Parameter(torch.ones(())), [], defaultdict(list), [0]
        carried = {"scale": scale, "losses": losses, "hidden": None, "until_the_first_step": 1}
        optimizer = torch.optim.SGD([scale], 0.1, momentum=0.5)
        objects = {"carried": carried, "counts": counts, "seen": seen, "optimizer": optimizer}
        checkpointer = oo.Checkpointer(tmp_path / directory, objects, background=True)
        obs = oo.ObserverList(checkpointer.every(global_step=1))
        for step in obs.steps(steps):
            optimizer.zero_grad()
            (loss := scale * step).backward()
            optimizer.step()
            losses.append(loss.item())
            counts[step % 2].append(step)
            seen.append(seen[-1] + step)
            if step == 1:
                del carried["until_the_first_step"]
                carried["hidden"] = torch.zeros(2)
            carried["hidden"] += step
        return scale.item(), losses, counts, seen, list(carried), carried["hidden"].tolist()

    train("a", 3)
    assert train("a", 5) == train("b", 5)
    with pytest.raises(ValueError, match="does not fit 'seen': it is no dict there"):
        oo.ObserverList(oo.Checkpointer(tmp_path / "a", {"seen": {}})).start_or_resume()


def test_an_observer_that_cannot_be_saved_is_named_at_the_start(tmp_path):
    class Locked(oo.Observer):
        def on_start_train(self, task, step):
            self.state.lock = threading.Lock()

    obs = oo.ObserverList(Locked(), oo.Checkpointer(tmp_path, {}))
    with pytest.warns(oo.ObserverWarning, match="will fail.*Locked.*lock"):
        obs.start_train()
    with pytest.raises(TypeError, match="lock"):
        obs.end_train()


def test_lazy_modules_and_loaders_are_not_asked_early(tmp_path):
    class Loader(list):
        def state_dict(self):
            asked.append(obs.clock.global_step)
            return {}

        def load_state_dict(self, state):
            pass

    asked, weights = [], []
    for steps in (1, 2):
        model = nn.LazyLinear(2)
        objects = {"model": model, "loader": Loader()}
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, objects, trainable_only=True))
        for _ in obs.steps(steps):
            model(torch.ones(3))
        weights.append(model.weight.tolist())
    assert (asked, weights[0]) == ([1, 2], weights[1])
