"""What observers share about a batch, worked out once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..state.clock import Clock
from ..stats.accumulator import Number


class Blank(dict[str, Any]):
    """The context of a wrapper's body that recorded no results."""


class Leftover(dict[str, Any]):
    """What a step's body recorded after its last micro-batch, such as the gradient's norm.

    It has no samples of its own, and weighs what those micro-batches did.
    """

    weight = 0


class BadBatch(Exception):
    """What is wrong with a batch, worded to follow the name of the observer that found it."""

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.kind = kind

    def blaming(self, owner: str) -> Exception:
        return self.kind(f"{owner} {self}")


class Batch:
    """A list has one, filled while the after-batch hooks run and empty otherwise."""

    __slots__ = ("clock", "context", "input", "labels", "shared", "size", "targets", "tokens")

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.input: Any = None
        self.context: Any = None
        self.targets: Any = None
        #: For results that several observers need: the usual arg-max, and a dict of others.
        self.labels: Any = None
        self.shared: dict[Any, Any] | None = None
        self.size = 0
        self.tokens: Number | None = None

    def fill(self, input: Any, context: Any) -> None:
        self.input, self.context = input, context
        self.targets, self.size, self.tokens, _ = describe(input, context)

    def open(
        self, input: Any, context: Any, targets: Any, size: int, tokens: Number | None
    ) -> None:
        self.input, self.context, self.targets = input, context, targets
        self.size, self.tokens = size, tokens

    def close(self) -> None:
        self.input = self.context = self.targets = self.labels = self.shared = None

    def sharing(self) -> dict[Any, Any]:
        if self.shared is None:
            self.shared = {}
        return self.shared

    def item(self, key: str) -> Any:
        """`context[key]`; for `"targets"`, with its default."""
        found = self.targets if key == "targets" else self.context.get(key)
        if found is None:
            keys = ", ".join(map(str, self.context)) or "nothing"
            also = ", or an input of the form (x, targets)" if key == "targets" else ""
            raise BadBatch(
                f"needs {key!r} in the context, which has {keys}. Pass it to end_batch() or "
                f"record({key}=...){also}.",
                KeyError,
            )
        return found

    def number(self, key: str) -> Number:
        value = self.context.get(key)
        if type(value) is torch.Tensor and value.is_cpu and not value.ndim:
            return value.item()
        return as_number(key, self.item(key))

    def weight_of(self, key: str) -> Number:
        """What the batch counts for in a mean of `context[key]`."""
        if type(self.context) is Leftover:
            return self.context.weight
        return self.tokens if key == "loss" and self.tokens is not None else self.size


def default_targets(input: Any) -> Any:
    return input[1] if isinstance(input, (tuple, list)) and len(input) > 1 else None


def describe(input: Any, context: Any) -> tuple[Any, int, Number | None, bool]:
    """A batch's targets, size and tokens, and whether it stepped the optimizer."""
    try:
        get = ({} if context is None else context).get
    except AttributeError:
        raise TypeError(
            f"The context must be a mapping, such as {{'loss': loss}}, "
            f"not a {type(context).__name__}."
        ) from None
    targets, size, tokens = get("targets"), get("batch_size"), get("tokens")
    if targets is None:
        targets = default_targets(input)
    if size is not None:
        size = int(_count("batch_size", size))
    elif type(targets) is torch.Tensor and (shape := targets.shape):
        size = shape[0]
    else:
        size = _default_size(targets, input, context)
    return (
        targets,
        size,
        tokens if tokens is None else _count("tokens", tokens),
        get("update", True),
    )


def as_number(key: str, value: Any) -> Number:
    """A Python number; or, so that nothing waits for a device, a tensor of no dimensions."""
    if isinstance(value, int | float):
        return value if type(value) is int else float(value)
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        raise BadBatch(f"needs {key!r} to be a number, not a {type(value).__name__}.", TypeError)
    if any(length != 1 for length in value.shape):
        raise BadBatch(
            f"needs {key!r} to be a scalar, but it has shape {tuple(value.shape)}. "
            "Reduce it first, with .mean() for example."
        )
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().reshape(()) if value.ndim else value.detach()
    return as_number(key, value.item())


def _count(key: str, value: Any) -> Number:
    if type(value) is int and value >= 0:
        return value
    try:
        count = as_number(key, value)
    except BadBatch as error:
        raise error.blaming("ObserverList") from None
    if not isinstance(count, torch.Tensor) and not count >= 0:
        raise ValueError(f"ObserverList needs {key!r} to be 0 or more, not {count}.")
    return count


def _default_size(targets: Any, input: Any, context: Any) -> int:
    if input is None and targets is None:
        return 0 if type(context) in (Blank, Leftover) else 1
    if not isinstance(targets, list | tuple):
        return _leading_size((targets, input), 1)
    # Several targets come as a tensor each, as long as the input. Else there is an item a sample.
    sizes = {t.shape[:1] for t in targets if isinstance(t, torch.Tensor)}
    if len(sizes) == 1 and (size := sizes.pop()) and _leading_size(input, size[0]) == size[0]:
        return size[0]
    return len(targets)


def _leading_size(value: Any, default: int) -> int:
    return next((array.shape[0] for array in arrays_in(value) if array.ndim), default)


def arrays_in(value: Any) -> Iterator[Any]:
    """The tensors and NumPy arrays in nested tuples, lists and mappings."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(item)


def accelerator_of(value: Any) -> torch.device | None:
    tensors = (array for array in arrays_in(value) if isinstance(array, torch.Tensor))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
