"""A test set is measured on the best weights, and leaves no trace on the run."""

import csv
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import olympus_obs as oo
from olympus_obs.cli.main import main
from tests.jobs import Job, Noisy
from tests.support import untimed_log

TEST = DataLoader(Noisy(11, 0), 4)


def trained(directory, epochs, *more):
    job = Job()
    job.optimizer.param_groups[0]["lr"] = 2.0  # So that the best weights are not the last.
    validation = oo.Validation(
        DataLoader(Noisy(10, 0), 4), oo.Accuracy(window="global"), loss_fn=F.cross_entropy
    )
    checkpointer = oo.Checkpointer(directory, job.objects(), monitor="validation_loss")
    obs = oo.ObserverList(validation, oo.Logger(directory), checkpointer, *more, task=job.model)
    job.train(obs, epochs)
    return job, obs, checkpointer


def measured(run, *args):
    return run[2].test(TEST, *args)


def test_it_equals_plain_torch_and_is_logged_once_however_often_the_script_runs(tmp_path):
    for _ in range(2):
        job, obs, checkpointer = trained(tmp_path, 3)
        weights, values = job.weights(), obs.value()
        found = checkpointer.test(TEST)
        assert (job.weights(), obs.value()) == (weights, values | found)
        assert obs["Validation"].metrics.value().items() <= values.items()
    checkpointer.load_best()
    x, y = next(iter(DataLoader(TEST.dataset, 11)))
    logits = job.model.eval()(x)
    loss, accuracy = F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).sum().item() / 11
    assert job.weights() != weights
    assert found == pytest.approx({"test_loss": loss, "test_accuracy": accuracy})
    assert [r["test_loss"] for r in oo.read_log(tmp_path) if "test_loss" in r] == [
        found["test_loss"]
    ]


def test_more_epochs_go_on_as_if_there_had_been_no_test(tmp_path):
    whole = trained(tmp_path / "whole", 4)[0].weights()
    measured(trained(tmp_path / "resumed", 2))
    assert trained(tmp_path / "resumed", 4)[0].weights() == whole
    assert untimed_log(tmp_path / "resumed") == untimed_log(tmp_path / "whole")
    job, obs, checkpointer = trained(tmp_path / "at once", 2)
    checkpointer.test(DataLoader(Noisy(11), 4, shuffle=True))
    job.train(obs, 4)
    assert job.weights() == whole


def test_a_run_that_was_cut_short_is_not_tested(tmp_path):
    assert measured(trained(tmp_path, 3, oo.TimeLimit(1e-9))) == {}


def test_mistakes_are_named(tmp_path):
    checkpointer = oo.Checkpointer(tmp_path / "a", {"model": torch.nn.Linear(1, 1)})
    with pytest.raises(RuntimeError, match="after the loop"):
        checkpointer.test(TEST)
    obs = oo.ObserverList(checkpointer)
    list(obs.epochs(1))
    with pytest.raises(ValueError, match="list has none"):
        checkpointer.test(TEST)
    with pytest.raises(ValueError, match="name that no Validation has"):
        measured(trained(tmp_path / "b", 1), "validation")


def test_the_views_give_its_spread_over_seeds(tmp_path, capsys):
    losses = []
    for seed in range(2):
        job = Job(seed=seed)
        loader = DataLoader(Noisy(10, 0), 4, num_workers=1, persistent_workers=True)
        folder = tmp_path / str(seed)
        checkpointer = oo.Checkpointer(folder, job.objects(), monitor="validation_loss")
        observers = oo.Validation(loader, loss_fn=F.cross_entropy), oo.Logger(folder), checkpointer
        job.train(obs := oo.ObserverList(*observers, task=job.model, parameters={"seed": seed}), 1)
        losses.append(checkpointer.test(TEST)["test_loss"])
        assert obs.run.status == "complete"
    capsys.readouterr()
    main(["compare", str(tmp_path), "--over", "seed", "--format", "csv"])
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    found = [float(cell) for key, cell in row.items() if "test_loss" in key]
    assert found[:2] == pytest.approx([statistics.mean(losses), statistics.stdev(losses)])
