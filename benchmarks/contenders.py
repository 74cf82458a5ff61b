"""Mean loss, accuracy and throughput, as each library has them done.

Each takes `step`, which turns a batch into its loss and scores, and the batches `(x, y)`.
Peers run with their input checks off where they have a switch for it.
"""

import time

import ignite.engine
import ignite.handlers
import ignite.metrics
import lightning
import torcheval.metrics
import torchmetrics

import olympus_obs as oo


def through_end_batch(step, batches, classes, package=oo):
    obs = package.ObserverList(package.Loss(), package.Accuracy(), package.Speed())

    def work():
        obs.start_train()
        for number, (x, y) in enumerate(batches):
            loss, scores = step(x, y)
            obs.end_batch(number, (x, y), {"loss": loss, "predictions": scores})
        obs.end_epoch(1)
        return obs.value()["loss"], obs.value()["accuracy"]

    return work


def through_wrappers(step, batches, classes):
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.Speed())

    def work():
        for _ in obs.epochs(1):
            for x, y in obs.batches(batches):
                loss, scores = step(x, y)
                obs.record(loss=loss, predictions=scores)
        return obs.value()["loss"], obs.value()["accuracy"]

    return work


def by_hand(step, batches, classes):
    def work():
        total = right = samples = 0
        for x, y in batches:
            loss, scores = step(x, y)
            total += loss.item() * y.size(0)
            right += (scores.argmax(1) == y).sum().item()
            samples += y.size(0)
        return total / samples, right / samples

    return work


def with_torcheval(step, batches, classes):
    device = batches[0][1].device
    mean, rate = torcheval.metrics.Mean(device=device), torcheval.metrics.Throughput()
    accuracy = torcheval.metrics.MulticlassAccuracy(device=device)

    def work():
        before = time.perf_counter()
        for x, y in batches:
            loss, scores = step(x, y)
            mean.update(loss.detach(), weight=y.size(0))
            accuracy.update(scores.detach(), y)
            now = time.perf_counter()
            rate.update(y.size(0), now - before)
            before = now
        return mean.compute().item(), accuracy.compute().item()

    return work


def with_torchmetrics(step, batches, classes):
    device = batches[0][1].device
    mean = torchmetrics.MeanMetric(nan_strategy="disable").to(device)
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes, validate_args=False)
    accuracy.to(device)

    def work():
        for x, y in batches:
            loss, scores = step(x, y)
            mean.update(loss.detach(), y.size(0))
            accuracy.update(scores.detach(), y)
        return mean.compute().item(), accuracy.compute().item()

    return work


def ignite_engine(step, device="cpu"):
    engine = ignite.engine.Engine(lambda engine, batch: (*step(*batch), batch[1]))
    ignite.metrics.Average(lambda output: output[0], device).attach(engine, "loss")
    ignite.metrics.Accuracy(lambda output: output[1:], device=device).attach(engine, "accuracy")
    ignite.handlers.Timer(average=True).attach(
        engine, step=ignite.engine.Events.ITERATION_COMPLETED
    )
    return engine


def with_ignite(step, batches, classes):
    engine = ignite_engine(step, batches[0][1].device)
    return lambda: tuple(map(engine.run(batches).metrics.get, ("loss", "accuracy")))


class Module(lightning.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.step, self.automatic_optimization = step, False

    def training_step(self, batch):
        loss, scores = self.step(*batch)
        values = {"loss": loss, "accuracy": (scores.argmax(1) == batch[1]).float().mean()}
        self.log_dict(values, on_epoch=True, batch_size=len(scores), prog_bar=True)

    def configure_optimizers(self):
        return None


class Batches:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def with_lightning(step, batches, classes, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    device = {"accelerator": batches[0][1].device.type, "devices": 1}
    trainer = lightning.Trainer(
        max_epochs=1, enable_checkpointing=False, **device, **quiet | options
    )

    def work():
        trainer.fit(Module(step), Batches(batches))
        return [trainer.callback_metrics[f"{name}_epoch"].item() for name in ("loss", "accuracy")]

    return work


ALL = {
    "olympus_obs, end_batch": through_end_batch,
    "olympus_obs, wrappers": through_wrappers,
    "by hand, .item()": by_hand,
    "torcheval": with_torcheval,
    "Ignite": with_ignite,
    "torchmetrics": with_torchmetrics,
    "Lightning": with_lightning,
}
