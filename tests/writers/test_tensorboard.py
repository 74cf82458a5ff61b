import html
import io
import math
import shutil
import threading
from functools import partial

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.util.tensor_util import make_ndarray

import olympus_obs as oo
from tests.writers import counting

train = partial(counting.train, epochs=3)


def observers(directory, *others, writer=None, **options):
    logger = oo.Logger(directory, interval=2, writers=[writer or oo.TensorBoardWriter()])
    return oo.ObserverList(oo.Loss(), logger, *others, **options)


def resumable(directory):
    return observers(directory, oo.Checkpointer(directory, {}))


def board(directory):
    (folder,) = (directory / "tensorboard").iterdir()
    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def curve(events, tag):
    return [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)]


def logged(directory, kind):
    return [(r["global_step"], r["loss"]) for r in oo.read_log(directory) if r["kind"] == kind]


def test_values_and_parameters_arrive_with_kinds_apart(tmp_path):
    train(observers(tmp_path, parameters={"optimizer": {"lr": 0.5}, "sizes": [1, 2], "x": None}))
    events = board(tmp_path)
    assert curve(events, "step/loss") == [(s, s - 0.5) for s in range(2, 13, 2)]
    assert curve(events, "epoch/loss") == [(4, 2.5), (8, 6.5), (12, 10.5)]
    assert curve(events, "epoch/epoch") == [(4, 1), (8, 2), (12, 3)]
    content = events.PluginTagToContent("hparams")[hparams.SESSION_START_INFO_TAG]
    parameters = hparams.parse_session_start_info_plugin_data(content).hparams
    assert parameters["optimizer.lr"].number_value == 0.5
    assert (parameters["sizes"].string_value, parameters["x"].string_value) == ("[1, 2]", "null")


def test_every_kind_of_value_arrives(tmp_path):
    obs = observers(tmp_path)
    train(obs)
    obs.publish(nan=math.nan, low=-math.inf, huge=1e300, good=True, note="é\udc80")
    obs.publish(by_class=[0.5, 1], matrix=[[1, 2], [3, 4]], long=list(range(10_000)))
    events = board(tmp_path)
    last = {t: curve(events, t)[-1][1] for t in events.Tags()["tensors"] if "result/" in t}
    assert math.isnan(last.pop("result/nan"))
    assert len(last.pop("result/long")) == 5000
    assert last.pop("result/elapsed_seconds") >= 0
    assert last.pop("result/samples_seen") == obs.clock.samples
    assert last == {
        "result/epoch": 3,
        "result/low": -math.inf,
        "result/huge": math.inf,
        "result/good": 1,
        "result/note": "é\\udc80".encode(),
        "result/by_class/0": 0.5,
        "result/by_class/1": 1,
        "result/matrix": b"[[1, 2], [3, 4]]",
    }
    assert set(events.PluginTagToContent("text")) == {"result/note", "result/matrix", "result/long"}
    assert curve(events, "step/loss") == logged(tmp_path, "step")


def test_a_resume_shows_each_step_once_also_in_a_running_tensorboard(tmp_path):
    with pytest.raises(InterruptedError):
        train(resumable(tmp_path), crash_at=11)
    running = board(tmp_path)
    before = running.Tensors("step/loss")
    assert before[-1].step == 10
    train(resumable(tmp_path), offset=100)
    for events in (running.Reload(), board(tmp_path)):
        assert curve(events, "step/loss") == logged(tmp_path, "step")
        assert curve(events, "epoch/loss") == logged(tmp_path, "epoch")
        assert curve(events, "step/loss")[3:5] == [(8, 7.5), (10, 109.5)]
        assert events.Tensors("step/loss")[:4] == before[:4]


@pytest.mark.parametrize("zeros", [False, True], ids=["cut", "zeroed"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.45, 0.5, 0.6])
def test_a_resume_brings_back_what_was_not_flushed(tmp_path, kept, zeros):
    with pytest.raises(InterruptedError):
        train(resumable(tmp_path), crash_at=11)
    (path,) = tmp_path.rglob("*tfevents*")
    whole = path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * kept)].ljust(len(whole) * zeros, b"\0"))
    train(resumable(tmp_path))
    assert curve(board(tmp_path), "step/loss") == [(s, s - 0.5) for s in range(2, 13, 2)]


