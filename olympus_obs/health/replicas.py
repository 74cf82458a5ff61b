"""Replicas of one model that differ between ranks."""

from __future__ import annotations

import weakref
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..models import is_sharded
from ..observers.host import Host
from ..ranks import IN_PASSING
from ..taps.census import parameters_of
from .check import Check, Examination, checksum, is_readable

_PERIOD = 20


class _Reading(NamedTuple):
    step: int
    shapes: list[tuple[int, ...]]
    sums: list[float]
    first_sums: list[float]


class Replicas(Check):
    """Ranks may also hold the parts of one model, or models of their own, so it takes a sign that
    they are meant to be equal: `DistributedDataParallel`, an equal start or a split dataset.
    """

    codes = ("ranks-diverged",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._parameters: list[weakref.ref[Tensor]] = []
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._wrapped: set[int] = set()
        self._first_sums: list[float] = []
        self._reading: _Reading | None = None
        self._splits_data = False
        self._differed_at: int | None = None

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer in self._known:
            return
        self._known.add(optimizer)
        loop = self.examination.loop
        self._splits_data = loop.feed.epoch is not None and loop.feed.epoch.sharded
        if "LocalSGD" in type(optimizer).__name__ or any(map(is_sharded, loop.census.modules())):
            return
        for module in loop.census.modules():
            if isinstance(module, DistributedDataParallel):
                named, ignored = module.module.named_parameters(), module.parameters_to_ignore
                # One that spans only some of the ranks says nothing about the others.
                if module.process_group.size() == self.examination.ranks:
                    self._wrapped |= {id(each) for name, each in named if name not in ignored}
        new = [p for p in parameters_of(optimizer) if p.requires_grad and is_readable(p)]
        self._parameters += map(weakref.ref, new)
        self.examination.ask([checksum(each) for each in new], self._first_sums.extend)

    def _take_reading(self, step: int) -> None:
        parameters = [each for reference in self._parameters if (each := reference()) is not None]
        shapes = [tuple(each.shape) for each in parameters]
        self.examination.ask(list(map(checksum, parameters)), partial(self._note, step, shapes))

    def _note(self, step: int, shapes: list[tuple[int, ...]], sums: list[float]) -> None:
        self._reading = _Reading(step, shapes, sums, self._first_sums)

    def batch_ended(self, observers: Host) -> None:
        step = observers.clock.global_step
        if not step % _PERIOD and not observers.run.accumulating:
            self._take_reading(step)
            self._compare(observers.ranks.gather(IN_PASSING, self._reading), at_end=False)

    def run_ends(self, observers: Host) -> None:
        self._take_reading(observers.clock.global_step)
        self.examination.read()
        self._compare(observers.ranks.gather("Health's last look", self._reading), at_end=True)

    def _compare(self, readings: list[_Reading | None], at_end: bool) -> None:
        own = self._reading
        alike = [each for each in readings if each and own and each[:2] == own[:2]]
        if own is None or len(alike) < max(2, len(readings)) or own.step == self._differed_at:
            return
        parameters = [each for reference in self._parameters if (each := reference()) is not None]
        columns = zip(parameters, zip(*(each.sums for each in alike), strict=True), strict=False)
        differing = [parameter for parameter, sums in columns if len(set(sums)) > 1]
        if wrapped := [each for each in differing if id(each) in self._wrapped]:
            differing = wrapped
            fix = (
                "Call the DistributedDataParallel itself and not its .module, leave no_sync() "
                "before the last backward pass, and give all ranks the same learning rate."
            )
        elif len(differing) == len(parameters) and (
            self._splits_data or all(each.first_sums == own.first_sums for each in alike)
        ):
            fix = "Each rank trains a model of its own. Wrap it in DistributedDataParallel."
        else:
            differing = []
        # A loop that averages its replicas now and then lets them differ in between.
        if differing and (
            self._differed_at is not None or (at_end and (wrapped or own.step < 2 * _PERIOD))
        ):
            names = self.examination.describe(differing)
            self.report(f"At step {own.step}, the ranks differ in {names}. {fix}", own.step)
        self._differed_at = own.step if differing else None
