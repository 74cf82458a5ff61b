"""Naming an evaluation for what is known of its data and its model."""

from __future__ import annotations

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


class Splits:
    def __init__(self) -> None:
        #: The first pass over each source that the present model was trained on.
        self.training: dict[Source, Pass] = {}
        self._splits: list[_Split] = []
        self._names: dict[Hashable, str] = {}
        #: For each name: the latest step, and how many evaluations it has had there.
        self._uses: dict[str, tuple[int, int]] = {}

    def note_training(self, pass_: Pass) -> None:
        if pass_.source not in self.training and len(self.training) == _MOST_SOURCES:
            del self.training[next(iter(self.training))]
        self.training.setdefault(pass_.source, pass_)

    def is_held_out(self, pass_: Pass) -> bool:
        """By the samples' indices where the dataset is the same, and else by their values."""
        first = next((s.first for s in self._splits if s.first.source == pass_.source), pass_)
        for trained in self.training.values():
            if _hold_the_same(pass_, trained):
                if _may_overlap(pass_.source, trained.source):
                    return False
            elif trained.rows:
                # Only the first rows were hashed. A few may be duplicates that the data came with.
                hits = sum(map(set(trained.rows).__contains__, first.rows))
                if hits >= max(
                    _LEAST_HITS, len(first.rows) * len(trained.rows) / trained.samples / 2
                ):
                    return False
        return True

    def name(self, evaluation: Evaluation, by_trained_model: bool) -> str | None:
        """One name stands for one split and one model. None if there are too many."""
        pass_, site = evaluation.pass_, evaluation.place and evaluation.place.site
        if pass_ is None:
            kind, key = "evaluation", ("site", site)
        else:
            kind = "validation" if self.is_held_out(pass_) else "evaluation"
            if (split := self._split_of(pass_, site, evaluation.step)) is None:
                return None
            key = ("split", split.key)
        if (kind, key) not in self._names:
            number = 1 + sum(name.startswith(kind) for name in self._names.values())
            if number > _MOST_NAMES:
                return None
            self._names[kind, key] = kind + (str(number) if number > 1 else "")
        name = self._names[kind, key]
        # The same data once more, with no update in between, is for other weights: an average's.
        stem = name if by_trained_model else f"{name}_model"
        step, uses = self._uses.get(stem, (0, 0))
        uses = uses + 1 if step == evaluation.step else 1
        self._uses[stem] = evaluation.step, uses
        if uses > _MOST_NAMES:
            return None
        if by_trained_model:
            return name if uses == 1 else f"{name}_repeat{uses}"
        return f"{stem}{uses + 1}"

    def _split_of(self, pass_: Pass, site: int | None, step: int) -> _Split | None:
        def is_same(split: _Split) -> bool:
            chosen = split.latest.source.chosen == pass_.source.chosen
            return chosen and _hold_the_same(split.latest, pass_)

        def is_renewed(split: _Split) -> bool:
            dataset = split.latest.start.dataset
            is_gone = dataset is None or dataset() is None
            return is_gone and split.site == site and split.step < step

        split = next(filter(is_same, self._splits), None)
        if (split := split or next(filter(is_renewed, self._splits), None)) is None:
            if len(self._splits) == 2 * _MOST_NAMES:
                return None
            self._splits.append(split := _Split(pass_, pass_, site, step, len(self._splits)))
        if pass_.rows:
            split.first = pass_
        split.latest, split.step = pass_, step
        return split
