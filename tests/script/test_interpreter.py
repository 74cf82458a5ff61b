"""The interpreter alone, on recorded sequences of events."""

import random
from itertools import cycle

import pytest

from olympus_obs.probes import events
from olympus_obs.script import passes
from tests.script.recording import FIRST, Recording, optimizer
from tests.support import python

ONE = {"loss": 1.0}


def test_it_imports_no_torch():
    python("-c", "import sys, olympus_obs.script.interpreter; assert 'torch' not in sys.modules")


def test_a_pass_that_has_trained_or_ended_stays_so():
    assert set(passes.TRANSITIONS) == set(passes.State)
    for state, following in passes.TRANSITIONS.items():
        assert len(following) == len(passes.Sign)
        for kind in (passes.TRAINS, passes.EXHAUSTED, passes.ABANDONED):
            assert state not in kind or set(following) <= set(kind)


def test_epochs_and_evaluations_come_in_order_with_exact_means():
    loop = Recording(FIRST)
    for _ in range(2):
        loop.epoch()
        for size, value in zip(loop.batches("held out", (3, 1), False), (2.0, 6.0), strict=False):
            loop.loss(value, size, graph=False)
    assert loop.end() == [ONE, ONE, "epoch", {"validation_loss": 3.0}] * 2


@pytest.mark.parametrize("with_loader", [True, False])
def test_three_optimizers_over_shared_layers_make_one_step(with_loader):
    sides = optimizer(0, 1), optimizer(1, 2, 3), optimizer(2, 1, 2, 3)
    loop = Recording(*sides)
    for _ in loop.batches("training", [4] * 3) if with_loader else range(3):
        for value, side in enumerate(sides):
            loop.update(float(value), info=side)
    named = {"loss_0": 0.0, "loss_1": 1.0, "loss_2": 2.0}
    assert loop.end() == [named] * 3 + ["epoch"] * with_loader


def test_an_optimizer_that_replaces_another_keeps_its_names():
    loop = Recording(FIRST)
    for number in range(40):
        loop.update(1.0, info=optimizer(number, 2 * number + 1, 2 * number + 2))
    assert loop.end() == [ONE] * 40 and loop.updates[-1].rates == {"lr": 0.1}


@pytest.mark.parametrize("factor", [None, 0.5])
def test_accumulated_batches_weigh_what_they_hold(factor):
    loop = Recording(FIRST)
    for value, rows in ((2.0, 3), (6.0, 1)):
        loop.backward(loop.loss(value, rows), factor)
    loop.step()
    assert (loop.end(), loop.updates[0].weight) == ([{"loss": 3.0}], 4)


def test_a_backward_pass_that_raised_does_not_count():
    loop = Recording(FIRST)
    loop.backward(loop.loss(9.0))
    loop.send(events.BackwardFailed())
    loop.update(1.0)
    assert loop.end() == [ONE]


def test_an_epoch_whose_one_update_follows_its_loader_ends_after_it():
    loop = Recording(FIRST)
    for _ in range(2):
        for size in loop.batches("training", (4, 4)):
            loop.backward(loop.loss(1.0, size), 0.5)
        loop.step()
    assert loop.end() == [ONE, "epoch"] * 2


def test_weights_that_move_unseen_are_an_update_of_their_optimizer():
    loop = Recording(FIRST)
    for _ in range(2):
        loop.backward(loop.loss(1.0))
        loop.send(events.WeightsMoved(FIRST, ((0, 0.3, None),)))
    assert loop.end() == [ONE] * 2 and loop.updates[0].rates == {"lr": 0.3}


def test_a_loss_with_a_graph_in_eval_mode_is_an_evaluation_and_each_site_has_its_name():
    loop = Recording(FIRST)
    for _ in range(2):
        loop.update(1.0)
        loop.loss(2.0, eval_mode=True, site=1)
    loop.loss(3.0, eval_mode=True, site=2)
    assert loop.end() == [ONE, {"evaluation_loss": 2.0}] * 2 + [{"evaluation2_loss": 3.0}]


def test_training_in_eval_mode_is_no_evaluation():
    loop = Recording(FIRST)
    for _ in range(3):
        loop.backward(loop.loss(1.0, eval_mode=True), eval_mode=True)
        loop.step()
    assert loop.end() == [ONE] * 3


@pytest.mark.parametrize(
    ("sizes", "loops", "is_given"),
    [
        ((4, 4, 2), "a", True),
        ((4, 4, 4, 4), "ab", False),
        ((8, 2), "a", False),
        ((4, 4, 4), "a", False),
    ],
    ids=["batches", "splits of batches", "two splits", "three splits"],
)
def test_losses_with_no_loader_are_averaged_only_if_they_are_of_one_split(sizes, loops, is_given):
    loop = Recording(FIRST)
    loop.update(1.0)
    for size in sizes:
        loop.loss(2.0, size, graph=False, loops=loops)
    assert loop.end() == [ONE] + [{"evaluation_loss": 2.0}] * is_given


