import csv
import math

import pytest

import olympus_obs as oo
from tests.views.readers import cells, records, strict_json
from tests.views.sample_runs import describe, row, write_run


@pytest.fixture
def compare(cli):
    return lambda *arguments: records(cli("compare", *arguments, "--format", "csv").out)


def test_only_the_parameters_that_differ_are_shown(cli, runs):
    header, _, a, b = cells(cli("compare", runs / "a", runs / "b").out)
    assert header[:4] == ["run", "status", "optimizer.lr", "best loss"]
    assert (a[:3], b[:3]) == (["a", "complete", "0.1"], ["b", "complete", "3e-05"])


@pytest.mark.parametrize(
    ("rates", "shown"),
    [
        ([0.1 + 0.2, 1 / 3], ["0.3", "0.3333"]),
        ([1 / 3, 1 / 3 + 1e-5], ["0.33333", "0.33334"]),
        ([0.9, 0.99995], ["0.9", "0.99995"]),
    ],
)
def test_parameters_are_rounded_for_people_but_still_differ(cli, compare, tmp_path, rates, shown):
    for name, rate in enumerate(rates):
        write_run(tmp_path / str(name), [], parameters={"lr": rate})
    assert [line[2] for line in cells(cli("compare", tmp_path).out)[2:]] == shown
    assert [float(each["lr"]) for each in compare(tmp_path)] == rates


def test_the_value_sorted_by_comes_first(compare, runs):
    assert list(compare(runs, "--sort", "validation_loss")[0])[3] == "best validation_loss"


def test_missing_null_true_and_one_all_differ(compare, tmp_path):
    for name, parameters in enumerate([{"x": 1, "y": None}, {"x": True}]):
        write_run(tmp_path / str(name), [], parameters=parameters)
    assert [(each["x"], each["y"]) for each in compare(tmp_path)] == [("1", "null"), ("true", "")]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("--sort validation_loss", "ab"),
        ("--sort validation_accuracy", "ab"),
        ("--sort validation_loss --last", "ba"),
        ("--sort validation_loss --reverse", "ba"),
        ("--sort validation_loss --last --keys loss", "ba"),
        ("--sort optimizer.lr", "ba"),
        ("--sort run --reverse", "ba"),
    ],
)
def test_sorting(compare, runs, options, order):
    assert [each["run"] for each in compare(runs, *options.split())] == list(order)


@pytest.mark.parametrize(("options", "order"), [([], ["3", "2"]), (["--reverse"], ["2", "3"])])
def test_nan_and_gaps_sort_last_either_way(compare, tmp_path, options, order):
    for name, values in enumerate([{"x": math.nan}, {}, {"x": 10}, {"x": 9}]):
        write_run(tmp_path / str(name), [row("epoch", 1, 1, **values)])
    found = [each["run"] for each in compare(tmp_path, "--sort", "x", *options)]
    assert found == [*order, "0", "1"]


def test_one_runs_best_is_never_set_beside_anothers_last(compare, runs):
    assert [each["best validation_loss"] for each in compare(runs)] == ["0.4", "0.5"]
    describe(runs / "b", modes={})
    assert [each["last validation_loss"] for each in compare(runs)] == ["0.8", "0.5"]


def test_json_has_best_and_last(cli, runs):
    a, b = strict_json(cli("compare", runs, "--keys", "validation_loss", "--format", "json").out)
    assert (a["best"], a["last"]) == ({"validation_loss": 0.4}, {"validation_loss": 0.8})
    assert (b["run"], b["parameters"]) == ("b", {"optimizer.lr": 0.00003})


def test_a_diverged_run_shows_its_nan_and_each_run_its_last_step(cli, tmp_path):
    for name, loss in (("a", 1.0), ("b", math.nan)):
        obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path / name))
        for _ in obs.steps(25):
            obs.record(loss=loss)
    rows = csv.DictReader(cli("compare", tmp_path, "--format", "csv").out.splitlines())
    assert [(r["best loss"], r["global_step"]) for r in rows] == [("1.0", "25"), ("nan", "25")]


def test_names_sort_as_they_count(compare, tmp_path):
    for name in ("run10", "run2"):
        write_run(tmp_path / name, [])
    assert [each["run"] for each in compare(tmp_path, "--sort", "run")] == ["run2", "run10"]


@pytest.fixture
def tested(tmp_path):
    """Three seeds that are best in their first epoch of two, and are tested at the end."""
    for seed, score in enumerate([0.5, 0.625, 0.75]):
        rows = [
            row("result", 10, 1, validation_loss=0.25, script_acc=80.0),
            row("result", 20, 2, validation_loss=0.5, script_acc=90.0, twice=1.0),
            row("result", 21, 2, test_accuracy=score, twice=2.0),
        ]
        write_run(tmp_path / f"seed{seed}", rows, parameters={"seed": seed})
    return tmp_path


def test_at_best_keeps_only_what_was_measured_once_from_other_steps(compare, tested):
    first = compare(tested, "--at-best", "validation_loss")[0]
    assert first["test_accuracy (measured once)"] == "0.5"
    assert (first["script_acc"], first["global_step"]) == ("80.0", "10")
    assert not [header for header in first if "twice" in header]
    assert compare(tested, "--at-best", "script_acc")[0]["validation_loss"] == "0.5"


def test_a_final_test_has_its_spread_over_seeds(cli, tested):
    over = cli("compare", tested, "--at-best", "validation_loss", "--over", "seed").out
    for text in (over, cli("show", tested).out):
        assert "0.6250 ± 0.1250" in cells(text)[-1]
