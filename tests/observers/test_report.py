import sys

import pytest
import torch

import olympus_obs as oo
from olympus_obs.cli.main import main
from tests.views.readers import Page, cells


def report_of(obs):
    printed = []
    obs.report(print_fun=printed.append)
    (text,) = printed
    return text


def test_it_prints_every_kind_of_value_and_returns_them():
    obs = oo.ObserverList(oo.Loss(), oo.Recall(2, None), oo.ConfusionMatrix(2))
    for _ in obs.steps(1):
        obs.record(loss=1 / 3, predictions=torch.tensor([0, 1, 1]), targets=torch.tensor([0, 1, 0]))
    obs.publish(load_time=3725.0, note="\x1b[31m<b>", count=1234567)
    assert obs.report(print_fun=len) == obs.report(pprint=False) == obs.value()
    assert [cells(table) for table in report_of(obs).split("\n\n")[1:]] == [
        cells(table)
        for table in (
            """metric     train (all batches)  published
            ---------  -------------------  ---------
            loss       0.3333
            load_time            1:02:05
            count              1,234,567""",
            """class  recall
            -----  ------
            0      0.5000
            1       1.000""",
            """confusion_matrix  0  1
            ----------------  -  -
            0                 1  1
            1                 0  1""",
            "note  \\x1b[31m<b>",
        )
    ]
    assert "&lt;b&gt;" in obs._repr_html_()
    assert "<b>" not in obs._repr_html_()


def train(folder, epochs):
    def validation(name, losses):
        def step(batch):
            return {"loss": losses[obs.clock.current_epoch - 1]}

        return oo.Validation([torch.zeros(2)], oo.Loss(), step=step, name=name)

    obs = oo.ObserverList(
        oo.Loss(),
        oo.Speed(),
        validation("validation", [0.9, 0.4, 0.8]),
        validation("shifted", [3.0, 2.0, 1.0]),
        oo.Logger(folder, interval=1),
        oo.Checkpointer(folder, objects={}, monitor="validation_loss"),
    )
    for epoch in obs.epochs(epochs):
        for _ in obs.batches([torch.zeros(4)] * 2):
            obs.record(loss=1 / epoch)
            lines = cells(report_of(obs))
        assert any(line[0] == "time left" for line in lines)
    return obs


def test_the_list_the_notebook_and_show_agree_after_a_resume(tmp_path, capsys):
    train(tmp_path, 2)
    obs = train(tmp_path, 3)
    live = cells(report_of(obs))
    main(["show", str(tmp_path)])
    shown = cells(capsys.readouterr().out)
    notebook = [line for table in Page(obs._repr_html_()).tables for line in table]
    for lines in (live, shown, notebook):
        assert ["metric", "train (epoch 3)", "validation", "shifted", "best", "where"] in lines
        assert [
            "loss",
            "0.3333",
            "0.8000",
            "1.000",
            "0.4000",
            "validation, epoch 2, step 4",
        ] in lines
        facts = dict(line for line in lines if len(line) == 2)
        assert facts["trained"].startswith("3 epochs, 6 steps, 24 samples in ")
        assert facts["resumed"].startswith("at step 4")
        assert (facts["status"], facts["folder"]) == ("complete", str(tmp_path))
        assert not {"time left", "eta"} & {line[0] for line in lines}


@pytest.mark.parametrize(
    ("last_step", "stopped", "start", "end"),
    [
        (1, False, "1 step,", "; epoch 1 is unfinished"),
        (13, False, "3 epochs, 13 steps,", "; epoch 4 is unfinished"),
        (14, True, "3 epochs, 14 steps,", "; epoch 4 is unfinished"),
        (20, False, "5 epochs, 20 steps,", "s"),
    ],
)
def test_only_finished_epochs_count_as_trained(tmp_path, capsys, last_step, stopped, start, end):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, interval=1))
    for step in range(last_step):
        obs.end_batch(step % 4, torch.zeros(2), {"loss": 1.0})
        if step % 4 == 3:
            obs.end_epoch(step // 4 + 1)
    if stopped:
        obs.request_stop("enough")
        obs.end_train()
    main(["show", str(tmp_path)])
    for text in (report_of(obs), capsys.readouterr().out):
        (trained,) = (line[1] for line in cells(text) if line[0] == "trained")
        assert trained.startswith(start)
        assert trained.endswith(end)
    obs.end_train()


def test_show_counts_the_epochs_that_got_no_row(tmp_path, capsys):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path).every(epoch=2))
    for _ in obs.epochs(3):
        obs.record(loss=1.0)
    main(["show", str(tmp_path)])
    assert "trained  3 epochs" in capsys.readouterr().out


