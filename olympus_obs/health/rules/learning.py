"""What the course of the loss shows: it runs away, is no number, or never falls."""

from __future__ import annotations

import math
import operator
import statistics
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...probes.census import parameters_of
from ...probes.events import BackwardEnded, LossCall
from ..records import BackwardPass, SeenLoss
from ..rule import Rule
from ..tensors import copy_of, is_finite


class Diverging(Rule):
    """The loss stayed far above its start for 20 steps: 3 times for a mean cross-entropy, which
    must also be 2.5 above a blind guess; 20 times for another of torch's losses over one dataset;
    1,000 times for a sum or a formula over one; and else, or after a resume, 100,000 times. Not
    reported: spikes, the losses of a GAN, and a loss that is maximized or can be negative.
    """

    code = "diverging"
    starting, steps, beyond_chance = 3, 20, 2.5
    # In a sound run, a term of a sum may be switched on late, and a loss whose targets move, as in
    # reinforcement learning, grows a lot.
    for_classes, for_one_function, for_a_sum, for_moving_targets = 3, 20, 1000, 100_000

    def start(self) -> None:
        self._step, self._optimizers = 0, 0
        self._start_anew()

    def _start_anew(self) -> None:
        #: The highest of the first few losses, or None if the loss can be below 0.
        self._start: float | None = 0.0
        self._count = self._left_at = 0
        self._above: list[float] = []
        self._sources: set[object] = {None} if self.facts.is_resumed else set()

    def optimizer_found(self, optimizer: Optimizer) -> None:
        if self._optimizers:
            self.read([], self._start_anew)
        self._optimizers += 1
        if any(group.get("maximize") for group in optimizer.param_groups):
            self.stop()

    def backward_started(self, backward: BackwardPass) -> None:
        loss, facts, pass_ = backward.loss, self.facts, backward.pass_
        if loss is None or loss.value is None or facts.step == self._step or facts.has_rivals:
            return
        self._step = facts.step
        if len(self._sources) < 2:
            self._sources.add(pass_.source if pass_ and pass_.start.length else None)
        call = loss.terms[0].call if len(loss.terms) == 1 else None
        factor, least = self.for_moving_targets, 0.0
        if call is not None and call.classes and call.reduction == "mean":
            factor, least = self.for_classes, math.log(call.classes) + self.beyond_chance
            for each in loss.factors:
                least *= each if isinstance(each, int | float) else math.inf
        elif len(self._sources) == 1 and None not in self._sources:
            factor = self.for_a_sum if call is None else self.for_one_function
        self.read([loss.value], partial(self._judge, factor, least, facts.step))

    def _judge(self, factor: int, least: float, step: int, loss: float) -> None:
        if self._start is None or not math.isfinite(loss):
            return
        self._count += 1
        if loss < 0:
            self._start = None
        elif self._count == 1 or (self._count <= self.starting and loss < self._start * factor):
            self._start = max(self._start, loss)
        elif loss <= max(self._start * factor, least) or not self._start:
            del self._above[-2:]  # One batch that goes well does not end a divergence.
        else:
            self._left_at = self._left_at if self._above else step
            self._above.append(loss)
            self.facts.look_closely(self.starting)
            if len(self._above) == self.steps:
                self.report(
                    f"The loss began at {self._start:.3g}, and has been far above that since step "
                    f"{self._left_at}, around {statistics.median(self._above):.3g}. Lower the "
                    "learning rate, warm it up, or clip the gradients.",
                    step,
                )


