"""The tensors inside a state: finding, copying and comparing them.

In a checkpoint's file a sharded tensor is a placeholder, which names its entry among the shards.
Nothing here imports `DTensor`, since that import is slow and most jobs have no use for it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def is_sharded(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("__packed__")) == "sharded"


def local_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose numbers can be read in the ordinary way."""
    if not isinstance(value, Tensor):
        return False
    part = local_part(value)
    plain = type(part) is Tensor and part.layout == torch.strided
    return plain and not (part.is_meta or part.is_quantized or part.is_nested)


def shape_of(value: Any) -> tuple[int, ...] | None:
    if is_placeholder(value):
        return tuple(value["shape"])
    return tuple(value.shape) if isinstance(value, Tensor) else None


def map_tensors(state: Any, change: Callable[[Any, tuple[Any, ...]], Any], at: Any = ()) -> Any:
    """`state` with `change(item, keys that lead to it)` for each tensor and placeholder."""
    if isinstance(state, Tensor) or is_placeholder(state):
        return change(state, at)
    if isinstance(state, dict):
        changed = copy.copy(state)  # A module's state dict keeps its versions in an attribute.
        for key, item in state.items():
            changed[key] = map_tensors(item, change, (*at, key))
        return changed
    if type(state) in (list, tuple):
        return type(state)(map_tensors(item, change, (*at, i)) for i, item in enumerate(state))
    return state


def host_copy(state: Any) -> Any:
    """`state` in host memory of its own. Tied weights stay one tensor, and so are stored once."""
    copies: dict[Any, Tensor] = {}

    def copied(tensor: Any, at: Any) -> Any:
        if is_placeholder(tensor):
            return tensor
        identity: Any = id(tensor)
        if is_dense(tensor) and not is_sharded(tensor):
            identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if identity not in copies:
            copies[identity] = tensor.to("cpu", copy=True)
        return copies[identity]

    return map_tensors(state, copied)


def bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.detach().cpu().resolve_conj().contiguous()
    # A tensor of one item counts as contiguous with any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def samples_of(weights: Iterable[Any]) -> set[bytes]:
    """The first numbers of each, by which a copy or a change is known."""
    parts = (local_part(each.detach()) for each in weights if is_dense(each.detach()))
    heads = (part.flatten()[:16] for part in parts)
    # Zeros and ones are how many layers begin, so they show no copy.
    return {bytes_of(head).numpy().tobytes() for head in heads if ((head != 0) & (head != 1)).any()}


def same_state(one: Any, other: Any) -> bool:
    """Whether two packed states are equal. A NaN equals itself."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        if not (is_dense(one) and is_dense(other)):
            return False
        alike = (one.dtype, one.shape) == (other.dtype, other.shape)
        return alike and torch.equal(bytes_of(local_part(one)), bytes_of(local_part(other)))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same_state(one[k], other[k]) for k in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same_state, one, other))
    return bool(one == other or (one != one and other != other))