def test_a_resume_that_had_nothing_to_train_is_not_listed(tmp_path):
    for epochs in (2, 3, 3):
        lines = cells(report_of(train(tmp_path, epochs)))
    assert [line[1].split(",")[0] for line in lines if line[0] == "resumed"] == ["at step 4"]


def test_the_best_checkpoint_is_the_checkpointers_file(tmp_path, capsys):
    train(tmp_path, 2)
    live = cells(report_of(train(tmp_path, 3)))
    main(["show", str(tmp_path)])
    for lines in (live, cells(capsys.readouterr().out)):
        (path,) = [line[1] for line in lines if line[0] == "best checkpoint"]
        assert [path] == [str(file) for file in tmp_path.glob("checkpoints/*epoch2-*.pt")]


def test_a_metric_that_only_training_has_gets_the_best_of_its_own_log(tmp_path):
    def run(losses):
        obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path))
        for epoch in obs.epochs(3):
            for _ in obs.batches([0, 1]):
                obs.record(loss=losses[epoch - 1])
        return obs

    first = run([0.75, 0.25, 0.5])
    assert ["loss", "0.5000", "0.2500", "epoch 2, step 4"] in cells(report_of(first))
    second = run([0.125, 1.0, 2.0])
    assert ["loss", "0.5000"] in cells(report_of(first))
    assert ["loss", "2.000", "0.1250", "epoch 1, step 2"] in cells(report_of(second))
    (tmp_path / "metrics.jsonl").write_text("damaged\n")
    assert ["loss", "2.000"] in cells(report_of(second))


def test_it_says_why_the_run_stopped_and_fits_a_terminal(monkeypatch):
    obs = oo.ObserverList(oo.Loss())
    for _ in obs.steps(5):
        obs.record(loss=1.0)
        obs.request_stop("enough " * 20)
    assert ["reason", ("enough " * 20).strip()] in cells(report_of(obs))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "50")
    assert max(map(len, report_of(obs).splitlines())) <= 50
    assert report_of(obs).count("enough") == 20


def live_and_shown(obs, folder, capsys):
    main(["show", str(folder)])
    return cells(report_of(obs)), cells(capsys.readouterr().out)


def test_the_speed_is_that_of_the_whole_run(tmp_path, capsys):
    now = 0.0
    obs = oo.ObserverList(oo.Speed(), oo.Logger(tmp_path), timer=lambda: now)
    for epoch in obs.epochs(2):
        for _ in obs.batches([torch.zeros(8)] * 5):
            now += 0.7 if epoch == 1 else 0.1
            obs.record(loss=1.0)
    for lines in live_and_shown(obs, tmp_path, capsys):
        assert ["speed", "20 samples/s, 400 ms a step, 2 s an epoch, over the whole run"] in lines
        assert ["batches", "100 ms each, 0% of it waiting for data (epoch 2)"] in lines


def test_a_run_without_epochs_shows_its_last_logged_loss(tmp_path, capsys):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path))
    for number, _ in enumerate(obs.steps(40)):
        obs.record(loss=5.0 if number < 30 else 0.25)
    for lines in live_and_shown(obs, tmp_path, capsys):
        assert ["metric", "train (steps 31-40)", "best", "where"] in lines
        assert ["loss", "0.2500", "0.2500", "step 40"] in lines


def test_the_train_column_says_that_its_epoch_is_unfinished():
    obs = oo.ObserverList(oo.Loss())
    obs.end_batch(0, torch.zeros(2), {"loss": 1.0})
    assert ["metric", "train (epoch 1 so far)"] in cells(report_of(obs))
    obs.end_train()


def test_the_scripts_own_numbers_have_a_best_by_their_words(tmp_path, capsys):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path))
    for epoch in obs.epochs(3):
        obs.record(loss=1.0)
        obs.publish(script_val_loss=abs(epoch - 2) + 0.5, script_acc=9.0 / epoch, script_x_time=2.0)
    for lines in live_and_shown(obs, tmp_path, capsys):
        assert ["script_val_loss", "1.500", "0.5000", "epoch 2, step 2"] in lines
        assert ["script_acc", "3.000", "9.000", "epoch 1, step 1"] in lines
        assert ["script_x_time", "2.000"] in lines


def test_a_users_annotation_may_have_a_name_that_views_read(tmp_path, capsys):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path))
    for _ in obs.steps(1):
        obs.record(loss=1.0)
    obs.annotate(time="noon", classes=10, rerun=True)
    for lines in live_and_shown(obs, tmp_path, capsys):
        assert ["status", "complete"] in lines
