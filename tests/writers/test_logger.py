import argparse
import contextlib
import csv
import dataclasses
import json
import math
import threading
from datetime import date
from http import HTTPMethod, HTTPStatus
from pathlib import Path

import pytest
import torch

import olympus_obs as oo
from olympus_obs.runs.info import mark_run, read_info
from olympus_obs.writers import logbook, writers
from tests.checkpoint.test_checkpointer import files_limited_to
from tests.support import pair, python, untimed


def train(obs, epochs=2, length=5):
    """The loss is the number of the batch in the whole run."""
    for _ in obs.epochs(epochs):
        for _ in obs.batches(range(length)):
            obs.record(loss=obs.clock.batches + 1, **pair([obs.clock.batch % 2], [1]))
    return obs


def logged(directory, *keys):
    rows = oo.read_log(directory)
    return [(r["kind"], r["global_step"], *(r.get(key) for key in keys or ["loss"])) for r in rows]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [(2, 1.5), (4, 3.5), (7, 6), (9, 8.5)]),
        ({"ignore_last": False}, [(2, 1.5), (4, 3.5), (5, 5), (7, 6.5), (9, 8.5), (10, 10)]),
        ({"by_epoch": False}, [(2, 1.5), (4, 3.5), (6, 5.5), (8, 7.5), (10, 9.5)]),
    ],
)
def test_step_rows_cover_their_interval_and_epoch_rows_their_epoch(tmp_path, options, steps):
    train(oo.ObserverList(oo.Logger(tmp_path, 2, **options), oo.Loss()))
    rows = logged(tmp_path)
    assert [row[1:] for row in rows if row[0] == "step"] == steps
    assert [row[1:] for row in rows if row[0] == "epoch"] == [(5, 3), (10, 8)]


def test_two_loggers_and_every(tmp_path):
    loggers = oo.Logger(tmp_path / "a", 2), oo.Logger(tmp_path / "b").every(global_step=3)
    train(oo.ObserverList(oo.Loss(), *loggers), 1, 6)
    assert [row[2] for row in logged(tmp_path / "a")] == [1.5, 3.5, 5.5, 3.5]
    assert [row[2] for row in logged(tmp_path / "b")] == [2, 5, 3.5]


def test_a_result_is_written_once_where_it_was_measured(tmp_path):
    validation = oo.Validation([0], step=lambda batch: {"loss": 7}).every(global_step=3)
    obs = oo.ObserverList(validation, oo.Logger(tmp_path, 2))
    obs.publish(before=1)
    train(obs, 1, 4).publish(test=0.5)
    assert logged(tmp_path, "before", "validation_loss", "test") == [
        ("result", 0, 1, None, None),
        ("step", 2, None, None, None),
        ("result", 3, None, 7, None),
        ("step", 4, None, None, None),
        ("epoch", 4, None, None, None),
        ("result", 4, None, 7, None),
        ("result", 4, None, None, 0.5),
    ]
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "complete"


def test_a_row_is_strict_json_and_on_disk_when_its_event_returns(tmp_path):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 1))
    obs.end_batch(1, None, {"loss": math.nan})
    obs.publish(low=-math.inf, epoch=9, nested={"a": 1}, device=torch.device("cpu"))
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert len([json.loads(line, parse_constant=pytest.fail) for line in lines]) == 2
    step, result = oo.read_log(tmp_path)
    assert math.isnan(step["loss"])
    own = {"low": -math.inf, "epoch_": 9, "nested_a": 1, "device": "cpu"}
    assert (
        untimed(result)
        == {"samples_seen": 1} | {"kind": "result", "global_step": 1, "epoch": 1} | own
    )


def test_rows_say_how_far_the_run_had_got(tmp_path, timer):
    obs = oo.ObserverList(oo.Logger(tmp_path, 2), timer=timer)
    for step in obs.steps(4):
        timer.advance(1.5)
        obs.record(batch_size=8, **({"tokens": 100} if step > 2 else {}))
    obs.publish(test=1)
    keys = "samples_seen", "tokens_seen", "elapsed_seconds"
    assert logged(tmp_path, *keys) == [
        ("step", 2, 16, None, 3),
        ("step", 4, 32, 200, 6),
        ("result", 4, 32, 200, 6),
    ]


