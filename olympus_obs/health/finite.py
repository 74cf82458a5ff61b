"""A loss or weights that are no longer numbers."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from ..observers.host import Host
from ..taps.backward import Backward
from ..taps.census import parameters_of
from ..taps.updates import Update
from .check import EARLY_EPOCHS, Check, Examination, is_readable
from .source import user_line

# Behind a GradScaler, a loss that overflows now and then is skipped and does no harm.
_OVERFLOWS = 10


def _is_finite(tensor: Tensor) -> Tensor | float:
    return tensor.detach().isfinite().all() if is_readable(tensor) else 1.0


class NotFinite(Check):
    """A weight that is not finite soon shows in the loss, so the weights are seldom looked at."""

    codes = ("not-finite",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        #: Those that were finite when first seen, since a mask of -inf is no fault.
        self._weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: Of the losses in a row that were not finite: how many, and where the first one was.
        self._count, self._first, self._line = 0, 0, ""
        self._was_finite = True

    def backward_begins(self, backward: Backward) -> None:
        if self.examination.loop.backwards == 1:
            self._meet(backward.leaves())
        is_finite = not isinstance(backward.value, float) or math.isfinite(backward.value)
        if self._was_finite and not is_finite:
            self._line = user_line()
            self._look()  # The weights may be the cause, which the coming step would hide.
        self._was_finite = is_finite

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._meet(each for each in parameters_of(optimizer) if each.requires_grad)

    def _meet(self, tensors: Iterable[Tensor]) -> None:
        new = [each for each in tensors if id(each) not in self._weights]
        keep = partial(self._keep, list(map(weakref.ref, new)))
        self.examination.ask(list(map(_is_finite, new)), keep)

    def _keep(self, references: list[weakref.ref[Tensor]], flags: list[float]) -> None:
        for reference, is_finite in zip(references, flags, strict=True):
            if is_finite and (weight := reference()) is not None:
                self._weights[id(weight)] = weight

    def updated(self, update: Update) -> None:
        if isinstance(loss := update.losses.get("loss"), float) and math.isfinite(loss):
            self._count = 0
        elif update.losses and not self.is_done:
            scaled = any(turn.parts[0].scaled for turn in update.turns)
            judge = partial(self._judge_losses, self.examination.step, scaled)
            self.examination.ask(list(update.losses.values()), judge)

    def _judge_losses(self, step: int, scaled: bool, losses: list[float]) -> None:
        if all(map(math.isfinite, losses)):
            self._count = 0
            return
        self._count, self._first = self._count + 1, self._first if self._count else step
        if self._count != (_OVERFLOWS if scaled else 1):
            return
        value = next(loss for loss in losses if not math.isfinite(loss))
        # A loss on a device is read late, when the gradients are those of another step.
        weights = list(self._weights.values()) if step == self.examination.step else []
        bad = [each for each in weights if each.grad is not None and not _is_finite(each.grad)]
        # The graph was walked from the loss, so the first is the nearest to it.
        clue = f", and so is the gradient of {self.examination.describe(bad[:1])}" if bad else ""
        self.report(
            f"The loss is {value} at step {self._first}{self._line}{clue}. Look for inputs that "
            "are not finite, a log or a division that meets 0, or a learning rate that is too "
            "high.",
            self._first,
        )

    def epoch_ended(self) -> None:
        if self.examination.epochs <= EARLY_EPOCHS:
            self._look()

    def run_ends(self, observers: Host) -> None:
        self._look()
        self.examination.read()

    def _look(self) -> None:
        if not self.is_done:
            weights = dict(self._weights)
            judge = partial(self._judge_weights, list(weights), self.examination.step)
            self.examination.ask(list(map(_is_finite, weights.values())), judge)

    def _judge_weights(self, keys: list[int], step: int, flags: list[float]) -> None:
        found = (self._weights.get(key) for key, flag in zip(keys, flags, strict=True) if not flag)
        if bad := [each for each in found if each is not None]:
            self.report(
                f"By step {step}, an update has put NaN or infinity into "
                f"{self.examination.describe(bad)}, though its loss was finite. Look for a "
                "gradient that is not, as that of a square root or a norm at 0, and add a small "
                "number there. Or lower the learning rate.",
                step,
            )
