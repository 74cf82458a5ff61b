import copy
import gc
import math
import subprocess
import sys
import weakref

import optuna
import pytest
import torch

import olympus_obs as oo
from tests.jobs import Killed
from tests.support import ENVIRONMENT, Recorder


def train(obs, losses):
    for epoch in obs.epochs(len(losses)):
        obs.record(loss=losses[epoch - 1])


def summary(table):
    return [(row["uid"], row["status"], row["best"], row["last"]) for row in table.rows]


@pytest.mark.parametrize("labelled", ["before", "before and ended", "after"])
def test_nothing_leaks_from_one_trial_into_the_next(labelled):
    table, recorder = oo.TrialTable("loss"), Recorder()
    obs = oo.ObserverList(
        oo.Loss(window="global"), oo.EarlyStopping("loss", patience=1), table, recorder
    )
    for uid, losses in (("a", [1, 3, 0]), ("b", [8, 6])):
        if labelled != "after":
            obs.new_trial({"uid": uid}, uid)
        train(obs, losses)
        if labelled == "after":
            obs.new_trial({"uid": uid}, uid)
        elif labelled == "before and ended":
            obs.end_trial()
    assert (obs.value(), obs.clock.epoch, obs.should_stop) == ({"loss": 7}, 2, False)
    assert summary(table) == [("a", "stopped", 1, 2), ("b", "complete", 7, 7)]
    assert recorder.named("new_trial") == recorder.named("end_trial") == [1, 2]


def test_a_state_that_an_observer_hands_out_uncopied_does_not_leak_either():
    class Seen(oo.Observer):
        frequency_new_batch = 1

        def __init__(self):
            self.steps = []

        def on_end_batch(self, task, step, input=None, context=None):
            self.steps.append(step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state_dict):
            self.steps = state_dict["steps"]

    obs = oo.ObserverList(seen := Seen())
    for uid in range(3):
        obs.new_trial({}, uid)
        obs.end_batch(uid)
        assert seen.steps == [uid]


def test_the_table_ranks_and_shows_the_parameters_that_differ(timer):
    table = oo.TrialTable("loss")
    for uid, lr, losses in ((1, 0.1, [3, 2, 4]), ("<b>\x1b", 0.01, [1]), (3, 1.0, [math.nan, "x"])):
        obs = oo.ObserverList(oo.Loss(), table, timer=timer)
        obs.new_trial({"optimizer": {"lr": lr}, "seed": 0}, uid)
        try:
            for epoch in obs.epochs(len(losses)):
                timer.advance(2)
                obs.record(loss=losses[epoch - 1] + 0.0)
        except TypeError:
            pass
    printed = []
    table.report(print_fun=printed.append)
    assert [" ".join(line.split()) for line in printed[0].splitlines() if "--" not in line] == [
        "trial optimizer.lr best loss last status duration",
        "<b>\\x1b 0.01000 1.000 1.000 complete 2 s",
        "1 0.1000 2.000 4.000 complete 6 s",
        "3 1.000 nan failed 4 s",
    ]
    assert table.best["parameters"] == {"optimizer": {"lr": 0.01}, "seed": 0}
    assert "<b>" not in table._repr_html_()


def test_each_uid_has_a_folder_of_its_own(tmp_path):
    uids = ["../up", "a/b", "a_b", "A_B", "", "x" * 500, "\x00é", 7]
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path / "s"), oo.Checkpointer(tmp_path / "s", {}))
    for number, uid in enumerate(uids):
        obs.new_trial({"n": number}, uid)
        train(obs, [number])
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    losses = [row["loss"] for path in tmp_path.glob("s/trial-*") for row in oo.read_log(path)]
    assert sorted(losses) == list(range(len(uids)))
    assert len(list(tmp_path.glob("s/trial-*/checkpoints/*.pt"))) == len(uids)


def test_with_a_logger_a_label_after_training_raises(tmp_path):
    obs = oo.ObserverList(oo.Logger(tmp_path))
    train(obs, [1])
    with pytest.raises(RuntimeError, match="before training"):
        obs.new_trial({}, "late")


