"""What all checks share: the loop, the count of steps and epochs, and the way to report."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..accumulators.stage import Number
from ..observers.host import Host
from ..observers.view import Clock
from ..problems import warn
from ..taps import private
from ..taps.backward import Backward
from ..taps.loop import Listener, Loop
from .models import Trained, describe, trained_by

# Numbers on a device wait for a log's row or an epoch's end. With neither, they wait for this many.
_MOST_UNREAD = 1000
#: The model of a short run may be gone by the run's end, so it is looked at after these epochs.
EARLY_EPOCHS = 3
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_readable(tensor: Tensor) -> bool:
    """False where its values are sparse, sharded, freed or absent."""
    if tensor.layout != torch.strided or tensor.is_meta or not private.is_local(tensor):
        return False
    return tensor.itemsize in _INTEGERS and tensor.untyped_storage().nbytes() > 0


def checksum(tensor: Tensor) -> Tensor:
    """Of its bits, so that the smallest change shows. A device sends it as a float32."""
    integers = _INTEGERS[tensor.itemsize]
    total = tensor.detach().view(integers).sum(dtype=integers)
    return total if tensor.is_cpu or tensor.itemsize <= 2 else total % 16_777_213


class Examination(Listener):
    """One run under one `Health`. It listens before the checks do."""

    loop: Loop

    def __init__(self, clock: Clock, ranks: int, record: Callable[[str, str, int], None]) -> None:
        self._clock, self.ranks, self._record = clock, ranks, record
        #: The number that the list gives the latest update that the loop began.
        self.step = clock.global_step + 1
        #: The finished epochs, as the taps and the list have counted them.
        self._tapped_epochs, self._earlier_epochs = 0, clock.epoch
        self.found: set[str] = set()
        self._unread: list[tuple[Sequence[Number], Callable[[list[float]], None]]] = []
        self._trained: weakref.WeakKeyDictionary[Optimizer, list[Trained]]
        self._trained = weakref.WeakKeyDictionary()

    def backward_begins(self, backward: Backward) -> None:
        self.step = self._clock.global_step + 1

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        self.step = self._clock.global_step + 1

    def epoch_ended(self) -> None:
        self._tapped_epochs += 1

    @property
    def epochs(self) -> int:
        return max(self._tapped_epochs, self._clock.epoch - self._earlier_epochs)

    @property
    def has_epochs(self) -> bool:
        clock = self._clock
        return bool(self.epochs or self.loop.feed.epoch or clock.epoch_open)

    def report(self, code: str, message: str, step: int | None = None) -> None:
        if code not in self.found:
            self.found.add(code)
            self._record(code, message, self.step if step is None else step)

    def describe(self, parameters: Sequence[Tensor]) -> str:
        return describe(parameters, self.loop.census)

    def trained_by(self, optimizer: Optimizer) -> list[Trained]:
        if (trained := self._trained.get(optimizer)) is None:
            trained = self._trained[optimizer] = trained_by(optimizer, self.loop.census)
        return trained

    def ask(self, numbers: Sequence[Number], judge: Callable[[list[float]], None]) -> None:
        """Calls `judge` with the numbers: at once on the CPU, else when the device is next read."""
        if self._unread or any(isinstance(n, Tensor) and not n.is_cpu for n in numbers):
            self._unread.append((numbers, judge))
            if len(self._unread) > _MOST_UNREAD:
                self.read()
        else:
            judge([n.item() if isinstance(n, Tensor) else n for n in numbers])

    def read(self) -> None:
        unread, self._unread = self._unread, []
        tensors = [n for numbers, _ in unread for n in numbers if isinstance(n, Tensor)]
        moved = [tensor.to(tensors[0].device, torch.float32) for tensor in tensors]
        values = iter(torch.stack(moved).tolist() if moved else ())
        for numbers, judge in unread:
            judge([next(values) if isinstance(n, Tensor) else n for n in numbers])


class Check(Listener):
    #: What it may find.
    codes: ClassVar[tuple[str, ...]]

    def __init__(self, examination: Examination) -> None:
        self.examination = examination

    @property
    def is_done(self) -> bool:
        return self.examination.found.issuperset(self.codes)

    def report(self, message: str, step: int | None = None) -> None:
        self.examination.report(self.codes[0], message, step)

    def batch_ended(self, observers: Host) -> None:
        """The list has ended a batch. Only here and in `run_ends` may ranks communicate."""

    def run_ends(self, observers: Host) -> None:
        """The last chance to judge what a longer run would have shown."""

    def failed(self, error: Any) -> None:
        warn(f"Health no longer looks for {self.codes[0]}, after {type(error).__name__}: {error}.")
