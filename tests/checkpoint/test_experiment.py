"""Another experiment gets no earlier run's folder, and a run that only goes on does."""

import collections
import copy
import json
import runpy
from pathlib import Path

import pytest
import torch

import olympus_obs as oo
from olympus_obs.runs import source
from tests.checkpoint.test_changes import contents_of

pytestmark = pytest.mark.filterwarnings("ignore:This script differs")
SECRET = "Xk3madeUp9Qw7Zr1Tb5Ny8"


def train(directory, parameters, trial=None, **options):
    settings = {"epochs": 2, "rate": 0.1, "beta1": 0.9} | parameters
    optimizer = torch.optim.Adam([torch.zeros(1)], settings["rate"], (settings["beta1"], 0.99))
    checkpointer = oo.Checkpointer(directory, {"adam": optimizer}, **options)
    table = oo.TrialTable("loss", directory=directory)
    obs = oo.ObserverList(
        oo.Loss(), oo.Logger(directory), checkpointer, table, parameters=parameters
    )
    if trial:
        obs.new_trial(trial, "a")
    return [epoch for epoch in obs.epochs(settings["epochs"]) if not obs.record(loss=1.0)]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": (2, 3)},
        {"layers": (2, 3)},
        {"warmup_steps": (2, 3)},
        {"model": ("org/small", "org/large")},
        {"model_name_or_path": ("small", "large")},
        {"net": ({"width": 8}, {"width": 16})},
        {"dropout": (0.1, 0.2), "rate": (0.1, 0.05)},
    ],
)
def test_other_parameters_are_refused_with_nothing_touched(tmp_path, change):
    old, new = ({n: p[side] for n, p in (change | {"epochs": (2, 3)}).items()} for side in (0, 1))
    train(tmp_path, old)
    before, name = contents_of(tmp_path), next(iter(change))
    with pytest.raises(ValueError, match=rf"(?s)  {name}.*resume=False.*may_change=\['{name}"):
        train(tmp_path, new)
    assert contents_of(tmp_path) == before
    assert train(tmp_path, new, may_change=[name]) == [3]


def test_length_paths_secrets_and_settings_may_change(tmp_path):
    old = {"epochs": 2, "data_dir": "a", "table": "/a/b.csv", "resume": False, "api_key": None}
    new = {"epochs": 3, "data_dir": "b", "table": "/c/b.csv", "resume": True, "api_key": SECRET}
    train(tmp_path, old | {"rate": 0.1, "beta1": 0.9})
    assert train(tmp_path, new | {"rate": 0.2, "beta1": 0.5}) == [3]


def test_a_trial_that_is_refused_keeps_its_record(tmp_path):
    train(tmp_path, {"seed": 0}, trial={"width": 1})
    before = contents_of(tmp_path)
    with pytest.raises(ValueError, match="seed"):
        train(tmp_path, {"seed": 1}, trial={"width": 1})
    assert contents_of(tmp_path) == before


def test_a_finished_run_is_no_result_of_another_seed(tmp_path):
    def seeded(seed, epochs, **options):
        torch.manual_seed(seed) if seed else torch.seed()
        return train(tmp_path, {"epochs": epochs}, **options)

    assert [seeded(1, 2), seeded(2, 3), seeded(1, 3), seeded(None, 3)] == [[1, 2], [3], [], []]
    before = contents_of(tmp_path)
    with pytest.raises(ValueError, match="initial_seed: was 1, is 2"):
        seeded(2, 3)
    assert contents_of(tmp_path) == before
    assert seeded(2, 3, may_change=["torch.initial_seed"]) == []


def test_a_branch_may_differ(tmp_path):
    train(tmp_path / "a", {"seed": 0})
    assert train(tmp_path / "b", {"seed": 1, "epochs": 3}, resume=tmp_path / "a") == [3]


def test_no_file_has_a_secret_and_a_checkpoint_that_had_one_goes_on(tmp_path):
    train(tmp_path, {"api_key": SECRET}, trial={"hf_token": SECRET})
    assert [p.name for p, data in contents_of(tmp_path).items() if SECRET.encode() in data] == []
    for path in tmp_path.rglob("*.pt"):
        saved = torch.load(path) | {"trial": json.dumps({"hf_token": SECRET})}
        saved["settings"]["parameters"] = {"api_key": SECRET, "hf_token": SECRET}
        del saved["settings"]["source"], saved["settings"]["progress"]
        torch.save(saved, path)
    assert train(tmp_path, {"api_key": SECRET, "epochs": 3}, trial={"hf_token": SECRET}) == [3]
    assert SECRET.encode() not in max(tmp_path.rglob("*.pt")).read_bytes()


