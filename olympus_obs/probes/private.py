"""The private names of torch that several probes rely on."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

C: Any = torch._C
_eval_frame = C._dynamo.eval_frame

#: Takes torch.compile's callback for frames, and returns the one before. None switches it off.
swap_compiler: Callable[[Any], Any] = _eval_frame.set_eval_frame

#: Each is true while torch traces or transforms, so that tensors are no ordinary values.
is_tracing: Callable[[], bool] = C._is_tracing
is_transforming: Callable[[], bool] = C._are_functorch_transforms_active
dispatch_modes: Callable[[], int] = C._len_torch_dispatch_stack
#: It is -1 outside a backward pass.
graph_task: Callable[[], int] = C._current_graph_task_id
CUDA = vars(torch.cuda)

BATCH_NORM: Any = torch.nn.modules.batchnorm._BatchNorm
NORM: Any = torch.nn.modules.batchnorm._NormBase
DROPOUT: Any = torch.nn.modules.dropout._DropoutNd


def never_compile(*functions: Callable[..., Any]) -> None:
    """Keeps torch.compile from taking a call of one of `functions` for one more frame."""
    for function in functions:
        if hasattr(_eval_frame, "set_code_exec_strategy"):
            action = _eval_frame._FrameAction
            strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
            _eval_frame.set_code_exec_strategy(function.__code__, strategy)
        else:
            _eval_frame.skip_code(function.__code__)


@functools.lru_cache(256)
def memory(size: int) -> Callable[[int], Any]:
    """`memory(size)(address).raw` copies so many bytes of a contiguous CPU tensor that is alive.

    Right after a training step that takes a quarter of the time of `numpy()` or `clone()`.
    """
    return (ctypes.c_char * size).from_address


never_compile(memory.__wrapped__)


def has_compiled() -> bool:
    """Whether `torch.compile` has been called in this process."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return module is not None and module.TorchPatcher.patch.cache_info().currsize > 0


def script_as(probe: Any, original: Callable[..., Any]) -> None:
    """Makes torch.jit.script take `probe` for what it stands for."""
    builtins: Any = torch.jit._builtins
    if operator := builtins._find_builtin(original):
        builtins._register_builtin(probe, operator)
    else:
        probe.__prepare_scriptable__ = lambda: original


def is_local(tensor: Tensor) -> bool:
    """False for a `DTensor` and its like, on which a reading of ours could wait for other ranks."""
    return not tensor._python_dispatch  # type: ignore[attr-defined]


def allows_uneven_ranks(module: Any) -> bool:
    """Whether a `DistributedDataParallel` is inside `Join`."""
    return bool(getattr(vars(module).get("_join_config"), "enable", False))


def had_scheduler(optimizer: Any) -> bool:
    """A scheduler leaves this mark on its optimizer, even if the scheduler itself is gone."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def has_unscaled(scaler: Any) -> bool:
    """Whether a `GradScaler` has unscaled any gradients since its last `update`."""
    return any(each["stage"].name != "READY" for each in scaler._per_optimizer_states.values())
