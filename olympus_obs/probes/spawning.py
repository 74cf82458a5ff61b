"""The probe on `torch.multiprocessing.spawn` and `start_processes`."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from .patching import Function, patch


def follow_spawning(undo: ExitStack, around: Function) -> None:
    """Until `undo` is closed, starting ranks is a call of `around(start_processes, ...)`."""
    for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        patch(undo, sys.modules[name], "start_processes", _probe, around)


def _probe(original: Function, around: Function) -> Function:
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return start_processes
