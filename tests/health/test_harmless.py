"""With all rules on, a loop does exactly what it does without them."""

import contextlib
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import olympus_obs as oo
from tests.devices import Remote
from tests.health.cases import accuracy, adam, batched, blobs, drawn, examined, mlp, module, train

pytestmark = pytest.mark.usefixtures("small_heap")
X, Y = blobs()
CALLS = []


class Restless(nn.Module):
    """Its forward pass changes all that one can, and mixes the rows of its batch."""

    passes = 0

    def __init__(self):
        super().__init__()
        self.net, self.sizes, self.count = mlp(nn.BatchNorm1d(12), nn.Dropout(0.1)), [], 0

    def forward(self, x):
        Restless.passes, self.count = Restless.passes + 1, self.count + 1
        self.sizes.append(len(x))
        CALLS.append(self.count)
        warnings.warn("It ran.", stacklevel=1)
        noise = torch.randn_like(x) + random.random() + np.random.rand()
        return self.net(x - x.mean(0) + 0.01 * noise)


def outcome(watched, wrap=lambda model: model, mixed=False, make=Restless):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    Restless.passes, health = 0, oo.Health(ignore=["data-bound"])
    CALLS.clear()
    with (
        warnings.catch_warnings(record=True, action="default") as caught,
        oo.observe(oo.ObserverList(health)) if watched else contextlib.nullcontext(),
    ):
        optimizer, scaler = adam(plain := make()), torch.amp.GradScaler("cpu", enabled=mixed)
        model, scores = wrap(plain), []
        for _ in range(2):
            for x, y in batched(X, Y):
                with torch.autocast("cpu", enabled=mixed):  # Its cache of weights stays in use.
                    optimizer.zero_grad()
                    scaler.scale(F.cross_entropy(model.train()(x), y)).backward()
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer)
                    scaler.update()
            scores.append(accuracy(model.eval(), batched(*blobs(32, 1))))
    state = [each.tolist() for each in (*plain.state_dict().values(), torch.get_rng_state())]
    said = [str(each.message) for each in caught if each.category is not oo.ObserverWarning]
    counts = getattr(plain, "sizes", None), Restless.passes, list(CALLS)
    return (state, scores, random.random(), np.random.rand(), said, counts), health.findings


@pytest.mark.parametrize("mixed", [False, True])
def test_a_model_that_a_rule_runs_is_left_as_it_was(mixed):
    (bare, _), (watched, findings) = (outcome(each, mixed=mixed) for each in (False, True))
    assert watched == bare
    assert [each.code for each in findings] == ["batch-mixed"]


def test_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (bare, _), (watched, findings) = (outcome(each, DistributedDataParallel) for each in (0, 1))
    finally:
        torch.distributed.destroy_process_group()
    assert watched == bare and [each.code for each in findings] == ["batch-mixed"]


def mixing(effect, **parts):
    def forward(self, x):
        effect(self, x)
        return self.net(x - x.mean(0))

    return module(forward, net=mlp(), **parts)


def test_a_model_is_not_run_if_that_could_be_noticed(capsys, tmp_path):
    hooked, seen = mixing(lambda self, x: None), []
    hooked.net.register_forward_hook(lambda *_: seen.append(1))
    counting = mixing(lambda self, x: self.count.add_(1), count=nn.Buffer(torch.zeros(())))
    with (tmp_path / "log").open("w") as file:
        writing = mixing(lambda self, x: file.write("x"))
        for model in (hooked, counting, writing, mixing(lambda self, x: print(end="x"))):
            assert examined(lambda model=model: train(model)) == ([], [])
    written = (tmp_path / "log").read_text(), capsys.readouterr().out
    assert (len(seen), counting.count, *written) == (10, 10, "x" * 10, "x" * 10)


def test_torch_is_left_as_it_was_and_can_script_meanwhile():
    def patched():
        owners = nn.Module, torch.no_grad.__base__, torch.inference_mode, torch._VF, F
        return [dict(vars(each)) for each in (*owners, nn.utils.clip_grad)]

    def dropped(x):
        with torch.no_grad():
            return F.dropout(x, 0.5, training=False)

    def loop():
        train(mlp())
        assert torch.jit.script(dropped)(X).equal(X)

    before = patched()
    assert examined(loop) == ([], []) and patched() == before


def test_the_loop_does_not_wait_for_a_device_at_each_step():
    reads, model = [], mlp()

    def batches():
        for x, y in drawn(X, Y, 200):
            reads.append(Remote.reads)
            yield x.as_subclass(Remote), y.as_subclass(Remote)

    def loop():
        optimizer = adam(model)
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(model(x).softmax(1), y).backward()
            optimizer.step()

    findings, _ = examined(loop)
    assert [each.code for each in findings] == ["wrong-loss-input"]
    assert reads[-1] == reads[0]


def test_a_tensor_whose_rows_were_hashed_can_still_be_resized():
    def loop():
        given = torch.empty(0)
        train(mlp(), [(given.resize_(8, 16).copy_(X[:8]), Y[:8])] * 3)
        assert given.resize_(64, 16).shape == (64, 16)

    assert examined(loop) == ([], [])
