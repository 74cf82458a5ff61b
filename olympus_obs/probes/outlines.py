"""What goes on inside a compiled model. No probe can look there, so it is run once uncompiled."""

from __future__ import annotations

from operator import call as resolve
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from . import private
from .calls import ModelCall, first_tensor
from .dry_run import DryRun, Outline


class _Inside(NamedTuple):
    layers: list[ref[nn.Module]]
    #: The modules that run a dropout in train mode, and those that do so in eval mode too.
    dropouts: list[ref[nn.Module]]
    stuck: list[ref[nn.Module]]
    #: The first layer, if the model's input reaches it with its values as they were.
    first_layer: ref[nn.Module] | None = None


def _references(modules: list[nn.Module]) -> list[ref[nn.Module]]:
    return list(map(ref, modules))


def _look_inside(call: ModelCall) -> _Inside:
    run = DryRun(call)
    if (training := run.outline(in_eval_mode=False)) is None:  # Then all its parts count.
        parts = list(call.model.modules())
        dropouts = [each for each in parts if isinstance(each, private.DROPOUT) and each.p > 0]
        return _Inside(_references([e for e in parts if e._parameters]), _references(dropouts), [])
    evaluating = run.outline(in_eval_mode=True) or Outline([], [], None)
    parts_ = training.layers, training.dropouts, evaluating.dropouts
    first = evaluating.first_layer
    return _Inside(*map(_references, parts_), first and ref(first))  # type: ignore[call-arg,arg-type]


class CompiledModels:
    def __init__(self) -> None:
        #: None for a module whose input comes from trained layers, and so is no data.
        self._known: WeakKeyDictionary[nn.Module, _Inside | None] = WeakKeyDictionary()

    def fill_in(self, call: ModelCall) -> bool:
        """Says whether it is the call of a whole model, which has been seen in training."""
        model, given, output = call.model, first_tensor((call.args, call.kwargs)), call.output
        if isinstance(given, Tensor) and given.grad_fn is not None:
            self._known[model] = None
        elif model not in self._known and getattr(first_tensor(output), "requires_grad", False):
            self._known[model] = _look_inside(call)
        if (inside := self._known.get(model)) is None:
            return False
        call.layers, dropouts, stuck = (
            [each for each in map(resolve, references) if each is not None]
            for references in (inside.layers, inside.dropouts, inside.stuck)
        )
        call.dropouts = [each for each in dropouts if each.training] + stuck
        call.first_layer = inside.first_layer() if inside.first_layer else None
        call.first_input = given
        return bool(call.layers)
