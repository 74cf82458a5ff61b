"""What a graph's nodes hold, and the values that can be computed again from that."""

from __future__ import annotations

import functools
import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from ..accumulators.stage import widest_float
from .events import Number
from .patching import Function, patch
from .private import C
from .stream import LOCAL

#: Nodes that pass values on as they are.
PASSING = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias")
_SHOWS_HOOKS = hasattr(C._autograd.SavedTensor, "unpack_hook")
#: Beside the pointwise operators, these may run again: they are cheap, and change nothing.
_REPEATABLE = re.compile(
    r"sum|mean|gather|index|masked_select|select|slice|t|transpose|permute|rsub|log_sigmoid"
    r"|\w+_loss(2d)?|binary_cross_entropy\w*"
)
_BY_PRODUCTS = {"result", "total_weight", "buffer"}  # Saved, and no arguments.
_DEEPEST = 12
_LARGEST = 2**24  # Items of a tensor that is computed again.


def number_of(tensor: Tensor) -> Number:
    """A Python number on the CPU. Elsewhere a copy, so that nothing waits for the device."""
    if tensor.is_cpu:
        return tensor.item()
    return tensor.detach().reshape(()).to(widest_float(tensor.device), copy=True)


def kind_of(node: Any) -> str:
    """Such as "Softmax" for a `SoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


@functools.cache
def operator_name(kind: str) -> str:
    """Such as "clamp_min" for "ClampMin"."""
    return re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z\d])", "_", kind).lower()


def saved(node: Any, name: str) -> Any:
    """None if the node has not saved it, or if reading it could do harm."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    # Under activation checkpointing, unpacking a saved tensor runs the forward pass again.
    if raw is not None and is_packed(node, raw if type(raw) is tuple else (raw,)):
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # The graph is spent.
        return None


def is_packed(node: Any, raws: Any) -> bool:
    if not _SHOWS_HOOKS:
        return bool(node._sequence_nr() < LOCAL.stream.packed_until)
    return any(raw is not None and raw.unpack_hook is not None for raw in raws)


def _probe_hooks_end(original: Function) -> Function:
    def __exit__(self: Any, *args: Any) -> Any:
        if not is_dynamo_compiling():
            LOCAL.stream.packed_until = C._autograd._get_sequence_nr()
        return original(self, *args)

    return __exit__


def install(undo: ExitStack) -> None:
    """Torch 2.6 does not show a saved tensor's hooks, so only newer nodes are known to lack any."""
    if not _SHOWS_HOOKS:
        patch(undo, saved_tensors_hooks, "__exit__", _probe_hooks_end)


@functools.cache
def _overloads(kind: str) -> list[Any]:
    name = operator_name(kind)
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_pointwise = any(torch.Tag.pointwise in each.tags for each in found)
    return [
        each
        for each in found
        if (is_pointwise or _REPEATABLE.fullmatch(name))
        and not (each._schema.is_mutable or torch.Tag.nondeterministic_seeded in each.tags)
    ]


def _as_argument(value: Any) -> Any:
    if type(value) is tuple:
        return [_as_argument(each) for each in value]
    if type(value) is int and value >= 2**63:  # Torch gives a negative one as unsigned.
        return value - 2**64
    return value.detach() if isinstance(value, Tensor) else value


def input_of(node: Any, place: int, name: str, depth: int = _DEEPEST) -> Any:
    """The argument with that `name`, which is the node's input at `place`. None if it is lost."""
    if (value := saved(node, name)) is None and place < len(node.next_functions):
        inner, output = node.next_functions[place]
        return None if inner is None or output else output_of(inner, depth - 1)
    return _as_argument(value)


def output_of(node: Any, depth: int = _DEEPEST) -> Tensor | None:
    """What the node's operator gave. A graph keeps few results, so this computes it again from
    what was saved for the gradients. None where that is too little, as if a constant was added.
    """
    if (kind := kind_of(node)) == "AccumulateGrad":
        return node.variable.detach()  # type: ignore[no-any-return]
    if isinstance(result := saved(node, "result"), Tensor):
        return result.detach()
    if not depth or not (kind in PASSING or _overloads(kind)):
        return None
    shape = torch.Size(node._input_metadata[0].shape)
    if shape.numel() > _LARGEST or (first := input_of(node, 0, "self", depth)) is None:
        return None
    if kind in PASSING:
        return first.reshape(shape)  # type: ignore[no-any-return]
    names = {name[7:] for name in dir(node) if name.startswith("_saved_")}
    given = {name: _as_argument(saved(node, name)) for name in names} | {"self": first}
    if kind in ("Where", "MaskedFill"):  # It is taken to fill in zeros.
        given |= {"value": 0.0, "other": first.new_zeros(())}
    if len(node.next_functions) > 1 and node.next_functions[1][0] is not None:
        given["other"] = input_of(node, 1, "other", depth)
    for operator in _overloads(kind):
        wanted = {argument.name for argument in operator._schema.arguments}
        if all(name in wanted or name.startswith("self_") for name in names - _BY_PRODUCTS):
            try:
                result = operator(**{name: given[name] for name in wanted & given.keys()})
            except (RuntimeError, TypeError):
                continue
            return result if isinstance(result, Tensor) and result.shape == shape else None
    return None
