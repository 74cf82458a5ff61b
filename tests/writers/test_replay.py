"""Runs are saved at step 16 and interrupted in step 22, so steps 17 to 21 run twice."""

import io
import json
import math
import random
import re
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo
from olympus_obs.writers.replay import compare_logs, is_repeatable
from tests.metrics import built_ins


def run(folder, values=lambda step: {"loss": step}, *observers, until=24, logger=None, **options):
    logger = logger or oo.Logger(folder, 1)
    objects = options.pop("objects", {})
    saver = oo.Checkpointer(folder, objects, may_change=["lr"]).every(global_step=16)
    obs = oo.ObserverList(oo.Loss(), *observers, logger, saver, **options)
    with suppress(InterruptedError), obs:
        for step in obs.steps(24):
            if step > until:
                raise InterruptedError
            obs.record(**values(step))
    return json.loads((folder / "run.json").read_text())


def verdict(folder, old, new, observers=tuple):
    run(folder, old, *observers(), until=21)
    (resume,) = run(folder, new, *observers())["resumes"]
    return resume["replay"]


def test_state_that_is_not_saved_is_found_out(tmp_path):
    draws = [1 / count for count in range(1, 25)]
    first, second = iter(draws), iter(draws)
    message = f"differs at step 17, where 'loss' is {draws[0]:.6g} and was {draws[16]:.6g}.*objects"
    with pytest.warns(oo.ObserverWarning, match=message) as caught:
        found = verdict(tmp_path, lambda _: {"loss": next(first)}, lambda _: {"loss": next(second)})
    assert (found, len(caught)) == ("differs", 1)


def test_what_is_saved_replays_equal(tmp_path):
    for until in (21, 24):
        own = random.Random(0)
        values = lambda _: {"loss": own.random() + torch.rand(())}  # noqa: B023, E731
        info = run(tmp_path, values, until=until, objects={"own": own})
    assert info["resumes"] == [{"global_step": 16, "changed": {}, "replay": "equal"}]


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ({17: 1 + 1e-6, 18: 2}, "close"),
        ({18: 1 + 1e-6, 19: 2}, "close"),
        ({22: 2}, "equal"),
        ({17: 1.001}, "differs"),
        ({21: 2}, "differs"),
        ({17: math.nan}, "differs"),
    ],
)
def test_the_first_row_that_is_not_equal_decides(tmp_path, recwarn, factors, expected):
    old, new = lambda s: {"loss": s}, lambda s: {"loss": s * factors.get(s, 1)}
    assert verdict(tmp_path, old, new) == expected
    assert len(recwarn) == (expected == "differs")


@pytest.mark.parametrize(("drift", "expected"), [(1e-6, "close"), (0, "differs")])
def test_rounding_may_change_a_prediction(tmp_path, recwarn, drift, expected):
    def values(loss, score):
        scores = torch.tensor([[0, score]])
        return lambda _: {"loss": loss, "predictions": scores, "targets": torch.tensor([1])}

    old, new = values(1.0, 1e-8), values(1 + drift, -1e-8)
    assert verdict(tmp_path, old, new, lambda: [oo.Accuracy()]) == expected


def test_what_is_not_finite_equals_itself(tmp_path):
    assert verdict(tmp_path, *[lambda _: {"loss": math.nan}] * 2) == "equal"


@pytest.mark.parametrize(("old", "new"), [(8, 8), (4, 1), (1, 4)])
def test_rows_that_cover_other_steps_are_not_compared(tmp_path, old, new):
    run(tmp_path, until=21, logger=oo.Logger(tmp_path, old))
    assert run(tmp_path, logger=oo.Logger(tmp_path, new))["resumes"][0]["replay"] == "unchecked"


