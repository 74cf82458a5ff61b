"""How a `for` loop uses a wrapper: whether it left by `break`, and whether it counts batches."""

from __future__ import annotations

import dis
import gc
import itertools
import sys
from collections import deque
from collections.abc import Generator, Iterator
from typing import Generic, TypeVar, cast

from ..data.position import LoaderPosition
from ..problems import user_frames
from .clock import Clock

T = TypeVar("T")


def is_break(error: BaseException) -> bool:
    """Whether `error` closes the calling generator because of a `break` or `return` in its loop.

    An exception in the loop's body closes it too, with the same GeneratorExit. The difference
    shows in the loop's frame: a `break` frees the iterator in an instruction that cannot raise.
    """
    frame = sys._getframe(1).f_back
    if not isinstance(error, GeneratorExit) or frame is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


class Batches(Generic[T]):
    """What `batches()` returns. An `enumerate` around it goes on counting after a resume.

    `position` is None for a pass that cannot be a resumed one.
    """

    def __init__(
        self, batches: Generator[T, None, None], clock: Clock, position: LoaderPosition | None
    ) -> None:
        self._batches, self._clock, self._position = batches, clock, position
        self._advancing = False

    def __iter__(self) -> Iterator[T]:
        return self._batches if self._position is None else self  # That saves a call each step.

    def __next__(self) -> T:
        if self._advancing:
            return cast(T, None)
        batch = next(self._batches)
        position, self._position = self._position, None
        if position is not None and position.skipped:
            self._advance_enumerate(position.skipped)
        return batch

    def _advance_enumerate(self, count: int) -> None:
        """An `enumerate` reads its count only once it has the item, so it can be advanced now."""
        for counter in gc.get_referrers(self):
            if type(counter) is enumerate and not self._starts_from_the_clock(counter):
                self._advancing = True
                deque(itertools.islice(counter, count), maxlen=0)
                self._advancing = False

    def _starts_from_the_clock(self, counter: object) -> bool:
        """As in `enumerate(obs.batches(loader), obs.clock.batch)`, which needs no help."""
        clock, start = self._clock, cast(int, counter.__reduce__()[1][1])
        counts = {clock.batch, clock.batches, clock.global_step}
        if not start or counts.isdisjoint((start, start - 1)):
            return False
        # A literal start, such as 1, may equal a count by chance.
        for frame in itertools.islice(user_frames(), 2):  # The first may be a progress bar's.
            earlier = [i for i in dis.get_instructions(frame.f_code) if i.offset < frame.f_lasti]
            call = list(itertools.takewhile(lambda i: i.argval != "enumerate", reversed(earlier)))
            if len(call) < len(earlier):
                literals = [i.argval for i in call if i.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
                return start not in literals or any(i.argval == "clock" for i in call)
        return True

    def close(self) -> None:
        self._batches.close()


class SizedBatches(Batches[T]):
    """What `batches()` returns for a loader that has a length."""

    length = 0

    def __len__(self) -> int:
        return self.length
