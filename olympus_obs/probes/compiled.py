"""The means inside compiled code. No probe runs there, but its backward pass is a graph that can be
read: a mean's weight is what that divides the loss's gradient by.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .events import Term
from .nodes import is_packed, number_of

_PASSING = {"mul", "neg", "convert_element_type", "_to_copy", "view", "unsqueeze", "squeeze"}
_COUNTING = {*_PASSING, "sum", "add", "clamp", "clamp_min", "ne", "gt", "eq", "bitwise_not"}


class _Branch(NamedTuple):
    """The way of the gradient to one term: numbers, or the nodes that give them."""

    divisors: tuple[Any, ...] = ()
    shape: Any = None


#: By the class of a compiled function's node: its graph's inputs, and the branches.
_KNOWN: WeakKeyDictionary[type, tuple[list[Node], list[_Branch]]] = WeakKeyDictionary()


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _branches(gradient: Node, branch: _Branch) -> Iterator[_Branch]:
    for user in gradient.users:
        name, is_whole = _name(user), branch.shape is None
        if name == "div" and user.args[0] is gradient:
            divided = branch._replace(divisors=(*branch.divisors, user.args[1]))
            yield from _branches(user, divided) if is_whole else [divided]
        elif name == "expand" and is_whole:
            yield from _branches(user, branch._replace(shape=tuple(cast(Any, user.args[1]))))
        elif name.startswith("nll_loss") and user.args[4] == 1:
            yield branch._replace(divisors=(*branch.divisors, user.args[6]))
        elif name in _PASSING and is_whole and user.all_input_nodes == [gradient]:
            yield from _branches(user, branch)
        else:
            yield branch


def _read(node: Any) -> tuple[list[Node], list[_Branch]]:
    info = node._forward_cls._lazy_backward_info
    module = info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()
    inputs = [each for each in module.graph.nodes if each.op == "placeholder"]
    gradients = [each for each in inputs if each.name.startswith("tangents")]
    if len(gradients) != 1 + sum(bool(each.shape) for each in node._input_metadata):
        return [], []  # Any of several scalars may be the loss.
    ways = [list(dict.fromkeys(_branches(each, _Branch()))) for each in gradients]
    (branches,) = (way for way in ways if any(each.divisors for each in way))
    return inputs, branches


def _term(branch: _Branch, given: dict[Node, Any]) -> Term:
    def value_of(node: Node) -> Any:
        if node.op != "placeholder" and _name(node) not in _COUNTING:
            raise LookupError(node)
        if node.op == "placeholder":
            return given[node].detach() if isinstance(given[node], Tensor) else given[node]
        return node.target(*map_arg(node.args, value_of), **node.kwargs)  # type: ignore[operator]

    divisors, shape = map_arg(branch.divisors, value_of), map_arg(branch.shape, value_of)
    counts = [number_of(each) if isinstance(each, Tensor) else each for each in divisors]
    varies = any(isinstance(each, Tensor) for each in divisors)
    if not counts or (shape is None and not varies):
        return Term(None, None)
    return Term(None, None, weight=math.prod(counts), shape=shape, varies=varies)


def compiled_terms(node: Any) -> list[Term]:
    """Those of the one scalar that a compiled function returns. Their values do not show."""
    # All of this is private to torch, so whatever goes wrong means that nothing can be seen.
    with suppress(Exception):
        if type(node) not in _KNOWN:
            _KNOWN[type(node)] = [], []
            _KNOWN[type(node)] = _read(node)
        inputs, branches = _KNOWN[type(node)]
        if branches and not is_packed(node, node._raw_saved_tensors):
            given = dict(zip(inputs, (*node.symints, *node.saved_tensors), strict=False))
            return [_term(branch, given) for branch in branches]
    return [Term(None, None)]
