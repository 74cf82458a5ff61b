"""Every private name of torch that the taps rely on.

A tap whose name a version of torch lacks is left out, and the run says what it lost by that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import dataloader

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame


class LossKernel(NamedTuple):
    """The function just below one of `torch.nn.functional`'s losses.

    A tap there also sees names that were imported earlier, and torch.compile never looks at it.
    """

    name: str
    owner: Any
    attribute: str
    #: The position of the argument that gives the reduction.
    reduction: int


LOSS_KERNELS = (
    LossKernel("cross_entropy", _C._nn, "cross_entropy_loss", 3),
    LossKernel("nll_loss", _C._nn, "nll_loss_nd", 3),
    LossKernel("binary_cross_entropy", _C._nn, "binary_cross_entropy", 3),
    LossKernel("binary_cross_entropy_with_logits", torch, "binary_cross_entropy_with_logits", 4),
    LossKernel("mse_loss", _C._nn, "mse_loss", 2),
    LossKernel("l1_loss", _C._nn, "l1_loss", 2),
    LossKernel("smooth_l1_loss", _C._nn, "smooth_l1_loss", 2),
    LossKernel("huber_loss", _C._nn, "huber_loss", 2),
    LossKernel("soft_margin_loss", _C._nn, "soft_margin_loss", 2),
    LossKernel("multi_margin_loss", _C._nn, "multi_margin_loss", 5),
    LossKernel("multilabel_margin_loss", _C._nn, "multilabel_margin_loss", 2),
    LossKernel("kl_div", torch, "kl_div", 2),
    LossKernel("poisson_nll_loss", torch, "poisson_nll_loss", 5),
    LossKernel("hinge_embedding_loss", torch, "hinge_embedding_loss", 3),
    LossKernel("margin_ranking_loss", torch, "margin_ranking_loss", 4),
    LossKernel("cosine_embedding_loss", torch, "cosine_embedding_loss", 4),
    LossKernel("triplet_margin_loss", torch, "triplet_margin_loss", 7),
)
REDUCTIONS = ("none", "mean", "sum")

#: Each takes the input, the probability and whether it is training.
DROPOUT_KERNELS = tuple(
    (torch._VF, f"{kind}dropout{in_place}")
    for kind in ("", "feature_", "alpha_")
    for in_place in ("", "_")
)

LOADER_ITERATOR = getattr(dataloader, "_BaseDataLoaderIter", None)
NEXT_INDICES = "_next_index"

BATCH_NORM: Any = torch.nn.modules.batchnorm._BatchNorm
DROPOUT: Any = torch.nn.modules.dropout._DropoutNd

#: Takes torch.compile's callback for frames, and returns the one before. None switches it off.
swap_compiler: Callable[[Any], Any] = _eval_frame.set_eval_frame


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile from taking a call of `function` for one more frame to compile."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)


def script_as(tap: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Makes torch.jit.script take `tap` for the operator that it stands for."""
    builtins: Any = torch.jit._builtins
    if operator := builtins._find_builtin(original):
        builtins._register_builtin(tap, operator)


def is_recording() -> bool:
    """Whether torch is tracing or transforming, so that tensors are no ordinary values."""
    return bool(
        _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def in_custom_forward() -> bool:
    """Whether gradients are off only because an `autograd.Function`, as a checkpoint is, runs."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_local(tensor: Tensor) -> bool:
    """False for a `DTensor` and its like, on which a reading of ours could wait for other ranks."""
    return not tensor._python_dispatch  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int:
    """It counts the changes in place, and reading it never waits for a device."""
    return int(tensor._version)


def constant_of(node: Any) -> Tensor | float | None:
    """What a node of the graph multiplies or divides by. None if reading it could do harm."""
    side = "self" if node.next_functions[0][0] is None else "other"
    raw = getattr(node, f"_raw_saved_{side}", None)
    # Under activation checkpointing, unpacking a tensor would run the forward pass again.
    if getattr(raw, "unpack_hook", None) is not None:
        return None
    try:
        constant: Tensor | float | None = getattr(node, f"_saved_{side}", None)
    except RuntimeError:  # The graph is spent, which the backward pass is about to report.
        return None
    return constant


def shape_before(node: Any) -> tuple[int, ...]:
    """The shape of what a view's node was given."""
    return tuple(getattr(node, "_saved_self_sym_sizes", ()))


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def steps_under_way() -> int:
    """How many calls of an optimizer's `step` are on this thread's stack."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        count += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return count


def had_scheduler(optimizer: Any) -> bool:
    """A scheduler leaves this mark on its optimizer, even if the scheduler itself is gone."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def allows_uneven_ranks(module: Any) -> bool:
    """Whether a `DistributedDataParallel` is inside `Join`."""
    return bool(getattr(getattr(module, "_join_config", None), "enable", False))
