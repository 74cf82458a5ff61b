"""Weighing the loss that a training loop records, by what the probes saw of it."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any, cast

from torch import Tensor

from ..probes.events import (
    IGNORED,
    Detail,
    Formula,
    LossCall,
    LossCalled,
    LossSent,
    Number,
    Term,
    applied,
    beside,
    is_plain,
    times,
)
from ..probes.graph import formula_of, is_picked
from ..probes.losses import items_trained_on
from ..probes.nodes import kind_of, number_of
from ..probes.stream import LOCAL
from ..probes.subscribing import Subscription
from .accumulation import Accumulation
from .alignment import Aligner, Alignment, Excerpt, are_classes, count_targets, first_rows
from .weighing import Weighed, before_factors, or_its_call, per, total

_KEPT = 64  # Calls and backward passes of one batch.
# Rows of a large vocabulary take megabytes, so only the latest calls keep theirs.
_WITH_ROWS, _MANY_CLASSES = 3, 4096
_AS_GIVEN = Weighed()
_FEW_TARGETS = 512  # Up to so many, a list costs less than any operator of torch's.


class TrackedLosses:
    """One list's. A backward pass frees what a loss was divided by, so it has to be seen before.

    It subscribes to the probes when the list is made, since a loop may tell of its start only with
    its first batch, and again when the loop or an epoch begins. Once a batch has shown that the
    loss is a plain mean, whose weight follows from the batch's targets, it does without them. Such
    a mean weighs the same whether it was seen or not, so a resumed run has the same sums.
    """

    def __init__(self) -> None:
        self._subscription: Subscription | None = None
        self._calls: deque[tuple[Formula, Excerpt | None]] = deque(maxlen=_KEPT)
        self._sent: deque[Formula] = deque(maxlen=_KEPT)
        self._may_be_picked = self._keeps_sums = False
        self._is_first = True
        #: Whether the latest loss, which was not seen, is summed or has class weights.
        self._unseen = False
        #: What was seen before the loop began. It is the first batch's if nothing has come since.
        self._earlier: tuple[Any, Any] | None = None
        self._has_begun = False
        self._aligner, self._accumulation = Aligner(), Accumulation()
        #: Of a plain mean: the type of its graph's node, and the class that it leaves out.
        self._node: type[Any] | None = None
        self._ignored: int | None = None
        #: Whether it is doing without the probes.
        self.is_idle = True
        #: Whether a metric of classes has to ask how its predictions meet the targets.
        self.may_align = True

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackedLosses, ()

    def prepare(self, owner: object) -> None:
        """It stops at the latest when `owner` is freed."""
        weakref.finalize(owner, self.stop)
        self._subscribe()

    def start(self) -> None:
        if self._subscription is not None and self._subscription.stream is not LOCAL.stream:
            self.stop()  # The list was made in another thread.
        if not self._has_begun:
            self._has_begun, self._earlier = True, (list(self._calls), list(self._sent))
            self._calls.clear()
            self._sent.clear()
        self._subscribe()

    def _subscribe(self) -> None:
        if self._subscription is None:
            handlers: Any = {LossCalled: self._on_call, LossSent: self._on_backward}
            self._subscription = Subscription(handlers, detail=Detail.VALUES)
            self.may_align, self.is_idle = True, False

    def stop(self) -> None:
        if (subscription := self._subscription) is not None:
            self._subscription, self.is_idle = None, True
            subscription.close()
        self._forget_batch()

    def _forget_batch(self) -> None:
        self._calls.clear()
        self._sent.clear()
        self._may_be_picked, self._earlier = False, None

    def _on_call(self, event: LossCalled) -> None:
        excerpt, call, rows = None, event.call, None
        held: Any = event
        scores, targets, result = held.input(), held.target(), held.result()
        self._may_be_picked |= not event.has_graph or is_picked(scores.grad_fn)
        if call.classes:
            if not self._aligner.settled:
                rows = first_rows(scores, 1, targets != call.ignored)
            masks = items_trained_on(result) if call.reduction == "none" else ()
            excerpt = Excerpt(call, targets, rows, None, masks)
        value = None if result.ndim else number_of(result)
        term = Term(call, 1.0, call.reduction == "sum", call.weight, value=value)
        self._calls.append((Formula(value, (), (term,)), excerpt))
        if len(self._calls) > _WITH_ROWS and call.classes > _MANY_CLASSES:
            formula, earlier = self._calls[-_WITH_ROWS - 1]
            self._calls[-_WITH_ROWS - 1] = formula, earlier and earlier._replace(rows=None)
        if not self._has_begun and len(self._calls) == _KEPT:  # Another list's loop is running.
            self.stop()

    def _on_backward(self, event: LossSent) -> None:
        self._sent.append(event.loss)
        if not self._has_begun and len(self._sent) == _KEPT:
            self.stop()

    def is_mean_of_samples(self, loss: Tensor, targets: Any) -> bool:
        """The usual case of `weighed`, tuned: a CPU scalar that weighs the batch's size.

        `targets` may be bytes, one for each sample's class.
        """
        node: Any = loss.grad_fn
        if self.may_align or self._unseen or type(node) is not self._node:
            return False
        try:
            if (ignored := self._ignored) is None:
                return loss.is_cpu and not loss.ndim and getattr(targets, "ndim", 0) < 2
            if node._saved_weight is not None or node._saved_reduction != 1 or not loss.is_cpu:
                return False
            if type(targets) is bytes:
                return not 0 <= ignored < 256 or ignored not in targets
            (rows,) = targets.shape
            return rows <= _FEW_TARGETS and ignored not in targets.tolist()
        except (AttributeError, ValueError, RuntimeError):  # No row of targets; or freed weights.
            return False

    def weighed(self, context: Any, targets: Any, size: int) -> Weighed:
        """Once for each batch, whose `targets` and `size` these are."""
        node = getattr(loss := context.get("loss"), "grad_fn", None)
        is_counted = "tokens" in context or "batch_size" in context
        if self._earlier is not None and not (self._calls or self._sent):
            self._calls.extend(self._earlier[0])
            self._sent.extend(self._earlier[1])
        if not self.is_idle and (self._calls or self._sent or not _is_torchs_loss(node)):
            return self._as_seen(context, loss, targets, size, is_counted)
        if type(node) is self._node and not self.is_idle:  # The probes cannot see this thread.
            self.stop()
        elif node is not None and type(node) is not self._node:
            self._note_unseen(node)
        elif node is not None and self._ignored is not None and not (self._unseen or is_counted):
            try:  # As `_has_weights`, without the call.
                gains_weights = getattr(node, "_saved_weight", None) is not None
            except RuntimeError:
                gains_weights = True
            if gains_weights or getattr(node, "_saved_reduction", 1) == 2:
                self._note_unseen(node)
        if self._unseen and not is_counted and type(node) is self._node:
            return self._of_spent_graph(loss, targets)
        alignment, ignored = self._aligner.latest, self._ignored
        self.may_align = alignment is not None or not self.is_idle
        if is_counted or not isinstance(targets, Tensor) or (ignored is None and targets.ndim < 2):
            return _AS_GIVEN if alignment is None else Weighed(alignment=alignment)
        is_short = targets.is_cpu and targets.ndim == 1 and size <= _FEW_TARGETS
        if is_short and alignment is None and ignored not in targets.tolist():
            return _AS_GIVEN
        return Weighed(None, _plain_weight(targets, ignored), alignment)

    def _note_unseen(self, node: Any) -> None:
        """For a loss of a new kind, which has come while the probes were not in place.

        What a backward pass leaves of the graph has to do, and the next batch is seen.
        """
        self._node, self._ignored = type(node), getattr(node, "_saved_ignore_index", None)
        self._is_first = False
        self._unseen = getattr(node, "_saved_reduction", 1) == 2 or _has_weights(node)
        if self._ignored is not None:
            self._ignored -= (self._ignored >= 2**63) * 2**64  # Torch gives it as unsigned.
            alignment = Alignment(ignore_index=self._ignored, classes=_classes_of(node))
            self._aligner.latest = None if self._ignored == IGNORED else alignment
        self.start()

    def _of_spent_graph(self, loss: Any, targets: Any) -> Weighed:
        node, value = loss.grad_fn, number_of(loss)
        weight: Number = math.prod(_input_shape(node))
        if self._ignored is not None:
            counted = _plain_weight(targets, self._ignored)
            weight = weight // _classes_of(node) if counted is None else counted
        mean = per(value, weight) if node._saved_reduction == 2 else value
        return Weighed(mean, weight, self._aligner.latest)

    def _as_seen(
        self, context: Any, loss: Any, targets: Any, size: int, is_counted: bool
    ) -> Weighed:
        formulas, is_recorded = self._formulas(loss, size)
        whole = size, targets.numel() if isinstance(targets, Tensor) else size
        if not any(_is_a_part(each, whole) for each in formulas):
            formulas = formulas[-1:]  # They are no micro-batches, but all of this batch.
        terms = [term for formula in formulas for term in formula.terms]
        call = next((term.call for term in terms[::-1] if term.call), None)
        excerpts = [each for _, each in self._calls if each is not None]
        own = [each for each in excerpts if call is not None and each.call.number == call.number]
        excerpt, alignment = next(reversed(own or excerpts), None), None
        if excerpt is not None:
            alignment = self._aligner.see(excerpt, context.get("predictions"), targets)
        self._ignored = None if excerpt is None else excerpt.call.ignored
        weighed = _AS_GIVEN
        if not is_counted:
            parts = [self._accumulation.weigher.weighed(each, size, whole) for each in formulas]
            weighed = parts[0] if is_recorded else self._of_parts(loss, formulas, parts, size)
        if self._keeps_sums and weighed.was_sum:
            weighed = _AS_GIVEN
        usual = _plain_weight(targets, self._ignored)
        is_plain = len(formulas) == 1 and weighed.mean is None and not self._may_be_picked
        if weighed.weight is None:
            weighed = weighed._replace(weight=None if is_counted else usual)
        elif excerpt is not None:  # Only then do the batch's targets tell what later ones count.
            is_plain = is_plain and _are_the_same(targets, excerpt.targets)
            is_plain = is_plain and weighed.weight is excerpt.call.count
            is_plain = is_plain and excerpt.call.reduction == "mean"
        else:
            is_plain = is_plain and isinstance(weighed.weight, int)
            is_plain = is_plain and weighed.weight == (size if usual is None else usual)
        if weighed.was_sum or any(t.varies or t.is_product or t.summed for t in terms):
            is_plain = False
        if self._is_first and not terms:
            self._keeps_sums, is_plain = True, False  # Later batches must be like this one.
        if (is_plain or is_counted) and (excerpt is None or self._aligner.settled):
            self._node = type(getattr(loss, "grad_fn", None))
            self.may_align = self._aligner.latest is not None
            self.stop()
        self._forget_batch()
        self._unseen = self._is_first = False
        return weighed._replace(alignment=alignment)

    def _formulas(self, loss: Any, size: int) -> tuple[list[Formula], bool]:
        """That of the recorded loss, and true; or if that cannot be told, all that were sent."""
        sent, called = list(self._sent), [formula for formula, _ in self._calls]
        calls = [cast(LossCall, each.terms[0].call) for each in called]
        number = loss if not isinstance(loss, Tensor) else None
        if isinstance(loss, Tensor) and loss.numel() == 1:
            number = loss.item() if loss.is_cpu else None
            if loss.grad_fn is not None and (number is None or not _as_recorded(sent, number, 0)):
                own = formula_of(loss)
                factors = *own.factors, *(term.factor for term in own.terms)
                if not sent or not any(factor is None for factor in factors):
                    return [or_its_call(own, calls)], True
        if isinstance(number, float) and (same := _as_recorded(called + sent, number, size)):
            return [or_its_call(same, calls)], True
        sent = [or_its_call(each, calls) for each in sent]
        return sent or called[-1:] or [Formula(None)], False

    def _of_parts(
        self, loss: Any, formulas: list[Formula], parts: list[Weighed], size: int
    ) -> Weighed:
        """For a loss that adds micro-batches up, or that cannot be compared without waiting."""
        weights, values = [part.weight for part in parts], [each.value for each in formulas]
        weight = None if any(each is None for each in weights) else total(weights)
        is_number = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
        if not is_number or any(each is None for each in values):
            return Weighed(None, weight)
        loss, sent = number_of(loss) if isinstance(loss, Tensor) else loss, total(values)
        accumulation, sizes = self._accumulation, [size * (len(parts) == 1)] * len(parts)
        if all(part.was_sum for part in parts):
            mean = accumulation.together(sizes, formulas)
        elif len(parts) == 1 and parts[0].mean is not None and not is_plain(loss):
            return accumulation.weigher.weighed(_rescaled(formulas[0], per(loss, sent)), size)
        elif len(parts) == 1 or not (mean := accumulation.by_shares(sizes, formulas)):  # type: ignore[assignment]
            return Weighed(None, weight)
        # The loop may have recorded what it sent backward, or a mean that it took itself.
        if is_plain(loss):
            return mean.weighed if _is_close(loss, float(sent)) else Weighed(None, weight)
        is_sent = (loss - beside(sent, loss)).abs() <= 1e-5 * loss.abs()
        return Weighed(loss.where(~is_sent, beside(mean.value, loss)), mean.weighed.weight)


def _is_a_part(loss: Formula, whole: tuple[int, int]) -> bool:
    """Whether it is of a micro-batch: its rows are neither the batch's samples nor its targets."""
    if rows := [term.call.rows for term in loss.terms if term.call is not None]:
        return any(each not in whole for each in rows)
    rows = [n for term in loss.terms for n in (term.shape or ())[:2]]
    return bool(rows) and not any(each in whole for each in rows)


