"""Telling models apart by their weights, whichever optimizers train them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from typing import Any, NamedTuple

#: By their ids. A weak reference shows whether an id still stands for the same weight.
Weights = Mapping[int, Any]


def _is_alive(reference: Any) -> bool:
    return reference is None or reference() is not None


class Model(NamedTuple):
    """What an evaluation ran."""

    #: The numbers of the trained models that it is made of. An average or a teacher has none.
    trained: frozenset[int]
    #: In the order of running. Empty if that was not seen.
    weights: Weights
    site: int | None = None
    #: Whether other values were in those weights for the while, as those of their average.
    is_swapped: bool = False

    @property
    def is_trained(self) -> bool:
        return not self.is_swapped and bool(self.trained or not self.weights)

    def continues(self, earlier: Model) -> bool:
        """Whether it is that model, or takes its place: a fresh copy, or a new head on its body."""
        if (self.is_trained, self.is_swapped) != (earlier.is_trained, earlier.is_swapped):
            return False
        if not (self.weights and earlier.weights):
            return self.trained == earlier.trained or not (self.trained and earlier.trained)
        if self.trained and self.trained == earlier.trained:
            return not self.weights.keys().isdisjoint(earlier.weights)
        head, reference = list(earlier.weights.items())[-1]
        if _is_alive(reference):
            is_renewed = self.weights.keys() == earlier.weights.keys()
            return is_renewed or (not (self.trained or earlier.trained) and head in self.weights)
        is_akin = bool(self.trained & earlier.trained) or not self.trained
        return is_akin and self.site == earlier.site


class Models:
    """Weights that are trained together have one number, and keep it when others join them."""

    def __init__(self) -> None:
        #: The numbers of those that were trained last.
        self.present: frozenset[int] = frozenset()
        self._known: dict[int, tuple[int, Any]] = {}
        self._latest: Weights = {}
        self._numbers = count()

    def numbers_of(self, ids: Any) -> frozenset[int]:
        known = [self._known[each] for each in self._known.keys() & ids]
        return frozenset([number for number, held in known if held is None or held() is not None])

    def note_training(self, weights: Weights) -> None:
        if weights != self._latest:
            self._known = {i: each for i, each in self._known.items() if _is_alive(each[1])}
            self.present = self.numbers_of(weights) or frozenset([next(self._numbers)])
            first, self._latest = min(self.present), weights
            self._known = {i: (first, held) for i, held in weights.items()} | self._known

    def renew(self) -> None:
        """The present model has been initialized anew."""
        self._known = {i: each for i, each in self._known.items() if each[0] not in self.present}
        weights, self._latest = self._latest, {}
        self.note_training(weights)

    def that_ran(
        self, weights: Weights, held: set[int], site: int | None, is_swapped: bool
    ) -> Model:
        trained = self.numbers_of(weights) or self.numbers_of(held) if weights else self.present
        return Model(trained, weights, site, is_swapped and bool(trained))
