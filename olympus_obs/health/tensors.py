"""Small numbers that stand for a tensor. None takes a temporary of the tensor's size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..probes import private

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED = 4096  # About so many values stand for a tensor that has many more.


def is_readable(tensor: Tensor) -> bool:
    """False where its values are sparse, sharded, freed or absent."""
    if is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    is_real = tensor.itemsize in _INTEGERS and not tensor.is_complex()
    is_there = private.is_local(tensor) and tensor.untyped_storage().nbytes() > 0
    return is_real and is_there and tensor.numel() > 0


def thinned(tensor: Tensor) -> Tensor:
    """A view of values from all over a large tensor, the same ones each time. A small one whole."""
    while (excess := tensor.numel() // _SAMPLED) > 2:
        axis = tensor.shape.index(max(tensor.shape))
        tensor = tensor.detach()[(slice(None),) * axis + (slice(None, None, excess | 1),)]
    return tensor


def checksum(tensor: Tensor) -> Tensor:
    """Of its bits, so that the smallest change shows. A device sends it as a float32."""
    integers = _INTEGERS[tensor.itemsize]
    total = tensor.detach().view(integers).sum(dtype=integers)
    return total if tensor.is_cpu or tensor.itemsize <= 2 else total % 16_777_213


def magnitude(tensor: Tensor) -> Tensor:
    """Of a sample of its values."""
    norm: Tensor = torch.linalg.vector_norm(thinned(tensor).detach(), 1)
    return norm


def is_finite(tensor: Tensor) -> Tensor | float:
    if not is_readable(tensor):
        return 1.0
    return tensor.detach().amax().isfinite() & tensor.detach().amin().isfinite()


def copy_of(tensor: Tensor) -> Tensor | list[Any]:
    """For `Rule.read`, at a later time. On the CPU it takes no operator."""
    return tensor.tolist() if tensor.is_cpu else tensor.detach().clone()


def sample_of(tensor: Tensor, rows: int, values: int) -> Tensor:
    """A copy of some of the values of its first rows."""
    flat = tensor.detach()[:rows].reshape(min(rows, len(tensor)), -1)
    return flat[:, :: flat.shape[1] // values | 1].to(torch.float32, copy=True)
