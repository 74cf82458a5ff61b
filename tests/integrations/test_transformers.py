"""The real Trainer drives a list."""

import re

import pytest
import torch
import transformers as hf

import olympus_obs as oo
from tests import tiny_models as tiny
from tests.support import ROOT, untimed_log

pytestmark = pytest.mark.usefixtures("small_heap")  # The Trainer collects garbage for each run.


class Killed(Exception):
    pass


class Kill(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


def trainer_for(folder, obs, *callbacks, kind="causal", cls=hf.Trainer, held_out=None, **options):
    """Three updates an epoch, each of two batches of two rows."""
    torch.manual_seed(0)
    model = tiny.causal() if kind == "causal" else tiny.bert("SequenceClassification")
    samples = tiny.rows("same" if kind == "causal" else "class")
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    usual |= {"num_train_epochs": 2, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    usual |= {"learning_rate": 0.01, "report_to": [], "disable_tqdm": True}
    ours = [] if obs is None else [oo.integrations.transformers_callback(obs)]
    args = hf.TrainingArguments(str(folder / "trainer"), **usual | options)
    held_out = held_out or samples[:5]
    return cls(model, args, tiny.collate, samples, held_out, callbacks=[*ours, *callbacks])


def logged(rows, key):
    return [row[key] for row in rows if key in row]


def recorder(losses):
    return oo.Callback(on_end_batch=lambda *args: losses.append(args[3]["loss"].item()))


class Doubling(hf.Trainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "classifier"}, {"cls": Doubling}, {"gradient_accumulation_steps": 4}],
    ids=str,
)
def test_each_updates_loss_is_the_trainers(tmp_path, options):
    losses = []
    obs = oo.ObserverList(recorder(losses), oo.Loss(window="global"))
    trainer = trainer_for(tmp_path, obs, **options)
    result = trainer.train()
    assert losses == pytest.approx(logged(trainer.state.log_history, "loss"), abs=1e-4)
    # Older Trainers round an epoch's updates down, and so end early.
    clock, epochs = obs.clock, trainer.state.epoch
    assert (clock.global_step, clock.epoch) == (result.global_step, epochs)
    assert clock.samples == 12 * epochs > 0
    if "kind" in options:  # All updates weigh the same.
        assert obs.value()["loss"] == pytest.approx(result.training_loss)
    assert obs.run.status == "complete"
    assert not {"training_step", "save_model"} & vars(trainer).keys()


def test_the_mean_loss_is_that_over_all_tokens(tmp_path):
    obs = oo.ObserverList(oo.Loss())
    trainer = trainer_for(tmp_path, obs, learning_rate=0.0, num_train_epochs=1)
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trainer.train()
    whole = tiny.collate(trainer.train_dataset)
    # For some models the Trainer counts each row's first label too, which nothing predicts.
    assert obs.clock.tokens in [(whole["labels"][:, first:] != -100).sum() for first in (0, 1)]
    expected = trainer.model(**whole, num_items_in_batch=obs.clock.tokens).loss
    assert obs.value()["loss"] == pytest.approx(expected.item())


def test_the_last_validation_is_not_of_the_best_weights_that_the_trainer_loads(tmp_path):
    losses = []
    for best in (False, True):
        obs = oo.ObserverList(oo.Validation(tiny.uneven(tiny.rows())).every(global_step=4))
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "greater_is_better": True}
        trainer_for(tmp_path / str(best), obs, load_best_model_at_end=best, **options).train()
        losses.append(obs.value()["validation_loss"])
    assert losses[0] == losses[1]


def test_observing_leaves_the_weights_alone(tmp_path):
    validation = oo.Validation(tiny.uneven(tiny.rows())).every(global_step=2)
    weights = []
    for obs in (None, oo.ObserverList(oo.Loss(), oo.Speed(), validation)):
        (trainer := trainer_for(tmp_path, obs)).train()
        weights.append([parameter.tolist() for parameter in trainer.model.parameters()])
    assert weights[0] == weights[1]
    own = trainer.model.eval()(**tiny.collate(tiny.rows())).loss.item()
    assert obs.value()["validation_loss"] == pytest.approx(own)