def test_a_users_value_wins_over_a_count_of_ours(tmp_path):
    obs = oo.ObserverList(oo.Scalar("samples_seen"), oo.Logger(tmp_path, 1))
    obs.publish(elapsed_seconds=-1)
    obs.end_batch(1, None, {"samples_seen": 7})
    assert logged(tmp_path, "elapsed_seconds") == [("result", 0, -1), ("step", 1, None)]
    assert logged(tmp_path, "samples_seen")[1] == ("step", 1, 7)
    obs.publish(test=1)
    assert logged(tmp_path, "samples_seen")[2] == ("result", 1, None)
    info = json.loads((tmp_path / "run.json").read_text())
    assert info["own_values"] == ["samples_seen", "elapsed_seconds"]
    assert info["own_since"] == {"samples_seen": [1, 7], "elapsed_seconds": [0, -1]}


def test_what_json_cannot_hold_is_logged_as_text(tmp_path):
    values = {"path": Path("a"), "day": date(2020, 1, 2), "deep": [{"a": math.inf, 1: Path("b")}]}
    with oo.ObserverList(oo.Logger(tmp_path, writers=[oo.CSVWriter()])) as obs:
        obs.start_train()
        obs.publish(**values)
    expected = "a", "2020-01-02", [{"a": math.inf, "1": "b"}]
    assert logged(tmp_path, *values) == [("result", 0, *expected)]


def test_custom_keys(tmp_path):
    custom_keys = {
        "loss": [
            {"method_name": "max", "window_size": 3},
            {"method_name": "mean", "window_size": "global", "log_name": "all"},
            {"method_name": "min", "window_size": "epoch", "log_name": "least"},
        ],
        "accuracy": {"method_name": "mean", "window_size": 2, "log_name": "accuracy_2"},
    }
    train(
        oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.Logger(tmp_path, 5, custom_keys=custom_keys))
    )
    rows = logged(tmp_path, "loss", "all", "least", "accuracy", "accuracy_2")
    assert rows[::2] == [("step", 5, 5, 3, 1, 0.4, 0.5), ("step", 10, 10, 5.5, 6, 0.4, 0.5)]
    assert rows[1] == ("epoch", 5, 3, 3, 1, 0.4, 0.5)


@pytest.mark.parametrize(
    ("custom_keys", "message"),
    [
        ({"a": {"log_name": "x"}, "b": {"log_name": "x"}}, "repeat the log_name 'x'"),
        ({"loss": [{"method_name": "min"}, {"method_name": "max"}]}, "replace 'loss' twice"),
        ({"step_time": {"method_name": "max"}}, "replace a timing"),
        ({"loss": {"window_size": "epoch"}}, "by_epoch=True"),
        ({"loss": {"method_name": "average"}}, "no method"),
        ({"loss": {"window": 3}}, "window_size"),
    ],
)
def test_bad_custom_keys_are_refused_at_construction(tmp_path, custom_keys, message):
    with pytest.raises(ValueError, match=message):
        oo.Logger(tmp_path, by_epoch=False, custom_keys=custom_keys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"writers": oo.CSVWriter}, "writers lists objects"),
        ({"writers": "csv"}, "writers lists objects.*'csv'"),
        ({"custom_keys": ["loss"]}, "custom_keys is a dict"),
        ({"custom_keys": {"loss": {"method_name": ["min"]}}}, "method_name"),
        ({"custom_keys": {"loss": {"log_name": 5}}}, "log_name"),
        ({"interval": "10"}, "interval"),
        ({"by_epoch": "false"}, "by_epoch must be True or False"),
        ({"directory": None}, "directory"),
        ({"directory": "s3://b/run"}, "out_dir"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=f"Logger.*{message}"):
        oo.Logger(**{"directory": tmp_path} | options)


