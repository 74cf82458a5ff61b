"""Reading a loss's graph: the factors and terms that it is made of, and all that it reaches."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from ..accumulators.stage import widest_float
from .events import Formula, Number, Reach, Term, build, is_plain, times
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
_ADDING = ("Add", "Sub", "Rsub", "Neg", "Stack")
#: What the node of a square root has saved.
_ROOTS = {"Sqrt": "result", "Pow": "self"}
_NEGATED = {("Neg", 0), ("Rsub", 0), ("Sub", 1)}
_MOST_TERMS = 32
_NEAR = 6  # Nodes between a mask and the loss.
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


class _Factor(NamedTuple):
    #: None if it is out of reach.
    number: Number
    divisor: Number = None
    is_scale: bool = False


def _follow(node: Any) -> tuple[list[_Factor], Any, Term]:
    """From a node down to a sum or a term: the factors on the way, the sum's node, and the term."""
    factors: list[_Factor] = []
    # The outermost reduction says what the term is. It extends over inner ones of its kind.
    term, is_mixed = Term(None), False
    while node is not None:
        note, kind, is_reduced = node.metadata.get(NOTE), kind_of(node), term.shape is not None
        inner = node.next_functions[0][0] if node.next_functions else None
        if type(note) is Term:
            if note.predictions is not None:  # The loop's own variable may keep the graph for long.
                node.metadata[NOTE] = note._replace(predictions=None, targets=None)
            if is_reduced:  # A mean by hand covers the ignored targets too.
                weight = note.weight if term.summed and not is_mixed else term.weight
                note = note._replace(summed=term.summed, weight=weight)
            elif isinstance(note.value, Tensor) and note.value._version:  # As by `loss += other`.
                note = note._replace(value=None)
            return factors, None, note._replace(divisor=term.divisor)
        if kind == "Stack" and is_reduced and term.weight == len(node.next_functions):
            return factors, node, Term(None, 1.0 if term.summed else 1 / term.weight)
        if kind in _ADDING and not is_reduced:
            return factors, node, term
        if kind in ("Mul", "Div"):
            if (inner := _scaled_input(node, kind)) is None:
                if kind == "Div" and not is_reduced:
                    return factors, None, _ratio(node)
                term = term._replace(is_product=kind == "Mul")
                break
            constant = _constant(node)
            if isinstance(constant, Tensor) and constant.numel() != 1:
                return factors, None, _masked(constant, term) if kind == "Mul" else _hidden(term)
            number = number_of(constant) if isinstance(constant, Tensor) else constant
            divisor = number if kind == "Div" else None
            if note is SCALED:
                factors.append(_Factor(number, is_scale=True))
            elif number is None or (is_plain(number) and not number):
                factors.append(_Factor(None, divisor))
            elif isinstance(number, Tensor) or number != 1:
                factors.append(_Factor(1 / number if kind == "Div" else number, divisor))
            elif term.divisor is None:
                term = term._replace(divisor=divisor)
        elif kind in ("MaskedFill", "Where") and is_reduced:
            inner = inner or node.next_functions[-1][0]
            if not term.summed and kind_of(inner) == "Mul":  # As for the NaNs of an empty mask.
                term, node = term._replace(is_product=True), inner
                continue
            mask = _saved(node, "condition" if kind == "Where" else "mask")
            keeps = mask is None or (kind == "Where" and inner is node.next_functions[0][0])
            return factors, None, _masked(mask if keeps else ~mask, term)
        elif kind == "Nansum" and not is_reduced and not node._input_metadata[0].shape:
            return factors, None, Term(None, None, True, divisor=term.divisor, varies=True)
        elif kind in ("Mean", "Sum"):
            if shape := tuple(node._saved_self_sym_sizes):
                is_mixed = is_mixed or (is_reduced and term.summed != (kind == "Sum"))
                if not is_mixed:
                    term = term._replace(summed=kind == "Sum", weight=math.prod(shape), shape=shape)
                elif term.summed and 0 in (getattr(node, "_saved_dim", None) or ()):
                    term = term._replace(divisor=shape[0])
        elif not is_reduced and _is_root(node, kind):
            return factors, None, _root(node, kind)
        elif kind not in PASSING and kind != "Neg":
            break
        node = inner
    if kind_of(node) in _ADDING:  # The items of several losses were added, and then reduced.
        called = [each for each in _terms(node) if each.call is not None]
        if len(called) == 1:
            term = called[0]._replace(
                summed=term.summed, weight=term.weight, shape=term.shape, is_product=True
            )
    # A divisor may hide in compiled code, and behind anything but a reduction.
    if isinstance(node, BackwardCFunction) or (term.shape is None and "Norm" not in kind_of(node)):
        term = term._replace(factor=None)
    return factors, None, term._replace(varies=is_picked(node))


def is_picked(node: Any) -> bool:
    """Whether a mask or an index has chosen the items, a few nodes below."""
    for _ in range(_NEAR):
        if node is None or kind_of(node) in ("Index", "MaskedSelect"):
            return node is not None
        node = node.next_functions[0][0] if node.next_functions else None
    return False


