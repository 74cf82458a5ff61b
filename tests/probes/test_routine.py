"""A series of usual steps, told as one, comes to what its steps come to one by one."""

import json
import textwrap

import pytest
import torch
import torch.nn.functional as F

import olympus_obs as oo
from olympus_obs.listening import listen
from olympus_obs.probes.events import Detail
from olympus_obs.probes.routine import Routine
from olympus_obs.script.interpreter import Interpreter
from olympus_obs.script.listener import Listener
from olympus_obs.writers.lines import is_about_the_machine
from tests.runner.conftest import command, run  # noqa: F401

SCRIPT = """
import json, random, sys, threading, torch, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
kind, seed, rate = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
torch.manual_seed(seed)
chance = random.Random(seed)
classes = 1100 if kind == "large" else 4
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, classes))
groups = [{"params": layer.parameters(), "lr": 0.01 * n} for n, layer in enumerate(model, 1)]
optimizer = torch.optim.SGD(groups if kind == "groups" else model.parameters(), 0.05)
if kind == "fused":
    kind, optimizer = "scaled", torch.optim.SGD(model.parameters(), 0.05, fused=True)
inputs = torch.randn(32 * 95 + 3, 3) * 2
data = TensorDataset(inputs, (inputs[:, 0] > 0) + 2 * (inputs[:, 1] > 0))
held_out = DataLoader(TensorDataset(torch.randn(20, 3), torch.randint(4, (20,))), 8)
class Streamed(torch.utils.data.IterableDataset):
    __iter__ = lambda self: zip(*data.tensors)
loader = DataLoader(Streamed(), 32) if kind == "streamed" else DataLoader(data, 32, shuffle=True)
batches, steps = list(loader) if kind in ("no loader", "threads") else loader, []
scaler = torch.amp.GradScaler("cpu", growth_interval=9, enabled=kind == "scaled")

def loss_of(scores, y):
    if kind == "mixed" and chance.random() < 0.5:
        return F.cross_entropy(scores, F.one_hot(y.clamp(0), 4).float())
    if kind == "regression":
        return F.mse_loss(scores[:, 0], y.float())
    return F.cross_entropy(scores, y, ignore_index=0 if kind == "padded" else -100)

def evaluate():
    model.eval()
    with torch.no_grad():
        for x, y in held_out:
            loss_of(model(x), y)
    model.train()

def train(epoch):
    for x, y in [data[:32]] * 125 if kind == "warm-up" and not epoch else batches:
        odd = chance.randrange(14) if chance.random() < rate else None
        if odd == 0:
            continue
        if odd == 1:
            evaluate()
        if odd == 2:
            y = y.where(y != 1, 0 if kind in ("padded", "regression") else -100)
        optimizer.zero_grad()
        scores = model(x).T.contiguous().T if kind == "strided" else model(x)
        loss = loss_of(scores, y)
        if odd == 3:
            continue
        if odd == 4:
            loss = loss + 0.1 * model[0].weight.square().sum()
        if odd == 5:
            loss *= 0.5
        if odd == 6:
            with torch.no_grad():
                loss_of(scores, y)
        if odd == 7:
            print("before the backward pass")
        scaler.scale(loss).backward()
        if odd == 8:
            continue
        if odd == 9:
            scaler.scale(loss_of(model(x), y)).backward()
        if odd == 10:
            print("before the step")
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
        if kind == "scaled" and chance.random() < 0.05:
            model[0].bias.grad[0] = float("inf")
        scaler.step(optimizer, *[lambda: None][: odd == 11 and kind != "scaled"])
        scaler.update()
        counted = y != (0 if kind == "padded" else -100)
        hits = (scores.argmax(1) == y)[counted].sum().item()
        steps.append((loss.item(), counted.sum().item(), hits, norm))
        scores.data.zero_()  # A loop may use its memory again.
        if odd == 12:
            optimizer.param_groups[0]["lr"] *= 0.9
        if odd == 13:
            print("score", len(steps))
for epoch in range(2):
    if kind == "threads":
        (thread := threading.Thread(target=train, args=[epoch])).start()
        thread.join()
    else:
        train(epoch)
open("steps.json", "w").write(json.dumps(steps))
"""
KINDS = ["plain", "padded", "large", "groups", "regression", "no loader", "scaled"]
KINDS += ["streamed", "fused", "mixed"]


