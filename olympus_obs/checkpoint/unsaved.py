"""Finding what the loop trains with, but forgot to put in `objects`."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..observers.host import Host
from ..problems import warn
from .objects import optimizer_moved_by, without_accelerate


@dataclass
class _Use:
    first_batch: int
    scaler: Any
    #: Whether it stepped in a later batch too, unlike one that is made for an inner loop.
    lasting: bool = False
    checked: bool = False


def _calling_scaler() -> Any:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename.endswith("grad_scaler.py"):
            scaler = frame.f_locals.get("self")
            if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
                return scaler
        frame = frame.f_back
    return None


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """An optimizer does not know its schedulers, so they are found by their reference to it."""
    holders = gc.get_referrers(optimizer)
    if attributes := [h for h in holders if type(h) is dict and "last_epoch" in h]:
        holders += gc.get_referrers(*attributes)
    kind = torch.optim.lr_scheduler.LRScheduler
    return [h for h in holders if issubclass(type(h), kind) and optimizer_moved_by(h) is optimizer]


def _covered_by(thing: Any, depth: int = 3) -> Iterator[Any]:
    """`thing`, and what its state may well include."""
    yield thing
    inner: Iterable[Any] = getattr(thing, "__dict__", {}).values()
    if isinstance(thing, nn.Module):
        yield from thing.parameters()
        return
    if isinstance(thing, Optimizer):  # It saves an optimizer that it wraps, but no parameters.
        inner = [each for each in inner if isinstance(each, Optimizer)]
    elif isinstance(thing, torch.optim.lr_scheduler.LRScheduler):
        return
    elif isinstance(thing, dict | list | tuple):
        inner = thing.values() if isinstance(thing, dict) else thing
    elif depth < 3 and not hasattr(thing, "state_dict"):
        return
    for each in inner if depth else ():
        yield from _covered_by(each, depth - 1)


def _missing(uses: Mapping[Optimizer, _Use], objects: Iterable[Any]) -> Iterator[str]:
    covered = {id(each): each for thing in objects for each in _covered_by(thing)}
    scheduled = [optimizer_moved_by(each) for each in covered.values()]
    for optimizer, use in uses.items():
        kind = type(optimizer).__name__
        if id(optimizer) not in covered:
            yield f"the optimizer {kind}"
        if not any(each is optimizer for each in scheduled):
            yield from (f"the scheduler {type(s).__name__}" for s in _schedulers_of(optimizer))
        if use.scaler is not None and id(use.scaler) not in covered:
            yield "the GradScaler"
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        if left := [tuple(p.shape) for p in trained if id(p) not in covered]:
            shapes = ", ".join(map(str, left[:3])) + ", ..." * (len(left) > 3)
            yield f"{len(left)} of the parameters that {kind} updates (shapes {shapes})"


class UnsavedObjects:
    """It watches all optimizers of the loop's thread, and checks each once, at a save."""

    def __init__(self) -> None:
        self._uses: weakref.WeakKeyDictionary[Optimizer, _Use] = weakref.WeakKeyDictionary()
        self._remove: Any = None
        self._said: set[str] = set()

    def watch(self, observers: Host) -> None:
        if self._remove is not None or observers.ranks.rank:
            return
        uses, host, thread = self._uses, weakref.ref(observers), threading.get_ident()

        def note(optimizer: Optimizer, *_: Any) -> None:
            if torch.compiler.is_compiling():
                return
            if ((use := uses.get(optimizer)) and use.lasting) or threading.get_ident() != thread:
                return
            if (observers := host()) is None or observers.run.in_hook:
                return
            if use is None:
                uses[optimizer] = _Use(observers.clock.batches, _calling_scaler())
            else:
                use.lasting = use.first_batch != observers.clock.batches

        self._remove = weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def pause(self) -> None:
        if self._remove is not None:
            self._remove()
            self._remove = None

    def report(self, observers: Host, saved: Iterable[Any]) -> None:
        """`saved` are the optimizers in `objects`. The hook does not see a compiled step."""
        # The only optimizer of a run's first update is no inner one.
        only = len(self._uses) == 1 and observers.clock.global_step <= 1
        for optimizer in () if observers.ranks.rank else map(without_accelerate, saved):
            if getattr(optimizer, "state", None):
                self._uses.setdefault(optimizer, _Use(0, None, lasting=True))
        uses = {
            o: use for o, use in self._uses.items() if (use.lasting or only) and not use.checked
        }
        if not uses:
            return
        for use in uses.values():
            use.checked = True
        objects: list[Any] = []
        observers.broadcast_event("list_saved_objects", observers.task, objects)
        if missing := [m for m in dict.fromkeys(_missing(uses, objects)) if m not in self._said]:
            self._said.update(missing)
            warn(
                f"The Checkpointer's objects lack {'; '.join(missing)}. A resume would start that "
                "afresh and give another run. Add it to objects, and start the run afresh."
            )
