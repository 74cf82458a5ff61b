"""Running a model on held-out batches, and leaving it as it was."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from ..ranks import Ranks
from .shapes import is_floating

_TARGET_KEYS = ("targets", "target", "labels", "label", "y")
_USE_STEP = "For any other kind, pass step=, a function from a batch to its context."


def model_of(task: Any) -> Any:
    unwritten = (nn.Module.forward.__qualname__, "LightningModule.forward")
    runs = (
        isinstance(task, nn.Module) and getattr(task.forward, "__qualname__", "") not in unwritten
    )
    found = task if runs else getattr(task, "model", task)
    return found if callable(found) else None


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), None)


def moved(batch: Any, device: torch.device | None) -> Any:
    if device is None or device.type == "cpu":
        return batch
    if isinstance(batch, Mapping) and type(batch) is not dict:
        batch = dict(batch)
    return tree_map_only(torch.Tensor, lambda t: t.to(device, non_blocking=True), batch)


@contextmanager
def changed(settings: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each `(owner, attribute, value)` for a while."""
    before = []
    try:
        for owner, name, value in settings:
            before.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(before):
            setattr(owner, name, value)


class OwnIterator:
    """Some loaders keep their iterator: for persistent workers, or for `state_dict`.

    If training uses the same loader, a pass through that iterator would end its epoch.
    """

    def __init__(self) -> None:
        self._kept: Any = None

    @contextmanager
    def lent_to(self, loader: Any) -> Iterator[None]:
        own = {"_iterator": self._kept, "_initial_iter_for_state_dict": False}
        names = own.keys() & vars(loader) if isinstance(loader, DataLoader) else ()
        with changed((loader, name, own[name]) for name in names):
            yield
            self._kept = loader._iterator if names and loader.persistent_workers else None


@contextmanager
def evaluating(models: Iterable[Any], ranks: Ranks) -> Iterator[None]:
    """Eval mode without gradients. In it DDP does not communicate, so ranks need not keep step."""
    roots = [model for model in models if isinstance(model, nn.Module)]
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    modes = [module.training for module in modules]
    parallel = [module for module in modules if isinstance(module, DistributedDataParallel)]
    synced = [m for m in parallel if ranks.size > 1 and m.broadcast_buffers and m.modules_buffers]
    # The loop may hold the DDP wrapper where it cannot be seen from here.
    norms = [m for m in modules if ranks.size > 1 and not parallel and isinstance(m, _NormBase)]
    buffers = [(buffer, buffer.clone()) for m in (*synced, *norms) for buffer in m.buffers()]
    with torch.no_grad(), changed((m, "require_forward_param_sync", False) for m in parallel):
        try:
            for wrapper in synced:  # All validate the model that rank 0 saves.
                wrapper._sync_buffers()
            if norms:
                _take_first_ranks([buffer for buffer, _ in buffers], ranks)
            for root in roots:
                root.eval()
            yield
        finally:
            for buffer, own in buffers:
                buffer.data.copy_(own)
            for root in roots:  # Some modules do more in train() than set the flag.
                root.train(modes[modules.index(root)])
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode


def _take_first_ranks(buffers: list[torch.Tensor], ranks: Ranks) -> None:
    first = ranks.on_first("sharing batch statistics", lambda: [b.tolist() for b in buffers])
    for buffer, values in zip(buffers, first, strict=True):
        buffer.data.copy_(buffer.new_tensor(values))


def forward(model: Any, batch: Any) -> dict[str, Any]:
    """The context of a batch `(x, targets)`, or of a dict with the targets under a usual key."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        output, targets = model(batch[0]), batch[1]
    elif isinstance(batch, Mapping) and (keys := [k for k in _TARGET_KEYS if k in batch]):
        inputs = {key: item for key, item in batch.items() if key != keys[0]}
        output = model(*inputs.values()) if len(inputs) == 1 else model(**inputs)
        targets = batch[keys[0]]
    else:
        raise TypeError(
            f"Validation cannot find the targets in a {type(batch).__name__}. It takes "
            f"(x, targets), or a dict with one of {', '.join(_TARGET_KEYS)}. {_USE_STEP}"
        )
    return {"predictions": getattr(output, "logits", output), "targets": targets}


def _options_of(loss_fn: Any) -> Any:
    return getattr(loss_fn, "keywords", None) or getattr(loss_fn, "__dict__", {})


def ignored_by(loss_fn: Any) -> Any:
    return _options_of(loss_fn).get("ignore_index", -100)


def loss_weight(targets: Any, loss_fn: Any) -> Any:
    """What a mean loss over integer targets was divided by; None for other targets."""
    if not isinstance(targets, torch.Tensor | np.ndarray) or is_floating(targets):
        return None
    targets = torch.as_tensor(targets).long()
    options, counted = _options_of(loss_fn), targets != ignored_by(loss_fn)
    weights = options.get("weight", getattr(loss_fn, "weight", None))
    by_class = isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) or "weight" in options
    if by_class and weights is not None:
        return (weights[targets * counted] * counted).sum()
    return counted.sum()
