"""A resume says what changed and what is not saved, and says nothing otherwise."""

import contextlib
import json
import warnings
from argparse import Namespace
from functools import partial

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader

import olympus_obs as oo
from tests.jobs import Killed


class Script:
    def __init__(self, directory, lr=0.01, schedule=None, rows=4, without=(), **options):
        torch.manual_seed(0)
        self.model = nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr, momentum=0.5)
        self.scheduler = (schedule or partial(lr_scheduler.StepLR, step_size=2))(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", 1.0)
        self.directory, self.lr, self.rows, self.options = directory, lr, rows, options
        names = {"model", "optimizer", "scheduler", "scaler"} - set(without)
        self.objects = {name: getattr(self, name) for name in names}

    def train(self, epochs=2, batch_size=lambda epoch: 2, kill_at=None):
        def score(batch):
            return {"loss": self.obs.clock.epoch, "predictions": [1], "targets": [1]}

        options = {"monitor": "validation_loss"} | self.options
        self.obs = obs = oo.ObserverList(
            oo.Validation(DataLoader(range(self.rows), 9), step=score),
            oo.EarlyStopping(options["monitor"], patience=3),
            oo.Logger(self.directory),
            oo.Checkpointer(self.directory, self.objects, **options).every(global_step=3, epoch=1),
            parameters={"lr": self.lr},
        )
        with pytest.raises(Killed) if kill_at else contextlib.nullcontext(), obs:
            for epoch in obs.epochs(epochs):
                for x in obs.batches(DataLoader(torch.ones(8, 1), batch_size(epoch))):
                    if obs.clock.global_step == kill_at:
                        raise Killed
                    self.optimizer.zero_grad()
                    self.scaler.scale(self.model(x).sum()).backward()
                    self.scaler.step(self.optimizer)
                    self.scaler.update()
                    plateau = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
                    self.scheduler.step(*[1.0] * plateau)
        return self


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(w.message) for w in caught if w.category is oo.ObserverWarning]


def info(directory):
    return json.loads((directory / "run.json").read_text())


def test_one_warning_lists_each_change_and_run_json_is_true(tmp_path):
    Script(tmp_path).train(1)
    script = Script(tmp_path, 0.005, partial(lr_scheduler.StepLR, step_size=3))
    script.model.bias.requires_grad_(False)
    (text,) = said(lambda: script.train(batch_size=lambda epoch: 4))
    assert "optimizer.lr: was 0.01, is 0.005; the new one is in force" in text
    assert "loader.batch_size: was 2, is 4; the new one is in force" in text
    assert (script.scheduler.base_lrs, script.model.bias.requires_grad) == ([0.005], False)
    assert info(tmp_path)["parameters"] == {"lr": 0.01}
    assert info(tmp_path)["resumes"][0]["changed"] == {
        "lr": [0.01, 0.005],
        "optimizer.lr": [0.01, 0.005],
        "scheduler.step_size": [2, 3],
        "model.trainable": ["2 of 2, with bias", "1 of 2"],
        "loader.length": [4, 2],
        "loader.batch_size": [2, 4],
    }


def test_an_edited_setting_with_nothing_left_to_train_is_refused(tmp_path):
    Script(tmp_path).train(1)
    with pytest.raises(ValueError, match=r"optimizer\.lr: was 0\.01, is 0\.005"):
        Script(tmp_path, 0.005).train(1)
    Script(tmp_path, 0.005, on_change="ignore").train(2)
    assert said(Script(tmp_path, 0.005).train) == []


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_raise_touches_nothing(tmp_path):
    files = partial(contents_of, tmp_path)
    Script(tmp_path).train(kill_at=5)
    script, before = Script(tmp_path, 0.005, on_change="raise"), files()
    with pytest.raises(ValueError, match=r"optimizer\.lr: was 0\.01, is 0\.005"):
        script.train()
    assert (files(), script.optimizer.state, script.obs.clock.global_step) == (before, {}, 0)
    with pytest.raises(ValueError, match=r"loader\.batch_size"):
        Script(tmp_path, on_change="raise").train(batch_size=lambda epoch: 4)
    assert info(tmp_path)["resumes"][0]["changed"] == {}


@pytest.mark.parametrize("wrapper", ["steps", "batches"])
def test_raise_touches_nothing_if_the_first_wrapper_has_another_loader(tmp_path, wrapper):
    def train(batch_size, seen, kill_at=None):
        checkpointer = oo.Checkpointer(tmp_path, {"seen": seen}, on_change="raise")
        loader = DataLoader(range(8), batch_size)
        with oo.ObserverList(oo.Logger(tmp_path, 1), checkpointer.every(global_step=2)) as obs:
            for _ in obs.steps(4, loader) if wrapper == "steps" else obs.batches(loader):
                if len(seen) == kill_at:
                    raise Killed
                seen.append(batch_size)

    with pytest.raises(Killed):
        train(2, [], kill_at=3)
    before, seen = contents_of(tmp_path), []
    with pytest.raises(ValueError, match=r"loader\.batch_size: was 2, is 4"):
        train(4, seen)
    assert (contents_of(tmp_path), seen) == (before, [])
    train(2, seen)
    assert seen == [2] * 4


