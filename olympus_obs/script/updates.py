"""Grouping backward passes and optimizers' steps into updates."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..losses.accumulation import Accumulation, may_be_short, share_a_batch
from ..losses.weighing import Weighed, main_term
from ..probes.events import (
    IGNORED,
    BackwardFailed,
    Formula,
    LossCall,
    Number,
    OptimizerInfo,
    OptimizersFound,
    Rate,
    Repeated,
    StepEnded,
    Term,
    WeightsMoved,
    build,
)
from .passes import Pass

_MOST_PARTS = 4096
_MOST_SLOTS = 16
_IDLE = 100  # An optimizer that has missed so many updates is no longer waited for.


class Part(NamedTuple):
    """A backward pass."""

    loss: Formula | None
    #: The samples of its batch; 0 if that is unknown, or if an earlier pass had the same batch.
    size: int = 0
    passes: Sequence[Pass] = ()
    #: The ids of what it reaches and the losses that it holds, if its graph was walked.
    leaves: frozenset[int] | None = None
    calls: tuple[LossCall, ...] = ()


@dataclass(slots=True)
class Slot:
    """An optimizer's place in the loop. One that replaces it, as at a new fold, takes it over."""

    optimizer: OptimizerInfo | None
    #: In the order of the first steps. None before that.
    number: int | None = None
    #: The latest update that it took part in.
    update: int = -1
    accumulation: Accumulation = field(default_factory=Accumulation)
    #: Whether its groups have had different rates, and so have a name each.
    by_group: bool = False


class Turn(NamedTuple):
    """An optimizer's step, with the backward passes that no other had used."""

    slot: Slot
    parts: list[Part]
    rates: tuple[Rate, ...] = ()
    skipped: bool = False
    #: False if the gradients of earlier passes were thrown away.
    whole: bool = True


class Update(NamedTuple):
    turns: list[Turn]
    #: By the names that they are logged under.
    losses: dict[str, Number]
    rates: dict[str, Number]
    #: Its samples, and what its losses weigh in a mean over updates.
    size: int
    weight: Number
    #: The loss's one term over classes, from each of its parts, if it has such a term.
    classified: list[Term]
    #: True if a `GradScaler` held every optimizer back.
    skipped: bool
    #: Where the loss has terms that are averaged apart.
    weighed: Weighed | None = None
    #: Where optimizers have losses of their own, what each of those weighs.
    weights: dict[str, Number] | None = None
    #: For a series of usual updates: how many, the loss and weight of each before the last,
    #: and when that one ended.
    length: int = 1
    earlier: Sequence[tuple[Number, Number]] = ()
    ended: float | None = None


class Objective(NamedTuple):
    """What training has shown of its loss, by which evaluations are named."""

    #: The function whose mean is the whole loss, if one is, and the `UpdateLoss.per` of that.
    function: str | None = None
    per: str | None = None


class Use(NamedTuple):
    """How training takes a loss function."""

    #: Whether it sums it beside other terms, so that the loss has its sum for a sample.
    by_sample: bool = False
    #: Whether it has the function leave targets out.
    pads: bool = False


