"""Putting modules in eval mode for a while, and leaving them as they were."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..models import is_sharded
from ..probes.modules import ModuleWatch
from ..ranks import Ranks

#: The bytes of weights, buffers and gradients that are copied, the smallest tensors first.
_COPIED = 2**28
_ALWAYS_COPIED = 2**16


def _is_copyable(tensor: Tensor) -> bool:
    """Other processes may be training a weight that is in shared memory."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_shared = is_plain and tensor.requires_grad and tensor.is_cpu and tensor.is_shared()
    return is_plain and not (is_shared or tensor.is_meta or tensor.is_nested)


class _Kept:
    """A weight or a buffer as it was. Without a copy, only an assignment to it can be undone."""

    def __init__(self, tensor: Tensor, copies: bool) -> None:
        self.tensor, self._data = tensor, tensor.detach()
        self._copy = self._data.clone() if copies else None
        self.has_copy = copies

    def _is_overwritten(self) -> bool:
        return self._copy is not None and not self._data.equal(self._copy)

    def _is_replaced(self) -> bool:
        now, was = self.tensor, self._data
        return (now.data_ptr(), now.shape) != (was.data_ptr(), was.shape)

    def has_changed(self) -> bool:
        return self._is_replaced() or self._is_overwritten()

    def put_back(self) -> None:
        with torch.inference_mode(self._data.is_inference()):
            if self._copy is not None and self._is_overwritten():
                self._data.data.copy_(self._copy)
            self.tensor.data = self._data


class _Attributes:
    """A module's as they were, with the items of lists of tensors, such as a memory bank."""

    def __init__(self, module: nn.Module) -> None:
        self._now = vars(module)
        self._values: dict[str, Any] = dict(self._now)
        self._items = {
            name: list(value)
            for name, value in self._values.items()
            if type(value) in (list, deque) and value and isinstance(value[0], Tensor)
        }

    def changed(self) -> set[str]:
        return {
            name
            for name, value in self._values.items()
            if self._now.get(name) is not value
            or (
                name in self._items and [*map(id, self._now[name])] != [*map(id, self._items[name])]
            )
        }

    def put_back(self, names: set[str] | None = None) -> None:
        for name in self.changed() if names is None else names & self._values.keys():
            self._now[name] = value = self._values[name]
            if name in self._items:
                value.clear()
                value.extend(self._items[name])


