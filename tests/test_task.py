"""Run as a script, this is one rank of the test under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo


class Tagger(oo.Task):
    def loss_fn(self, predictions, targets):
        return F.cross_entropy(predictions, targets)

    def regularization(self):
        return 0.1 * self.model.weight.square().sum()

    def results(self, predictions, targets):
        return {"spread": predictions.std()}


def setup(**options):
    """Seven padded sequences, of which the first two are nothing but padding."""
    torch.manual_seed(0)
    x, y = torch.randn(7, 4, 5, dtype=torch.float64), torch.randint(3, (7, 5))
    y[:2], y[3, 1:] = -100, -100
    model = nn.Conv1d(4, 3, 1).double()
    return Tagger(model, **options), torch.optim.SGD(model.parameters(), 0.1, 0.9), (x, y)


def plain(epochs):
    task, optimizer, (x, y) = setup()
    for _ in range(epochs):
        optimizer.zero_grad()
        logits = task.model(x)
        loss = F.cross_entropy(logits, y)
        (loss + (penalty := task.regularization())).backward()
        optimizer.step()
    accuracy = (logits.argmax(1) == y)[y != -100].double().mean()
    values = {"loss": loss, "accuracy": accuracy, "spread": logits.std(), "regularization": penalty}
    return task.model, {name: value.item() for name, value in values.items()}


@pytest.mark.parametrize("shards", [1, 2, 3, 7, 20])
def test_uneven_shards_give_the_whole_batchs_loss_gradients_and_metrics(shards):
    task, optimizer, batch = setup()
    observers = oo.Accuracy(), oo.Scalar("spread"), oo.Scalar("regularization")
    obs = task.fit([batch], optimizer, *observers, epochs=2, shards=shards)
    model, values = plain(2)
    assert obs.value() == pytest.approx(values)
    assert (obs.clock.global_step, obs.clock.samples) == (2, 14)
    torch.testing.assert_close(task.model.weight.grad, model.weight.grad)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict())


class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x["a"] + x["b"])


@pytest.mark.parametrize(
    ("loss_fn", "targets"),
    [
        (nn.MSELoss(), torch.arange(10.0).view(5, 2)),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9.0])), torch.tensor([0, 0, 0, 1, 1])),
    ],
)
def test_shards_of_a_dict_under_other_losses(loss_fn, targets):
    task, x = oo.Task(Pair(3, 2)), {"a": torch.randn(5, 3), "b": torch.randn(5, 3)}
    task.loss_fn = loss_fn
    loss = loss_fn(task.model(x), targets)
    (gradient,) = torch.autograd.grad(loss, task.model.weight)
    obs = task.fit([(x, targets)], torch.optim.SGD(task.model.parameters()), epochs=1, shards=2)
    assert obs.value()["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(task.model.weight.grad, gradient)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("options", [{"ignore_index": 0}, {"weight": torch.tensor([1.0, 9, 3])}])
def test_a_function_with_class_weights_or_its_own_padding(options, shards):
    task, x = oo.Task(nn.Linear(3, 3)), torch.randn(12, 3)
    y = torch.tensor([0, 0, 0, 1, 0, 2, 0, 0, 1, 2, 2, 1])
    task.loss_fn = lambda scores, targets: F.cross_entropy(scores, targets, **options)
    whole, last = task.loss_fn(task.model(x), y), task.loss_fn(task.model(x[6:]), y[6:])
    (gradient,) = torch.autograd.grad(last, task.model.weight)
    optimizer = torch.optim.SGD(task.model.parameters(), lr=0)
    obs = task.fit([(x[:6], y[:6]), (x[6:], y[6:])], optimizer, epochs=1, shards=shards)
    assert obs.value()["loss"] == pytest.approx(whole.item(), rel=1e-5)
    torch.testing.assert_close(task.model.weight.grad, gradient)


def test_a_batch_of_padding_adds_nothing():
    task, optimizer, (x, y) = setup()
    obs = task.fit([(x, y), (x[:2], y[:2])], optimizer, epochs=1, shards=2)
    assert obs.value()["loss"] == pytest.approx(plain(1)[1]["loss"])
    assert task.model.weight.isfinite().all()


def fit(folder, stop_at=None, **options):
    task, optimizer, batch = setup(log_dir=folder, task_id="tagger")

    def stop(task, step, input, context):
        if stopper.observers.clock.global_step == stop_at:
            stopper.observers.request_stop("test")

    stopper = oo.Callback(on_end_batch=stop)
    return task.fit(
        DataLoader(TensorDataset(*batch), batch_size=3, shuffle=True),
        optimizer,
        oo.Validation([batch], loss_fn=task.loss_fn),
        stopper,
        epochs=3,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        **options,
    )


@pytest.mark.filterwarnings("ignore:Detected call of")  # Only the scheduler's step is left to do.
@pytest.mark.parametrize("stop_at", [3, 4])
def test_a_stopped_fit_resumes_exactly(tmp_path, stop_at):
    whole = fit(None)
    assert fit(tmp_path, stop_at).clock.global_step == stop_at
    resumed = fit(tmp_path)
    assert resumed.value() == whole.value()
    assert torch.equal(resumed.task.model.weight, whole.task.model.weight)
    assert json.loads((tmp_path / "run.json").read_text())["parameters"]["task_id"] == "tagger"


def test_a_fresh_start_passes_the_checkpoints_over(tmp_path):
    fit(tmp_path)
    assert fit(tmp_path, stop_at=1, resume=False).clock.global_step == 1


def test_an_observer_replaces_the_usual_one_of_its_type():
    task, optimizer, batch = setup()
    assert list(task.fit([batch], optimizer, oo.Loss(name="nll"), epochs=1).value()) == ["nll"]


def test_mistakes_say_what_to_do(monkeypatch):
    task, optimizer, (x, y) = setup()
    with pytest.raises(NotImplementedError, match="needs loss_fn"):
        oo.Task(task.model).fit([(x, y)], optimizer, epochs=1)
    with pytest.raises(TypeError, match=r"\(x, targets\)"):
        task.fit([{"x": x}], optimizer, epochs=1)
    with pytest.raises(ValueError, match="tensors of 7 rows"):
        task.fit([(x[:3], y)], optimizer, epochs=1, shards=2)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        task.fit([(x, y)], optimizer, epochs=1)


def test_two_ranks_under_torchrun_match_one_process(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, __file__, tmp_path], env=environment) as torchrun:
        try:
            assert torchrun.wait(timeout=120) == 0
        finally:
            torchrun.terminate()  # Unlike a kill, this lets it end its workers.
    model, values = plain(3)
    for rank in range(2):
        state, found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(state, model.state_dict())
        assert found == pytest.approx({name: values[name] for name in ("loss", "accuracy")})
    epochs = [row["epoch"] for row in oo.read_log(tmp_path / "run") if row["kind"] == "epoch"]
    assert epochs == [1, 2, 3]


def run_one_rank(folder):
    dist.init_process_group("gloo")
    rows = slice(4) if dist.get_rank() else slice(4, None)
    for epochs in (2, 3):
        task, optimizer, (x, y) = setup(log_dir=folder / "run")
        obs = task.fit([(x[rows], y[rows])], optimizer, oo.Accuracy(), epochs=epochs, shards=2)
    torch.save((task.model.state_dict(), obs.value()), folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_one_rank(Path(sys.argv[1]))


def test_a_stop_as_the_loader_ends_loses_no_step_of_the_scheduler(tmp_path):
    class Loader:
        def __iter__(self):
            yield torch.zeros(2, 4), torch.zeros(2).long()
            stopper.observers.request_stop("")

    for _ in range(2):
        model, stopper = nn.Linear(4, 3), oo.Observer()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        Tagger(model, log_dir=tmp_path).fit(
            Loader(), optimizer, stopper, epochs=2, scheduler=scheduler
        )
    assert scheduler.last_epoch == 2
