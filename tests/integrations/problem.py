"""One small problem, and the plain loop whose numbers every other way must give."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo

BATCHES = 5


def setup(**options):
    """A model, its optimizer, and a loader whose last batch is short."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(18, 4), torch.randint(3, (18,)))
    model = nn.Linear(4, 3)
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9), DataLoader(data, 4, **options)


class Diary(oo.Observer):
    """Notes the events in its state, and asks to stop after the one that is `stop_at`."""

    frequency_new_batch = frequency_new_epoch = 1

    def __init__(self, stop_at=None):
        self.stop_at, self.state.events = stop_at, []

    def note(self, event):
        self.state.events.append(event)
        if event == self.stop_at:
            self.observers.request_stop("test")

    def on_start_train(self, task, step=None):
        self.note("start")

    def on_start_epoch(self, task, epoch):
        self.note(f"epoch {epoch}")

    def on_end_batch(self, task, step, input=None, context=None):
        self.note(f"batch {step} step {self.observers.clock.global_step}")

    def on_end_epoch(self, task, epoch, context):
        self.note(f"end {epoch}")

    def on_close_run(self, task, status):
        self.status = status


def observers(*more, stop_at=None, **options):
    metrics = oo.Loss(), oo.Accuracy(), oo.Loss(name="overall", window="global")
    return oo.ObserverList(*metrics, Diary(stop_at), *more, **options)


def events(obs):
    return obs["Diary"].state.events


def plain(epochs, accumulate=1):
    model, optimizer, loader = setup()
    obs = observers()
    for _ in obs.epochs(epochs):
        for index, (x, y) in enumerate(obs.batches(loader), 1):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            (loss / accumulate).backward()
            if update := index % accumulate == 0 or index == BATCHES:
                optimizer.step()
                optimizer.zero_grad()
            obs.record(loss=loss, predictions=logits, update=update)
    return obs


def assert_like_plain(obs, epochs, accumulate=1):
    expected = plain(epochs, accumulate)
    assert events(obs) == events(expected)
    assert obs.clock.samples == expected.clock.samples
    values = {name: obs.value()[name] for name in expected.value()}
    torch.testing.assert_close(values, expected.value(), rtol=1e-6, atol=0)
