"""Reading a loss's graph: the factors and terms that it is made of, and all that it reaches."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any
from weakref import ref

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from ..accumulators.stage import widest_float
from .events import Formula, Number, Reach, Term, build
from .patching import Function, patch
from .private import C
from .stream import LOCAL

#: The key of our note in a node's metadata: the `Term` that a loss function gave, or `SCALED`.
NOTE = "olympus_obs"
SCALED = "scaled by a GradScaler"
#: Nodes that pass values on as they are.
PASSING: tuple[str, ...] = (
    "View",
    "UnsafeView",
    "ReshapeAlias",
    "Squeeze",
    "Unsqueeze",
    "Clone",
    "ToCopy",
)
PASSING += ("Alias",)
#: Nodes whose inputs are the terms of a sum.
_ADDING = ("Add", "Sub", "Neg", "Stack")
_MOST_TERMS = 32
_SHOWS_HOOKS = hasattr(C._autograd.SavedTensor, "unpack_hook")


def number_of(tensor: Tensor) -> Number:
    """A Python number on the CPU. Elsewhere a copy, so that nothing waits for the device."""
    if tensor.is_cpu:
        return tensor.item()
    return tensor.detach().reshape(()).to(widest_float(tensor.device), copy=True)


def kind_of(node: Any) -> str:
    """Such as "Softmax" for a `SoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def shape_before_flattening(scores: Tensor) -> tuple[int, ...]:
    """Empty unless the rows of `scores` were made from several axes."""
    node = scores.grad_fn
    while type(node).__name__.partition("Backward")[0] in (*PASSING, "LogSoftmax"):
        shape = tuple(getattr(node, "_saved_self_sym_sizes", ()))
        if len(shape) > 2 and shape[0] != len(scores) == math.prod(shape[:-1]):
            return shape
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    return ()


def _scaled_input(node: Any, kind: str) -> Any:
    """What a node multiplies or divides by something that has no gradient."""
    first, second, *_ = (*(inner for inner, _ in node.next_functions), None)
    if first is None:
        return second if kind == "Mul" else None
    return first if second is None else None


def _constant(node: Any) -> Any:
    """That something. None if reading it could do harm."""
    return _saved(node, "self" if node.next_functions[0][0] is None else "other")


def _saved(node: Any, side: str) -> Any:
    raw = getattr(node, f"_raw_saved_{side}", None)
    # Under activation checkpointing, unpacking a saved tensor runs the forward pass again.
    if raw is not None and _is_packed(node, raw):
        return None
    try:
        return getattr(node, f"_saved_{side}", None)
    except RuntimeError:  # The graph is spent.
        return None


def _is_packed(node: Any, raw: Any) -> bool:
    if _SHOWS_HOOKS:
        return raw.unpack_hook is not None
    return bool(node._sequence_nr() < LOCAL.stream.packed_until)


def _probe_hooks_end(original: Function) -> Function:
    def __exit__(self: Any, *args: Any) -> Any:
        if not is_dynamo_compiling():
            LOCAL.stream.packed_until = C._autograd._get_sequence_nr()
        return original(self, *args)

    return __exit__


def install(undo: ExitStack) -> None:
    """Torch 2.6 does not show a saved tensor's hooks, so only newer nodes are known to lack any."""
    if not _SHOWS_HOOKS:
        patch(undo, saved_tensors_hooks, "__exit__", _probe_hooks_end)


def _follow(node: Any) -> tuple[list[Number], Any, Term]:
    """From a node down to a sum or a term: the factors on the way, the sum's node, and the term.

    A factor of a `GradScaler` comes in a tuple.
    """
    factors: list[Number] = []
    # The outermost reduction says what the term is. It extends over inner ones of its kind.
    summed, items, is_mixed = False, None, False
    while node is not None:
        note, kind = node.metadata.get(NOTE), kind_of(node)
        if type(note) is Term:
            if note.predictions is not None:  # The loop's own variable may keep the graph for long.
                node.metadata[NOTE] = note._replace(predictions=None, targets=None)
            if items is not None:  # A mean by hand covers the ignored targets too.
                weight = note.weight if summed and not is_mixed else items
                note = note._replace(summed=summed, weight=weight)
            return factors, None, note
        if kind in _ADDING:
            return factors, node, Term(None, 1.0, summed, items)
        if kind in ("Mul", "Div"):
            if (inner := _scaled_input(node, kind)) is None:
                break
            constant = _constant(node)
            if isinstance(constant, Tensor) and constant.numel() != 1:
                return factors, None, _masked(constant, kind, summed, items)
            number = number_of(constant) if isinstance(constant, Tensor) else constant
            if note is SCALED:
                factors.append((number,))
            elif number is None or (isinstance(number, int | float) and not number):
                factors.append(None)
            elif isinstance(number, Tensor) or number != 1:
                factors.append(1 / number if kind == "Div" else number)
        elif kind in ("MaskedFill", "Where") and items is not None:
            mask = _saved(node, "condition" if kind == "Where" else "mask")
            keeps = kind == "Where" and node.next_functions[0][0] is not None
            return (
                factors,
                None,
                _masked(mask if keeps or mask is None else ~mask, "Mul", summed, items),
            )
        elif kind in ("Mean", "Sum") or kind in PASSING:
            inner = node.next_functions[0][0]
            if kind not in PASSING and (shape := node._saved_self_sym_sizes):
                is_mixed = is_mixed or (items is not None and summed != (kind == "Sum"))
                if not is_mixed:
                    summed, items = kind == "Sum", math.prod(shape)
        else:
            break
        node = inner
    # A divisor may hide in compiled code, and behind anything but a reduction.
    hides = isinstance(node, BackwardCFunction) or (items is None and "Norm" not in kind_of(node))
    picked = kind_of(node) in ("Index", "MaskedSelect")
    return factors, None, Term(None, None if hides else 1.0, summed, items if picked else None)


def _masked(mask: Tensor | None, kind: str, summed: bool, items: int | None) -> Term:
    if not summed:
        return Term(None, 1.0, False, items)
    total = None
    if kind == "Mul" and mask is not None:
        total = number_of(mask.detach().sum(dtype=widest_float(mask.device)))
    # The weights of a sum may hold its divisor, so its factor is not known.
    return Term(None, None, True, total)


def _terms(node: Any) -> tuple[Term, ...]:
    terms: list[Term] = []
    open_: list[tuple[Any, float | None]] = [(node, 1.0)]
    while open_ and len(terms) < _MOST_TERMS and len(open_) < _MOST_TERMS:
        node, factor = open_.pop()
        factors, adding, term = _follow(node)
        for each in (*factors, term.factor):
            factor = factor * each if factor and isinstance(each, int | float) else None
        if adding is None:
            terms.append(term._replace(factor=factor))
        else:
            open_ += [(inner, factor) for inner, _ in adding.next_functions[::-1] if inner]
    return (*terms, *[Term(None, None)] * bool(open_))


def formula_of(loss: Tensor) -> Formula:
    """Read it before the backward pass, which frees the constants. It takes the predictions and
    targets out of the graph's notes.
    """
    value: Number = number_of(loss)
    factors, adding, term = _follow(loss.grad_fn)
    scales = [each[0] for each in factors if type(each) is tuple]
    for scale in scales:
        value = None if scale is None or value is None else value / scale
    kept = tuple(each for each in factors if type(each) is not tuple)
    return Formula(value, kept, (term,) if adding is None else _terms(adding), bool(scales))


def formula_sent(roots: Any, gradients: Any) -> Formula | None:
    """That of a backward pass with these arguments, if it sends one number."""
    loss: Any = roots[0] if isinstance(roots, list | tuple) and len(roots) == 1 else roots
    if gradients is not None or not isinstance(loss, Tensor) or loss.numel() != 1:
        return None
    if loss._python_dispatch:  # type: ignore[attr-defined]
        return None
    node: Any = loss.grad_fn
    if node is None or not loss.is_cpu or type(note := node.metadata.get(NOTE)) is not Term:
        return formula_of(loss)
    if note.predictions is not None:  # The usual case, in fewer calls.
        node.metadata[NOTE] = build(Term, (*note[:4], None, None, *note[6:]))
    return build(Formula, (loss.item(), (), (note,), False))


def reach_of(roots: list[Any]) -> Reach:
    """It walks the whole graph, so it is not for every step."""
    leaves, calls, open_, seen = {}, [], list(roots), set(roots)
    while open_:
        node = open_.pop()
        if type(node).__name__ == "AccumulateGrad":
            leaves[id(node.variable)] = ref(node.variable)
        elif type(note := node.metadata.get(NOTE)) is Term and note.call is not None:
            calls.append(note.call)
        for inner, _ in node.next_functions:
            if inner is not None and inner not in seen:
                seen.add(inner)
                open_.append(inner)
    return Reach(leaves, tuple(calls))