def test_a_killed_search_goes_on_from_its_trial_and_step(tmp_path):
    trained = []

    def search(kill_at):
        table = oo.TrialTable("loss", directory=tmp_path)
        for uid in "abc":
            pruning = oo.TrialReporter(lambda step, value, uid=uid: uid == "a", "loss")
            obs = oo.ObserverList(oo.Loss(), table, pruning, oo.Checkpointer(tmp_path, {}))
            obs.new_trial({}, uid)
            for epoch in obs.epochs(3):
                if (uid, epoch) == kill_at:
                    raise Killed
                trained.append(f"{uid}{epoch}")
                obs.record(loss=epoch)

    with pytest.raises(Killed):
        search(("b", 3))
    search(None)
    assert trained == ["a1", "b1", "b2", "b3", "c1", "c2", "c3"]
    assert summary(oo.TrialTable("loss", directory=tmp_path)) == [
        ("a", "pruned", 1, 1),
        ("b", "complete", 1, 3),
        ("c", "complete", 1, 3),
    ]


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ("[]", "damaged"), ('{"version": 9}', "newer")]
)
def test_a_bad_file_of_the_table_is_named(tmp_path, text, message):
    (tmp_path / "trials").mkdir()
    (tmp_path / "trials/trial-a.json").write_text(text)
    with pytest.raises(ValueError, match=f"trial-a.json.*{message}"):
        oo.TrialTable("loss", directory=tmp_path).report()


def test_a_pruned_optuna_trial_reports_once_a_step_and_ends_cleanly(tmp_path):
    scores, recorder, table = (
        iter([5.0, 0.9, 0.7, 0.6]),
        Recorder(),
        oo.TrialTable("validation_loss"),
    )

    def objective(trial):
        validation = oo.Validation([0], step=lambda batch: {"loss": next(scores)})
        pruning = oo.OptunaPruning(trial, "validation_loss")
        obs = oo.ObserverList(validation, pruning, recorder, table, oo.Logger(tmp_path))
        obs.new_trial(trial.params, trial.number)
        obs.start_train()
        validation.run()
        train(obs, [1, 1, 1])
        return 0

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=0.8))
    study.optimize(objective, 1)
    (trial,) = study.trials
    assert (trial.state.name, trial.intermediate_values) == ("PRUNED", {1: 0.9, 2: 0.7})
    assert (recorder.named("end_train"), summary(table)) == ([2], [(0, "pruned", 0.7, 0.7)])
    rows = oo.read_log(tmp_path / "trial-0")
    assert [row["validation_loss"] for row in rows if row["kind"] == "result"] == [5, 0.9, 0.7]


WORKER = """
import optuna, olympus_obs as oo
from optuna.storages.journal import JournalFileBackend, JournalStorage

table = oo.TrialTable("loss", directory="search")

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    obs = oo.ObserverList(oo.Loss(), table, oo.OptunaPruning(trial, "loss"), oo.Logger("search"))
    obs.new_trial(trial.params, trial.number)
    for epoch in obs.epochs(3):
        obs.record(loss=trial.number % 2 + x / epoch)
    return obs.value()["loss"]

storage = JournalStorage(JournalFileBackend("journal.log"))
pruner = optuna.pruners.ThresholdPruner(upper=1)
optuna.load_study(study_name="s", storage=storage, pruner=pruner).optimize(objective, 10)
"""


def test_two_processes_fill_one_study_and_one_table(tmp_path):
    backend = optuna.storages.journal.JournalFileBackend(str(tmp_path / "journal.log"))
    study = optuna.create_study(study_name="s", storage=optuna.storages.JournalStorage(backend))
    command = [sys.executable, "-c", WORKER]
    workers = [subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT) for _ in range(2)]
    assert [worker.wait(120) for worker in workers] == [0, 0]
    table = oo.TrialTable("loss", directory=tmp_path / "search")
    rows = {
        row["uid"]: (row["status"].upper(), row["last"], row["parameters"]) for row in table.rows
    }
    assert rows == {t.number: (t.state.name, t.value, t.params) for t in study.trials}
    assert sorted(status for status, _, _ in rows.values()) == ["COMPLETE"] * 10 + ["PRUNED"] * 10
    assert table.best["uid"] == study.best_trial.number


