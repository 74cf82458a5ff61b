"""One backward pass: what was sent, and how it was made from the losses that the taps saw."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..accumulators.stage import Number
from . import private
from .losses import PASSING, LossCall, kind_of, number_of
from .passes import LoaderPass

#: The key of our note in a node's metadata: a `LossCall`, or `SCALED`.
NOTE = "olympus_obs"
SCALED = "scaled by a GradScaler"
_MOST_TERMS = 32
#: Nodes whose inputs are the terms of a sum.
_ADDING = ("Add", "Sub", "Neg", "Stack")


class Backward:
    """It holds the graph only until `release`."""

    def __init__(self, tensors: tuple[Any, ...], has_gradient: bool) -> None:
        self._roots = [tensor.grad_fn for tensor in tensors if isinstance(tensor, Tensor)]
        self._leaves: list[Tensor] | None = None
        #: The loss before any `GradScaler`. None if no one number was sent.
        self.value: Number | None = None
        self.scaled = False
        #: The constants that the loss was multiplied by, from the last applied to the first.
        #: One that is on a device or out of reach is None.
        self.factors: list[float | None] = []
        #: The tensors that it was divided by.
        self.divisors: list[Tensor] = []
        #: Whether what the factors apply to is a sum over samples, and not a mean.
        self.summed = False
        #: Whether more factors may hide behind those, in compiled code or inside a sum.
        self.opaque = False
        #: The call that is the whole loss but for the factors, and the calls that are its terms.
        self.call: LossCall | None = None
        self.terms: list[LossCall] = []
        #: The passes over loaders that fed it, and the size of their batch; 0 if unknown.
        self.passes: list[LoaderPass] = []
        self.size = 0
        #: The ids of the tensors that got gradients, where they are needed to tell whose it is.
        self.reach: set[int] | None = None
        self.hides_leaves = False
        is_one = len(tensors) == len(self._roots) == 1 and tensors[0].numel() == 1
        if is_one and not has_gradient and private.is_local(tensors[0]):
            self.value = number_of(tensors[0])
            self._read(self._roots[0])

    def _read(self, node: Any) -> None:
        while node is not None:
            note, kind = node.metadata.get(NOTE), kind_of(node)
            if isinstance(note, LossCall):
                self.call, self.terms = note, [note]
                self.summed = self.summed or note.reduction == "sum"
                return
            if kind in _ADDING:
                self.opaque = not self._read_terms(node)
                return
            if (inner := _only_input(node, kind)) is None:
                self.opaque = isinstance(node, BackwardCFunction) or kind == "Dot"
                return
            if kind in ("Mul", "Div") and not self._read_factor(node, kind, note is SCALED):
                self.opaque = self.summed  # The weights of a sum may hold its divisor.
                return
            self.summed = self.summed or kind == "Sum"
            node = inner

    def _read_factor(self, node: Any, kind: str, is_scale: bool) -> bool:
        """False if it is no single number, as a mask is not."""
        constant = private.constant_of(node)
        if isinstance(constant, Tensor) and constant.numel() != 1:
            return False
        number = number_of(constant) if isinstance(constant, Tensor) else constant
        if is_scale:
            self.scaled = True
            self.value = None if number is None or self.value is None else self.value / number
            return True
        if kind == "Div" and isinstance(constant, Tensor):
            self.divisors.append(constant)
        if not isinstance(number, int | float) or not number:
            self.factors.append(None)
        elif number != 1:
            self.factors.append(1 / number if kind == "Div" else number)
        return True

    def _read_terms(self, node: Any) -> bool:
        """Notes the calls in a sum, and says whether one of its terms is surely undivided."""
        plain, open_ = False, [(node, True)]
        for _ in range(_MOST_TERMS):
            if not open_:
                break
            node, bare = open_.pop()
            note, kind = node.metadata.get(NOTE), kind_of(node)
            if isinstance(note, LossCall):
                self.terms.append(note)
                plain = plain or bare
            elif kind in _ADDING:
                open_ += [(term, bare) for term, _ in node.next_functions if term is not None]
            elif (inner := _only_input(node, kind)) is not None and not _is_mask(node, kind):
                open_.append((inner, bare and kind not in ("Mul", "Div")))
            else:
                plain = plain or (bare and not isinstance(node, BackwardCFunction))
        return plain

    def classification(self) -> LossCall | None:
        """The one cross-entropy of the loss. With several, no accuracy is the loss's own."""
        calls = [call for call in self.terms if call.classifies]
        return calls[0] if len(calls) == 1 and calls[0].targets is not None else None

    def leaves(self) -> list[Tensor]:
        """The tensors that get gradients. It walks the whole graph, so it is not for each step."""
        if self._leaves is None:
            self._leaves, open_ = [], [node for node in self._roots if node is not None]
            seen = set(open_)
            while open_:
                node = open_.pop()
                if type(node).__name__ == "AccumulateGrad":
                    self._leaves.append(node.variable)  # type: ignore[attr-defined]
                elif type(node).__name__ == "CheckpointFunctionBackward":
                    self.hides_leaves = True
                for inner, _ in node.next_functions:
                    if inner is not None and inner not in seen:
                        seen.add(inner)
                        open_.append(inner)
        return self._leaves

    def release(self) -> None:
        self._roots, self._leaves = [], None

    def forget_batch(self) -> None:
        """The loop's own variable for the loss may keep the calls for a long time."""
        for call in self.terms:
            call.predictions = call.targets = None


def _only_input(node: Any, kind: str) -> Any:
    """What a node scales, reduces or passes on. None for any other node."""
    if kind in ("Mul", "Div"):
        inputs = [inner for inner, _ in node.next_functions]
        if inputs[0] is None:
            return inputs[1] if kind == "Mul" else None
        return inputs[0] if len(inputs) == 1 or inputs[1] is None else None
    return node.next_functions[0][0] if kind in ("Mean", "Sum") or kind in PASSING else None


def _is_mask(node: Any, kind: str) -> bool:
    constant = private.constant_of(node) if kind in ("Mul", "Div") else None
    return isinstance(constant, Tensor) and constant.numel() != 1