def cosine(steps):
    return lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, steps)


def from_arguments(steps):
    args = Namespace(steps=steps, unused=steps)
    return partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / args.steps)


def nested(steps):
    def schedule(optimizer):
        decay = lr_scheduler.LambdaLR(optimizer, lambda step: step / steps)
        return lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer), decay], [2])

    return schedule


class Noam:
    """Like timm's schedulers, it does not derive from torch's."""

    def __init__(self, optimizer, warmup):
        self.optimizer, self.warmup, self.count = optimizer, warmup, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.count / self.warmup

    def state_dict(self):
        return {"warmup": self.warmup, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("schedule", "name"),
    [
        (cosine, "scheduler.lr_lambda.num_training_steps"),
        (from_arguments, "scheduler.lr_lambda.args.steps"),
        (nested, "scheduler.lr_lambda.steps"),
        (lambda steps: partial(Noam, warmup=steps), "scheduler.warmup"),
    ],
)
def test_an_edited_schedule_is_in_force(tmp_path, schedule, name):
    def rate(script):
        return script.optimizer.param_groups[0]["lr"]

    Script(tmp_path, schedule=schedule(10)).train(1)
    script = Script(tmp_path, schedule=schedule(20))
    (text,) = said(script.train)
    assert f"{name}: was 10, is 20; the new one" in text
    assert info(tmp_path)["resumes"][0]["changed"] == {name: [10, 20]}
    whole = Script(tmp_path / "whole", schedule=schedule(20)).train()
    assert rate(script) == rate(whole)


def test_another_class_is_refused_unless_it_is_asked_for(tmp_path):
    Script(tmp_path).train(1)
    exponential = partial(lr_scheduler.ExponentialLR, gamma=0.1)
    with pytest.raises(ValueError, match=r"scheduler\.type"):
        Script(tmp_path, schedule=exponential).train()
    (text,) = said(Script(tmp_path, schedule=exponential, on_change="warn").train)
    assert "scheduler.type: was 'StepLR', is 'ExponentialLR'; the new one is in force" in text
    assert said(lambda: Script(tmp_path, schedule=exponential).train(3)) == []


def steps_of(directory, count, objects, body):
    obs = oo.ObserverList(oo.Checkpointer(directory, objects).every(global_step=1))
    return said(lambda: [body(step) for step in obs.steps(count)])


def test_a_rate_set_by_hand_between_two_lists_is_in_force(tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    steps_of(tmp_path, 1, {"sgd": optimizer}, id)
    optimizer.param_groups[0]["lr"] = 0.005
    (text,) = steps_of(tmp_path, 2, {"sgd": optimizer}, id)
    assert "sgd.lr: was 0.01, is 0.005; the new one" in text
    assert optimizer.param_groups[0]["lr"] == 0.005


def test_parameters_in_another_order_are_refused(tmp_path):
    def train(count, order):
        model = nn.ParameterDict({name: torch.zeros(1) for name in "abc"})
        optimizer = torch.optim.Adam([model[name] for name in order])
        return steps_of(tmp_path, count, {"model": model, "adam": optimizer}, id)

    train(1, "abc")
    with pytest.raises(ValueError, match=r"adam\.params\.1: was 'model\.b', is 'model\.c'"):
        train(2, "acb")


@pytest.mark.parametrize("first", [1, 3])
def test_an_optimizer_that_had_hardly_stepped_at_the_first_save_is_named_later(tmp_path, first):
    def body(step):
        inner = torch.optim.Adagrad([torch.zeros(1)])
        for optimizer in (inner, saved, *[late] * (step >= first)):
            optimizer.step()

    saved, late = torch.optim.SGD([torch.zeros(1)]), torch.optim.Adam([torch.zeros(1)])
    (text,) = steps_of(tmp_path, 6, {"sgd": saved}, body)
    assert "objects lack the optimizer Adam. A resume" in text


def test_the_only_optimizer_is_named_by_the_first_save(tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    (text,) = steps_of(tmp_path, 1, {}, lambda step: optimizer.step())
    assert "objects lack the optimizer SGD. A resume" in text


def test_the_scheduler_of_a_compiled_step_is_named(tmp_path):
    model = nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    optimizer.step()
    objects = {"model": model, "optimizer": optimizer}
    # The hook passes over a compiled step, so it sees as much of one as of none.
    (text,) = steps_of(tmp_path, 2, objects, lambda step: scheduler.step())
    assert "objects lack the scheduler StepLR. A resume" in text


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_scheduler_whose_first_step_follows_the_resume_is_silent(tmp_path):
    def train(killed):
        optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
        checkpointer = oo.Checkpointer(tmp_path, {"sgd": optimizer, "scheduler": scheduler})
        with oo.ObserverList(checkpointer.every(global_step=2)) as obs:
            for _ in obs.epochs(2):
                for _ in obs.batches(range(2)):
                    optimizer.step()
                if killed:
                    raise Killed
                scheduler.step()
        return scheduler.get_last_lr()

    with pytest.raises(Killed):
        train(killed=True)
    assert train(killed=False) == [0.25]


def warmed_up(optimizer):
    parts = lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)
    return lr_scheduler.SequentialLR(optimizer, list(parts), [2])


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1),
        partial(lr_scheduler.MultiStepLR, milestones=[1, 5]),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 9),
        partial(lr_scheduler.ReduceLROnPlateau, patience=0),
        warmed_up,
        cosine(9),
        from_arguments(9),
        partial(Noam, warmup=9),
    ],
)
def test_an_unchanged_script_resumes_in_silence(tmp_path, schedule):
    Script(tmp_path, schedule=schedule).train(kill_at=3)
    script = Script(tmp_path, schedule=schedule).train(kill_at=7)
    script.train()  # As a notebook does, with objects whose settings have moved.
    assert [resume["changed"] for resume in info(tmp_path)["resumes"]] == [{}, {}]