class Rounds:
    """Optimizers that take turns make one update. It is over once all of them have stepped; or
    else when one is about to step again, or the loop moves on to another batch.
    """

    def __init__(self) -> None:
        #: The steps of the update under way, and the backward passes that no step has used yet.
        self.turns: list[Turn] = []
        self.parts: list[Part] = []
        #: The optimizers that are waited for, by their numbers.
        self.slots: dict[int, Slot] = {}
        self.closed = 0
        #: Whether optimizers have backward passes of their own, so that there is no one `loss`.
        self.several = False
        #: Whether the loop runs the passes of several optimizers first, and then all their steps.
        self.interleaves = False
        self.objective = Objective()
        #: The functions that training takes with no mask.
        self.functions: dict[str, Use] = {}
        #: Whether a mask has chosen the items of any term.
        self.masks = False
        #: Whether a probe has seen a step, and whether weights have moved since the latest pass.
        self.has_stepped = False
        self.moved: WeightsMoved | None = None
        #: Within a step that has a closure: the passes that this has run.
        self.closure_passes: int | None = None
        #: The passes since the last step whose gradients were thrown away, and the size of their
        #: batch if the next pass has it too.
        self.discarded = self.discarded_size = 0
        self._whole = True
        self._unused: frozenset[int] = frozenset()
        self._numbered: list[Slot] = []
        self._replaced: deque[int] = deque(maxlen=_MOST_SLOTS)
        self._leaders: deque[int | None] = deque(maxlen=_MOST_SLOTS)
        self._classifiers: set[int | None] = set()
        self._by_hand = Slot(None, 0)
        self._rates_by_slot = False

    def expect(self, found: OptimizersFound) -> None:
        self.slots = {info.number: Slot(info) for info in found.optimizers} | self.slots
        self._unused = found.unused

    def add(self, part: Part) -> None:
        if self.closure_passes is not None:
            self.closure_passes += 1
            if self.closure_passes > 1:  # The first has the loss that `step` returns.
                return
        if len(self.parts) == _MOST_PARTS:
            self.discard(same_batch=False)
        self.parts.append(part)
        self.discarded_size, self.moved = 0, None

    def drop_part(self, event: BackwardFailed) -> None:
        del self.parts[-1:]

    def take_parts(self) -> list[Part]:
        parts, self.parts = self.parts, []
        return parts

    def discard(self, same_batch: bool) -> None:
        parts, self._whole = self.take_parts(), False
        self.discarded += len(parts)
        self.discarded_size = parts[0].size if same_batch else 0

    def note_move(self, event: WeightsMoved) -> None:
        self.moved = event

    def is_done_by_hand(self, same_batch: bool = False, cleared: bool = False) -> bool:
        """Whether the open passes have had their update, with no step that a probe could see."""
        if not self.parts or self.closure_passes is not None:
            return False
        if same_batch and self.slots and self.parts[0].size:
            return False  # Sharpness-aware training moves the weights before its second pass.
        if self.has_stepped:
            return self.moved is not None and cleared and bool(self.parts[0].size)
        return self.moved is not None or (cleared and not self.slots)

    def step_by_hand(self) -> None:
        """The optimizer that has the weights may have made that step, in compiled code."""
        optimizer, rates = self.moved or WeightsMoved()
        if optimizer is not None and optimizer.number not in self.slots:
            self.meet(optimizer)
        has_stepped = self.has_stepped
        self.step(self._by_hand if optimizer is None else self.slots[optimizer.number], rates)
        self.has_stepped = has_stepped

    def meet(self, optimizer: OptimizerInfo) -> OptimizerInfo | None:
        """Finds a new optimizer its slot. Returns the one that it replaces, if any."""
        idle = [slot for slot in self._numbered if slot.update < self.closed and slot.optimizer]
        alike = [
            slot
            for slot in idle
            if (old := slot.optimizer) is not None
            and (old.shapes == optimizer.shapes or old.parameters & optimizer.parameters)
            and optimizer.number not in self._replaced
        ]
        if len(self._numbered) >= _MOST_SLOTS:
            alike = alike or sorted(idle, key=lambda slot: slot.update)
        own = [slot for slot in self._numbered if slot.optimizer is optimizer]
        slot = next(iter(own + alike), None) or Slot(None)
        old, slot.optimizer = slot.optimizer, optimizer
        if old is not None and old is not optimizer:
            self.slots.pop(old.number, None)
            self._replaced.append(old.number)
            if slot.number in self._leaders and len(self._leaders) > 1:
                self._leaders.remove(slot.number)  # Its return is a new phase.
        self.slots[optimizer.number] = slot
        return None if old is optimizer else old

    def step(self, slot: Slot, rates: tuple[Rate, ...] = (), skipped: bool = False) -> None:
        parts = self.parts
        if slot.number is None:
            slot.number = len(self._numbered)
            self._numbered.append(slot)
        self.parts, slot.update = [], self.closed
        if len(parts) > 1 and len(self.slots) > 1 and slot.optimizer is not None:
            own = slot.optimizer.parameters
            self.parts = [part for part in parts if part.leaves and own.isdisjoint(part.leaves)]
            parts = [part for part in parts if not part.leaves or not own.isdisjoint(part.leaves)]
            self.interleaves = self.interleaves or bool(self.parts and parts)
        self.turns.append(Turn(slot, parts, rates, skipped, self._whole))
        self._whole = self.has_stepped = True
        self.discarded, self.moved, self.closure_passes = 0, None, None

    def usual_update(self, slot: Slot, event: StepEnded) -> Update | None:
        """`step`, `close` and `describe` in one call, for the update that most loops repeat: one
        optimizer, one backward pass, and one loss function's mean. None for any other.
        """
        parts, rates, is_again = self.parts, event.rates, slot.update == self.closed - 1 >= 0
        is_alone = len(self.slots) == len(parts) == 1 and not (self.turns or self._rates_by_slot)
        if not (is_again and is_alone and self._whole) or event.skipped:
            return None
        loss, size, passes, _, calls = parts[0]
        losses, weight, classified = {}, size or 1, []
        if loss is not None:
            term = loss.terms[0]
            if len(loss.terms) > 1 or loss.factors or calls or term.call is None:
                return None
            if term.call.reduction != "mean" or self.objective != (term.call.name, "weight"):
                return None
            losses, weight = {"loss": loss.value}, term.weight
            size = size if passes else term.samples
            classified = [] if term.targets is None or len(self._classifiers) > 1 else [term]
        self.parts, slot.update, self.closed = [], self.closed, self.closed + 1
        self.moved = self.closure_passes = None
        turns = [build(Turn, (slot, parts, rates, False, True))]
        named = self._named_rates(turns[0])
        return Update(turns, losses, named, size, weight, classified, False)

    def repeat(self, event: Repeated) -> Update:
        """For more of what `usual_update` has taken."""
        slot, count = self.slots[event.optimizer.number], len(event.sizes)
        self.closed += count
        slot.update = self.closed - 1
        turn, size = build(Turn, (slot, [], event.rates, False, True)), sum(event.sizes)
        losses, weight, earlier, classified = {}, size or 1, [], []
        if event.means:
            values, weights, samples = zip(*event.means, strict=True)
            *earlier, (losses["loss"], weight) = zip(values, weights, strict=True)
            size, has_classes = size or sum(samples), event.terms[0].targets is not None
            classified = event.terms if has_classes and len(self._classifiers) < 2 else []
        fields = [turn], losses, self._named_rates(turn), size, weight, classified, False, None
        return build(Update, (*fields, None, count, earlier, event.time))

    def may_be_short(self, turns: list[Turn]) -> bool:
        """Whether only the next update can tell, as in a loop that steps when `i % 4 == 0`."""
        parts = turns[0].parts if len(turns) == 1 and not self.several else []
        return len(parts) == 1 and (loss := parts[0].loss) is not None and may_be_short(loss)

    def close(self) -> list[Turn]:
        turns, self.turns = self.turns, []
        if len(turns) < len(self.slots):
            self._review_absent(turns)
        leaders = self._leaders
        for slot, parts, _, _, _ in turns:
            # An optimizer that hands over for good, as at a new phase, is no rival.
            if parts and (not leaders or leaders[-1] != slot.number):
                has_rival = len(turns) > 1 and sum(bool(turn.parts) for turn in turns) > 1
                self.several = self.several or has_rival or slot.number in leaders
                leaders.append(slot.number)
        self.closed += 1
        return turns

    def _review_absent(self, turns: list[Turn]) -> None:
        stepped = [info.parameters for turn in turns if (info := turn.slot.optimizer) is not None]
        for number, slot in list(self.slots.items()):
            if slot.number is None and not self.closed and slot.optimizer is not None:
                # A new one for other weights is yet to take its turn, as a generator's is.
                is_apart = all(map(slot.optimizer.parameters.isdisjoint, stepped))
                self.several |= self.has_stepped and is_apart and number in self._unused
            is_left_over = slot.number is None and number not in self._unused
            if stepped and (is_left_over or self.closed - slot.update > _IDLE):
                del self.slots[number]

    def describe(self, turns: list[Turn]) -> Update:
        losses: dict[str, Number] = {}
        rates: dict[str, Number] = {}
        weights: dict[str, Number] = {}
        classified: list[Term] = []
        size, weighed, skipped = 0, Weighed(), True
        self._rates_by_slot = self._rates_by_slot or self.several or len(turns) > 1
        for turn in turns:
            slot, parts = turn.slot, turn.parts
            skipped = skipped and turn.skipped
            if not turn.skipped:
                rates |= self._named_rates(turn)
            for part in parts:
                size += part.size
            if not parts or (loss := parts[0].loss) is None:
                continue
            classified = self._classified(turn) or classified
            sent = [part.loss for part in parts if part.loss and part.loss.value is not None]
            if len(sent) < len(parts):
                continue
            sizes = [part.size for part in parts]
            mean = slot.accumulation.mean_of(sizes, sent, turn.whole, self.several)
            name = "loss" if mean.sure else "backward_loss"
            name += f"_{slot.number}" * self.several
            losses[name] = mean.value
            if self.several and mean.weighed.weight is not None:
                weights[name] = mean.weighed.weight
            weighed, function = Weighed() if self.several else mean.weighed, None
            for term in loss.terms:
                self.masks |= term.varies
                if term.call is not None:
                    function = term.call.name
                    is_term = len(loss.terms) > 1 and not term.call.classes
                    had_padding = function in self.functions and self.functions[function].pads
                    self.functions[function] = Use(
                        is_term and term.call.reduction == "sum", had_padding or _pads(term.call)
                    )
            is_whole = mean.sure and mean.per is not None and not self.several
            self.objective = Objective(function, mean.per) if is_whole else Objective()
        if not size and losses:
            size = max(map(_samples_shown, turns))
        classified = classified if len(self._classifiers) == 1 else []
        weight = size or 1 if weighed.weight is None else weighed.weight
        apart = weighed if weighed.others else None
        return Update(
            turns, losses, rates, size, weight, classified, skipped, apart, weights or None
        )

    def _classified(self, turn: Turn) -> list[Term]:
        """With several losses over classes, of one optimizer or more, none has the accuracy."""
        found, parts = [], turn.parts
        for part in parts:
            terms = []
            for term in part.loss.terms if part.loss else ():
                if term.call is not None and term.call.classes:
                    terms.append(term)
            hidden = part.calls and sum(bool(call.classes) for call in part.calls)
            if terms or hidden:
                self._classifiers.add(turn.slot.number if self.several else 0)
            if max(len(terms), hidden or 0) > 1:
                self._classifiers.add(None)  # The second may be out of sight in other updates.
            elif terms and terms[0].targets is not None:
                found.append(terms[0])
        if (
            len(found) > 1
            and share_a_batch([part.size for part in parts])
            and found[0].samples == parts[0].size
        ):
            return []  # Each has the whole batch.
        return found if len(found) == len(parts) else []

    def _named_rates(self, turn: Turn) -> dict[str, Any]:
        """`lr`, or where rates differ, a name for each optimizer and each of its groups."""
        slot = turn.slot
        name = f"lr_{slot.number}" if self._rates_by_slot else "lr"
        if len(turn.rates) < 2 and not slot.by_group:
            return {name: turn.rates[0][1]} if turn.rates else {}
        # A warm-up starts all groups from 0, so their initial rates count too.
        slot.by_group = slot.by_group or len({rate[1:] for rate in turn.rates}) > 1
        if not slot.by_group:
            return {name: turn.rates[0][1]}
        return {f"{name}_{group}": rate for group, rate, _ in turn.rates}


def _pads(call: LossCall) -> bool:
    return call.ignored != IGNORED or (type(call.count) is int and call.count < call.items)


def _samples_shown(turn: Turn) -> int:
    """With no loader, the losses tell the size of a batch."""
    losses = [part.loss for part in turn.parts if part.loss and not part.passes]
    terms = [main_term(loss) or next((t for t in loss.terms if t.call), None) for loss in losses]
    return sum(term.samples for term in terms if term is not None)