def _plain_weight(targets: Any, ignored: int | None) -> Number:
    """That of a mean over a batch's targets. None where that is the batch's size."""
    if not isinstance(targets, Tensor) or (ignored is None and targets.ndim < 2):
        return None
    if targets.is_floating_point():
        return targets.numel()
    return count_targets(targets, IGNORED if ignored is None else ignored)


def _are_the_same(targets: Any, given: Tensor) -> bool:
    """A copy may have padding filled in. Where comparing would wait, a row's shape has to do."""
    if not are_classes(targets) or targets.numel() != given.numel():
        return False
    if targets.device != given.device:
        return targets.ndim == given.ndim == 1
    return targets.data_ptr() == given.data_ptr()


def _has_weights(node: Any) -> bool:
    try:
        return kind_of(node).startswith("NllLoss") and node._saved_weight is not None
    except RuntimeError:  # There were some, and the backward pass has freed them.
        return True


def _is_torchs_loss(node: Any) -> bool:
    return hasattr(node, "_saved_reduction")


def _input_shape(node: Any) -> Any:
    inner, output = next(each for each in node.next_functions if each[0] is not None)
    return inner._input_metadata[output].shape


def _classes_of(node: Any) -> int:
    shape = _input_shape(node)
    return int(shape[min(1, len(shape) - 1)])