def test_a_loop_that_varies_its_loader_is_no_change(tmp_path):
    for epochs in (2, 3):
        Script(tmp_path).train(epochs, lambda epoch: 2**epoch)
    assert info(tmp_path)["resumes"][0]["changed"] == {}


def epochs_over(directory, count, loader):
    obs = oo.ObserverList(oo.Checkpointer(directory, {}))
    return said(lambda: [list(obs.batches(loader(epoch))) for epoch in obs.epochs(count)])


def test_a_sampler_that_cuts_each_epoch_otherwise_is_no_change(tmp_path):
    def buckets(epoch):
        return DataLoader(torch.ones(8), batch_sampler=torch.arange(8).tensor_split(epoch + 1))

    assert epochs_over(tmp_path, 1, buckets) + epochs_over(tmp_path, 2, buckets) == []


def test_other_samples_in_as_many_batches_are_a_change(tmp_path):
    epochs_over(tmp_path, 1, lambda epoch: DataLoader(range(8), 4))
    (text,) = epochs_over(tmp_path, 2, lambda epoch: DataLoader(range(7), 4))
    assert "loader.samples: was 8, is 7" in text


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"monitor": "validation_accuracy"}, "EarlyStopping.monitor: was 'validation_loss'"),
        ({"rows": 5}, "validation.samples: was 4, is 5"),
    ],
)
def test_scores_start_anew_and_the_old_best_stays(tmp_path, edit, named):
    old = Script(tmp_path).train(4).obs["Checkpointer"].best_path
    script = Script(tmp_path, **edit)
    (text,) = said(lambda: script.train(6))
    assert (named in text, "start anew" in text, old.exists()) == (True, True, True)
    assert "epoch5" in script.obs["Checkpointer"].best_path.name
    assert (script.obs.clock.epoch, script.obs["EarlyStopping"].state.misses) == (6, 1)


@pytest.mark.parametrize(
    ("without", "named"),
    [
        ("optimizer", "the optimizer SGD"),
        ("scheduler", "the scheduler StepLR"),
        ("scaler", "the GradScaler"),
        ("model", "2 of the parameters that SGD updates (shapes (1, 1), (1,))"),
    ],
)
def test_what_objects_lack_is_named_once(tmp_path, without, named):
    hooks = dict(optimizers._global_optimizer_post_hooks)
    (text,) = said(Script(tmp_path, without=[without]).train)
    assert f"objects lack {named}. A resume" in text
    assert optimizers._global_optimizer_post_hooks.keys() <= hooks.keys()


def test_an_object_that_holds_the_others_and_an_inner_optimizer_are_no_fault(tmp_path):
    class Trainer(Script):
        def state_dict(self):
            return {name: thing.state_dict() for name, thing in self.objects.items()}

        def load_state_dict(self, state):
            pass

    trainer = Trainer(tmp_path)
    obs = oo.ObserverList(oo.Checkpointer(tmp_path, {"trainer": trainer}))

    def train():
        for _ in obs.steps(3):
            inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
            for optimizer in (inner, inner, trainer.optimizer):
                optimizer.step()

    assert said(train) == []
    trainer = Trainer(tmp_path)
    nn.init.ones_(trainer.model.weight)  # Weights are no settings.
    assert steps_of(tmp_path, 4, {"trainer": trainer}, id) == []


def test_accelerates_wrappers_are_seen_through(tmp_path):
    def train(count, lr, steps):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        wrapped = accelerate.Accelerator(cpu=True).prepare(optimizer, cosine(steps)(optimizer))
        objects = {"model": model, "sgd": wrapped[0], "cosine": wrapped[1]}
        return steps_of(tmp_path, count, objects, lambda _: [each.step() for each in wrapped])

    assert train(3, 0.01, 10) == []
    (text,) = train(4, 0.005, 20)
    assert "sgd.lr: was 0.01, is 0.005; the new one" in text
    assert "cosine.lr_lambda.num_training_steps: was 10, is 20; the new one" in text
