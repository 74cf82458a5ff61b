"""Weighing the loss that a training loop records, by what the probes saw of it."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any, cast

import torch
from torch import Tensor

from ..probes.events import IGNORED, Detail, Formula, LossCalled, LossSent, Number, Term
from ..probes.graph import formula_of, kind_of
from ..probes.operations import beside
from ..probes.subscribing import Subscription
from .alignment import Aligner, Alignment, Excerpt, are_classes, count_targets, first_rows
from .weighing import Weighed, per

_KEPT = 64  # Calls and backward passes of one batch.
_AS_GIVEN = Weighed()
_FEW_TARGETS = 512  # Up to so many, a list costs less than any operator of torch's.
_PICKING = ("Index", "MaskedSelect")
_NEAR = 6  # Nodes of the graph between a mask and the loss.


class TrackedLosses:
    """One list's. A backward pass frees what a loss was divided by, so it has to be seen before.

    It subscribes to the probes when the loop or an epoch begins. Once a batch has shown that the
    loss is a plain mean, whose weight follows from the batch's targets, it does without them. Such
    a mean weighs the same whether it was seen or not, so a resumed run has the same sums.
    """

    def __init__(self) -> None:
        self._subscription: Subscription | None = None
        self._calls: deque[tuple[LossCalled, Excerpt | None]] = deque(maxlen=_KEPT)
        self._sent: deque[Formula] = deque(maxlen=_KEPT)
        self._may_be_picked = False
        self._aligner = Aligner()
        #: Of a plain mean: the type of its graph's node, and the class that it leaves out.
        self._node: type | None = None
        self._ignored: int | None = None
        #: Whether it is doing without the probes.
        self.is_idle = True
        #: Whether a metric of classes has to ask how its predictions meet the targets.
        self.may_align = True

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackedLosses, ()

    def start(self, owner: object = None) -> None:
        """It stops at the latest when `owner` is freed."""
        if self._subscription is None:
            handlers: Any = {LossCalled: self._on_call, LossSent: self._on_backward}
            self._subscription = Subscription(handlers, detail=Detail.VALUES)
            self.may_align, self.is_idle = True, False
        if owner is not None:
            weakref.finalize(owner, self.stop)

    def stop(self) -> None:
        if (subscription := self._subscription) is not None:
            self._subscription, self.is_idle = None, True
            subscription.close()
        self._forget_batch()

    def _forget_batch(self) -> None:
        self._calls.clear()
        self._sent.clear()
        self._may_be_picked = False

    def _on_call(self, event: LossCalled) -> None:
        excerpt, call, rows = None, event.call, None
        scores, targets = (cast(Any, each)() for each in (event.input, event.target))
        self._may_be_picked |= not event.has_graph or _is_picked(scores.grad_fn)
        if call.classes:
            if not self._aligner.settled:
                rows = first_rows(scores, 1, targets != call.ignored)
            excerpt = Excerpt(call, targets, rows)
        self._calls.append((event, excerpt))

    def _on_backward(self, event: LossSent) -> None:
        self._sent.append(event.loss)

    def weighed(self, context: Any, targets: Any, size: int) -> Weighed:
        """Once for each batch, whose `targets` and `size` these are."""
        node = getattr(loss := context.get("loss"), "grad_fn", None)
        is_counted = "tokens" in context or "batch_size" in context
        if self.is_idle:
            if node is not None and type(node) is not self._node:
                self._note_unseen(node, is_counted)
        elif self._calls or self._sent or not kind_of(node).startswith("NllLoss"):
            return self._as_seen(context, loss, targets, size, is_counted)
        elif type(node) is self._node:  # The probes cannot see it, as in another thread.
            self.stop()
        else:
            self._note_unseen(node, is_counted)
        alignment, ignored = self._aligner.latest, self._ignored
        self.may_align = alignment is not None or not self.is_idle
        if is_counted or not isinstance(targets, Tensor) or (ignored is None and targets.ndim < 2):
            return _AS_GIVEN if alignment is None else Weighed(alignment=alignment)
        is_short = targets.is_cpu and targets.ndim == 1 and size <= _FEW_TARGETS
        if is_short and alignment is None and ignored not in targets.tolist():
            return _AS_GIVEN
        return Weighed(None, _plain_weight(targets, ignored), alignment)

    def _note_unseen(self, node: Any, is_counted: bool) -> None:
        """For a new kind of loss, or a loop that tells of its start only with its first batch.

        What a backward pass leaves of the graph has to do, and the next batch is seen.
        """
        self._node, self._ignored = type(node), getattr(node, "_saved_ignore_index", None)
        if not is_counted and (getattr(node, "_saved_reduction", 1) == 2 or _has_weights(node)):
            raise ValueError(
                "A loss is summed or has class weights, and what it counted could not be seen. "
                "Call obs.start_train() before the loop, or record that count as tokens."
            )
        if self._ignored is not None:
            self._ignored -= (self._ignored >= 2**63) * 2**64  # Torch gives it as unsigned.
            alignment = Alignment(ignore_index=self._ignored, classes=_classes_of(node))
            self._aligner.latest = None if self._ignored == IGNORED else alignment
        self.start()

    def _as_seen(
        self, context: Any, loss: Any, targets: Any, size: int, is_counted: bool
    ) -> Weighed:
        formulas = self._formulas(loss)
        whole = size, targets.numel() if isinstance(targets, Tensor) else size
        if all(t.call is None or t.call.rows in whole for each in formulas for t in each.terms):
            formulas = formulas[-1:]  # They are no micro-batches, but all of this batch.
        terms = [term for formula in formulas for term in formula.terms]
        call = next((term.call for term in terms[::-1] if term.call), None)
        excerpts = [each for _, each in self._calls if each is not None]
        own = [each for each in excerpts if call is not None and each.call.number == call.number]
        excerpt, alignment = next(reversed(own or excerpts), None), None
        if excerpt is not None:
            alignment = self._aligner.see(excerpt, context.get("predictions"), targets)
        self._ignored = None if excerpt is None else excerpt.call.ignored
        mean = weight = None
        is_plain = len(formulas) == 1 and not self._may_be_picked
        is_plain = is_plain and all(_is_plain(term, size) for term in terms)
        if not is_counted:
            weights = [_weight_of(formula, size) for formula in formulas]
            if not any(each is None for each in weights):
                weight = sum((beside(each, weights[0]) for each in weights[1:]), weights[0])
            if weight is not None and len(formulas) == 1 and _is_sum(formulas[0]):
                mean = _mean_if_same(loss, formulas[0].value, weight)
            if weight is None or (is_plain and not (call and call.classes)):
                weight = _plain_weight(targets, None)
        if excerpt is not None:  # Only then do the batch's own targets tell what later ones count.
            is_plain = is_plain and _are_the_same(targets, excerpt.targets, size)
        if (is_plain or is_counted) and (excerpt is None or self._aligner.settled):
            self._node = type(getattr(loss, "grad_fn", None))
            self.may_align = self._aligner.latest is not None
            self.stop()
        self._forget_batch()
        return Weighed(mean, weight, alignment)

    def _formulas(self, loss: Any) -> list[Formula]:
        """That of the recorded loss; or if that cannot be told, all that were sent backward."""
        formulas = list(self._sent)
        if getattr(loss, "grad_fn", None) is not None and loss.numel() == 1:
            own = formula_of(loss)
            is_whole = not any(factor is None for factor in own.factors)
            if not formulas or (is_whole and any(term.call for term in own.terms)):
                formulas = [own]
        called = [_formula_of_call(event) for event, _ in self._calls]
        number = loss if not isinstance(loss, Tensor) else loss.item() if loss.is_cpu else None
        same = [each for each in (*called, *formulas) if _is_close(number, each.value)]
        formulas = same[-1:] or formulas or called[-1:] or [Formula(None)]
        terms = [term for formula in formulas for term in formula.terms]
        is_opaque = not any(term.summed or term.weight is not None for term in terms)
        # Some function of the one loss that was called is taken to count as that does.
        return (
            called if is_opaque and len(called) == 1 and not called[0].terms[0].summed else formulas
        )


def _plain_weight(targets: Any, ignored: int | None) -> Number:
    """That of a mean over a batch's targets. None where that is the batch's size."""
    if not isinstance(targets, Tensor) or (ignored is None and targets.ndim < 2):
        return None
    if targets.is_floating_point():
        return targets.numel()
    return count_targets(targets, IGNORED if ignored is None else ignored)


def _are_the_same(targets: Any, given: Tensor, size: int) -> bool:
    """On a device, where comparing would wait, the shapes have to do."""
    if not (are_classes(targets) and targets.shape == given.shape == (size,)):
        return False
    return not (targets.is_cpu and given.is_cpu) or targets.long().equal(given.long())


def _is_plain(term: Term, size: int) -> bool:
    """Whether it is a mean that no mask, divisor or class weight has a part in."""
    if (call := term.call) is None:
        return not term.summed and term.weight is None
    has_weights = bool(call.classes) and call.weight is not call.count
    return not term.summed and call.rows == size and not has_weights


def _is_picked(node: Any) -> bool:
    for _ in range(_NEAR):
        if node is None or kind_of(node) in _PICKING:
            return node is not None
        node = node.next_functions[0][0] if node.next_functions else None
    return False


def _has_weights(node: Any) -> bool:
    try:
        return kind_of(node).startswith("NllLoss") and node._saved_weight is not None
    except RuntimeError:  # There were some, and the backward pass has freed them.
        return True


def _classes_of(node: Any) -> int:
    inner, output = node.next_functions[0]
    shape = inner._input_metadata[output].shape
    return int(shape[min(1, len(shape) - 1)])


def _formula_of_call(event: LossCalled) -> Formula:
    """Only a call that has no graph comes with its value."""
    call, summed, value = event.call, event.call.reduction == "sum", None
    if event.sums is not None:
        value = event.sums.total if summed else per(event.sums.total, call.weight)
    return Formula(value, (), (Term(call, 1.0, summed, call.weight),))


def _is_close(number: Any, value: Number) -> bool:
    are_floats = isinstance(number, float) and isinstance(value, float)
    return are_floats and math.isclose(number, value, rel_tol=1e-6)


def _is_sum(formula: Formula) -> bool:
    """Whether it is one of torch's losses with `reduction="sum"`, or that and other sums."""
    are_sums = all(term.summed and term.factor for term in formula.terms)
    return are_sums and not formula.factors and any(term.call for term in formula.terms)


def _weight_of(formula: Formula, size: int) -> Number:
    """That of its first term that has one; for sums, what they were divided by."""
    terms, factors = formula.terms, formula.factors
    if terms and all(term.summed for term in terms):
        if factors and not any(factor is None for factor in factors):
            return abs(1 / math.prod(factors))
        if len(terms) > 1 or terms[0].weight is None:
            return size
    return next((term.weight for term in terms if term.weight is not None), None)


def _mean_if_same(loss: Any, total: Number, weight: Number) -> Number:
    """The loop may have recorded the sum that it sent backward, or have divided that itself."""
    if isinstance(loss, Tensor) and not loss.is_cpu:
        loss = loss.detach().reshape(())
        return torch.where(loss == beside(total, loss), per(loss, weight), loss)
    number = loss.item() if isinstance(loss, Tensor) else loss
    return per(number, weight) if total is not None and _is_close(number, float(total)) else None
