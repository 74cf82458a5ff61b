"""A validation leaves weights, buffers, gradients and torch itself as they were."""

import copy
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

import olympus_obs as oo
from olympus_obs.validation import eval_mode
from tests.validation.test_validation_steps import X, Y, installed, validated

IDS = torch.arange(11)


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.1)
        self.bias.data.clamp_(-0.01, 0.01)
        return super().forward(x)


class FromData(nn.Module):
    """Initializes itself from its first batch, and grows a cache."""

    def __init__(self):
        super().__init__()
        self.shift, self.ready, self.rows = nn.Parameter(torch.zeros(4)), False, 0
        self.register_buffer("cache", None)

    def forward(self, x):
        if not self.ready:
            self.ready, self.shift.data[:] = True, x.mean(0)
        if len(x) > self.rows:
            self.rows, self.cache = len(x), torch.zeros(len(x), 1)
        return x - self.shift + self.cache[: len(x)]


class Banking(nn.Module):
    """Counts its calls, and keeps a hidden state and a memory bank."""

    def __init__(self):
        super().__init__()
        self.calls, self.hidden, self.bank = 0, torch.zeros(4), [torch.zeros(4)]

    def forward(self, x):
        self.calls, self.hidden = self.calls + 1, self.hidden + x[0]
        self.bank.append(x[1])
        return x * self.calls + self.hidden + sum(self.bank)


def per_channel():
    observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
    return torch.ao.quantization.FakeQuantize(observer, ch_axis=1)


MODELS = {
    "quantized": (torch.ao.quantization.FakeQuantize, X),
    "quantized by channel": (per_channel, X),
    "max_norm": (lambda: nn.Embedding(11, 4, max_norm=0.1), IDS),
    "bags": (lambda: nn.EmbeddingBag(11, 4, max_norm=0.1), IDS[:, None]),
    "constrained": (lambda: Constrained(4, 3), X),
    "from data": (FromData, X),
    "with a memory bank": (Banking, X),
}


def by_model(model, x):
    validated([(x, Y)], loss_fn=F.cross_entropy, model=model)


def by_step(model, x):
    validated([x], step=lambda x: {"loss": model(x).mean()})


def by_evaluate(model, x):
    oo.ObserverList(oo.Evaluate(lambda: {"mean": model(x).mean()})).end_epoch(1)


@pytest.mark.parametrize("way", [by_model, by_step, by_evaluate])
@pytest.mark.parametrize("kind", MODELS)
def test_what_a_forward_pass_changes_is_put_back(kind, way):
    build, x = MODELS[kind]
    twin = copy.deepcopy(model := nn.Sequential(build()))
    places = [weight.data_ptr() for weight in model.parameters()]
    way(model, x)
    assert places == [weight.data_ptr() for weight in model.parameters()]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert model(x[:5]).equal(twin(x[:5]))


def test_what_a_step_itself_assigns_stays():
    def step(x):
        model.batches += 1
        return {"loss": model(x).mean()}

    model = Banking()
    model.batches = 0
    validated([X, X], step=step, model=model)
    assert (model.batches, model.calls) == (2, 0)


NOISE = random.Random(0)


def test_a_global_generator_that_the_dataset_names_is_put_back():
    class Noisy(Dataset):
        def __getitem__(self, index):
            return X[index] + NOISE.random(), Y[index]

    before = NOISE.getstate()
    validated(DataLoader(Subset(Noisy(), range(8)), 4), model=nn.Linear(4, 3))
    assert NOISE.getstate() == before


def test_an_embedding_with_a_max_norm_is_copied_however_large(monkeypatch):
    monkeypatch.setattr(eval_mode, "_COPIED", 0)
    twin = copy.deepcopy(model := nn.Embedding(11, 2048, max_norm=0.1))
    by_model(model, IDS)
    assert model.weight.equal(twin.weight)


