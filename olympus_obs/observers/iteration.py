"""How a `for` loop uses a wrapper: whether it left by `break`, and whether it counts batches."""

from __future__ import annotations

import dis
import gc
import itertools
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar, cast

from ..data.position import LoaderPosition
from ..problems import user_frames
from .clock import Clock

T = TypeVar("T")


def is_break() -> bool:
    """Whether the iterator that is being freed now is one that a `break` or `return` has left.

    An exception in the loop's body frees it too, and a generator gets the same GeneratorExit. The
    difference shows in the loop's frame: a `break` does it in an instruction that cannot raise.
    """
    for frame in user_frames():
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if instruction not in ("YIELD_VALUE", "RESUME"):  # A generator between, such as tqdm's.
            return instruction in ("POP_TOP", "POP_ITER")
    return False


class Range(Generic[T]):
    """What `epochs()` and `steps()` return. It sees a `break` even while a variable holds it.

    Another loop over it then goes on from the clock.
    """

    def __init__(self, start: Callable[[], Generator[T, None, None]]) -> None:
        self._start, self._items = start, start()

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(self._items, _OnBreak(self._restart))

    def __next__(self) -> T:
        return next(self._items)

    def _restart(self) -> None:
        self.close()
        self._items = self._start()

    def close(self) -> None:
        self._items.close()


class _OnBreak:
    """Adds no item to an iterator, and calls `action` if a `break` frees that iterator."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and is_break():
            self._action()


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