def test_a_resume_rebuilds_deleted_events(tmp_path):
    train(resumable(tmp_path))
    shutil.rmtree(tmp_path / "tensorboard")
    train(resumable(tmp_path))
    assert curve(board(tmp_path), "epoch/loss") == [(4, 2.5), (8, 6.5), (12, 10.5)]


def test_one_writer_keeps_trials_and_fresh_runs_apart(tmp_path):
    writer = oo.TensorBoardWriter()
    obs = observers(tmp_path, writer=writer)
    for offset in (10, 20):
        obs.new_trial({"offset": offset}, offset)
        train(obs, offset)
        obs.end_trial()
    for offset in (10, 20):
        assert curve(board(tmp_path / f"trial-{offset}"), "step/loss")[0] == (2, offset + 1.5)

    for offset in (1, 2):
        train(observers(tmp_path / "twice", writer=writer), offset)
    runs = [EventAccumulator(str(p)).Reload() for p in tmp_path.glob("twice/tensorboard/*")]
    assert sorted(curve(events, "epoch/loss")[0] for events in runs) == [(4, 3.5), (4, 4.5)]


@pytest.mark.parametrize("rebuilt", [False, True])
def test_media_arrive_as_what_they_are(tmp_path, rebuilt):
    obs = observers(tmp_path)
    for _ in obs.epochs(1):
        for _ in obs.batches(range(4)):
            obs.record(loss=1.0)
        counting.publish_media(obs)
    if rebuilt:
        shutil.rmtree(tmp_path / "tensorboard")
        obs.publish(late=1)
    events = board(tmp_path)
    assert set(events.PluginTagToContent("images")) == {"result/picture", "result/../é@1"}
    (picture,) = events.Tensors("result/picture")
    width, height, png = picture.tensor_proto.string_val
    assert (picture.step, width, height) == (4, b"5", b"2")
    assert counting.pixels_of(io.BytesIO(png)) == counting.PIXELS.tolist()
    shown = markdown_to_safe_html(curve(events, "result/sample")[0][1])
    assert shown == f"<pre><code>{html.escape(counting.SAMPLE)}\n</code></pre>"
    assert set(events.PluginTagToContent("histograms")) == {"result/spread"}
    (spread,) = events.Tensors("result/spread")
    assert make_ndarray(spread.tensor_proto).tolist() == [[0, 2, 2], [2, 4, 3]]
    assert curve(events, "result/spread/not_finite") == [(4, 1)]


@pytest.mark.parametrize("shared", [False, True], ids=["own writers", "one writer"])
def test_failed_trials_that_are_dropped_leave_no_thread_or_file(tmp_path, shared):
    before, writers, lists = set(threading.enumerate()), [oo.TensorBoardWriter()], []
    for uid in range(5):
        writers.append(writers[0] if shared else oo.TensorBoardWriter())
        lists.append(obs := observers(tmp_path, writer=writers[-1]))
        obs.new_trial({}, uid)
        with pytest.raises(ZeroDivisionError):
            for step in obs.steps(9):
                obs.record(loss=uid + 0 / (step - 3))
    threads = set(threading.enumerate()) - before
    del obs, lists
    for thread in threads:
        thread.join(10)
    assert not any(thread.is_alive() for thread in threads)
    assert all(writer._file.closed for writer in writers[1:])
    for uid in range(5):
        assert curve(board(tmp_path / f"trial-{uid}"), "step/loss") == [(2, uid)]


def test_dropping_a_failed_trial_does_not_close_the_writer_for_the_next(tmp_path):
    writer = oo.TensorBoardWriter()
    failed = observers(tmp_path / "failed", writer=writer)
    failed.start_train()
    obs = observers(tmp_path / "next", writer=writer)
    for epoch in obs.epochs(2):
        failed = None
        obs.record(loss=epoch)
    assert [loss for _, loss in curve(board(tmp_path / "next"), "epoch/loss")] == [1, 2]
