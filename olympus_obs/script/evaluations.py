"""Losses that no backward pass follows, summed up into evaluations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..losses.weighing import total
from ..probes.events import CLASS_LOSSES, LossCalled, Place, Sums
from .passes import Pass
from .updates import Rounds, Use

_MOST_CALLS = 8  # Of one function for one batch.


class _Tally:
    """Of one function, or of one of its calls for each batch."""

    def __init__(self, event: LossCalled) -> None:
        self.reduction = event.call.reduction
        self.sums = event.sums or Sums(0.0, 0)
        #: The latest batch's sums for each of its samples.
        self.last = event.by_sample
        self.rows, self.items = event.call.rows, event.call.items

    def add(self, event: LossCalled) -> None:
        assert event.sums is not None
        self.sums = Sums(*map(total, zip(self.sums, event.sums, strict=True)))
        self.last = event.by_sample
        self.rows, self.items = self.rows + event.call.rows, self.items + event.call.items

    def counts(self, use: Use | None, samples: int) -> bool:
        """No graph shows what the loop does with an unreduced result. So that counts only if
        training takes the function with no mask, and no padding is left for the loop to mask; or
        if it has one class for each sample, as beneath a focal loss.
        """
        if self.reduction != "none" or use is None:
            return self.reduction != "none" or 0 < self.items == samples
        return not use.pads or float(self.sums.count) < self.items

    def divisor(self, per: str | None, samples: int) -> float | None:
        """What gives the training loss on its batches. None for the weight of torch's mean."""
        if per == "weight" or (per == "items" and self.reduction != "none"):
            return None
        count = float(self.sums.count) if self.items else self.rows
        return {"count": count, "rows": self.rows, "items": self.items}.get(per or "", samples)


class Share(NamedTuple):
    """One rank's part of an evaluation, in plain numbers."""

    #: By a value's name: its total and its weight.
    sums: dict[str, tuple[float, float]]
    #: Where a sampler pads the ranks' parts, it repeats early samples at the end. So these are the
    #: indices of the first batch and of the last, and by name, the sums of each sample in the last.
    first: Sequence[Any] = ()
    last: Sequence[Any] = ()
    by_sample: dict[str, list[tuple[float, float]]] = {}  # noqa: RUF012 (it is never changed)


