import json
import os
from pathlib import Path
from uuid import uuid4

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import olympus_obs as oo
from olympus_obs.runs.upload import Destination

LOGS = (".jsonl", ".json", ".log")


class Remote:
    def __init__(self, url):
        self.url = url
        self.fs, self.root = fsspec.core.url_to_fs(url)

    def files(self):
        paths = self.fs.find(self.root)
        return {path.removeprefix(f"{self.root}/"): self.fs.cat_file(path) for path in paths}


@pytest.fixture(params=["folder", "memory"])
def remote(request, tmp_path):
    return Remote(str(tmp_path / "remote") if request.param == "folder" else f"memory://{uuid4()}")


def local_files(directory):
    paths = (p for p in directory.rglob("*") if p.is_file() and p.name not in (".lock", ".job"))
    files = {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths}
    imported = "source/tests/", "source/docs/"  # By whichever tests have run before.
    return {name: data for name, data in files.items() if not name.startswith(imported)}


def lay_out(directory, identity="one", **files):
    files = {"run.json": json.dumps({"version": 1, "id": identity, "start_time": ""}), **files}
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def with_log(directory, text, identity="one"):
    return lay_out(directory, identity, **{"metrics.jsonl": text})


def train(obs):
    for _ in obs.epochs(2):
        for batch in obs.batches(range(4)):
            obs.record(loss=float(batch))


@pytest.mark.parametrize("keep_local", [True, False])
def test_the_logs_are_copied_at_the_end(tmp_path, remote, keep_local):
    run = tmp_path / "lr[0.1]"
    options = {"writers": [oo.CSVWriter()], "out_dir": remote.url, "keep_local": keep_local}
    train(oo.ObserverList(oo.Loss(), oo.Logger(run, 2, **options)))
    copied = {name.removeprefix("lr[0.1]/"): data for name, data in remote.files().items()}
    assert set(copied) == {"run.json", "metrics.jsonl", "metrics.csv", "train.log"}
    assert json.loads(copied["run.json"])["status"] == "complete"
    assert copied["metrics.jsonl"].count(b"\n") == 6
    assert local_files(run) == (copied if keep_local else {})


def test_checkpoints_are_copied_on_request_and_stay(tmp_path, remote):
    run = tmp_path / "a"
    saver = oo.Checkpointer(run, {"model": torch.nn.Linear(1, 1)})
    logger = oo.Logger(run, out_dir=remote.url, out_suffix=".pt", keep_local=False)
    train(oo.ObserverList(oo.Loss(), logger, saver))
    saved = {f"a/{name}": data for name, data in local_files(run).items() if name.endswith(".pt")}
    assert f"a/checkpoints/{saver.latest_path.name}" in saved
    assert remote.files() == saved


def test_each_trial_is_copied_to_its_own_folder(tmp_path, remote):
    logger = oo.Logger(tmp_path / "a", out_dir=remote.url, out_suffix=[".json"])
    obs = oo.ObserverList(oo.Loss(), logger)
    for uid in (1, 2):
        obs.new_trial({}, uid)
        train(obs)
        obs.end_trial()
    assert set(remote.files()) == {"a/trial-1/run.json", "a/trial-2/run.json"}


def test_files_of_other_runs_are_left_alone(tmp_path, remote):
    others = ["previous/1/train.log", "rewound/1/train.log", "trial-1/x.log", "wandb/debug.log"]
    others += ["inner/run.json", "inner/deep/x.log", ".hidden/x.json", "notes.txt", "source/a.json"]
    run = lay_out(tmp_path / "a", **dict.fromkeys([*others, "plots/own.json"], "text"))
    (run / "link.log").symlink_to(run / "notes.txt")
    Destination(remote.url, LOGS, False, None).upload(run, "a")
    assert set(remote.files()) == {"a/run.json", "a/plots/own.json"}
    assert set(local_files(run)) == {*others, "link.log", "plots/own.json"}


def test_a_longer_log_replaces_its_copy(tmp_path, remote):
    destination = Destination(remote.url, LOGS, True, None)
    destination.upload(with_log(tmp_path / "a", "1\n"), "a")
    destination.upload(with_log(tmp_path / "a", "1\n2\n"), "a")
    assert remote.files() == {f"a/{k}": v for k, v in local_files(tmp_path / "a").items()}


