"""Passes over loaders: the states of one, and which of them feed training."""

from __future__ import annotations

from collections import deque
from enum import Enum, auto
from typing import Any

from ..probes.events import BatchFetched, PassEnded, PassStarted, Source

_MOST_AHEAD = 1024
# A loop may read so many batches, up to the loader's end, before it trains on the first.
_MOST_READ_AHEAD = 16
_MOST_FRESH = 8
_MOST_OPEN = 256


class State(Enum):
    #: The pass may still give batches.
    UNKNOWN, EVALUATING, TRAINING = auto(), auto(), auto()
    #: It has run out.
    READ, EVALUATED, TRAINED = auto(), auto(), auto()
    #: The loop has let go of it before that.
    GLANCED, CUT_SHORT, LEFT = auto(), auto(), auto()


class Sign(Enum):
    #: A batch was read, or a loss was taken, with no gradients.
    NO_GRADIENTS = auto()
    #: A backward pass or a step has used one of its batches.
    TRAINED_ON = auto()
    EXHAUSTED = auto()
    ABANDONED = auto()


UNKNOWN, EVALUATING, TRAINING, READ, EVALUATED, TRAINED, GLANCED, CUT_SHORT, LEFT = State

#: For each state, the next one after each `Sign` in turn. A training step may take a loss with no
#: gradients too, to print it, so being trained on settles the matter from every state.
# fmt: off
TRANSITIONS = {
    #            no gradients  trained on  exhausted  abandoned
    UNKNOWN:    (EVALUATING,   TRAINING,   READ,      GLANCED),
    EVALUATING: (EVALUATING,   TRAINING,   EVALUATED, CUT_SHORT),
    TRAINING:   (TRAINING,     TRAINING,   TRAINED,   LEFT),
    READ:       (EVALUATED,    TRAINED,    READ,      READ),
    EVALUATED:  (EVALUATED,    TRAINED,    EVALUATED, EVALUATED),
    TRAINED:    (TRAINED,      TRAINED,    TRAINED,   TRAINED),
    GLANCED:    (GLANCED,      LEFT,       GLANCED,   GLANCED),
    CUT_SHORT:  (CUT_SHORT,    LEFT,       CUT_SHORT, CUT_SHORT),
    LEFT:       (LEFT,         LEFT,       LEFT,      LEFT),
}
# fmt: on
OPEN = (UNKNOWN, EVALUATING, TRAINING)
EXHAUSTED = (READ, EVALUATED, TRAINED)
ABANDONED = (GLANCED, CUT_SHORT, LEFT)
TRAINS = (TRAINING, TRAINED, LEFT)


class Pass:
    def __init__(self, start: PassStarted) -> None:
        self.start, self.source = start, start.source
        self.state = UNKNOWN
        self.batches = self.samples = 0
        #: The sizes of its first batch and its latest, and the hashes of its first rows.
        self.batch_size = self.last_size = 0
        self.rows: list[int] = []
        self.inputs: list[int] = []
        #: The hashes of those rows' labels, by the samples' indices.
        self.labels: dict[Any, int] = {}
        #: Weak references to its batches' tensors by their own ids, while the loop keeps them all,
        #: as `itertools.cycle` does. Each comes with its batch's size.
        self.kept: dict[int, tuple[Any, int]] = {}
        self._first: tuple[Any, ...] = ()
        #: The sizes of the batches that training has yet to use. A loop may read some ahead.
        self.unused: deque[int] = deque(maxlen=_MOST_AHEAD)
        #: The backward passes that it has fed, and whether an evaluation has had a batch of it.
        self.uses, self.was_evaluated = 0, False
        #: What the sampler gave for its first batch, and for its latest.
        self.first_indices: list[Any] | None = None
        self.last_indices: list[Any] | None = None

    def note(self, sign: Sign) -> None:
        if sign is Sign.TRAINED_ON and self.state not in TRAINS:
            self.unused = deque(self.unused, maxlen=max(1, len(self.unused)))
        self.state = TRANSITIONS[self.state][sign.value - 1]

    def keep(self, event: BatchFetched) -> None:
        self._first = self._first or event.tensors
        if self.is_kept():
            self.kept |= {id(each): (each, event.size) for each in event.tensors}

    def is_kept(self) -> bool:
        if not (is_kept := all(each() is not None for each in self._first)):
            self.kept = {}
        return is_kept and bool(self._first)

    def join_batches(self) -> None:
        self.unused = deque([sum(self.unused)])

    @property
    def is_complete(self) -> bool:
        return self.state in EXHAUSTED or self.batches == self.start.length


