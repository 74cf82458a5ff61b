"""Grouping backward passes and optimizers' steps into updates, and naming their losses."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ..accumulators.stage import Number
from . import private
from .accumulation import Accumulation
from .backward import Backward
from .census import Census, parameters_of

_MOST_PARTS = 4096
_WALKED = 16  # So many of the first backward passes have their graphs walked.
_IDLE = 100  # An optimizer that has missed so many updates is no longer waited for.


@dataclass
class Turn:
    """The backward passes that one optimizer, or several at once, stepped on."""

    parts: list[Backward]
    #: False if the gradients of earlier passes were thrown away.
    whole: bool = True
    #: The number of the first of those optimizers, in the order of their first steps.
    slot: int = 0


@dataclass
class Update:
    turns: list[Turn] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    #: True if a `GradScaler` held every optimizer back.
    skipped: bool = False
    losses: dict[str, Number] = field(default_factory=dict)
    #: True once several optimizers have had a cross-entropy, so that none is the run's accuracy.
    has_rivals: bool = False


class Updates:
    """Optimizers that take turns make one update. It is over when all of them have stepped,
    when one is about to step again, or when the loop reads its next batch.
    """

    def __init__(self) -> None:
        self.open = Update()
        #: The backward passes that no step has used yet.
        self.parts: list[Backward] = []
        #: How many passes in a row had their gradients thrown away unused.
        self.wasted = 0
        #: The function of torch's that is the whole training loss, if one is.
        self.function: str | None = None
        #: The functions of torch's that are terms of a training loss.
        self.terms: set[str] = set()
        #: Whether optimizers have backward passes of their own.
        self.several = False
        self.has_stepped = False
        self.has_optimizer = False
        self._passes = self._closed = 0
        self._whole = True
        self._interleaved = False
        self._slots: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._last_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._leaders: list[int] = []
        self._classifiers: set[int] = set()
        self._accumulations: dict[int, Accumulation] = {}
        # One parameter stands for all, to show whether gradients were cleared or weights moved.
        self._probe: weakref.ref[Tensor] | None = None
        self._probe_version = 0
        self._gradient_version: int | None = None

    # Backward passes

    def is_for_an_input(self, backward: Backward, inputs: Any, census: Census) -> bool:
        """Whether the loop keeps this pass from the weights, as an adversarial attack does.

        It names other `inputs`, or it has frozen all that its optimizers have.
        """
        if not isinstance(inputs, Tensor | list | tuple):
            if (probe := self._probed()) is not None and probe.requires_grad:
                return False
            inputs = None
        held = [each for optimizer in census.optimizers() for each in parameters_of(optimizer)]
        if not held or (inputs is None and any(each.requires_grad for each in held)):
            return False
        reached = [inputs] if isinstance(inputs, Tensor) else inputs or backward.leaves()
        has_weights = any(isinstance(each, Parameter) for each in reached)
        return not has_weights and set(map(id, held)).isdisjoint(map(id, reached))

    def before_backward(self, backward: Backward, census: Census) -> None:
        self._passes += 1
        if self._passes <= _WALKED or self._interleaved or self._probed() is None:
            leaves = backward.leaves()
            backward.reach = set(map(id, leaves))
            if self._probed() is None and leaves:
                chosen = next((leaf for leaf in leaves if isinstance(leaf, Parameter)), leaves[0])
                self._probe, self._gradient_version = weakref.ref(chosen), None
            if self._passes == 1:
                self._find_optimizers(backward.reach, census)
                # Reentrant activation checkpointing hides the parameters from the graph.
                self.has_optimizer |= backward.hides_leaves and bool(census.optimizers())
        if (probe := self._probed()) is not None:
            self._probe_version = private.version_of(probe)
            cleared = self._was_cleared(probe.grad, backward)
            if cleared and len(self._last_step) < 2:
                self.wasted += len(self.parts)
                backward.size = backward.size or self.parts[0].size  # It has the same batch.
                self.parts, self._whole = [], False
        if len(self.parts) == _MOST_PARTS:
            self.parts, self._whole = [], False

    def after_backward(self, backward: Backward) -> None:
        self.parts.append(backward)
        probe = self._probed()
        gradient = None if probe is None else probe.grad
        self._gradient_version = None if gradient is None else private.version_of(gradient)

    def _was_cleared(self, gradient: Tensor | None, backward: Backward) -> bool:
        """A change in place between two passes for one batch is taken for a zeroing."""
        if self._gradient_version is None or not self.parts:
            return False
        same_batch = bool(self.parts[0].size) and not backward.size
        if gradient is None or not same_batch:
            return gradient is None
        return private.version_of(gradient) != self._gradient_version

    def _probed(self) -> Tensor | None:
        return None if self._probe is None else self._probe()

    def _find_optimizers(self, reach: set[int], census: Census) -> None:
        """One that has yet to take its first step is expected to take turns with the others."""
        if len(_unused(census.optimizers())) > 1:
            gc.collect()  # One of them may be left over from code that is done with it.
        optimizers = census.optimizers()
        holders = [each for each in optimizers if not reach.isdisjoint(_ids(each))]
        self.has_optimizer = bool(holders)
        claimed: set[int] = set()
        for optimizer in [*holders, *_unused(optimizers)] if holders else ():
            if claimed.isdisjoint(ids := _ids(optimizer)):
                self._last_step[optimizer] = 0
                claimed |= ids

    def needs_no_step(self, within_batch: bool) -> bool:
        """Whether the open passes are an update already, in a loop whose steps cannot be seen."""
        if self.has_stepped or not self.parts:
            return False
        if within_batch and self.has_optimizer and self._passes == 1 and self.parts[0].size:
            return False  # Sharpness-aware training moves the weights before its first step.
        probe = self._probed()
        moved = probe is not None and private.version_of(probe) != self._probe_version
        return moved or not self.has_optimizer

    # Steps

    def note_step(self, optimizer: Optimizer, skipped: bool) -> None:
        update = self.open
        update.skipped = skipped and (update.skipped or not update.optimizers)
        if not self.has_stepped:  # It may stand for another that has the same parameters.
            ids = _ids(optimizer)
            for other in [each for each in self._last_step if not ids.isdisjoint(_ids(each))]:
                del self._last_step[other]
        self.has_stepped, self.wasted = True, 0
        self._last_step[optimizer] = self._closed
        update.optimizers.append(optimizer)
        if parts := self._take_parts(optimizer):
            if optimizer not in self._slots:
                self._slots[optimizer] = self._free_slot()
            update.turns.append(Turn(parts, self._whole, self._slots[optimizer]))
        self._whole = True

    def _free_slot(self) -> int:
        return min(set(range(len(self._slots) + 1)) - set(self._slots.values()))

    def _take_parts(self, optimizer: Optimizer) -> list[Backward]:
        """A loop may run the passes of several optimizers first, and then all their steps."""
        parts, self.parts = self.parts, []
        if len(parts) > 1 and len(self._last_step) > 1 and all(part.reach for part in parts):
            ids = _ids(optimizer)
            self.parts = [part for part in parts if ids.isdisjoint(part.reach or ())]
            self._interleaved = self._interleaved or bool(self.parts)
        return [part for part in parts if part not in self.parts] if self.parts else parts

    def all_have_stepped(self) -> bool:
        return len(self.open.optimizers) >= len(self._last_step)

    def close(self, with_parts: bool = False) -> Update:
        update, self.open = self.open, Update()
        if with_parts:
            update.turns.append(Turn(self.parts, self._whole))
            self.parts, self._whole = [], True
        awaited = len(update.optimizers) < len(self._last_step)
        if update.optimizers and awaited:
            self.several = self.several or not self._closed
            for optimizer, last in list(self._last_step.items()):
                if self._closed - last > _IDLE:
                    del self._last_step[optimizer]
        for turn in update.turns:
            # An optimizer that hands over for good, as at a new phase or fold, is no rival.
            if self._leaders[-1:] != [turn.slot]:
                self.several = self.several or turn.slot in self._leaders or len(update.turns) > 1
                self._leaders = [*self._leaders[-8:], turn.slot]
        self._closed += 1
        return update

    def may_be_short(self, update: Update) -> bool:
        """Whether the first update's loss can be told only once the second is known."""
        first = self._closed == 1 and len(update.turns) == 1 and not self.several
        return first and self._accumulation(0).may_be_short(update.turns[0].parts)

    def _accumulation(self, slot: int) -> Accumulation:
        if slot not in self._accumulations:
            self._accumulations[slot] = Accumulation()
        return self._accumulations[slot]

    def name_losses(self, update: Update) -> None:
        for turn in update.turns:
            if self.several and turn.parts[0].classification():
                self._classifiers.add(turn.slot)
                update.has_rivals = len(self._classifiers) > 1
            loss = self._accumulation(turn.slot).loss_of(turn.parts, turn.whole)
            if loss is None:
                continue
            name = "loss" if loss.sure else "backward_loss"
            update.losses[f"{name}_{turn.slot}" if self.several else name] = loss.value
            self.terms.update(term.name for term in turn.parts[0].terms)
            call = turn.parts[0].call
            is_whole = loss.sure and loss.unscaled and not self.several
            self.function = call.name if call is not None and is_whole else None


def _ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))


def _unused(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    return [
        optimizer
        for optimizer in optimizers
        if not getattr(optimizer, "state", None)
        and all(parameter.grad is None for parameter in parameters_of(optimizer))
    ]