@contextmanager
def attributes_kept(roots: Iterable[Any]) -> Iterator[None]:
    """For a block that runs nothing but forward passes, which may count, keep a hidden state, or
    give lazy layers their first weights. A user's function may mean what it assigns.
    """
    modules = {m for root in roots if isinstance(root, nn.Module) for m in root.modules()}
    if any(map(is_sharded, modules)):  # FSDP keeps its own state in the modules' attributes.
        modules = set()
    modules = {module for module in modules if not isinstance(module, DistributedDataParallel)}
    saved = {module: (type(module), _Attributes(module)) for module in modules}
    values = [value for module in modules for value in vars(module).values()]
    tensors = [each for each in values if isinstance(each, Tensor) and _is_copyable(each)]
    kept = [_Kept(each, each.nbytes <= _COPIED // len(tensors)) for each in tensors]
    own = {m: (*m.parameters(False), *m.buffers(False)) for m in modules}
    lazy = {m: [(t, type(t), t.data) for t in own[m] if is_lazy(t)] for m in modules}
    of_lazy = [value for module in modules if lazy[module] for value in vars(module).values()]
    hooks = [(each, each.copy()) for each in of_lazy if isinstance(each, dict)]
    try:
        yield
    finally:
        for module, (kind, attributes) in saved.items():
            attributes.put_back()
            for tensor, tensor_kind, data in lazy[module]:
                tensor.data, tensor.__class__, module.__class__ = data, tensor_kind, kind
        for now, was in hooks:
            now.update(was)
        for each in kept:
            if each.has_changed():
                each.put_back()


def _is_renormed(module: nn.Module) -> bool:
    return getattr(module, "max_norm", None) is not None


class _Contents:
    """The weights, buffers and gradients of modules, which a forward or backward pass may change.

    A module whose tensors did change gets its other attributes back too, since those may describe
    them: the length of a cache, or whether a layer has been initialized from data.
    """

    def __init__(self, modules: list[nn.Module], with_weights: bool, named: bool) -> None:
        self._named, self._room = named, _COPIED
        self._modules = {
            m: (_Attributes(m), dict(m._buffers), dict(m._parameters) if with_weights else {})
            for m in modules
            if not any(t is not None and is_lazy(t) for t in (m._buffers | m._parameters).values())
        }
        owners = {
            tensor: module
            for module, (_, buffers, weights) in self._modules.items()
            for tensor in (buffers | weights).values()
            if tensor is not None and _is_copyable(tensor)
        }
        self._kept = {
            tensor: _Kept(tensor, self._fits(tensor) or _is_renormed(owners[tensor]))
            for tensor in sorted(owners, key=lambda tensor: tensor.nbytes)
        }
        self._gradients = {t: t.grad for t in owners if t.requires_grad and t.is_leaf}
        for weight, gradient in self._gradients.items():
            if gradient is not None:
                weight.grad = gradient.clone() if self._fits(gradient) else None
        #: The trained weights of torch's own layers, whose forward passes leave them alone.
        self._steady = {
            weight
            for weight in self._gradients
            if type(owner := owners[weight]).__module__.startswith("torch.nn.modules")
            and not _is_renormed(owner)
            and self._kept[weight].has_copy
        }

    def _fits(self, tensor: Tensor) -> bool:
        size = tensor.numel() * tensor.itemsize
        self._room -= size
        return self._room >= 0 or size <= _ALWAYS_COPIED

    def put_back(self, assigned: dict[nn.Module, set[str]]) -> None:
        """`assigned` has the attributes that forward passes were seen to change."""
        changed = {tensor for tensor, kept in self._kept.items() if kept.has_changed()}
        if 2 * len(changed & self._steady) > len(self._steady):
            # The user's code has swapped the weights, as for their average, and sees to the rest.
            # A model that nobody named was first seen when the other weights were in it.
            changed = {t for t in changed if self._named and not isinstance(t, nn.Parameter)}
        for tensor in changed:
            self._kept[tensor].put_back()
        for module, (attributes, buffers, weights) in self._modules.items():
            now, was = module._buffers | module._parameters, buffers | weights
            attributes.put_back(assigned.get(module, set()))
            if any(t in changed or now.get(name) is not t for name, t in was.items()):
                attributes.put_back()
                module._buffers.update(buffers)
                module._parameters.update(weights)
        for weight, gradient in self._gradients.items():
            weight.grad = gradient


class EvalMode:
    """For the models that are named, and for the modules that a function is seen to run."""

    def __init__(self) -> None:
        self._roots: list[nn.Module] = []
        self._modes: dict[nn.Module, bool] = {}
        self._contents: list[_Contents] = []
        self._syncs: dict[DistributedDataParallel, bool] = {}
        self._switching = True
        #: Of modules in their first forward pass; and the names of those that such a pass changed.
        self._entering: dict[nn.Module, _Attributes] = {}
        self._assigned: dict[nn.Module, set[str]] = {}
        #: The modules that nobody named, and that were found in train mode.
        self._unnamed: list[nn.Module] = []
        self.sharded: list[nn.Module] = []

    @contextmanager
    def entered(self, models: Iterable[Any], ranks: Ranks) -> Iterator[None]:
        """Without gradients. DDP does not communicate in it, so ranks need not keep step."""
        roots = [model for model in models if isinstance(model, nn.Module)]
        with torch.no_grad():
            try:
                for root in roots:
                    self._remember(root, named=True)
                if ranks.size > 1:
                    self._take_first_ranks_buffers(ranks)
                for wrapper in self._syncs:
                    wrapper.require_forward_param_sync = False
                for root in roots:
                    root.eval()
                yield
            finally:
                self._put_back()

    @contextmanager
    def running(self, function: Callable[..., Any] | None) -> Iterator[Any]:
        """Around the forward passes. Gives the function, with its modules put in eval mode."""
        watch = ModuleWatch(self._before_run, self._remember, self._after_run)
        try:
            if function is None:
                yield None
            else:
                with watch.installed():
                    yield partial(watch.call, function)
        finally:
            # With no backward pass to come, FSDP2 would leave the root's parameters gathered.
            for module in self.sharded:
                if hasattr(type(module), "reshard"):
                    module.reshard()  # type: ignore[operator]

    def switch_back(self) -> nn.Module | None:
        """Puts the modules that nobody named back in train mode, or else the named ones.

        Returns the first of them, if any are left. Modules that run later keep their own mode.
        """
        self._switching = False
        switched = [module for module, was in self._modes.items() if was and not module.training]
        switched, self._unnamed = self._unnamed or switched, []
        for module in switched:
            module.training = True
        return next(iter(switched), None)

    def _remember(self, root: nn.Module, named: bool = False) -> list[nn.Module]:
        if root in self._modes:
            return []
        new = [module for module in root.modules() if module not in self._modes]
        self._roots.append(root)
        for module in new:
            self._modes[module] = module.training
            if isinstance(module, DistributedDataParallel):
                self._syncs[module] = module.require_forward_param_sync
            elif is_sharded(module):
                self.sharded.append(module)
        # FSDP swaps its parameters itself, and runs the forward pass on copies of them.
        self._contents.append(_Contents(new, not self.sharded, named))
        return new

    def _before_run(self, root: nn.Module) -> None:
        self._entering[root] = _Attributes(root)
        if root in self._modes:
            return
        chosen = {module: module.training for module in root.modules() if module in self._modes}
        new = self._remember(root)
        if self._switching:
            self._unnamed += [module for module in new if module.training]
            root.eval()
            for module, mode in chosen.items():
                module.training = mode

    def _after_run(self, module: nn.Module) -> None:
        """What a forward pass assigns is undone. What the function itself assigns may be meant."""
        before = self._entering.pop(module, None)
        if before is not None and not (self.sharded or module in self._syncs):
            self._assigned[module] = before.changed()

    def _take_first_ranks_buffers(self, ranks: Ranks) -> None:
        """All validate the model that rank 0 saves."""
        for wrapper in self._syncs:
            if wrapper.broadcast_buffers and wrapper.modules_buffers:
                wrapper._sync_buffers()
        # The loop may hold the DDP wrapper where it cannot be seen from here.
        norms = [m for m in self._modes if isinstance(m, _NormBase) and not self._syncs]
        if buffers := [b for module in norms for b in module.buffers(False) if not is_lazy(b)]:
            first = ranks.on_first(
                "sharing batch statistics", lambda: [b.tolist() for b in buffers]
            )
            for buffer, values in zip(buffers, first, strict=True):
                buffer.data.copy_(buffer.new_tensor(values))

    def _put_back(self) -> None:
        for root in self._roots:  # Some modules do more in train() than set the flag.
            root.train(self._modes[root])
        for contents in reversed(self._contents):
            contents.put_back(self._assigned)
        for wrapper, syncs in self._syncs.items():
            wrapper.require_forward_param_sync = syncs
        for module, mode in self._modes.items():
            module.training = mode