class Feed:
    """An epoch is a pass over the loader that feeds training. Of several, that is the outermost."""

    def __init__(self) -> None:
        #: The pass of the epoch under way.
        self.epoch: Pass | None = None
        #: The passes that have given a batch since the last loss or backward pass, the latest last.
        self.fresh: list[Pass] = []
        #: The passes that fed the latest backward pass beside the epoch's, as in a `zip`.
        self.companions: list[Pass] = []
        #: The data of the latest epoch, and the batches of the latest that is over.
        self.source: Source | None = None
        self.length: int | None = None
        #: The pass of the latest batch, until a backward pass follows.
        self.latest: Pass | None = None
        #: Whether a loss was taken since that batch, and whether one is yet to be sent backward.
        self.is_scored = self.awaits_backward = False
        #: The samples of the batches just before the latest that had no backward pass of their own.
        self.passed_over = 0
        self._open: dict[int, Pass] = {}
        self._started: deque[Pass] = deque(maxlen=_MOST_FRESH)  # Since the last claim.

    def start_pass(self, event: PassStarted) -> None:
        if len(self._open) == _MOST_OPEN:  # A script may keep its iterators.
            del self._open[next(n for n, each in self._open.items() if each is not self.epoch)]
        self._open[event.number] = Pass(event)
        self._started.append(self._open[event.number])

    def end_pass(self, event: PassEnded) -> Pass | None:
        if (pass_ := self._open.pop(event.number, None)) is not None:
            pass_.note(Sign.EXHAUSTED if event.exhausted else Sign.ABANDONED)
        return pass_

    def note_batch(self, event: BatchFetched) -> Pass | None:
        if (pass_ := self._open.get(event.pass_number)) is None:
            return None
        if not pass_.batches:
            pass_.batch_size, pass_.first_indices = event.size, event.indices
        pass_.batches, pass_.samples = pass_.batches + 1, pass_.samples + event.size
        pass_.last_size, pass_.last_indices = event.size, event.indices
        # A batch with a loss and no backward pass was skipped, or its loss is added to later ones.
        is_added = self.awaits_backward and pass_ is self.latest and pass_.unused
        self.passed_over = self.passed_over + pass_.unused.pop() if is_added else 0
        pass_.unused.append(event.size)
        pass_.rows += event.rows
        pass_.inputs += event.inputs
        if event.labels and type(indices := event.indices) is list:
            labelled = zip(indices, event.labels, strict=False)
            pass_.labels |= {index: label for index, label in labelled if type(index) is int}
        if not event.grad_enabled:
            pass_.note(Sign.NO_GRADIENTS)
        if self.is_scored or not self.fresh:
            self.fresh = [pass_]
        else:
            self.fresh = [*(each for each in self.fresh[-_MOST_FRESH:] if each is not pass_), pass_]
        self.latest, self.is_scored, self.awaits_backward = pass_, False, False
        return pass_

    def note_used(self, sizes: list[int]) -> None:
        """The epoch's pass has given batches of these sizes, each for one backward pass."""
        if (epoch := self.epoch) is not None:
            epoch.batches, epoch.uses = epoch.batches + len(sizes), epoch.uses + len(sizes)
            epoch.samples, epoch.last_size = epoch.samples + sum(sizes), sizes[-1]

    def forget(self, pass_: Pass) -> None:
        """Its batches so far were evaluated, so no later loss is of one of them."""
        self.latest = None if self.latest is pass_ else self.latest

    def has_unused(self) -> bool:
        return self.epoch is not None and bool(self.epoch.unused)

    def training_size(self) -> int:
        """That of the batch which training is at; 0 between epochs."""
        epoch = self.epoch
        return epoch.last_size if epoch is not None and epoch.state is TRAINING else 0

    def end_epoch(self) -> bool:
        """False if none was under way."""
        epoch, self.epoch = self.epoch, None
        self.length = self.length if epoch is None else epoch.batches
        return epoch is not None

    def is_epoch_whole(self) -> bool:
        """A loop may leave every pass after the same number of batches."""
        epoch = self.epoch
        return epoch is not None and (epoch.is_complete or epoch.batches == self.length)

    def claim(self, scored: list[Pass]) -> list[Pass]:
        """The passes that feed the backward pass or step under way, the main one first.

        `scored` are those whose losses it is known to use.
        """
        fresh, self.fresh, self.latest, self.awaits_backward = self.fresh, [], None, False
        started, self._started = self._started, deque(maxlen=_MOST_FRESH)
        candidates = [each for each in fresh if each.state in OPEN]
        # `zip` takes one batch more from its first loader when the second has run out.
        ended = [each for each in fresh if each.state in EXHAUSTED and _may_be_read_ahead(each)]
        candidates += [each for each in ended if not candidates or each.source == self.source]
        feeding = [each for each in candidates if self._is_no_peek(each, candidates[-1])]
        feeding = list(dict.fromkeys(feeding + scored))
        if not feeding and self.epoch is not None:
            return [self.epoch]
        # A loop may take a new pass for each batch, as in `next(iter(loader))`. Or it may evaluate
        # between reading its first batch and training on it.
        feeding = feeding or [each for each in fresh if each.state is GLANCED][-1:]
        if not feeding:
            unknown = (each for each in started if each.state is UNKNOWN)
            feeding = [each for each in unknown if not each.was_evaluated][-1:]
        for each in feeding:
            each.note(Sign.TRAINED_ON)
        epoch = self.epoch
        if epoch is not None and epoch.uses == 1 and epoch in feeding:
            # What looked like a peek was the outer of two loaders that are read in step.
            outer = min(feeding, key=lambda each: each.start.number)
            if not outer.uses:
                self.epoch = epoch = outer
                self.source, outer.unused = outer.source, deque(outer.unused, maxlen=1)
        elif epoch is not None and epoch.state is TRAINED and set(feeding) <= set(self.companions):
            # The loop goes on with the others alone, so this one was only being cycled through.
            self.epoch = epoch = feeding[0]
            self.source = epoch.source
        feeding.sort(key=lambda each: (each is not epoch, each.source != self.source))
        self.companions = feeding[1:]
        return feeding

    def is_used_up(self) -> bool:
        """Whether the epoch's pass has ended and been trained on, and no other takes its place."""
        epoch = self.epoch
        if epoch is None or epoch.state is not TRAINED or epoch.unused:
            return False
        return not any(each.state is TRAINING for each in self.companions)

    def _is_no_peek(self, pass_: Pass, latest: Pass) -> bool:
        """Scripts take a batch to look at, and then train on others."""
        if pass_ is latest or pass_.state in TRAINS:
            return True
        is_expected = pass_.source == self.source != latest.source
        return pass_.state is not EVALUATING and (pass_.batches > 1 or is_expected)

    def starts_an_epoch(self, pass_: Pass) -> bool:
        epoch = self.epoch
        if pass_ is epoch or pass_.state is LEFT or (pass_.state is TRAINED and pass_.uses):
            return False
        return (
            epoch is None
            or epoch.state is not TRAINING
            or epoch.is_complete
            or (epoch.source == pass_.source)
        )


def _may_be_read_ahead(pass_: Pass) -> bool:
    return pass_.state is TRAINED or (pass_.state is READ and pass_.batches <= _MOST_READ_AHEAD)
