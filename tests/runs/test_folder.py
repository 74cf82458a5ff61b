"""One job has a folder, and touches only the files that it wrote there."""

import gc
import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

import olympus_obs as oo
from olympus_obs.runs.folder import JOB_FILE, RunFolder, in_use, own_file, shared_with_script
from olympus_obs.runs.info import read_info
from olympus_obs.runs.source import launched

THEIRS = {
    "run.json": '{"version": 1, "seed": 3}',
    "metrics.jsonl": '{"kind": "bleu"}\n',
    "metrics.csv": "",
    "train.log": "2020-01-01 00:00:00  loss 1\n",
    "output.log": "mine\n",
    "source/train.py": "mine\n",
}


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("pass\n")
    with launched(["train.py"], Path("train.py"), None):
        yield tmp_path / "out"


def train(out, epochs=2, during=lambda: None, resume=True, shared=True):
    logger = oo.Logger(out, writers=[oo.CSVWriter()])
    obs = oo.ObserverList(oo.Loss(), logger, oo.Checkpointer(out, {}, resume=resume))
    with ExitStack() as files:
        output = None
        for epoch in obs.epochs(epochs):
            obs.record(loss=epoch)
            output = output or files.enter_context(logger.side_file("output.log").open("a"))
            if epoch == 2:
                files.enter_context(shared_with_script(out if shared else out / "elsewhere"))
                during()
            output.write(f"{epoch}")
    return obs


def write_theirs(out, mode="w"):
    (out / "source").mkdir(parents=True)
    for name, text in THEIRS.items():
        with open(out / name, mode) as file:
            file.write(text)


def assert_both_are_whole(out, epochs):
    assert {name: (out / name).read_text() for name in THEIRS} == THEIRS
    assert [row["loss"] for row in oo.read_log(out)] == list(range(1, epochs + 1))
    assert read_info(out)["status"] == "complete"
    lines = [own_file(out, name).read_text().count("\n") for name in ("train.log", "metrics.csv")]
    assert lines == [epochs + 1] * 2
    assert own_file(out, "output.log").read_text() == "123"[:epochs]
    assert (own_file(out, "source") / "train.py").read_text() == "pass\n"


def test_files_that_were_there_stay_through_a_run_a_resume_and_a_fresh_run(out):
    write_theirs(out)
    for epochs, resume in (2, True), (3, True), (1, False):
        train(out, epochs, resume=resume)
        assert_both_are_whole(out, epochs)
    assert len(oo.read_log(out / "previous/1")) == 3


@pytest.mark.parametrize("mode", "wax")
def test_our_files_step_aside_for_a_script_that_writes_their_names(out, mode):
    train(out, 3, lambda: write_theirs(out, mode))
    assert_both_are_whole(out, 3)


def test_they_stay_in_place_for_a_script_that_reads_them_or_writes_elsewhere(out):
    def during():
        shutil.copy(out / "run.json", "run.json")
        shutil.copy(out / "run.json", "run.json")
        Path("new").write_text("mine")
        os.replace("new", out / "train.log")

    train(out, during=during)
    assert [path.name for path in out.glob("olympus-obs.*")] == ["olympus-obs.train.log"]
    assert (out / "train.log").read_text() == "mine"


def test_a_logger_leaves_the_files_that_its_loop_has_overwritten(out):
    names = "train.log", "run.json", "metrics.csv"
    with pytest.warns(oo.ObserverWarning, match="go on in olympus-obs.train.log"):
        train(
            out, 3, lambda: [(out / name).write_text(THEIRS[name]) for name in names], shared=False
        )
    (out / "source/notes.txt").write_text("mine")
    assert read_info(out)["finished_epochs"] == 3
    train(out, resume=False)
    assert all((out / name).read_text() == THEIRS[name] for name in names)
    assert [path.name for path in (out / "source").iterdir()] == ["notes.txt"]
    assert json.loads(own_file(out / "previous/1", "run.json").read_text())["finished_epochs"] == 3


@pytest.mark.parametrize("text", ["done\n", "12\n13\n"])
def test_a_short_log_of_the_users_is_no_torn_line_of_ours(out, text):
    out.mkdir()
    (out / "train.log").write_text(text)
    train(out)
    train(out, resume=False)
    assert (out / "train.log").read_text() == text


def is_held(directory):
    try:
        with FileLock(directory / JOB_FILE, timeout=0):
            return False
    except Timeout:
        return True


def test_a_job_keeps_its_folder_between_loops_until_its_list_is_dropped(out):
    obs = train(out)
    assert is_held(out) and not in_use(out)
    del obs
    gc.collect()
    with FileLock(out / JOB_FILE, timeout=0), pytest.raises(RuntimeError, match="Another process"):
        train(out, 3)
    assert len(oo.read_log(out)) == 2


def test_a_search_keeps_only_its_latest_folders(tmp_path):
    folders = []
    for number in range(40):
        folders.append(RunFolder.claim(tmp_path / str(number), object()))
        folders[-1].release()
    assert [is_held(folder.path) for folder in folders] == [False] * 8 + [True] * 32
