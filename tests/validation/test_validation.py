import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import olympus_obs as oo
from tests import jobs

X, Y = torch.randn(11, 4), torch.arange(11) % 3


def validated(task, loader, *metrics, **options):
    obs = oo.ObserverList(oo.Validation(loader, *metrics, **options), task=task)
    obs.end_epoch(1)
    return obs.value()


@pytest.mark.parametrize("form", ["tuple", "dict"])
@pytest.mark.parametrize(
    "holder", [lambda model: model, lambda model: SimpleNamespace(model=model)]
)
def test_values_equal_those_of_all_samples_at_once(form, holder):
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5))
    samples = [
        (x, y) if form == "tuple" else {"image": x, "label": y} for x, y in zip(X, Y, strict=True)
    ]
    values = validated(holder(model), DataLoader(samples, 4), loss_fn=F.cross_entropy)
    logits = model.eval()(X)
    expected = F.cross_entropy(logits, Y).item(), (logits.argmax(1) == Y).sum().item() / 11
    assert list(values) == ["validation_loss", "validation_accuracy"]
    assert list(values.values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "loss_fn",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5])),
        partial(F.cross_entropy, weight=torch.tensor([1.0, 5.0, 0.5])),
        nn.CrossEntropyLoss(ignore_index=0),
    ],
)
def test_padding_and_class_weights_count_as_in_one_big_batch(loss_fn):
    logits, targets = torch.randn(6, 3, 5), torch.randint(3, (6, 5))
    targets[:2] = targets[2:4, 1:] = getattr(loss_fn, "ignore_index", -100)
    loader = DataLoader(TensorDataset(logits, targets), 2)
    values = validated(nn.Identity(), loader, oo.Perplexity(), loss_fn=loss_fn)
    loss = loss_fn(logits, targets)
    assert list(values.values()) == pytest.approx([loss.item(), loss.exp().item()])


def test_a_regression_gets_its_loss_and_no_accuracy():
    values = validated(nn.Identity(), DataLoader(TensorDataset(X, X + 2), 4), loss_fn=F.mse_loss)
    assert values == {"validation_loss": pytest.approx(4)}


def test_a_users_observer_works_inside_and_starts_clean_each_time():
    class Count(oo.Observer):
        frequency_new_batch = 1

        def on_end_batch(self, task, step, input=None, context=None):
            assert not torch.is_grad_enabled()
            self.state.count = getattr(self.state, "count", 0) + 1

        def value(self):
            return {"count": getattr(self.state, "count", 0)}

    obs = oo.ObserverList(oo.Validation(range(3), Count(), step=lambda batch: {}, name="test"))
    for _ in obs.epochs(2):
        obs.record(loss=1)
    assert obs.value() == {"test_count": 3}


@pytest.mark.parametrize(("steps", "expected"), [(25, [10, 20, 25]), (30, [10, 20, 30])])
def test_the_last_steps_are_validated_once(steps, expected):
    seen = []

    def step(batch):
        seen.append(obs.clock.global_step)
        return {"loss": 1}

    obs = oo.ObserverList(oo.Validation([0], step=step).every(global_step=10))
    for _ in obs.steps(steps):
        pass
    assert seen == expected


def test_steps_without_a_schedule_warns_at_the_start():
    obs = oo.ObserverList(oo.Validation([0], step=lambda batch: {"loss": 1}))
    with pytest.warns(oo.ObserverWarning, match="global_step"):
        next(obs.steps(5))


def test_validating_never_changes_the_weights():
    def weights(*observers):
        job = jobs.Job()
        job.train(oo.ObserverList(*(make(job) for make in observers), task=job.model))
        return job.weights()

    def validation(job):
        return oo.Validation(DataLoader(jobs.Noisy(10), 4, shuffle=True), loss_fn=F.cross_entropy)

    often = weights(lambda job: validation(job).every(global_step=2))
    assert weights() == weights(validation) == often


