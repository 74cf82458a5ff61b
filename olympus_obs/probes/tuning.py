"""The probes of gradient clipping, and of the scheduler that watches for a plateau."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any
from weakref import ref

from torch.compiler import is_dynamo_compiling
from torch.nn.utils import clip_grad
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .events import GradientsClipped, PlateauStepped
from .patching import Function, patch
from .stream import LOCAL


def _clipped(parameters: Any, limit: Any) -> GradientsClipped | None:
    if isinstance(parameters, list) and isinstance(limit, int | float):
        return GradientsClipped(frozenset(map(id, parameters)), limit)
    return None


def _probe_by_norm(original: Function) -> Function:
    def clip(parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and GradientsClipped in LOCAL.stream.handlers:
            LOCAL.stream.emit(_clipped, parameters, max_norm)
        return original(parameters, max_norm, *args, **kwargs)

    return clip


def _probe_by_value(original: Function) -> Function:
    def group(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and GradientsClipped in LOCAL.stream.handlers:
            caller = sys._getframe(1)
            if caller.f_code.co_name == "clip_grad_value_":
                # A generator of parameters is spent by now. With no ids, it stands for all.
                given, limit = caller.f_locals["parameters"], caller.f_locals["clip_value"]
                LOCAL.stream.emit(_clipped, given if isinstance(given, list) else [], limit)
        return original(*args, **kwargs)

    return group


def install_clipping(undo: ExitStack) -> None:
    """The probes are below the public functions, so they also see names imported earlier."""
    patch(undo, clip_grad, "_clip_grads_with_norm_", _probe_by_norm)
    patch(undo, clip_grad, "_group_tensors_by_device_and_dtype", _probe_by_value)


def _probe_plateau(original: Function) -> Function:
    def _is_better(self: Any, value: Any, best: Any) -> Any:
        if not is_dynamo_compiling() and PlateauStepped in LOCAL.stream.handlers:
            LOCAL.stream.emit(PlateauStepped, ref(self), value)
        return original(self, value, best)

    return _is_better


def install_plateau(undo: ExitStack) -> None:
    name = "_is_better" if hasattr(ReduceLROnPlateau, "_is_better") else "is_better"
    patch(undo, ReduceLROnPlateau, name, _probe_plateau)
