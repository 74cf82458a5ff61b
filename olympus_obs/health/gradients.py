"""Gradients that are used twice, and parameters that never get one."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from ..hooks.host import Host
from ..stats.stage import Number
from ..taps.backward import Backward
from ..taps.census import parameters_of
from .check import Check, Examination, is_readable
from .findings import some_of, user_line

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


class NotCleared(Check):
    """It goes by the gradients and not by calls, as there are many ways to clear them."""

    codes = ("gradients-not-cleared",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._steps: weakref.WeakKeyDictionary[Optimizer, _Steps] = weakref.WeakKeyDictionary()
        self._watched: list[_Steps] = []

    def backward_begins(self, backward: Backward) -> None:
        for steps in self._watched:
            steps.used = [u for u in steps.used if u.still_there() is not None]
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
            if (gradient := used.still_there()) is not None:
                sizes = used.sizes if len(used.sizes) > 1 else [*used.sizes, _size(gradient)]
                where = self.examination.step, user_line()
                self.examination.ask(sizes, partial(self._judge, steps, steps.count, used, *where))
        if not place:
            steps.reused = set()
        steps.used = _probes(optimizer) if place < _LOOKED_AT else []
        self._watched = [each for each in self._steps.values() if each.used]

    def _judge(
        self, steps: _Steps, count: int, used: _Used, step: int, line: str, sizes: list[float]
    ) -> None:
        # A loop that shrinks its gradients between steps keeps them on purpose.
        if 0 in sizes or sizes[1] != sizes[0] or (parameter := used.parameter()) is None:
            return
        steps.reused.add(count)
        if len(steps.reused) > 1:
            (name,) = self.examination.names_of([parameter])
            self.report(
                f"Step {step}{line} used gradients that the step before had used, in {name} for "
                "one. They add up from step to step. Call optimizer.zero_grad() once for each "
                "optimizer.step().",
                step,
            )


def _probes(optimizer: Optimizer) -> list[_Used]:
    """A small gradient from each end, since a loop may clear only one of two models."""
    having = [each for each in parameters_of(optimizer) if each.grad is not None]
    ends = [min(end, key=Tensor.numel) for end in (having[:2], having[2:][-2:]) if end]
    return [
        _Used(weakref.ref(each), weakref.ref(each.grad), [_size(each.grad)])
        for each in ends
        if each.grad is not None and is_readable(each.grad)
    ]


@dataclass
class _Missing:
    parameters: list[weakref.ref[Tensor]]
    steps: int = 1
    names: list[str] = field(default_factory=list)


class WithoutGradient(Check):
    """A model that routes its inputs may leave a part out for long, so it is let off."""

    codes = ("parameter-without-gradient",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._missing: weakref.WeakKeyDictionary[Optimizer, _Missing] = weakref.WeakKeyDictionary()
        self._named: list[_Missing] = []

    def step_ended(self, optimizer: Optimizer) -> None:
        missing = self._missing.get(optimizer)
        if missing is not None and not missing.parameters:
            return
        trainable = [each for each in parameters_of(optimizer) if each.requires_grad]
        without = [each for each in trainable if each.grad is None]
        if len(without) == len(trainable):  # The weights stand still, which is another finding.
            return
        if missing is None:
            self._missing[optimizer] = _Missing(list(map(weakref.ref, without)))
        elif set(map(id, without)) != {id(reference()) for reference in missing.parameters}:
            missing.parameters = []
        else:
            missing.steps += 1
            if missing.steps == _STEPS_AT_END:  # The model may be gone by the run's end.
                missing.names = self._names(optimizer, set(map(id, without)))
                self._named.append(missing)
            elif missing.steps == _STEPS_WITHOUT:
                self._judge(missing)

    def run_ends(self, observers: Host) -> None:
        for missing in self._named:
            self._judge(missing)

    def _names(self, optimizer: Optimizer, ids: set[int]) -> list[str]:
        parameters = parameters_of(optimizer)
        named = list(zip(self.examination.names_of(parameters), map(id, parameters), strict=True))
        choices = self._choices()
        used = {choices[key] for _, key in named if key in choices and key not in ids}
        return [name for name, key in named if key in ids and choices.get(key) not in used]

    def _judge(self, missing: _Missing) -> None:
        names = missing.names if missing.parameters else []
        missing.parameters = []
        if names:
            self.report(
                f"The optimizer has {some_of(names)}, which got no gradient in {missing.steps} "
                "steps. Look for a layer that forward() leaves out, or a detach(), .data or "
                "no_grad() on the way to the loss. If it is meant to be unused, set "
                "requires_grad_(False)."
            )

    def _choices(self) -> dict[int, int]:
        """For the parameters of modules that may be alternatives, as experts are: their parent."""
        choices: dict[int, int] = {}
        for parent in self.examination.loop.census.modules():
            is_menu = type(parent).__name__ in ("ModuleList", "ModuleDict", "ParameterList")
            for name, child in parent.named_children():
                if is_menu or re.search("expert|head", name):
                    choices |= dict.fromkeys(map(id, child.parameters()), id(parent))
        return choices
