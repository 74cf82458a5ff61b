"""Other people's file systems, by injecting what their documentation says that they do."""

import errno
import fcntl
import os
import stat
import sys
from pathlib import Path

import pytest

import olympus_obs as oo
from olympus_obs.runs.durable import replacing
from olympus_obs.runs.folder import local_folder
from olympus_obs.runs.info import read_info
from olympus_obs.runs.run import UNCONFIRMED, read_standing
from tests.writers.counting import train


def failing(code):
    def call(*args):
        raise OSError(code, os.strerror(code))

    return call


def resumable(folder):
    return oo.ObserverList(oo.Loss(), oo.Logger(folder, 1), oo.Checkpointer(folder, {}))


def steps_in(folder):
    return [row["global_step"] for row in oo.read_log(folder) if row["kind"] == "step"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_it_runs_and_says_so_once(tmp_path, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with pytest.warns(oo.ObserverWarning, match="goes on unlocked") as caught:
        obs = resumable(tmp_path)
        for _ in obs.epochs(1):
            assert read_standing(tmp_path)[1] == UNCONFIRMED
            for _ in obs.batches(range(4)):
                obs.record(loss=1)
    assert len(caught) == 1
    (tmp_path / ".lock").write_text("1\nanother-host\n")  # A soft lock's marker, after a kill.
    with pytest.warns(oo.ObserverWarning, match="goes on unlocked"):
        train(resumable(tmp_path))
    assert steps_in(tmp_path) == list(range(1, 9))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EBADF])
def test_a_folder_that_cannot_be_synced_is_saved_to(tmp_path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(code)()

    monkeypatch.setattr(os, "fsync", fsync)
    obs = resumable(tmp_path)
    train(obs)
    assert "step8" in obs["Checkpointer"].latest_path.name


def test_run_json_may_be_open_in_another_program(tmp_path, monkeypatch):
    """Windows refuses to replace it then, be it for an instant or for long."""

    def replace(source, target, replace=os.replace):
        if refusals and target.name == "run.json":
            refusals.pop()()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    obs, refusals = resumable(tmp_path), []
    for _ in obs.steps(1):
        obs.record(loss=1)
        refusals += [failing(errno.EACCES)] * 4
        with pytest.warns(oo.ObserverWarning, match="run.json cannot be replaced"):
            obs.annotate(best_checkpoint="best.pt")
    info = read_info(tmp_path)
    assert (refusals, info["status"], info["best_checkpoint"]) == ([], "complete", "best.pt")


def test_a_quota_that_shows_only_at_a_sync_names_the_file(tmp_path, monkeypatch):
    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), (tmp_path / "metrics.jsonl").stat()):
            failing(errno.EDQUOT)()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"quota.*metrics\.jsonl"):
        train(resumable(tmp_path))


@pytest.mark.parametrize(("folder", "start"), [("run", ""), ("weights", "../weights/")])
def test_the_best_checkpoint_is_stored_from_the_runs_folder(tmp_path, folder, start):
    checkpointer = oo.Checkpointer(tmp_path / folder, {}, monitor="loss")
    train(oo.ObserverList(oo.Loss(), oo.Logger(tmp_path / "run"), checkpointer))
    stored = read_info(tmp_path / "run")["best_checkpoint"]
    assert stored == f"{start}checkpoints/{checkpointer.best_path.name}"


def test_a_sync_that_really_fails_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="a-file"), replacing(tmp_path / "a-file"):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("offered", "calls"), [(True, [51, 51]), (False, ["fsync", "fsync"])])
def test_macos_is_asked_to_reach_the_disk(tmp_path, monkeypatch, offered, calls):
    made = []
    full_sync = (lambda _, command: made.append(command)) if offered else failing(errno.ENOTSUP)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: made.append("fsync"))
    with replacing(tmp_path / "file"):
        pass
    assert made == calls


@pytest.mark.parametrize("url", ["s3://b/run", Path("gs://b/run"), "simplecache::s3://b"])
def test_a_url_is_no_folder(url):
    with pytest.raises(ValueError, match="out_dir"):
        local_folder("Logger", url)


@pytest.mark.parametrize("path", ["C:/runs", "runs/a:/b", "run-12:30"])
def test_a_colon_alone_makes_no_url(path):
    assert local_folder("Logger", path) == Path.cwd() / path
