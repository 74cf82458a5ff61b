import json
import math
import random
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import urllib3

import olympus_obs as oo
from olympus_obs.runs.rows import encode_row
from tests.writers.counting import PIXELS, SAMPLE, pixels_of, publish_media, train

INFO = {"id": "0123456789abcdef", "name": "a", "parameters": {}}


@pytest.fixture(scope="module")
def mlflow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        yield mlflow


@pytest.fixture(scope="module")
def empty_database(mlflow, tmp_path_factory):
    """Making MLflow's tables takes seconds, and copying them does not."""
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def client(mlflow, empty_database, tmp_path, monkeypatch):
    shutil.copy(empty_database, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    return mlflow.MlflowClient()


def observers(writer, *others, **options):
    logger = oo.Logger("a", interval=2, writers=[writer])
    return oo.ObserverList(oo.Loss(), logger, *others, **options)


def runs(client, experiment="Default"):
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return sorted(found, key=lambda run: run.info.run_name)


def curve(client, run, name):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))


def log_row(directory, step, **values):
    row = {"kind": "step", "global_step": step, "epoch": 1, **values}
    with (directory / "metrics.jsonl").open("a") as file:
        file.write(encode_row(row))
    return row


def test_values_and_parameters_arrive_and_a_late_value_joins_the_run(client):
    writer = oo.MLflowWriter("digits", tags={"team": 7})
    obs = observers(writer, parameters={"optimizer": {"lr": 0.5}})
    train(obs)
    obs.publish(nan=math.nan, low=-math.inf, good=True, note="é\udc80", pair=[1, 2], table=[[1]])
    (run,) = runs(client, "digits")
    assert (run.info.run_name, run.info.status) == ("a", "FINISHED")
    assert run.data.params == {"optimizer.lr": "0.5"}
    assert curve(client, run, "step/loss") == [(2, 1.5), (4, 3.5), (6, 5.5), (8, 7.5)]
    assert curve(client, run, "epoch/loss") == [(4, 2.5), (8, 6.5)]
    assert curve(client, run, "result/good") == [(8, 1)]
    assert math.isnan(run.data.metrics["result/nan"])
    assert run.data.metrics["result/low"] == -sys.float_info.max
    assert run.data.metrics["result/pair/1"] == 2
    tags = {"team": "7", "result/note": "é\\udc80", "result/table": "[[1]]"}
    assert run.data.tags.items() >= (tags | {"olympus_obs.status": "complete"}).items()


def test_a_resume_goes_on_in_the_same_run_and_keeps_repeated_steps(client):
    def job(**parameters):
        return observers(oo.MLflowWriter(), oo.Checkpointer("a", {}), parameters=parameters)

    with pytest.raises(InterruptedError):
        train(job(lr=1), crash_at=7)
    assert [run.info.status for run in runs(client)] == ["FAILED"]
    train(job(lr=1))
    (run,) = runs(client)
    assert run.info.status == "FINISHED"
    assert curve(client, run, "step/loss") == [(2, 1.5), (4, 3.5), (6, 5.5), (6, 5.5), (8, 7.5)]


def test_a_changed_parameter_becomes_a_tag(client, tmp_path):
    writer = oo.MLflowWriter()
    for parameters in ({"epochs": 2}, {"epochs": 4, "new": None}):
        writer.open(tmp_path, INFO | {"parameters": parameters}, 0)
        writer.close("complete")
    (run,) = runs(client)
    assert run.data.params == {"epochs": "2", "new": "None"}
    assert run.data.tags["changed.epochs"] == "4"


def test_rows_that_a_kill_kept_back_are_sent_at_the_resume(client, tmp_path):
    killed, resumed = oo.MLflowWriter(), oo.MLflowWriter()
    killed.open(tmp_path, INFO, 0)
    killed.write(log_row(tmp_path, 1, loss=1))
    killed.flush()
    killed.write(log_row(tmp_path, 2, loss=2))
    killed._process.release()  # Starting another process takes seconds.
    resumed.open(tmp_path, INFO, 2)
    resumed.write(log_row(tmp_path, 3, loss=3))
    resumed.close("complete")
    assert curve(client, *runs(client), "step/loss") == [(1, 1), (2, 2), (3, 3)]


def test_rows_that_were_refused_are_sent_once_mlflow_answers(client, mlflow, tmp_path):
    run = client.create_run("0", run_name="mine")
    writer = oo.MLflowWriter(run_id=run.info.run_id)
    writer.open(tmp_path, INFO, 0)
    for step in (1, 2, 3, 4):
        writer.write(log_row(tmp_path, step, loss=step))
        if step in (1, 4):
            writer.flush()
            continue
        client.delete_run(run.info.run_id)
        with pytest.raises(mlflow.MlflowException, match="active"):
            writer.flush()
        client.restore_run(run.info.run_id)
    writer.close("complete")
    assert curve(client, run, "step/loss") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert [run.info.status for run in runs(client)] == ["RUNNING"]