def test_an_attack_on_held_out_data_is_no_training():
    loop = Recording(FIRST)
    loop.epoch()
    for size in loop.batches("held out", (4, 4)):
        loop.backward(loop.loss(2.0, size, eval_mode=True), eval_mode=True)
    loop.epoch()
    assert loop.end() == [ONE, ONE, "epoch", {"validation_loss": 2.0}, ONE, ONE, "epoch"]


def test_a_new_model_has_not_seen_what_the_last_fold_trained_on():
    loop = Recording(FIRST)
    for fold, (training, held_out) in enumerate([(0b0011, 0b1100), (0b1100, 0b0011)]):
        for size in loop.batches("all", (4, 4), chosen=training):
            loop.update(1.0, size, optimizer(fold, 2 * fold + 1, 2 * fold + 2))
        loop.evaluate("all", chosen=held_out)
    assert loop.end()[3::4] == [{"validation_loss": 2.0}, {"validation2_loss": 2.0}]


def test_the_same_data_again_at_one_step_has_another_name():
    loop = Recording(FIRST)
    loop.epoch()
    for value in (2.0, 3.0):
        loop.evaluate("held out", value)
    assert loop.end()[3:] == [{"validation_loss": 2.0}, {"validation_repeat2_loss": 3.0}]


def test_it_looks_closely_at_first_and_then_at_a_few_steps_in_every_phase_of_a_period():
    loop = Recording(FIRST)
    loop.epoch(sizes=[4] * 5000)
    later = [step for step in loop.looked if step > 48]
    assert loop.looked[:48] == list(range(1, 49)) and 80 < len(later) < 200
    assert max(after - before for before, after in zip(later, later[1:], strict=False)) < 160  # noqa: RUF007
    assert all(len({step % period for step in later}) == period for period in (2, 4, 10, 16))
    loop.epoch()
    assert loop.looked[-2:] == [5001, 5002]


def test_the_time_goes_to_its_phases():
    loop = Recording(FIRST)
    loop.epoch(sizes=(4, 4, 4))
    loop.evaluate("held out")
    loop.end()
    expected = {"data": 3, "forward": 6, "backward": 3, "optimizer": 3, "evaluation": 6}
    assert loop.interpreter.timesheet.seconds == expected


@pytest.mark.parametrize("seed", range(8))
def test_the_usual_update_is_what_the_general_path_gives(seed, monkeypatch):
    def told():
        pick, loop = random.Random(seed), Recording(FIRST)
        for size in loop.batches("training", [pick.randint(1, 4) for _ in range(200)]):
            loop.backward(loop.loss(pick.random(), size), pick.choice([None] * 9 + [0.5]))
            if pick.random() < 0.9:
                loop.step(rate=pick.random())
        return [update[1:] for update in loop.updates], loop.looked

    tuned = told()
    monkeypatch.setattr("olympus_obs.script.updates.Rounds.usual_update", lambda *_: None)
    assert tuned == told()


def test_two_trained_models_do_not_share_a_name_and_an_untrained_one_never_has_the_plain_one():
    second = optimizer(1, 3, 4, 5)
    loop = Recording(FIRST, second)

    def evaluate(data, *parameters):
        for size in loop.batches(data, (4,), grad=False):
            loop.send(events.ModuleCalled(None, parameters))
            loop.loss(2.0, size, graph=False)

    for _ in loop.batches("training", (4,)):
        loop.update(1.0)
        loop.update(1.0, info=second)
    for data, parameter in (("a", 9), ("a", 1), ("a", 3), ("b", 9)):
        evaluate(data, parameter)
    names = ["validation", "validation_model2", "validation_model3", "validation2_model2"]
    assert loop.end()[2:] == [{f"{name}_mse_loss": 2.0} for name in names]


def test_an_evaluation_may_span_the_restart_of_its_loader():
    loop = Recording(FIRST)
    held_out = (size for _ in range(2) for size in loop.batches("held out", (4, 4, 4), False))
    for _ in loop.batches("training", (4, 4)):
        loop.update(1.0)
        for value in (2.0, 4.0):
            loop.loss(value, next(held_out), graph=False)
    assert [each for each in loop.end() if each not in (ONE, "epoch")] == [
        {"validation_loss": 3.0}
    ] * 2


def test_a_loader_that_is_cycled_beside_a_longer_one_gives_no_epochs():
    loop = Recording(FIRST)
    for _ in range(2):
        for _ in zip(
            cycle(loop.batches("few", (4, 4))), loop.batches("many", [4] * 5), strict=False
        ):
            loop.update(1.0)
    assert loop.end() == ([ONE] * 5 + ["epoch"]) * 2


def test_an_attack_in_eval_mode_is_no_evaluation():
    loop = Recording(FIRST)
    for size in loop.batches("training", (4, 4, 4)):
        for _ in range(5):
            loop.loss(9.0, size, eval_mode=True, loops="a")
        loop.update(1.0)
    assert loop.end() == [ONE] * 3 + ["epoch"]


def test_phases_that_come_back_to_the_first_weights_have_one_loss():
    loop = Recording(FIRST)
    for info in (FIRST, optimizer(1, 3), optimizer(2, 1, 2, 3)):
        for _ in range(3):
            loop.update(1.0, info=info)
    assert loop.end() == [ONE] * 9
