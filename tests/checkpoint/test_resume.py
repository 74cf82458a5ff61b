"""A run that is killed and started again equals one that was not."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import olympus_obs as oo
from tests.jobs import Job, Killed, Noisy, seed_all
from tests.support import untimed_log


def outcome(directory, kills=(), job_class=Job, every=None, background=False, **options):
    for attempt, kill_at in enumerate([*kills, None]):
        # Only before the first checkpoint may a restart depend on the seed.
        saved = any(directory.glob("checkpoints/*.pt"))
        job = job_class(seed=attempt * saved, kill_at=kill_at, **options)
        obs = job.observers(directory, every, background=background)
        with pytest.raises(Killed) if kill_at else contextlib.nullcontext():
            job.train(obs)
    return job.outcome(obs, directory)


UNBROKEN = {}


def assert_exact(tmp_path, kills, background=False, **options):
    if (key := repr(options)) not in UNBROKEN:  # The options are kept, so no address comes again.
        UNBROKEN[key] = outcome(tmp_path / "whole", **options), options
    assert outcome(tmp_path / "killed", kills, background=background, **options) == UNBROKEN[key][0]


@pytest.mark.parametrize("kill_at", range(1, 16))
@pytest.mark.parametrize("accumulate", [1, 2])
def test_killed_at_any_batch(tmp_path, kill_at, accumulate):
    assert_exact(tmp_path, [kill_at], accumulate=accumulate)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("every", [{"global_step": 1}, {"epoch": 1}, {"samples": 10}])
def test_killed_again_and_again(tmp_path, every, background):
    assert_exact(tmp_path, [3, 4, 6, 6, 7, 11, 15], every=every, background=background)


class Stream(IterableDataset):
    def __iter__(self):
        data = Noisy(18)
        return (data[index] for index in np.random.permutation(18))


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "own generator": lambda: DataLoader(Noisy(18), 4, shuffle=True, generator=seeded()),
    "sampler's generator": lambda: DataLoader(
        Noisy(18), 4, sampler=RandomSampler(range(18), generator=seeded())
    ),
    "iterable": lambda: DataLoader(Stream(), 4),
    "workers": lambda: DataLoader(Noisy(18), 4, shuffle=True, num_workers=2),
    "stateful": lambda: StatefulDataLoader(Noisy(18), 4, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(Noisy(18, 0), 4, shuffle=True, num_workers=1),
    "list": lambda: list(DataLoader(Noisy(18, 0), 4)),
}


@pytest.mark.parametrize("kills", [[4], [6, 9], [11]])
@pytest.mark.parametrize("loader", LOADERS)
def test_every_kind_of_loader(tmp_path, loader, kills):
    assert_exact(tmp_path, kills, loader=LOADERS[loader])


@pytest.mark.parametrize("kills", [[4], [6], [9]])
def test_persistent_workers_keep_their_order_and_warn(tmp_path, kills):
    def loader():
        return DataLoader(Noisy(18, 0), 4, shuffle=True, num_workers=1, persistent_workers=True)

    with pytest.warns(oo.ObserverWarning, match="persistent") as caught:
        assert_exact(tmp_path, kills, loader=loader)
    assert sum(warning.category is oo.ObserverWarning for warning in caught) == 1


class SchedulerOnValidation(Job):
    def __init__(self, **options):
        super().__init__(**options)
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, patience=0, threshold=0.5
        )

    def train(self, obs):
        for epoch in obs.epochs(3):
            for x, y in obs.batches(self.loader):
                obs.record(**self.step(obs, x, y))
            obs.end_epoch(epoch)
            self.scheduler.step(obs.value()["validation_loss"])


class WorkAtTheTopOfTheEpoch(Job):
    def objects(self):
        self.generator = torch.Generator().manual_seed(torch.initial_seed())
        return super().objects() | {"generator": self.generator}

    def train(self, obs):
        x, y = next(iter(DataLoader(Noisy(18, 0), 18)))
        for _ in obs.epochs(3):
            self.optimizer.param_groups[0]["lr"] *= 0.5
            order, shift = torch.randperm(18, generator=self.generator), torch.rand(4)
            for rows in obs.batches(order.split(4)):
                noise = torch.rand(1, generator=self.generator)
                obs.record(**self.step(obs, x[rows] + shift + noise, y[rows]))


class TwoPasses(Job):
    def train(self, obs):
        for _ in obs.epochs(2):
            for _ in range(2):
                for x, y in obs.batches(self.loader):
                    obs.record(**self.step(obs, x, y))


class OrderFromOtherGenerators(Job):
    def objects(self):
        seed = torch.initial_seed()
        self.numpy, self.python = np.random.default_rng(seed), random.Random(seed)
        return super().objects() | {"numpy": self.numpy, "python": self.python}

    def train(self, obs):
        for _ in obs.epochs(2):
            for _ in range(2):
                order = self.python.sample(self.numpy.permutation(18).tolist(), 18)
                order = torch.tensor(order)[torch.randperm(18)].tolist()
                for x, y in obs.batches(DataLoader(Noisy(18), 4, sampler=order)):
                    obs.record(**self.step(obs, x, y))


class CountingSampler:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(18).tolist())

    def __len__(self):
        return 18

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class SamplerAmongTheObjects(Job):
    def objects(self):
        self.loader = DataLoader(Noisy(18), 4, sampler=CountingSampler())
        return super().objects() | {"sampler": self.loader.sampler}


class LoaderAmongTheObjects(Job):
    def objects(self):
        self.loader = StatefulDataLoader(Noisy(18), 4, shuffle=True)
        return super().objects() | {"loader": self.loader}


class LoaderUnderSteps(LoaderAmongTheObjects):
    def train(self, obs):
        stream = (batch for _ in range(4) for batch in self.loader)
        for _ in obs.steps(15):
            obs.record(**self.step(obs, *next(stream)))


class MeasuringAtTheTopOfTheEpoch(Job):
    def train(self, obs):
        for epoch in obs.epochs(3):
            obs.publish(score=epoch)
            obs["Validation"].run()
            for x, y in obs.batches(self.loader):
                obs.record(**self.step(obs, x, y))


class PlainRange(Job):
    def train(self, obs):
        for epoch in range(obs.start_or_resume().epoch + 1, 4):
            for x, y in obs.batches(self.loader):
                obs.record(**self.step(obs, x, y))
            self.scheduler.step()
            obs.end_epoch(epoch)
        obs.end_train()


class Breaking(Job):
    def train(self, obs):
        for _ in obs.epochs(4):
            for x, y in obs.batches(self.loader):
                obs.record(**self.step(obs, x, y))
                if obs.clock.batch == 3:
                    break
            self.scheduler.step()


class NoEpochs(Job):
    def train(self, obs):
        data = Noisy(18)
        for _ in obs.steps(8):
            for micro in range(2):
                x, y = zip(*(data[index] for index in torch.randint(18, (4,))), strict=True)
                context = self.step(obs, torch.stack(x), torch.stack(y))
                obs.record(**context | {"update": micro == 1, "tokens": 3})


@pytest.mark.parametrize("kills", [[3], [5, 6], [7, 10, 11], [13]])
@pytest.mark.parametrize(
    "job_class",
    [
        *(SchedulerOnValidation, WorkAtTheTopOfTheEpoch, TwoPasses, Breaking, NoEpochs, PlainRange),
        *(OrderFromOtherGenerators, SamplerAmongTheObjects, LoaderAmongTheObjects),
        *(LoaderUnderSteps, MeasuringAtTheTopOfTheEpoch),
    ],
)
def test_other_shapes_of_loop(tmp_path, job_class, kills):
    assert_exact(tmp_path, kills, job_class=job_class)


class NoWrappers(Job):
    def observers(self, *args, **options):
        obs = super().observers(*args, **options)
        obs["Validation"].every(global_step=0)
        return obs

    def train(self, obs):
        for epoch in range(obs.start_or_resume().epoch + 1, 4):
            for step, (x, y) in enumerate(self.loader):
                obs.end_batch(step, (x, y), self.step(obs, x, y))
            self.scheduler.step()
            obs.end_epoch(epoch)
        obs.end_train()


def test_start_or_resume(tmp_path):
    assert_exact(tmp_path, [3, 8, 12], job_class=NoWrappers, every={"epoch": 1})


def test_start_or_resume_warns_in_mid_epoch(tmp_path):
    with pytest.warns(oo.ObserverWarning, match="2 batches into an epoch"):
        outcome(tmp_path, [3], job_class=NoWrappers)


@pytest.mark.parametrize("stop_at", [3, 5, 8])
def test_a_stop_and_a_resume_leave_no_trace(tmp_path, stop_at):
    job = Job()
    obs = job.observers(tmp_path / "stopped")
    obs.append(oo.Callback(on_end_batch=lambda *_: obs.request_stop("")).every(global_step=stop_at))
    job.train(obs)
    assert obs.clock.global_step == stop_at
    job = Job(seed=1)
    obs = job.observers(tmp_path / "stopped")
    with pytest.warns(oo.ObserverWarning, match="unexpected keys Callback"):
        job.train(obs)
    assert job.outcome(obs, tmp_path / "stopped") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_the_rest_of_an_epoch_is_all_that_is_read(tmp_path, loader):
    def run(kill_at):
        data = Noisy(1000)
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}).every(global_step=90))
        for _ in obs.epochs(1):
            for _ in obs.batches(loader(data, 10, shuffle=True)):
                if obs.clock.batch == kill_at:
                    return None
        return data.reads

    assert [run(95), run(None)] == [None, 100]


def test_a_finished_job_trains_nothing_and_more_epochs_go_on(tmp_path, capsys):
    def run(directory, epochs):
        job = Job()
        obs = job.observers(tmp_path / directory)
        job.train(obs, epochs)
        return job.outcome(obs, tmp_path / directory), job.loader.dataset.reads

    first, _ = run("a", 2)
    files = sorted((tmp_path / "a/checkpoints").iterdir())
    assert run("a", 2) == (first, 0)
    assert sorted((tmp_path / "a/checkpoints").iterdir()) == files
    said = capsys.readouterr().err
    assert "Resuming after epoch 2, step 10" in said
    assert "Nothing to train: 2 epochs are done" in said
    assert run("a", 3) == (run("b", 3)[0], 18)


def test_a_log_that_is_ahead_of_the_checkpoint_is_wound_back(tmp_path):
    def run(kill_at):
        checkpointer = oo.Checkpointer(tmp_path, {}).every(global_step=10)
        obs = oo.ObserverList(
            oo.Loss(), oo.Logger(tmp_path, 1, writers=[oo.CSVWriter()]), checkpointer
        )
        for step in obs.steps(20):
            if step == kill_at:
                return
            obs.record(loss=step)

    run(14)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind":"step","global_st')
    run(None)
    steps = list(range(1, 21))
    assert [row["loss"] for row in untimed_log(tmp_path)] == steps
    csv, text = ((tmp_path / n).read_text().splitlines()[1:] for n in ("metrics.csv", "train.log"))
    assert [int(line.split(",")[1]) for line in csv] == steps
    assert [line.split()[4] for line in text] == [f"{step}/20" for step in steps]
    tail = (tmp_path / "rewound/1/metrics.jsonl").read_text().splitlines()
    assert (len(tail), tail[-1]) == (4, '{"kind":"step","global_st')


def test_a_grad_scaler_and_a_compiled_model(tmp_path):
    def run(directory, steps, seed):
        seed_all(seed)
        model = torch.compile(torch.nn.Linear(2, 1), backend="eager")
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        objects = {"model": model, "optimizer": optimizer, "scaler": scaler}
        obs = oo.ObserverList(oo.Checkpointer(tmp_path / directory, objects))
        for _ in obs.steps(steps):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(torch.rand(3, 2)), torch.ones(3, 1))).backward()
            scaler.step(optimizer)
            scaler.update()
        plain = torch.nn.Linear(2, 1)
        plain.load_state_dict(torch.load(obs[0].latest_path)["objects"]["model"])
        return plain.weight.tolist(), scaler.get_scale()

    run("a", 3, seed=0)
    assert run("a", 6, seed=1) == run("b", 6, seed=0)


def test_a_measurement_between_the_restore_and_the_loop(tmp_path):
    class Checking(Job):
        def train(self, obs):
            if obs.start_or_resume().global_step:
                obs.publish(checked=1)
            super().train(obs)

    assert outcome(tmp_path / "a", [8], job_class=Checking)[0] == outcome(tmp_path / "b")[0]


def test_a_loop_that_cannot_know_of_the_resume_is_warned(tmp_path):
    def run():
        loader = StatefulDataLoader(range(2))
        with oo.ObserverList(oo.Checkpointer(tmp_path, {"loader": loader})) as obs:
            iter(loader)
            return list(obs.batches(range(2)))

    run()
    with pytest.warns(oo.ObserverWarning) as caught:
        run()
    first, second = (
        str(warning.message) for warning in caught if warning.category is oo.ObserverWarning
    )
    assert "iterator of 'loader' was made before" in first
    assert "the loop around batches() does not know" in second


def test_an_epoch_that_was_begun_again_keeps_its_place(tmp_path):
    def run(obs, kill_at):
        for _ in obs.epochs(1):
            for batch in obs.batches(range(5)):
                if batch == kill_at:
                    return
                seen.append(batch)

    def observers():
        return oo.ObserverList(oo.Checkpointer(tmp_path, {}).every(global_step=1))

    seen, obs = [], observers()
    run(obs, 1)
    run(obs, 2)
    run(observers(), None)
    assert seen == [0, 1, 2, 3, 4]
