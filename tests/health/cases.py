"""Lists of loops that make a mistake or only look wrong, and the parts that they are built from."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo
from tests.runner.loops import update

WIDTH, CLASSES = 16, 4
CENTERS = torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(0))


def examined(train, **options):
    """The findings of a loop, and the warnings of ours that it got."""
    torch.manual_seed(0)
    health = oo.Health(ignore=["data-bound"], **options)  # That one has a clock of its own.
    with warnings.catch_warnings(record=True, action="always") as caught:  # noqa: SIM117
        with oo.observe(oo.ObserverList(health)):
            train()
    return health.findings, [str(w.message) for w in caught if w.category is oo.ObserverWarning]


class Cases:
    """`twins` marks a function of `bug`: true makes the mistake, and false mends it."""

    def __init__(self):
        self._cases = []

    def _add(self, name, train, code=None, says=""):
        self._cases.append(pytest.param(train, code, says, id=name))

    def mistake(self, code, says=""):
        return lambda train: self._add(train.__name__, train, code, says)

    def sound(self, train):
        self._add(train.__name__, train)

    def twins(self, code, says=""):
        def add(train):
            self._add(f"{train.__name__}-bug", lambda: train(True), code, says)
            self._add(f"{train.__name__}-mended", lambda: train(False))

        return add

    def test(self):
        @pytest.mark.usefixtures("small_heap")
        @pytest.mark.parametrize(("train", "code", "says"), self._cases)
        def test_a_mistake_gets_its_finding_alone_and_a_sound_loop_none(train, code, says):
            findings, said = examined(train)
            assert said == [f"{each.code}: {each.message}" for each in findings]
            assert [each.code for each in findings] == [code] * bool(code), said
            assert all(says in each.message for each in findings)

        return test_a_mistake_gets_its_finding_alone_and_a_sound_loop_none


def blobs(size=160, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (size,), generator=generator)
    return CENTERS[y] + torch.randn(size, WIDTH, generator=generator), y


def batched(*tensors, size=16, shuffle=True, **options):
    return DataLoader(TensorDataset(*tensors), size, shuffle, **options)


def drawn(x, y, steps, size=16):
    """Batches with no loader."""
    for _ in range(steps):
        rows = torch.randint(len(x), (size,))
        yield x[rows], y[rows]


def mlp(*middle, outputs=CLASSES):
    return nn.Sequential(nn.Linear(WIDTH, 12), *middle, nn.ReLU(), nn.Linear(12, outputs))


def adam(model, lr=0.01):
    return torch.optim.Adam(model.parameters(), lr)


def train(model, batches=None, optimizer=None, loss_fn=F.cross_entropy):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batched(*blobs()) if batches is None else batches:
        update(optimizer, loss_fn(model(x), y))
    return model


@torch.no_grad()
def accuracy(model, batches):
    return sum((model(x).argmax(1) == y).float().mean().item() for x, y in batches) / len(batches)


def module(forward, **parts):
    """A model of its own class, with these attributes."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model
