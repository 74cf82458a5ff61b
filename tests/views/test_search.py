import math
import random
import shutil

import pytest

import olympus_obs as oo
from olympus_obs.runs.finding import load_runs
from olympus_obs.runs.sweeps import Dimension, SweepInfo, write_sweep
from olympus_obs.runs.trials import write_trial
from olympus_obs.views.search import importances, scores_of
from tests.views.readers import Page, records
from tests.views.sample_runs import row, write_run

#: The rate, the status and the scores of each trial. The last one died before it logged.
TRIALS = [
    (0.001, "complete", [0.5, 0.625]),
    (0.002, "pruned", [0.25]),
    (0.004, "failed", [0.9375]),
    (0.003, "complete", [0.875, 0.75]),
    (0.005, "failed", []),
]


def enter(folder, uid, parameters, status, scores):
    best, last = max(scores, default=None), scores[-1] if scores else None
    common = {"duration": 1.0, "began": uid, "monitor": "score", "mode": "max"}
    facts = {"uid": uid, "parameters": parameters, "status": status, "best": best, "last": last}
    write_trial(folder, common | facts)


@pytest.fixture
def swept(tmp_path):
    for uid, (lr, status, scores) in enumerate(TRIALS, 1):
        enter(tmp_path, uid, {"lr": lr}, status, scores)
        if rows := [row("result", n, n, score=score) for n, score in enumerate(scores, 1)]:
            parameters = {"lr": lr, "out": f"{tmp_path}/trial-{uid}/model.pt"}
            write_run(tmp_path / f"trial-{uid}", rows, parameters=parameters)
    space = {"lr": Dimension(low=0.001, high=0.005, log=True)}
    write_sweep(tmp_path, SweepInfo(["train.py"], space, "search", 5, "score", "max"))
    return tmp_path


def test_trials_are_ranked_by_the_objective_with_failed_ones_last(cli, swept):
    table = records(cli("show", swept, "--format", "csv").out)
    assert [list(line.values())[:4] for line in table] == [
        ["trial-4", "complete", "0.003", "0.875"],
        ["trial-1", "complete", "0.001", "0.625"],
        ["trial-2", "pruned", "0.002", "0.25"],
        ["trial-3", "failed", "0.004", "0.9375"],
        ["trial-5", "failed", "0.005", ""],
    ]
    assert table[-1]["global_step"] == ""
    (swept / "trial-5").mkdir()
    assert cli("compare", *sorted(swept.glob("trial-*"))).out == cli("compare", swept).out
    assert "failed" in cli("show", swept / "trial-5").out
    assert "trial-4: complete" in cli("watch", swept / "trial-4").err
    assert "trial-2: pruned" in cli("watch", swept / "trial-2").err


@pytest.mark.parametrize("logs", [True, False])
def test_a_trial_table_looks_like_a_sweep(cli, tmp_path, logs):
    table = oo.TrialTable("score", "max", tmp_path)
    for uid, (lr, _, scores) in enumerate(TRIALS[:2], 1):
        obs = oo.ObserverList(table, *[oo.Logger(tmp_path)] * logs)
        obs.new_trial({"lr": lr}, uid)
        for epoch in obs.epochs(len(scores)):
            obs.record(loss=1.0)
            obs.publish(score=scores[epoch - 1] + uid)
    found = records(cli("compare", tmp_path, "--format", "csv").out)
    assert [list(line.items())[:4] for line in found] == [
        [("run", f"trial-{n}"), ("status", "complete"), ("lr", lr), ("best score", best)]
        for n, lr, best in ((2, "0.002", "2.25"), (1, "0.001", "1.625"))
    ]


def test_an_axis_is_logarithmic_as_it_was_sampled_or_else_as_it_looks(swept, tmp_path_factory):
    assert scores_of(load_runs([swept])).is_log == {"lr": True}
    shutil.rmtree(swept / "trials")
    assert scores_of(load_runs([swept], modes={"score": "max"})).is_log == {"lr": False}
    folder = tmp_path_factory.mktemp("table")
    for uid in range(4):
        enter(folder, uid, {"lr": 10.0**-uid, "width": 1 + 9 * uid}, "complete", [uid])
    assert scores_of(load_runs([folder])).is_log == {"lr": True, "width": False}


def test_the_pictures_hold_the_scores(swept, monkeypatch):
    figures = pytest.importorskip("olympus_obs.views.search_figures")
    monkeypatch.setattr(figures, "picture_of", lambda axes, title, caption: axes)
    against, progress = figures.search_pictures(scores_of(load_runs([swept])))
    assert against.get_xscale() == "log"
    assert [line.get_xydata().tolist() for line in against.lines] == [
        [[0.002, 0.25]],
        [[0.003, 0.875], [0.001, 0.625]],
        [[0.003, 0.875]],
    ]
    so_far = [[1, 0.625], [2, 0.625], [4, 0.875], [5, 0.875]]
    assert progress.lines[-1].get_xydata().tolist() == so_far


def test_the_page_sets_pruned_trials_apart(cli, swept):
    pytest.importorskip("matplotlib")
    cli("report", swept, "-o", swept / "page.html")
    texts = Page((swept / "page.html").read_text()).texts
    assert {"The search", "best so far", "1 pruned"} <= set(texts)
    assert "score against global step. Higher is better." in texts


def test_importances_find_the_parameter_that_matters():
    pytest.importorskip("optuna")
    draw = random.Random(0)
    trials = [
        {"lr": 10 ** draw.uniform(-5, 0), "idle": draw.random(), "kind": draw.choice(["a", None])}
        for _ in range(40)
    ]
    scores = [abs(math.log10(trial["lr"]) + 3) for trial in trials]
    shares = importances(trials, scores, "min", {"lr"})
    assert shares["lr"] > 0.7
    assert sum(shares.values()) == pytest.approx(1)
    assert importances(trials, [1.0] * 40, "min", ()) == {}


def test_a_diverged_trial_that_was_pruned_does_not_flatten_the_curves(swept):
    pytest.importorskip("matplotlib")
    write_run(swept / "trial-2", [row("result", 1, 1, score=-500.0)])
    low, high = oo.plot_runs(swept, keys="score").axes[0].get_ylim()
    assert -1 < low < 0.5 < 0.9375 < high


def test_runs_that_only_lie_below_a_folder_named_like_a_trial_keep_their_paths(cli, tmp_path):
    for name in "ab":
        write_run(tmp_path / "trial-x" / name, [], parameters={"data": f"trial-x/{name}.csv"})
    assert "trial-x/b.csv" in cli("compare", tmp_path).out
