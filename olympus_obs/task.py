"""A model with its loss, and a plain loop that trains it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .checkpoint.checkpointer import Checkpointer
from .losses.tracing import loss_weight
from .metrics.loss import Loss
from .metrics.options import check_fits
from .observers.observer import Observer
from .observers.observer_list import ObserverList
from .observers.schedule import checked_count
from .probes.events import Detail, LossCalled
from .probes.subscribing import Subscription, captured
from .problems import check_flags
from .validation.batches import device_of, moved
from .writers.logger import Logger
from .writers.progress import Progress


class Task:
    """Subclass it with `loss_fn`, and optionally `regularization` and `results`.

    Args:
        model: The module to train.
        task_id: A label for the run. The default is the class's name.
        log_dir: The folder for the logs and checkpoints of `fit`. With None, nothing is written.

    Example:
        class Classifier(Task):
            def loss_fn(self, predictions, targets):
                return F.cross_entropy(predictions, targets)

        Classifier(model, log_dir="runs/first").fit(loader, optimizer, epochs=3)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        task_id: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_fits("Task", "model", model, callable(model), "a torch.nn.Module")
        fits = isinstance(log_dir, str | os.PathLike | None)
        check_fits("Task", "log_dir", log_dir, fits, "a path or None")
        self.model = model
        self.task_id = type(self).__name__ if task_id is None else task_id
        self.log_dir = None if log_dir is None else Path(log_dir)

    def loss_fn(self, predictions: Any, targets: torch.Tensor) -> torch.Tensor:
        """The mean loss over the targets.

        Args:
            predictions: The model's output for a batch, or for a shard of it.
            targets: Those of the same rows.
        """
        raise NotImplementedError(f"{type(self).__name__} needs loss_fn(predictions, targets).")

    def regularization(self) -> torch.Tensor | None:
        """A penalty on the weights, added once to each batch's loss for the gradient."""
        return None

    def results(self, predictions: Any, targets: torch.Tensor) -> Mapping[str, Any]:
        """More for the context of a whole batch, such as numbers for `Scalar`.

        Args:
            predictions: The model's detached output for the whole batch.
            targets: The batch's.
        """
        return {}

    def fit(
        self,
        loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        *observers: Observer,
        epochs: int,
        scheduler: Any = None,
        shards: int = 1,
        resume: bool = True,
    ) -> ObserverList:
        """Trains on batches `(x, targets)`, each in `shards` pieces, and returns the list.

        Where a process group is up, the model is trained with DistributedDataParallel.

        The list has `Loss` and `Progress`, and with a `log_dir`, `Logger` and `Checkpointer`.
        Batches go to the model's device, and `x` may be a dict or a tuple of tensors. The penalty
        is recorded as `regularization`, and is no part of `loss`.

        Args:
            loader: The training batches.
            optimizer: Stepped once a batch.
            *observers: More for the list. One of the type of a usual observer replaces that.
            epochs: How many to train, with those that a checkpoint has done.
            scheduler: Stepped after each epoch.
            shards: The number of pieces of a batch, to save memory. Pieces and ranks are weighed
                by what their loss counted, so that the gradient is the whole batch's, unless the
                model or the loss mixes samples, as batch normalization does.
            resume: Whether to go on from the newest checkpoint in `log_dir`.
        """
        check_flags("Task.fit", resume=resume)
        shards, distributed = checked_count("Task.fit", "shards", shards), _is_distributed()
        for name, given in (("optimizer", optimizer), ("scheduler", scheduler or optimizer)):
            if not hasattr(given, "step") or isinstance(given, type):
                raise TypeError(f"Task.fit: {name} must be an object with step(), not {given!r}.")
        objects = {"model": self.model, "optimizer": optimizer}
        objects |= {} if scheduler is None else {"scheduler": scheduler}
        usual: list[Observer] = [Loss(), Progress()]
        if self.log_dir is not None:
            usual += [Logger(self.log_dir), Checkpointer(self.log_dir, objects, resume=resume)]
        obs = ObserverList(
            *(each for each in usual if type(each) not in map(type, observers)),
            *observers,
            task=self,
            distributed=distributed,
            parameters={"task_id": self.task_id, "epochs": epochs},
        )
        model = DistributedDataParallel(self.model) if distributed else self.model
        device = device_of(model.train())
        with obs:
            for _ in obs.epochs(epochs):
                for batch in obs.batches(loader):
                    optimizer.zero_grad()
                    context = self._backward(model, moved(batch, device, loader), shards)
                    optimizer.step()
                    obs.record(**context)
                if scheduler is not None:
                    scheduler.step()
        return obs

    def _backward(self, model: nn.Module, batch: Any, shards: int) -> dict[str, Any]:
        """Leaves the whole batch's gradient on the parameters, and returns its context."""
        device = device_of(model)
        pieces = _split(batch, shards)
        weights = [self._weight(targets) for _, targets in pieces]
        # The divisor of the gradients. It is an estimate until the last piece's loss is seen.
        per_rank = _mean_over_ranks(sum(weights), device) if shards > 1 else 0.0
        context: dict[str, Any] = {}
        outputs, losses = [], []
        for index, (x, targets) in enumerate(pieces):
            last = index == len(pieces) - 1
            waits = isinstance(model, DistributedDataParallel) and not last
            with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
                output = model(x)
                loss, weights[index] = self._weighed_loss(output, targets, weights[index])
                if last:
                    estimate, per_rank = per_rank, _mean_over_ranks(sum(weights), device)
                    if index and estimate != per_rank:
                        _scale_gradients(model, (estimate or 1) / (per_rank or 1))
                objective = loss * (weights[index] / (per_rank or 1))
                if last and (penalty := self.regularization()) is not None:
                    objective = objective + penalty
                    context["regularization"] = torch.as_tensor(penalty).detach()
                # `Loss` must not take a piece that counted nothing for a loss of its own.
                with nullcontext() if weights[index] else captured({}):
                    objective.backward()
            losses.append(loss.detach())
            outputs.append(tree_map_only(torch.Tensor, torch.Tensor.detach, output))
        total = sum(weights)
        shares = (loss * (w / (total or 1)) for loss, w in zip(losses, weights, strict=True))
        context = {"loss": sum(shares)} | context
        predictions = outputs[0] if len(outputs) == 1 else tree_map(_joined, *outputs)
        targets = batch[1]
        if not total or (targets.ndim > 1 and not targets.is_floating_point()):
            context["tokens"] = total
        context |= {"predictions": predictions, "targets": targets}
        return context | dict(self.results(predictions, targets))

    def _weighed_loss(self, output: Any, targets: torch.Tensor, weight: float) -> tuple[Any, float]:
        """The loss, and what it is a mean over: `weight`, unless its cross-entropy says more."""
        seen: list[LossCalled] = []
        with closing(Subscription({LossCalled: seen.append}, detail=Detail.VALUES)):
            loss = self.loss_fn(output, targets) if weight else None
        calls = [event.call for event in seen if event.call.classes]
        if len(calls) == 1 and calls[0].reduction == "mean":
            weight = torch.as_tensor(calls[0].weight).item()
        # A mean over nothing but padding is NaN, yet other ranks need this backward.
        return loss if weight else _zero_on_graph_of(output), weight

    def _weight(self, targets: torch.Tensor) -> float:
        weight = loss_weight(targets, self.loss_fn)
        return len(targets) if weight is None else torch.as_tensor(weight).item()


