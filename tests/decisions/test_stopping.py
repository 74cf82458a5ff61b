import math

import pytest
import torch

import olympus_obs as oo
from tests.support import feed


def epochs_run(scores, *observers):
    obs = oo.ObserverList(*observers)
    for epoch in obs.epochs(len(scores)):
        obs.record(loss=scores[epoch - 1])
        obs.publish(score=scores[epoch - 1])
    return obs.clock.epoch, obs.should_stop


def test_patience_survives_a_resume_after_each_epoch_and_so_does_the_stop(tmp_path):
    losses = [1.0, 0.8, 0.9, 0.9, 0.9, 0.1]
    outcomes = [
        epochs_run(losses[:n], oo.Loss(), oo.EarlyStopping("loss"), oo.Checkpointer(tmp_path, {}))
        for n in range(1, 7)
    ]
    assert outcomes == [(1, False), (2, False), (3, False), (4, False), (5, True), (5, True)]


@pytest.mark.parametrize(
    ("scores", "options", "stops_at"),
    [
        ([1, 2, 2, 3, 3, 3, 9], {"mode": "max"}, 6),
        ([1, 0.95, 0.92, 0], {"mode": "min", "min_delta": 0.1}, 3),
        ([math.nan, 1, math.inf, math.nan, 9], {"mode": "max"}, 4),
    ],
)
def test_what_counts_as_a_miss(scores, options, stops_at):
    assert epochs_run(scores, oo.EarlyStopping("score", patience=2, **options)) == (stops_at, True)


def test_a_stale_score_uses_no_patience():
    scores = iter([0.6, 0.9, 0.7, 0.7])
    validation = oo.Validation([0], step=lambda batch: {"loss": -next(scores)})
    stopping = oo.EarlyStopping("validation_loss", patience=2)
    obs = oo.ObserverList(stopping, validation.every(global_step=10))
    for _ in obs.epochs(20):
        for _ in obs.batches(range(3)):
            pass
    assert obs.clock.global_step == 40


def test_a_decision_may_have_its_own_schedule():
    obs = oo.ObserverList(oo.Loss(), oo.EarlyStopping("loss", patience=2).every(global_step=5))
    for step in obs.steps(100):
        obs.record(loss=step)
    assert obs.clock.global_step == 15


def test_a_missing_name_lists_those_that_exist_once_validation_has_run():
    validation = oo.Validation([0], step=lambda batch: {"loss": 1}).every(epoch=2)
    obs = oo.ObserverList(oo.Loss(), validation, oo.EarlyStopping("val_loss"))
    with pytest.raises(ValueError, match=r"'val_loss', which nothing.*: loss, validation_loss"):
        for _ in obs.epochs(5):
            obs.record(loss=1)
    assert obs.clock.epoch == 2


def test_strict_false_waits():
    obs = oo.ObserverList(oo.EarlyStopping("late", "min", patience=1, strict=False))
    for epoch in obs.epochs(9):
        if epoch > 3:
            obs.publish(late=1)
    assert obs.clock.epoch == 5


def test_a_decision_that_never_could_act_warns():
    obs = oo.ObserverList(oo.Loss(), oo.EarlyStopping("loss"))
    with pytest.warns(oo.ObserverWarning, match="global_step"):
        for _ in obs.steps(3):
            obs.record(loss=1)


def test_the_mode_of_a_users_value_must_be_given():
    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        epochs_run([1], oo.EarlyStopping("score"))
    with pytest.raises(ValueError, match="'minimum'"):
        oo.EarlyStopping("loss", "minimum")


def test_a_time_limit_stops_each_process_and_a_resume_goes_on(tmp_path, timer):
    def run():
        obs = oo.ObserverList(oo.TimeLimit(30), oo.Checkpointer(tmp_path, {}), timer=timer)
        return [timer.advance(10) or step for step in obs.steps(7)]

    assert [run(), run(), run()] == [[1, 2, 3], [4, 5, 6], [7]]


@pytest.mark.parametrize("loss", [math.nan, torch.tensor(math.inf)])
def test_nan_guard(loss):
    obs = feed(oo.ObserverList(oo.NaNGuard()), {"loss": 1}, {"loss": loss, "tokens": 0})
    with pytest.raises(FloatingPointError, match="at step 3"):
        feed(obs, {"loss": loss})
    feed(obs, {"loss": 1}).end_epoch(1)
    assert obs.value() == {}


def test_a_decision_of_ones_own_may_use_any_name(tmp_path):
    class History(oo.extend.Monitor):
        def __init__(self):
            super().__init__("score", "max")
            self.sign, self.state.scores = "+", []

        def on_score(self, score):
            self.state.scores.append((score, self.beats(score, 1.5)))

    for scores in ([1], [1, 2]):
        epochs_run(scores, history := History(), oo.Checkpointer(tmp_path, {}))
    assert history.state.scores == [(1, False), (2, True)]


def test_a_checkpointer_of_ones_own_may_have_a_sign(tmp_path):
    class Signed(oo.Checkpointer):
        sign = "+"

    saver = Signed(tmp_path, {}, monitor="score", mode="max")
    epochs_run([1, 3, 2], saver)
    assert [score for score, _ in saver.state.best] == [3]


@pytest.mark.parametrize("kind", [oo.EarlyStopping, oo.TrialTable])
def test_a_wrong_monitor_and_a_flag_in_text_are_named(kind):
    with pytest.raises(TypeError, match="monitor must be a value's name"):
        kind(["loss"])
    with pytest.raises(TypeError, match="strict must be True or False"):
        kind("loss", strict="false")
