"""The Python calls that the usual observers add to a step. Unlike a time, they have no noise."""

import io
import sys

import torch
import torch.nn.functional as F

import olympus_obs as oo

STEPS = 500


def calls_a_step(step):
    """Over a long epoch, after its start."""
    for _ in range(200):
        step()
    events = []
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code))
    try:
        for _ in range(STEPS):
            step()
    finally:
        sys.setprofile(None)
    return sum(code is not step.__code__ for code in events) / STEPS


def results():
    logits, targets = torch.randn(32, 10, requires_grad=True), torch.randint(10, (32,))
    losses = [F.cross_entropy(logits, targets) for _ in range(STEPS + 200)]
    for loss in losses:
        loss.backward()
    return losses, logits, targets


def test_loss_accuracy_speed_a_bar_and_a_log_through_the_wrappers(tmp_path):
    losses, logits, targets = results()
    metrics = oo.Loss(), oo.Accuracy(), oo.Speed()
    obs = oo.ObserverList(*metrics, oo.Progress(file=io.StringIO()), oo.Logger(tmp_path))
    for _ in obs.epochs(1):
        batches = iter(obs.batches([(logits, targets)] * len(losses)))

        def step(batches=batches):
            next(batches)
            obs.record(loss=losses.pop(), predictions=logits)

        assert calls_a_step(step) <= 35
    assert obs.clock.global_step == STEPS + 200