@pytest.mark.parametrize("named", [True, False])
def test_gradients_stay_as_they_were(named):
    def step(batch):
        with torch.enable_grad():
            model(X).sum().backward()
        model.zero_grad(set_to_none=False)
        return {"loss": 1}

    model = nn.Linear(4, 3)
    model.weight.grad = gradient = torch.ones(3, 4)
    validated([0], step=step, model=model if named else None)
    assert model.weight.grad is gradient and model.bias.grad is None
    assert gradient.equal(torch.ones(3, 4))


def test_weights_that_a_function_swaps_are_its_own_business():
    def evaluate():
        for weight in model.parameters():  # As a schedule-free optimizer, which the loop undoes.
            weight.add_(1)
        return {"sum": model(X).sum()}

    model = nn.Linear(4, 3)
    expected = model.weight.detach() + 1
    oo.ObserverList(oo.Evaluate(evaluate), task=model).end_epoch(1)
    assert model.weight.equal(expected)


def test_validations_that_overlap_in_two_threads_leave_torch_as_it_was():
    def trial(index):
        def step(batch):
            inside[index].set()
            assert (first_done if index else inside[1]).wait(20)
            return {"loss": F.mse_loss(models[index].eval()(X), X)}

        results[index] = validated([0], step=step)
        first_done.set()

    graphs, results, models = [], {}, [nn.Dropout(), nn.Dropout()]
    compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g.forward)
    *inside, first_done = (threading.Event() for _ in range(3))
    before = installed(), torch.overrides.has_torch_function
    (thread := threading.Thread(target=trial, args=[0])).start()
    assert inside[0].wait(20)
    trial(1)
    thread.join()
    compiled(X)
    assert (installed(), torch.overrides.has_torch_function) == before
    assert (len(graphs), results) == (1, {0: {"loss": 0}, 1: {"loss": 0}})
    assert all(model.training for model in models)


@pytest.mark.parametrize("named", [True, False])
def test_averaged_weights_that_a_function_swaps_in_and_out_stay_out(named):
    def evaluate():
        model.load_state_dict({name: t + 1 for name, t in own.items()})
        values = {"sum": model(X).sum()}
        model.load_state_dict(own)
        return values

    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    own = copy.deepcopy(model.state_dict())
    oo.ObserverList(oo.Evaluate(evaluate), task=model if named else None).end_epoch(1)
    torch.testing.assert_close(model.state_dict(), own, rtol=0, atol=0)


class Noisy(Dataset):
    def __init__(self):
        self.random = random.Random(0)

    def __getitem__(self, index):
        return X[index] + self.random.random(), Y[index]


def test_a_datasets_own_generator_stays_as_it_was():
    def total():
        return sum(x.sum() for x, _ in loader)

    loader = DataLoader(Subset(data := Noisy(), range(8)), 4)
    validation = oo.Validation(loader, model=nn.Identity())
    oo.ObserverList(validation, oo.Evaluate(lambda: {"total": total()})).end_epoch(1)
    assert data.random.random() == random.Random(0).random()


class Remembering(nn.Module):
    """Each forward pass leaves something behind that is no weight and no buffer."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.LazyLinear(3), nn.LazyBatchNorm1d()
        self.calls, self.hidden, self.center = 0, None, torch.zeros(4)
        self.noise = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        x = x - self.center.lerp_(x.mean(0), 0.1) + torch.randn(4, generator=self.noise)
        scores = self.layer(x) * self.calls + (0 if self.hidden is None else self.hidden)
        self.hidden = scores.detach().mean(0)
        return self.norm(scores)


class CenteredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(3))

    def forward(self, scores, targets):
        self.center.lerp_(scores.detach()[0], 0.5)
        return nn.functional.cross_entropy(scores - self.center, targets)


def test_what_a_model_or_a_loss_remembers_of_held_out_data_is_forgotten():
    def trained(validates):
        torch.manual_seed(0)
        model, loss_fn, x, y = Remembering(), CenteredLoss(), torch.randn(8, 4), torch.arange(8) % 3
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        validation = oo.Validation([(9 * x, y)], loss_fn=loss_fn, at_start=True)
        for _ in oo.ObserverList(validation, task=model).epochs(3) if validates else range(3):
            loss_fn(model(x), y).backward()
            optimizer.step()
        return model.state_dict(), torch.rand(1)

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
