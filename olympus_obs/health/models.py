"""Which modules an optimizer trains, and what its parameters are called."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..taps import private
from ..taps.census import Census, parameters_of


def names_of(parameters: Iterable[Tensor], census: Census) -> list[str]:
    names: dict[int, str] = {}
    for model in census.models():
        for name, parameter in model.named_parameters():
            names.setdefault(id(parameter), name.replace("_orig_mod.", ""))
    return [names.get(id(each), f"a tensor of shape {tuple(each.shape)}") for each in parameters]


def _depends_on_mode(module: Module) -> bool:
    if isinstance(module, private.BATCH_NORM):
        return bool(module.track_running_stats)
    return isinstance(module, private.DROPOUT) and module.p > 0


class Trained:
    """The smallest module that has all of an optimizer's parameters in one model.

    So a head that is trained on a frozen backbone is judged alone. It holds the modules weakly.
    """

    def __init__(self, module: Module, trained: set[int]) -> None:
        self.name = type(module).__name__
        self._parts = weakref.WeakSet(module.modules())
        # Wrappers have a mode of their own, which says nothing of what they wrap.
        self._owners = [
            weakref.ref(part)
            for part in module.modules()
            if not trained.isdisjoint(map(id, part.parameters(recurse=False)))
        ]
        self._sensitive = [weakref.ref(part) for part in module.modules() if _depends_on_mode(part)]
        self._counters = [ref for ref in self._sensitive if isinstance(ref(), private.BATCH_NORM)]

    def __contains__(self, module: Module) -> bool:
        return module in self._parts

    def is_training(self) -> bool:
        return any(getattr(owner(), "training", True) for owner in self._owners)

    def all_in_eval_mode(self) -> bool:
        """Whether it is so, and makes a difference."""
        if not self._sensitive or self.is_training():
            return False
        return not any(getattr(part(), "training", True) for part in self._sensitive)

    def has(self) -> str:
        dropout = len(self._sensitive) > len(self._counters)
        kinds = ["dropout"] * dropout + ["batch normalization"] * bool(self._counters)
        return " and ".join(kinds)

    def batches_tracked(self) -> int:
        """A number that changes whenever its batch normalization runs in train mode."""
        counter = (
            getattr(self._counters[-1](), "num_batches_tracked", None) if self._counters else None
        )
        return 0 if counter is None or counter.is_inference() else private.version_of(counter)


def trained_by(optimizer: Optimizer, census: Census) -> list[Trained]:
    trained = {id(each) for each in parameters_of(optimizer) if each.requires_grad}
    found: dict[int, Module] = {}
    for model in census.models():
        if own := trained.intersection(map(id, model.parameters())):
            module = _smallest_with(model, own)
            found[id(module)] = module
    return [Trained(module, trained) for module in found.values()]


def _smallest_with(module: Module, wanted: set[int]) -> Module:
    """A parent that adds no parameter stays, as its dropout belongs to the same model."""
    everything = set(map(id, module.parameters()))
    for child in module.children():
        if wanted <= set(map(id, child.parameters())):
            inner = _smallest_with(child, wanted)
            wraps = len(list(module.children())) == 1
            if wraps or everything != set(map(id, inner.parameters())):
                return inner
    return module
