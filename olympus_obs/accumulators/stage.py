"""Where a step leaves its small results, and the one transfer that brings them to the host."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
#: A Python number, or a tensor of no dimensions that is still on an accelerator.
Number = float | Tensor

#: So many small chunks are joined by one operation.
SLOTS = 64
_SMALL = 4096  # Rows.
_SNAPSHOT = "olympus_obs_snapshot"


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type in ("cpu", "cuda", "meta")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def numpy_ready(tensor: Tensor) -> Tensor:
    """With half precision widened, since NumPy lacks bfloat16 and is slow at float16."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def on_host(array: Any) -> Any:
    """A CPU tensor as a NumPy array, whose calls cost a fraction of torch's. Others as given."""
    if isinstance(array, Tensor) and array.is_cpu:
        return numpy_ready(array).numpy(force=True)
    return array


def as_numbers(values: Any) -> Any:
    """A detached tensor or a NumPy array, of real numbers. Anything else is a TypeError."""
    numbers: Any = values
    if type(values).__module__ == "torch.return_types":
        raise TypeError(f"torch.{type(values).__name__} gives indices too. Take its `.values`.")
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            numbers = torch.stack([torch.as_tensor(each) for each in values])
        if not isinstance(numbers, Tensor):
            if (numbers := np.asarray(values)).dtype.kind in "biuf":
                return numbers
        elif not numbers.is_complex():
            return numbers.detach() if numbers.requires_grad else numbers
    except (ValueError, TypeError, RuntimeError):  # Items of several shapes or kinds.
        pass
    raise TypeError(f"Give real numbers in one shape, not {reprlib.repr(values)}.")


def check_shapes(owner: str, *shapes: tuple[int, ...]) -> None:
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{owner} got items of shape {tuple(shapes[1])} after {tuple(shapes[0])}. "
            "Pad or reduce them to one shape."
        )


def snapshots(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Copies of small tensors, by one operation for all of a kind. Nothing copies these again."""
    kinds: dict[Any, list[Any]] = {}
    for key, tensor in tensors.items():
        if not hasattr(tensor, _SNAPSHOT):
            kinds.setdefault((tensor.dtype, tensor.device, tensor.shape), []).append(key)
    copies = dict(tensors)
    for keys in kinds.values():
        stacked = torch.stack([tensors[key].detach() for key in keys])
        for key, copy in zip(keys, stacked.unbind(), strict=True):
            setattr(copy, _SNAPSHOT, True)
            copies[key] = copy
    return copies


def owned(tensor: Tensor) -> Tensor:
    """A tensor that the loop cannot go on to overwrite."""
    return tensor if hasattr(tensor, _SNAPSHOT) else tensor.detach().clone()


def place_of(chunk: Array | Tensor) -> torch.device | None:
    """Only chunks in one place can be joined or added. A NumPy array's is None."""
    return chunk.device if isinstance(chunk, Tensor) else None


def joined(chunks: list[Any]) -> Any:
    if len(chunks) == 1:
        return chunks[0]
    return torch.cat(chunks) if isinstance(chunks[0], Tensor) else np.concatenate(chunks)


class Stage:
    """Chunks of rows in the order of their coming: NumPy arrays, and tensors on a device.

    No chunk is ever written to. So stages may share chunks, and it does not matter which of them
    were made in inference mode.
    """

    __slots__ = ("_loose", "_place", "chunks", "on_device", "rows")

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.rows = 0
        self.on_device = False
        self._loose = 0  # The small chunks in one place at the end.
        self._place: torch.device | None = None

    def add(self, chunk: Array | Tensor) -> None:
        """Takes the chunk over without a copy."""
        chunks, rows = self.chunks, chunk.shape[0]
        place = chunk.device if isinstance(chunk, Tensor) else None
        if place != self._place:
            self._loose, self._place = 0, place
        self.on_device = self.on_device or place is not None
        chunks.append(chunk)
        self.rows += rows
        self._loose = self._loose + 1 if rows < _SMALL else 0
        if self._loose == SLOTS:
            chunks[-SLOTS:], self._loose = [joined(chunks[-SLOTS:])], 0

    def extend(self, other: Stage) -> None:
        for chunk in other.chunks:
            self.add(chunk)

    def runs(self) -> Iterator[Any]:
        """The rows where they are, in as few pieces as that allows."""
        return (joined(list(run)) for _, run in groupby(self.chunks, place_of))

    def read(self, start: int = 0) -> Array:
        """The rows from `start` on, of which there must be some, on the host."""
        if self.on_device:
            fetch([self])
        first, rows = len(self.chunks), self.rows
        while rows > start:
            first -= 1
            rows -= len(self.chunks[first])
        tail: Array = joined([self.chunks[first][start - rows :], *self.chunks[first + 1 :]])
        return tail


def bytes_of(tensor: Tensor) -> Tensor:
    # `contiguous` would leave the stride of a single element as it is.
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def fetch(stages: Iterable[Stage]) -> None:
    """Brings all that these hold on devices to the host, in one transfer."""
    waiting = [stage for stage in stages if stage.on_device]
    if not waiting:
        return
    kinds: dict[Any, dict[int, Tensor]] = {}
    for chunk in (c for stage in waiting for c in stage.chunks if isinstance(c, Tensor)):
        kinds.setdefault((chunk.dtype, chunk.device), {})[id(chunk)] = chunk
    flat = [numpy_ready(torch.cat([c.reshape(-1) for c in k.values()])) for k in kinds.values()]
    buffer = torch.cat([part.to(flat[0].device).view(torch.uint8) for part in flat]).cpu().numpy()
    arrays, start = {}, 0
    for part, chunks in zip(flat, kinds.values(), strict=True):
        dtype = np.dtype(str(part.dtype).removeprefix("torch."))
        for key, chunk in chunks.items():
            end = start + chunk.numel() * dtype.itemsize
            arrays[key], start = buffer[start:end].copy().view(dtype).reshape(chunk.shape), end
    for stage in waiting:
        stage.chunks = [arrays[id(c)] if isinstance(c, Tensor) else c for c in stage.chunks]
        stage.on_device, stage._place, stage._loose = False, None, 0