class Evaluation:
    """The losses of one pass over a loader, or else those of one place between two updates."""

    def __init__(self, pass_: Pass | None, place: Place | None, step: int) -> None:
        self.pass_, self.place, self.step = pass_, place, step
        #: Whether a loss has a graph, so that a backward pass may yet turn this into training.
        self.has_graph = False
        #: The parameters that ran for its first batch, if that was seen.
        self.weights: dict[int, Any] = {}
        #: All that the modules which ran hold, since a weight may be used with no call of its own.
        self.held: set[int] = set()
        #: As `LossCalled` has it.
        self.are_back: Callable[[], bool] | None = None
        #: Such as "validation". It is given once the evaluation is over.
        self.name = ""
        #: Its calls and the batches that they were of, and the pass's batches at the latest call.
        self.calls = self.batches = self.fetched = 0
        #: Whether the loop reads a batch ahead, so that one is left when the loader has ended.
        self.lags = pass_ is not None and pass_.batches == 2 and not pass_.was_evaluated
        #: Whether it goes on with a pass that an earlier one began, and so may outlast that pass.
        self.goes_on = pass_ is not None and pass_.was_evaluated
        self._samples = 0
        #: The rows of its first three batches.
        self.rows: list[int] = []
        self._tallies: dict[str, list[_Tally]] = {}
        self._in_batch: dict[str, int] = {}

    def start_batch(self, size: int = 0) -> None:
        self.batches, self._in_batch = self.batches + 1, {}
        self._samples += size

    def add(self, event: LossCalled) -> None:
        self.calls += 1
        self.has_graph = self.has_graph or event.has_graph
        if not self._in_batch and len(self.rows) < 3:
            self.rows.append(event.call.rows)
        name = event.call.name
        index = self._in_batch[name] = min(self._in_batch.get(name, -1) + 1, _MOST_CALLS)
        if index == len(tallies := self._tallies.setdefault(name, [])):
            tallies.append(_Tally(event))
        else:
            tallies[index].add(event)

    def has_room_for(self, name: str) -> bool:
        """Whether the present batch has had fewer calls of that function than the others."""
        return self._in_batch.get(name, -1) + 1 < len(self._tallies.get(name, ()))

    def is_on_device(self) -> bool:
        tallies = (tally for each in self._tallies.values() for tally in each)
        return not all(isinstance(tally.sums.total, float) for tally in tallies)

    def share(self, rounds: Rounds) -> Share:
        """It reads the device."""
        objective, functions = rounds.objective, rounds.functions
        samples = self._samples if self.pass_ is None or self.goes_on else self.pass_.samples
        found = {
            name: _distinct(known)
            for name, tallies in self._tallies.items()
            if (
                known := [
                    t
                    for t in tallies
                    if t.counts(functions.get(name), 0 if rounds.masks else samples)
                ]
            )
            and len(tallies) <= _MOST_CALLS
        }
        same = CLASS_LOSSES if objective.function in CLASS_LOSSES else (objective.function,)
        is_alone = sum(len(tallies) for name, tallies in found.items() if name in same) == 1
        # For each value: its tally, where its total is among the sums, and any other divisor.
        values: dict[str, tuple[_Tally, int, float | None]] = {}
        for name, tallies in found.items():
            for index, tally in enumerate(tallies):
                divisor = tally.divisor(objective.per, samples)
                is_alike = divisor is None or (divisor and tally.reduction != "mean")
                if name in same and is_alone and (is_alike or divisor == float(tally.sums.weight)):
                    values["loss"] = tally, 0, divisor
                else:
                    by_sample = functions.get(name, Use()).by_sample and tally.reduction == "sum"
                    rows = tally.rows if by_sample else None
                    values[name if len(tallies) == 1 else f"{name}_{index}"] = tally, 0, rows
        scored = [tally for tallies in found.values() for tally in tallies if tally.sums.count]
        if len(scored) == 1:
            values["accuracy"] = scored[0], 2, None
        share, pass_ = Share({}), self.pass_
        if pass_ is not None and pass_.start.sharded and pass_.last_indices:
            first = pass_.first_indices or () if pass_.batches > 1 else ()
            share = Share({}, first, pass_.last_indices, {})
        for name, (tally, at, divisor) in values.items():
            weight = float(tally.sums[at + 1])
            share.sums[name] = float(tally.sums[at]), divisor or weight
            if share.last and tally.last is not None and len(tally.last) == len(share.last):
                each = None if divisor in (None, weight) else (divisor or 0) / samples
                share.by_sample[name] = [(r[at], each or r[at + 1]) for r in tally.last.tolist()]
        return share


def _distinct(tallies: list[_Tally]) -> list[_Tally]:
    """A model may compute its loss, and the loop the same again."""
    return tallies[:1] if all(each.sums == tallies[0].sums for each in tallies[1:]) else tallies


def means(shares: Sequence[Share]) -> dict[str, float]:
    """Over all ranks, with each sample once. A value that cannot be had so is left out."""
    seen = {index for share in shares for index in share.first}
    totals: dict[str, list[float]] = {}
    lost: set[str] = set()
    for share in shares:
        repeated = []
        for place, index in enumerate(share.last):
            repeated += [place] * (index in seen)
            seen.add(index)
        for name, sums in share.sums.items():
            if repeated and name not in share.by_sample:
                lost.add(name)
                continue
            both = totals.setdefault(name, [0.0, 0.0])
            for side in (0, 1):
                both[side] += sums[side] - sum(share.by_sample[name][at][side] for at in repeated)
    return {name: a / b for name, (a, b) in totals.items() if b and name not in lost}