def test_names_and_sizes_beyond_mlflows_limits_lose_no_value(client, tmp_path):
    names = ["acc@1", "acc#1", "acc_1", "a//b", "../up", "a/./b", "", "x" * 300, "x" * 301]
    values = {name: n for n, name in enumerate([*names, *map(str, range(1100))])}
    parameters = dict(list(values.items())[:150]) | {"long": "y" * 10_000}
    writer = oo.MLflowWriter()
    writer.open(tmp_path, INFO | {"parameters": parameters}, 0)
    writer.write(log_row(tmp_path, 1, **values))
    writer.close("complete")
    (run,) = runs(client)
    assert sorted(run.data.metrics.values()) == sorted([1, *values.values()])
    assert run.data.metrics["step/acc_1"] == 2
    assert len(run.data.params) == 151
    assert len(run.data.params["long"]) == 5000


def test_trials_get_runs_of_their_own_beside_the_users(client, mlflow, monkeypatch):
    experiment = client.create_experiment("shared")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    with mlflow.start_run(run_name="mine") as mine:
        obs = observers(oo.MLflowWriter())
        for uid in (1, 2):
            obs.new_trial({"width": uid}, uid)
            train(obs)
            obs.end_trial()
        assert mlflow.active_run() is mine
        *trials, own = runs(client, "shared")
    assert (own.info.status, own.data.metrics) == ("RUNNING", {})
    assert [(t.info.run_name, t.data.params["width"]) for t in trials] == [
        ("a/1", "1"),
        ("a/2", "2"),
    ]


def test_retries_against_a_failing_server_draw_no_global_random(mlflow, tmp_path, monkeypatch):
    requests = []

    class Unavailable(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The first has no jitter.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.001")
    with HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        writer = oo.MLflowWriter("digits", tracking_uri=f"http://127.0.0.1:{server.server_port}")
        before = random.getstate()
        with pytest.warns(oo.ObserverWarning, match="MLflowWriter failed in open"):
            train(observers(writer))
        server.shutdown()
    assert len(requests) >= 3
    assert random.getstate() == before
    assert urllib3.util.retry.random is mlflow.utils.rest_utils.random is random
    assert len(oo.read_log("a")) == 6


def test_a_given_run_takes_no_options(mlflow):
    with pytest.raises(ValueError, match="not both"):
        oo.MLflowWriter("digits", run_id="abc")


@pytest.mark.parametrize("option", ["experiment", "tracking_uri", "run_name", "tags", "run_id"])
def test_an_option_of_the_wrong_type_is_named(mlflow, option):
    with pytest.raises(TypeError, match=f"MLflowWriter: {option} is"):
        oo.MLflowWriter(**{option: ["a"]})


def with_media(client, artifacts):
    client.create_experiment("media", artifacts.as_uri())
    obs = observers(oo.MLflowWriter("media"))
    for _ in obs.epochs(1):
        obs.record(loss=1.0)
        publish_media(obs)


def test_media_arrive_as_artifacts(client, tmp_path):
    with_media(client, tmp_path / "store")
    (run,) = runs(client, "media")
    files = tmp_path / "store" / run.info.run_id / "artifacts"
    assert [pixels_of(path) for path in files.glob("images/*.png")] == [PIXELS.tolist()] * 2
    assert [path.read_text("utf-8") for path in files.glob("media/sample-*")] == [SAMPLE]
    assert [json.loads(p.read_text())["counts"] for p in files.glob("media/spread-*")] == [[2, 3]]
    assert run.data.metrics["result/spread/not_finite"] == 1


def test_a_broken_artifact_store_costs_only_the_media(client, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(oo.ObserverWarning, match="MLflowWriter failed"):
        with_media(client, tmp_path / "file")
    (run,) = runs(client, "media")
    assert (run.info.status, run.data.metrics["epoch/loss"]) == ("FINISHED", 1)


def test_no_row_is_lost_when_the_clients_process_is_killed(client, tmp_path):
    writer = oo.MLflowWriter()
    writer.open(tmp_path, INFO, 0)
    writer.write(log_row(tmp_path, 1, loss=1))
    writer._process._child.kill()
    with pytest.raises(RuntimeError, match="has ended"):
        writer.flush()
    writer.close("complete")
    assert curve(client, *runs(client), "step/loss") == [(1, 1)]
