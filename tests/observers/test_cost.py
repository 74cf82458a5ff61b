"""The Python calls that the usual observers add to a step. Unlike a time, they have no noise."""

import io
import itertools
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import olympus_obs as oo

WARM_UP, STEPS = 400, 500
TARGETS = torch.randint(10, (32,))
WEIGHTS = torch.randn(32, 10, requires_grad=True)
BATCHES = [(None, TARGETS)] * (WARM_UP + STEPS + 1)


def calls_a_step(loop):
    """By function, over a long epoch. `loop(step)` calls `step()` for each of the batches."""
    calls, done = Counter(), 0

    def count(frame, event, _):
        calls[frame.f_code.co_qualname] += event == "call"

    def step():
        nonlocal done
        if done in (WARM_UP, WARM_UP + STEPS):
            sys.setprofile(count if done == WARM_UP else None)
        done += 1
        loss = F.cross_entropy(logits := WEIGHTS * 2, TARGETS)
        loss.backward()
        return loss, logits

    try:
        loop(step)
    finally:
        sys.setprofile(None)
    return Counter({name: number / STEPS for name, number in calls.items()})


class EachLoss(oo.Loss):
    """As a subclass it takes no series, so each batch is sent alone."""


def through_the_wrappers(step, folder, loss):
    metrics, timer = (loss(), oo.Accuracy(), oo.Speed()), itertools.count(0, 1e-5).__next__
    obs = oo.ObserverList(*metrics, oo.Progress(file=io.StringIO()), oo.Logger(folder), timer=timer)
    for _ in obs.epochs(1):
        for _ in obs.batches(BATCHES):
            loss, logits = step()
            obs.record(loss=loss, predictions=logits)


@pytest.mark.parametrize(("loss", "most"), [(oo.Loss, 27), (EachLoss, 35)])
def test_the_usual_observers_add_few_calls(tmp_path, loss, most):
    bare = calls_a_step(lambda step: [step() for _ in BATCHES])
    added = calls_a_step(lambda step: through_the_wrappers(step, tmp_path, loss)) - bare
    assert added.total() <= most, added.most_common(30)
