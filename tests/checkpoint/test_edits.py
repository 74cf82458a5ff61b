"""An edited setting is in force from the resume, or the resume is refused."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, RMSprop
from torch.optim import lr_scheduler as schedules

import olympus_obs as oo

pytestmark = pytest.mark.filterwarnings("ignore:This script differs")


def built(kind=SGD, schedule=None, by_hand=None, **settings):
    weight = torch.ones(1)
    weight.grad = torch.ones(1)
    optimizer = kind([weight], **{"lr": 0.1} | settings)
    objects = {"optimizer": optimizer} | ({"scheduler": schedule(optimizer)} if schedule else {})
    optimizer.param_groups[0].update(by_hand or {})
    return objects


def rates(steps, objects):
    seen = []
    for _ in steps:
        seen.append(float(objects["optimizer"].param_groups[0]["lr"]))
        for each in objects.values():
            each.step(*[1.0] * isinstance(each, schedules.ReduceLROnPlateau))
    return seen


def train(directory, count, **options):
    objects = built(**options)
    return rates(oo.ObserverList(oo.Checkpointer(directory, objects)).steps(count), objects)


def warmed_up(length):
    def schedule(optimizer):
        parts = schedules.LinearLR(optimizer), schedules.CosineAnnealingLR(optimizer, length)
        return schedules.SequentialLR(optimizer, list(parts), [2])

    return schedule


def chained(optimizer):
    parts = [schedules.ConstantLR(optimizer, 0.5, 6), schedules.ExponentialLR(optimizer, 0.9)]
    return schedules.ChainedScheduler(parts)


def one_cycle(**settings):
    return partial(schedules.OneCycleLR, **{"max_lr": 1.0, "total_steps": 10} | settings)


STEP = partial(schedules.StepLR, step_size=3)
LAMBDA = partial(schedules.LambdaLR, lr_lambda=lambda step: 1 / (1 + step))
COSINE = partial(schedules.CosineAnnealingLR, T_max=4, eta_min=0.001)
PLATEAU = partial(schedules.ReduceLROnPlateau, patience=1)


@pytest.mark.parametrize(
    ("before", "edit"),
    [
        *(({"schedule": each}, {"lr": 0.01}) for each in (None, STEP, LAMBDA, COSINE, PLATEAU)),
        *(({"schedule": each}, {"lr": 0.01}) for each in (warmed_up(9), chained)),
        ({"schedule": STEP}, {"by_hand": {"lr": 0.01}}),
        ({"schedule": COSINE}, {"schedule": partial(COSINE, T_max=8)}),
        ({"schedule": warmed_up(4)}, {"schedule": warmed_up(8)}),
        ({"schedule": one_cycle()}, {"schedule": one_cycle(max_lr=0.5)}),
        ({"schedule": one_cycle(total_steps=4)}, {"schedule": one_cycle()}),
        ({"schedule": STEP}, {"schedule": partial(STEP, step_size=3), "lr": torch.tensor(0.5)}),
    ],
)
def test_the_rates_go_on_as_the_new_script_has_them(tmp_path, before, edit):
    train(tmp_path, 4, **before)
    with pytest.warns(oo.ObserverWarning, match="was .*, is .*; the new one is in force"):
        resumed = train(tmp_path, 6, **before | edit)
    resumed += train(tmp_path, 8, **before | edit)
    expected = rates(range(8), built(**before | edit))[4:]
    assert resumed == pytest.approx(expected)


def test_another_factor_applies_from_the_resume(tmp_path):
    train(tmp_path, 2, schedule=partial(schedules.ExponentialLR, gamma=0.5))
    resumed = train(tmp_path, 4, schedule=partial(schedules.ExponentialLR, gamma=0.1))
    assert resumed == pytest.approx([0.025, 0.0025])


def test_an_edit_outlasts_the_second_load_in_mid_epoch(tmp_path):
    def run(stop_at, **settings):
        objects = built(Adam, **settings)
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, objects))
        for _ in obs.epochs(1):
            for batch in obs.batches(range(4)):
                objects["optimizer"].step()
                if batch == stop_at:
                    obs.request_stop("pre-empted")
        group, (state,) = objects["optimizer"].param_groups[0], objects["optimizer"].state.values()
        return group["betas"], group["weight_decay"], int(state["step"])

    run(1)
    assert run(None, betas=(0.5, 0.9), weight_decay=0.1) == ((0.5, 0.9), 0.1, 4)


@pytest.mark.parametrize(
    ("before", "edit", "cause"),
    [
        ({"kind": Adam}, {"amsgrad": True}, "amsgrad needs a buffer"),
        ({"kind": RMSprop}, {"momentum": 0.9}, "momentum needs a buffer"),
        ({"schedule": LAMBDA}, {"by_hand": {"lr": 0.01}}, "lr that it was built with"),
        ({"schedule": one_cycle()}, {"schedule": one_cycle(total_steps=2)}, "total_steps"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, before, edit, cause):
    train(tmp_path, 4, **before)
    with pytest.raises(ValueError, match=cause):
        train(tmp_path, 6, **before | edit)


def test_an_edit_inside_a_trainer_is_refused(tmp_path):
    class Trainer:
        def __init__(self, lr):
            self.sgd = built(lr=lr)["optimizer"]
            self.state_dict, self.load_state_dict = self.sgd.state_dict, self.sgd.load_state_dict

    def run(count, lr):
        return list(oo.ObserverList(oo.Checkpointer(tmp_path, {"all": Trainer(lr)})).steps(count))

    assert run(1, 0.1) + run(2, 0.1) == [1, 2]
    with pytest.raises(ValueError, match=r"changed all\.sgd\.lr"):
        run(3, 0.01)
