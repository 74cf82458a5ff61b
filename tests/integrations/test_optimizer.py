import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator

import olympus_obs as oo
from olympus_obs.integrations import attach_optimizer
from tests.integrations.problem import Diary, assert_like_plain, events, observers, setup


def their_epoch(model, optimizer, loader, seen=None):
    for x, y in loader:
        try:
            optimizer.zero_grad()
            logits = model(x)
            (loss := F.cross_entropy(logits, y)).backward()
            if seen is not None:
                seen.update(loss=loss, predictions=logits, targets=y)
            optimizer.step()
        except Exception:
            continue


def test_same_numbers_as_a_plain_loop():
    parts, obs, seen = setup(), observers(), {}
    with attach_optimizer(parts[1], obs, context=lambda: seen):
        for _ in obs.epochs(2):
            their_epoch(*parts, seen)
    assert_like_plain(obs, 2)


def test_it_can_be_detached():
    parts, obs = setup(), observers()
    handle = attach_optimizer(parts[1], obs)
    their_epoch(*parts)
    handle.remove()
    their_epoch(*parts)
    assert obs.clock.global_step == 5


def test_a_stop_leaves_the_loop_and_saves(tmp_path):
    model, optimizer, loader = setup()
    obs = observers(oo.Checkpointer(tmp_path, {"model": model}), stop_at="batch 2 step 2")
    seen = {}
    with attach_optimizer(optimizer, obs, context=lambda: seen):
        their_epoch(model, optimizer, loader, seen)
    assert (events(obs)[-1], obs["Diary"].status) == ("batch 2 step 2", "stopped")
    saved = torch.load(obs["Checkpointer"].latest_path)["objects"]["model"]
    assert torch.equal(saved["weight"], model.weight)


def test_an_exception_detaches_and_fails_the_run():
    optimizer, obs = setup()[1], observers()
    with pytest.raises(ZeroDivisionError), attach_optimizer(optimizer, obs):
        optimizer.step()
        raise ZeroDivisionError
    optimizer.step()
    assert (obs.clock.global_step, obs["Diary"].status) == (1, "failed")


def test_a_step_that_calls_its_base_class_counts_once():
    class Wrapped(torch.optim.SGD):
        def step(self):
            super().step()

    optimizer, obs = Wrapped(setup()[0].parameters()), oo.ObserverList(Diary())
    with attach_optimizer(optimizer, obs):
        optimizer.step()
    assert events(obs) == ["start", "batch 1 step 1"]


def test_a_compiled_step_counts_and_no_samples_are_made_up():
    model, optimizer, _ = setup()
    obs, step = oo.ObserverList(), torch.compile(lambda: optimizer.step(), backend="eager")
    with attach_optimizer(optimizer, obs):
        for _ in range(3):
            model.weight.sum().backward()
            step()
    assert (obs.clock.global_step, obs.clock.samples) == (3, 0)


def test_accelerates_micro_batches_are_no_steps():
    accelerator, obs = Accelerator(cpu=True, gradient_accumulation_steps=3), observers()
    model, optimizer, loader = accelerator.prepare(*setup())
    with pytest.warns(oo.ObserverWarning, match="got no input"), attach_optimizer(optimizer, obs):
        for batch in loader:
            with accelerator.accumulate(model):
                their_epoch(model, optimizer, [batch])
    assert obs.clock.global_step == 2


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="needs an optimizer, not a ObserverList"):
        attach_optimizer(observers(), setup()[1])
    with pytest.raises(TypeError, match="needs an ObserverList, not a Loss"):
        attach_optimizer(setup()[1], oo.Loss())