@pytest.fixture
def series(monkeypatch):
    """The lengths of those that the interpreter was told of."""
    lengths, repeated = [], Interpreter.repeated

    def note(self, event):
        lengths.append(len(event.sizes))
        repeated(self, event)

    monkeypatch.setattr(Interpreter, "repeated", note)
    return lengths


def rows_of(folder):
    def is_kept(name):
        return not is_about_the_machine(name) and name != "elapsed_seconds"

    return [{k: v for k, v in row.items() if is_kept(k)} for row in oo.read_log(folder)]


@pytest.mark.parametrize(
    "kind", ["plain", "padded", "large", "no loader", "strided", "streamed", "threads"]
)
def test_rows_have_the_means_of_their_steps(run, tmp_path, series, kind):  # noqa: F811
    assert run(SCRIPT, its=(kind, 0, 0))[0] == 0
    steps = json.loads((tmp_path / "steps.json").read_text())
    rows = [row for row in oo.read_log(tmp_path / "run") if row["kind"] == "step"][:-1]
    assert sum(series) > 80
    assert [row["global_step"] for row in rows] == list(range(10, 191, 10))
    for row in rows:
        own = steps[row["global_step"] - 10 : row["global_step"]]
        counted = sum(count for _, count, _, _ in own)
        assert row["loss"] == pytest.approx(
            sum(s[0] * s[1] for s in own if s[1]) / counted, rel=1e-12
        )
        assert row["accuracy"] == sum(hits for _, _, hits, _ in own) / counted
        assert row["gradient_norm"] == pytest.approx(own[-1][3], rel=1e-4)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_whatever_breaks_a_series_the_log_is_the_same(
    run,  # noqa: F811
    tmp_path,
    monkeypatch,
    series,
    seed,
    kind,
):
    assert run(SCRIPT, its=(kind, seed, 0.15))[0] == 0
    (tmp_path / "run").rename(tmp_path / "in series")
    assert sum(series) > 10
    monkeypatch.setattr(Interpreter, "_back_off", lambda self: None)
    run(SCRIPT, its=(kind, seed, 0.15))
    assert rows_of(tmp_path / "in series") == rows_of(tmp_path / "run")


def test_steps_before_the_first_loader_are_no_part_of_its_epoch(run, tmp_path):  # noqa: F811
    run(SCRIPT, its=("warm-up", 0, 0))
    own = json.loads((tmp_path / "steps.json").read_text())[125:]
    (row,) = (row for row in oo.read_log(tmp_path / "run") if row["kind"] == "epoch")
    counted = sum(count for _, count, _, _ in own)
    assert (row["epoch"], row["global_step"], row["samples_seen"]) == (1, 221, 4000 + counted)
    assert row["loss"] == pytest.approx(sum(s[0] * s[1] for s in own if s[1]) / counted, rel=1e-12)
    assert row["accuracy"] == sum(hits for _, _, hits, _ in own) / counted


def test_ctrl_c_while_gradients_are_measured_loses_no_step(run, tmp_path, monkeypatch):  # noqa: F811
    def interrupted(self, parameters):
        if self.observers.clock.global_step == 70:
            raise KeyboardInterrupt
        return {"": parameters}

    monkeypatch.setattr(oo.Gradients, "divide", interrupted)
    run(f"try:{textwrap.indent(SCRIPT, ' ')}except KeyboardInterrupt: pass", its=("plain", 0, 0))
    assert oo.read_log(tmp_path / "run")[-1]["global_step"] == 79


