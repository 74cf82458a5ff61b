"""The library is a guest in the user's process: it holds, changes and says nothing of theirs."""

import copy
import gc
import os
import pickle
import queue
import threading
import warnings
import weakref
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo
from olympus_obs.data.randomness import untouched_random
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error::olympus_obs.ObserverWarning")

DATA = TensorDataset(torch.randn(8, 2), torch.arange(8) % 2)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def whole_list(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    obs = oo.ObserverList(
        *(oo.Loss(), oo.Accuracy(), oo.F1(2), oo.Speed(), oo.NaNGuard(), oo.Progress()),
        oo.LearningRate(optimizer),
        oo.Validation(DataLoader(DATA, 4), loss_fn=F.cross_entropy),
        oo.EarlyStopping("validation_loss"),
        oo.Logger(folder, interval=1),
        oo.Checkpointer(
            folder, {"model": model, "optimizer": optimizer}, monitor="validation_loss"
        ),
        task=model,
    )
    return obs, optimizer


def train(obs, optimizer, in_body=lambda: None):
    for _ in obs.epochs(2):
        for x, y in obs.batches(DataLoader(DATA, 4)):
            loss = F.cross_entropy(logits := obs.task(x), y)
            loss.backward()
            optimizer.step()
            obs.record(loss=loss, predictions=logits)
            in_body()


@pytest.mark.parametrize("fails", [False, True])
def test_a_dropped_list_frees_its_model_with_the_collector_off(tmp_path, no_collector, fails):
    torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)  # Its first import holds the caller's frame.
    model = nn.Linear(2, 2)
    obs, optimizer = whole_list(model, tmp_path)
    try:  # noqa: SIM105 (a context manager would hold the traceback)
        train(obs, optimizer, lambda: 1 / (not fails))
    except ZeroDivisionError:
        pass
    gone = weakref.ref(model), weakref.ref(model.weight)
    del obs, optimizer, model
    assert [each() for each in gone] == [None, None]


def test_observers_that_outlive_their_list_still_answer(tmp_path, no_collector):
    obs, optimizer = whole_list(nn.Linear(2, 2), tmp_path)
    train(obs, optimizer)
    values, best = obs.value(), obs["Checkpointer"].best_path
    speed, validation, checkpointer = obs["Speed"], obs["Validation"], obs["Checkpointer"]
    del obs
    assert speed.value()["step_time"] == values["step_time"]
    assert validation.run()["validation_loss"] == values["validation_loss"]
    assert checkpointer.load_best() == best


def test_a_list_that_only_its_wrapper_holds_still_runs():
    seen = []
    callback = oo.Callback(on_end_batch=lambda task, step, *_: seen.append(step))
    assert list(oo.ObserverList(callback).steps(3)) == seen == [1, 2, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_model_that_holds_its_list_can_be_copied(tmp_path, duplicate):
    model, copies = nn.Linear(2, 2), []
    model.obs, optimizer = whole_list(model, tmp_path / "copied")
    train(model.obs, optimizer, lambda: copies.append(duplicate(model)))
    copies.append(last := duplicate(model))
    rows = oo.read_log(tmp_path / "copied")
    for each in copies:
        each.obs.end_batch(1, None, {"loss": 1.0})
        each.obs.end_train()
    assert oo.read_log(tmp_path / "copied") == rows
    assert [row["global_step"] for row in rows if row["kind"] == "step"] == [1, 2, 3, 4]
    assert last.obs.task is last
    assert last.obs.value()["loss"] == model.obs.value()["loss"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_list_without_files_goes_on_by_itself(duplicate):
    obs = oo.ObserverList(oo.Loss(), oo.Speed())
    for loss in obs.batches([1.0, 3.0]):
        obs.record(loss=torch.tensor(loss, requires_grad=True) * 1, batch_size=1)
        duplicate(obs)
    twin = duplicate(obs)
    twin.end_batch(3, None, {"loss": 8.0})
    assert (obs.value()["loss"], twin.value()["loss"]) == (2.0, 4.0)
    assert twin["Speed"].observers is twin


def test_an_observers_attributes_are_its_own():
    names = ["join", "triggers", "throttled", "modes", "name", "value_since", "is_pending"]
    names += ["default_schedule", "slow_to_read", "same_on_all_ranks", "observers", "_schedule"]

    class Own(oo.Observer):
        def __init__(self):
            super().__init__()
            vars(self).update(dict.fromkeys(names, "mine"))
            self.state.steps = []

        def on_end_batch(self, task, step, input=None, context=None):
            self.state.steps.append(step)

    obs = oo.ObserverList(own := Own().every(global_step=2))
    list(obs.steps(5))
    obs.report(print_fun=len)
    assert own.state.steps == [2, 4]
    assert [getattr(own, name) for name in names] == ["mine"] * len(names)


def test_the_view_of_the_run_cannot_be_changed():
    run = oo.ObserverList().run
    for name in (name for name, item in vars(type(run)).items() if isinstance(item, property)):
        with pytest.raises(AttributeError):
            setattr(run, name, getattr(run, name))


def test_the_interpreter_exits_in_silence_with_wrappers_alive(tmp_path):
    script = """
import sys, torch, olympus_obs as oo
def observers(name):
    folder = sys.argv[1] + name
    return oo.ObserverList(oo.Loss(), oo.Logger(folder), oo.Checkpointer(folder, {}))
one, other = observers("/a"), observers("/b")
loader = torch.utils.data.DataLoader(range(9), 2, shuffle=True)
epochs, batches, steps = one.epochs(3), one.batches(loader), other.steps(9, loader)
next(epochs), next(batches), next(steps)
one.record(loss=1.0)
torch.keep = epochs, batches, steps, one
"""
    assert python("-c", script, tmp_path).stderr == ""


def test_what_no_checkpoint_could_hold_is_published_as_text(tmp_path):
    obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}))
    for _ in obs.steps(1):
        obs.publish(path=Path("a"), days=[{"first": date(2020, 1, 2)}])
        obs.publish(year=np.datetime64("2020"), wide=np.longdouble(1))
    days = {"days": [{"first": "2020-01-02"}], "year": "2020-01-01"}
    assert obs.value() == {"path": "a", "wide": 1.0, **days}


