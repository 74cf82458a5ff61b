"""Users' own observers, and the list as a container."""

import copy
import dataclasses
from collections import Counter, deque

import numpy as np
import pytest
import torch

import olympus_obs as oo
from olympus_obs.observers import MetricList
from olympus_obs.observers.observer import Metric
from tests.support import Recorder, feed, through_a_file


class WorstLoss(oo.Observer):
    frequency_new_batch = 1

    def __init__(self):
        super().__init__()
        self.state.worst = 0.0

    def on_end_batch(self, task, step, input=None, context=None):
        self.state.worst = max(self.state.worst, context["loss"].item())

    def value(self):
        return {"worst_loss": self.state.worst}


def test_an_own_observer_is_reported_and_saved():
    obs = feed(
        MetricList(WorstLoss(), name="train"), *({"loss": torch.tensor(n)} for n in (1, 3, 2))
    )
    other = oo.ObserverList(WorstLoss(), name="train")
    other.load_state_dict(through_a_file(obs.state_dict()))
    assert other.value() == {"train_worst_loss": 3}
    assert (WorstLoss.name(), Metric) == ("WorstLoss", oo.Observer)


def test_dataclasses_aliases_and_a_forgotten_init_work():
    class Counting(oo.Observer):
        def on_end_batch(self, task, step, input=None, context=None):
            self.state.steps = [*getattr(self.state, "steps", []), step]

    @dataclasses.dataclass
    class Fields(Counting):
        frequency_new_batch: int = 2
        priority: str = "HIGH"

    class Forgetful(Counting):
        frequency_batch = 3

        def __init__(self):
            pass

    obs = feed(oo.ObserverList(Forgetful(), Fields(), Fields(4), Fields(4)), *[{}] * 6)
    assert [o.state.steps for o in obs] == [[2, 4, 6], [4], [4], [3, 6]]


def test_higher_priorities_run_first_and_ties_keep_their_order():
    calls = []
    priorities = {"a": 0, "b": "BELOW_NORMAL", "c": 7, "d": 0, "e": "HIGH"}
    obs = oo.ObserverList()
    for key, priority in priorities.items():
        hook = lambda *args, key=key: calls.append(key)  # noqa: E731
        obs.append(oo.Callback(on_end_batch=hook, priority=priority), key)
    obs.end_batch(1)
    obs["b"].priority = 99
    obs.end_batch(2)
    assert "".join(calls) == "ecadb" + "becad"
    assert obs[0] is obs.get("b")


def test_keys():
    first, second = oo.Loss(), oo.Loss(name="other")
    obs = oo.ObserverList(first, second)
    assert (obs["Loss"], obs["Loss_2"], obs.get("nothing", 5), len(obs)) == (first, second, 5, 2)
    with pytest.raises(ValueError, match="taken"):
        obs.append(oo.Speed(), "Loss")
    with pytest.raises(ValueError, match="already"):
        obs.append(first)
    with pytest.raises(KeyError, match="Loss, Loss_2"):
        obs["Los"]


def test_mistakes_show_at_append():
    class Signature(oo.Observer):
        def on_end_batch(self, step):
            pass

    class Misspelt(oo.Observer):
        def on_batch_end(self, task, step, input=None, context=None):
            pass

    class NeverDue(oo.Observer):
        def on_end_epoch(self, task, epoch, context):
            pass

    with pytest.raises(TypeError, match=r"Signature.on_end_batch.*task, step, input, context"):
        oo.ObserverList(Signature(frequency_new_batch=1))
    with pytest.warns(oo.ObserverWarning, match="Did you mean on_end_batch"):
        oo.ObserverList(Misspelt())
    with pytest.warns(oo.ObserverWarning, match="frequencies are 0"):
        oo.ObserverList(NeverDue())
    with pytest.raises(TypeError, match=r"Loss\(\)"):
        oo.ObserverList(oo.Loss)
    assert len(oo.ObserverList(NeverDue(frequency_new_epoch=0))) == 1


