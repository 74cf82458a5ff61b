"""What a list holds about its run: parameters, findings and its own description."""

import argparse
import dataclasses
import pickle

import pytest

import olympus_obs as oo
from tests.support import through_a_file

SECRET = "Xk29MadeUpForTests77QpLm4Zr8Vb1Nc5"


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    api_key: str = SECRET


@pytest.mark.parametrize(
    "given", [vars(Settings()), Settings(), argparse.Namespace(**vars(Settings()))]
)
def test_no_secret_gets_into_a_list(given):
    seen = []
    obs = oo.ObserverList(parameters=given)
    obs.new_trial(given, "a")
    assert obs.parameters == obs.run.trial.parameters == {"lr": 0.1, "api_key": "***"}
    assert SECRET.encode() not in pickle.dumps((obs, obs.state_dict()))
    oo.ObserverList(oo.Callback(on_new_trial=lambda *told: seen.append(told))).new_trial(given, "a")
    assert seen == [(None, 1, obs.parameters, "a")]


def test_parameters_without_a_secret_stay_the_users_own_object():
    given = argparse.Namespace(lr=0.1, max_tokens=512)
    obs = oo.ObserverList(parameters=given)
    assert obs.parameters is given
    given.password = SECRET
    assert obs.parameters == {"lr": 0.1, "max_tokens": 512, "password": "***"}


def test_findings_add_up_and_survive_a_resume():
    a, b, c = ({"code": code, "message": "Look."} for code in "abc")
    first, second = oo.ObserverList(), oo.ObserverList()
    for step in first.steps(3):
        first.annotate(findings=[[a], [b], [a, b]][step - 1], other=step)
    second.load_state_dict(through_a_file(first.state_dict()))
    second.annotate(findings=[c | {"global_step": 7}])
    found = [(each["code"], each["global_step"]) for each in second.run.annotations["findings"]]
    assert (found, first.run.annotations["other"]) == ([("a", 0), ("b", 1), ("c", 7)], 3)
    with pytest.raises(TypeError, match="list of dicts"):
        first.annotate(findings="a leak")


def test_the_repr_names_the_observers_and_the_position():
    obs = oo.ObserverList(oo.Loss(), oo.Loss(name="other"), name="gan")
    obs.append(oo.Speed(), "pace")
    assert repr(obs) == "<ObserverList 'gan' [Loss, Loss, pace=Speed]: new, step 0>"
    for _ in obs.epochs(2):
        obs.record(loss=1)
    assert repr(obs).endswith("]: complete, epoch 2, step 2>")


def test_text_for_a_flag_is_refused_by_its_name():
    obs = oo.ObserverList()
    with pytest.raises(TypeError, match="strict must be True or False, not the text 'false'"):
        obs.load_state_dict(obs.state_dict(), strict="false")
    with pytest.raises(TypeError, match="pprint"):
        obs.report("false")
