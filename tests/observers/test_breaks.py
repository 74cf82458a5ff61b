"""Leaving a wrapper early, going from steps to epochs, and counting batches across a resume."""

import io
import itertools
from contextlib import suppress

import pytest
import torch
from tqdm import tqdm

import olympus_obs as oo
from tests.support import Recorder, through_a_file, untimed_log


def validated(model, *more):
    validation = oo.Validation([None], step=lambda _: {"loss": model.weight.item()})
    return oo.ObserverList(oo.Loss(), validation, *more, task=model)


def train_epoch(obs, model, batches=range(3)):
    for _ in obs.batches(batches):
        model.weight.data += 1
        obs.record(loss=model.weight.item())


@pytest.fixture
def model():
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    return model


def by_break(obs, model, wrap=iter):
    for epoch in wrap(obs.epochs(9)):
        train_epoch(obs, model)
        if epoch == 2:
            break


def by_return(obs, model):
    for _, epoch in enumerate(obs.epochs(9)):
        train_epoch(obs, model)
        if epoch == 2:
            return


def through_a_bar(obs, model):
    by_break(obs, model, lambda epochs: tqdm(epochs, disable=True))


def through_a_held_bar(obs, model):
    model.bar = tqdm(obs.epochs(9), file=io.StringIO())
    for epoch in model.bar:
        train_epoch(obs, model)
        if epoch == 2:
            break


def at_the_last_batch(obs, model):
    for _ in obs.epochs(9):
        for _ in obs.batches(range(3)):
            model.weight.data += 1
            obs.record(loss=model.weight.item())
            if model.weight == 6:
                break
        if model.weight == 6:
            break


def after_end_epoch(obs, model):
    for epoch in obs.epochs(9):
        train_epoch(obs, model)
        obs.end_epoch(epoch)
        if epoch == 2:
            break


def before_the_next_batches(obs, model):
    for epoch in obs.epochs(9):
        if epoch == 3:
            break
        train_epoch(obs, model)


@pytest.mark.parametrize(
    "loop",
    [
        by_break,
        by_return,
        through_a_bar,
        through_a_held_bar,
        at_the_last_batch,
        after_end_epoch,
        before_the_next_batches,
    ],
)
def test_a_break_leaves_the_record_of_a_loop_of_that_length(loop, model, tmp_path):
    whole = validated(model, oo.Logger(tmp_path / "whole"))
    for _ in whole.epochs(2):
        train_epoch(whole, model)
    model.weight.data.zero_()
    saver = oo.Checkpointer(tmp_path / "broken", {"model": model})
    obs = validated(model, oo.Logger(tmp_path / "broken"), saver)
    loop(obs, model)
    model.weight.data.fill_(-1)  # As when the best weights are loaded for a test.
    assert obs.value() == whole.value() == {"loss": 5, "validation_loss": 6}
    assert untimed_log(tmp_path / "broken") == untimed_log(tmp_path / "whole")
    assert list(tmp_path.glob("broken/checkpoints/*epoch2-batch0*"))
    obs.end_train()
    assert (obs.clock.epoch, obs.clock.global_step) == (2, 6)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_after_the_batches_leaves_the_epoch_open(error, model):
    obs = validated(model)
    with suppress(error):
        for _ in obs.epochs(9):
            train_epoch(obs, model)
            raise error
    assert (obs.clock.epoch, obs.value()) == (0, {"loss": 2})


def test_a_break_in_mid_epoch_counts_its_batch_and_leaves_the_epoch_open():
    obs = oo.ObserverList(oo.Loss())
    for _ in obs.epochs(9):
        for loss in obs.batches([1, 3, 100]):
            obs.record(loss=loss)
            if loss == 3:
                break
        break
    assert (obs.clock.epoch, obs.clock.batch, obs.value()) == (0, 2, {"loss": 2})


def test_a_break_counts_the_step_or_the_epoch_that_has_recorded():
    for wrapper in (oo.ObserverList.steps, oo.ObserverList.epochs):
        obs = oo.ObserverList(oo.Loss(window="global"))
        for number in wrapper(obs, 9):
            obs.record(loss=number)
            if number == 3:
                break
        assert (obs.clock.global_step, obs.value()) == (3, {"loss": 2})
    assert obs.clock.epoch == 3


