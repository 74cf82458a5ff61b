"""A loss that gets the wrong kind of input, and one that has run away."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from ..accumulators.stage import Number
from ..taps.backward import Backward
from ..taps.evaluation import Evaluation
from ..taps.losses import PASSING, LossCall, kind_of
from ..taps.updates import Update
from .check import Check, Examination
from .source import user_line

_PERIOD, _LOOKED_AT = 32, 4
_REARRANGING = (*PASSING, "Transpose", "Permute", "T", "Slice", "Select", "Index", "Alias")
_LINEAR = ("Addmm", "Mm", "Bmm", "Convolution", "Relu")


class _Suspicion(NamedTuple):
    message: str
    #: Where the graph cannot tell: a number that is above 0 if the message is true.
    evidence: Number = 1.0


class WrongLossInput(Check):
    codes = ("wrong-loss-input",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._passes = 0

    def loss_called(self, call: LossCall, scores: Tensor, evaluation: Evaluation | None) -> None:
        if self._passes % _PERIOD < _LOOKED_AT and scores.requires_grad and not self.is_done:
            call.remark = _suspicion(call, scores)

    def backward_begins(self, backward: Backward) -> None:
        self._passes += 1
        for call in backward.terms:  # Only what is trained on counts.
            if call.remark is not None:
                judge = partial(self._judge, call.remark.message, self.examination.step)
                self.examination.ask([call.remark.evidence], judge)

    def _judge(self, message: str, step: int, evidence: list[float]) -> None:
        if evidence[0] > 0:
            self.report(f"At step {step}, {message}", step)


def _suspicion(call: LossCall, scores: Tensor) -> _Suspicion | None:
    node = scores.grad_fn
    while node is not None and kind_of(node) in _REARRANGING:
        node = node.next_functions[0][0]
    kind, is_compiled = kind_of(node), isinstance(node, BackwardCFunction)
    squashed = kind.lower() if kind in ("Softmax", "Sigmoid") else None
    if call.name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        what = squashed
        evidence: Number = 1.0
        if is_compiled and call.classifies and scores.shape[1] > 1:
            plain = scores.detach()
            what, evidence = "softmax", ((plain.sum(1) - 1).abs().max() < 1e-3) & (plain.min() >= 0)
        if what is None:
            return None
        message = (
            f"{call.name} takes logits, and gets the output of a {what}{user_line()}. It squashes "
            f"them once more, so the model learns slowly. Remove the {what} before the loss."
        )
        return _Suspicion(message, evidence)
    # With no reduction, nll_loss is also a way to pick one item of each row.
    if call.name == "nll_loss" and call.reduction != "none":
        if not (squashed or is_compiled or kind in _LINEAR):
            return None
        message = (
            f"nll_loss takes log-probabilities, and gets "
            f"{f'the output of a {squashed}' if squashed else 'raw scores'}{user_line()}. Give it "
            "the log_softmax of the logits, or give the logits to cross_entropy."
        )
        return _Suspicion(message, 1.0 if squashed else scores.detach().max() > 0.01)
    return None


_STARTING, _ABOVE = 3, 20
# How many times its start the loss must be. In a sound run, a term of a sum may be switched on
# late, and a loss whose targets move, as in reinforcement learning, grows a lot.
_FOR_CLASSES, _FOR_ONE_FUNCTION, _FOR_A_SUM, _FOR_MOVING_TARGETS = 3, 20, 1000, 100_000
# A cross-entropy may also start near 0, so it must be this much worse than that of a blind guess.
_BEYOND_CHANCE = 2.5


@dataclass
class _Course:
    #: A weak reference to the one dataset that all its updates were made from, if there is one.
    dataset: object
    #: The highest of the first few losses, or None if the loss can be below 0.
    start: float | None = 0.0
    count: int = 0
    above: list[float] = field(default_factory=list)
    left_at: int = 0
    #: A loss below this needs no judging, which spares nearly every step the work.
    calm: float = 0.0


class Diverging(Check):
    """The mark is where the loss began. Long after, it may swing by any factor and do no harm."""

    codes = ("diverging",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._course: _Course | None = None
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._classes = 1
        # A resumed run does not know where the loss began, so only the widest margin is safe.
        self._resumed = examination.step > 1

    def loss_called(self, call: LossCall, scores: Tensor, evaluation: Evaluation | None) -> None:
        if call.classifies:
            self._classes = scores.shape[1]

    def updated(self, update: Update) -> None:
        if (loss := update.losses.get("loss")) is None:
            return
        optimizers, course = list(map(weakref.ref, update.optimizers)), self._course
        if optimizers != self._optimizers:
            course = None
        elif course is not None and isinstance(loss, float) and 0 <= loss < course.calm:
            return
        part = update.turns[0].parts[0]
        sized = [pass_ for pass_ in part.passes if pass_.length is not None]
        dataset = sized[0].dataset if sized else None
        if course is None:
            course = self._course = _Course(None if self._resumed else dataset)
            self._optimizers = optimizers
            if any(group.get("maximize") for o in update.optimizers for group in o.param_groups):
                course.start = None
        if dataset is not course.dataset:
            course.dataset = None
        factor, least = _FOR_MOVING_TARGETS, 0.0
        if part.call is not None and part.call.classifies and part.call.reduction == "mean":
            factor, least = _FOR_CLASSES, math.log(self._classes) + _BEYOND_CHANCE
        elif course.dataset is not None:
            factor = _FOR_A_SUM if part.call is None else _FOR_ONE_FUNCTION
        judge = partial(self._judge, course, factor, least, self.examination.step)
        self.examination.ask([loss], judge)

    def _judge(
        self, course: _Course, factor: int, least: float, step: int, losses: list[float]
    ) -> None:
        (loss,) = losses
        if course.start is None or not math.isfinite(loss):
            return
        course.count += 1
        if loss < 0:
            course.start = None
        elif course.count == 1 or (course.count <= _STARTING and loss < course.start * factor):
            course.start = max(course.start, loss)
        elif loss <= max(course.start * factor, least) or not course.start:
            del course.above[-2:]  # One batch that goes well does not end a divergence.
            course.calm = 0.0 if course.above else course.start * _FOR_CLASSES
        else:
            course.calm = 0.0
            course.left_at = course.left_at if course.above else step
            course.above.append(loss)
            if len(course.above) == _ABOVE:
                self.report(
                    f"The loss began at {course.start:.3g}, and has been far above that since step "
                    f"{course.left_at}, around {sorted(course.above)[_ABOVE // 2]:.3g}. Lower the "
                    "learning rate, warm it up, or clip the gradients.",
                    step,
                )
