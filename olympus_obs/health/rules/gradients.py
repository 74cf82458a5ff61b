"""Gradients that are used twice, never used, or clipped at the wrong time."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ...probes import private
from ...probes.census import parameters_of
from ...probes.events import BackwardEnded, GradientsClipped
from ..records import BackwardPass
from ..rule import Rule
from ..tensors import checksum, is_readable, magnitude

_MOST_PASSES = 256


@dataclass
class _Used:
    """A gradient that a step has used, and its size then and before each backward pass since."""

    parameter: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    sizes: list[Any]


@dataclass
class _Steps:
    used: list[_Used] = field(default_factory=list)
    reused: set[int] = field(default_factory=set)


class NotCleared(Rule):
    """Two steps in a row used gradients that the step before had used. Not reported: gradients
    that accumulate for one step, or that the loop shrinks between steps.
    """

    code = "gradients-not-cleared"

    def start(self) -> None:
        #: The optimizers whose gradients were last seen to be dropped. They need no measuring.
        self._dropping: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def look_started(self) -> None:
        self._steps: dict[weakref.ref[Optimizer], _Steps] = {}

    def backward_started(self, backward: BackwardPass) -> None:
        for steps in self._steps.values():
            for used in list(steps.used):
                parameter, gradient = used.parameter(), used.gradient()
                if gradient is None or parameter is None or parameter.grad is not gradient:
                    steps.used.remove(used)
                elif 0 < len(used.sizes) < _MOST_PASSES:
                    used.sizes.append(magnitude(gradient))

    def step_ended(self, optimizer: Optimizer) -> None:
        if (steps := self._steps.get(key := weakref.ref(optimizer))) is None:
            self._steps = {known: each for known, each in self._steps.items() if known()}
            steps = self._steps[key] = _Steps()
            keeps = optimizer not in self._dropping
        else:
            keeps = False
        for used in steps.used:
            parameter, gradient = used.parameter(), used.gradient()
            if gradient is not None and parameter is not None and parameter.grad is gradient:
                keeps = True
                if not used.sizes:
                    self.facts.look_closely()
                else:
                    sizes = used.sizes if used.sizes[1:] else [*used.sizes, magnitude(gradient)]
                    where = self.facts.steps, self.facts.step, self.facts.line()
                    self.read(sizes, partial(self._judge, steps, used, *where))
        (self._dropping.discard if keeps else self._dropping.add)(optimizer)
        # A small gradient from each end, since a loop may clear only one of two models.
        having = [each for each in parameters_of(optimizer) if each.grad is not None]
        steps.used = []
        for end in filter(None, (having[:2], having[2:][-2:])):
            gradient = (parameter := min(end, key=Tensor.numel)).grad
            if gradient is not None and (not keeps or is_readable(gradient)):
                sizes = [magnitude(gradient)] if keeps else []
                steps.used.append(_Used(weakref.ref(parameter), weakref.ref(gradient), sizes))

    def _judge(
        self, steps: _Steps, used: _Used, count: int, step: int, line: str, *sizes: float
    ) -> None:
        is_kept = 0 not in sizes and sizes[1] == sizes[0] != math.inf
        if not is_kept or (parameter := used.parameter()) is None:
            return
        steps.reused.add(count)
        self.facts.look_closely()
        if len(steps.reused) > 1:
            self.report(
                f"Step {step}{line} used gradients that the step before had used, such as that of "
                f"{self.facts.describe([parameter])}. They add up from step to step. Call "
                "optimizer.zero_grad() once for each optimizer.step().",
                step,
            )


class NotClearedByHand(Rule):
    """The same with no optimizer, where a step shows as a weight that has moved between two of the
    first 32 backward passes.
    """

    code = "gradients-not-cleared"
    passes, moves = 32, 3

    def start(self) -> None:
        self._weight: weakref.ref[Tensor] | None = None
        self._checksum, self._version, self._moves = 0.0, 0, 0

    def backward_started(self, backward: BackwardPass) -> None:
        if self.facts.steps or self.facts.backwards > self.passes:
            self.stop()
        elif self._weight is None:
            leaves = [each for each in backward.leaves[:2] if is_readable(each)]
            self._weight = weakref.ref(min(leaves, key=Tensor.numel)) if leaves else None
        elif (weight := self._weight()) is not None and weight.grad is not None:
            if is_readable(weight) and is_readable(weight.grad):
                where = weight.grad._version, self.facts.step, self.facts.line()
                self.read([checksum(weight), magnitude(weight.grad)], partial(self._judge, *where))
        else:
            self.start()

    def _judge(self, version: int, step: int, line: str, total: float, size: float) -> None:
        # A backward pass changes a gradient once. A loop that shrinks it keeps it on purpose.
        kept = size > 0 and version == self._version + 1
        self._moves = self._moves + (total != self._checksum) if kept else 0
        self._checksum, self._version = total, version
        if self._moves == self.moves and self._weight and (weight := self._weight()) is not None:
            self.report(
                f"At step {step}, backward(){line} adds to gradients that earlier updates have "
                f"used, such as that of {self.facts.describe([weight])}. Set each .grad to "
                "None after the update.",
                step,
            )


class Discarded(Rule):
    """In three updates in a row, a batch's gradients were cleared before any step used them. Not
    reported: a first pass over the same batch, as for an attack or sharpness-aware training, and
    gradients that the loop collects by hand.
    """

    code = "gradients-discarded"
    updates = 3

    def start(self) -> None:
        self._streaks: dict[int, int] = {}

    def look_started(self) -> None:
        self._before: tuple[set[int], list[tuple[int, ...]]] = set(), []
        self._weight: Any = type(None)
        self._gradient: tuple[Any, int] = type(None), 0
        self._lost = 0
        #: The count of steps at the latest backward pass, and the version of its first weight.
        self._since = -1, 0

    def backward_started(self, backward: BackwardPass) -> None:
        leaves, rows = set(map(id, backward.leaves)), [each.rows for each in backward.inputs]
        (earlier_leaves, earlier_rows), self._before = self._before, (leaves, rows)
        if backward.follows_discarded:
            if leaves != earlier_leaves or not leaves:
                return
        elif not (self.facts.has_rivals and self._was_cleared(backward, earlier_leaves, leaves)):
            return
        is_seen = rows and earlier_rows and rows[0] and earlier_rows[0]
        is_divided = backward.pass_ is None and backward.loss and backward.loss.factors
        is_new = rows[0] != earlier_rows[0] if is_seen else backward.has_new_batch or is_divided
        if is_new and all(isinstance(each, Parameter) for each in backward.leaves):
            self._lost, self._line = self._lost + 1, self.facts.line()
            self._weight = weakref.ref(backward.leaves[0])

    def _was_cleared(self, backward: BackwardPass, earlier: set[int], leaves: set[int]) -> bool:
        """A GAN rightly clears what one side's pass has left in the other, but after a step."""
        if not leaves:
            return False
        since, self._since = self._since, (self.facts.steps, backward.leaves[0]._version)
        is_same = id(backward.leaves[0]) in earlier and earlier <= leaves
        return is_same and since == self._since and backward.leaves[0].grad is None

    def backward_ended(self, event: BackwardEnded) -> None:
        if (gradient := getattr(self._weight(), "grad", None)) is not None:
            self._gradient = weakref.ref(gradient), gradient._version

    def gradients_clipped(self, event: GradientsClipped) -> None:
        self._gradient = self._gradient[0], self._gradient[1] + 1

    def step_ended(self, optimizer: Optimizer) -> None:
        lost, self._lost, key = self._lost, 0, id(optimizer)
        gradient, (sent, version) = getattr(self._weight(), "grad", None), self._gradient
        is_as_sent = gradient is not None and gradient is sent()
        if not (lost and is_as_sent and (self.facts.scaler or gradient._version <= version)):  # type: ignore[union-attr]
            self._streaks.pop(key, None)
            return
        self._streaks[key] = self._streaks.get(key, 0) + 1
        self.facts.look_closely()
        if self._streaks[key] == self.updates:
            self.report(
                f"Step {self.facts.step} followed {lost + 1} backward passes{self._line}, but used "
                "only the last: the gradients of the others were cleared first. Call zero_grad() "
                "once for each optimizer.step(), and not for each backward(). Or move the step "
                "into the loop over batches."
            )


