import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

import olympus_obs as oo
from tests.runner.loops import dataset, network, sgd, update
from tests.support import through_a_file

X, Y = dataset().tensors


def flat(module):
    return parameters_to_vector(module.parameters()).detach().double()


def gradient_norm(module):
    return torch.cat([each.grad.flatten() for each in module.parameters()]).double().norm().item()


@pytest.mark.parametrize("closure", [False, True])
def test_the_values_are_those_of_the_latest_update(closure):
    optimizer = torch.optim.Adam((model := network()).parameters())
    obs = oo.ObserverList(oo.Gradients(by="module"), task=model)

    def backward():
        optimizer.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        clip_grad_norm_(model.parameters(), 0.01)

    parts = {"": model, "_0": model[0], "_2": model[2]}
    for _ in obs.steps(3):
        before = {suffix: flat(part) for suffix, part in parts.items()}
        optimizer.step(backward) if closure else (backward(), optimizer.step())
    expected = {}
    for suffix, part in parts.items():
        change = (flat(part) - before[suffix]).norm() / before[suffix].norm()
        expected[f"gradient_norm{suffix}"] = gradient_norm(part)
        expected[f"parameter_norm{suffix}"] = flat(part).norm().item()
        expected[f"update_ratio{suffix}"] = change.item()
    assert obs.value() == pytest.approx(expected, rel=1e-5)
    restored = oo.ObserverList(oo.Gradients(by="module"), task=model)
    restored.load_state_dict(through_a_file(obs.state_dict()))
    assert restored.value() == obs.value()


@pytest.mark.parametrize("fused", [False, True])
def test_a_schedule_and_a_scaler(fused):
    optimizer, scaler = sgd(model := network(), fused=fused), torch.amp.GradScaler("cpu")
    obs, norms = oo.ObserverList(oo.Gradients().every(global_step=3)), []
    for _ in obs.steps(7):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(X), Y)).backward()
        norms.append(gradient_norm(model) / scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    assert obs.value()["gradient_norm"] == pytest.approx(norms[5])


@pytest.mark.parametrize("schedule", [{"batch": 1}, {"batch": 3}, {"global_step": 3}])
@pytest.mark.parametrize(("observed", "steps_a_batch"), [(True, 1), (False, 1), (False, 2)])
@pytest.mark.usefixtures("small_heap")
def test_two_optimizers_count_once_each(schedule, observed, steps_a_batch):
    model = torch.nn.ModuleList([network(), network()])
    optimizers = list(map(sgd, model))
    obs = oo.ObserverList(oo.Gradients().every(**schedule))
    with oo.observe(obs) if observed else obs:
        for _ in range(6) if observed else obs.steps(6):
            for _ in range(steps_a_batch):
                before = flat(model)
                for part, optimizer in zip(model, optimizers, strict=True):
                    update(optimizer, F.cross_entropy(part(X), Y))
    expected = {
        "gradient_norm": gradient_norm(model),
        "parameter_norm": flat(model).norm().item(),
        "update_ratio": ((flat(model) - before).norm() / before.norm()).item(),
    }
    assert obs.value() == pytest.approx(expected, rel=1e-5)


def test_sparse_gradients():
    model = torch.nn.Embedding(5, 2, sparse=True)
    obs = oo.ObserverList(oo.Gradients())
    for _ in obs.steps(1):
        model(torch.tensor([1, 1])).sum().backward()
        sgd(model).step()
    assert obs.value()["gradient_norm"] == pytest.approx(8**0.5)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match=r"by.*module"):
        oo.Gradients(by="layer")
    with pytest.raises(ValueError, match="task=model"):
        oo.ObserverList(oo.Gradients(by="module")).start_train()
