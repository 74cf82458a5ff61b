"""Training in eval mode, and evaluating in train mode."""

from __future__ import annotations

import weakref
from collections import Counter

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..taps.backward import Backward
from ..taps.evaluation import Evaluation
from ..taps.losses import LossCall
from ..taps.passes import LoaderPass
from .check import Check, Examination
from .models import Trained
from .source import user_line

_STEPS_IN_EVAL_MODE = 3
_LEAST_GAP = 5
# A dropout that runs this often for one batch is drawing samples, as in Monte Carlo dropout.
_SAMPLES = 5


class TrainingInEvalMode(Check):
    codes = ("training-in-eval-mode",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._streaks: dict[Trained, tuple[int, int]] = {}

    def step_ended(self, optimizer: Optimizer) -> None:
        for model in self.examination.trained_by(optimizer):
            if not model.all_in_eval_mode():
                self._streaks.pop(model, None)
                continue
            first, count = self._streaks.get(model, (self.examination.step, 0))
            self._streaks[model] = first, count + 1
            if count + 1 == _STEPS_IN_EVAL_MODE:
                self.report(
                    f"{model.name} has {model.has()}, and has been trained in eval mode since "
                    f"step {first}{user_line()}. Call model.train() before training, and again "
                    "after each evaluation."
                )


class EvaluatingInTrainMode(Check):
    """The trained model itself must be seen to run so, as a loop may evaluate a copy."""

    codes = ("evaluating-in-train-mode",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # The models' `batches_tracked` before the forward passes in question.
        self._before: dict[Trained, int] = {}
        self._models: list[Trained] = []
        self._dropped: Trained | None = None
        self._drops: Counter[int] = Counter()  # Of the present batch, by the module's id.
        self._suspects: weakref.WeakKeyDictionary[Evaluation, str] = weakref.WeakKeyDictionary()
        self._last_loose = 0

    def _start_anew(self) -> None:
        self._dropped = None
        self._drops.clear()
        for model in self._before:
            self._before[model] = model.batches_tracked()

    def step_ended(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._models = [m for each in self._known for m in self.examination.trained_by(each)]
            self._before = {model: 0 for model in self._models if model.tracks_batches}
            self._start_anew()

    def backward_begins(self, backward: Backward) -> None:
        self._start_anew()

    def fetched(self, pass_: LoaderPass, seconds: float) -> None:
        self._drops.clear()
        if pass_.taken == 1:
            self._start_anew()

    def dropped_out(self, module: Module) -> None:
        self._drops[id(module)] += 1
        self._dropped = next((model for model in self._models if module in model), self._dropped)

    def _message(self) -> str | None:
        moved = (model for model, count in self._before.items() if model.batches_tracked() != count)
        samples = max(self._drops.values(), default=0) >= _SAMPLES
        model = (None if samples else self._dropped) or next(moved, None)
        # A loop that switches only the dropout on is sampling from the model on purpose.
        if model is None or not model.is_training():
            return None
        return (
            f"{model.name} was evaluated in train mode after step {self.examination.step}"
            f"{user_line()}, with its {model.has() or 'dropout'} at work as in training. Call "
            "model.eval() before evaluating, and model.train() after."
        )

    def loss_called(self, call: LossCall, scores: Tensor, evaluation: Evaluation | None) -> None:
        if self.is_done:
            return
        if evaluation is None:
            self._start_anew()
            return
        if evaluation.pass_ is None and not self._is_evaluation(call, evaluation):
            return
        if evaluation not in self._suspects and (message := self._message()):
            self._suspects[evaluation] = message

    def _is_evaluation(self, call: LossCall, evaluation: Evaluation) -> bool:
        """With no loader of its own, a loss may be a training step's look at its own batch."""
        loop, step = self.examination.loop, self.examination.step
        gap, self._last_loose = step - self._last_loose, step
        if loop.updates.several or call.reduction == "none":
            return False
        between_batches = not loop.feed.fresh and loop.feed.epoch is None
        return gap >= _LEAST_GAP or evaluation.calls > 2 or between_batches

    def evaluated(self, evaluation: Evaluation) -> None:
        if message := self._suspects.pop(evaluation, None):
            self.report(message)

    def run_ends(self, observers: object) -> None:
        for evaluation, message in self._suspects.items():
            if evaluation.pass_ is None or not evaluation.pass_.trains:
                self.report(message)

    def pass_ended(self, pass_: LoaderPass) -> None:
        """A pass that takes no loss is an evaluation if its data is not that of training."""
        loop = self.examination.loop
        if pass_.scored or loop.updates.several or not loop.splits.is_held_out(pass_):
            return
        if message := self._message():
            self.report(message)
