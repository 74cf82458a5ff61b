import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import Checkpoint

import olympus_obs as oo
from olympus_obs.integrations import attach_ignite
from tests.integrations.problem import assert_like_plain, events, observers, plain, setup


def attached(obs):
    model, optimizer, loader = setup()

    def output(x, y, y_pred, loss):
        return {"loss": loss, "y_pred": y_pred, "y": y}

    engine = create_supervised_trainer(model, optimizer, F.cross_entropy, output_transform=output)
    attach_ignite(engine, obs)
    return engine, loader, {"model": model, "optimizer": optimizer, "engine": engine, "obs": obs}


def test_same_numbers_as_a_plain_loop_in_each_run():
    engine, loader, _ = attached(obs := observers())
    engine.run(loader, max_epochs=2)
    assert_like_plain(obs, 2)
    assert obs.task is engine and obs["Diary"].status == "complete"
    engine.run(loader, max_epochs=2)
    assert events(obs) == events(plain(2))


def test_accumulation_counts_updates():
    model, optimizer, loader = setup()
    engine = create_supervised_trainer(
        model, optimizer, F.cross_entropy, gradient_accumulation_steps=5
    )
    obs = oo.ObserverList(oo.Loss())

    def context(loss):
        return {"loss": loss, "update": engine.state.iteration % 5 == 0}

    attach_ignite(engine, obs, output_transform=context)
    engine.run(loader, max_epochs=2)
    assert obs.clock.global_step == 2
    assert obs.value()["loss"] == pytest.approx(plain(2, accumulate=5).value()["loss"])


@pytest.mark.parametrize(
    ("output", "metric", "values"),
    [
        (2.0, oo.Loss, {"loss": 2.0}),
        ((torch.eye(2), torch.tensor([0, 0])), oo.Accuracy, {"accuracy": 0.5}),
    ],
)
def test_the_usual_outputs(output, metric, values):
    engine, obs = Engine(lambda engine, batch: output), oo.ObserverList(metric())
    attach_ignite(engine, obs)
    engine.run(iter(range(3)))
    assert (obs.value(), obs.clock.global_step, obs.clock.epoch) == (values, 3, 1)


def test_no_output_counts_as_a_step_and_the_loss_says_that_it_got_nothing():
    engine, obs = Engine(lambda engine, batch: None), oo.ObserverList(oo.Loss())
    attach_ignite(engine, obs)
    with pytest.warns(oo.ObserverWarning, match="Loss got no input"):
        engine.run(iter(range(3)))
    assert (obs.value(), obs.clock.global_step, obs.clock.epoch) == ({}, 3, 1)


def test_an_unclear_output_fails_the_run():
    engine, obs = Engine(lambda engine, batch: (1, 2, 3)), observers()
    attach_ignite(engine, obs)
    with pytest.raises(TypeError, match="output_transform"), obs:
        engine.run([0])
    assert obs["Diary"].status == "failed"


def resumed(folder, event):
    engine, loader, objects = attached(observers())
    engine.add_event_handler(event, saver := Checkpoint(objects, folder))
    engine.run(loader, max_epochs=3)
    engine, loader, objects = attached(observers())
    Checkpoint.load_objects(objects, saver.last_checkpoint)
    engine.run(loader)
    return objects["obs"]


@pytest.mark.parametrize(
    "event", [Events.EPOCH_COMPLETED(once=1), Events.ITERATION_COMPLETED(once=10)]
)
def test_a_resume_from_ignites_checkpoint(tmp_path, event):
    assert_like_plain(resumed(tmp_path, event), 3)


def test_a_resume_in_mid_epoch_sends_each_event_once(tmp_path):
    assert events(resumed(tmp_path, Events.ITERATION_COMPLETED(once=7))) == events(plain(3))


@pytest.mark.parametrize(("stop_at", "iterations"), [("batch 2 step 7", 7), ("end 1", 5)])
def test_a_stop_terminates_the_engine(stop_at, iterations):
    engine, loader, _ = attached(obs := observers(stop_at=stop_at))
    assert engine.run(loader, max_epochs=9).iteration == iterations
    assert (events(obs)[-1], obs["Diary"].status) == (stop_at, "stopped")


def test_the_engines_own_ways_out():
    engine, loader, _ = attached(obs := observers())
    engine.on(Events.ITERATION_COMPLETED(once=1))(lambda: engine.terminate_epoch(True))
    engine.on(Events.ITERATION_COMPLETED(once=2))(lambda: engine.terminate(skip_completed=True))
    engine.run(loader, max_epochs=9)
    first, second = (["epoch 1", "batch 1 step 1", "end 1"], ["epoch 2", "batch 1 step 2", "end 2"])
    assert (events(obs), obs["Diary"].status) == (["start", *first, *second], "complete")