@pytest.mark.parametrize("suffixes", [LOGS, ".jsonl"])
@pytest.mark.parametrize("later", ["", "1\n", "3\n4\n5\n"])
def test_a_fuller_copy_is_set_aside_with_a_warning(tmp_path, remote, later, suffixes):
    destination = Destination(remote.url, suffixes, False, None)
    destination.upload(with_log(tmp_path / "a", "1\n2\n"), "a")
    with pytest.warns(oo.ObserverWarning, match="now in .*a/previous/1"):
        destination.upload(with_log(tmp_path / "a", later), "a")
    assert remote.files()["a/previous/1/metrics.jsonl"] == b"1\n2\n"
    assert remote.files()["a/metrics.jsonl"] == later.encode()


def test_another_runs_copy_is_set_aside_whole(tmp_path, remote):
    destination = Destination(remote.url, (*LOGS, ".pt"), True, None)
    for n in (1, 2, 3):
        run = lay_out(tmp_path / str(n), f"run {n}", **{f"checkpoints/{n}.pt": "weights"})
        destination.upload(run, "a[1]")
    assert set(remote.files()) == {
        f"a[1]/{folder}{name}"
        for n, folder in enumerate(["previous/1/", "previous/2/", ""], 1)
        for name in ("run.json", f"checkpoints/{n}.pt")
    }


def test_removed_logs_are_restored_for_their_own_run_only(tmp_path, remote):
    run = lay_out(
        tmp_path / "a",
        **{"metrics.jsonl": '{"kind":"step"}', "train.log": "2020-01-01 00:00:00  run a"},
    )
    before = local_files(run)
    destination = Destination(remote.url, LOGS, False, None)
    destination.restore(tmp_path, "never copied", "one")
    destination.upload(run, "a")
    destination.restore(run, "a", "another")
    assert local_files(run) == {}
    (run / "train.log").write_text("newer\n")
    destination.restore(run, "a", "one")
    assert local_files(run) == before | {"train.log": b"newer\n"}


def test_a_run_whose_logs_were_removed_goes_on_with_them(tmp_path, remote):
    for epochs in (1, 2):
        logger = oo.Logger(tmp_path / "a", out_dir=remote.url, keep_local=False)
        obs = oo.ObserverList(oo.Loss(), logger, oo.Checkpointer(tmp_path / "a", {}))
        for epoch in obs.epochs(epochs):
            obs.record(loss=epoch)
    rows = remote.files()["a/metrics.jsonl"].splitlines()
    assert [json.loads(row)["loss"] for row in rows] == [1, 2]


def test_a_failed_copy_raises_and_removes_nothing(tmp_path):
    run = lay_out(tmp_path / "a", **{"z/late.log": "text"})
    before = local_files(run)
    lay_out(tmp_path / "remote/a", z="a file where a folder must go")
    with pytest.raises(OSError, match="remote/a/z"):
        Destination(tmp_path / "remote", LOGS, False, None).upload(run, "a")
    assert local_files(run) == before


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/zero")
@pytest.mark.parametrize("device", ["/dev/null", "/dev/zero"])
def test_a_copy_that_reads_back_wrong_raises_and_removes_nothing(tmp_path, device):
    run = lay_out(tmp_path / "a", **{"metrics.csv": "text"})
    before = local_files(run)
    (lay_out(tmp_path / "remote/a") / "metrics.csv").symlink_to(device)
    with pytest.raises(OSError, match="differs from what was written"):
        Destination(tmp_path / "remote", (*LOGS, ".csv"), False, None).upload(run, "a")
    assert local_files(run) == before


@pytest.mark.parametrize("url", ["{}/runs", "file://{}/runs/a", "{}/link", "simplecache::{}/runs"])
def test_the_runs_own_folder_is_refused(tmp_path, url):
    run = with_log(tmp_path / "runs/a", "1\n")
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    before = local_files(run)
    with pytest.raises(ValueError, match="the run's own folder"):
        Destination(url.format(tmp_path), LOGS, False, None).upload(run, "a")
    assert local_files(run) == before


def test_a_relative_out_dir_outlives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    destination = Destination("remote", LOGS, True, {"auto_mkdir": True})
    monkeypatch.chdir(lay_out(tmp_path / "a"))
    destination.upload(tmp_path / "a", "a")
    assert set(local_files(tmp_path / "remote")) == {"a/run.json"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_dir": "nowhere://runs"}, "Protocol not known"),
        ({"keep_local": False}, "needs an out_dir"),
        ({"out_dir": ""}, "out_dir is empty"),
        ({"out_dir": "file/runs"}, "cannot write to out_dir"),
        ({"out_dir": "zip://runs", "storage_options": {"mode": "?"}}, "storage_options"),
        ({"out_dir": "remote", "out_suffix": ()}, "out_suffix"),
        ({"out_dir": "remote", "out_suffix": [".csv", 3]}, "out_suffix"),
    ],
)
def test_bad_options_raise_at_construction(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=message):
        oo.Logger("a", **options)


