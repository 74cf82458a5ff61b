"""The probes of torch's loss functions, and the one way to weigh a call of one."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..accumulators.stage import widest_float
from .events import (
    CLASS_LOSSES,
    IGNORED,
    Detail,
    LossCall,
    LossCalled,
    ModuleCalled,
    Number,
    Sums,
    Term,
    build,
)
from .graph import NOTE, shape_before_flattening
from .nodes import number_of
from .patching import Function, patch
from .places import place
from .private import C
from .stream import LOCAL, Stream

_REDUCTIONS = ("none", "mean", "sum")
# Up to so many targets, a list costs less than any operator of torch's.
_FEW_TARGETS = 512
# Up to so many scores are kept, so that metrics can judge many batches at once.
_FEW_SCORES = 4096
_numbers = count()


class Kernel(NamedTuple):
    """The function just below one of `torch.nn.functional`'s losses, or else that loss itself.

    A probe down there also sees names that were imported earlier.
    """

    name: str
    owner: Any
    attribute: str
    #: The position of the argument that gives the reduction.
    reduction: int
    #: Whether it has one value for each row of its input, and not one for each item.
    by_row: bool = False


KERNELS = (
    Kernel("cross_entropy", C._nn, "cross_entropy_loss", 3),
    Kernel("nll_loss", C._nn, "nll_loss_nd", 3),
    Kernel("binary_cross_entropy", C._nn, "binary_cross_entropy", 3),
    Kernel("binary_cross_entropy_with_logits", torch, "binary_cross_entropy_with_logits", 4),
    Kernel("mse_loss", C._nn, "mse_loss", 2),
    Kernel("l1_loss", C._nn, "l1_loss", 2),
    Kernel("smooth_l1_loss", C._nn, "smooth_l1_loss", 2),
    Kernel("huber_loss", C._nn, "huber_loss", 2),
    Kernel("soft_margin_loss", C._nn, "soft_margin_loss", 2),
    Kernel("kl_div", torch, "kl_div", 2),
    Kernel("poisson_nll_loss", torch, "poisson_nll_loss", 5),
    Kernel("hinge_embedding_loss", torch, "hinge_embedding_loss", 3),
    Kernel("margin_ranking_loss", torch, "margin_ranking_loss", 4),
    Kernel("gaussian_nll_loss", F, "gaussian_nll_loss", 5),
    Kernel("multi_margin_loss", C._nn, "multi_margin_loss", 5, True),
    Kernel("multilabel_margin_loss", C._nn, "multilabel_margin_loss", 2, True),
    Kernel("multilabel_soft_margin_loss", F, "multilabel_soft_margin_loss", 5, True),
    Kernel("cosine_embedding_loss", torch, "cosine_embedding_loss", 4, True),
    Kernel("triplet_margin_loss", torch, "triplet_margin_loss", 7, True),
    Kernel("triplet_margin_with_distance_loss", F, "triplet_margin_with_distance_loss", 6, True),
    Kernel("ctc_loss", torch, "ctc_loss", 5, True),
)


def weigh(kernel: Kernel, args: tuple[Any, ...]) -> tuple[LossCall, Tensor | None]:
    """The call; and if its targets are classes, those, with `IGNORED` for any that do not count."""
    name, shape, reduction = kernel.name, args[0].shape, args[kernel.reduction]
    reduction = reduction if type(reduction) is str else _REDUCTIONS[reduction]
    rows, weight = shape[0] if shape else 1, shape.numel()
    if name not in CLASS_LOSSES:
        if name == "ctc_loss":
            rows = weight = shape[1] if len(shape) == 3 else 1
        elif kernel.by_row or (name == "kl_div" and reduction == "sum"):  # As for "batchmean".
            weight = rows = rows if len(shape) > 1 else 1
        return build(
            LossCall, (next(_numbers), name, reduction, rows, weight, rows, 0, IGNORED, 0)
        ), None
    _, targets, class_weights, _, ignored = args[:5]
    classes = shape[1] if len(shape) > 1 else shape[0]
    weight = number = items = weight // (classes or 1)
    if not targets.ndim < len(shape) > 1:
        return LossCall(next(_numbers), name, reduction, rows, weight, number), None
    is_short = targets.is_cpu and targets.ndim == 1 and rows <= _FEW_TARGETS
    if class_weights is not None or not is_short or ignored in targets.tolist():
        counted = targets != ignored
        weight = number = number_of(counted.count_nonzero())
        if class_weights is not None:
            weights = class_weights.detach()[targets.long().where(counted, 0)]
            weight = number_of((weights * counted).sum())
        if ignored != IGNORED:
            targets = targets.long().where(counted, IGNORED)
    fields = next(_numbers), name, reduction, rows, weight, number, classes, ignored, items
    return build(LossCall, fields), targets


def sums_of(call: LossCall, result: Tensor, scores: Tensor, targets: Tensor | None) -> Sums:
    total: Number = result.detach().sum(dtype=widest_float(result.device))
    total, weight = number_of(total), call.weight
    if call.reduction == "mean":  # The mean of no targets is NaN.
        is_known = not isinstance(weight, Tensor)
        total = (total * weight if weight else 0.0) if is_known else _times(total, weight)
    if targets is None:
        return Sums(total, weight)
    hits = number_of((scores.detach().argmax(1) == targets).count_nonzero())
    return Sums(total, weight, hits, call.count)


def items_trained_on(losses: Tensor) -> list[Tensor]:
    """For an unreduced loss: a list to which a backward pass adds the items that no mask hid."""
    found: list[Tensor] = []
    if losses.requires_grad:
        solved = losses.detach() == 0  # A focal loss gives these no gradient either.
        losses.register_hook(lambda gradient: found.append((gradient != 0) | solved))
    return found


def _times(mean: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight != 0, mean * weight, 0)


@torch.no_grad()
def _by_sample(
    kernel: Kernel, original: Function, args: tuple[Any, ...], targets: Tensor | None, samples: int
) -> Tensor | None:
    """The sums of each sample, if the input's rows can be told to be the samples'."""
    if kernel.owner is F or kernel.name in ("ctc_loss", "kl_div") or len(args[0]) % samples:
        return None
    each = original(*args[: kernel.reduction], 0, *args[kernel.reduction + 1 :])
    columns = [each, torch.ones_like(each), torch.zeros_like(each), torch.zeros_like(each)]
    if targets is not None:
        counted = targets != IGNORED
        weights = counted if args[2] is None else args[2][targets.where(counted, 0)] * counted
        columns[1:] = weights, args[0].argmax(1) == targets, counted
    dtype = widest_float(each.device)
    return torch.stack([column.reshape(samples, -1).sum(1, dtype=dtype) for column in columns], 1)


def term_of_call(
    call: LossCall, scores: Tensor, targets: Tensor | None, result: Tensor, detail: Detail
) -> Term:
    summed = call.reduction == "sum"
    value = None if result.ndim else result.item() if result.is_cpu else result.detach()
    rest = value, None, None, False, False, None, ()
    if targets is None or detail < Detail.LABELS:
        return build(Term, (call, 1.0, summed, call.weight, None, None, False, call.rows, *rest))
    # A loop may overwrite its scores and targets, and a few scores may be a view of very many.
    if scores.is_cpu and scores.numel() <= _FEW_SCORES:
        predictions = scores.data.clone()
    elif detail == Detail.SCORES:
        predictions = scores.data if scores.is_cpu else scores.data.clone()
    else:
        predictions = scores.data.argmax(1)
    is_linear = type(scores.grad_fn).__name__ == "AddmmBackward0"
    shape = () if is_linear else shape_before_flattening(scores)
    has_tokens, samples = scores.ndim == 3 or len(shape) == 3, 0 if shape else call.rows
    targets = targets.clone() if targets.dtype is torch.long else targets.long()
    fields = call, 1.0, summed, call.weight, predictions, targets, has_tokens, samples
    return build(Term, fields + rest)


def _called(
    stream: Stream, kernel: Kernel, original: Function, args: tuple[Any, ...], result: Tensor
) -> LossCalled | None:
    scores, attention = args[0], stream.attention
    node: Any = result.grad_fn
    # Gradients are also off while an `autograd.Function` runs, as a reentrant checkpoint is.
    in_function = not C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if in_function or scores._python_dispatch:
        return None
    if stream.unstepped is not None:
        stream.unstepped()
    call, targets = weigh(kernel, args)
    witness, weak = stream.witness, ref(scores)
    in_eval_mode = witness is not None and not getattr(witness.module(), "training", True)
    if node is not None:
        node.metadata[NOTE], stream.graph_input = (
            term_of_call(call, scores, targets, result, attention.detail),
            weak,
        )
        if not (attention.evaluating or in_eval_mode):
            unused = False, False, False, None, None, None
            tensors = weak, ref(args[1]), ref(result)
            is_weighted = attention.closely and _is_weighted(kernel, args)
            return build(
                LossCalled, (call, stream.timer(), True, *unused, *tensors, is_weighted, None)
            )
    earlier = None if node is not None or stream.graph_input is None else stream.graph_input()
    samples = attention.samples
    return LossCalled(
        call,
        stream.timer(),
        node is not None,
        in_eval_mode,
        earlier is not None,
        earlier is not None and earlier.data_ptr() == scores.data_ptr(),
        sums_of(call, result, scores, targets),
        place(),
        _by_sample(kernel, original, args, targets, samples) if samples else None,
        weak,
        ref(args[1]),
        ref(result),
        _is_weighted(kernel, args),
        witness.swapped() if witness is not None and ModuleCalled in stream.handlers else None,
    )


def _is_weighted(kernel: Kernel, args: tuple[Any, ...]) -> bool:
    smooths = kernel.name == "cross_entropy" and any(args[5:])
    return smooths or not {Tensor, torch.nn.Parameter}.isdisjoint(map(type, args[2:]))


def _probe_kernel(original: Function, kernel: Kernel) -> Function:
    def loss(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_dynamo_compiling() and (stream := LOCAL.stream).handlers:
            attention = stream.attention
            wanted = attention.detail or attention.closely or attention.evaluating
            if (wanted or not result.requires_grad) and len(args) > kernel.reduction:
                is_noted = stream.routine and stream.routine.scored(kernel, args, result)
                if not is_noted:
                    stream.emit(_called, stream, kernel, original, args, result)
        return result

    return loss


def _probe_function(original: Function, kernel: Kernel) -> Function:
    """For a loss that is written in Python, and may call others."""
    signature = inspect.signature(original)

    def called(stream: Stream, args: Any, kwargs: Any, result: Tensor) -> LossCalled | None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return _called(stream, kernel, original, tuple(bound.arguments.values()), result)

    def loss(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (stream := LOCAL.stream).handlers:
            return original(*args, **kwargs)
        busy, stream.busy = stream.busy, True
        try:
            result = original(*args, **kwargs)
        finally:
            stream.busy = busy
        stream.emit(called, stream, args, kwargs, result)
        return result

    return loss


def install(undo: ExitStack) -> None:
    for kernel in KERNELS:
        make = _probe_function if kernel.owner is F else _probe_kernel
        patch(undo, kernel.owner, kernel.attribute, make, kernel)