def test_text_lines(tmp_path, timer, capsys):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.25)
    logger = oo.Logger(tmp_path / "mine", 2, interval_exp_name=4, console=True)
    shown = oo.LearningRate(optimizer), oo.Speed(), oo.Memory(), oo.Loss()
    obs = oo.ObserverList(*shown, logger, timer=timer)
    for _ in obs.epochs(10):
        for _ in obs.batches(range(4)):
            timer.advance(5)
            obs.record(loss=1.5)
    lines = [line[21:] for line in (tmp_path / "mine/train.log").read_text().splitlines()]
    assert lines == capsys.readouterr().out.splitlines()
    assert lines.count("run mine") == 11
    assert lines[1].startswith("step    epoch 1/10 [2/4]  step 2  lr 0.2500")
    for part in ("eta 0:03:10", "step_time 5 s", "data_time 0 s", "peak_memory", "loss 1.500"):
        assert part in lines[1]


def test_the_csv_keeps_late_columns_and_text_stays_text(tmp_path):
    obs = train(oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 5, writers=[oo.CSVWriter()])), 1)
    obs.publish(**{"=name": "=SUM(A1)", "text": 'a,"b"\nc\x1b', "low": -1})
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert [line[:4] + line[6:] for line in csv.reader(file)] == [
            ["kind", "global_step", "epoch", "loss", "'=name", "text", "low"],
            ["step", "5", "1", "3.0", "", "", ""],
            ["epoch", "5", "1", "3.0", "", "", ""],
            ["result", "5", "1", "", "'=SUM(A1)", 'a,"b"\nc\x1b', "-1"],
        ]
    assert 'text a,"b"\\nc\\x1b' in (tmp_path / "train.log").read_text()


def test_a_fresh_run_keeps_the_old_logs_apart(tmp_path):
    for length in (3, 4):
        train(oo.ObserverList(oo.Loss(), oo.Logger(tmp_path)), 1, length)
    assert logged(tmp_path / "previous/1") == [("epoch", 3, 2)]
    assert logged(tmp_path) == [("epoch", 4, 2.5)]


def test_a_second_process_is_refused(tmp_path):
    # What a Logger does at its start, without the seconds that importing torch takes.
    script = "from olympus_obs.runs.folder import *; RunFolder.claim(Path('.'), None)"
    with oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 1)) as obs:
        obs.end_batch(1, None, {"loss": 1})
        refused = python("-c", script, cwd=tmp_path, check=False)
        assert "Another process is running" in refused.stderr
    assert "Another process" in python("-c", script, cwd=tmp_path, check=False).stderr
    assert logged(tmp_path) == [("step", 1, 1)]


def test_no_row_is_longer_than_its_readers_allow(tmp_path, monkeypatch):
    monkeypatch.setattr(logbook, "MAX_LINE_BYTES", 1000)
    obs = oo.ObserverList(oo.Logger(tmp_path))
    obs.start_train()
    with pytest.warns(oo.ObserverWarning, match="'counts' is left out"):
        obs.publish(counts=[1] * 600, story="a" * 950, note="a" * 500)
    assert logged(tmp_path, "counts", "story", "note") == [("result", 0, None, None, "a" * 500)]


def test_enums_among_the_parameters_are_logged_and_saved(tmp_path):
    parameters = {"status": HTTPStatus.OK, "method": HTTPMethod.GET}
    train(
        oo.ObserverList(oo.Logger(tmp_path), oo.Checkpointer(tmp_path, {}), parameters=parameters)
    )
    stored = json.loads((tmp_path / "run.json").read_text())["parameters"]
    assert stored == {"status": 200, "method": "GET"}


