"""Naming an evaluation for what is known of its data and its model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ..probes.events import Source
from .evaluations import Evaluation
from .models import Model
from .passes import EXHAUSTED, Pass

_MOST_SOURCES = 256  # A script may make a new dataset for each update.
_MOST_NAMES = 16  # A script may draw a new subset for each evaluation.
_MOST_INPUTS = 2048
_LEAST_HITS = 3
_LEAST_LABELS = 8


@dataclass
class _Split:
    """Data that is evaluated."""

    first: Pass
    latest: Pass
    site: int | None
    step: int
    key: int
    #: The numbers of the trained models that it was last evaluated with.
    model: frozenset[int]


def _may_overlap(one: Source, other: Source) -> bool:
    return one.chosen is None or other.chosen is None or bool(one.chosen & other.chosen)


def _share_a_part(one: Source, other: Source) -> bool:
    if one.parts or other.parts:
        return any(_share_a_part(a, b) for a in one.parts or [one] for b in other.parts or [other])
    is_one_object = one.identity == other.identity and not (one.sampler or other.sampler)
    return is_one_object and _may_overlap(one, other)


def _hold_the_same(one: Pass, other: Pass, labels: dict[Any, int]) -> bool:
    """Datasets with equal arrays are one that was built twice, as it is to leave out augmentation.
    Or else a flag chooses a part of those arrays, and then their lengths or their labels differ.

    `labels` are those of `one`'s data.
    """
    mine, theirs = one.source, other.source
    is_one_object = mine.identity == theirs.identity
    if not is_one_object and (mine.content is None or mine.content != theirs.content):
        return False
    is_chosen = mine.chosen is not None or theirs.chosen is not None
    if is_chosen or (is_one_object and mine.flags == theirs.flags):
        return True
    differ = [label != other.labels[i] for i, label in labels.items() if i in other.labels]
    if len(differ) >= _LEAST_LABELS and 4 * sum(differ) > len(differ):
        return _share_rows(one.rows, other)
    pairs = (one, other), (other, one)
    return not any(a.state in EXHAUSTED and a.samples + a.batch_size <= b.samples for a, b in pairs)


def _share_rows(evaluated: list[int], trained: Pass) -> bool:
    """Only the first rows were hashed. Those that recur in one pass are duplicates by nature."""
    once = [
        {row for row, n in Counter(rows).items() if n == 1} for rows in (evaluated, trained.rows)
    ]
    expected = len(evaluated) * len(trained.rows) / max(1, trained.samples)
    return len(once[0] & once[1]) >= max(_LEAST_HITS, expected / 2)


def _was_fed(pass_: Pass, first: Pass, fed: set[int]) -> bool:
    """As `_share_rows`, for training that had no loader, and whose size is therefore unknown."""
    once = {row for row, n in Counter(first.inputs).items() if n == 1}
    expected = len(first.inputs) * min(1, len(fed) / max(1, pass_.samples))
    return len(once & fed) >= max(_LEAST_HITS, expected / 2)


class Splits:
    def __init__(self) -> None:
        #: For each source that was trained on: the first pass over it, and the models' numbers.
        self._trained: dict[Source, tuple[Pass, set[int]]] = {}
        #: By models' numbers: the hashes of the first inputs that they had from no loader.
        self._fed: dict[frozenset[int], set[int]] = {}
        self._splits: list[_Split] = []
        self._names: dict[Hashable, str] = {}
        #: For each split's name: the models that it has had. The first is a trained one.
        self._models: dict[str, list[Model | None]] = {}
        #: How often a split has had a model at the present step.
        self._step, self._uses = 0, Counter[Hashable]()

    def note_training(self, passes: Sequence[Pass], models: frozenset[int]) -> None:
        for pass_ in passes:
            if pass_.source not in self._trained and len(self._trained) == _MOST_SOURCES:
                del self._trained[next(iter(self._trained))]
            numbers = self._trained.setdefault(pass_.source, (pass_, set()))[1]
            numbers |= models if len(numbers) < _MOST_SOURCES else set()

    def note_inputs(self, inputs: Callable[[], list[int]], models: frozenset[int]) -> None:
        if models in self._fed or len(self._fed) < _MOST_NAMES:
            fed = self._fed.setdefault(models, set())
            fed.update(inputs() if len(fed) < _MOST_INPUTS else ())

    def is_held_out(self, pass_: Pass, models: frozenset[int]) -> bool:
        """By the samples' indices where the dataset is the same, and else by their values.

        A model that is not known to have been trained may come from any that was.
        """
        first = next((s.first for s in self._splits if s.first.source == pass_.source), pass_)
        fed = (rows for numbers, rows in self._fed.items() if numbers & models or not models)
        if any(_was_fed(pass_, first, rows) for rows in fed):
            return False
        known = self._trained.values()
        own = [each for each, numbers in known if numbers & models or len(numbers) >= _MOST_SOURCES]
        return not any(
            _may_overlap(pass_.source, trained.source)
            if _hold_the_same(pass_, trained, first.labels)
            else _share_rows(first.rows, trained)
            or (
                any(pass_.source.parts + trained.source.parts)
                and _share_a_part(pass_.source, trained.source)
            )
            for trained in own or [each for each, _ in known]
        )

    def name(self, evaluation: Evaluation, model: Model) -> str | None:
        """One name stands for one split and one model. None if there are too many."""
        if (name := self._name_of_data(evaluation, model)) is None:
            return None
        models = self._models.setdefault(name, [None])
        same = (place for place, each in enumerate(models) if each and model.continues(each))
        place = next(same, 0 if models[0] is None and model.is_trained else len(models))
        if evaluation.step != self._step:
            self._step, self._uses = evaluation.step, Counter()
        self._uses[name, place] += 1
        if max(place + 1, uses := self._uses[name, place]) > _MOST_NAMES:
            return None
        models[place : place + 1] = [model]
        # The same data and model with no update in between: other weights were loaded.
        return name + f"_model{place + 1}" * bool(place) + f"_repeat{uses}" * (uses > 1)

    def _name_of_data(self, evaluation: Evaluation, model: Model) -> str | None:
        pass_, site = evaluation.pass_, evaluation.place and evaluation.place.site
        if pass_ is None:
            kind, key = "evaluation", ("site", site)
        else:
            kind = "validation" if self.is_held_out(pass_, model.trained) else "evaluation"
            if (split := self._split_of(pass_, site, evaluation.step, model.trained)) is None:
                return None
            key = ("split", split.key)
        if (kind, key) not in self._names:
            number = 1 + sum(name.startswith(kind) for name in self._names.values())
            if number > _MOST_NAMES:
                return None
            self._names[kind, key] = kind + (str(number) if number > 1 else "")
        return self._names[kind, key]

    def _split_of(
        self, pass_: Pass, site: int | None, step: int, trained: frozenset[int]
    ) -> _Split | None:
        def is_same(split: _Split) -> bool:
            chosen = split.latest.source.chosen == pass_.source.chosen
            is_other = split.latest.source != pass_.source and pass_.rows
            if is_other and set(pass_.rows).isdisjoint(split.first.rows):
                return False
            return chosen and _hold_the_same(split.latest, pass_, split.first.labels)

        def is_renewed(split: _Split) -> bool:
            dataset = split.latest.start.dataset
            is_gone = dataset is None or dataset() is None
            return is_gone and split.site == site and split.step < step and split.model == trained

        split = next((each for each in self._splits if each.latest.source == pass_.source), None)
        split = split or next(filter(is_same, self._splits), None)
        if (split := split or next(filter(is_renewed, self._splits), None)) is None:
            if len(self._splits) == 2 * _MOST_NAMES:
                return None
            self._splits.append(
                split := _Split(pass_, pass_, site, step, len(self._splits), trained)
            )
        if pass_.rows:
            split.first = pass_
        split.latest, split.step, split.model = pass_, step, trained
        return split
