"""Peak memory."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..observers.observer import Observer
from .options import checked_type


class Memory(Observer):
    """`peak_memory_bytes` of this process, and `peak_device_memory_bytes` of its tensors.

    The system and torch keep both peaks, so this does nothing until it is asked. If the process
    uses several devices, each also has its own: `peak_device_0_memory_bytes` and so on.

    Args:
        name: A prefix for the names of the values.

    Example:
        obs = oo.ObserverList(oo.Memory())
    """

    def __init__(self, *, name: str = "") -> None:
        super().__init__()
        checked_type("Memory", "name", name, str, optional=True)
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
                peaks |= _device_peaks(backend)
        return {self._prefix + key: peak for key, peak in peaks.items()}


def _device_peaks(backend: Any) -> dict[str, int]:
    """The one without a number is the highest, since that device is the first to run out."""
    each = [backend.max_memory_allocated(index) for index in range(backend.device_count())]
    used = {f"peak_device_{index}_memory_bytes": peak for index, peak in enumerate(each) if peak}
    return {"peak_device_memory_bytes": max(each, default=0)} | (used if len(used) > 1 else {})