class _Clip(NamedTuple):
    #: How many steps and backward passes came before it.
    steps: int
    backwards: int
    #: Of its parameters. Empty if they are not known.
    ids: frozenset[int]
    is_scaled: bool
    line: str


class WrongClipping(Rule):
    """In three updates in a row, gradients were clipped before the backward pass, after the step,
    or with a `GradScaler`'s scale on them. Not reported: a limit of 100 or more, which may include
    that scale, or serve only to measure the norm.
    """

    code = "wrong-clipping"
    updates, highest_limit = 3, 100

    def start(self) -> None:
        self._streaks: dict[int, int] = {}

    def look_started(self) -> None:
        self._backwards = 0
        #: The counts of steps and of backward passes at each optimizer's latest step.
        self._stepped: dict[int, tuple[int, int]] = {}
        self._clips: list[_Clip] = []

    def backward_started(self, backward: BackwardPass) -> None:
        self._backwards += 1
        self._is_scaled = backward.loss is not None and backward.loss.scaled

    def gradients_clipped(self, event: GradientsClipped) -> None:
        if event.limit < self.highest_limit:
            facts = self.facts
            scaler = facts.scaler and facts.scaler()
            is_scaled = bool(scaler and self._backwards and self._is_scaled)
            is_scaled = is_scaled and not private.has_unscaled(scaler)
            clip = _Clip(facts.steps, self._backwards, event.parameters, is_scaled, facts.line())
            self._clips = [*self._clips[-_MOST_PASSES:], clip]

    def step_ended(self, optimizer: Optimizer) -> None:
        if not self._clips:
            return
        key, own = id(optimizer), set(map(id, parameters_of(optimizer)))
        steps, backwards = self._stepped.get(key, (math.inf, 0))
        self._stepped[key] = self.facts.steps, self._backwards
        clips = [c for c in self._clips if c.steps >= steps and (not c.ids or own & c.ids)]
        last = [each for each in clips if each.backwards == self._backwards]
        if not clips or backwards == self._backwards:
            return
        if last and all(each.is_scaled for each in last) and self.facts.scaler:
            message = (
                f"The gradients are clipped{last[0].line} while they still have the GradScaler's "
                "scale, so they shrink to almost nothing. Call scaler.unscale_(optimizer) first."
            )
        elif not last and clips[0].backwards == backwards:
            message = (
                f"The gradients are clipped{clips[0].line} after optimizer.step() and before the "
                "next backward(), so no step uses clipped gradients. Clip them between "
                "loss.backward() and optimizer.step()."
            )
        else:
            self._streaks.pop(key, None)
            return
        self._streaks[key] = self._streaks.get(key, 0) + 1
        self.facts.look_closely()
        if self._streaks[key] == self.updates:
            self.report(message)
