"""What the loop has told of the open batch so far."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .batch import snapshot


class Recording:
    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type[Recording], tuple[()]]:
        return Recording, ()  # A loss that has a graph cannot be copied.

    def clear(self, input: Any = None) -> None:
        self.input = input
        self.context: dict[str, Any] | None = None
        self._scalars: list[tuple[str, Tensor, Any]] = []

    def set_input(self, input: Any) -> None:
        self.input = input

    def set_context(self, context: dict[str, Any]) -> None:
        self.context = context

    def add(self, context: dict[str, Any]) -> None:
        """Scalars count as they are now, since a loop may go on to `loss /= 4`.

        On the CPU, noting the number is many times cheaper than a copy of the tensor.
        """
        if self.context is None:
            self.context = context
        elif repeated := self.context.keys() & context.keys():
            raise ValueError(
                f"record() got {', '.join(map(repr, sorted(repeated)))} twice for one batch. Give "
                "each value its own name, or pass update=False to close a micro-batch."
            )
        else:
            self.context |= context
        on_device = False
        for key, value in context.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                if value.is_cpu:
                    self._scalars.append((key, value, value.item()))
                else:
                    on_device = True
        if on_device:
            self.context |= snapshot(context)

    def finished(self) -> dict[str, Any] | None:
        """The context, with each scalar as it was when it was recorded."""
        if (context := self.context) is not None:
            for key, tensor, number in self._scalars:
                if tensor.item() != number:
                    context[key] = torch.full_like(tensor, number)
        return context