def _hidden(term: Term) -> Term:
    """The weights of a sum may hold its divisor, so its factor is not known."""
    return term._replace(factor=None, weight=None, is_product=True) if term.summed else term


def _masked(mask: Tensor | None, term: Term) -> Term:
    if term.shape is None:
        return Term(None, None)
    if mask is None:
        return _hidden(term)
    mask, term = mask.detach(), term._replace(is_product=True)
    if not term.summed:
        if mask.is_cpu and mask.is_floating_point() and abs(mask.mean().item() - 1) < 1e-6:
            kept = term.weight * mask.count_nonzero().item() / mask.numel()
            return term._replace(weight=kept)  # It was divided by its own mean.
        return term
    weight = number_of(mask.sum(dtype=widest_float(mask.device)))
    is_binary = mask.dtype is torch.bool or (mask.is_cpu and mask.equal(mask.square()))
    if mask.is_cpu and not is_binary:  # As weights that were divided by their sum.
        weight = mask.count_nonzero().item()
    return term._replace(factor=1.0 if is_binary else None, weight=weight, varies=is_binary)


def _is_root(node: Any, kind: str) -> bool:
    return kind == "Sqrt" or (type(node).__name__ == "PowBackward0" and node._saved_exponent == 0.5)


def _root(node: Any, kind: str) -> Term:
    saved, (term, *others) = _saved(node, _ROOTS[kind]), _terms(node.next_functions[0][0])
    if others or math.prod(node._input_metadata[0].shape) != 1:
        return Term(None, None)
    return term.root(
        None if saved is None else abs(number_of(saved)) ** (1 if kind == "Sqrt" else 0.5)
    )


def _ratio(node: Any) -> Term:
    """As for a Dice loss, whose batches weigh what their denominators do."""
    saved, (term, *others) = _saved(node, "other"), _terms(node.next_functions[0][0])
    if others or saved is None or saved.numel() != 1 or term.weight is None or term.is_root:
        return Term(None, None)
    divisor = number_of(saved) if term.summed else times(number_of(saved), term.weight)
    return Term(None, None, True, divisor=divisor, varies=True)


def _terms(node: Any) -> tuple[Term, ...]:
    terms: list[Term] = []
    open_: list[tuple[Any, list[_Factor]]] = [(node, [])]
    while open_ and len(terms) < _MOST_TERMS and len(open_) < _MOST_TERMS:
        node, above = open_.pop()
        factors, adding, term = _follow(node)
        if adding is None:
            for number, divisor, _ in above + factors:
                term = term.scaled(number, divisor)
            terms.append(term)
            continue
        for place, (inner, _) in reversed(list(enumerate(adding.next_functions))):
            own = (term.factor or 1) * (getattr(adding, "_saved_alpha", 1) if place else 1)
            own = -own if (kind_of(adding), place) in _NEGATED else own
            more = [] if own == 1 and term.divisor is None else [_Factor(own, term.divisor)]
            open_ += [(inner, above + factors + more)] * (inner is not None)
    return (*terms, *[Term(None, None)] * (bool(open_) or not terms))


def formula_of(loss: Tensor) -> Formula:
    """Read it before the backward pass, which frees the constants. It takes the predictions and
    targets out of the graph's notes.
    """
    value: Number = number_of(loss)
    factors, adding, term = _follow(loss.grad_fn)
    kept = [each for each in factors if not each.is_scale]
    for scale in (each.number for each in factors if each.is_scale):
        value = None if scale is None or value is None else value / scale
    terms = (term,) if adding is None else _terms(adding)
    if adding is not None and (term.factor != 1 or term.divisor is not None):
        terms = tuple(each.scaled(term.factor, term.divisor) for each in terms)
    numbers, divisors = tuple(each.number for each in kept), tuple(each.divisor for each in kept)
    return Formula(value, numbers, terms, len(kept) < len(factors), divisors)


def formula_sent(roots: Any, gradients: Any) -> Formula | None:
    """That of a backward pass with these arguments, if it sends one number."""
    loss: Any = roots[0] if isinstance(roots, (list, tuple)) and len(roots) == 1 else roots
    if gradients is not None or not isinstance(loss, Tensor) or loss.numel() != 1:
        return None
    if loss._python_dispatch:  # type: ignore[attr-defined]
        return None
    node: Any = loss.grad_fn
    if node is None or not loss.is_cpu or type(note := node.metadata.get(NOTE)) is not Term:
        return formula_of(loss)
    if note.predictions is not None:  # The usual case, in fewer calls.
        node.metadata[NOTE] = build(Term, (*note[:4], None, None, *note[6:]))
    return build(
        Formula, (loss.item() if note.value is None else note.value, (), (note,), False, ())
    )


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


def notes_in(roots: list[Tensor], key: str) -> set[Any]:
    """What the nodes of a whole graph have in their metadata under that key."""
    open_: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(open_)
    while open_:
        inner = {node for node, _ in open_.pop().next_functions if node is not None} - seen
        seen |= inner
        open_ += inner
    return {node.metadata[key] for node in seen if key in node.metadata}
