import html
import json
import math
import subprocess

import pytest

import olympus_obs as oo
from tests.writers.counting import PIXELS, SAMPLE, pixels_of, publish_media, train


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        import wandb

        yield wandb
        wandb.teardown()


def observers(directory, writer, *others, **options):
    logger = oo.Logger(directory, interval=2, writers=[writer])
    return oo.ObserverList(oo.Loss(), logger, *others, **options)


class Session:
    """What W&B's own reader finds in the file of one `wandb.init`."""

    def __init__(self, path):
        from wandb.util import get_core_path

        # What `wandb leet inspect` runs, without a second of importing Python each time.
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        command += ["--run-file", path, path.parents[1]]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        self._records = [json.loads(line) for line in lines]
        self.run, self.exit = self.of("run")[0], self.of("exit")[0]["exit_code"]
        self.history = [record["item"] for record in self.of("history")]
        self.config = {k: v for c in self.of("config") for k, v in c.get("update", {}).items()}

    def of(self, kind):
        return [record[kind] for record in self._records if record["type"] == kind]

    def curve(self, name):
        return [(row["global_step"], row[name]) for row in self.history if name in row]


def sessions(directory):
    found = map(Session, directory.glob("wandb/offline-run-*/*.wandb"))
    return sorted(found, key=lambda session: session.history[0]["_timestamp"])


def test_values_and_parameters_arrive_and_a_late_value_joins_the_run(tmp_path):
    writer = oo.WandbWriter("digits", dir=tmp_path, group="wide")
    obs = observers(tmp_path / "a", writer, parameters={"optimizer": {"lr": 0.5}})
    train(obs)
    obs.publish(nan=math.nan, low=-math.inf, good=True, note="é\udc80", pair=[1, 2], table=[[1]])
    first, late = sessions(tmp_path)
    identity = json.loads((tmp_path / "a/run.json").read_text())["id"]
    assert first.run["run_id"] == late.run["run_id"] == identity
    assert [first.run[k] for k in ("project", "display_name", "run_group")] == [
        "digits",
        "a",
        "wide",
    ]
    assert (first.config["optimizer"], first.exit) == ({"lr": 0.5}, 0)
    assert first.curve("step/loss") == [(2, 1.5), (4, 3.5), (6, 5.5), (8, 7.5)]
    assert first.curve("epoch/loss") == [(4, 2.5), (8, 6.5)]
    axes = {m.get("glob_name"): m.get("step_metric") for m in first.of("metric")}
    assert axes["step/*"] == axes["epoch/*"] == axes["result/*"] == "global_step"
    assert late.history[0].pop("result/elapsed_seconds") >= 0
    assert late.history[0].pop("result/samples_seen") == obs.clock.samples
    assert {k: v for k, v in late.history[0].items() if not k.startswith("_")} == {
        "global_step": 8,
        "result/epoch": 2,
        "result/nan": "NaN",
        "result/low": "-Infinity",
        "result/good": 1,
        "result/note": "é\\udc80",
        "result/pair/0": 1,
        "result/pair/1": 2,
        "result/table": "[[1]]",
    }


def test_a_resume_goes_on_in_the_same_run_and_repeats_steps(tmp_path):
    def job():
        writer = oo.WandbWriter(dir=tmp_path)
        return observers(tmp_path / "a", writer, oo.Checkpointer(tmp_path / "a", {}))

    with pytest.raises(InterruptedError):
        train(job(), crash_at=7)
    train(job())
    crashed, resumed = sessions(tmp_path)
    assert crashed.run["run_id"] == resumed.run["run_id"]
    assert resumed.run["resume"]
    assert (crashed.exit, resumed.exit) == (1, 0)
    assert crashed.curve("step/loss") == [(2, 1.5), (4, 3.5), (6, 5.5)]
    assert resumed.curve("step/loss") == [(6, 5.5), (8, 7.5)]


def test_rows_that_a_kill_kept_back_are_sent_at_the_resume(tmp_path):
    train(observers(tmp_path / "a", oo.CSVWriter()))
    rows, info = oo.read_log(tmp_path / "a"), json.loads((tmp_path / "a/run.json").read_text())
    for kept, given in (0, rows[:1]), (5, []):
        writer = oo.WandbWriter(dir=tmp_path)
        writer.open(tmp_path / "a", info, kept)
        for row in given:
            writer.write(row)
        writer.close("stopped")
    steps = [[step for step, _ in each.curve("step/loss")] for each in sessions(tmp_path)]
    assert steps == [[2], [4, 6, 8]]


def test_trials_get_runs_of_their_own_beside_the_users(tmp_path, wandb):
    with wandb.init(dir=tmp_path, name="mine") as mine:
        wandb.log({"own": 1})
        obs = observers(tmp_path / "a", oo.WandbWriter(dir=tmp_path))
        for uid in (1, 2):
            obs.new_trial({"width": uid}, uid)
            train(obs)
            obs.end_trial()
        assert wandb.run is mine
        wandb.log({"own": 2})
    own, *trials = sessions(tmp_path)
    assert [row["own"] for row in own.history] == [1, 2]
    assert [(t.run["display_name"], t.config["width"]) for t in trials] == [("a/1", 1), ("a/2", 2)]
    assert trials[0].run["run_id"] != trials[1].run["run_id"]


def test_a_given_run_is_written_to_and_left_open(tmp_path, wandb):
    with wandb.init(dir=tmp_path) as mine:
        train(observers(tmp_path / "a", oo.WandbWriter(run=mine)))
        mine.log({"own": 1})
        with pytest.raises(ValueError, match="not both"):
            oo.WandbWriter("digits", run=mine)
    (session,) = sessions(tmp_path)
    assert session.curve("epoch/loss") == [(4, 2.5), (8, 6.5)]
    assert session.history[-1]["own"] == 1


def test_bad_options_raise_at_construction():
    with pytest.raises(TypeError, match="'projcet' is not an option"):
        oo.WandbWriter(projcet="digits")
    with pytest.raises(ValueError, match="sets 'id' itself"):
        oo.WandbWriter(id="mine")
    with pytest.raises(TypeError, match="project is a name"):
        oo.WandbWriter(["digits"])
    with pytest.raises(TypeError, match="run is what"):
        oo.WandbWriter(run="abc123")


def test_media_arrive_as_what_they_are(tmp_path):
    obs = observers(tmp_path / "a", oo.WandbWriter(dir=tmp_path))
    for _ in obs.epochs(1):
        obs.record(loss=1.0)
        publish_media(obs, bins=1024)  # W&B takes 512.
    (session,), (files,) = sessions(tmp_path), tmp_path.glob("wandb/offline-run-*/files")
    (row,) = (row for row in session.history if "result/sample.path" in row)
    assert pixels_of(files / row["result/picture.path"]) == PIXELS.tolist()
    assert html.escape(SAMPLE) in (files / row["result/sample.path"]).read_text("utf-8")
    assert row["result/spread.bins"] == [4 * n / 512 for n in range(513)]
    counts = enumerate(row["result/spread.values"])
    assert {n: count for n, count in counts if count} == {0: 1, 128: 1, 384: 1, 511: 2}
    assert row["result/spread/not_finite"] == 1
    assert len(list(files.glob("media/images/result/**/*.png"))) == 2
