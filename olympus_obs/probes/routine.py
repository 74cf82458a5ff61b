"""Backing off: while a loop repeats its usual step, the probes only take notes.

A training step pushes our code out of the processor's caches, so the same work costs about ten
times as much at each step as it does for many steps at once. A series of usual steps therefore
becomes one event, `Repeated`. Anything else that the loop does ends the series first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from . import events
from .copying import Copier, as_labels
from .datasets import tensors_in
from .events import CLASS_LOSSES, Formula, Number, OptimizerInfo, Rate, Repeated, Term, build
from .graph import NOTE
from .losses import Kernel, term_of_call, weigh
from .nodes import number_of
from .private import (
    CUDA,
    dispatch_modes,
    is_tracing,
    is_transforming,
    memory,
    never_compile,
    swap_compiler,
)
from .stream import IN_HOOKS, Stream

# How far the step under way has got. It has a batch and a loss only if the usual step does.
_BETWEEN, _FETCHED, _SCORED, _SENDING, _SENT, _STEPPING = range(6)
_MEAN = 1
_HAS_AXES = attrgetter("ndim")
# Up to so many bytes of scores are copied, which costs less than any operator of torch's.
_FEW_BYTES = 2**17


class _Copied(NamedTuple):
    """A call of a loss over classes on the CPU, with scores `(N, C)` and targets `(N,)`."""

    value: float
    scores: bytes
    targets: bytes
    #: The kernel, the scores' type and classes, and the arguments after the targets.
    form: tuple[Any, ...]


class Routine:
    """Each method notes one thing that the loop does, or gives false if that is not the usual."""

    def __init__(self, stream: Stream, optimizer: OptimizerInfo) -> None:
        self._stream, self._optimizer, self._witness = stream, optimizer, stream.witness
        self._pass, self._term = stream.attention.pass_number, stream.attention.term
        self._is_training = getattr(self._witness.module(), "training", True)
        self._classes = self._term and (self._term.call.classes,)
        #: The stage after which a loss, and a backward pass, is due.
        self._scores_after = _BETWEEN if self._pass is None else _FETCHED
        self._sends_after = self._scores_after if self._term is None else _SCORED
        self._rates: tuple[Rate, ...] = ()
        self._copier: Copier | None = None
        # Of the step under way: its batch's size, its loss, and the times of its stages.
        self._stage = self._size = 0
        self._loss: Any = None
        self._result: Callable[[], Any] = type(None)
        self._metadata: Any = None
        self._is_scaled = False
        self._asked = self._fetched = self._scored = self._sending = self._sent = 0.0
        self._stepping = self._stepped = stream.timer()
        #: Of the steps that have ended.
        self.sizes: list[int] = []
        self._losses: list[Any] = []
        self._data = self._forward = self._backward = self._optimizing = 0.0

    def fetched(self, progress: Any, batch: Any, began: float) -> bool:
        stream = self._stream
        if self._stage or progress is None or progress.number != self._pass or stream.busy:
            return False
        if IN_HOOKS or progress.unhashed > 0:
            return False
        if (asked := progress.asked) and type(asked[0]) is list:
            self._size = len(asked.popleft())
        elif asked or (first := next(filter(_HAS_AXES, tensors_in(batch)), None)) is None:
            return False
        else:
            self._size = first.shape[0]
        self._stage, self._asked, self._fetched = _FETCHED, began, stream.timer()
        return True

    def scored(self, kernel: Kernel, args: tuple[Any, ...], result: Tensor) -> bool:
        stream, scores, targets, node = self._stream, args[0], args[1], result.grad_fn
        if self._stage != self._scores_after or self._term is None or node is None or stream.busy:
            return False
        if kernel.name != self._term.call.name or args[kernel.reduction] != _MEAN:
            return False
        if IN_HOOKS or is_tracing() or is_transforming() or dispatch_modes():
            return False
        if getattr(self._witness.module(), "training", True) is not self._is_training:
            return False
        if not type(scores) is type(targets) is Tensor:
            return False
        copier, copied = self._copier, None
        if kernel.name in CLASS_LOSSES and args[2] is None:
            copied = copier and copier.copy(scores, targets)
            if not copied and (copier := self._copier_for(scores)):
                copied = copier.copy(scores, targets)
        if copier and copied:
            form = kernel, copier.dtype, copier.classes, args[2:]
            self._loss = build(_Copied, (result.item(), *copied, form))
        elif CUDA["_initialized"] and torch.cuda.is_current_stream_capturing():
            return False
        else:
            compiler, stream.busy = swap_compiler(None), True
            try:
                call, targets = weigh(kernel, args)
                term = term_of_call(call, scores, targets, result, stream.attention.detail)
                if (call.classes,) != self._classes or term.has_tokens != self._term.has_tokens:
                    return False  # Its targets are of another kind, as on a batch of CutMix.
                # The loop may go on to change a loss in place.
                self._loss = term if result.is_cpu else term._replace(value=number_of(result))
            finally:
                stream.busy = False
                swap_compiler(compiler)
        self._result, self._is_scaled, stream.graph_input = ref(result), False, ref(scores)
        self._metadata = node.metadata  # The dict does not keep its node alive.
        self._stage, self._scored = _SCORED, stream.timer()
        return True

    def _copier_for(self, scores: Tensor) -> Copier | None:
        is_small = scores.is_cpu and 0 < scores.nbytes <= _FEW_BYTES
        if is_small and (shape := scores.shape)[1:] == self._classes:
            self._copier = Copier(shape[0], shape[1], scores.dtype)
            return self._copier
        return None

    def scaled(self, loss: Any, scaled: Tensor) -> None:
        """A `GradScaler` has multiplied `loss`, so it is the product that will be sent backward."""
        if self._stage == _SCORED and loss is self._result() and not loss._version:
            self._result, self._is_scaled = ref(scaled), True

    def sending(self, root: Any) -> bool:
        stream, witness = self._stream, self._witness
        if self._stage != self._sends_after or stream.busy or stream.queued or IN_HOOKS:
            return False
        if self._term is None:
            is_capturing = CUDA["_initialized"] and torch.cuda.is_current_stream_capturing()
            if is_capturing or dispatch_modes():
                return False
        elif root is not self._result() or root._version:
            return False
        if (weight := witness.weight()) is None or not weight.requires_grad:
            return False
        if (version := weight._version) != witness.stepped_version:
            return False
        if getattr(witness.module(), "training", True) is not self._is_training:
            return False
        self._stage, self._sending, witness.state = _SENDING, stream.timer(), (version, False)
        return True

    def sent(self) -> None:
        """It follows `sending`."""
        self._stage, self._sent = _SENT, self._stream.timer()

    def stepping(self, optimizer: Any) -> bool:
        stream, info = self._stream, self._optimizer
        if self._stage != _SENT or stream.busy or IN_HOOKS:
            return False
        # A scaler leaves it to a fused optimizer to hold its step back.
        found = None if stream.scaler is None else vars(optimizer).get("found_inf")
        if isinstance(found, Tensor) and found.is_cpu and found:
            return False
        if info.reference is None or optimizer is not info.reference():
            return False
        if stream.samplers and len(self.sizes) + 1 == stream.attention.patience:
            stream.sample(build(events.StepStarted, (info, 0.0, False, len(self.sizes))))
        self._stage, self._stepping, stream.step_depth = _STEPPING, stream.timer(), 1
        return True

    def stepped(self, rates: tuple[Rate, ...]) -> bool:
        stream, witness = self._stream, self._witness
        if self._stage != _STEPPING or stream.busy or (weight := witness.weight()) is None:
            return False
        self._forward += self._sending - (self._fetched or self._stepped)
        self._stepped, self._rates = stream.timer(), rates
        self._data += self._fetched - self._asked
        self._backward += self._sent - self._sending
        self._optimizing += self._stepped - self._stepping
        self.sizes.append(self._size)
        self._losses.append(self._loss)
        self._stage = stream.step_depth = _BETWEEN
        stream.steps, stream.unstepped = stream.steps + 1, None
        values = None
        if witness.stepped_values and weight.is_cpu and (address := weight.data_ptr()):
            size = min(weight.nbytes, len(witness.stepped_values))  # `values`, without its calls.
            values = memory(size)(address).raw
        witness.stepped_version, witness.stepped_values = weight._version, values
        if len(self.sizes) == stream.attention.patience:
            if stream.samplers:
                stream.sample(events.StepEnded(self._optimizer, 0.0, rates, stream.scaler))
            stream.run(type(None))
        return True

    def events(self) -> Iterator[Any]:
        """The steps that have ended, and then what the probes have seen of the one under way."""
        stage = self._stage
        if self.sizes:
            seconds = self._data, self._forward, self._backward, self._optimizing
            means, terms = self._means() if self._term is not None else ([], [])
            fields = self._optimizer, self.sizes, means, terms, self._rates, seconds, self._stepped
            yield build(Repeated, fields)
        if stage >= _FETCHED and self._pass is not None:
            yield events.BatchFetched(self._pass, self._size, self._asked, self._fetched)
        formula = None
        if stage >= _SCORED and self._term is not None:
            term: Any = self._loss if type(self._loss) is Term else self._joined([self._loss])
            formula = Formula(term.value, (), (term,), self._is_scaled)
            is_spent = stage >= _SENDING
            self._metadata[NOTE] = (
                term._replace(predictions=None, targets=None) if is_spent else term
            )
            yield events.LossCalled(term.call, self._scored, True)
        if stage >= _SENDING:
            yield events.BackwardStarted(self._sending, formula, not self._is_training)
        if stage >= _SENT:
            yield events.BackwardEnded(self._sent, self._sending)
        if stage == _STEPPING:
            yield events.StepStarted(self._optimizer, self._stepping)

    def _means(self) -> tuple[list[tuple[Number, Number, int]], list[Term]]:
        losses, first = self._losses, self._losses[0]
        if {*map(type, losses)} == {_Copied}:
            values, given, wanted, forms = zip(*losses, strict=True)
            if forms.count(first.form) == len(forms):
                whole: Any = self._packed(given, wanted, first.form) or self._joined(losses)
                counts = [len(each) // 8 for each in wanted]
                if whole.weight == sum(counts):  # No target was left out.
                    samples = counts if whole.samples else [0] * len(counts)
                    return list(zip(values, counts, samples, strict=True)), [whole]
        terms = [each if type(each) is Term else self._joined([each]) for each in losses]
        return [(term.value, term.weight, term.samples) for term in terms], terms

    def _packed(self, given: Any, wanted: Any, form: tuple[Any, ...]) -> Term | None:
        """The usual case of `_joined`, with no operator of torch's. It has no `call`."""
        _, dtype, classes, (_, _, ignored, *_) = form
        usual: Term = self._term
        if dtype is not torch.float32 or not 2 <= classes <= 256 or usual.has_tokens:
            return None
        labels = as_labels((b"".join(given), b"".join(wanted)), classes)
        if labels is None or (0 <= ignored < classes and ignored in labels[1]):
            return None
        rows = len(labels[1])
        return Term(None, 1.0, False, rows, labels, labels[1], False, usual.samples and rows)

    def _joined(self, calls: list[_Copied]) -> Term:
        """As if one call had had all their rows, and the first one's value."""
        values, given, wanted, forms = zip(*calls, strict=True)
        kernel, dtype, classes, rest = forms[0]
        scores = torch.frombuffer(bytearray().join(given), dtype=dtype).view(-1, classes)
        targets = torch.frombuffer(bytearray().join(wanted), dtype=torch.long)
        call, counted = weigh(kernel, (scores, targets, *rest))
        usual: Term = self._term
        return usual._replace(
            call=call,
            weight=call.weight,
            predictions=scores,
            targets=counted,
            samples=usual.samples and call.rows,
            value=values[0],
        )


never_compile(tensors_in, *(each for each in vars(Routine).values() if callable(each)))
