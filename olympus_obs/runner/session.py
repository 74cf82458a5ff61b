"""The list that `olympus-obs run` keeps for a script, and what it says at the end."""

from __future__ import annotations

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from ..config import load_config
from ..health.findings import Finding, Unhealthy
from ..health.observer import Health
from ..metrics.accuracy import Accuracy
from ..metrics.gradients import Gradients, gradient_squares
from ..metrics.loss import Loss
from ..metrics.memory import Memory
from ..metrics.mergeable import series_of
from ..metrics.scalars import Scalar
from ..metrics.speed import Speed
from ..models import is_sharded
from ..observers.batch import Observed
from ..observers.observer import Observer
from ..observers.observer_list import ObserverList
from ..taps import patches, private
from ..taps.backward import Backward
from ..taps.census import parameters_of
from ..taps.driver import Driver
from ..taps.evaluation import Evaluation
from ..taps.loop import Deliberate
from ..taps.losses import Detail, number_of
from ..taps.passes import LoaderPass
from ..taps.updates import Update
from ..writers.logger import Logger
from .messages import remark, show
from .parameters import ScriptArguments

_INTERVAL = 10
# If the ranks do not all train alike, they give up on each other after this long, and go on.
_PATIENCE = timedelta(minutes=2)
_CONTEXTS_OWN = {"batch_size", "tokens", "update", "targets"}


def configured(path: Path) -> list[Observer]:
    try:
        return list(ObserverList.from_config(load_config(path)))
    except (TypeError, KeyError) as error:
        raise ValueError(f"{path}: {error}") from None


class _SaidHealth(Health):
    """A script's own filters would hide a warning, or turn it into an error."""

    def tell(self, finding: Finding) -> None:
        remark(f"{finding.code}: {finding.message}")


class _Sampled(Scalar):
    """A value that few updates have. It is spared the others."""

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if self.key in context:
            super().on_end_batch(task, step, input, context)


class _Bookkeeper(Observer):
    """Speaks for the values that come to light only as the script runs."""

    def __init__(self) -> None:
        super().__init__()
        #: Who reads intervals. An observer that comes late has to open its own for them.
        self.readers: set[str] = set()
        self.evaluated: dict[str, str] = {}

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        self.readers.add(reader)
        return {}

    def modes(self) -> dict[str, str]:
        return self.evaluated