SCRIPT = """import torch
import olympus_obs as oo

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), 0.5)
checkpointer = oo.Checkpointer("run", {"model": model, "sgd": optimizer}, may_change=FREE)
obs = oo.ObserverList(oo.Logger("run"), oo.EarlyStopping("score", "min", patience=9), checkpointer)
for epoch in obs.epochs(3):
    obs.publish(score=1.0)
    if epoch == STOP:
        obs.request_stop("pre-empted")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    def run(edits, stop=None, free=()):
        text, path = SCRIPT, tmp_path / "train.py"
        for old, new in edits.items():
            text = text.replace(old, new)
        path.write_bytes(text.encode())
        with source.launched(["train.py"], path, None):
            return runpy.run_path(str(path), {"STOP": stop, "FREE": free})["obs"].clock.epoch

    monkeypatch.chdir(tmp_path)
    return run


LONGER = {"epochs(3)": "epochs(5)"}


@pytest.mark.parametrize(
    ("base", "edits"),
    [
        ({}, {"ReLU": "Tanh"}),
        ({}, {"ReLU": "Tanh"} | LONGER),
        ({}, {"seed(0)": "seed(1)"} | LONGER),
        ({"patience=9": "patience=1"}, {"ReLU": "Tanh"}),
    ],
)
def test_edited_source_in_a_finished_folder_is_refused(script, tmp_path, base, edits):
    script(base)
    before = contents_of(tmp_path / "run")
    with pytest.raises(ValueError, match=r"train\.py: edited"):
        script(base | edits)
    assert contents_of(tmp_path / "run") == before
    script(base | edits, free=["train.py"])


def test_comments_line_ends_and_a_longer_loop_are_no_other_experiment(script):
    script({})
    assert script({"\n": "  # Note\r\n\r\n"}) == 3
    assert script(LONGER | {"0.5": "5e-2"}) == 5


def test_edited_source_in_an_unfinished_run_goes_on(script):
    assert (script({}, stop=1), script({"ReLU": "Tanh"})) == (1, 3)


def test_a_secret_in_a_saved_dict_is_left_out_and_stays_the_scripts(tmp_path):
    for count in (1, 2):
        state = {"args": {"api_key": f"{SECRET}{count}"}, "count": count}
        list(oo.ObserverList(oo.Checkpointer(tmp_path, {"state": state})).steps(count))
    assert state == {"args": {"api_key": f"{SECRET}2"}, "count": 1}
    assert not any(SECRET.encode() in data for data in contents_of(tmp_path).values())


def test_a_parameter_that_grows_as_the_loop_does_is_no_length(tmp_path):
    def run(count):
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}), parameters={"layers": count})
        list(obs.epochs(count))

    run(2)
    with pytest.raises(ValueError, match="layers"):
        run(3)


def test_a_number_of_steps_is_no_length_if_the_loop_is_as_long_as_before(tmp_path):
    train(tmp_path, {"num_steps": 35})
    with pytest.raises(ValueError, match="num_steps"):
        train(tmp_path, {"num_steps": 70})


def test_the_second_of_two_loops_may_grow(script):
    second = {'"pre-empted")\n': '"")\nlist(obs.epochs(4))\n'}
    assert script(second) == 4
    assert script(second | {"epochs(4)": "epochs(6)"}) == 6


@pytest.mark.parametrize("layer", [torch.nn.Tanh(), torch.nn.Dropout(0.2)])
def test_a_notebooks_edited_layer_in_a_finished_folder_is_refused(tmp_path, layer):
    def cell(layer):
        list(
            oo.ObserverList(oo.Checkpointer(tmp_path, {"net": torch.nn.Sequential(layer)})).steps(1)
        )

    cell(torch.nn.Dropout(0.1))
    cell(torch.nn.Dropout(0.1, inplace=True))
    with pytest.raises(ValueError, match=r"net\.0: was 'Dropout"):
        cell(layer)


def test_without_parameters_a_finished_run_goes_by_the_command_line(tmp_path):
    def run(*words, steps=1):
        with source.launched(["train.py", *words], tmp_path / "train.py", b""):
            return list(oo.ObserverList(oo.Checkpointer(tmp_path / "run", {})).steps(steps))

    run("--seed", "1", "--steps=1", "--data-dir", "a")
    assert run("--seed=1", "--steps=1", "--data-dir", "b", "--evaluate") == []
    with pytest.raises(ValueError, match="--seed: was 1, is 2"):
        run("--seed", "2")
    assert run("--seed", "1", "--steps=2", steps=2) == [2]


@pytest.mark.parametrize("place", ["parameters", "published", "reason", "objects"])
def test_a_secret_of_any_shape_is_in_no_file_and_no_report(tmp_path, capsys, place):
    secrets = [f"{place}{i}{SECRET}" for i in range(4)]  # Each is new to this process.
    url = f"postgresql://me:{secrets[0]}@db.invalid/a"
    plain = {"db": url, "api_keys": [secrets[1]], "jobs": [{"password": secrets[2]}]}
    login = collections.namedtuple("Login", "user password")("me", secrets[1])
    odd = {"db": Path(url), "login": login, "api_keys": {secrets[2]}}
    given = copy.deepcopy(plain)
    for count in (1, 2):
        checkpointer = oo.Checkpointer(tmp_path, {"state": given} if place == "objects" else {})
        parameters = odd if place == "parameters" else None
        obs = oo.ObserverList(oo.Logger(tmp_path), checkpointer, parameters=parameters)
        for _ in obs.steps(count):
            if place == "published":
                obs.publish(**plain, note=oo.Text(f"api_key={secrets[3]}"), token=50000)
            elif place == "reason":
                obs.request_stop(f"{url} is down")
    obs.report()
    assert SECRET not in "".join(capsys.readouterr()) and given == plain
    assert [p.name for p, data in contents_of(tmp_path).items() if SECRET.encode() in data] == []
    assert place != "published" or oo.read_log(tmp_path)[-1]["token"] == 50000


def test_the_last_phase_may_grow_but_keeps_no_result_of_a_shorter_first_one(tmp_path):
    def job(first, second):
        torch.manual_seed(0)
        model, parameters = torch.nn.Linear(2, 2), {"finetune_epochs": second}
        for phase, epochs in (("pretrain", first), ("finetune", second)):
            checkpointer = oo.Checkpointer(tmp_path / phase, {"model": model})
            obs = oo.ObserverList(checkpointer, parameters=parameters)
            for _ in obs.epochs(epochs):
                model.weight.data /= 2
        return obs.clock.epoch

    assert [job(1, 1), job(1, 1), job(1, 2)] == [1, 1, 2]
    with pytest.raises(ValueError, match=r"earlier_phase\.updates: was 1, is 2"):
        job(2, 2)


def test_a_warm_up_that_a_schedule_reads_from_a_dict_may_be_edited(tmp_path):
    def last_rate(config):
        sgd = torch.optim.SGD([torch.zeros(1)], 1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(sgd, lambda step: step / config["warmup"])
        checkpointer = oo.Checkpointer(tmp_path, {"sgd": sgd, "schedule": schedule})
        for _ in oo.ObserverList(checkpointer, parameters=config).steps(config["steps"]):
            rate = sgd.param_groups[0]["lr"]
            sgd.step()
            schedule.step()
        return rate

    assert [last_rate({"warmup": w, "steps": n}) for w, n in [(4, 2), (8, 3)]] == [1 / 4, 2 / 8]


def test_a_secret_in_an_objects_own_state_is_left_out_and_stays_the_scripts(tmp_path):
    class Client(torch.nn.Module):
        def get_extra_state(self):
            return self.config

        def set_extra_state(self, state):
            self.config = state

    class Notifier(oo.Observer):
        pass

    for count in (1, 2):
        client, notifier = Client(), Notifier()
        client.config = {"acme_key": f"own{count}{SECRET}", "calls": 0}
        notifier.state.password = f"pw{count}"
        checkpointer = oo.Checkpointer(tmp_path, {"client": client})
        for _ in oo.ObserverList(notifier, checkpointer).steps(count):
            client.config["calls"] += 1
    assert client.config == {"acme_key": f"own2{SECRET}", "calls": 2}
    assert notifier.state.password == "pw2"
    checkpointer.export(tmp_path / "client.pt", "client")
    files = contents_of(tmp_path).values()
    assert not any(secret.encode() in data for data in files for secret in (SECRET, "pw1", "pw2"))
