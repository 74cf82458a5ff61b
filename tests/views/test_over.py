"""Means over seeds, and values at the best step."""

import math
import statistics

import pytest

import olympus_obs as oo
from tests.views.readers import cells, records, strict_json
from tests.views.sample_runs import append, row, training, write_run

LOSSES = {0.1: [[0.9, 0.4, 0.8], [0.7, 0.6, 0.5], [0.3, 0.6]], 0.2: [[1.0, 0.9], [0.8, 0.7]]}


@pytest.fixture
def seeds(tmp_path):
    for lr, each in LOSSES.items():
        for seed, losses in enumerate(each):
            folder = tmp_path / f"lr{lr}-s{seed}"
            parameters = {"lr": lr, "seed": seed, "out_dir": str(folder), "data": "data/digits"}
            write_run(folder, training(losses), parameters=parameters)
    return tmp_path


@pytest.fixture
def over(cli):
    return lambda *more: records(cli("compare", *more, "--over", "seed", "--format", "csv").out)


@pytest.mark.parametrize(("which", "pick"), [("best", min), ("last", lambda losses: losses[-1])])
def test_mean_sample_deviation_and_count(over, seeds, which, pick):
    table = over(seeds, *["--last"] * (which == "last"))
    for line, (lr, each) in zip(table, LOSSES.items(), strict=True):
        values = list(map(pick, each))
        found = [float(line[f"{which} validation_loss {n}"]) for n in ("mean", "std", "count")]
        assert found == pytest.approx(
            [statistics.mean(values), statistics.stdev(values), len(each)]
        )
        assert float(line["lr"]) == lr


def test_people_see_unequal_lengths_and_how_many_runs_have_a_value(cli, seeds):
    append(seeds / "lr0.1-s0", [row("result", 150, 3, test_score=2.0)])
    outcome = cli("compare", seeds, "--over", "seed", "--keys", "validation_loss", "test_score")
    first = cells(outcome.out)[2]
    assert first[:5] == ["0.1", "3", "complete", "0.4000 ± 0.1000", "2.000 (n=1)"]
    assert first[5:7] == ["2 to 3", "100 to 150"]
    assert outcome.err == ""


def test_json_names_the_runs_behind_each_mean(cli, seeds):
    _, group = strict_json(cli("compare", seeds, "--over", "seed", "--format", "json").out)
    assert [run["name"] for run in group["runs"]] == ["lr0.2-s0", "lr0.2-s1"]
    expected = {"mean": 0.8, "std": statistics.stdev([0.9, 0.7]), "count": 2}
    assert group["best"]["validation_loss"] == pytest.approx(expected)


def test_a_seed_that_diverged_is_not_dropped(over, seeds):
    write_run(
        seeds / "x", training([math.nan]), parameters={"lr": 0.2, "seed": 9, "data": "data/digits"}
    )
    line = over(seeds)[1]
    assert (line["best validation_loss mean"], line["best validation_loss count"]) == ("nan", "3")


@pytest.mark.parametrize(
    ("name", "values", "counts"),
    [
        ("checkpoint", ["/x/1.pt", "/x/2.pt", "/x/3.pt", "/x/4.pt"], "4"),
        ("run_name", ["calm", "brave", "red", "wild"], "4"),
        ("data_dir", ["data/a", "data/a", "data/b", "data/b"], "22"),
        ("model", ["org/a", "org/a", "org/b", "org/b"], "22"),
        ("activation", ["relu", "gelu", "tanh", "silu"], "1111"),
    ],
)
def test_paths_keep_runs_apart_only_if_they_are_settings(over, tmp_path, name, values, counts):
    for seed, value in enumerate(values):
        write_run(tmp_path / str(seed), [], parameters={"seed": seed, name: value})
    assert "".join(line["runs"] for line in over(tmp_path)) == counts


def test_two_models_with_one_seed_each_are_not_averaged(cli, tmp_path):
    for name in ("bert", "gpt"):
        write_run(tmp_path / name, [], parameters={"seed": 0, "model_name": f"org/{name}"})
    outcome = cli("compare", tmp_path, "--over", "seed")
    assert [line[:2] for line in cells(outcome.out)[2:]] == [["org/bert", "1"], ["org/gpt", "1"]]
    assert "They differ in: model_name." in outcome.err


def test_a_data_folder_that_is_named_like_the_run_is_a_setting(over, tmp_path):
    for name in ("cifar", "mnist"):
        write_run(tmp_path / name, [], parameters={"seed": 0, "data_dir": f"data/{name}"})
    assert [line["data_dir"] for line in over(tmp_path)] == ["data/cifar", "data/mnist"]


def test_a_seed_that_ran_twice_is_told(cli, runs):
    write_run(runs / "c", [], parameters={"optimizer": {"name": "sgd", "lr": 0.1}, "seed": 7})
    assert "a and c have the same seed" in cli("compare", runs, "--over", "seed").err


@pytest.mark.parametrize("command", ["compare", "plot"])
def test_an_unknown_parameter_lists_those_that_exist(refusal, seeds, command):
    assert "Available: seed, lr, out_dir, data." in refusal(command, seeds, "--over", "sed")