def test_a_failure_of_ours_after_a_series_leaves_the_script_alone(run, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Routine, "_means", lambda self: 1 / 0)
    status, _, errors = run(SCRIPT, its=("plain", 0, 0))
    assert status == 0
    assert "unobserved, after ZeroDivisionError" in errors


def test_a_pause_after_a_series_is_no_part_of_its_steps(run, tmp_path, series):  # noqa: F811
    pause = "    if not epoch:\n        import time; time.sleep(0.5); evaluate()\nopen("
    run(SCRIPT.replace("open(", pause), its=("plain", 0, 0))
    rows = [row for row in oo.read_log(tmp_path / "run") if row["kind"] == "step"]
    assert series
    assert all(row["step_time"] * row["samples_per_second"] > 28 for row in rows[1:-1])
    assert 10 * rows[9]["step_time"] < 0.5


def test_a_series_keeps_no_memory_that_a_devices_loop_may_overwrite(series):
    class Keeper(Listener):
        detail, period, losses = Detail.LABELS, 10, ()

        def updated(self, update):
            self.losses += (update.losses["loss"], *(loss for loss, _ in update.earlier))

    model = torch.nn.Linear(3, 2, device="meta")
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.empty(4, 3, device="meta")
    connection = listen(keeper := Keeper())
    try:
        for _ in range(70):
            (loss := F.mse_loss(model(x), x[:, :2])).backward()
            optimizer.step()
            loss *= 4
    finally:
        connection.remove(keeper)
    assert series
    assert [each._version for each in keeper.losses] == [0] * 70


def train(obs, steps, each=lambda step, optimizer: None):
    model = torch.nn.Linear(3, 2)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 3)
    for step in obs.steps(steps):
        each(step, optimizer)
        F.cross_entropy(model(x), torch.tensor([0, 1, 0, 1])).backward()
        optimizer.step()
        if step < 100:
            optimizer.zero_grad()


def test_health_counts_the_steps_of_a_series_and_looks_again_after_it(series):
    health = oo.Health()
    with pytest.warns(oo.ObserverWarning, match="gradients-not-cleared"):
        train(oo.ObserverList(health), 400)
    assert max(series) > 100
    assert 100 < health.findings[0].global_step <= 300


@pytest.mark.parametrize("code", ["parameter-not-optimized", "no-update"])
def test_a_mistake_at_the_start_of_the_longest_gap_is_found_within_200_steps(code):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3).requires_grad_(False), torch.nn.Linear(3, 2))
    optimizer, health = torch.optim.SGD(model[1].parameters(), 0.01), oo.Health()
    with pytest.warns(oo.ObserverWarning, match=code), oo.ObserverList(health) as obs:
        for step in obs.steps(525):
            model[0].requires_grad_(step >= 325 and code != "no-update")
            F.mse_loss(model(torch.randn(4, 3)), torch.randn(4, 2)).backward()
            if step < 325 or code != "no-update":
                optimizer.step()
            optimizer.zero_grad()
            if step >= 325 and code == "no-update":
                optimizer.step()
        assert [each.code for each in health.findings] == [code]


def test_health_counts_steps_itself_in_a_list_that_hears_only_of_epochs():
    optimizer, health = torch.optim.SGD((model := torch.nn.Linear(3, 2)).parameters()), oo.Health()
    with pytest.warns(oo.ObserverWarning, match="The loss is nan by step 188"):
        for _ in oo.ObserverList(health).epochs(1):
            for step in range(200):
                optimizer.zero_grad()
                x = torch.randn(4, 3) * (1 if step < 100 else torch.nan)
                F.mse_loss(model(x), torch.randn(4, 2)).backward()
                optimizer.step()


def test_an_observer_that_needs_each_step_gets_it(monkeypatch):
    monkeypatch.delattr(Routine, "__init__")
    norms = []
    obs = oo.ObserverList(oo.Health(), oo.Gradients())
    train(obs, 90, lambda step, _: norms.append(obs.value().get("gradient_norm")))
    assert len(set(norms)) == 90
