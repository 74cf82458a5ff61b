"""A module's weights: their plain names, whether they are finite, and which are left out."""

from __future__ import annotations

import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..observers.host import Host
from ..problems import warn
from ..runs.checkpoints import NOT_FINITE
from .tensors import bytes_of, is_dense, is_sharded, local_part

_COMPILED = "_orig_mod"
# Activation checkpointing adds this to a parameter's name, but not to its key in a state dict.
_RECOMPUTED = "_checkpoint_wrapped_module"


def plain_name(name: Any) -> Any:
    """As it would be if no submodule were compiled."""
    if not isinstance(name, str) or _COMPILED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def _renamed(state: Any, key_for: Callable[[Any], Any], versions: Any) -> Any:
    renamed = OrderedDict((key_for(key), value) for key, value in state.items())
    vars(renamed)["_metadata"] = OrderedDict(versions)
    return renamed


def with_plain_names(state: Any) -> Any:
    if not isinstance(state, Mapping) or all(plain_name(key) is key for key in state):
        return state
    versions = getattr(state, "_metadata", {})
    return _renamed(state, plain_name, ((plain_name(k), v) for k, v in versions.items()))


def with_names_of(live: Mapping[str, Any], state: Any) -> Any:
    """Undoes `with_plain_names` for the module whose state dict is `live`."""
    names = {plain_name(key): key for key in live if plain_name(key) is not key}
    if not names:
        return state
    saved = getattr(state, "_metadata", {})
    versions = ((k, saved.get(plain_name(k), {})) for k in getattr(live, "_metadata", {}))
    return _renamed(state, lambda key: names.get(key, key), versions)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """By their keys in a checkpoint. A tied one comes under each of its keys."""
    named = module.named_parameters(remove_duplicate=False)
    return {plain_name(name).replace(f"{_RECOMPUTED}.", ""): p for name, p in named}


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Parameters and buffers, without calling `state_dict()`, which a lazy module cannot answer."""
    buffers = {plain_name(key): buffer for key, buffer in module.named_buffers()}
    tensors = (buffers | parameters_of(module)).items()
    return {key: tensor.detach() for key, tensor in tensors if not nn.parameter.is_lazy(tensor)}


# Other buffers may hold infinities by design, as masks and caches do.
_STATISTIC = re.compile(r"(?:^|[._])(?:running[^.]*|mean|var|std)$")
_SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64}


def _not_finite_in(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """The keys of parameters and running statistics whose part on this rank is not finite."""
    buffers = (plain_name(name) for name, _ in module.named_buffers() if _STATISTIC.search(name))
    keys = [key for key in (*parameters_of(module), *buffers) if is_dense(state.get(key))]
    parts = {key: local_part(state[key]) for key in keys if state[key].dtype in _SUMMABLE}
    # A sum is the quickest pass, but it can overflow, so a suspect gets a closer look.
    sums = {key: part.sum() for key, part in parts.items()}
    suspects = [key for key, total in sums.items() if not total.isfinite()]
    return [key for key in suspects if not parts[key].isfinite().all()]


class FiniteWeights:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._never_finite: dict[str, list[str]] = {}
        self._warned = False

    def note_start(self) -> None:
        modules = self._modules.items()
        self._never_finite = {name: _not_finite_in(m, weights_of(m)) for name, m in modules}
        self._warned = False

    def check(self, states: Mapping[str, Any], observers: Host) -> bool:
        """Whether all ranks' weights are finite. If not, it says so once, or a NaNGuard raises."""
        own = (
            f"{key} of {name!r}"
            for name, module in self._modules.items()
            for key in _not_finite_in(module, states[name])
            if key not in self._never_finite[name]
        )
        everyone = observers.ranks.gather("looking at the weights", next(own, None))
        if (found := next(filter(None, everyone), None)) is None:
            return True
        problem = f"{found} is not finite at step {observers.clock.global_step}"
        observers.broadcast_event("weights_not_finite", observers.task, problem)
        if not self._warned and observers.ranks.rank == 0:
            self._warned = True
            warn(
                f"{problem}. Such weights are saved as *{NOT_FINITE}.pt, and the last finite "
                "checkpoint stays for a resume. Add NaNGuard() to stop such a run."
            )
        return False


def checksum_of(tensor: Any) -> int:
    """The same however it is sharded. Ranks put a sharded tensor together, so all must call."""
    whole = tensor.full_tensor() if is_sharded(tensor) else tensor
    kind = zlib.crc32(f"{whole.dtype} {tuple(whole.shape)}".encode())
    return zlib.crc32(bytes_of(whole).numpy().data, kind)


def _checksums(parameters: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, int]:
    """A parameter that is tied to another is read once."""
    keys = {id(p): key for key, p in parameters.items() if is_dense(state.get(key))}
    found = {identity: checksum_of(state[key]) for identity, key in keys.items()}
    return {key: found[id(p)] for key, p in parameters.items() if id(p) in found and key in state}


class FrozenWeights:
    """It compares checksums, since a tensor's version counter misses `p.data.mul_()`."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._at_start: dict[str, dict[str, int]] = {}

    def note_start(self) -> None:
        """Before a checkpoint is loaded, since the next process starts from the same values."""
        modules = self._modules.items()
        self._at_start = {n: _checksums(parameters_of(m), weights_of(m)) for n, m in modules}

    def leave_out(self, states: Mapping[str, Any]) -> dict[str, dict[str, int]]:
        """Deletes from `states` what is frozen and unchanged, and gives its checksums."""
        left_out = {}
        for name, at_start in self._at_start.items():
            parameters = parameters_of(self._modules[name]).items()
            frozen = _checksums({k: p for k, p in parameters if not p.requires_grad}, states[name])
            left_out[name] = {key: crc for key, crc in frozen.items() if at_start.get(key) == crc}
            for key in left_out[name]:
                del states[name][key]
        return left_out
