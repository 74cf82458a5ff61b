"""Loops in which no weight moves."""

from __future__ import annotations

import weakref
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ...probes.census import parameters_of
from ..records import BackwardPass, SeenLoss
from ..rule import Rule
from ..tensors import checksum, is_readable, thinned


class _Moment(NamedTuple):
    step: int
    backwards: int
    updates: int
    steps: int
    epochs: int


class NoUpdate(Rule):
    """No weight moves, and the message says why. Not reported: a warm-up from 0, steps that a
    `GradScaler` skips, a model that has converged, and a loss of exactly 0. A loop may measure
    gradients before it trains, as for pruning or the Fisher information, so a missing step is
    reported after three epochs, after 1,024 backward passes in train mode, or at the run's end.
    """

    code = "no-update"
    #: The weights are compared every so many backward passes, and after the first few epochs,
    #: since the model of a short run may be gone by its end.
    period, early_epochs = 16, 3
    steps, steps_at_end, most_accumulated = 30, 8, 1024

    def start(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._sums: dict[int, float] = {}
        #: While the weights move, one of them stands for all.
        self._mover: int | None = None
        #: Samples of large weights show that they move. Only the whole ones show that they do not.
        self._reads_all = False
        self._due, self._is_looking = 0, False
        self._moved: _Moment | None = None
        #: The ids of what the latest graph reaches, and of what optimizers have.
        self._reached: set[int] = set()
        self._held: set[int] = set()
        self._ever_moved = self._has_inputs = self._has_weights = self._is_scaled = False
        self._had_gradients, self._had_loss, self._has_no_rate = True, False, False
        self._step_line = self._backward_line = ""

    def optimizer_found(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        own = {id(each): each for each in parameters_of(optimizer) if each.requires_grad}
        self._tensors.update(own)  # Activation checkpointing may hide them from the graph.
        self._held.update(own)

    def backward_started(self, backward: BackwardPass) -> None:
        value = None if backward.loss is None else backward.loss.value
        self._had_loss = self._had_loss or not isinstance(value, float) or value != 0
        if self.facts.backwards < self._due:
            return
        if not self._due and self.facts.is_sharded():
            return self.stop()
        self._due, self._is_looking = self.facts.backwards + self.period, True
        if self._mover not in self._tensors:
            kinds = {isinstance(each, Parameter) for each in backward.leaves}
            self._has_inputs, self._has_weights = len(kinds) > 1, True in kinds
            self._is_scaled = backward.loss is not None and backward.loss.scaled
            self._reached, self._backward_line = set(map(id, backward.leaves)), self.facts.line()
            self._tensors.update({id(each): each for each in backward.leaves})
        self._look()

    def step_ended(self, optimizer: Optimizer) -> None:
        if all(each.grad is None for each in parameters_of(optimizer)):
            self.facts.look_closely()
        if self._mover is None:
            rates = [group.get("lr") for each in self._optimizers for group in each.param_groups]
            self._has_no_rate = all(isinstance(rate, int | float) and not rate for rate in rates)
        if self._is_looking and self._mover is None:
            self._had_gradients = any(each.grad is not None for each in parameters_of(optimizer))
            self._step_line, self._is_looking = self.facts.line(), False

    def epoch_ended(self) -> None:
        if self._due and self.facts.epochs <= self.early_epochs:
            self._look()

    def run_ended(self) -> None:
        if self._due:
            self._look(at_end=True)

    def _look(self, at_end: bool = False) -> None:
        facts, mover = self.facts, self._tensors.get(self._mover or 0)
        tensors = list(filter(is_readable, self._tensors.values() if mover is None else [mover]))
        now = _Moment(facts.step, facts.backwards, facts.updates, facts.steps, facts.epochs)
        tensors.sort(key=Tensor.numel)
        parts = tensors if self._reads_all else list(map(thinned, tensors))
        sampled = {id(each) for each, part in zip(tensors, parts, strict=True) if each is not part}
        judge = partial(self._judge, list(map(id, tensors)), sampled, now, at_end)
        self.read(list(map(checksum, parts)), judge)

    def _judge(
        self, keys: list[int], sampled: set[int], now: _Moment, at_end: bool, *sums: float
    ) -> None:
        if sampled and self._reads_all:  # It was waiting on a device.
            return
        before, own = self._sums, dict(zip(keys, sums, strict=True))
        moved = [key for key in keys if before.get(key, own[key]) != own[key]]
        if before and sampled and not moved:
            self._reads_all, self._sums, self._mover = True, {}, None
            return self._look()
        if keys:
            if self._mover is not None and not moved:  # The others are read at once.
                self._due = now.backwards + 1
            self._sums, self._mover, self._judged = own, moved[0] if moved else None, now
            self._ever_moved = self._ever_moved or bool(moved)
            if moved or self._moved is None or (self._ever_moved and own.keys() - before.keys()):
                self._moved = now
        if self._moved is None or self._moved is self._judged or not before:
            return
        if reason := self._why_still(self._moved, self._judged, at_end):
            self.report(
                f"No weight has moved in the {self._judged.backwards - self._moved.backwards} "
                f"backward passes since step {self._moved.step}. {reason}",
                self._judged.step,
            )

    def _why_still(self, since: _Moment, now: _Moment, at_end: bool) -> str | None:
        steps, passes = now.steps - since.steps, now.backwards - since.backwards
        # The epoch in which the weights last moved does not count.
        two_epochs = now.epochs - since.epochs >= 2 + self._ever_moved
        never = at_end and not self._ever_moved and passes >= self.steps_at_end
        if not steps:
            rounds = self.facts.interpreter.rounds
            is_meant = rounds.slots and not self.facts.interpreter.in_eval_mode
            endless = is_meant and passes >= self.most_accumulated and not self._ever_moved
            if self._has_inputs or not (now.epochs - since.epochs >= 3 or never or endless):
                return None
            if self._is_scaled and rounds.has_stepped:
                overflows = now.updates - since.updates >= self.steps * 4
                return "The GradScaler finds a gradient infinite each time." if overflows else None
            return (
                "No optimizer has stepped. Call optimizer.step() after loss.backward()"
                f"{self._backward_line}."
            )
        if steps < self.steps and not (never and steps >= self.steps_at_end):
            return None
        if not self._had_gradients:
            return self._why_no_gradients()
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if self._has_no_rate:
            # A warm-up by epochs spends all of the first at 0.
            scheduled = self.facts.has_epochs or any("initial_lr" in group for group in groups)
            if scheduled and not (two_epochs or never):
                return None
            return (
                "The learning rate is 0. Set it higher or, if a scheduler sets it, step that as "
                "often as it expects."
            )
        # It may have converged, or have met no reward yet. On a device, a fused optimizer holds
        # its step back unseen.
        is_doubtful = self._is_scaled and any(group.get("fused") for group in groups)
        if self._ever_moved or not groups or not self._had_loss or is_doubtful:
            return None
        return (
            f"The gradients are 0 at optimizer.step(){self._step_line}, or the learning rate is "
            "far too small. Call zero_grad() before backward(), or raise the rate."
        )

    def _why_no_gradients(self) -> str:
        if self._held & self._reached:
            return (
                f"The gradients are gone at optimizer.step(){self._step_line}. Call zero_grad() "
                "after it."
            )
        if self._has_weights:
            return (
                f"The optimizer{self._step_line} has other tensors than those that get gradients. "
                "Build it after the model is built, copied or loaded, from that model's "
                "parameters()."
            )
        return (
            f"The loss{self._backward_line} is cut off from the weights. Look for a detach(), "
            "item(), argmax() or no_grad() on the way, which requires_grad=True does not undo."
        )


class NoBackward(Rule):
    """The same where `backward()` is never called. Not reported: steps that only wind a scheduler
    on, and optimizers from elsewhere, which may need no gradients.
    """

    code = "no-update"
    steps = 8

    def start(self) -> None:
        self._has_loss, self._steps = False, 0

    def loss_called(self, loss: SeenLoss) -> None:
        self._has_loss = loss.result.requires_grad

    def step_ended(self, optimizer: Optimizer) -> None:
        had_loss, self._has_loss = self._has_loss, False
        if self.facts.backwards or not type(optimizer).__module__.startswith("torch."):
            return self.stop()
        idle = had_loss and all(each.grad is None for each in parameters_of(optimizer))
        self._steps = self._steps + 1 if idle else 0
        if self._steps == self.steps:
            self.report(
                f"optimizer.step(){self.facts.line()} has found no gradient {self._steps} times, "
                "so no weight has moved. Call loss.backward() before it."
            )
