"""No built-in waits for a device between the points where values are wanted."""

import io

import numpy as np
import pytest
import torch

import olympus_obs as oo
from olympus_obs.accumulators import accumulator, stage
from tests.devices import Remote, queued_a_step, remote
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

    monkeypatch.setattr(stage, "has_float64", lambda device: False)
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


@pytest.mark.parametrize("loop", ["batches", "steps", "end_batch"])
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: [oo.Scalar(key) for key in "abcde"], 2),
        (lambda: [oo.Accuracy()], 4),
        (lambda: [oo.Accuracy(), oo.Precision(10), oo.Recall(10), oo.F1(10)], 5),
    ],
)
def test_operations_queued_a_step(make, most, loop):
    assert 1 <= queued_a_step(oo.ObserverList(oo.Loss(), *make()), 140, 1024, loop) <= most


@pytest.mark.parametrize("window", ["epoch", "global", 70])
def test_sums_have_the_hosts_bits_whenever_they_are_read_or_saved(window, device_waits):
    def fresh():
        scalars = (oo.Scalar("loss", m, window, name=m) for m in ("sum", "median", "last"))
        return oo.ObserverList(oo.Loss(window=window), *scalars)

    random = np.random.default_rng(0)
    losses = torch.tensor(random.lognormal(0, 8, 150))
    batches = [{"loss": x, "tokens": torch.tensor(n % 7)} for n, x in enumerate(losses)]
    read = fresh()
    for index, batch in enumerate(batches):
        feed(read, batch if index % 50 == 9 else remote(batch))
        if random.random() < 0.1:
            read.value()
        if index == 90:
            state, read = read.state_dict(), fresh()
            read.load_state_dict(state)
    unread = feed(fresh(), *map(remote, batches))
    assert read.value() == unread.value() == feed(fresh(), *batches).value()


def test_what_waits_on_a_device_is_bounded(monkeypatch, device_waits):
    monkeypatch.setattr(accumulator, "_MOST_WAITING", 64 * 100)
    obs, before = oo.ObserverList(oo.Loss()), Remote.reads
    feed(obs, *(remote({"loss": torch.tensor(float(n))}) for n in range(250)))
    assert (Remote.reads - before, obs.value()) == (2, {"loss": 124.5})


def test_labels_that_fill_the_stage_are_counted_on_the_device(device_waits):
    scores, targets = torch.randn(40_000, 3), torch.randint(3, (40_000,))
    targets[::7] = -100
    tags = {"tags": (torch.rand(40_000, 3) > 0.5).long()}
    batches = [{"predictions": scores.roll(n, 0), "targets": targets} | tags for n in range(3)]

    def fresh():
        tagging = oo.Recall(3, threshold=0, keys=("predictions", "tags"))
        return oo.ObserverList(oo.Accuracy(), oo.Accuracy(2, average="macro"), oo.F1(3), tagging)

    before = Remote.reads
    obs = feed(fresh(), *map(remote, batches))
    assert (Remote.reads, obs.value()) == (before, feed(fresh(), *batches).value())


@KINDS
def test_batches_in_and_out_of_inference_mode(kind, device_waits):
    obs, batches = stack(kind), batches_for(kind, 4)
    for index, batch in enumerate(batches):
        with torch.inference_mode(index % 2 == 0):
            feed(obs, remote(batch))
    assert_close(obs.value(), feed(stack(kind), *batches).value())


def test_a_recorded_scalar_counts_as_it_was_and_keeps_its_type(device_waits):
    seen = []
    watcher = oo.Callback(on_end_batch=lambda task, step, input, context: seen.append(context))
    obs = oo.ObserverList(oo.Loss(), oo.Scalar("count"), watcher)
    for _ in obs.steps(1):
        context = remote({"loss": torch.tensor(8.0).bfloat16(), "count": torch.tensor(1001)})
        obs.record(**context)
        context["loss"] /= 4
    assert (obs.value(), seen[0]["loss"].dtype) == ({"loss": 8, "count": 1001}, torch.bfloat16)


def test_host_targets_are_not_copied_behind_the_loops_back(monkeypatch):
    asked, to = [], torch.Tensor.to

    def noting(self, *args, **options):
        asked.append(options.get("non_blocking", False))
        return to(self, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", noting)
    context = {"predictions": torch.zeros(4, 3, device="meta"), "targets": torch.zeros(4).long()}
    feed(oo.ObserverList(oo.Accuracy()), context)
    assert set(asked) == {False}


class OnOneOfTwo(Remote):
    """Torch refuses to join or add tensors of sibling classes, as it does those of two devices."""

    def to(self, *args, **options):
        if args and isinstance(args[0], torch.device):
            return self.as_subclass((First, Second)[args[0].index])
        return super().to(*args, **options)


class First(OnOneOfTwo):
    device = torch.device("cpu", 0)


class Second(OnOneOfTwo):
    device = torch.device("cpu", 1)


def test_batches_on_two_devices_are_never_joined(device_waits):
    def fresh():
        return oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.F1(3), oo.AUROC())

    batches = [
        {"predictions": torch.randn(70, 3), "targets": torch.randint(3, (70,)), "loss": loss}
        for loss in torch.rand(130)
    ]
    spread = [
        {key: item.as_subclass((First, Second)[n % 2]) for key, item in batch.items()}
        for n, batch in enumerate(batches)
    ]
    assert_close(feed(fresh(), *spread).value(), feed(fresh(), *batches).value())
