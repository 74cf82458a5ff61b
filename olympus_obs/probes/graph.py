"""Reading a loss's graph: the factors and terms that it is made of, and all that it reaches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..accumulators.stage import widest_float
from .compiled import compiled_terms
from .datasets import row_hashes
from .events import FUNCTIONS, Formula, Number, Reach, Term, applied, build, is_plain
from .nodes import PASSING, input_of, kind_of, number_of, operator_name, output_of, saved

#: The key of our note in a node's metadata: the `Term` that a loss function gave, or `SCALED`.
NOTE = "olympus_obs"
SCALED = "scaled by a GradScaler"
#: Nodes whose inputs are the terms of a sum.
_ADDING = ("Add", "Sub", "Rsub", "Neg", "Stack")
#: The arguments of functions whose nodes save only their results.
_INVERSES: dict[str, Any] = {
    "sqrt": torch.square,
    "exp": torch.log,
    "expm1": torch.log1p,
    "reciprocal": torch.reciprocal,
    "rsqrt": lambda result: result**-2,
    "tanh": torch.atanh,
    "sigmoid": torch.logit,
}
#: Products that may sum items up under a mask, each with the name of its second argument.
_INNER = {"Dot": "tensor", "Mm": "mat2", "Bmm": "mat2"}
_NEGATED = {("Neg", 0), ("Rsub", 0), ("Sub", 1)}
#: Layers that a model may begin with, and the place and the name of their input.
_INPUTS = {"Addmm": (1, "mat1"), "Mm": (0, "self"), "Convolution": (0, "input")}
_MOST_TERMS, _MOST_ROWS = 32, 1024
_NEAR = 6  # Nodes between a mask and the loss.


def shape_before_flattening(scores: Tensor) -> tuple[int, ...]:
    """Empty unless the rows of `scores` were made from several axes."""
    node = scores.grad_fn
    while type(node).__name__.partition("Backward")[0] in (*PASSING, "LogSoftmax"):
        shape = tuple(getattr(node, "_saved_self_sym_sizes", ()))
        if len(shape) > 2 and shape[0] != len(scores) == math.prod(shape[:-1]):
            return shape
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    return ()


def _scaled_input(node: Any, kind: str, is_scalar: bool) -> int | None:
    """The place of the input that a node multiplies or divides by something that holds no mean:
    a constant, or for a scalar also a weight of its own that is learned.
    """
    inputs = [inner for inner, _ in node.next_functions]
    places = [place for place, inner in enumerate(inputs) if inner is not None]
    if len(places) == 2 and is_scalar:
        holds = [any(t.summed or t.has_mean for t in _terms(inner)) for inner in inputs]
        places = [place for place in places if holds[place]]
    return places[0] if len(places) == 1 and (kind == "Mul" or not places[0]) else None


def _is_scalar(node: Any) -> bool:
    return math.prod(node._input_metadata[0].shape) == 1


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
            is_scalar = not is_reduced and _is_scalar(node)
            if (place := _scaled_input(node, kind, is_scalar)) is None:
                if is_scalar:
                    return factors, None, _function(node, kind.lower())
                term = term._replace(is_product=kind == "Mul")
                break
            inner, constant = node.next_functions[place][0], saved(node, ("other", "self")[place])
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
            mask = saved(node, "condition" if kind == "Where" else "mask")
            keeps = mask is None or (kind == "Where" and inner is node.next_functions[0][0])
            return factors, None, _masked(mask if keeps else ~mask, term)
        elif kind in _INNER and not is_reduced and _scaled_input(node, "Mul", False) is not None:
            mask = saved(node, "self" if inner is None else _INNER[kind])
            term = term._replace(summed=True, shape=() if mask is None else (mask.numel(),))
            return factors, None, _masked(mask, term)
        elif kind == "Nansum" and not is_reduced and not node._input_metadata[0].shape:
            return factors, None, Term(None, None, True, divisor=term.divisor, varies=True)
        elif kind == "LinalgVectorNorm" and not is_reduced and saved(node, "ord") == 1:
            inner, output = node.next_functions[0]
            shape = tuple(inner._input_metadata[output].shape)
            term = term._replace(summed=True, weight=math.prod(shape), shape=shape)
            term = term._replace(is_product=kind_of(inner) in ("Mul", "MaskedFill", "Where"))
            break
        elif kind in ("Mean", "Sum"):
            if shape := tuple(node._saved_self_sym_sizes):
                is_mixed = is_mixed or (is_reduced and term.summed != (kind == "Sum"))
                if not is_mixed:
                    term = term._replace(summed=kind == "Sum", weight=math.prod(shape), shape=shape)
                elif term.summed and 0 in (getattr(node, "_saved_dim", None) or ()):
                    term = term._replace(divisor=shape[0])
        elif not is_reduced and operator_name(kind) in FUNCTIONS and _is_scalar(node):
            return factors, None, _function(node, operator_name(kind))
        elif kind == "CompiledFunction" and not is_reduced:
            return factors, node, term
        elif kind not in (*PASSING, "Neg", "Permute"):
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
    is_ragged = kind_of(node) == "Cat" and len(term.shape or ()) == 1
    return factors, None, term._replace(varies=is_ragged or is_picked(node))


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


def _function(node: Any, name: str) -> Term:
    result, arguments = output_of(node), list[Formula | None]()
    for place, argument in enumerate(FUNCTIONS[name][0]):
        value = input_of(node, place, argument)
        if value is None and result is not None and name in _INVERSES:
            value = _INVERSES[name](result)
        inner = node.next_functions[place][0] if place < len(node.next_functions) else None
        terms = () if inner is None else _terms(inner)
        value = number_of(value) if isinstance(value, Tensor) else value
        arguments.append(None if value is None else Formula(value, (), terms))
    if name == "div" and (ratio := _ratio(node)) is not None:
        return ratio
    return applied(name, None if result is None else number_of(result), arguments)


def _ratio(node: Any) -> Term | None:
    """Of sums, as for a Dice loss, whose batches weigh what their denominators do."""
    below, (term, *others) = saved(node, "other"), _terms(node.next_functions[0][0])
    if others or below is None or not term.is_bare_sum or term.weight is None:
        return None
    return Term(None, None, True, divisor=number_of(below), varies=True)


def _terms(node: Any) -> tuple[Term, ...]:
    found: list[tuple[Term, Any, list[_Factor]]] = []
    open_: list[tuple[Any, list[_Factor]]] = [(node, [])]
    while open_ and len(found) < _MOST_TERMS and len(open_) < _MOST_TERMS:
        node, above = open_.pop()
        factors, adding, term = _follow(node)
        if adding is None:
            found.append((_scaled(term, factors[::-1] + above), node, above))
        elif isinstance(adding, BackwardCFunction):
            found += [(_scaled(t, factors[::-1] + above), None, []) for t in compiled_terms(adding)]
        else:
            for place, (inner, _) in reversed(list(enumerate(adding.next_functions))):
                own = (term.factor or 1) * (getattr(adding, "_saved_alpha", 1) if place else 1)
                own = -own if (kind_of(adding), place) in _NEGATED else own
                more = [] if own == 1 and term.divisor is None else [_Factor(own, term.divisor)]
                open_ += [(inner, more + factors[::-1] + above)] * (inner is not None)
    return (*_with_values(found), *[Term(None, None)] * (bool(open_) or not found))


def _scaled(term: Term, factors: list[_Factor]) -> Term:
    for number, divisor, _ in factors:
        term = term.scaled(number, divisor)
    return term


def _with_values(found: list[tuple[Term, Any, list[_Factor]]]) -> list[Term]:
    """Means over different things are averaged apart, so all but one need their values.

    Each comes with its node, and with the factors above that.
    """
    terms = [term for term, _, _ in found]
    lacking = [i for i, t in enumerate(terms) if t.value is None and (t.has_mean or t.varies)]
    if len({i if terms[i].varies or terms[i].summed else terms[i].shape for i in lacking}) > 1:
        left = len(lacking)
        for index in sorted(lacking, key=lambda i: len(terms[i].shape or ())):
            _, node, above = found[index]
            if left > 1 and node is not None and (result := output_of(node)) is not None:
                value = _scaled(Term(None, value=number_of(result)), above).value
                terms[index], left = terms[index]._replace(value=value), left - 1
    return terms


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


def rows_fed(roots: list[ref[Tensor]]) -> list[int]:
    """The hashes of the samples that a graph's first layers have saved."""
    nodes = _nodes_of([root for each in roots if (root := each()) is not None])
    first = ((node, *_INPUTS[kind]) for node in nodes if (kind := kind_of(node)) in _INPUTS)
    inputs = [saved(node, name) for node, at, name in first if node.next_functions[at][0] is None]
    return [row for each in inputs for row in row_hashes(each, _MOST_ROWS)]


def notes_in(roots: list[Tensor], key: str) -> set[Any]:
    """What the nodes of a whole graph have in their metadata under that key."""
    return {node.metadata[key] for node in _nodes_of(roots) if key in node.metadata}


def _nodes_of(roots: list[Tensor]) -> set[Any]:
    open_: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(open_)
    while open_:
        inner = {node for node, _ in open_.pop().next_functions if node is not None} - seen
        seen |= inner
        open_ += inner
    return seen