def _is_distributed() -> bool:
    if dist.is_available() and dist.is_initialized():
        return True
    if dist.is_available() and dist.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1":
        raise RuntimeError(
            "Task.fit runs under torchrun with no process group. Call "
            "torch.distributed.init_process_group() first, and use a DistributedSampler."
        )
    return False


def _scale_gradients(model: nn.Module, factor: float) -> None:
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(factor)


def _mean_over_ranks(weight: float, device: torch.device | None) -> float:
    """DDP averages the ranks' gradients, whatever number of targets each one had."""
    if not _is_distributed():
        return weight
    total = torch.tensor(weight, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def _split(batch: Any, shards: int) -> list[Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not torch.is_tensor(batch[1]):
        raise TypeError(
            f"Task.fit takes batches (x, targets) with the targets in a tensor, not this "
            f"{type(batch).__name__}. For other batches, write the loop with obs.batches()."
        )
    size, count = len(batch[1]), min(shards, len(batch[1]))
    if count < 2:
        return [batch]
    if not all(torch.is_tensor(leaf) and leaf.shape[:1] == (size,) for leaf in tree_leaves(batch)):
        raise ValueError(f"To be split into shards, x must be tensors of {size} rows, as targets.")
    rows = [slice(size * i // count, size * (i + 1) // count) for i in range(count)]
    return [tree_map(lambda leaf, part=part: leaf[part], batch) for part in rows]


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if torch.is_tensor(parts[0]) and parts[0].ndim else parts[-1]


def _zero_on_graph_of(output: Any) -> Any:
    return sum(leaf.flatten()[:0].sum() for leaf in tree_leaves(output) if torch.is_tensor(leaf))