@pytest.mark.parametrize(("strategy", "steps"), [("epoch", 6), ("steps", 4)])
def test_evaluations_are_published_and_stop_the_trainer(tmp_path, strategy, steps):
    stopping = oo.EarlyStopping("eval_b_loss", mode="min", patience=1, min_delta=10)
    obs = oo.ObserverList(oo.Loss(), stopping, oo.Logger(tmp_path))
    held_out = {"a": tiny.rows()[:2], "b": tiny.rows()[2:4]}
    options = {"eval_strategy": strategy, "eval_steps": 2, "num_train_epochs": 5}
    trainer = trainer_for(tmp_path, obs, held_out=held_out, **options)
    trainer.train()
    assert (trainer.state.global_step, obs.clock.global_step) == (steps, steps)
    assert obs.run.status == "stopped"
    theirs = logged(trainer.state.log_history, "eval_b_loss")
    assert obs.value()["eval_b_loss"] == theirs[-1]
    assert set(logged(oo.read_log(tmp_path), "eval_b_loss")) == set(theirs)
    values = obs.value()
    trainer.evaluate(tiny.rows()[5:], metric_key_prefix="test")
    assert obs.value() == values


def test_only_the_trainers_own_timings_are_left_out(tmp_path):
    obs = oo.ObserverList()
    trainer = trainer_for(tmp_path, obs, kind="classifier", max_steps=1, eval_strategy="epoch")
    trainer.compute_metrics = lambda _: {"answer_time": 3.0}
    trainer.train()
    assert obs.value().keys() == {"eval_loss", "eval_answer_time"}


@pytest.mark.parametrize(
    ("saving", "kill_at"),
    [
        ({"save_steps": 2}, 5),
        # The Trainer saves this one before its epoch's evaluation, and would skip that on a resume.
        ({"save_steps": 3, "eval_strategy": "no"}, 5),
        ({"save_strategy": "epoch"}, 4),
    ],
    ids=str,
)
def test_the_trainers_resume_restores_the_list(tmp_path, saving, kill_at):
    def run(folder, *callbacks, resume=None):
        obs = oo.ObserverList(oo.Loss(), oo.Logger(folder, 1))
        options = {"save_strategy": "steps", "eval_strategy": "epoch"} | saving
        with obs:
            trainer_for(folder, obs, *callbacks, **options).train(resume)
        return obs.value(), obs.clock.samples, untimed_log(folder)

    with pytest.raises(Killed):
        run(tmp_path / "broken", Kill(kill_at))
    assert run(tmp_path / "broken", resume=True) == run(tmp_path / "whole")


def test_a_checkpoint_without_the_list_is_told(tmp_path):
    trainer_for(tmp_path, None, max_steps=2, save_strategy="steps").train()
    obs = oo.ObserverList(oo.Loss())
    with pytest.warns(oo.ObserverWarning, match="starts afresh"):
        trainer_for(tmp_path, obs, max_steps=3).train(resume_from_checkpoint=True)
    assert obs.clock.global_step == 1


def test_training_again_after_an_exception_counts_each_loss_once(tmp_path):
    losses = []
    trainer = trainer_for(tmp_path, oo.ObserverList(recorder(losses)), kill := Kill(1), max_steps=2)
    with pytest.raises(Killed):
        trainer.train()
    kill.step = None
    trainer.train()
    assert losses[1:] == pytest.approx(logged(trainer.state.log_history, "loss"), abs=1e-4)


def test_the_documented_hook_for_attach_optimizer_gives_the_trainers_loss(tmp_path):
    page = (ROOT / "docs/other-loops.md").read_text()
    recipe = {}
    exec(re.search(r"```python\n(losses = \[\].*?)\n\n\ncriterion", page, re.DOTALL)[1], recipe)
    trainer, losses = trainer_for(tmp_path, None, num_train_epochs=1), []
    trainer.model.register_forward_hook(lambda m, x, output: recipe["note"](m, x, output.loss))
    obs = oo.ObserverList(recorder(losses))
    trainer.create_optimizer()
    with oo.integrations.attach_optimizer(trainer.optimizer, obs, context=recipe["total"]):
        trainer.train()
    assert losses == pytest.approx(logged(trainer.state.log_history, "loss"), abs=1e-4)
