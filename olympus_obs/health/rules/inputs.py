"""What the model is fed, in training and when it is evaluated."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...probes import private
from ...probes.census import parameters_of
from ...probes.events import Source
from ..records import BackwardPass, ForwardPass, Inference, SeenLoss
from ..rule import Rule
from ..tensors import is_readable, sample_of, thinned

_MOST_SETS = 32


@dataclass
class _Evaluated:
    """Data that the model was evaluated on."""

    rows: set[int]
    source: Source | None
    inference: Inference
    #: The rows of all that may belong to it, and the share of them that had been trained on then.
    size: float
    share: float
    is_scored: bool
    is_sample: bool = False


class DataLeak(Rule):
    """A tenth or more of the evaluated rows were trained on, and no data is left that was really
    held out; so this comes at the run's end, except where a split by indices overlaps in part. Not
    reported: a score on the training set, on its first rows, on every nth, on a new draw from it
    each time, on a part of the training part of a split, or on any part beside a held-out one;
    weights that were reset; and duplicates among inputs of which there are few.
    """

    code = "data-leak"
    share, least_rows, most_rows = 0.1, 24, 8192
    #: Data that is larger than this share of the training set is taken for the training set.
    largest = 0.45
    #: So is data that has more than this share of its distinct rows.
    most_shared = 0.75
    #: Rows of few values can be equal by chance, unless so many came with hardly a repeat.
    fresh_rows = 256

    def start(self) -> None:
        self._parameters: set[int] = set()
        self._message: tuple[str, int] | None = None
        self._forget()

    def _forget(self) -> None:
        self._trained: set[int] = set()
        #: The same by their indices in the dataset.
        self._indexed: dict[object, int] = {}
        self._sources: set[Source] = set()
        self._evaluated: dict[object, _Evaluated] = {}
        self._restarts, self._seen, self._samples, self._batch = self.facts.restarts, 0, 0, 0
        #: How many different training sets there had been by the latest evaluation.
        self._splits = 0
        self._is_fresh = False
        self._is_varied: bool | None = None
        self._pass: Any = None

    def optimizer_found(self, optimizer: Optimizer) -> None:
        own = set(map(id, parameters_of(optimizer)))
        if self._parameters and own != self._parameters:
            self._judge()
            self._forget()
        self._parameters = own

    def forward_ended(self, forward: ForwardPass) -> None:
        if self._is_varied is None and forward.inputs and forward.input is not None:
            self._is_varied = False
            if forward.input.is_floating_point():
                self.read([sample_of(forward.input, 8, 64)], self._note_variety)

    def _note_variety(self, rows: list[list[float]]) -> None:
        distinct = sum(len(set(row)) for row in rows) / len(rows)
        self._is_varied = distinct >= min(6, len(rows[0])) and len(rows[0]) >= 3

    def backward_started(self, backward: BackwardPass) -> None:
        if self._restarts != self.facts.restarts:
            self._judge()
            self._forget()
        if backward.pass_ is not None:
            self._pass = backward.pass_
            if len(self._sources) < _MOST_SETS:
                self._sources.add(backward.pass_.source)
        for inputs in backward.inputs[:1]:
            self._batch = inputs.shape[0]
            if len(self._trained) < self.most_rows:
                self._trained.update(inputs.rows)
                if inputs.batch and inputs.batch.indices and len(self._indexed) < self.most_rows:
                    with suppress(TypeError):  # A sampler may give anything.
                        self._indexed.update(zip(inputs.batch.indices, inputs.rows, strict=False))
                before, self._seen = self._seen, self._seen + len(inputs.rows)
                if before < self.fresh_rows <= self._seen:
                    self._is_fresh = len(self._trained) >= 0.99 * self._seen

    def epoch_ended(self) -> None:
        self._samples = self._pass.samples if self._pass else 0

    def inferred(self, inferences: list[Inference]) -> None:
        if self.facts.has_rivals:
            return self.stop()
        self._splits = len({(each.content or each.identity, each.chosen) for each in self._sources})
        for inference in inferences:
            pass_, inputs = inference.pass_, inference.inputs
            is_scored = inference.has_loss or self.facts.classifies
            if pass_ is not None:
                size = pass_.samples if pass_.is_complete else math.inf
                groups = {pass_.source: {row for each in inputs for row in each.rows}}
            else:  # Batches of several splits may follow each other.
                groups = {hash(each.rows): set(each.rows) for each in inputs if each.rows}  # type: ignore[misc]
                trained = [e for e in inputs if not self._trained.isdisjoint(e.rows)]
                size = sum({e.rows: e.shape[0] for e in trained}.values())
                size = math.inf if inference.is_cut_short else size
            for key, rows in groups.items():
                if key not in self._evaluated and len(self._evaluated) < _MOST_SETS:
                    found = _Evaluated(
                        rows, getattr(pass_, "source", None), inference, size, 0, is_scored
                    )
                    found.share, self._evaluated[key] = self._share_of(found), found
                    found.is_sample = found.share >= self.share and self._is_sample(found)
                    is_partial = self.share <= (self._by_indices(found) or 0) <= 1 - self.share
                    if is_partial and self._is_small(found) and len(self._sources) == 1:
                        self.report(*self._describe(found))

    def _by_indices(self, found: _Evaluated) -> float | None:
        """The exact share, if it is a part of the very dataset that is trained on."""
        source, bits = found.source, 0
        same = [each for each in self._sources if source and each.identity == source.identity]
        if source is None or not source.chosen or not same:
            return None
        for each in same:
            bits |= source.chosen if each.chosen is None else each.chosen & source.chosen
        return bits.bit_count() / source.chosen.bit_count()

    def _share_of(self, found: _Evaluated) -> float:
        """Only some of the training rows were seen, so the hits among them are scaled up."""
        if (exact := self._by_indices(found)) is not None:
            return exact
        hits = len(found.rows & self._trained)
        if (
            hits < min(8, len(found.rows) / 4)
            or not hits
            or not (self._is_varied or self._is_fresh)
        ):
            return 0.0
        if not self._is_varied:
            return hits / len(found.rows) * (hits >= 2 * self.share * len(found.rows))
        seen = min(1, len(self._trained) / self._samples) if self._samples else 1
        return min(1.0, hits / len(found.rows) / seen)

    def _is_small(self, found: _Evaluated) -> bool:
        is_part = len(found.rows & self._trained) <= self.most_shared * len(self._trained)
        by_rows = self._by_indices(found) is None
        samples = self._samples * (2 if len(self._sources) > 1 else 1) or len(self._trained)
        is_small = self.least_rows <= found.size <= self.largest * samples
        return is_small and found.source not in self._sources and (is_part or not by_rows)

    def _is_sample(self, found: _Evaluated) -> bool:
        """Whether it was plainly taken from the training set, and not set aside from it."""
        inputs = found.inference.inputs
        if found.source is None and inputs[0].is_head:
            return found.share > self.most_shared
        chosen = found.source.chosen if found.source and self._by_indices(found) == 1 else None
        if chosen and all((own := each.chosen or 0) & (own + 1) for each in self._sources):
            return True  # The training set has gaps, so other rows were set aside.
        if chosen:  # Only the first rows, and every nth, leave gaps that are all alike.
            return len(set(f"{chosen:b}".split("1")[1:-1])) == 1 and bool(chosen & 1)
        rows = {row for each in inputs for row in each.rows}
        for stride in {1, round(self._samples / found.size)} - {0}:
            places = range(0, len(rows) * stride, stride)
            known = {self._indexed[at] for at in places if at in self._indexed}
            if len(known) > 1 and rows >= known:
                return True
        return False

    def _is_a_training_score(self, found: _Evaluated) -> bool:
        """A loop that wants a cheap one takes the first rows, or draws some anew each time."""
        evaluated = self._evaluated.values()
        if self._splits > 1 or any(each.share < self.share for each in evaluated):
            return False
        others = (each for each in evaluated if each.inference.step != found.inference.step)
        is_drawn = any(each.size == found.size and each.rows != found.rows for each in others)
        return found.is_sample or is_drawn

    def _judge(self) -> None:
        evaluated = self._evaluated.values()
        if any(self._share_of(each) < self.share for each in evaluated if len(each.rows) >= 8):
            self._message = None
            return
        for found in evaluated:
            if self._is_a_training_score(found):
                continue
            # A look at the predictions for one training batch is no evaluation.
            is_full_batch = self._batch >= len(self._trained)
            is_whole = found.source is not None or found.size >= 2 * self._batch or is_full_batch
            if found.share >= self.share and found.is_scored and is_whole and self._is_small(found):
                self._message = self._message or self._describe(found)

    def run_ended(self) -> None:
        self._judge()
        if self._message is not None:
            self.report(*self._message)

    def _describe(self, found: _Evaluated) -> tuple[str, int]:
        inference = found.inference
        share = "All" if found.share > 0.9 else f"{found.share:.0%} or more"
        message = (
            f"{share} of the {found.size} rows that were evaluated after step {inference.step}"
            f"{inference.line} had been trained on, so that score is too good. Split the data "
            "once, before any copying, keep the parts apart, and build a new model for each fold."
        )
        return message, inference.step


class _Look(NamedTuple):
    """What an inference was fed."""

    step: int
    #: By each sample's index or place: the hash of its row, and of its label if that is known.
    samples: dict[object, tuple[int, int | None]]
    shapes: set[tuple[int, ...]]
    values: Tensor | None
    #: With no loader: the rows of each of its batches.
    batches: frozenset[int] = frozenset()


class RandomEvaluation(Rule):
    """The same held-out samples, with the same labels, are other inputs at each evaluation. Not
    reported: samples that are drawn anew, several passes in a row as for test-time augmentation,
    an attack, and noise that is a part of the task, as in denoising or diffusion.
    """

    code = "random-evaluation"
    share, least_rows, likeness = 0.2, 8, 0.5

    def start(self) -> None:
        self._looks: dict[object, _Look] = {}
        self._streaks: dict[object, int] = {}
        self._values: weakref.WeakKeyDictionary[Inference, Tensor] = weakref.WeakKeyDictionary()
        #: Those that have run their first batch again, maybe with other noise.
        self._repeating: weakref.WeakSet[Inference] = weakref.WeakSet()
        self._labels: weakref.WeakKeyDictionary[Inference, Any] = weakref.WeakKeyDictionary()

    def forward_ended(self, forward: ForwardPass) -> None:
        inference, given = forward.inference, forward.input
        if inference is None or inference.pass_ is not None or given is None or not forward.inputs:
            return
        if given.is_cpu and given.shape == inference.inputs[0].shape:
            first = self._values.setdefault(inference, values := sample_of(given, 32, 64))
            if first is not values and _likeness(first, values) >= self.likeness / 2:
                self._repeating.add(inference)

    def loss_called(self, loss: SeenLoss) -> None:
        inference, targets = loss.inference, loss.target
        if inference is not None and inference.pass_ is None and inference.inputs:
            is_label = targets.ndim and targets.numel() == inference.inputs[0].shape[0]
            if (
                is_label
                and targets.is_cpu
                and len(set(labels := targets.flatten()[:2048].tolist())) > 1
            ):
                if len(inference.inputs) == 1:
                    self._labels[inference] = labels
                elif labels == self._labels.get(inference):
                    self._repeating.add(inference)

    def inferred(self, inferences: list[Inference]) -> None:
        facts = self.facts
        sources = [each.pass_ and each.pass_.source for each in inferences]
        for inference, source in zip(inferences, sources, strict=True):
            pass_, inputs = inference.pass_, inference.inputs
            if sources.count(source) > 1 or not inputs or facts.has_rivals:
                continue
            # The loop itself may add noise for a reason, unless its task is to classify.
            in_loop = facts.classifies and not inference.has_graph
            if pass_ is None:
                is_once = inference not in self._repeating
                if in_loop and is_once and len(inferences) == 1 and not inputs[0].batch:
                    self._compare(None, self._loose_look(inference), inference, 2)
            elif facts.is_held_out(pass_):
                in_loop = in_loop and len(inputs) <= pass_.batches and len(inferences) == 1
                key = pass_.source  # The loop may build its dataset anew each time.
                key = key._replace(identity=None) if key.content else key
                self._compare(key, _look_at_pass(inference, in_loop), inference, 1)

    def _loose_look(self, inference: Inference) -> _Look:
        first, labels = inference.inputs[0], self._labels.get(inference)
        pairs = zip(first.rows, labels or [None] * len(first.rows), strict=False)
        samples: dict[object, Any] = dict(enumerate(pairs))
        batches = frozenset(hash(each.rows) for each in inference.inputs)
        # What was cut short may have been an augmented training set, with a fixed set to follow.
        samples = {} if inference.is_cut_short else samples
        return _Look(inference.step, samples, {first.shape}, self._values.get(inference), batches)

    def _compare(self, key: object, look: _Look, inference: Inference, times: int) -> None:
        if len(self._looks) > _MOST_SETS:
            self._looks.clear()
        before, self._looks[key] = self._looks.get(key), look
        if before is None or before.shapes != look.shapes or before.step == look.step:
            return
        pairs = [
            (each, before.samples[i]) for i, each in look.samples.items() if i in before.samples
        ]
        if len(pairs) < self.least_rows:
            return
        changed = sum(now[0] != then[0] for now, then in pairs) / len(pairs)
        is_same = all(now[1] is not None and now[1] == then[1] for now, then in pairs)
        if key is None:  # Its labels may be a fixed pattern, as those of few-shot episodes are.
            labels = [now[1] for now, _ in pairs]
            is_pattern = is_same and (labels == sorted(labels) or _is_periodic(labels))  # type: ignore[type-var]
            is_alike = _likeness(look.values, before.values) >= self.likeness and not is_same
            is_same = (is_same or is_alike) and not is_pattern and not look.batches & before.batches
        self._streaks[key] = (
            self._streaks.get(key, 0) + 1 if is_same and changed >= self.share else 0
        )
        if self._streaks[key] >= times:
            self.report(
                f"{changed:.0%} of the held-out samples{inference.line} were other inputs after "
                f"step {look.step} than after step {before.step}, so the score is partly chance. "
                "Give the held-out data no random augmentation. The parts of a random_split share "
                "their dataset's transform.",
                look.step,
            )


def _is_periodic(labels: list[Any]) -> bool:
    period = len(set(labels))
    return labels[period:] == labels[:-period]


def _likeness(one: Tensor | None, other: Tensor | None) -> float:
    """The correlation of the values at the same places, apart from what all rows share."""
    if one is None or other is None or one.shape[1] < 8:
        return 0.0
    one, other = one - one.mean(0), other - other.mean(0)
    return float((one * other).sum() / (one.norm() * other.norm() + 1e-12))


def _look_at_pass(inference: Inference, in_loop: bool) -> _Look:
    samples: dict[object, tuple[int, int | None]] = {}
    shapes: set[tuple[int, ...]] = set()
    for inputs in reversed(inference.inputs):
        if (batch := inputs.batch) is not None:
            rows = inputs.rows if in_loop and len(inputs.rows) == len(batch.rows) else batch.rows
            keys = batch.indices or [(batch.number, at) for at in range(len(rows))]
            samples.update(zip(map(str, keys), zip(rows, batch.labels, strict=False), strict=False))
            shapes.add(inputs.shape[1:])
    # Rows that are padded to their batch's longest differ if the batches do.
    is_padded = len(shapes) > 1 and inference.pass_ is not None and inference.pass_.start.shuffles
    # Where there are no indices, only labels that vary show that the order is the same.
    is_indexed = any(each.batch and each.batch.indices for each in inference.inputs)
    is_known = is_indexed or len({label for _, label in samples.values()}) > 1
    return _Look(inference.step, samples if is_known and not is_padded else {}, shapes, None)


class _Scale(NamedTuple):
    mean: float
    spread: float

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.spread)

    @staticmethod
    def of(batches: list[tuple[float, float]]) -> _Scale:
        """From each batch's mean and mean square."""
        mean, square = (sum(each) / len(batches) for each in zip(*batches, strict=True))
        return _Scale(mean, math.sqrt(max(0.0, square - mean**2)))


