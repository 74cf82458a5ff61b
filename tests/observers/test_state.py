import pytest

import olympus_obs as oo
from tests.support import Recorder, feed, through_a_file


def two_means():
    return oo.ObserverList(oo.Scalar("a"), oo.Scalar("b"))


def both(*numbers):
    return [{"a": number, "b": 10 * number} for number in numbers]


def test_two_observers_of_one_class_keep_their_own_state():
    resumed = two_means()
    resumed.load_state_dict(through_a_file(feed(two_means(), *both(1, 2)).state_dict()))
    assert feed(resumed, *both(3, 6)).value() == {"a": 3.0, "b": 30.0}


def test_a_restored_run_gets_resume_in_place_of_start():
    first = feed(oo.ObserverList(Recorder()), {})
    first.end_epoch(1)
    second = oo.ObserverList(Recorder())
    second.load_state_dict(first.state_dict())
    second.end_batch(1)
    assert second[0].events[:2] == [("resume_train", 2), ("start_batch", 1)]


def test_destination_and_prefix():
    destination = {"other": 1}
    assert two_means().state_dict(destination, "obs.") is destination
    assert set(destination) == {"other", "obs.version", "obs.clock", "obs.Scalar", "obs.Scalar_2"}


def test_strict_names_missing_and_unexpected_keys():
    state = feed(oo.ObserverList(oo.Loss(), oo.Speed()), {"loss": 2}).state_dict()
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy())
    with pytest.raises(ValueError, match="missing keys Accuracy; unexpected keys Speed"):
        obs.load_state_dict(state)
    assert obs.value() == {}
    obs.load_state_dict(state, strict=False)
    assert obs.value() == {"loss": 2}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"weight": 1}, "not the state"),
        (lambda: two_means().state_dict() | {"version": 99}, "version 99"),
        (
            lambda: feed(oo.ObserverList(oo.Scalar("a"), oo.Scalar("c")), {"a": 9}).state_dict(),
            "'c'",
        ),
        (lambda: two_means().state_dict() | {"clock": {}}, "not the state"),
    ],
)
def test_a_failed_load_changes_nothing(state, message):
    obs = feed(two_means(), *both(1, 2))
    with pytest.raises(ValueError, match=message):
        obs.load_state_dict(state())
    assert feed(obs, *both(3)).value() == {"a": 2.0, "b": 20.0}
    assert obs.clock.global_step == 3


def test_state_that_would_not_load_is_refused_when_saved():
    observer = Recorder()
    observer.state.handle = object()
    with pytest.raises(TypeError, match=r"Recorder.state.handle.*weights_only"):
        oo.ObserverList(observer).state_dict()


@pytest.mark.parametrize("interrupted_after", range(1, 13))
def test_a_run_interrupted_at_any_step_ends_the_same(interrupted_after):
    def build():
        windows = [oo.Loss(name=str(window), window=window) for window in (3, "epoch", "global")]
        return oo.ObserverList(*windows, oo.Scalar("loss", "median"))

    def run(interrupt):
        obs, seen = build(), []
        for step in range(1, 13):
            obs.end_batch(step, None, {"loss": 1 / step, "batch_size": step})
            if step % 4 == 0:
                obs.end_epoch(step // 4)
                obs.publish(score=step)
            if step == interrupt:
                state, obs = through_a_file(obs.state_dict()), build()
                obs.load_state_dict(state)
            seen.append((obs.value(), obs.clock.epoch, obs.clock.batch, obs.clock.samples))
        return seen

    assert run(interrupted_after) == run(None)