def test_a_report_into_a_closed_pipe_does_not_end_the_training(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    obs = oo.ObserverList(oo.Loss())
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        for step in obs.steps(2):
            obs.record(loss=step)
            obs.report()
    assert obs.value() == {"loss": 1.5}


def test_a_tensor_in_state_goes_back_to_its_device(tmp_path, monkeypatch):
    class OnDevice(torch.Tensor):
        device = torch.device("meta", 0)

        def to(self, device, copy=False):
            return self.as_subclass(torch.Tensor).clone() if device == "cpu" else self

    class Keeper(oo.Observer):
        def __init__(self):
            self.state.sums = {}

    def run(steps):
        keeper = Keeper()
        for _ in oo.ObserverList(keeper, oo.Checkpointer(tmp_path, {})).steps(steps):
            keeper.state.sums["x"] = torch.ones(2).as_subclass(OnDevice)
        return keeper.state.sums["x"]

    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    run(1)
    assert run(1).tolist() == [1, 1]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert run(1).is_meta


@pytest.mark.parametrize("moves", [False, True])
def test_a_devices_generator_is_set_only_if_it_moved(monkeypatch, moves):
    state, sets = torch.zeros(1, dtype=torch.uint8), []
    for name, function in {
        "is_initialized": lambda: True,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_rng_state": lambda index: state.clone(),
        "get_rng_state_all": lambda: [state.clone()],
        "set_rng_state": lambda saved, index: sets.append(saved.item()),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with untouched_random():
        state += moves
    assert sets == [0] * moves


def draws_globally(batches, over):
    while not over.is_set():
        batches.put(torch.randint(100, (4,)))


def draws_its_own(batches, over):
    source = torch.Generator()
    while not over.is_set():
        batches.put(torch.randint(100, (4,), generator=source))


def draws_nothing(batches, over):
    while not over.is_set():
        batches.put(torch.zeros(4))


@pytest.mark.parametrize("work", [draws_globally, draws_its_own, draws_nothing])
def test_a_thread_whose_draws_validation_winds_back_is_named(work):
    batches, over = queue.Queue(1), threading.Event()
    thread = threading.Thread(target=work, args=(batches, over), name="prefetcher")
    thread.start()
    obs = oo.ObserverList(oo.Validation([DATA[:]], loss_fn=F.cross_entropy), task=nn.Linear(2, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in obs.epochs(2):
            batches.get()
    over.set()
    while thread.is_alive():
        batches.empty() or batches.get()
    assert ["'prefetcher'" in str(w.message) for w in caught] == [True] * (work is draws_globally)
