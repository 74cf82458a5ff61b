"""What all accumulators share: merging, saving, and one transfer from the device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
# A Python number, or a tensor of no dimensions that is still on an accelerator.
Number = float | torch.Tensor


class Accumulator:
    """A summary of some batches. Merging two gives the summary of all their batches.

    A subclass names its fields in `__slots__`. Each is a number, which merges by adding, or
    another accumulator.
    """

    __slots__: tuple[str, ...] = ()

    def merge(self, other: Self) -> None:
        """Takes in `other`, whose batches came later. `other` is left as it is."""
        for name in self.__slots__:
            mine = getattr(self, name)
            if isinstance(mine, Accumulator):
                mine.merge(getattr(other, name))
            else:
                setattr(self, name, mine + getattr(other, name))

    def leaves(self) -> Iterator[Leaf]:
        for name in self.__slots__:
            if isinstance(field := getattr(self, name), Accumulator):
                yield from field.leaves()

    def state_dict(self) -> dict[str, Any]:
        fields = ((name, getattr(self, name)) for name in self.__slots__)
        return {n: f.state_dict() if isinstance(f, Accumulator) else f for n, f in fields}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            if isinstance(field := getattr(self, name), Accumulator):
                field.load_state_dict(saved)
            else:
                setattr(self, name, saved)


class Leaf(Accumulator):
    """An accumulator with a part on the host, and a part that waits on a device.

    The tensors in `remote` are its own and are never written in place. So merged accumulators
    may share them, and it does not matter whether they were made in inference mode.
    """

    __slots__ = ("host", "remote")
    host: Any
    remote: tuple[torch.Tensor, ...]

    def land(self, arrays: list[Array]) -> None:
        """Takes the contents of `remote` into the host part."""
        raise NotImplementedError

    def read(self) -> Any:
        """The host part, with all that was on the device in it."""
        if self.remote:
            fetch([self])
        return self.host

    def leaves(self) -> Iterator[Leaf]:
        yield self

    def state_dict(self) -> dict[str, Any]:
        return {"host": self.read()}


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type in ("cpu", "cuda", "meta")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # `contiguous` would leave the stride of a single element as it is.
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def fetch(accumulators: Iterable[Accumulator]) -> None:
    """Brings all that these hold on a device to the host, in one transfer."""
    leaves = [leaf for each in accumulators for leaf in each.leaves() if leaf.remote]
    if not leaves:
        return
    tensors = [tensor for leaf in leaves for tensor in leaf.remote]
    device = tensors[0].device
    as_bytes = [bytes_of(tensor.to(device)) for tensor in tensors]
    buffer = torch.cat(as_bytes).cpu().numpy()
    start = 0
    for leaf in leaves:
        arrays = []
        for tensor in leaf.remote:
            dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
            end = start + math.prod(tensor.shape) * dtype.itemsize
            arrays.append(buffer[start:end].copy().view(dtype).reshape(tensor.shape))
            start = end
        leaf.remote = ()
        leaf.land(arrays)
