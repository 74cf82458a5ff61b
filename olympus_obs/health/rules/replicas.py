"""Replicas of one model that differ between ranks."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...probes.census import parameters_of
from ..rule import Rule
from ..tensors import checksum, is_readable


class RanksDiverged(Rule):
    """Replicas of one model differ between ranks. Ranks may also hold the parts of one model, or
    models of their own, so it takes a sign that they are meant to be equal:
    `DistributedDataParallel`, an equal start or a split dataset. A list of your own needs
    `distributed=True`. Not reported: sharded models, and replicas that the loop averages at least
    every 200 steps.
    """

    code = "ranks-diverged"
    #: After so many steps, the weights are compared only twice in as many.
    period = 200

    def start(self) -> None:
        self._parameters: list[weakref.ref[Tensor]] = []
        self._wrapped: set[int] = set()
        self._first_sums: list[float] = []
        #: The step, the shapes, the checksums and the first checksums.
        self._reading: tuple[int, list[Any], tuple[float, ...], list[float]] | None = None
        self._splits_data = False
        self._differed_at: int | None = None

    def optimizer_found(self, optimizer: Optimizer) -> None:
        facts, ranks = self.facts, _world_size()
        if ranks == 1 or "LocalSGD" in type(optimizer).__name__ or facts.is_sharded():
            return
        epoch = facts.interpreter.feed.epoch
        self._splits_data = epoch is not None and epoch.start.sharded
        for module in facts.modules():
            # One that spans only some of the ranks says nothing about the others.
            if isinstance(module, DistributedDataParallel) and module.process_group.size() == ranks:
                named, ignored = module.module.named_parameters(), module.parameters_to_ignore
                self._wrapped |= {id(each) for name, each in named if name not in ignored}
        new = [p for p in parameters_of(optimizer) if p.requires_grad and is_readable(p)]
        self._parameters = [*map(weakref.ref, (*self._alive(), *new))]
        self.read(list(map(checksum, new)), lambda *sums: self._first_sums.extend(sums))

    def _alive(self) -> list[Tensor]:
        return [each for reference in self._parameters if (each := reference()) is not None]

    def share_with_ranks(self, step: int, at_end: bool) -> Any:
        if at_end or step < self.period or step % self.period <= self.period // 10:
            parameters = self._alive()
            shapes = [tuple(each.shape) for each in parameters]
            self.read(list(map(checksum, parameters)), partial(self._note, step, shapes))
        if at_end:
            self.facts.read_device()
        return self._reading

    def _note(self, step: int, shapes: list[Any], *sums: float) -> None:
        self._reading = step, shapes, sums, self._first_sums

    def compare_ranks(self, shares: list[Any], at_end: bool) -> None:
        own = self._reading
        if own is None or not all(each and each[:2] == own[:2] for each in shares):
            return
        if (step := own[0]) == self._differed_at and not at_end:
            return
        parameters = self._alive()
        columns = zip(parameters, zip(*(each[2] for each in shares), strict=True), strict=False)
        differing = [parameter for parameter, sums in columns if len(set(sums)) > 1]
        is_meant = self._splits_data or all(each[3] == own[3] for each in shares)
        if wrapped := [each for each in differing if id(each) in self._wrapped]:
            differing, is_due = wrapped, at_end or self._differed_at is not None
            fix = (
                "Call the DistributedDataParallel itself and not its .module, leave no_sync() "
                "before the last backward pass, and give all ranks the same learning rate."
            )
        else:
            # A loop that averages its replicas now and then lets them differ in between.
            is_whole = len(differing) == len(parameters) and not self.facts.restarts
            is_due = is_whole and is_meant and (at_end or step > self.period)
            fix = "Each rank trains a model of its own. Wrap it in DistributedDataParallel."
        if differing and is_due:
            names = self.facts.describe(differing)
            self.report(f"At step {step}, the ranks differ in {names}. {fix}", step)
        self._differed_at = step if differing else None


def _world_size() -> int:
    """The list's own ranks may not be known yet."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
