"""Gradients that are used twice, and parameters that never get one."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList
from torch.optim import Optimizer

from ..accumulators.stage import Number
from ..observers.host import Host
from ..taps import private
from ..taps.backward import Backward
from ..taps.census import parameters_of
from .check import Check, Examination, checksum, is_readable
from .source import user_line

# Of each so many steps of an optimizer, the first few are looked at.
_PERIOD, _LOOKED_AT = 32, 5
_MOST_PASSES = 256
_STEPS_WITHOUT, _STEPS_AT_END = 40, 16


def _size(gradient: Tensor) -> Tensor:
    return gradient.detach().abs().sum().float()


@dataclass
class _Used:
    """A gradient that a step has used, and its size then and before each backward pass since."""

    parameter: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    sizes: list[Number]

    def still_there(self) -> Tensor | None:
        parameter, gradient = self.parameter(), self.gradient()
        return gradient if parameter is not None and parameter.grad is gradient else None


@dataclass
class _Steps:
    count: int = 0
    reused: set[int] = field(default_factory=set)
    used: list[_Used] = field(default_factory=list)
    #: Whether a gradient has outlived its step. Most loops drop theirs, and need no measuring.
    keeps: bool = False


class NotCleared(Check):
    """It goes by the gradients and not by calls, as there are many ways to clear them."""

    codes = ("gradients-not-cleared",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._steps: weakref.WeakKeyDictionary[Optimizer, _Steps] = weakref.WeakKeyDictionary()
        self._watched: list[_Steps] = []

    def backward_begins(self, backward: Backward) -> None:
        for steps in self._watched:
            kept = [used for used in steps.used if used.still_there() is not None]
            steps.keeps = steps.keeps or bool(kept)
            steps.used = [used for used in kept if used.sizes]
            for used in steps.used:
                if len(used.sizes) < _MOST_PASSES and (gradient := used.still_there()) is not None:
                    used.sizes.append(_size(gradient))

    def step_ended(self, optimizer: Optimizer) -> None:
        if (steps := self._steps.get(optimizer)) is None:
            steps = self._steps[optimizer] = _Steps()
        place, steps.count = steps.count % _PERIOD, steps.count + 1
        if place > _LOOKED_AT or self.is_done:
            return
        for used in steps.used:
            gradient = used.still_there()
            steps.keeps = steps.keeps or gradient is not None
            if gradient is not None and used.sizes:
                sizes = used.sizes if len(used.sizes) > 1 else [*used.sizes, _size(gradient)]
                where = self.examination.step, user_line()
                self.examination.ask(sizes, partial(self._judge, steps, steps.count, used, *where))
        if not place:
            steps.reused = set()
        measured = steps.keeps or steps.count == 1
        steps.used = _probes(optimizer, measured) if place < (_LOOKED_AT if measured else 2) else []
        self._watched = [each for each in self._steps.values() if each.used]

    def _judge(
        self, steps: _Steps, count: int, used: _Used, step: int, line: str, sizes: list[float]
    ) -> None:
        # A loop that shrinks its gradients between steps keeps them on purpose.
        if 0 in sizes or sizes[1] != sizes[0] or (parameter := used.parameter()) is None:
            return
        steps.reused.add(count)
        if len(steps.reused) > 1:
            self.report(
                f"Step {step}{line} used gradients that the step before had used, such as that of "
                f"{self.examination.describe([parameter])}. They add up from step to step. Call "
                "optimizer.zero_grad() once for each optimizer.step().",
                step,
            )


class NotClearedByHand(Check):
    """With no optimizer, a step shows as a weight that has moved between two backward passes."""

    codes = ("gradients-not-cleared",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._weight: weakref.ref[Tensor] | None = None
        self._checksum, self._version = 0.0, 0
        self._moves = 0

    def backward_begins(self, backward: Backward) -> None:
        loop = self.examination.loop
        if loop.steps or loop.backwards > _PERIOD or self.is_done:
            return
        if self._weight is None:
            leaves = [each for each in backward.leaves()[:2] if is_readable(each)]
            self._weight = weakref.ref(min(leaves, key=Tensor.numel)) if leaves else None
        elif (weight := self._weight()) is not None and weight.grad is not None:
            if is_readable(weight) and is_readable(weight.grad):
                where = private.version_of(weight.grad), self.examination.step, user_line()
                numbers = [checksum(weight), _size(weight.grad)]
                self.examination.ask(numbers, partial(self._judge, *where))
        else:
            self._weight, self._version, self._moves = None, 0, 0

    def _judge(self, version: int, step: int, line: str, numbers: list[float]) -> None:
        # A backward pass changes a gradient once. A loop that shrinks it keeps it on purpose.
        kept = numbers[1] > 0 and version == self._version + 1
        self._moves = self._moves + (numbers[0] != self._checksum) if kept else 0
        self._checksum, self._version = numbers[0], version
        if self._moves == 3 and self._weight is not None and (weight := self._weight()) is not None:
            self.report(
                f"At step {step}, backward(){line} adds to gradients that earlier updates have "
                f"used, such as that of {self.examination.describe([weight])}. Set each .grad to "
                "None after the update.",
                step,
            )


def _probes(optimizer: Optimizer, measured: bool) -> list[_Used]:
    """A small gradient from each end, since a loop may clear only one of two models."""
    having = [each for each in parameters_of(optimizer) if each.grad is not None]
    ends = [min(end, key=Tensor.numel) for end in (having[:2], having[2:][-2:]) if end]
    return [
        _Used(weakref.ref(each), weakref.ref(each.grad), [_size(each.grad)] if measured else [])
        for each in ends
        if each.grad is not None and is_readable(each.grad)
    ]


@dataclass
class _Missing:
    parameters: list[weakref.ref[Tensor]]
    first_epoch: int
    steps: int = 1
    #: Those of them that are to be reported, in words, since the model may be gone by then.
    names: str = ""
    #: True if a layer like theirs is in use, so that they may take their turn in the next epoch.
    may_alternate: bool = False
    in_a_model: bool = True


class WithoutGradient(Check):
    """A model that routes its inputs may leave a part out for long, so it is let off."""

    codes = ("parameter-without-gradient",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._missing: weakref.WeakKeyDictionary[Optimizer, _Missing] = weakref.WeakKeyDictionary()
        self._named: list[_Missing] = []

    def step_ended(self, optimizer: Optimizer) -> None:
        missing, examination = self._missing.get(optimizer), self.examination
        if self.is_done or (missing is not None and not missing.parameters):
            return
        trainable = [p for p in parameters_of(optimizer) if p.requires_grad and p.numel()]
        without = [each for each in trainable if each.grad is None]
        if len(without) == len(trainable):  # The weights stand still, which is another finding.
            return
        if missing is None:
            self._missing[optimizer] = _Missing(list(map(weakref.ref, without)), examination.epochs)
        elif set(map(id, without)) != {id(reference()) for reference in missing.parameters}:
            missing.parameters = []
        else:
            missing.steps += 1
            if missing.steps == _STEPS_AT_END:
                self._name(missing, trainable)
            waits = missing.may_alternate and examination.epochs == missing.first_epoch
            if missing.steps >= _STEPS_WITHOUT and not (waits and examination.has_epochs):
                self._judge(missing)

    def run_ends(self, observers: Host) -> None:
        for missing in self._named:
            self._judge(missing)

    def _name(self, missing: _Missing, trainable: list[Tensor]) -> None:
        used = {id(each) for each in trainable if each.grad is not None}
        modules = self.examination.loop.census.modules()
        excused, alike = _alternatives(modules, used)
        if unused := [
            each for each in trainable if id(each) not in used and id(each) not in excused
        ]:
            missing.names = self.examination.describe(unused)
            missing.may_alternate = alike.issuperset(map(id, unused))
            owned = {id(each) for module in modules for each in module.parameters(recurse=False)}
            missing.in_a_model = not owned.isdisjoint(map(id, unused))
            self._named.append(missing)

    def _judge(self, missing: _Missing) -> None:
        parameters, missing.parameters = missing.parameters, []
        # A layer that was replaced leaves its parameters in the optimizer. That is one mistake.
        replaced = not missing.in_a_model and "parameter-not-optimized" in self.examination.found
        if parameters and missing.names and not replaced:
            self.report(
                f"The optimizer has {missing.names}, which got no gradient in {missing.steps} "
                "steps. Look for a layer that forward() leaves out, or a detach(), .data or "
                "no_grad() on the way to the loss. If that part is meant to be unused, set "
                "requires_grad_(False)."
            )


def _alternatives(modules: list[Module], used: set[int]) -> tuple[set[int], set[int]]:
    """The parameters of modules that stand beside a used one: surely as a choice, and perhaps."""

    def inputs(module: Module) -> tuple[object, ...]:
        return type(module), *(each.shape[1:] for each in module.parameters())

    surely: set[int] = set()
    perhaps: set[int] = set()
    for parent in modules:
        children = dict(parent.named_children())
        busy = [c for c in children.values() if not used.isdisjoint(map(id, c.parameters()))]
        is_menu = isinstance(parent, ModuleList | ModuleDict)
        choices = [c for name, c in children.items() if is_menu or re.search("expert|head", name)]
        if any(child in busy for child in choices):
            surely.update(id(each) for child in choices for each in child.parameters())
        kinds = set(map(inputs, busy))
        alike = [child for child in children.values() if inputs(child) in kinds]
        perhaps.update(id(each) for child in alike for each in child.parameters())
    return surely, perhaps