def test_a_full_disk_raises_names_the_file_and_leaves_whole_lines(tmp_path):
    obs = oo.ObserverList(oo.Scalar("loss", name="x" * 100), oo.Logger(tmp_path, 1))
    obs.start_train()  # It copies the source, which is larger than the limit.
    with files_limited_to(10_000) as limit, pytest.raises(OSError, match=str(tmp_path)):
        limit()
        train(obs, 90)
    assert all((tmp_path / n).read_text().endswith("\n") for n in ("metrics.jsonl", "train.log"))
    assert len(oo.read_log(tmp_path)) > 3


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.rstrip(),
    ],
)
def test_a_log_that_an_editor_saved_goes_on(tmp_path, edit):
    def build():
        return oo.ObserverList(oo.Loss(), oo.Logger(tmp_path), oo.Checkpointer(tmp_path, {}))

    train(build(), 2)
    (tmp_path / "metrics.jsonl").write_bytes(edit((tmp_path / "metrics.jsonl").read_bytes()))
    train(build(), 3)
    assert logged(tmp_path) == [("epoch", 5, 3), ("epoch", 10, 8), ("epoch", 15, 13)]


class Tracker:
    def __init__(self, on_row):
        self.on_row, self.steps = on_row, []

    def write(self, row):
        self.on_row(row)
        self.steps.append(row["global_step"])


def test_a_failing_tracker_costs_one_warning(tmp_path):
    tracker = Tracker(lambda row: 1 / (row["global_step"] not in (3, 4)))
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 1, writers=[tracker]))
    with pytest.warns(oo.ObserverWarning, match="Tracker failed.*ZeroDivisionError") as caught:
        for step in obs.steps(10):
            obs.record(loss=step)
    assert (len(caught), len(logged(tmp_path))) == (1, 10)
    assert tracker.steps == [1, 2, 5, 6, 7, 8, 9, 10]


def test_a_stuck_tracker_stalls_neither_training_nor_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "PATIENCE_SECONDS", 0.01)
    unstuck = threading.Event()
    tracker = Tracker(lambda row: unstuck.wait(60))
    with pytest.warns(oo.ObserverWarning, match="Tracker did not finish"):
        train(oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 1, writers=[tracker])))
    assert (tracker.steps, len(logged(tmp_path))) == ([], 12)
    unstuck.set()


def test_a_resume_that_finds_another_runs_log_says_so(tmp_path):
    state = train(oo.ObserverList(oo.Logger(tmp_path)), 1).state_dict()
    train(oo.ObserverList(oo.Logger(tmp_path)), 1)
    obs = oo.ObserverList(oo.Logger(tmp_path))
    obs.load_state_dict(state)
    with pytest.warns(oo.ObserverWarning, match="Another run has logged"):
        train(obs, 2)


@dataclasses.dataclass
class Options:
    lr: float = 0.1


@pytest.mark.parametrize("parameters", [Options(), argparse.Namespace(lr=0.1)])
def test_parameters_may_be_a_namespace_or_a_dataclass(tmp_path, parameters):
    train(oo.ObserverList(oo.Logger(tmp_path), parameters=parameters))
    assert json.loads((tmp_path / "run.json").read_text())["parameters"] == {"lr": 0.1}


UNENDED = """
import os, time, olympus_obs as oo
from olympus_obs.writers.writers import connect

class Slow(oo.Writer):
    def write(self, row):
        time.sleep(0.05)
        print(row["global_step"])

    def close(self, status):
        print(status)

if fails := os.fork():
    os.wait()
writer = connect(Slow())  # As a Logger does, without the seconds that importing torch takes.
for step in (1, 2, 3):
    writer.send("write", {"global_step": step})
assert not fails
"""


def test_writers_get_their_rows_when_the_process_ends_first():
    printed = python("-c", UNENDED, check=False).stdout
    assert printed.split() == ["1", "2", "3", "stopped", "1", "2", "3", "failed"]


