"""No built-in waits for a device between the points where values are wanted."""

import io

import numpy as np
import pytest
import torch

import olympus_obs as oo
from olympus_obs.stats import accumulator, scalars
from tests.devices import Remote, remote
from tests.metrics import built_ins
from tests.support import feed

KINDS = pytest.mark.parametrize("kind", [built_ins.CLASSIFYING, built_ins.REGRESSING])


def batches_for(kind, count):
    return list(built_ins.batches(count, kind is built_ins.REGRESSING))


def stack(kind, *others, **options):
    return oo.ObserverList(*(make() for make in kind.values()), *others, **options)


def assert_close(values, expected, tolerance=1e-12):
    assert values.keys() == expected.keys()
    assert all(np.allclose(values[name], expected[name], tolerance, 0) for name in values)


@KINDS
@pytest.mark.parametrize("host_targets", [False, True])
def test_whole_epochs_run_on_meta_where_any_read_raises(kind, host_targets):
    obs = stack(kind, oo.Speed())
    for epoch in (1, 2):
        for batch in batches_for(kind, 3):
            context = {key: tensor.to("meta") for key, tensor in batch.items()}
            context["tokens"] = context["targets"].sum().long()
            feed(obs, context | ({"targets": batch["targets"]} if host_targets else {}))
        obs.end_epoch(epoch)
    with pytest.raises(NotImplementedError, match="meta"):
        obs.value()


@KINDS
def test_only_log_rows_read_and_each_is_one_transfer(kind, tmp_path, timer, device_waits):
    others = oo.Speed(), oo.NaNGuard(), oo.Memory(), oo.Progress(file=io.StringIO())
    obs = stack(kind, *others, oo.Logger(tmp_path, interval=50), timer=timer)
    batches, reads = batches_for(kind, 100), {}
    for step, batch in enumerate(batches, 1):
        before = Remote.reads, len(device_waits)
        obs.end_batch(step, None, remote(batch | {"tokens": torch.tensor(5)}))
        if (Remote.reads, len(device_waits)) != before:
            reads[step] = Remote.reads - before[0]
    assert reads == {50: 1, 100: 1}
    expected = feed(stack(kind), *(batch | {"tokens": 5} for batch in batches)).value()
    assert_close({name: obs.value()[name] for name in expected}, expected)


@KINDS
def test_a_device_without_float64(kind, monkeypatch, device_waits):
    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert not isinstance(result, Remote) or result.dtype != torch.float64
            return result

    for module in (accumulator, scalars):
        monkeypatch.setattr(module, "has_float64", lambda device: False)
    batches = batches_for(kind, 20)
    with NoFloat64():
        values = feed(stack(kind), *map(remote, batches)).value()
    assert_close(values, feed(stack(kind), *batches).value(), 1e-5)


def test_a_reused_device_buffer_is_not_kept(device_waits):
    obs = oo.ObserverList(*(oo.Scalar("x", m, name=m) for m in ("mean", "min", "median", "last")))
    buffer = remote({"x": torch.zeros((), dtype=torch.float64)})
    for number in (1, 2, 6):
        buffer["x"].fill_(number)
        feed(obs, buffer)
    buffer["x"].fill_(0)
    assert obs.value() == {"mean": 3, "min": 1, "median": 2, "last": 6}


def test_speed_is_true_when_the_device_runs_behind_the_host(timer, monkeypatch, tmp_path):
    def synchronize(device):
        timer.now = max(timer.now, busy_until)

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    pause = oo.Callback(on_end_epoch=lambda *args: timer.advance(50))
    obs = oo.ObserverList(oo.Loss(), oo.Speed(), oo.Logger(tmp_path, 8), pause, timer=timer)
    busy_until = 0
    for _ in obs.epochs(2):
        for _ in obs.batches(range(20)):
            busy_until = max(busy_until, timer.now) + 0.1
            timer.advance(0.001)
            obs.record(**remote({"loss": torch.tensor(1.0), "batch_size": 32}))
    rates = [row["samples_per_second"] for row in oo.read_log(tmp_path)]
    assert rates == pytest.approx([320] * 6)


def test_nan_guard_raises_before_a_checkpoint(tmp_path, device_waits):
    checkpointer = oo.Checkpointer(tmp_path, {}).every(global_step=5)
    obs = oo.ObserverList(oo.NaNGuard(), checkpointer)
    with pytest.raises(FloatingPointError, match="between steps 5 and 10"):
        for step in obs.steps(20):
            obs.record(**remote({"loss": torch.tensor(1.0) / (step != 7)}))
    assert checkpointer.latest_path.name.endswith("step5.pt")