@pytest.mark.parametrize(("timed", "expected"), [("Scalar", "equal"), ("Logger", "unchecked")])
def test_what_a_clock_decides_is_left_aside(tmp_path, timer, timed, expected):
    for until, pace in (21, 1), (24, 0.7):

        def values(step, pace=pace):
            timer.advance(pace)
            return {"loss": step, "x": step, "tok/s": pace}

        slowest = {"step_time": {"method_name": "max", "log_name": "slowest"}}
        parts = {"Scalar": oo.Scalar("x"), "Logger": oo.Logger(tmp_path, 1, custom_keys=slowest)}
        parts[timed].every(seconds=2)
        others = parts["Scalar"], oo.Speed(), oo.Scalar("tok/s")
        info = run(tmp_path, values, *others, until=until, logger=parts["Logger"], timer=timer)
    assert info["resumes"][0]["replay"] == expected


def test_names_of_timings_and_memory_are_known():
    machine = "step_time eta gpu_mem wallTime tokens_per_sec it/s load_ms peak_GiB elapsed mfu"
    machine += " wallclock time_cost loss_time"
    others = "loss beta theta timestep mse rms items member sentiment lr bleu/test steps"
    others += " test_speed_mae memory_loss test/time_series_mse"
    assert list(filter(is_repeatable, f"{machine} {others}".split())) == others.split()


def test_parameters_stay_and_each_resume_says_what_changed(tmp_path, recwarn):
    run(tmp_path, until=17, parameters={"lr": 0.01, "tags": {"a", "b"}})
    run(tmp_path, parameters={"lr": 0.005, "tags": {"b", "a"}})
    info = run(tmp_path, parameters={"lr": 0.005, "tags": {"a", "b"}})
    assert info["parameters"] == {"lr": 0.01, "tags": "{'a', 'b'}"}
    assert info["resumes"] == [
        {"global_step": 16, "changed": {"lr": [0.01, 0.005]}, "replay": "equal"},
        {"global_step": 24, "changed": {}, "replay": "unchecked"},
    ]


def test_a_branch_from_another_run_has_a_log_of_its_own(tmp_path):
    source = run(tmp_path / "source", until=21)
    (checkpoint,) = (tmp_path / "source/checkpoints").glob("*.pt")
    saver = oo.Checkpointer(tmp_path / "branch", {}, resume=checkpoint)
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path / "branch", 1), saver)
    for step in obs.steps(18):
        obs.record(loss=step)
    assert json.loads((tmp_path / "branch/run.json").read_text())["id"] != source["id"]
    assert logged_steps(tmp_path / "branch") == [17, 18]
    assert logged_steps(tmp_path / "source") == list(range(1, 22))


def test_a_list_that_trains_on_has_not_resumed(tmp_path):
    obs = oo.ObserverList(oo.Logger(tmp_path))
    for steps in (2, 4):
        list(obs.steps(steps))
        obs.publish(test=1)
    assert json.loads((tmp_path / "run.json").read_text())["resumes"] == []


# Files that others touched before the resume


def logged_steps(folder):
    return [row["global_step"] for row in oo.read_log(folder)]


@pytest.mark.parametrize("deleted", [3, 16, 18])
def test_after_a_line_was_deleted_each_step_comes_at_most_once(tmp_path, recwarn, deleted):
    run(tmp_path, until=21)
    log = tmp_path / "metrics.jsonl"
    log.write_text(re.sub(rf'.*"global_step":{deleted},.*\n', "", log.read_text()))
    assert run(tmp_path)["resumes"][0]["replay"] == "equal"
    assert logged_steps(tmp_path) == [s for s in range(1, 25) if s != deleted or s > 16]
    assert ["had 16 rows" in str(w.message) for w in recwarn] == [True] * (deleted <= 16)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace('":', '": ').rstrip().encode(),
    ],
    ids=["Notepad", "PowerShell", "an old Mac", "a formatter"],
)
def test_files_that_an_editor_saved_resume_as_clean_ones(tmp_path, save):
    before = run(tmp_path, until=21)
    for name in ("metrics.jsonl", "train.log", "run.json"):
        (tmp_path / name).write_bytes(save((tmp_path / name).read_text()))
    after = run(tmp_path)
    assert (after["id"], after["resumes"][0]["replay"]) == (before["id"], "equal")
    assert logged_steps(tmp_path) == list(range(1, 25))
    text = (tmp_path / "train.log").read_text("utf-8-sig")
    assert re.findall(r"step (\d+)/", text) == [str(step) for step in range(1, 25)]