def test_findings_are_stored_and_wound_back(tmp_path):
    def build():
        return oo.ObserverList(oo.Logger(tmp_path))

    def stored():
        return json.loads((tmp_path / "run.json").read_text())["findings"]

    findings = [{"code": "a", "message": f"m{step}", "global_step": step} for step in (2, 9)]
    obs = build()
    obs.start_train()
    obs.annotate(findings=findings[:1])
    assert stored() == findings[:1]
    state = train(obs, 1).state_dict()
    obs.annotate(findings=findings)
    assert stored() == findings
    obs = build()
    obs.load_state_dict(state)
    assert train(obs).run.annotations["folder"] == str(tmp_path)
    assert [resume["global_step"] for resume in obs.run.annotations["resumes"]] == [5]
    assert stored() == findings[:1]


def test_the_modes_of_an_observer_that_is_appended_later_are_stored(tmp_path):
    obs = oo.ObserverList(oo.Logger(tmp_path, 1))
    obs.end_batch(1)
    obs.append(oo.Loss())
    for step in (2, 3):
        obs.end_batch(step, None, {"loss": 1})
    assert json.loads((tmp_path / "run.json").read_text())["modes"] == {"loss": "min"}


def test_whatever_is_annotated_is_stored_also_after_the_end(tmp_path):
    obs = oo.ObserverList(oo.Logger(tmp_path))
    obs.annotate(early=Path("a"))
    for _ in obs.steps(1):
        obs.annotate(time={"data": 1.5}, _private=1, status="mine")
    obs.annotate(rerun={"verdict": "equal"}, origin={"set": ["lr=1"]})
    info = json.loads((tmp_path / "run.json").read_text())
    expected = {"early": "a", "time": {"data": 1.5}, "rerun": {"verdict": "equal"}}
    assert info.items() >= (expected | {"status": "complete"}).items()
    assert {"set", "python"} <= info["origin"].keys() and "_private" not in info


def test_no_secret_leaves_by_any_way(tmp_path, capsys):
    secret = "Hj5Wq8Zn2Kx7Vb4Lm9Tc"  # Made up.

    class Failing:
        def open(self, directory, info, kept_rows):
            print(info)

        def write(self, row):
            print(row)
            raise OSError(f"refused {secret}")

    logger = oo.Logger(tmp_path, console=True, writers=[oo.CSVWriter(), Failing()])
    obs = oo.ObserverList(logger, parameters={"acme_key": secret, "key_dim": 4})
    with pytest.warns(oo.ObserverWarning, match=r"refused \*\*\*"):
        for _ in obs.steps(1):
            obs.publish(a=secret, b=[secret], c=oo.Text(secret), db={"password": "abc"})
            obs.annotate(note=secret)
            obs.request_stop(f"{secret} expired")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert secret not in written.decode() + capsys.readouterr().out + repr(logger.state_dict())
    assert logged(tmp_path, "a", "b", "db_password") == [("result", 1, "***", ["***"], "***")]


@pytest.mark.parametrize("guard", [lambda obs: obs, contextlib.nullcontext])
def test_the_interval_that_ctrl_c_cuts_short_gets_its_row(tmp_path, guard):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 4, ignore_last=False))
    with pytest.raises(KeyboardInterrupt), guard(obs):
        for step in obs.steps(10):
            if step == 7:
                raise KeyboardInterrupt
            obs.record(loss=step)
    assert logged(tmp_path) == [("step", 4, 2.5), ("step", 6, 5.5)]


def test_so_does_that_of_a_loop_of_plain_calls(tmp_path):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, ignore_last=False))
    with pytest.raises(KeyboardInterrupt), obs:
        obs.end_batch(1, None, {"loss": 3})
        raise KeyboardInterrupt
    assert logged(tmp_path) == [("step", 1, 3)]


def test_a_run_is_marked_as_ended_from_a_signal_handler_or_from_outside(tmp_path):
    obs = oo.ObserverList(logger := oo.Logger(tmp_path))
    obs.end_batch(1)
    logger.mark("stopped", "SIGTERM")
    expected = {"status": "stopped", "stop_reason": "SIGTERM", "global_step": 1}
    assert read_info(tmp_path).items() >= expected.items()
    mark_run(tmp_path, "pruned", "behind")
    assert (read_info(tmp_path)["status"], read_info(tmp_path)["global_step"]) == ("pruned", 1)
