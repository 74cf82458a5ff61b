"""Training in eval mode, and evaluating in train mode."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch.optim import Optimizer

from ...probes import private
from ..models import Trained, depends_on_mode
from ..records import BackwardPass, ForwardPass, Inference
from ..rule import Rule


class TrainingInEvalMode(Rule):
    """A model with dropout or batch normalization trains wholly in eval mode. Not reported: a
    frozen backbone, frozen statistics, and a model that is in eval mode from its first step on, if
    it is pretrained, if it has neither a loader nor classes, as in reinforcement learning, or if a
    new phase begins so with no evaluation before it.
    """

    code = "training-in-eval-mode"
    steps = 3

    def start(self) -> None:
        self._streaks: weakref.WeakKeyDictionary[Trained, list[int]] = weakref.WeakKeyDictionary()
        self._in_train_mode: weakref.WeakSet[Trained] = weakref.WeakSet()
        self._evaluated_at = 0

    def inferred(self, inferences: list[Inference]) -> None:
        self._evaluated_at = self.facts.updates

    def step_ended(self, optimizer: Optimizer) -> None:
        for model in self.facts.trained_by(optimizer):
            if not model.depends_on_mode:
                continue
            if not model.all_in_eval_mode():
                self._streaks.pop(model, None)
                self._in_train_mode.add(model)
                continue
            (steps := self._streaks.setdefault(model, [])).append(self.facts.step)
            if len(steps) == self.steps:
                self._suspect(model, steps[0])

    def _suspect(self, model: Trained, since: int) -> None:
        facts, means = self.facts, []
        if model not in self._in_train_mode:
            is_supervised = facts.has_epochs or (facts.only_loss and facts.only_loss.classes)
            is_chosen = facts.updates - self._evaluated_at > self.steps
            if model.was_loaded(facts.loaded) or is_chosen or not is_supervised:
                return
            # If it was loaded before this run was watched, its statistics show that.
            if facts.updates < self.steps:
                means = [each.any() for each in model.running_means()[:1]]
        message = (
            f"{model.name} has {model.has()}, and has been trained in eval mode since step "
            f"{since}{facts.line()}. Call model.train() before training, and again after each "
            "evaluation."
        )
        self.read(means, lambda *are_set: None if any(are_set) else self.report(message))


class _Suspect(NamedTuple):
    message: str
    has_dropout: bool
    #: Whether the loop has set eval mode, and so shown that it means to evaluate.
    in_eval_mode: bool


class EvaluatingInTrainMode(Rule):
    """The trained model is evaluated in train mode with its dropout or batch normalization at work,
    or in eval mode with a functional dropout that stays on. Not reported: a teacher, sampling from
    a GAN, single layers that you switch to train mode, statistics that are adapted before an
    evaluation, Monte Carlo dropout, and passes that are a part of each training step.
    """

    code = "evaluating-in-train-mode"
    #: With no loader, it is an evaluation if it has so many rows, and so many updates around it.
    rows, gap = 8, 4

    def start(self) -> None:
        self._suspects: weakref.WeakKeyDictionary[Inference, _Suspect] = weakref.WeakKeyDictionary()
        #: The latest inference with no loader; and its finding, while another may follow soon.
        self._loose: Inference | None = None
        self._waiting: tuple[str, int] | None = None
        self._trained_on: tuple[int, ...] = ()

    def forward_ended(self, forward: ForwardPass) -> None:
        if forward.inference is None or forward.inference in self._suspects:
            return
        call, model = forward.call, forward.call.model
        active = [each for each in call.layers if each.training and depends_on_mode(each)]
        norms = [each for each in active if isinstance(each, private.BATCH_NORM)]
        has_dropout = len(active) > len(norms) or any(each.training for each in call.dropouts)
        # A loop that switches only those layers on does so on purpose.
        is_training = any(e.training for e in call.layers if not isinstance(e, private.BATCH_NORM))
        # An observer sets eval mode itself, so the user's code has asked for any other.
        if is_training and (has_dropout or norms) and not forward.inference.by_observer:
            kinds = ["dropout"] * has_dropout + ["batch normalization"] * bool(norms)
            message = (
                f"with its {' and '.join(kinds)} at work as in training. Call "
                "model.eval() before evaluating, and model.train() after."
            )
        elif is_training:
            return
        elif stuck := [each for each in call.dropouts if not each.training]:
            has_dropout = True
            message = (
                f"but a dropout in {type(stuck[0]).__name__} stayed on. Pass "
                "training=self.training to F.dropout, or use an nn.Dropout."
            )
        elif new := [e for e in call.dropouts if all(e is not m for m in model.modules())]:
            has_dropout = True
            message = (
                f"but it ran a {type(new[0]).__name__} that is no part of it, and "
                "so stayed on. Build that in __init__, as an attribute of the model."
            )
        else:
            return
        message = (
            f"{type(model).__name__} was evaluated in {'train' if is_training else 'eval'} mode "
            f"after step {self.facts.step}{self.facts.line()}, {message}"
        )
        self._suspects[forward.inference] = _Suspect(message, has_dropout, not is_training)

    def inferred(self, inferences: list[Inference]) -> None:
        facts, earlier = self.facts, self._loose
        for inference in inferences:
            if inference.pass_ is None:
                self._loose = inference
            suspect = self._suspects.get(inference)
            if suspect is None or facts.has_rivals or not inference.inputs:
                continue
            if suspect.has_dropout and _is_sampled(inference, inferences):
                continue
            # Statistics are adapted in train mode, and then put to the test in eval mode.
            if not suspect.has_dropout and inferences[-1] not in self._suspects:
                continue
            if suspect.in_eval_mode and inference.inputs[0].shape[0] >= self.rows:
                self.report(suspect.message, inference.step)
            elif inference.pass_ is not None:
                is_whole = inference.pass_.batches > 1 or inference.pass_.is_complete
                if is_whole and (inference.has_loss or facts.is_held_out(inference.pass_)):
                    self.report(suspect.message, inference.step)
            elif self._is_evaluation(inference):
                if inference.gap >= self.gap:
                    self._waiting = suspect.message, inference.step
                    facts.look_closely(self.gap + 1)
                elif earlier and _is_same_data(inference, earlier) and not facts.has_epochs:
                    self.report(suspect.message, inference.step)

    def _is_evaluation(self, inference: Inference) -> bool:
        is_aside = any(each.batch and each.batch.rows == each.rows for each in inference.inputs)
        if self._trained_on and inference.inputs[0].rows == self._trained_on:
            is_aside = self.facts.has_epochs or not inference.has_loss
        is_large = inference.inputs[0].shape[0] >= self.rows
        is_scored = inference.has_loss and len(inference.inputs) >= self.rows
        return not is_aside and (is_large or is_scored) and bool(self.facts.steps)

    def backward_started(self, backward: BackwardPass) -> None:
        self._trained_on = backward.inputs[0].rows if backward.inputs else ()
        if self._waiting is not None and self.facts.step - self._waiting[1] >= self.gap:
            self.run_ended()

    def look_started(self) -> None:
        self._waiting = None

    def run_ended(self) -> None:
        if self._waiting is not None and self._waiting[1] == self.facts.inferred_at:
            self.report(*self._waiting)


def _is_same_data(one: Inference, other: Inference) -> bool:
    return bool(other.inputs and one.inputs[0].rows) and one.inputs[0].rows == other.inputs[0].rows


def _is_sampled(inference: Inference, inferences: list[Inference]) -> bool:
    """Whether its first rows ran three times or more, as in Monte Carlo dropout. Where the rows
    are only on a device, each pass of their shape counts.
    """
    first = inference.inputs[0]
    everything = [each for other in inferences for each in other.inputs]
    if not first.rows:
        return sum(each.shape == first.shape for each in everything) >= 3
    rows = [row for each in everything for row in each.rows]
    is_often = min(map(rows.count, first.rows[:4])) >= 3
    same_source = [
        e
        for e in inferences
        if e.pass_ and inference.pass_ and e.pass_.source == inference.pass_.source
    ]
    # Large batches may have been all that was seen of it.
    is_unseen = inference.is_cut_short and len(inference.inputs) < 3 and inference.pass_ is None
    return is_often or len(same_source) >= 3 or is_unseen
