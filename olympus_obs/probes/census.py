"""Finding the models, optimizers and schedulers that exist, however and whenever they were made."""

from __future__ import annotations

import gc
import operator
import weakref
from functools import partial
from itertools import chain, compress, repeat
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def _instances(*bases: type) -> list[Any]:
    objects: list[Any] = []
    found: list[Any] = []
    is_wanted = map(issubclass, map(type, objects), repeat(bases))
    steps: tuple[Any, ...] = (
        partial(objects.extend, chain.from_iterable(map(operator.call, [gc.get_objects]))),
        partial(found.extend, compress(objects, is_wanted)),
        objects.clear,
    )
    # The steps all run within one call of `list`, so no other thread runs while every object
    # has a reference more. A tuple that such a thread is building would not survive that.
    list(map(operator.call, steps))
    return found


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Census:
    """One look through the heap, which takes some 50 ms. It misses what `gc.freeze` has hidden,
    and keeps nothing alive.
    """

    def __init__(self) -> None:
        self._found = [weakref.ref(each) for each in _instances(Module, Optimizer, LRScheduler)]

    def _of(self, kind: type, having: str) -> list[Any]:
        """Those of a kind that have this attribute, which half-built ones and wrappers lack."""
        found = map(operator.call, self._found)
        return [each for each in found if isinstance(each, kind) and having in vars(each)]

    def optimizers(self) -> list[Optimizer]:
        return self._of(Optimizer, "param_groups")

    def schedulers(self) -> list[LRScheduler]:
        return self._of(LRScheduler, "optimizer")

    def modules(self) -> list[Module]:
        return self._of(Module, "training")

    def models(self) -> list[Module]:
        """The modules that are no part of another."""
        modules = self.modules()
        inner = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in inner]

    def owner_of(self, parameter: Tensor) -> Module | None:
        for module in self.modules():
            own = vars(module).get("_parameters")
            if type(own) is dict and id(parameter) in map(id, own.values()):
                return module
        return None
