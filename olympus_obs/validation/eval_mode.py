"""Putting modules in eval mode for a while, and leaving them as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..models import is_sharded
from ..probes.modules import ModuleWatch
from ..ranks import Ranks

T = TypeVar("T")


class EvalMode:
    """For the models that are named, and for the modules that a function is seen to run."""

    def __init__(self) -> None:
        self._roots: list[nn.Module] = []
        self._modes: dict[nn.Module, bool] = {}
        self._buffers: dict[nn.Module, list[tuple[str, torch.Tensor, torch.Tensor]]] = {}
        self._syncs: dict[DistributedDataParallel, bool] = {}
        self._switching = True
        #: The modules that nobody named, and that were found in train mode.
        self._unnamed: list[nn.Module] = []
        self.sharded: list[nn.Module] = []

    @contextmanager
    def entered(self, models: Iterable[Any], ranks: Ranks) -> Iterator[None]:
        """Without gradients. DDP does not communicate in it, so ranks need not keep step."""
        roots = [model for model in models if isinstance(model, nn.Module)]
        for root in roots:
            self._remember(root)
        with torch.no_grad():
            try:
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
    def watching(self, function: Callable[..., T]) -> Iterator[Callable[..., T]]:
        """Gives the function in a form whose modules are in eval mode when they run."""
        watch = ModuleWatch(self._before_run, self._before_train)
        with watch.installed():
            yield partial(watch.call, function)

    def switch_back(self) -> nn.Module | None:
        """Puts the modules that nobody named back in train mode, or else the named ones.

        Returns the first of them, if any are left. Modules that run later keep their own mode.
        """
        self._switching = False
        switched = [module for module, was in self._modes.items() if was and not module.training]
        switched, self._unnamed = self._unnamed or switched, []
        for module in switched:
            module.training = True
        self._keep_buffers(switched)
        return next(iter(switched), None)

    @contextmanager
    def resharding(self) -> Iterator[None]:
        """With no backward pass to come, FSDP2 would leave the root's parameters gathered."""
        try:
            yield
        finally:
            for module in self.sharded:
                if hasattr(type(module), "reshard"):
                    module.reshard()  # type: ignore[operator]

    def _remember(self, root: nn.Module) -> list[nn.Module]:
        new = [module for module in root.modules() if module not in self._modes]
        self._roots.append(root)
        for module in new:
            self._modes[module] = module.training
            if isinstance(module, DistributedDataParallel):
                self._syncs[module] = module.require_forward_param_sync
                if module.broadcast_buffers:
                    self._keep_buffers(module.modules())
            elif is_sharded(module):
                self.sharded.append(module)
        return new

    def _keep_buffers(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self._buffers:
                own = module.named_buffers(recurse=False)
                self._buffers[module] = [(name, b, b.clone()) for name, b in own if not is_lazy(b)]

    def _before_run(self, root: nn.Module) -> None:
        if root in self._modes:
            return
        chosen = {module: module.training for module in root.modules() if module in self._modes}
        new = self._remember(root)
        if not self._switching:
            return self._keep_buffers(new)
        self._unnamed += [module for module in new if module.training]
        root.eval()
        for module, mode in chosen.items():
            module.training = mode

    def _before_train(self, module: nn.Module, mode: bool) -> None:
        if module not in self._modes:
            self._remember(module)
        if mode:
            self._keep_buffers([module])

    def _take_first_ranks_buffers(self, ranks: Ranks) -> None:
        """All validate the model that rank 0 saves."""
        for wrapper in self._syncs:
            if wrapper.broadcast_buffers and wrapper.modules_buffers:
                wrapper._sync_buffers()
        # The loop may hold the DDP wrapper where it cannot be seen from here.
        norms = [m for m in self._modes if isinstance(m, _NormBase) and not self._syncs]
        if norms:
            self._keep_buffers(norms)
            buffers = [buffer for module in norms for _, buffer, _ in self._buffers[module]]
            first = ranks.on_first(
                "sharing batch statistics", lambda: [b.tolist() for b in buffers]
            )
            for buffer, values in zip(buffers, first, strict=True):
                buffer.data.copy_(buffer.new_tensor(values))

    def _put_back(self) -> None:
        for module, kept in self._buffers.items():
            for name, buffer, values in kept:
                # One of another shape is a cache that has grown, whose size the module has noted.
                if getattr(now := getattr(module, name, None), "shape", None) == values.shape:
                    buffer.data.copy_(values)
                    if now is not buffer:
                        setattr(module, name, buffer)
        for wrapper, syncs in self._syncs.items():
            wrapper.require_forward_param_sync = syncs
        for root in self._roots:  # Some modules do more in train() than set the flag.
            root.train(self._modes[root])
        for module, mode in self._modes.items():
            module.training = mode
