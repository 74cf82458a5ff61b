"""A module's weights, under the names that they have in a plain model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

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