def test_at_best_takes_the_values_of_that_step(cli, over, refusal, seeds):
    append(seeds / "lr0.1-s0", [row("result", 150, 3, test_score=2.0)])
    options = ["--at-best", "validation_loss", "--keys", "loss", "test_score"]
    table = records(cli("compare", seeds, *options, "--format", "csv").out)
    epochs = [losses.index(min(losses)) + 1 for each in LOSSES.values() for losses in each]
    assert [(int(line["epoch"]), float(line["loss"])) for line in table] == [
        (epoch, 1 / epoch) for epoch in epochs
    ]
    assert [line["test_score (measured once)"] for line in table] == ["2.0", "", "", "", ""]
    assert float(over(seeds, *options)[0]["loss mean"]) == pytest.approx((1 / 2 + 1 / 3 + 1) / 3)
    assert "These have one: " in refusal("compare", seeds, "--at-best", "lr")


@pytest.mark.parametrize(("mode", "score", "step"), [("min", "1.0", "20"), ("max", "3.0", "10")])
def test_mode_gives_a_published_value_a_best(cli, refusal, tmp_path, mode, score, step):
    write_run(tmp_path, [row("result", s, score=v) for s, v in ((10, 3.0), (20, 1.0), (30, 2.0))])
    assert "add --mode min or max" in refusal("compare", tmp_path, "--at-best", "score")
    assert "Give --at-best" in refusal("compare", tmp_path, "--mode", mode)
    out = cli("compare", tmp_path, "--at-best", "score", "--mode", mode, "--format", "csv").out
    assert [(line["best score"], line["global_step"]) for line in records(out)] == [(score, step)]


def test_the_plot_of_a_mean_breaks_where_a_run_ends_and_says_so(cli, seeds):
    pytest.importorskip("plotext")
    figure = oo.plot_runs(seeds, keys="validation_loss", over="seed")
    first, _, tail = (line.get_xydata().ravel().tolist() for line in figure.axes[0].lines)
    assert first == pytest.approx([50, 1.9 / 3, 100, 1.6 / 3])
    assert tail == pytest.approx([100, 0.5, 150, 0.65])
    assert [text.get_text() for text in figure.axes[0].texts] == ["n=2"]
    assert [t.get_text() for t in figure.legends[0].get_texts()] == ["lr=0.1 (n=3)", "lr=0.2 (n=2)"]
    top = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(1.9 / 3 + statistics.stdev([0.9, 0.7, 0.3]))
    out = cli("plot", seeds, "--over", "seed", "--keys", "validation_loss").out
    assert "lr=0.1 (n=3) goes on with n=2 until step 150" in out


def test_the_terminal_says_in_which_panel_fewer_runs_go_on(cli, seeds):
    pytest.importorskip("plotext")
    append(seeds / "lr0.2-s0", [row("result", 100, 2, score=1.0), row("result", 110, 2, score=2.0)])
    append(seeds / "lr0.2-s1", [row("result", 100, 2, score=1.0)])
    lines = cli("plot", seeds, "--over", "seed", "--keys", "loss", "score").out.splitlines()
    assert "loss: lr=0.1 (n=3) goes on with n=2 until step 150" in lines
    assert "score: lr=0.2 (n=2) goes on with n=1 until step 110" in lines


def test_a_rate_that_was_edited_in_the_script_is_a_setting(cli, over, tmp_path):
    for seed, lr in enumerate([0.1, 0.1, 0.5, 0.5]):
        optimizers = {"SGD": {"lr": lr, "momentum": 0.9}}
        rows = training([lr + seed])
        write_run(tmp_path / str(seed), rows, parameters={"seed": seed}, optimizers=optimizers)
    means = [(line["SGD.lr"], float(line["best validation_loss mean"])) for line in over(tmp_path)]
    assert means == [("0.1", pytest.approx(0.6)), ("0.5", pytest.approx(3.0))]
    table = records(cli("compare", tmp_path, "--format", "csv").out)
    assert [line["SGD.lr"] for line in table] == ["0.1", "0.1", "0.5", "0.5"]
    merged = cli("compare", tmp_path, "--over", "seed", "SGD.lr", "--format", "csv")
    assert [line["runs"] for line in records(merged.out)] == ["4"]


def test_a_rate_that_a_parameter_holds_is_no_second_setting(cli, tmp_path):
    for lr in (0.1, 0.5):
        info = {"parameters": {"lr": lr}, "optimizers": {"SGD": {"lr": lr}}}
        write_run(tmp_path / str(lr), training([lr]), **info)
    assert "SGD" not in cli("compare", tmp_path).out + cli("compare", tmp_path, "--over", "lr").out


@pytest.mark.parametrize(("digests", "is_said"), [("aab", True), ("aaa", False), ("abc", False)])
def test_a_mean_over_edited_source_says_so(cli, tmp_path, digests, is_said):
    for seed, digest in enumerate(digests):
        source = {"files": {"train.py": {"digest": digest}}}
        write_run(tmp_path / f"s{seed}", training([1]), parameters={"seed": seed}, source=source)
    said = cli("compare", tmp_path, "--over", "seed").err
    assert ("s1 and s2 ran different source" in said) == is_said