def test_modes_and_generators_are_put_back_even_after_an_error():
    def step(batch):
        assert not any(module.training for module in model.modules())
        return random.random() + np.random.rand() + torch.rand(1)

    def states():
        global_ones = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()
        return repr(global_ones), generator.get_state().tolist()

    model, generator = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2).eval()), torch.Generator()
    before = states()
    with pytest.raises(TypeError, match="Return a context"):
        validated(model, DataLoader(range(4), shuffle=True, generator=generator), step=step)
    assert states() == before
    assert [module.training for module in model.modules()] == [True, True, False]


def test_an_empty_or_exhausted_loader_is_named_and_the_last_values_stay():
    obs = oo.ObserverList(oo.Validation(iter([(X, Y)])), task=nn.Linear(4, 3))
    obs.end_epoch(1)
    values = obs.value()
    with pytest.raises(ValueError, match=r"Validation.*empty or exhausted"):
        obs.end_epoch(2)
    assert obs.value() == values != {}


def test_what_is_missing_is_named_before_training():
    with pytest.raises(ValueError, match="task=model"):
        oo.ObserverList(oo.Validation([(X, Y)])).start_train()
    with pytest.raises(ValueError, match="mean"):
        oo.Validation([], loss_fn=nn.MSELoss(reduction="none"))
    with pytest.raises(TypeError, match="step="):
        validated(nn.Identity(), [X])


def test_batches_go_to_the_models_device():
    devices = []

    def step(batch):
        devices.append(batch["x"][0].device.type)
        return {"loss": 1}

    validated(nn.Linear(4, 3, device="meta"), [{"x": [X]}], step=step)
    assert devices == ["meta"]


def test_a_metric_that_is_also_in_the_outer_list_is_refused():
    loss = oo.Loss()
    with pytest.raises(ValueError, match="One Loss is both in the list and in its Validation"):
        oo.ObserverList(loss, oo.Validation([0], loss, step=dict)).start_train()


def test_two_wraps_of_one_metric_keep_their_own_sums():
    metric, zeros = torchmetrics.MeanAbsoluteError(), torch.zeros(2)
    validation = oo.Validation([(zeros, zeros)], oo.Wrap(metric, "mae"), model=nn.Identity())
    obs = oo.ObserverList(oo.Wrap(metric, "mae"), validation.every(batch=2))
    for step in (1, 2, 3):
        obs.end_batch(step, (None, zeros), {"predictions": zeros + 1})
    assert obs.value() == {"mae": 1, "validation_mae": 0}


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_validating_on_the_training_loader_leaves_its_place_alone(kind):
    loader = kind(range(6), num_workers=1, persistent_workers=True)
    obs = oo.ObserverList(oo.Validation(loader, step=lambda b: {"loss": b}).every(global_step=2))
    assert [batch.item() for batch in obs.batches(loader)] == list(range(6))
    assert obs.value() == {"validation_loss": 2.5}


def test_a_stateful_loader_may_be_saved_between_validations():
    loader = StatefulDataLoader(range(3))
    oo.ObserverList(validation := oo.Validation(loader, step=lambda batch: {"loss": batch}))
    loader.state_dict()
    assert validation.run() == {"validation_loss": 1}


def test_a_run_that_the_loop_asks_for_is_no_training_time(timer):
    validation = oo.Validation([0], oo.Speed(), step=lambda batch: timer.advance(5) or {})
    obs = oo.ObserverList(oo.Speed(), validation.every(epoch=0), timer=timer)
    for _ in obs.steps(2):
        timer.advance(1)
        validation.run()
    assert (obs.value()["step_time"], obs.value()["validation_step_time"]) == (1, 5)
    assert obs.costs()["Validation"]["seconds"] == 15


def test_the_default_accuracy_follows_the_loss():
    def validated(outputs, targets, loss_fn):
        validation = oo.Validation([(outputs, targets)], loss_fn=loss_fn, model=nn.Identity())
        oo.ObserverList(validation)
        return validation.run().get("validation_accuracy")

    padded = nn.CrossEntropyLoss(ignore_index=0)
    assert validated(torch.eye(3)[[1, 2, 1, 1]], torch.tensor([1, 2, 0, 0]), padded) == 1
    assert validated(torch.ones(4, 2), torch.rand(4), lambda p, y: F.mse_loss(p[:, 0], y)) is None