def test_a_uid_that_comes_again_with_other_parameters_starts_afresh(tmp_path):
    def trial(loss):
        obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path), oo.Checkpointer(tmp_path, {}))
        obs.new_trial({"loss": loss, "schedule": object()}, 0)
        train(obs, [loss])
        return obs.value()["loss"]

    assert trial(1) == trial(1) == 1
    with pytest.warns(oo.ObserverWarning, match="other parameters"):
        assert trial(2) == 2
    assert [row["loss"] for row in oo.read_log(tmp_path / "trial-0/previous/1")] == [1]


def test_tables_of_two_values_share_a_directory(tmp_path):
    def tables():
        return [oo.TrialTable(name, "min", tmp_path) for name in ("a", "b")]

    obs = oo.ObserverList(*tables())
    obs.new_trial({}, 0)
    for _ in obs.epochs(1):
        obs.publish(a=1, b=2)
    assert [table.best["best"] for table in tables()] == [1, 2]


def test_a_study_with_several_objectives_is_refused_at_once():
    trial = optuna.create_study(directions=["minimize", "maximize"]).ask()
    with pytest.raises(ValueError, match="2 objectives"):
        oo.OptunaPruning(trial, "loss")


def test_a_started_list_with_a_table_is_copied_whole():
    obs = oo.ObserverList(oo.Loss(), oo.TrialTable("loss"))
    obs.new_trial({"lr": 0.1}, "a")
    obs.end_batch(1, None, {"loss": 1.0})
    twin = copy.deepcopy(obs)
    twin.end_batch(2, None, {"loss": 3.0})
    assert (obs.value()["loss"], twin.value()["loss"]) == (1, 2)


def test_a_search_that_is_run_again_keeps_the_earlier_trials(tmp_path):
    for lr, loss in ((0.1, 1.0), (0.2, 3.0), (0.2, 2.0)):
        obs = oo.ObserverList(oo.Loss(), oo.TrialTable("loss", directory=tmp_path))
        obs.new_trial({"lr": lr}, 0)
        train(obs, [loss])
    table = oo.TrialTable("loss", directory=tmp_path)
    assert [(row["parameters"]["lr"], row["best"]) for row in table.rows] == [(0.1, 1), (0.2, 2)]
    assert len(list(tmp_path.glob("trials/*.json"))) == 3


def test_the_folds_of_a_trial_report_one_after_another_even_across_a_resume(tmp_path):
    def folds(count):
        study = optuna.create_study()
        trial = study.ask()
        for fold in range(count):
            checkpointer = oo.Checkpointer(tmp_path / str(fold), {})
            obs = oo.ObserverList(oo.Loss(), oo.OptunaPruning(trial, "loss"), checkpointer)
            train(obs, [fold, fold + 0.5])
        return study.trials[0].intermediate_values

    assert [folds(2), folds(3)] == [{1: 0, 2: 0.5, 3: 1, 4: 1.5}, {5: 2, 6: 2.5}]


def test_the_table_keeps_no_model_and_prints_no_secret(capsys):
    table, model = oo.TrialTable("loss"), torch.nn.Linear(1, 1)
    for uid in "ab":
        obs = oo.ObserverList(oo.Loss(), table, task=model)
        obs.new_trial({"model": model, "api_key": f"{uid}Xk3madeUp9Qw7"}, uid)
        train(obs, [1])
    reference = weakref.ref(model)
    del model, obs
    gc.collect()
    assert (len(table.report()), reference()) == (2, None)
    assert "madeUp" not in capsys.readouterr().out


def test_the_best_trial_can_be_trained_again():
    def objective(trial):
        train(obs := oo.ObserverList(oo.Loss(), oo.OptunaPruning(trial, "loss")), [2, 1])
        return obs.value()["loss"]

    study = optuna.create_study()
    study.optimize(objective, 1)
    assert objective(study.best_trial) == 1
