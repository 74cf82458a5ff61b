"""Peak memory."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..hooks.observer import Observer


class Memory(Observer):
    """`peak_memory_bytes` of this process, and `peak_device_memory_bytes` of its tensors.

    The system and torch keep both peaks, so this does nothing until it is asked.
    """

    def __init__(self, *, name: str = "") -> None:
        super().__init__()
        self._prefix = f"{name}_" if name else ""

    def value(self) -> dict[str, Any]:
        if not hasattr(self, "observers") or not self.observers.clock.position:
            return {}
        peaks = {}
        if sys.platform != "win32":
            import resource

            unit = 1 if sys.platform == "darwin" else 1024
            peaks["peak_memory_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                peaks["peak_device_memory_bytes"] = backend.max_memory_allocated()
        return {self._prefix + key: peak for key, peak in peaks.items()}
