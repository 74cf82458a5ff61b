"""Measuring the model on held-out data, without a trace on training."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from ..data.loaders import generators_of, length_of
from ..data.randomness import untouched_random
from ..hooks.batch import Batch, default_targets
from ..hooks.observer import Context, Observer
from ..observers.observer_list import ObserverList
from ..problems import warn
from ..stats.series import Series
from . import inference
from .accuracy import Accuracy
from .loss import Loss
from .shapes import Misfit, is_floating
from .sharding import Shard, merge_shards, without_padding


class _LossIfAny(Loss):
    def update(self, batch: Batch, series: Series[Any]) -> None:
        if batch.context.get("loss") is not None:
            super().update(batch, series)


class _AccuracyIfAny(Accuracy):
    """Beside a loss, it bows out if the model turns out not to be a classifier."""

    def update(self, batch: Batch, series: Series[Any]) -> None:
        has_loss = batch.context.get("loss") is not None
        if hasattr(self.state, "unfit") or (has_loss and "predictions" not in batch.context):
            return
        try:
            if has_loss and hasattr(batch.targets, "dtype") and is_floating(batch.targets):
                raise Misfit("has no classes for targets.")
            super().update(batch, series)
        except Misfit:
            if not has_loss:
                raise
            self.state.unfit = True
            series.clear()

    @classmethod
    def name(cls) -> str:
        return "Accuracy"


class Validation(Observer):
    """Runs `metrics` over `loader` each epoch, and at the end if the model has moved since.

    The model defaults to the list's task, or `task.model`. `step(batch)` returns a context in
    place of the usual `model(x)`.
    """

    default_schedule: ClassVar[Mapping[str, float]] = {"epoch": 1}

    def __init__(
        self,
        loader: Iterable[Any],
        *metrics: Observer,
        loss_fn: Callable[..., Any] | None = None,
        model: Any = None,
        step: Callable[[Any], Context] | None = None,
        name: str = "validation",
    ) -> None:
        super().__init__()
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"Validation needs a loader first, not a {type(loader).__name__}.")
        if getattr(loss_fn, "reduction", None) in ("sum", "none"):
            raise ValueError("Validation needs a batch's mean loss. Use reduction='mean'.")
        self.loader, self.loss_fn, self.model, self.step = loader, loss_fn, model, step
        self.label = name
        gives_loss = any(type(m) is Loss or getattr(m, "label", "") == "loss" for m in metrics)
        if not metrics:
            metrics = (_LossIfAny(), _AccuracyIfAny(ignore_index=inference.ignored_by(loss_fn)))
        elif loss_fn is not None and not gives_loss:
            metrics = (Loss(), *metrics)
        self.metrics = ObserverList(*metrics, name=name, distributed=False, timer=self._now)
        self._iterator = inference.OwnIterator()
        self.state.values = ()  # Pairs, since torch.distributed.checkpoint loads no new key.
        self.state.position = None
        self.state.owed = False

    def _now(self) -> float:
        return self.observers.clock.timer() if hasattr(self, "observers") else time.perf_counter()

    def on_enter_loop(self, task: Any) -> None:
        self._model()
        for metric in self.metrics:
            if metric in self.observers:
                raise ValueError(
                    f"One {type(metric).__name__} is both in the list and in its Validation, "
                    "which would mix their batches. Make an instance for each."
                )
        scheduled = self.frequency_new_batch or self.triggers or not self.frequency_new_epoch
        if not self.observers.clock.has_epochs and not scheduled:
            warn(
                "Validation runs each epoch, but steps() has none, so it will run only at the "
                "end. Give it a schedule, such as .every(global_step=1000)."
            )
        if self.state.owed:
            self.run()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        self._run_if_moved()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self._run_if_moved()

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        if self.observers.clock.position and not self._exiting():
            self._run_if_moved()

    def _exiting(self) -> bool:
        stop = self.observers.run.stopping.agreed
        return stop is not None and stop.urgent

    def _run_if_moved(self) -> None:
        clock, run = self.observers.clock, self.observers.run
        if self.state.position == clock.position:
            return
        try:
            self.run()
        except Exception:
            # A signal for the whole job kills the loader's workers too. The resume makes up for
            # it, unless the rest of this epoch's body may be about to use the result.
            if not self._exiting() or run.shared or (run.body and not clock.batch):
                raise
            self.state.owed = True

    def _model(self) -> Any:
        model = inference.model_of(self.observers.task) if self.model is None else self.model
        if model is None and self.step is None:
            raise ValueError(
                "Validation has no model. Pass model= or step=, or give the list task=model."
            )
        return model

    def run(self) -> dict[str, Any]:
        """Validates now, as before training. On several ranks, all must call it."""
        if not hasattr(self, "observers"):
            raise RuntimeError("Validation.run() needs it to be in an ObserverList.")
        if self.observers.run.replaying:
            return self.value()
        # As an event, so that the time is this observer's even when the loop asks for it.
        self.observers.broadcast_event("turn_to_validate", self.observers.task, None, self)
        self.observers.announce(dict(self.state.values))
        return self.value()

    def on_turn_to_validate(self, task: Any, step: None, whose: Validation) -> None:
        if whose is not self:
            return
        observers, model = self.observers, self._model()
        observers.results.wait_for_device(read=False)
        shared = observers.ranks.size > 1
        self.metrics.task = observers.task
        with (
            untouched_random([*generators_of(self.loader), *observers.generators]),
            inference.evaluating([observers.task, model], observers.ranks),
            inference.changed(without_padding(self.loader) if shared else ()),
            self._iterator.lent_to(self.loader),
            self.metrics,
        ):
            self._measure(model, shared)
        self.state.values = tuple(self.metrics.value().items())
        self.state.position, self.state.owed = observers.clock.position, False

    def _measure(self, model: Any, shared: bool) -> None:
        observers, metrics = self.observers, self.metrics
        device, total = inference.device_of(model), length_of(self.loader)
        epoch, shard, done = max(1, observers.clock.current_epoch), Shard(self.loader), 0
        metrics.start_train()
        metrics.new_epoch(epoch)
        for done, batch in enumerate(self.loader, 1):
            if shared:
                shard.see(batch)
            batch = inference.moved(batch, device)
            metrics.end_batch(done, batch, self._context(model, batch))
            observers.broadcast_event("side_work", observers.task, self.label, done, total)
        if shared:
            metrics.results.wait_for_device(read=True)
            point = f"{self.label} of {metrics.ranks.signature}"
            done = merge_shards(observers.ranks, point, metrics, shard, done)
        if not done:
            raise ValueError(
                "Validation got no batch: its loader is empty or exhausted. Pass one that can "
                "be gone through again and again, such as a DataLoader or a list."
            )
        metrics.end_epoch(epoch)

    def _context(self, model: Any, batch: Any) -> Context:
        if self.step is None:
            context = inference.forward(model, batch)
        elif isinstance(given := self.step(batch), Mapping):
            context = dict(given)
        else:
            raise TypeError(
                f"Validation's step returned a {type(given).__name__}. Return a context, such as "
                "{'loss': loss, 'predictions': logits}."
            )
        targets = context.get("targets", default_targets(batch))
        if self.loss_fn is not None and "loss" not in context and "predictions" in context:
            context["loss"] = self.loss_fn(context["predictions"], targets)
        if "loss" in context and "tokens" not in context and "batch_size" not in context:
            context["tokens"] = inference.loss_weight(targets, self.loss_fn)
        return context

    def value(self) -> dict[str, Any]:
        return dict(self.state.values)

    def modes(self) -> dict[str, str]:
        return self.metrics.results.modes()

    def is_pending(self) -> bool:
        return self.state.position is None
