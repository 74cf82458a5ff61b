"""Measuring the model on held-out data, without a trace on training."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..data.loaders import generators_of, length_of
from ..metrics.accuracy import Accuracy
from ..metrics.confusion import ConfusionMatrix
from ..metrics.hardest import HardestSamples
from ..metrics.loss import Loss
from ..metrics.mergeable import MergeableMetric, series_of, value_name
from ..metrics.options import check_fits, checked_type
from ..metrics.shapes import Misfit
from ..metrics.wrap import Wrap
from ..models import model_of
from ..observers.batch import Batch, describe, is_floating
from ..observers.observer import Context, Observer
from ..observers.observer_list import ObserverList
from ..observers.schedule import checked_count
from ..probes.showing import shown_pass
from ..problems import warn
from .batches import Indices, OwnIterator, changed, classes_of, device_of, moved
from .contexts import StepContexts
from .eval_mode import EvalMode, attributes_kept
from .evaluate import Evaluator
from .model_contexts import ModelContexts, Needs
from .sharding import Shard, in_step, merge_shards, without_padding

Contexts = ModelContexts | StepContexts
_SMALL = 2**23  # Numbers in a context.


class _LossIfAny(Loss):
    def update(self, summary: Any, batch: Batch) -> bool | None:
        return batch.context.get("loss") is not None and super().update(summary, batch)

    @classmethod
    def name(cls) -> str:
        return "Loss"


class _AccuracyIfAny(Accuracy):
    """Beside a loss, it bows out if the model turns out not to be a classifier."""

    def update(self, summary: Any, batch: Batch) -> bool | None:
        has_loss = batch.context.get("loss") is not None
        has_pair = "predictions" in batch.context and batch.targets is not None
        if hasattr(self.state, "unfit") or (has_loss and not has_pair):
            return False
        try:
            if has_loss and hasattr(batch.targets, "dtype") and is_floating(batch.targets):
                raise Misfit("has no classes for targets.")
            return super().update(summary, batch)
        except Misfit:
            if not has_loss:
                raise
            self.state.unfit = True
            series_of(self).clear()
            return False

    @classmethod
    def name(cls) -> str:
        return "Accuracy"


def _gives_loss(metrics: Iterable[Observer]) -> bool:
    return any(type(metric) is Loss or value_name(metric) == "loss" for metric in metrics)


def _with_loss(metrics: tuple[Observer, ...], loss_fn: Any) -> tuple[Observer, ...]:
    if all(isinstance(metric, HardestSamples) for metric in metrics):
        return _LossIfAny(), _AccuracyIfAny(), *metrics
    return metrics if loss_fn is None or _gives_loss(metrics) else (Loss(), *metrics)


def _is_opaque(observer: Observer) -> bool:
    """Whether it runs the user's code on the whole context, and names its values itself."""
    built_in = type(observer).__module__.startswith(
        ("olympus_obs.metrics.", "olympus_obs.validation.")
    )
    return not built_in and not isinstance(observer, MergeableMetric)


class _Timer:
    """The outer list's timer once there is one, with no way back to the `Validation`."""

    def __init__(self) -> None:
        self.read: Callable[[], float] = time.perf_counter

    def __call__(self) -> float:
        return self.read()