class Session(Driver):
    """The list is built at the first sign of training. Only then are the script's arguments and
    its process group there, and a script that never trains leaves no folder.

    `launched` is the number of processes that a launcher started with this same command.
    """

    def __init__(
        self,
        folder: Path,
        arguments: ScriptArguments,
        observers: list[Observer] | None,
        health: bool,
        launched: int,
    ) -> None:
        super().__init__()
        self.detail = Detail.SCORES if observers else Detail.LABELS
        self._arguments = arguments
        self._given, self._health = observers or [], health
        self._launched = launched
        self._logger = Logger(folder, _INTERVAL, by_epoch=False)
        self._began = False
        self._names = set(_CONTEXTS_OWN)
        self._by_epoch: dict[str, Any] = {}
        self._in_epoch: set[str] = set()
        self._books = _Bookkeeper()
        self._squares: list[Any] = []
        self._measures = not any(isinstance(each, Gradients) for each in self._given)
        self._closure = self._has_epochs = self._has_evaluation = False
        self._notes: list[str] = []
        self.loop = patches.listen(self, timer=time.perf_counter)

    def _begin(self) -> None:
        self._began = True
        own: list[Observer] = [Speed(), Memory(), self._logger]
        own += [_SaidHealth()] * self._health
        kinds = tuple(map(type, self._given))
        observers = [each for each in own if not isinstance(each, kinds)]
        observers += [each for each in self._given if self._health or type(each) is not Health]
        parameters = self._arguments.parameters()
        group = self._group()
        if self._measures and self._is_sharded():
            self._measures = False
            self._notes.append("gave no gradient_norm, since the model is sharded.")
        if group is False and dist.is_available() and dist.is_initialized() and dist.get_rank():
            observers = [each for each in observers if not isinstance(each, Logger)]
        self.start(ObserverList(*observers, self._books, distributed=group, parameters=parameters))
        self._started_at = None

    def _is_sharded(self) -> bool:
        """The norm of such a model's gradients would need messages on the script's own group."""
        census = self.loop.census
        parameters = (each for owner in census.optimizers() for each in parameters_of(owner))
        return any(map(is_sharded, census.modules())) or not all(map(private.is_local, parameters))

    def _group(self) -> Any:
        """A group of our own, so that no message of ours is taken for one of the script's."""
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return False
        # Ranks that the script starts itself, as Lightning does, run without us and never answer.
        if dist.get_world_size() != self._launched:
            self._notes.append(
                "values are rank 0's alone. To cover all ranks, start them with "
                "torchrun -m olympus_obs run."
            )
            return False
        if any(map(private.allows_uneven_ranks, self.loop.census.modules())):
            self._notes.append("Under Join, ranks cannot wait for each other: values are rank 0's.")
            return False
        return dist.new_group(backend="gloo", timeout=_PATIENCE)

    def send(self, event: Any, *args: Any, **kwargs: Any) -> None:
        try:
            event(*args, **kwargs)
        except Unhealthy as error:
            raise Deliberate(error) from None

    def failed(self, error: Exception) -> None:
        remark(f"the script goes on unobserved, after {type(error).__name__}: {error}")

    # What the loop tells

    def backward_begins(self, backward: Backward) -> None:
        if not self._began:
            self._begin()
        super().backward_begins(backward)

    def epoch_begins(self, pass_: LoaderPass) -> None:
        if not self._began:
            self._begin()
        self._has_epochs = True
        super().epoch_begins(pass_)

    def epoch_ended(self) -> None:
        """A value that only earlier epochs had, as of a first phase, is not this epoch's."""
        if self._in_epoch:
            for name in self._by_epoch.keys() - self._in_epoch:
                series_of(self._by_epoch[name]).clear()
            self._in_epoch = set()
        super().epoch_ended()

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not self._began:
            self._begin()
        super().step_begins(optimizer, has_closure)
        self._closure = has_closure
        if not has_closure:
            self._measure(optimizer)

    def step_ended(self, optimizer: Optimizer) -> None:
        if self._closure:
            self._measure(optimizer)

    def _measure(self, optimizer: Optimizer) -> None:
        """A norm reads every gradient, so it is taken only for the updates that get a row."""
        step, epoch = self.loop.global_step + 1, self.loop.feed.epoch
        ends_epoch = epoch is not None and epoch.complete
        if self._measures and (step == 1 or not step % _INTERVAL or ends_epoch):
            self._squares += gradient_squares(optimizer)

    def evaluated(self, evaluation: Evaluation) -> None:
        self._has_evaluation = True
        super().evaluated(evaluation)

    def publish(self, values: dict[str, float]) -> None:
        self._books.evaluated |= {n: "max" if n.endswith("_accuracy") else "min" for n in values}
        super().publish(values)

    def group_ends(self) -> None:
        if self._began:
            super().group_ends()

    def context_of(self, update: Update) -> Observed:
        context = super().context_of(update)
        if self._squares:
            context["gradient_norm"] = sum(map(number_of, self._squares)) ** 0.5
            self._squares = []
        self._in_epoch.update(context)
        if not self._names.issuperset(context):
            self._add_observers([name for name in context if name not in self._names])
        return context

    def _add_observers(self, names: list[str]) -> None:
        """Only what the loop shows gets an observer, so none is left waiting for its input."""
        self._names.update(names)
        given = {*self.obs.value_modes(), *(getattr(each, "key", None) for each in self._given)}
        for name in names:
            if name == "predictions":
                observer: Any = Accuracy()
            elif "loss" in name:
                observer = Loss() if name == "loss" else Scalar(name)
            elif name == "gradient_norm":  # A row with none of its own must not repeat an old one.
                observer = _Sampled(name, "last")
            else:
                observer = Scalar(name, "last", "global")
            if ("accuracy" if name == "predictions" else name) not in given:
                self.obs.append(observer)
                if series_of(observer).window == "epoch":
                    self._by_epoch[name] = observer
                for reader in self._books.readers:
                    observer.on_read_interval(None, reader)

    # The end

    def finish(self) -> None:
        self.loop.flush()
        # The last updates get a row of their own, unless an epoch's row has covered them.
        self._logger.ignore_last = not self.obs.clock.batch
        super().finish()

    def close(self, error: BaseException | None) -> bool:
        """Says whether there was any training."""
        if isinstance(error, SystemExit):
            error = RuntimeError(error.code) if error.code else None
        try:
            if hasattr(self, "obs"):
                self._close_list(error)
        except Exception as failure:
            self.failed(failure)
        finally:
            patches.stop_listening(self)
        return self._began

    def _close_list(self, error: BaseException | None) -> None:
        obs = self.obs
        if error is None and self in self.loop.listeners:
            patches.guarded(self.loop, self.finish)
        if obs.run.running:
            error = error or RuntimeError("Observing had stopped.")
            obs.__exit__(type(error), error, None)
        if obs.ranks.rank == 0 and any(isinstance(each, Logger) for each in obs):
            show("")
            obs.report(print_fun=show)
            for note in self._unseen():
                remark(note)

    def _unseen(self) -> list[str]:
        notes, names = list(self._notes), self._names
        if any(name.startswith("backward_loss") for name in names):
            notes.append(
                "backward_loss is the sum of what was sent backward for an update. How its parts "
                "were divided could not be told, so it may be a multiple of the loss."
            )
        missing = {
            "loss (no backward pass from one number)": not any("loss" in name for name in names),
            "accuracy (no one cross-entropy on class numbers)": "predictions" not in names,
            "optimizer step": not self.loop.steps,
            "epochs (no pass over a DataLoader feeds training)": not self._has_epochs,
            "evaluation (no loss of torch's own without a backward pass)": not self._has_evaluation,
        }
        if unseen := [what for what, is_missing in missing.items() if is_missing]:
            notes.append(f"saw no {', no '.join(unseen)}.")
        if patches.unseen:
            notes.append(f"this version of torch hides {', '.join(dict.fromkeys(patches.unseen))}.")
        return notes
