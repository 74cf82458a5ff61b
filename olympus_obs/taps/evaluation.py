"""Losses that no backward pass follows: summing them up, and naming them for what they are."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor

from ..accumulators.stage import Number
from .losses import CLASS_LOSSES, IGNORED, LossCall, number_of
from .passes import LoaderPass, Source

#: By a value's name: its total and its weight, which ranks can add up.
Sums = dict[str, tuple[Any, Any]]

_MOST_CALLS = 8  # Of one function for one batch.
_MOST_SOURCES = 256  # A script may make a new data set for each update.
_MOST_SPLITS = 16  # A script may draw a new subset for each evaluation.


class _Tally:
    def __init__(self) -> None:
        self.total: Number = 0.0
        self.weight: Number = 0
        self.right: Number = 0
        self.counted: Number = 0
        self.unreduced = False

    def add(self, call: LossCall, result: Tensor) -> None:
        total, weight = call.sums(result)
        self.unreduced = call.reduction == "none"
        self.total, self.weight = self.total + total, self.weight + weight
        if call.targets is not None:
            right = (call.labels() == call.targets) & (call.targets != IGNORED)
            self.right = self.right + number_of(right.count_nonzero())
            self.counted = self.counted + call.count


class Evaluation:
    """The losses of one pass over a loader, or else those between two backward passes."""

    def __init__(self, pass_: LoaderPass | None) -> None:
        self.pass_ = pass_
        #: Whether a loss has a graph, so that a backward pass may yet turn this into training.
        self.has_graph = False
        self.calls = 0
        #: Whether the loop reads a batch ahead, so that one is left when the loader has ended.
        self.lags = pass_ is not None and (pass_.taken > 1 or pass_.ended)
        # By function, and by which of that function's calls for a batch it is.
        self._tallies: dict[str, list[_Tally]] = {}
        self._in_batch: dict[str, int] = {}
        self._batch: object = None

    def add(self, call: LossCall, result: Tensor) -> None:
        self.calls += 1
        self.has_graph = self.has_graph or result.requires_grad
        batch = self.calls if self.pass_ is None else (self.pass_.taken, self.pass_.ended)
        if batch != self._batch:
            self._batch, self._in_batch = batch, {}
        index = self._in_batch[call.name] = min(self._in_batch.get(call.name, -1) + 1, _MOST_CALLS)
        tallies = self._tallies.setdefault(call.name, [])
        if index == len(tallies):
            tallies.append(_Tally())
        tallies[index].add(call, result)

    def is_full(self) -> bool:
        """Whether the batch that was left at the loader's end has had all its calls."""
        assert self.pass_ is not None
        expected = {name: len(tallies) for name, tallies in self._tallies.items()}
        had = {name: index + 1 for name, index in self._in_batch.items()}
        return self._batch == (self.pass_.taken, True) and had == expected

    def sums(self, prefix: str, training_loss: str | None, terms: Container[str]) -> Sums:
        """`training_loss` is the function that is the whole of the training loss, if one is.

        `terms` are the functions that training takes with no mask. What the loop does with an
        unreduced result has no graph to show it, so it counts only for one of those.
        """
        same = CLASS_LOSSES if training_loss in CLASS_LOSSES else (training_loss,)
        found = {
            name: _distinct(known)
            for name, tallies in self._tallies.items()
            if (known := [each for each in tallies if name in terms or not each.unreduced])
        }
        found = {name: tallies for name, tallies in found.items() if len(tallies) <= _MOST_CALLS}
        sums: Sums = {}
        for name, tallies in found.items():
            is_loss = name in same and sum(len(found.get(n or "", ())) for n in same) == 1
            for index, tally in enumerate(tallies):
                label = "loss" if is_loss else name if len(tallies) == 1 else f"{name}_{index}"
                sums[f"{prefix}_{label}"] = float(tally.total), float(tally.weight)
        scored = [tally for tallies in found.values() for tally in tallies if tally.counted]
        if len(scored) == 1:
            sums[f"{prefix}_accuracy"] = float(scored[0].right), float(scored[0].counted)
        return sums


def _distinct(tallies: list[_Tally]) -> list[_Tally]:
    """A model may compute its loss, and the loop the same again."""
    first = tallies[0]
    alike = all(each.total == first.total and each.weight == first.weight for each in tallies[1:])
    return [first] if alike else tallies


def means(shares: Iterable[Sums]) -> dict[str, float]:
    totals: Sums = {}
    for sums in shares:
        for name, (total, weight) in sums.items():
            before = totals.get(name, (0.0, 0.0))
            totals[name] = before[0] + total, before[1] + weight
    return {name: total / weight for name, (total, weight) in totals.items() if weight}


class Splits:
    """Names the data that is evaluated, in the order in which it first was."""

    def __init__(self) -> None:
        #: The data that updates have been made from.
        self._training: deque[Source] = deque(maxlen=_MOST_SOURCES)
        self._held_out: list[tuple[Source, Any]] = []

    def note_training(self, passes: Iterable[LoaderPass]) -> None:
        for pass_ in passes:
            if pass_.source not in self._training:
                self._training.appendleft(pass_.source)

    def is_held_out(self, pass_: LoaderPass | None) -> bool:
        return pass_ is not None and not any(map(pass_.source.overlaps, self._training))

    def name_of(self, pass_: LoaderPass | None) -> str:
        if pass_ is None or not self.is_held_out(pass_):
            return "evaluation"
        for index, (source, dataset) in enumerate(self._held_out):
            # It may have been filled anew, or freed and built again.
            renewed = dataset is not None and (dataset is pass_.dataset or dataset() is None)
            if source == pass_.source or (renewed and source[1:] == pass_.source[1:]):
                self._held_out[index] = pass_.source, pass_.dataset
                break
        else:
            if (index := len(self._held_out)) == _MOST_SPLITS:
                return "evaluation"
            self._held_out.append((pass_.source, pass_.dataset))
        return f"validation{index + 1 if index else ''}"


class Evaluations:
    """Those that are under way."""

    def __init__(self) -> None:
        self._open: dict[LoaderPass | None, Evaluation] = {}
        #: The pass that gave the latest batch.
        self.latest: LoaderPass | None = None

    def current_pass(self) -> LoaderPass | None:
        """The pass whose batch a loss would be of, unless that pass trains."""
        pass_ = self.latest
        if pass_ is None or pass_.trains or pass_.abandoned:
            return None
        if not pass_.ended:
            return pass_
        if (evaluation := self._open.get(pass_)) is None:
            return pass_ if pass_.taken == 1 and not pass_.scored else None
        return pass_ if evaluation.lags and not evaluation.is_full() else None

    def add(self, pass_: LoaderPass | None, call: LossCall, result: Tensor) -> Evaluation:
        if (evaluation := self._open.get(pass_)) is None:
            evaluation = self._open[pass_] = Evaluation(pass_)
        evaluation.add(call, result)
        return evaluation

    def take(self, everything: bool) -> list[Evaluation]:
        """All of them, or those that are surely over."""
        taken = [
            each
            for pass_, each in self._open.items()
            if everything
            or pass_ is None
            or pass_.abandoned
            or (pass_.ended and not each.has_graph and (not each.lags or pass_ is not self.latest))
        ]
        for each in taken:
            del self._open[each.pass_]
        return taken

    def __len__(self) -> int:
        return len(self._open)