class NotFinite(Rule):
    """The loss or the weights are NaN or infinite. Not reported: a mask of `-inf`, and a brief
    overflow behind a `GradScaler`.
    """

    code = "not-finite"
    overflows, early_epochs = 10, 3

    def start(self) -> None:
        #: Those that were finite when first seen. They soon show in the loss, so they are seldom
        #: looked at.
        self._weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: Of the losses in a row that were not finite: how many, and where the first one was.
        self._count, self._first, self._line = 0, 0, ""
        self._seen = 0
        self._loss: tuple[Any, Any] | None = None

    def optimizer_found(self, optimizer: Optimizer) -> None:
        self._meet(each for each in parameters_of(optimizer) if each.requires_grad)

    def _meet(self, tensors: Iterable[Tensor]) -> None:
        new = [each for each in tensors if id(each) not in self._weights and not is_lazy(each)]
        self.read(list(map(is_finite, new)), partial(self._keep, list(map(weakref.ref, new))))

    def _keep(self, references: list[weakref.ref[Tensor]], *flags: float) -> None:
        for reference, flag in zip(references, flags, strict=True):
            if flag and (weight := reference()) is not None:
                self._weights[id(weight)] = weight

    def backward_started(self, backward: BackwardPass) -> None:
        step, loss = self.facts.step, backward.loss
        if not self._seen:
            self._meet(backward.leaves)
        follows_unseen, self._seen, self._loss = step > self._seen + 1, step, None
        if loss is None or loss.value is None:
            return
        if isinstance(loss.value, float):
            if math.isfinite(loss.value):
                self._count = 0
                return
            if not self._count and not follows_unseen:
                self._look()  # The weights may be the cause, which the coming step would hide.
        when = "by" if follows_unseen and step > 1 else "at"
        self._loss = loss.value, partial(self._judge, step, when, self.facts.line(), loss.scaled)

    def backward_ended(self, event: BackwardEnded) -> None:
        if self._loss is not None:
            (value, judge), self._loss = self._loss, None
            self.read([value], judge)

    def _judge(self, step: int, when: str, line: str, scaled: bool, loss: float) -> None:
        self._count = 0 if math.isfinite(loss) else self._count + 1
        if self._count == 1:
            self._first, self._line = step, f"{when} step {step}{line}"
        if self._count:
            self.facts.look_closely()
        if self._count != (self.overflows if scaled else 1):
            return
        # A loss on a device is read late, when the gradients are those of another step.
        weights = list(self._weights.values()) if step == self.facts.step else []
        bad = [each for each in weights if each.grad is not None and not is_finite(each.grad)]
        # The graph was walked from the loss, so the first is the nearest to it.
        clue = f", and so is the gradient of {self.facts.describe(bad[:1])}" if bad else ""
        self.report(
            f"The loss is {loss} {self._line}{clue}. Look for inputs that are not finite, a log or "
            "a division that meets 0, or a learning rate that is too high.",
            self._first,
        )

    def epoch_ended(self) -> None:
        if self.facts.epochs <= self.early_epochs:
            self._look()

    def run_ended(self) -> None:
        self._look()

    def _look(self) -> None:
        weights = dict(self._weights)
        judge = partial(self._judge_weights, list(weights), self.facts.step)
        self.read(list(map(is_finite, weights.values())), judge)

    def _judge_weights(self, keys: list[int], step: int, *flags: float) -> None:
        found = (self._weights.get(key) for key, flag in zip(keys, flags, strict=True) if not flag)
        if bad := [each for each in found if each is not None]:
            self.report(
                f"By step {step}, an update has put NaN or infinity into "
                f"{self.facts.describe(bad)}, though its loss was finite. Look for a "
                "gradient that is not, as that of a square root or a norm at 0, and add a small "
                "number there. Or lower the learning rate.",
                step,
            )


class _Guess(NamedTuple):
    update: int
    #: The sums of the loss and of the right answers, and the labels that they are sums over.
    loss: float
    hits: float
    labels: int


def _means(guesses: list[_Guess]) -> tuple[float, float]:
    _, loss, hits, labels = map(sum, zip(*guesses, strict=True))
    return loss / labels, hits / labels