def test_a_held_wrapper_goes_on_after_a_break_and_after_islice():
    obs, seen = oo.ObserverList(), []
    epochs = obs.epochs(6)
    for epoch in epochs:
        seen.append(epoch)
        if epoch == 2:
            break
    assert obs.clock.epoch == 2
    seen += [*itertools.islice(epochs, 2), next(epochs), *epochs]
    assert (seen, obs.run.status) == ([1, 2, 3, 4, 5, 6], "complete")


@pytest.mark.parametrize("call", ["report", "end_train", "with"])
def test_an_error_in_ending_the_epoch_reaches_the_next_call(call, capsys):
    obs = oo.ObserverList(oo.Callback(on_end_epoch=lambda *_: 1 / 0))
    for _ in obs.epochs(9):
        break
    assert "ZeroDivisionError" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        obs.__exit__(None, None, None) if call == "with" else getattr(obs, call)()
    assert obs.run.status == "failed"


def warm_up_then_epochs(folder, stop_at=None):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(range(4), shuffle=True)
    validation = oo.Validation([None], step=lambda _: {"loss": 1.0}).every(global_step=4)
    saver, seen = oo.Checkpointer(folder, {}).every(global_step=1), []
    obs = oo.ObserverList(oo.Loss(), validation, oo.Logger(folder, 2), saver)

    def train(phase, batch):
        if obs.clock.global_step == stop_at:
            raise KeyboardInterrupt
        seen.append((phase, batch.item()))
        obs.record(loss=phase)

    with suppress(KeyboardInterrupt), obs:
        for _, batch in obs.steps(3, loader):
            train(0, batch)
        for epoch in obs.epochs(2):
            for batch in obs.batches(loader):
                train(epoch, batch)
    return obs, seen


@pytest.mark.parametrize("stop_at", [2, 3, 5, 7, 9])
def test_epochs_after_steps_are_whole_and_resume(stop_at, tmp_path):
    obs, seen = warm_up_then_epochs(tmp_path / "whole")
    assert [phase for phase, _ in seen] == [0] * 3 + [1] * 4 + [2] * 4
    _, first = warm_up_then_epochs(tmp_path / "parts", stop_at)
    resumed, second = warm_up_then_epochs(tmp_path / "parts")
    assert first + second == seen
    assert untimed_log(tmp_path / "parts") == untimed_log(tmp_path / "whole")
    for each in (obs, resumed):
        assert (each.clock.epoch, each.clock.global_step, each.value()["loss"]) == (2, 11, 2)


@pytest.mark.parametrize("stop_at", [1, 3])
@pytest.mark.parametrize("form", ["plain", "from 1", "no length", "in a bar"])
def test_enumerate_goes_on_counting_after_a_resume(form, stop_at):
    def train(obs, stop_at):
        for _ in obs.epochs(2):
            batches = obs.batches(iter("abcde") if form == "no length" else "abcde")
            pairs = enumerate(batches) if form == "plain" else enumerate(batches, 1)
            for pair in tqdm(pairs, disable=True) if form == "in a bar" else pairs:
                yield pair
                if obs.clock.global_step + 1 == stop_at:
                    obs.request_stop("pre-empted")

    first, second = oo.ObserverList(), oo.ObserverList()
    seen = list(train(first, stop_at))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert seen + list(train(second, None)) == list(train(oo.ObserverList(), None))


@pytest.mark.parametrize(("stop_at", "first"), [(1, 0), (1, 1), (3, 0), (3, 1)])
def test_an_enumerate_that_starts_from_the_clock_is_left_alone(stop_at, first):
    obs, seen = oo.ObserverList(), []
    for _ in range(2):
        with suppress(KeyboardInterrupt):
            for _ in obs.epochs(1):
                for index, _ in enumerate(obs.batches("abcde"), obs.clock.batch + first):
                    if index - first == stop_at:
                        stop_at = None
                        raise KeyboardInterrupt
                    seen.append(index - first)
    assert seen == [0, 1, 2, 3, 4]


def test_the_short_path_through_a_batch_agrees_with_the_long_one():
    """An observer of `on_start_batch`, and a change of plan, make a batch take the long one."""

    def train(*more):
        ends = []
        callback = oo.Callback(on_end_batch=lambda *arguments: ends.append(arguments))
        obs = oo.ObserverList(oo.Loss(), callback, *more)
        for _ in obs.epochs(2):
            for number in obs.batches(range(8)):
                if number % 4 == 1:
                    obs.record(loss=0.5, update=False)
                if number % 3:
                    obs.record(loss=number, batch_size=number)
                if more:
                    obs.replan()
        return ends, obs.value(), obs.clock.state_dict()

    assert train() == train(Recorder())