def _is_close(number: float, value: float) -> bool:
    is_half_precision = not math.frexp(number)[0] * 2**11 % 1
    is_close = math.isclose(number, value, rel_tol=1e-2 if is_half_precision else 1e-5)
    return is_close or (math.isnan(number) and math.isnan(value))


def _as_recorded(formulas: list[Formula], number: float, size: int) -> Formula | None:
    """The latest that gives `number`: as it is, before its outer factors, a sample, or its root."""
    known = [each for each in formulas[::-1] if each.value is not None]
    for loss in known:
        while loss.value is not None:  # The loop has waited for the device, to get its number.
            if _is_close(number, float(loss.value)):
                return loss._replace(value=number)
            if not loss.factors or loss.factors[0] is None:
                break
            loss = before_factors(loss, 1)
    for loss in known if size else ():
        if _is_close(number, float(loss.value) / size):
            return _rescaled(loss, 1 / size, size)
        if _is_close(number, float(loss.value) * size):
            return _rescaled(loss, size)
        if _is_close(number * number, float(loss.value)):
            return Formula(number, (), (applied("sqrt", number, [loss]),))
    return None


def _rescaled(loss: Formula, factor: Number, divisor: Number = None) -> Formula:
    factors, divisors = (factor, *loss.factors), (divisor, *loss.divisors)
    return loss._replace(value=times(loss.value, factor), factors=factors, divisors=divisors)
