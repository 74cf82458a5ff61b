"""Rules of a user's own, and when a rule is told of the loop."""

import copy
import warnings

import pytest
import torch

import olympus_obs as oo
from olympus_obs.health.observer import CODES
from olympus_obs.health.rules import RULES
from tests.health.cases import batched, blobs, drawn, examined, mlp, train
from tests.runner.loops import sgd

pytestmark = pytest.mark.usefixtures("small_heap")
X, Y = blobs()


class RateTooHigh(oo.extend.Rule):
    code = "rate-too-high"

    def step_ended(self, optimizer):
        if (rate := optimizer.param_groups[0]["lr"]) > 0.05:
            self.report(f"The rate is {rate}{self.facts.line()}.")


class Broken(oo.extend.Rule):
    code = "broken"

    def backward_started(self, backward):
        self.read([backward.roots[0]], lambda loss: loss / 0)


@pytest.mark.parametrize("rule", [RateTooHigh, RateTooHigh()])
def test_a_rule_reports_once_at_the_loops_line_and_one_that_raises_stops_alone(rule):
    (finding,), said = examined(lambda: train(mlp()), rules=[Broken, rule])
    assert (finding.code, finding.global_step) == ("rate-too-high", 1)
    assert finding.message.startswith("The rate is 0.1 (loops.py, line")
    assert said == [
        "Health no longer looks for broken, after ZeroDivisionError: float division by zero.",
        f"rate-too-high: {finding.message}",
    ]


def test_a_users_code_can_be_ignored_and_its_list_copied():
    obs = oo.ObserverList(oo.Health(rules=[RateTooHigh()], ignore=["rate-too-high", "data-bound"]))
    train(mlp(), obs.batches(batched(X, Y)))
    assert copy.deepcopy(obs)[0].findings == obs[0].findings == []


@pytest.mark.parametrize(
    ("rules", "says"),
    [
        (RateTooHigh, "a list of rules"),
        ([len], "subclass"),
        ([oo.extend.Rule], "needs a code"),
        ([type("Typo", (oo.extend.Rule,), {"code": "a", "step_end": id})], "none of the hooks"),
    ],
)
def test_what_is_no_rule_is_refused(rules, says):
    with pytest.raises(TypeError, match=says):
        oo.Health(rules=rules)


def test_there_are_thirty_codes_and_each_rule_says_what_it_sees():
    assert len(CODES) == 30 and all(vars(rule)["__doc__"] for rule in RULES)


def test_between_close_looks_no_loss_is_read_and_a_late_mistake_is_found():
    class Counting(oo.extend.Rule):
        code, steps = "counting", []

        def loss_called(self, loss):
            self.steps.append(self.facts.updates)

    optimizer = sgd(model := mlp(), 0.001)
    health = oo.Health(rules=[Counting], ignore=["data-bound", "not-learning"])
    obs = oo.ObserverList(health)
    with pytest.warns(oo.ObserverWarning, match="gradients-not-cleared"), obs:
        for step, (x, y) in enumerate(obs.batches(drawn(X, Y, 400))):
            step > 200 or optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert Counting.steps[:48] == list(range(48)) and len(Counting.steps) < 60
    assert 200 < health.findings[0].global_step < 400


def test_it_can_watch_before_its_list_runs():
    (health := oo.Health(ignore=["data-bound"])).watch()
    (model := mlp()).load_state_dict({}, strict=False)
    with warnings.catch_warnings(action="ignore"), oo.ObserverList(health) as obs:
        train(model, obs.batches(batched(X, Y)))
    assert [each.code for each in health.findings] == ["weights-not-loaded"]


def test_the_warning_of_a_users_rule_points_at_the_loop_and_not_at_the_rule():
    health, optimizer = (
        oo.Health(rules=[RateTooHigh]),
        torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], 2.0),
    )
    with pytest.warns(oo.ObserverWarning) as caught, oo.observe(oo.ObserverList(health)):
        weight.sum().backward()
        optimizer.step()
    assert f"line {caught[0].lineno})" in health.findings[0].message
