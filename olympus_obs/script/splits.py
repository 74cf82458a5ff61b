"""Naming an evaluation for what is known of its data and its model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from ..probes.events import Source
from .evaluations import Evaluation
from .passes import EXHAUSTED, Pass

_MOST_SOURCES = 256  # A script may make a new dataset for each update.
_MOST_NAMES = 16  # A script may draw a new subset for each evaluation.
_LEAST_HITS = 3


@dataclass
class _Split:
    """Data that is evaluated."""

    first: Pass
    latest: Pass
    site: int | None
    step: int
    key: int


def _may_overlap(one: Source, other: Source) -> bool:
    return one.chosen is None or other.chosen is None or bool(one.chosen & other.chosen)


def _hold_the_same(one: Pass, other: Pass) -> bool:
    """Datasets with equal arrays are one that was built twice, as it is to leave out augmentation.
    Or else each takes a part of those arrays, and then their lengths differ.
    """
    if one.source.identity == other.source.identity:
        return True
    if one.source.content is None or one.source.content != other.source.content:
        return False
    if one.source.chosen is not None or other.source.chosen is not None:
        return True
    pairs = (one, other), (other, one)
    return not any(a.state in EXHAUSTED and a.samples + a.batch_size <= b.samples for a, b in pairs)


def _share_rows(evaluated: list[int], trained: Pass) -> bool:
    """Only the first rows were hashed. Those that recur in one pass are duplicates by nature."""
    once = [
        {row for row, n in Counter(rows).items() if n == 1} for rows in (evaluated, trained.rows)
    ]
    expected = len(evaluated) * len(trained.rows) / max(1, trained.samples)
    return len(once[0] & once[1]) >= max(_LEAST_HITS, expected / 2)


class Splits:
    def __init__(self) -> None:
        #: The first pass over each source that the present model was trained on, and over each
        #: that any model was.
        self.training: dict[Source, Pass] = {}
        self._ever: dict[Source, Pass] = {}
        self._splits: list[_Split] = []
        self._names: dict[Hashable, str] = {}
        #: For each split's name: the models that it has had, the one with the plain name first.
        self._models: dict[str, list[Hashable]] = {}
        #: How often a split has had a model at the present step.
        self._step, self._uses = 0, Counter[Hashable]()

    def note_training(self, pass_: Pass) -> None:
        for passes in (self.training, self._ever):
            if pass_.source not in passes and len(passes) == _MOST_SOURCES:
                del passes[next(iter(passes))]
            passes.setdefault(pass_.source, pass_)

    def is_held_out(self, pass_: Pass, from_all_models: bool = False) -> bool:
        """By the samples' indices where the dataset is the same, and else by their values."""
        first = next((s.first for s in self._splits if s.first.source == pass_.source), pass_)
        return not any(
            _may_overlap(pass_.source, trained.source)
            if _hold_the_same(pass_, trained)
            else _share_rows(first.rows, trained)
            for trained in (self._ever if from_all_models else self.training).values()
        )

    def name(self, evaluation: Evaluation, model: int | None) -> str | None:
        """One name stands for one split and one model. None if there are too many.

        `model` is the number of a trained one, and None for any other, such as an average.
        """
        if (name := self._name_of_data(evaluation, model is None)) is None:
            return None
        if evaluation.step != self._step:
            self._step, self._uses = evaluation.step, Counter()
        self._uses[name, model] += 1
        if (uses := self._uses[name, model]) > _MOST_NAMES:
            return None
        key = (None, uses) if model is None else model
        # One that is evaluated before any training, as a teacher is, is not what the run is about.
        models = self._models.setdefault(name, [0] if model is None and not self._step else [])
        models += [key] * (key not in models)
        name += f"_model{models.index(key) + 1}" * bool(models.index(key))
        # The same data and model with no update in between: other weights were loaded.
        return name if model is None or uses == 1 else f"{name}_repeat{uses}"

    def _name_of_data(self, evaluation: Evaluation, by_another_model: bool) -> str | None:
        pass_, site = evaluation.pass_, evaluation.place and evaluation.place.site
        if pass_ is None:
            kind, key = "evaluation", ("site", site)
        else:
            kind = "validation" if self.is_held_out(pass_, by_another_model) else "evaluation"
            if (split := self._split_of(pass_, site, evaluation.step)) is None:
                return None
            key = ("split", split.key)
        if (kind, key) not in self._names:
            number = 1 + sum(name.startswith(kind) for name in self._names.values())
            if number > _MOST_NAMES:
                return None
            self._names[kind, key] = kind + (str(number) if number > 1 else "")
        return self._names[kind, key]

    def _split_of(self, pass_: Pass, site: int | None, step: int) -> _Split | None:
        def is_same(split: _Split) -> bool:
            chosen = split.latest.source.chosen == pass_.source.chosen
            is_other = split.latest.source != pass_.source and pass_.rows
            if is_other and set(pass_.rows).isdisjoint(split.first.rows):
                return False
            return chosen and _hold_the_same(split.latest, pass_)

        def is_renewed(split: _Split) -> bool:
            dataset = split.latest.start.dataset
            is_gone = dataset is None or dataset() is None
            return is_gone and split.site == site and split.step < step

        split = next((each for each in self._splits if each.latest.source == pass_.source), None)
        split = split or next(filter(is_same, self._splits), None)
        if (split := split or next(filter(is_renewed, self._splits), None)) is None:
            if len(self._splits) == 2 * _MOST_NAMES:
                return None
            self._splits.append(split := _Split(pass_, pass_, site, step, len(self._splits)))
        if pass_.rows:
            split.first = pass_
        split.latest, split.step = pass_, step
        return split
