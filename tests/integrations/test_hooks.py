import pytest

import olympus_obs as oo
from olympus_obs.integrations import ClassyHook, HookBase


def noting(word):
    return lambda self, task: task.append(word)


class Classy(ClassyHook):
    on_start, on_phase_start, on_end = noting("start"), noting("("), noting("end")
    on_phase_end = noting(")")
    on_forward = ClassyHook._noop

    def __init__(self):
        super().__init__()
        self.state.steps = []

    def on_step(self, task):
        task.append("step")
        self.state.steps.append(1)

    def value(self):
        return {"steps": len(self.state.steps)}


class ClassyWithOwnState(ClassyHook):
    on_start = on_phase_start = on_phase_end = on_end = ClassyHook._noop

    def __init__(self):
        self.steps = []

    def on_step(self, task):
        self.steps.append(1)

    def get_classy_state(self):
        return super().get_classy_state() | {"steps": self.steps}

    def set_classy_state(self, state):
        self.steps = state["steps"]

    def value(self):
        return {"steps": len(self.steps)}


class Detectron(HookBase):
    def __init__(self):
        self._steps = 0

    def before_train(self):
        self.trainer.append("start")

    def before_step(self):
        self.trainer.append("<")

    def after_step(self):
        self.trainer.append(">")
        self._steps += 1

    def after_train(self):
        self.trainer.append("end")

    def state_dict(self):
        return {"steps": self._steps}

    def load_state_dict(self, state):
        self._steps = state["steps"]

    def value(self):
        return {"steps": self._steps}


def train(obs, epochs=1, updates=(False, True, True)):
    for _ in obs.epochs(epochs):
        for update in obs.batches(updates):
            obs.task.append("work")
            obs.record(update=update)
    return " ".join(obs.task)


def test_classy_order():
    phase = "( work work step work step )"
    assert train(oo.ObserverList(Classy(), task=[]), 2) == f"start {phase} {phase} end"


def test_detectron_order():
    assert train(oo.ObserverList(Detectron(), task=[])) == "start < work work > < work > end"


@pytest.mark.parametrize(
    ("hook", "expected"), [(Classy, "start ( work work step ) end"), (Detectron, "work < > end")]
)
def test_a_hook_can_be_throttled(hook, expected):
    obs = oo.ObserverList(hook().every(global_step=2), task=[])
    assert train(obs, updates=[True, True]).endswith(expected)


def test_a_loop_of_end_calls_gets_each_method_once():
    obs = oo.ObserverList(Detectron(), task=[])
    for step, update in enumerate([False, True, True]):
        obs.end_batch(step, None, {"update": update})
    obs.end_train()
    assert " ".join(obs.task) == "start < > < > end"


@pytest.mark.parametrize("hook", [Classy, ClassyWithOwnState, Detectron])
def test_state_is_checkpointed(tmp_path, hook):
    for epochs in (1, 3):
        obs = oo.ObserverList(hook(), oo.Checkpointer(tmp_path, {}), task=[])
        calls = train(obs, epochs)
    assert (obs.value(), calls.count("work")) == ({"steps": 6}, 6)
    assert calls.count("start") == (hook is not ClassyWithOwnState)


@pytest.mark.parametrize("hook", [Classy, ClassyWithOwnState, Detectron])
def test_each_trial_starts_clean(hook):
    obs = oo.ObserverList(hook(), task=[])
    for uid in range(3):
        obs.new_trial({}, uid)
        train(obs)
        assert obs.value() == {"steps": 2}


def test_after_train_also_follows_an_exception():
    obs = oo.ObserverList(Detectron(), task=[])
    with pytest.raises(ZeroDivisionError), obs:
        for _ in obs.steps(2):
            raise ZeroDivisionError
    assert obs.task == ["start", "<", "end"]


@pytest.mark.parametrize(
    ("base", "name"), [(ClassyHook, "on_forward"), (HookBase, "after_backward")]
)
def test_a_method_inside_the_step_warns(base, name):
    with pytest.warns(oo.ObserverWarning, match=f"Old defines {name}, which nothing calls"):
        oo.ObserverList(type("Old", (base,), {name: noting("never")})())


def test_hooks_keep_their_usual_attributes():
    classy, base = ClassyHook(), HookBase()
    classy.name, base.trainer = "mine", None
    obs = oo.ObserverList(classy, base, task="task")
    assert (obs.state_dict()["ClassyHook"], base.trainer) == ({}, "task")
    (hook := HookBase()).value = 0
    with pytest.raises(TypeError, match="hides the method"):
        obs.append(hook)
