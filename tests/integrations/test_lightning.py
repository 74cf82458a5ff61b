import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import olympus_obs as oo
from olympus_obs.integrations import lightning_callback
from tests.devices import Remote
from tests.integrations.problem import assert_like_plain, events, observers, setup

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.sgd, self.loader = setup()

    def configure_optimizers(self):
        return self.sgd

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch, index):
        logits = self.model(batch[0])
        self.log("loss", loss := F.cross_entropy(logits, batch[1]), on_epoch=True)
        return {"loss": loss, "predictions": logits}


class Validated(Module):
    def val_dataloader(self):
        return self.loader

    def validation_step(self, batch, index):
        self.log("val_loss", 1.0)


def fit(obs, module, *callbacks, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        callbacks=[*callbacks, lightning_callback(obs)],
        enable_checkpointing=bool(callbacks),
        accelerator="cpu",
        **quiet | options,
    )
    trainer.fit(module, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("accumulate", [1, 3])
def test_same_numbers_as_a_plain_loop(accumulate):
    obs, module = observers(), Validated()
    trainer = fit(obs, module, max_epochs=2, accumulate_grad_batches=accumulate)
    assert_like_plain(obs, 2, accumulate)
    assert obs.clock.global_step == trainer.global_step
    assert obs.task is module and obs["Diary"].status == "complete"
    assert obs.value().keys() == {"loss", "accuracy", "overall", "val_loss"}


def test_manual_optimization_counts_its_own_steps():
    class Manual(Module):
        def training_step(self, batch, index):
            results = super().training_step(batch, index)
            self.manual_backward(results["loss"] / 3)
            if index in (2, 4):
                self.optimizers().step()
                self.optimizers().zero_grad()
            return results

    obs, module = observers(), Manual()
    module.automatic_optimization = False
    fit(obs, module, max_epochs=2)
    assert_like_plain(obs, 2, accumulate=3)


def test_a_bare_loss_counts_and_a_skipped_step_adds_nothing():
    class Skipping(Module):
        def training_step(self, batch, index):
            return None if index else self.model.bias.sum() * 0 + 2

    obs = oo.ObserverList(oo.Loss())
    fit(obs, Skipping(), max_epochs=1)
    assert obs.value() == {"loss": 2.0}


@pytest.mark.parametrize(
    ("module", "when"),
    [
        (Module, {}),
        (Validated, {}),
        (Validated, {"save_on_train_epoch_end": False}),
        (Module, {"every_n_train_steps": 5}),
        (Validated, {"every_n_train_steps": 5}),
    ],
)
def test_a_resume_from_lightnings_checkpoint(tmp_path, module, when):
    saver = ModelCheckpoint(tmp_path, **when)
    fit(observers(), module(), saver, max_epochs=1)
    assert "Diary" in torch.load(saver.best_model_path)["callbacks"]["olympus_obs"]
    obs = observers()
    fit(obs, module(), max_epochs=3, resume=saver.best_model_path)
    assert_like_plain(obs, 3)


def test_a_resume_in_mid_epoch_sends_each_event_once(tmp_path):
    saver, whole, obs = ModelCheckpoint(tmp_path, every_n_train_steps=7), observers(), observers()
    fit(whole, Module(), saver, max_epochs=2)
    fit(obs, Module(), max_epochs=2, resume=saver.best_model_path)
    assert events(obs) == events(whole)


def test_a_second_fit_goes_on_and_an_evaluation_changes_nothing(tmp_path):
    obs, module, saver = observers(), Validated(), ModelCheckpoint(tmp_path, save_top_k=-1)
    trainer = fit(obs, module, saver, max_epochs=2)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module)
    trainer.validate(module, ckpt_path=min(tmp_path.iterdir()), verbose=False)
    assert_like_plain(obs, 3)


def test_a_stop_waits_for_the_update():
    obs = observers(stop_at="batch 1 step 2")
    trainer = fit(obs, Validated(), max_epochs=9, accumulate_grad_batches=3)
    assert (events(obs)[-1], trainer.global_step) == ("batch 3 step 3", 3)
    assert obs["Diary"].status == "stopped"


def test_an_epoch_that_a_stop_left_open_ends_when_lightning_goes_on_with_the_next(tmp_path):
    saver, obs = ModelCheckpoint(tmp_path), observers()
    fit(observers(stop_at="batch 2 step 2"), Module(), saver, max_epochs=2)
    trainer = fit(obs, Module(), max_epochs=2, resume=saver.best_model_path)
    assert events(obs)[3:6] == ["batch 2 step 2", "end 1", "epoch 2"]
    assert (obs.clock.epoch, obs.clock.global_step) == (2, trainer.global_step)


def test_early_stopping_acts_on_what_validation_logs_and_survives_a_resume(tmp_path):
    saver, path = ModelCheckpoint(tmp_path), None
    for _ in range(2):
        obs = observers(oo.EarlyStopping("val_loss", "min", patience=2))
        assert fit(obs, Validated(), saver, max_epochs=9, resume=path).global_step == 15
        assert "EarlyStopping" in obs.stop_reason
        path = saver.best_model_path


def test_rates_leave_lightnings_validation_out():
    class Timed(Validated):
        now = 0.0

        def on_before_backward(self, loss):
            self.now += 1

        def on_validation_batch_start(self, *_):
            self.now += 100

    module = Timed()
    obs = oo.ObserverList(oo.Speed(), timer=lambda: module.now)
    fit(obs, module, max_epochs=1, val_check_interval=2)
    assert (obs.value()["step_time"], obs.value()["data_time"]) == (1.0, 0.0)


def test_an_exception_closes_the_run():
    class Failing(Module):
        def training_step(self, batch, index):
            raise ZeroDivisionError

    obs = observers()
    with pytest.raises(ZeroDivisionError):
        fit(obs, Failing(), max_epochs=1)
    assert obs["Diary"].status == "failed"


def test_validation_finds_the_model_of_each_fits_module():
    obs = oo.ObserverList(oo.Validation(setup()[2], loss_fn=F.cross_entropy))
    x, y = setup()[2].dataset.tensors
    for epochs in (1, 2):
        fit(obs, module := Module(), max_epochs=epochs)
        expected = F.cross_entropy(module.model(x), y).item()
        assert obs.value()["validation_loss"] == pytest.approx(expected)


def test_two_optimizers_make_one_step_and_max_steps_is_converted():
    class Two(Module):
        def configure_optimizers(self):
            return [torch.optim.SGD([weight], 0.1) for weight in self.model.parameters()]

        def training_step(self, batch, index):
            totals.append(obs.clock.max_steps)
            results = super().training_step(batch, index)
            self.manual_backward(results["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return results

    obs, module, totals = observers(), Two(), []
    module.automatic_optimization = False
    trainer = fit(obs, module, max_steps=8)
    assert (trainer.global_step, obs.clock.global_step) == (8, 4)
    assert totals[1:] == [4, 4, 4]


def test_ranks_send_each_other_host_copies(monkeypatch):
    class Keeper(oo.Observer):
        def __init__(self):
            super().__init__()
            self.state.total = torch.ones(2).as_subclass(Remote)

    obs, sent = oo.ObserverList(Keeper()), []
    monkeypatch.setattr(obs.ranks, "size", 2)
    monkeypatch.setattr(obs.ranks, "gather", lambda _, state: sent.append(state) or [state])
    lightning_callback(obs).state_dict()
    (entry,) = sent[0]["Keeper"]["rank0"]
    assert (type(entry["total"]), entry["total"].tolist()) == (torch.Tensor, [1, 1])