class Validation(Evaluator):
    """Runs `metrics` over `loader` each epoch, and at the end if the model has moved since.

    It runs in eval mode without gradients. Afterwards the model and `loss_fn` have the modes,
    weights, buffers and gradients that they had, and the attributes that their forward passes
    change. The generators of the process, the modules, the loader and its dataset are as they were.
    Of a model above 256 MB, only the smallest tensors and embeddings with a `max_norm` are guarded
    against being written to in place.

    The loss is that of all samples at once: each of its terms is weighed by what it was a mean
    over, and a sum becomes a mean. The metrics leave out the padding that the loss leaves out,
    and follow its shift. To see that, the first batch of a pass runs uncompiled; so do the others,
    if the loss masks its targets or has several terms. A function of a mean, such as a root, is
    taken of the whole mean.

    A dict that fits the model's `forward` is passed whole, if the model then returns a scalar
    `loss`. Otherwise the model gets the items other than the labels, so that those cannot leak: a
    single one by position, and several by name. The predictions are the output's `logits`, or else
    the output. Half precision reaches `loss_fn` as float32. An observer of your own gets targets
    that are already lined up with the scores.

    The modules that a `step` runs are put in eval mode as they are called. Name them with `model`
    to have batches moved to their device, or if the step reads `training` first, or if compiled
    code calls them only in later batches. A step that calls `train()` is obeyed. One that raises in
    eval mode, as some detectors do, is tried again in the modes of training, with a warning.

    With `.every(epoch=0)` it runs only at the end. On several ranks, all must call `run()`
    together. Under FSDP, a rank that has run out repeats its last batch, which does not count.

    Args:
        loader: Gives batches `(x, targets)`, or dicts. With `step`, batches of any kind.
        *metrics: Observers of its own. By default, the loss and accuracy, where there are any.
        loss_fn: `loss_fn(predictions, targets)`. Without it, the model's own loss counts, if it
            takes the labels and returns one.
        model: By default the list's task, or `task.model`. With `step`, it may be a list.
        step: `step(batch)` returns a context, in place of the usual call of the model.
        name: The prefix of its values.
        max_batches: At most so many batches in a pass, on each rank.
        at_start: Whether it also runs before the first step of a fresh run.
        within: Returns a context manager, which is entered around each pass.

    Example:
        obs = ObserverList(Validation(loader, Accuracy(), loss_fn=F.cross_entropy), task=model)
    """

    def __init__(
        self,
        loader: Iterable[Any],
        *metrics: Observer,
        loss_fn: Callable[..., Any] | None = None,
        model: Any = None,
        step: Callable[[Any], Context] | None = None,
        name: str = "validation",
        max_batches: int | None = None,
        at_start: bool = False,
        within: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        super().__init__()
        gives_items = hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")
        # A step may be meant to get the names in a dict, or the letters of a text.
        if not gives_items or (step is None and isinstance(loader, str | Mapping)):
            raise TypeError(f"Validation needs a loader first, not a {type(loader).__name__}.")
        _check_options(loss_fn, model, step, within)
        checked_type("Validation", "name", name, str, optional=True)
        checked_type("Validation", "at_start", at_start, bool)
        if max_batches is not None:
            max_batches = checked_count("Validation", "max_batches", max_batches)
        self.loader, self.loss_fn, self.model, self.step = loader, loss_fn, model, step
        self.label, self.max_batches = name, max_batches
        self.at_start, self.within = at_start, within
        self.__timer = _Timer()
        self.metrics = ObserverList(
            *_with_loss(metrics, loss_fn), name=name, distributed=False, timer=self.__timer
        )
        self.metrics.run.batch.losses.stop()  # The contexts say what their losses weigh.
        self.__hardest = [metric for metric in metrics if isinstance(metric, HardestSamples)]
        self.__indices = Indices()
        self.__iterator = OwnIterator()
        self.__warned: set[str] = set()
        self.state.values = ()  # Pairs, since torch.distributed.checkpoint loads no new key.
        if self.__hardest:
            self.state.hardest = ()

    def describe(self) -> dict[str, int | None]:
        """The loader's `batches` and its data set's `samples`, or None, and `max_batches`."""
        return {
            "batches": length_of(self.loader),
            "samples": length_of(getattr(self.loader, "dataset", None)),
            "max_batches": self.max_batches,
        }

    def on_join_list(self, task: Any) -> None:
        self.__timer.read = self.observers.clock.timer
        # The model may turn out to have a loss of its own.
        if self.step is None and not (
            _gives_loss(self.metrics) or any(map(_is_opaque, self.metrics))
        ):
            self.metrics.append(_LossIfAny())
            self.metrics.run.batch.losses.stop()

    def __warn_once(self, topic: str, message: str) -> None:
        if topic not in self.__warned:
            self.__warned.add(topic)
            warn(message)

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self.state.owed = bool(self.at_start)

    def on_enter_loop(self, task: Any) -> None:
        self.__models()
        for metric in self.metrics:
            if metric in self.observers:
                raise ValueError(
                    f"One {type(metric).__name__} is both in the list and in its Validation, "
                    "which would mix their batches. Make an instance for each."
                )
        super().on_enter_loop(task)

    def __models(self) -> list[Any]:
        model = model_of(self.observers.task) if self.model is None else self.model
        if model is None and self.step is None:
            raise ValueError(
                "Validation has no model. Pass model= or step=, or give the list task=model."
            )
        return list(model) if isinstance(model, list | tuple) and model else [model]

    def _measure(self) -> None:
        models, shared = self.__models(), self.observers.ranks.size > 1
        self.metrics.task, shard = self.observers.task, Shard(self.loader)
        with (
            attributes_kept([*models, self.loss_fn] if self.step is None else ()),
            self._harmless([*models, self.loss_fn], generators_of(self.loader)) as modules,
            changed(without_padding(self.loader) if shared else ()),
            self.__iterator.lent_to(self.loader),
            self.__indices.lent_to(self.loader, shared) if self.__hardest else nullcontext(),
            self.metrics,
            nullcontext() if self.within is None else self.within(),
            modules.running(self.step) as step,
        ):
            self.__pass(models[0], self.__contexts(models[0], step, modules), shard, modules)
        self.state.values = tuple(self.metrics.value().items())
        if self.__hardest:
            clock, samples = self.observers.clock, [m.with_pictures() for m in self.__hardest]
            self.state.hardest = clock.global_step, clock.current_epoch, samples

    def __pass(self, model: Any, context_of: Contexts, shard: Shard, modules: EvalMode) -> None:
        observers, metrics, loader = self.observers, self.metrics, self.loader
        device, shared = device_of(model), observers.ranks.size > 1
        limits = [n for n in (length_of(loader), self.max_batches) if n is not None]
        epoch, done = max(1, observers.clock.current_epoch), 0
        metrics.start_train()
        metrics.run.batch.losses.stop()
        metrics.new_epoch(epoch)
        batches: Iterator[Any] = itertools.islice(loader, self.max_batches)
        if shared and hasattr(loader, "slice_fn"):  # Without padding, a rank's last may be empty.
            batches = (batch for batch in batches if describe(batch, None)[1])
        batches = shown_pass(loader, batches)
        for batch, counts in in_step(
            batches, observers.ranks, lambda: shared and bool(modules.sharded)
        ):
            if shared and counts:
                shard.see(batch)
            batch = moved(batch, device, loader)
            context = context_of(batch)
            if counts:
                done += 1
                if self.__hardest and "indices" not in context:
                    context["indices"] = self.__indices.of_next_batch(describe(batch, context)[1])
                try:
                    metrics.end_batch(done, batch, context)
                except KeyError as error:
                    error.add_note("In a Validation, that context is what step= returns.")
                    raise
                total = min(limits, default=None)
                observers.broadcast_event("side_work", observers.task, self.label, done, total)
            # Two batches' large logits must not be alive at once. Small ones stay, or the C library
            # would return the batch's memory to the system and fetch it again, a tenth of a pass.
            if sum(v.numel() for v in context.values() if isinstance(v, torch.Tensor)) > _SMALL:
                del context
        if shared:
            metrics.wait_for_device(read=True)
            point = f"{self.label} of {metrics.ranks.signature}"
            done = merge_shards(observers.ranks, point, metrics, shard, done)
        if not done:
            raise ValueError(
                "Validation got no batch: its loader is empty or exhausted. Pass one that can "
                "be gone through again and again, such as a DataLoader or a list."
            )
        metrics.end_epoch(epoch)

    def __scoring(self) -> list[Observer]:
        return [metric for metric in self.metrics if not isinstance(metric, Loss)]

    def __contexts(self, model: Any, step: Any, modules: EvalMode) -> Contexts:
        if step is not None:
            return StepContexts(step, self.loss_fn, modules, bool(self.__hardest), self.__warn_once)
        scoring = self.__scoring()
        class_dims = {metric.class_dim or 1 for metric in scoring if hasattr(metric, "class_dim")}
        expect_models_shape = 2 in class_dims or any(
            _is_opaque(metric) or isinstance(metric, Wrap) for metric in scoring
        )
        rows = 1 in class_dims or not expect_models_shape
        needs = Needs(bool(class_dims), rows, bool(self.__hardest))
        return ModelContexts(model, self.loss_fn, needs, self.__warn_once)

    def _tell(self) -> None:
        self.__annotate()
        self.observers.announce(dict(self.state.values))

    def __annotate(self) -> None:
        """Posts what a report needs beside the values, by the name of each validation."""
        facts: dict[str, Any] = {}
        if any(isinstance(metric, ConfusionMatrix | HardestSamples) for metric in self.metrics):
            facts["classes"] = classes_of(self.loader)
        if self.__hardest and self.state.hardest:
            step, epoch, _ = self.state.hardest
            samples = max(self.__hardest, key=lambda each: each.k).with_pictures()
            facts["hardest_samples"] = {"global_step": step, "epoch": epoch, "samples": samples}
        posted, label = self.observers.run.annotations, self.label or ""
        self.observers.annotate(
            **{name: {**posted.get(name, {}), label: fact} for name, fact in facts.items() if fact}
        )

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self.__annotate()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        saved = self.state.hardest[2] if self.__hardest and self.state.hardest else ()
        for index, metric in enumerate(self.__hardest):
            metric.set_samples(saved[index] if index < len(saved) else [])

    def value(self) -> dict[str, Any]:
        return dict(self.state.values)

    def modes(self) -> dict[str, str]:
        return self.metrics.value_modes()


def _check_options(loss_fn: Any, model: Any, step: Any, within: Any) -> None:
    for name, given in {"loss_fn": loss_fn, "step": step}.items():
        check_fits("Validation", name, given, given is None or callable(given), "a function")
    for name, given in {"loss_fn": loss_fn, "model": model}.items():
        is_class = isinstance(given, type) and issubclass(given, torch.nn.Module)
        check_fits("Validation", name, given, not is_class, "an instance, not a class")
    if getattr(loss_fn, "reduction", None) == "none":
        raise ValueError("Validation needs one loss for a batch. Use reduction='mean'.")
    if step is None:
        fits = model is None or callable(model)
        check_fits("Validation", "model", model, fits, "callable, unless there is a step=")
    # An instance such as torch.autocast("cpu") is callable too, but as a decorator.
    fits = within is None or (callable(within) and not hasattr(type(within), "__enter__"))
    wanted = "a function that returns a context manager, as in lambda: torch.autocast('cuda')"
    check_fits("Validation", "within", within, fits, wanted)
