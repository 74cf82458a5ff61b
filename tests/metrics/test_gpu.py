"""The same promises on a real GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import olympus_obs as oo
from tests.metrics import built_ins
from tests.support import feed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", [built_ins.CLASSIFYING, built_ins.REGRESSING])
def test_no_step_synchronizes(kind):
    batches = list(built_ins.batches(2000, kind is built_ins.REGRESSING))
    moved = [{key: tensor.cuda() for key, tensor in batch.items()} for batch in batches]
    obs = oo.ObserverList(*(make() for make in kind.values()), oo.Speed(), oo.NaNGuard())
    torch.cuda.set_sync_debug_mode("error")
    try:
        feed(obs, *moved)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = feed(oo.ObserverList(*(make() for make in kind.values())), *batches).value()
    assert all(np.allclose(obs.value()[name], value, 1e-9, 0) for name, value in expected.items())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    model = torch.nn.Linear(8, 3).cuda()
    x, y = torch.randn(64, 8, device="cuda"), torch.randint(3, (64,), device="cuda")
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy())
    with torch.autocast("cuda", dtype):
        for _ in obs.steps(100):
            logits = model(x)
            obs.record(loss=logits[0, 0], predictions=logits, targets=y)
    expected = {"loss": logits[0, 0].item(), "accuracy": (logits.argmax(1) == y).sum().item() / 64}
    assert obs.value() == pytest.approx(expected, rel=1e-12)


def test_the_static_outputs_of_a_cuda_graph():
    x, y = torch.zeros(4, 3, device="cuda"), torch.zeros(4, dtype=torch.long, device="cuda")
    F.cross_entropy(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = x * 2
        loss = F.cross_entropy(logits, y)
    obs, losses = oo.ObserverList(oo.Loss(), oo.Accuracy()), []
    for step in obs.steps(3):
        x.zero_()[:, step - 1] = 1
        graph.replay()
        obs.record(loss=loss, predictions=logits, targets=y)
        losses.append(loss.item())
    assert obs.value() == pytest.approx({"loss": np.mean(losses), "accuracy": 1 / 3})


def test_a_resume_restores_the_devices_generator(tmp_path):
    def draws(steps, seed):
        torch.manual_seed(seed)
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}), oo.Memory())
        return [torch.rand(1, device="cuda").item() for _ in obs.steps(steps)]

    resumed = draws(2, seed=0) + draws(4, seed=1)
    torch.manual_seed(0)
    assert resumed == [torch.rand(1, device="cuda").item() for _ in range(4)]