def test_logs_that_a_run_of_the_same_name_displaced_are_fetched_back(tmp_path, remote):
    destination = Destination(remote.url, LOGS, False, None)
    for identity in ("one", "two"):
        destination.upload(with_log(tmp_path / identity, f"{identity}\n", identity), "a")
    destination.restore(tmp_path / "one", "a", "one")
    assert (tmp_path / "one/metrics.jsonl").read_text() == "one\n"


class Buckets(MemoryFileSystem):
    """As in s3fs, `makedirs` creates a missing bucket, and a write to one fails."""

    protocol = ("s3", "buckets")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("buckets://"))

    def _open(self, path, mode="rb", **options):
        if not self.exists(self._strip_protocol(path).split("/")[1]):
            raise FileNotFoundError("The specified bucket does not exist")
        return super()._open(path, mode, **options)

    def put_file(self, local, path, **options):
        self.pipe_file(path, Path(local).read_bytes())


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_mistyped_bucket_is_refused_and_not_created(tmp_path, chain):
    fsspec.register_implementation("buckets", Buckets, clobber=True)
    store, bucket = Buckets(), uuid4().hex
    with pytest.raises(ValueError, match="bucket must exist"):
        oo.Logger(tmp_path / "a", out_dir=f"{chain}buckets://{bucket}/runs")
    assert not store.exists(bucket)
    store.mkdir(bucket)
    logger = oo.Logger(tmp_path / "a", out_dir=f"{chain}buckets://{bucket}/runs")
    train(oo.ObserverList(oo.Loss(), logger))
    assert store.exists(f"{bucket}/runs/a/metrics.jsonl")


def test_media_go_with_the_log_and_come_back_with_it(tmp_path, remote):
    run = tmp_path / "a[1]"
    (run / "media").mkdir(parents=True)
    (run / "media/mine.png").write_text("the user's own")
    obs = oo.ObserverList(oo.Loss(), oo.Logger(run, out_dir=remote.url, keep_local=False))
    for _ in obs.epochs(1):
        obs.record(loss=1.0)
        obs.publish(sample=oo.Text("hello"), picture=oo.Image(torch.zeros(2, 2)))
    copied = {name.removeprefix("a[1]/"): data for name, data in remote.files().items()}
    (row,) = (r for r in map(json.loads, copied["metrics.jsonl"].splitlines()) if "sample" in r)
    assert (copied[row["sample"]], copied[row["picture"]][1:4]) == (b"hello", b"PNG")
    assert local_files(run) == {"media/mine.png": b"the user's own"}
    identity = json.loads(copied["run.json"])["id"]
    Destination(remote.url, LOGS, False, None).restore(run, "a[1]", identity)
    assert local_files(run) == copied | {"media/mine.png": b"the user's own"}


def test_a_folder_of_shards_is_copied_and_set_aside_whole_and_stays(tmp_path, remote):
    parts = [f"checkpoints/1.{end}" for end in ("pt", "shards/.metadata", "shards/__0_0.distcp")]
    run = lay_out(tmp_path / "a", **dict.fromkeys(parts, "weights"))
    Destination(remote.url, LOGS, True, None).upload(run, "a")
    assert set(remote.files()) == {"a/run.json"}
    destination = Destination(remote.url, (*LOGS, ".pt"), False, None)
    destination.upload(run, "a")
    assert set(local_files(run)) == set(parts)
    destination.upload(lay_out(tmp_path / "b", "two"), "a")
    assert set(remote.files()) == {
        "a/run.json",
        *(f"a/previous/1/{p}" for p in ["run.json", *parts]),
    }


@pytest.mark.parametrize("option", ["out_dir", "out_suffix", "storage_options"])
def test_an_option_of_the_wrong_type_is_named(tmp_path, option):
    with pytest.raises((TypeError, ValueError), match=f"Logger: {option} "):
        oo.Logger(tmp_path / "a", **{"out_dir": tmp_path / "remote", option: 3})