_NORMS = (private.NORM, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class InputScale(Rule):
    """What reaches the first layer has a size above 30 or below 0.005, and the model normalizes
    nothing; or all held-out inputs are scaled otherwise than those of training. Not reported: a
    model that scales its inputs itself, and shifted data beside data that matches.
    """

    code = "input-scale"
    largest, smallest, batches, least_rows = 30, 0.005, 8, 16

    def start(self) -> None:
        self._layer: Any = type(None)
        self._training: list[tuple[float, float]] = []
        self._asked = 0
        self._held_out: weakref.WeakKeyDictionary[Inference, list[tuple[float, float]]]
        self._held_out = weakref.WeakKeyDictionary()

    def forward_ended(self, forward: ForwardPass) -> None:
        call, inference = forward.call, forward.inference
        layer, given = call.first_layer, call.first_input
        trains = forward.output is not None and forward.output.requires_grad and call.model.training
        if (trains and self._asked >= self.batches) or not (trains or inference):
            return
        if self.facts.has_rivals:
            return self.stop()
        if layer is None or forward.inputs is None or not isinstance(given, Tensor):
            return
        if not given.is_floating_point() or not is_readable(given) or given.ndim < 2:
            return
        if trains and not self._asked:
            self._layer, self._shape, self._line = (
                weakref.ref(layer),
                given.shape[1:],
                self.facts.line(),
            )
            self._is_normalized = any(isinstance(each, _NORMS) for each in call.model.modules())
        if self._layer() is not layer or given.shape[1:] != self._shape:
            return
        values = sample_of(given, 256, 256)
        moments = [values.mean(), values.square_().mean()]
        if trains and (inference is None or not self._asked or not inference.inputs[1:]):
            self._asked += 1
            weight, gain = next(layer.parameters()), 1.0  # type: Tensor, Any
            if self._asked == self.batches and is_readable(weight):
                fan_in = math.prod(weight.shape[1:])
                gain = (thinned(weight).detach().float().square().mean() * fan_in).sqrt()
            self.read([*moments, gain], self._add_training)
        elif inference is not None and len(inference.inputs) <= 4 * self.batches:
            batches = self._held_out.setdefault(inference, [])
            self.read(moments, lambda *pair: batches.append(pair))

    def _add_training(self, mean: float, square: float, gain: float) -> None:
        self._training.append((mean, square))
        if len(self._training) != self.batches or self._is_normalized:
            return
        scale = _Scale.of(self._training)
        # The first layer's weights may have been made for such inputs.
        is_large = scale.size > self.largest and scale.size * gain > self.largest / 5
        if is_large or (0 < scale.size < self.smallest and scale.size * gain < 2 * self.smallest):
            self.report(
                f"The model's inputs{self._line} have a mean of {scale.mean:.3g} and a spread of "
                f"{scale.spread:.3g}, and no layer normalizes them. Its initial weights suit "
                "values of about 1. Standardize the inputs, or divide pixels by 255 once."
            )

    def inferred(self, inferences: list[Inference]) -> None:
        facts = self.facts
        found = [
            (each, self._held_out[each])
            for each in inferences
            if each in self._held_out
            and sum(inputs.shape[0] for inputs in each.inputs) >= self.least_rows
            and (facts.is_held_out(each.pass_) if each.pass_ else each.has_loss or facts.classifies)
        ]
        if found and self._asked >= 2:
            self.read([], partial(self._judge, found, facts.classifies))

    def _judge(self, found: list[tuple[Inference, Any]], classifies: bool) -> None:
        own = _Scale.of(self._training)
        for inference, batches in found:
            # With no loader, the batches may be of several splits, and the last is held out.
            other = _Scale.of(batches if inference.pass_ else batches[-1:])
            low, high = sorted((own.spread, other.spread))
            is_shifted = abs(own.mean - other.mean) > 0.7 * high
            is_far = max(own.size, other.size) > 5 * min(own.size, other.size)
            is_whole = inference.pass_ is not None or len(batches) == 1
            is_apart = high > 2.4 * low or (is_shifted and (is_whole or high > 1.6 * low))
            if not low or not (is_far or (classifies and is_apart and math.prod(self._shape) >= 8)):
                return self.stop() if self._asked >= self.batches else None
        self.report(
            f"The held-out inputs{inference.line} have a mean of {other.mean:.3g} and a spread of "
            f"{other.spread:.3g}, but the model trains on {own.mean:.3g} and {own.spread:.3g}. "
            "Scale both in the same way, with the training set's statistics.",
            inference.step,
        )
