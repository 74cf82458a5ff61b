"""A module's weights: their plain names, which of them are frozen, and which are not finite."""

from __future__ import annotations

import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .tensors import bytes_of, is_dense, is_sharded, local_part

_COMPILED = "_orig_mod"
# Activation checkpointing adds this to a parameter's name, but not to its key in a state dict.
_RECOMPUTED = "_checkpoint_wrapped_module"
# Other buffers may hold infinities by design, as masks and caches do.
_STATISTIC = re.compile(r"(?:^|[._])(?:running[^.]*|mean|var|std)$")
_SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64}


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


def checksum_of(tensor: Any) -> int:
    """The same however it is sharded. Ranks put a sharded tensor together, so all must call."""
    whole = tensor.full_tensor() if is_sharded(tensor) else tensor
    kind = zlib.crc32(f"{whole.dtype} {tuple(whole.shape)}".encode())
    return zlib.crc32(bytes_of(whole).numpy().data, kind)


def checksums_of(module: nn.Module, state: Any, *, only_frozen: bool) -> dict[str, int]:
    """Of the parameters in the module's `state`. A version counter would miss `p.data.mul_()`."""
    return {
        key: checksum_of(state[key])
        for key, parameter in parameters_of(module).items()
        if is_dense(state.get(key)) and not (only_frozen and parameter.requires_grad)
    }


def not_finite_in(module: nn.Module, state: Any) -> list[str]:
    """The keys of parameters and running statistics whose part on this rank is not finite."""
    buffers = (plain_name(name) for name, _ in module.named_buffers() if _STATISTIC.search(name))
    keys = [key for key in (*parameters_of(module), *buffers) if is_dense(state.get(key))]
    parts = {key: local_part(state[key]) for key in keys if state[key].dtype in _SUMMABLE}
    # A sum is the quickest pass, but it can overflow, so a suspect gets a closer look.
    sums = {key: part.sum() for key, part in parts.items()}
    return [
        k for k, total in sums.items() if not total.isfinite() and not parts[k].isfinite().all()
    ]


class StartingWeights:
    """What the weights were when the run began, to tell later what has become of them."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._checksums: dict[str, dict[str, int]] = {}
        self._never_finite: set[tuple[str, str]] = set()

    def _weights(self) -> dict[str, dict[str, Any]]:
        """Without calling `state_dict()`, which a lazy module cannot answer yet."""
        weights = {}
        for name, module in self._modules.items():
            buffers = {plain_name(key): buffer for key, buffer in module.named_buffers()}
            tensors = (buffers | parameters_of(module)).items()
            weights[name] = {k: t.detach() for k, t in tensors if not nn.parameter.is_lazy(t)}
        return weights

    def note_checksums(self) -> None:
        """Before a checkpoint is loaded, since the next process starts from the same values."""
        self._checksums = {
            name: checksums_of(self._modules[name], weights, only_frozen=False)
            for name, weights in self._weights().items()
        }

    def leave_out_frozen(self, states: Mapping[str, Any]) -> dict[str, dict[str, int]]:
        """Deletes from `states` what is frozen and unchanged, and gives its checksums."""
        left_out = {}
        for name, at_start in self._checksums.items():
            frozen = checksums_of(self._modules[name], states[name], only_frozen=True)
            left_out[name] = {key: crc for key, crc in frozen.items() if at_start.get(key) == crc}
            for key in left_out[name]:
                del states[name][key]
        return left_out

    def note_finite(self) -> None:
        self._never_finite = set(self._not_finite(self._weights()))

    def no_longer_finite(self, states: Mapping[str, Any]) -> list[str]:
        found = self._not_finite(states)
        return [f"{k} of {name!r}" for name, k in found if (name, k) not in self._never_finite]

    def _not_finite(self, states: Mapping[str, Any]) -> list[tuple[str, str]]:
        modules = self._modules.items()
        return [(n, key) for n, module in modules for key in not_finite_in(module, states[n])]