@pytest.mark.parametrize("data", [b"", b"\0" * 300, b'{"version": 2, "id'])
def test_a_damaged_description_is_written_anew(tmp_path, data):
    before = run(tmp_path, until=21, parameters={"lr": 1})
    (tmp_path / "run.json").write_bytes(data)
    with pytest.warns(oo.ObserverWarning, match="run.json is damaged.*written anew"):
        after = run(tmp_path, parameters={"lr": 1})
    assert (after["id"], after["parameters"]) == (before["id"], {"lr": 1})
    assert (tmp_path / "rewound/1/run.json").read_bytes() == data
    assert logged_steps(tmp_path) == list(range(1, 25))


def test_a_newer_folder_is_refused_and_left_as_it_is(tmp_path):
    newer = json.dumps(run(tmp_path, until=21) | {"version": 99})
    (tmp_path / "run.json").write_text(newer)
    with pytest.raises(ValueError, match=r"run\.json has format version 99"):
        run(tmp_path)
    assert (tmp_path / "run.json").read_text() == newer
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 21


@pytest.mark.parametrize("regressing", [False, True])
def test_an_unchanged_script_with_every_built_in_replays_equal(tmp_path, regressing):
    contexts = list(built_ins.batches(16, regressing))

    def script(until):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 3))
        optimizer = torch.optim.Adam(model.parameters())
        objects = {"model": model, "optimizer": optimizer}
        objects["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        data = TensorDataset(torch.randn(24, 4), torch.arange(24) % 3)
        loader = DataLoader(data, 6, shuffle=True)
        metrics = built_ins.REGRESSING if regressing else built_ins.CLASSIFYING | built_ins.WRAPPED
        obs = oo.ObserverList(
            *(make() for make in metrics.values()),
            *(oo.Speed(1, 1), oo.Memory(), oo.LearningRate(optimizer), oo.NaNGuard()),
            *(oo.Progress(file=io.StringIO()), oo.TimeLimit(1e6)),
            *(oo.Gradients(), oo.Health(ignore=["data-bound"])),
            oo.Validation(loader, loss_fn=F.cross_entropy),
            oo.Evaluate(lambda: {"noise": torch.rand(()), "note": oo.Text("a")}),
            oo.EarlyStopping("validation_loss", patience=9),
            oo.Logger(tmp_path, 2),
            oo.Checkpointer(tmp_path, objects).every(global_step=7),
            task=model,
        )
        with suppress(InterruptedError), obs:
            for _ in obs.epochs(4):
                for x, y in obs.batches(loader):
                    if obs.clock.global_step == until:
                        raise InterruptedError
                    optimizer.zero_grad()
                    (loss := F.cross_entropy(model(x), y)).backward()
                    optimizer.step()
                    objects["scheduler"].step()
                    obs.record(**contexts[obs.clock.global_step] | {"loss": loss, "batch_size": 6})
        return obs.run.annotations["resumes"]

    script(until=13)
    assert script(until=None) == [{"global_step": 7, "changed": {}, "replay": "equal"}]


def test_two_whole_logs_are_compared_from_their_first_rows():
    def log(*losses):
        row = {"kind": "step", "epoch": 0, "step_time": random.random()}
        return [row | {"global_step": step, "loss": loss} for step, loss in enumerate(losses)]

    assert compare_logs(log(1.0, 2.0), log(1.0, 2.0), {}) == ("equal", None, None)
    assert compare_logs(log(1.0, 2.0), log(1.0, 2.00001), {})[:2] == ("close", 1)
    assert compare_logs(log(1.0, 2.0), log(3.0, 2.0), {}) == ("differs", 0, ("loss", 1.0, 3.0))
    assert compare_logs(log(), log(1.0), {}).verdict == "unchecked"