def test_an_observer_reaches_its_list():
    class Stopper(oo.Observer):
        frequency_new_batch = 1

        def on_end_batch(self, task, step, input=None, context=None):
            if self.observers.value()["loss"] > 2:
                self.observers.request_stop("too high")

    obs = oo.ObserverList(oo.Loss(), Stopper())
    for step in obs.steps(100):
        obs.record(loss=step)
    assert (obs.clock.global_step, obs.stop_reason) == (4, "too high")


def test_two_observers_that_give_one_name_raise():
    obs = feed(oo.ObserverList(oo.Loss(), oo.Scalar("loss")), {"loss": 1})
    with pytest.raises(ValueError, match="Loss and Scalar both give a value named 'loss'"):
        obs.value()
    obs = feed(oo.ObserverList(oo.Loss()), {"loss": 1})
    with pytest.raises(ValueError, match="Loss and publish"):
        obs.publish(loss=2)
    assert obs.value() == {"loss": 1}


def test_published_values_are_plain():
    obs = oo.ObserverList()
    obs.publish(a=torch.tensor(0.5), b=np.float32(2), c=np.arange(2))
    assert obs.value() == {"a": 0.5, "b": 2.0, "c": [0, 1]}
    assert type(obs.value()["b"]) is float


def test_state_is_a_copy_and_keeps_its_types():
    observer = Recorder()
    fields = {"array": np.arange(3), "recent": deque([1], 2), "counts": Counter("aab")}
    vars(observer.state).update(fields, tensor=torch.zeros(2), nested={"list": [1]})
    state = observer.state_dict()
    observer.state.tensor += 1
    observer.state.nested["list"].append(2)
    newer = Recorder()
    newer.state.added_later = 7
    newer.load_state_dict(through_a_file(state))
    got = newer.state
    assert (got.tensor.tolist(), got.nested, got.added_later) == ([0, 0], {"list": [1]}, 7)
    assert (got.array.sum(), got.recent.maxlen, got.counts["z"]) == (3, 2, 0)


def test_from_config():
    scalar = oo.Scalar.from_config({"key": "x", "every": {"batch": 2}, "priority": "HIGH"})
    assert (scalar.key, scalar.frequency_batch, scalar.priority) == ("x", 2, 50)
    validation = oo.Validation.from_config({"loader": [], "metrics": [scalar]})
    assert list(validation.metrics) == [scalar]


def test_costs_say_where_the_time_went(timer):
    def loader():
        for batch in range(4):
            timer.advance(1)
            yield batch

    obs = oo.ObserverList(oo.Callback(on_end_batch=lambda *args: timer.advance(2)), timer=timer)
    for _ in obs.epochs(1):
        for _ in obs.batches(loader()):
            timer.advance(7)
    printed = []
    assert obs.report_costs(print_fun=printed.append) == {"Callback": {"seconds": 8, "calls": 4}}
    assert [" ".join(line.split()) for line in printed[0].splitlines()[2:]] == [
        "waiting for data 4 s 10.0%",
        "training step 28 s 70.0%",
        "Callback 8 s 20.0% 4 2 s",
        "total 40 s 100.0%",
    ]


def test_an_observer_may_have_an_attribute_called_name():
    observer = WorstLoss()
    observer.name = "mine"
    obs = oo.ObserverList(observer)
    for loss in (2.0, 1.0):
        obs.new_trial({}, loss)
        obs.end_batch(1, None, {"loss": torch.tensor(loss)})
    assert obs.value() == {"worst_loss": 1}


def test_a_state_that_is_no_namespace_is_named():
    observer = WorstLoss()
    observer.state = {}
    with pytest.raises(TypeError, match=r"WorstLoss\.state is a dict"):
        oo.ObserverList(observer)


def test_a_deep_copy_of_a_running_list_goes_its_own_way():
    obs = oo.ObserverList(Recorder(), oo.Progress())
    obs.end_batch(1)
    (twin := copy.deepcopy(obs)).end_batch(2)
    assert [each["Recorder"].named("start_batch") for each in (obs, twin)] == [[1], [1, 2]]