class NotLearning(Rule):
    """After four epochs and 100 updates, a classifier's loss is still at the entropy of its labels,
    and its accuracy near chance. A model may start slowly, so this comes at the run's end, or
    after 2,000 updates. Not reported: the losses of a GAN, a loss that has begun to fall, weighted
    losses of uneven classes, labels that are nearly all one, and a hard task of two or three
    classes where the model beats a blind guess on rows that it has not trained on, if slightly.
    """

    code = "not-learning"
    share, epochs, updates, updates_in_a_long_run = 0.99, 4, 100, 2000
    #: With no epochs, a short run has no late look, so a loss near a blind guess is followed.
    share_followed, updates_followed = 0.95, 300
    #: A loss this much below its start has not had its chance in a short run if it is as much above
    #: a blind guess, or if the labels are like words, whose frequencies a model learns first.
    margin = 1.02
    #: A model may learn labels by heart that say nothing, and so come down to this share, while
    #: its held-out loss stays that of a blind guess.
    share_by_heart = 0.88
    #: It has learned if it has gone this share of the way from chance to no errors.
    gain = 0.2
    #: The log-likelihood ratio against a blind guess that chance does not reach on new rows.
    evidence = 7
    #: With more classes than this, a task so hard is less likely than a lucky lead.
    few_classes = 3
    #: Where one class has more than this share, a sound loss is often near that of a blind guess.
    largest_share = 0.85
    one_hot = 0.85
    most_labels, most_guesses = 1024, 2048
    _line = ""

    def start(self) -> None:
        self._labels: Counter[float] = Counter()
        self._guesses: list[_Guess] = []
        self._first = self.facts.updates, self.facts.epochs
        self._has_learned = self._is_weighted = self._has_few_classes = False
        #: The lead over a blind guess in the first epoch or in one evaluation, and which that is.
        self._lead, self._lead_in = 0.0, -1
        self._held_out: list[_Guess] = []  # Of the latest evaluation.

    def optimizer_found(self, optimizer: Optimizer) -> None:
        self.read([], self.start)

    def loss_called(self, loss: SeenLoss) -> None:
        is_held_out = loss.inference is not None and not loss.result.requires_grad
        if loss.inference is not None and (pass_ := loss.inference.pass_) is not None:
            is_held_out = is_held_out and self.facts.is_held_out(pass_)
        is_wanted = loss.result.requires_grad or is_held_out
        if self._has_learned or not is_wanted or (is_held_out and loss.call.reduction == "none"):
            return
        call, scores, targets = loss.call, loss.input.detach(), loss.target
        classes = call.classes
        if call.name == "cross_entropy" and not classes and targets.ndim == 2:
            # Rows of probabilities stand for classes if they are nearly one-hot.
            classes, (peaks, places) = targets.shape[1], targets.detach().max(1)
            targets = places.where(peaks >= self.one_hot, 0.5)
        is_binary = call.name.startswith("binary_cross") and targets.numel() == call.rows
        if classes < 2 and not is_binary:
            return
        if targets.numel() > self.most_labels and targets.ndim and scores.shape[0] == len(targets):
            stride = math.ceil(targets.numel() / self.most_labels) | 1
            scores, targets = scores[::stride], targets[::stride]
        is_logit = call.name.endswith("logits")
        answers = scores.argmax(1) if classes else scores > (0 if is_logit else 0.5)
        if targets.ndim != 1:
            stride = targets.numel() // self.most_labels | 1
            answers, targets = answers.flatten()[::stride], targets.flatten()[::stride]
        value = (
            loss.result if call.reduction == "mean" else loss.result.detach().sum() / call.weight
        )
        values = list(map(copy_of, (value, answers, targets)))
        self._has_few_classes = classes <= self.few_classes
        if is_held_out:
            return self.read(values[::2], partial(self._weigh, self.facts.step, call.ignored))
        self._line, self._is_weighted = self._line or self.facts.line(), loss.is_weighted
        self.if_trained(loss, partial(self._look, values, call))

    def _look(self, values: list[Any], call: LossCall, backward: BackwardPass) -> None:
        if len(backward.calls) == 1 and backward.counts_all_of(call) and not self.facts.has_rivals:
            self.read(values, partial(self._add, self.facts.updates, call.ignored))
            is_first_epoch = not self.facts.epochs and backward.pass_ is not None
            if is_first_epoch and self._has_few_classes:
                self.read(values[::2], partial(self._weigh, 0, call.ignored))

    def _weigh(self, key: int, ignored: int, loss: float, labels: list[float]) -> None:
        counts, known = Counter(labels), self._labels
        counts.pop(ignored, None)
        if key and (count := counts.total()):
            earlier = [each for each in self._held_out[-self.most_guesses :] if each.update == key]
            self._held_out = [*earlier, _Guess(key, loss * count, 0, count)]
        total = known.total() + len(known)
        if self._has_few_classes and total >= 10 * len(known) > 0 and math.isfinite(loss):
            lead = self._lead * (key == self._lead_in) - loss * counts.total()
            for label, count in counts.items():
                lead -= count * math.log((known.get(label, 0) + 1) / total)
            self._lead, self._lead_in = max(0.0, lead), key
            self._has_learned |= lead > self.evidence and counts.keys() <= known.keys()

    def _add(self, update: int, ignored: int, loss: float, answers: Any, labels: Any) -> None:
        counts, hits = Counter(labels), sum(map(operator.eq, answers, labels))
        counts.pop(ignored, None)
        if not all(map(float.is_integer, map(float, counts))):  # They are no classes.
            self._has_learned = True
        elif (count := counts.total()) and math.isfinite(loss):
            self._labels.update(counts)
            self._guesses.append(_Guess(update, loss * count, hits, count))
            if len(self._guesses) == self.most_guesses:
                del self._guesses[::2]
            if not len(self._guesses) % 16:
                self._judge(at_end=False)

    def run_ended(self) -> None:
        if self._guesses and not self._has_learned:
            self._judge(at_end=True)

    def _judge(self, at_end: bool) -> None:
        facts, total, guesses = self.facts, self._labels.total(), self._guesses
        shares = [count / total for count in self._labels.values()]
        entropy = -sum(map(operator.mul, shares, map(math.log, shares)))
        # Too few labels for their classes understate the entropy.
        if total < 10 * len(shares) or max(shares) > self.largest_share:
            return
        updates, epochs = facts.updates - self._first[0], facts.epochs - self._first[1]
        since = self._first[0] + updates - updates // 3
        if not (late := [each for each in guesses if each.update >= since]):
            return
        loss, accuracy = _means(late if len(late) >= 8 else guesses[-8:])
        self._has_learned |= loss < 0.8 * entropy
        is_even = entropy >= 0.95 * math.log(len(shares))
        if accuracy > max(shares) + self.gain * (1 - max(shares)):
            return
        if (facts.has_epochs and epochs < self.epochs) or (self._is_weighted and not is_even):
            return
        blind = entropy * (1 if self._has_few_classes else 0.98)  # It may be a little lucky.
        # The entropy of uneven labels, such as words, is not that of the held-out ones.
        held_out = _means(self._held_out)[0] if self._held_out and is_even else 0.0
        is_by_heart = held_out >= max(loss, blind)
        share = 0.995 if not at_end else self.share_by_heart if is_by_heart else self.share
        is_near = loss > self.share_followed * entropy
        if is_near and not at_end and not facts.has_epochs and updates < self.updates_followed:
            facts.look_closely(17)  # Until it is next judged.
        is_slow = loss > entropy * self.margin or not (is_even or self._has_few_classes)
        is_falling = is_slow and _means(guesses[:8])[0] > loss * self.margin
        least = self.updates if at_end and not is_falling else self.updates_in_a_long_run
        if updates >= least and loss >= share * entropy:
            also = f" ({held_out:.3g} on held-out data)" * is_by_heart
            self.report(
                f"After {updates} updates the loss{self._line} is {loss:.3g}{also}, and a blind "
                f"guess at these labels gets {entropy:.3g}. Check that inputs and labels still "
                "belong together, that the weights do not all start equal, and that the learning "
                "rate is neither far too high nor far too low."
            )
