"""Weights that do not move, or are no longer numbers."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ..hooks.host import Host
from ..looking.models import is_sharded
from ..taps.backward import Backward
from ..taps.census import parameters_of
from ..taps.updates import Update
from .check import Check, Examination, checksum, is_readable
from .findings import some_of

_PERIOD = 16
_STILL, _STILL_AT_END = 30, 8
_MOST_ACCUMULATED = 1024
_WALKED_A_LOOK = 4
_EARLY_EPOCHS = 3
# Behind a GradScaler, a loss that overflows now and then is skipped and does no harm.
_OVERFLOWS = 10


class _Moment(NamedTuple):
    step: int
    passes: int
    updates: int
    #: Steps of optimizers that surely were applied, and those that may have been held back.
    steps: int
    doubtful: int
    epochs: int


@dataclass
class _Leaf:
    tensor: weakref.ref[Tensor]
    checksum: float | None = None
    #: Since when it has not moved.
    since: _Moment | None = None
    #: Whether it was finite when first seen. A mask of -inf is no fault.
    was_finite: bool = True


class Weights(Check):
    """Now and then it takes a checksum of each tensor that the backward passes reach."""

    codes = ("no-update", "parameter-not-optimized", "not-finite")

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._leaves: dict[int, _Leaf] = {}
        self._reached: set[int] = set()
        self._passes = self._updates = self._steps = self._doubtful = 0
        self._looked: _Moment | None = None
        self._to_walk, self._is_looking = 0, False
        self._moved: _Moment | None = None
        self._judged: _Moment | None = None
        self._has_ended = False
        self._ever_moved = self._has_inputs = self._sharded = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._had_gradients = True
        self._orphans: list[_Leaf] = []
        self._bad_losses = 0

    def _now(self) -> _Moment:
        step, epochs = self.examination.step, self.examination.epochs
        return _Moment(step, self._passes, self._updates, self._steps, self._doubtful, epochs)

    def backward_begins(self, backward: Backward) -> None:
        self._passes += 1
        last = self._looked
        due = last is None or self._updates - last.updates >= _PERIOD
        if due or (
            last and last.updates == self._updates and self._passes - last.passes >= _PERIOD
        ):
            if last is None:
                self._sharded = any(map(is_sharded, self.examination.loop.census.modules()))
            self._reached, self._to_walk, self._is_looking = set(), _WALKED_A_LOOK, True
            self._walk(backward)
            self._looked = self._now()
            self._look(thorough=False)
        elif self._to_walk:  # Each side of a GAN has a graph of its own.
            self._walk(backward)

    def _walk(self, backward: Backward) -> None:
        self._to_walk -= 1
        leaves = [] if self._sharded else backward.leaves()
        self._has_inputs = len({isinstance(leaf, Parameter) for leaf in leaves}) > 1
        self._reached.update(id(leaf) for leaf in leaves if isinstance(leaf, Parameter))
        self._track(leaves)

    def _track(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._leaves or self._leaves[id(leaf)].tensor() is not leaf:
                self._leaves[id(leaf)] = _Leaf(weakref.ref(leaf))

    def _alive(self) -> list[tuple[_Leaf, Tensor]]:
        pairs = [(leaf, t) for leaf in self._leaves.values() if (t := leaf.tensor()) is not None]
        self._leaves = {id(tensor): leaf for leaf, tensor in pairs}
        return [(leaf, tensor) for leaf, tensor in pairs if is_readable(tensor)]

    def _look(self, thorough: bool) -> None:
        now, pairs = self._now(), self._alive()
        if not pairs:
            return
        numbers = [checksum(tensor) for _, tensor in pairs]
        # A weight that is not finite soon shows in the loss, so it is seldom looked for here.
        unseen = [(leaf, t) for leaf, t in pairs if leaf.since is None or thorough]
        flags = [tensor.detach().isfinite().all() for _, tensor in unseen]
        self.examination.ask(flags, partial(self._judge_finite, [e for e, _ in unseen], now.step))
        self.examination.ask(numbers, partial(self._judge, [leaf for leaf, _ in pairs], now))

    def step_ended(self, optimizer: Optimizer) -> None:
        # A GradScaler leaves it to a fused optimizer to hold its step back.
        if getattr(optimizer, "found_inf", None) is None:
            self._steps += 1
        else:
            self._doubtful += 1
        if self._is_looking or self._orphans:
            self._optimizers.add(optimizer)
            stepped = [each for each in parameters_of(optimizer) if each.grad is not None]
            self._had_gradients = bool(stepped)
            if not self._sharded:  # Activation checkpointing may hide them from the graph.
                self._track(stepped)
            self._report_orphans(check_gradients=True)

    def updated(self, update: Update) -> None:
        self._updates, self._to_walk, self._is_looking = self._updates + 1, 0, False
        self._doubtful += update.skipped
        if update.losses and "not-finite" not in self.examination.found:
            scaled = any(turn.parts[0].scaled for turn in update.turns)
            judge = partial(self._judge_losses, self.examination.step, scaled)
            self.examination.ask(list(update.losses.values()), judge)

    def epoch_ended(self) -> None:
        """The model of a short run may be gone by the time that the run ends."""
        if self._looked is not None and self.examination.epochs <= _EARLY_EPOCHS:
            self._look(thorough=True)
            self._report_orphans(check_gradients=False)

    def run_ends(self, observers: Host) -> None:
        self._has_ended = True
        if self._looked is not None:
            self._look(thorough=True)
            self.examination.read()
            self._report_orphans(check_gradients=False)
            self._report_stillness(at_end=True)

    # not-finite

    def _judge_losses(self, step: int, scaled: bool, losses: list[float]) -> None:
        if all(map(math.isfinite, losses)):
            self._bad_losses = 0
            return
        self._bad_losses += 1
        if self._bad_losses != (_OVERFLOWS if scaled else 1):
            return
        first = step - self._bad_losses + 1
        value = next(loss for loss in losses if not math.isfinite(loss))
        gradients = [t for _, t in self._alive() if t.grad is not None and not _is_finite(t.grad)]
        clue = ""
        if gradients:  # The graph is walked from the loss, so the first is the nearest to it.
            clue = f", and so is the gradient of {self.examination.names_of(gradients[:1])[0]}"
        self.examination.report(
            "not-finite",
            f"The loss is {value} at step {first}{clue}. Look for inputs that are not finite, a "
            "log or a division that meets 0, or a learning rate that is too high.",
            first,
        )

    def _judge_finite(self, leaves: list[_Leaf], step: int, flags: list[float]) -> None:
        bad = []
        for leaf, is_finite in zip(leaves, flags, strict=True):
            if leaf.since is None:
                leaf.was_finite = bool(is_finite)
            elif leaf.was_finite and not is_finite and (tensor := leaf.tensor()) is not None:
                bad.append(tensor)
        if bad:
            self.examination.report(
                "not-finite",
                f"By step {step}, the weights of {some_of(self.examination.names_of(bad))} are "
                "not finite, though the loss was. A gradient was not, as that of a square root or "
                "a norm at 0. Add a small number there, and clip the gradients.",
                step,
            )

    # no-update

    def _judge(self, leaves: list[_Leaf], now: _Moment, sums: list[float]) -> None:
        compared = False
        for leaf, total in zip(leaves, sums, strict=True):
            compared = compared or leaf.checksum is not None
            if total != leaf.checksum:
                if leaf.checksum is not None:
                    self._moved, self._ever_moved = now, True
                leaf.checksum, leaf.since = total, now
        self._judged = now
        if self._moved is None or not compared:
            self._moved = now
        elif self._moved is now:
            enough = _STILL_AT_END if now.epochs >= 2 or self._has_ended else _STILL
            still = [e for e in leaves if e.since and now.updates - e.since.updates >= enough]
            self._orphans = [leaf for leaf in still if id(leaf.tensor()) in self._reached]
        else:
            self._report_stillness(at_end=False)

    def _report_stillness(self, at_end: bool) -> None:
        if (now := self._judged) is None or self._moved is None or self._moved is now:
            return
        if reason := self._why_still(self._moved, now, at_end):
            self.report(
                f"No weight has moved in the {now.passes - self._moved.passes} backward passes "
                f"since step {self._moved.step}. {reason}",
                now.step,
            )

    def _why_still(self, since: _Moment, now: _Moment, at_end: bool) -> str | None:
        steps, passes = now.steps - since.steps, now.passes - since.passes
        # The epoch in which the weights last moved does not count.
        two_epochs = now.epochs - since.epochs >= 2 + self._ever_moved
        never = at_end and not self._ever_moved and passes >= _STILL_AT_END
        if not steps:
            updates = self.examination.loop.updates
            wasted = updates.wasted >= _STILL and updates.has_optimizer and not updates.has_stepped
            endless = passes >= _MOST_ACCUMULATED and not self._ever_moved
            if self._has_inputs or not (wasted or two_epochs or never or endless):
                return None
            if now.doubtful > since.doubtful:
                overflows = now.doubtful - since.doubtful >= _STILL * 4
                return "The GradScaler finds a gradient infinite each time." if overflows else None
            return "No optimizer has stepped. Call optimizer.step() after loss.backward()."
        if steps < _STILL and not (never and steps >= _STILL_AT_END):
            return None
        held = {id(each) for optimizer in self._optimizers for each in parameters_of(optimizer)}
        if held and self._reached and held.isdisjoint(self._reached):
            return (
                "The optimizer has other tensors than those that get gradients. Build it after "
                "the model is built, copied or loaded, from that model's parameters()."
            )
        if not self._had_gradients:
            return "The gradients are gone at optimizer.step(). Call zero_grad() after it."
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if groups and all(_is_zero(group.get("lr")) for group in groups):
            # A warm-up by epochs spends all of the first at 0.
            scheduled = self.examination.has_epochs or any("initial_lr" in g for g in groups)
            return "The learning rate is 0." if two_epochs or never or not scheduled else None
        if self._ever_moved or not groups:  # It may have converged.
            return None
        return "The gradients are 0 at optimizer.step(), or the learning rate is far too small."

    # parameter-not-optimized

    def _report_orphans(self, check_gradients: bool) -> None:
        leaves, self._orphans = self._orphans, []
        loop = self.examination.loop
        if not leaves or not loop.updates.has_stepped:
            return
        if "parameter-not-optimized" in self.examination.found:
            return
        optimizers = loop.census.optimizers()
        held = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        still = [each for leaf in leaves if isinstance(each := leaf.tensor(), Parameter)]
        still = [each for each in still if each.grad is not None or not check_gradients]
        if held and (orphans := [each for each in still if id(each) not in held]):
            copies = _copies_of_trained(loop.census.modules(), set(map(id, orphans)), held)
            if orphans := [each for each in orphans if id(each) not in copies]:
                self.examination.report(
                    "parameter-not-optimized",
                    f"No optimizer has {some_of(sorted(self.examination.names_of(orphans)))}, "
                    "which got gradients and did not move. Build the optimizer from all the "
                    "parameters, after any layer is replaced. If it is meant to stay as it is, set "
                    "requires_grad_(False).",
                )


def _is_zero(rate: object) -> bool:
    return isinstance(rate, int | float) and rate == 0


def _is_finite(tensor: Tensor) -> bool:
    return not is_readable(tensor) or bool(torch.isfinite(tensor).all())


def _copies_of_trained(modules: list[Module], orphans: set[int], held: set[int]) -> set[int]:
    """The parameters of target networks and teachers, which are copied and not optimized."""

    def layout(module: Module) -> tuple[object, ...]:
        return type(module), *((name, each.shape) for name, each in module.named_parameters())

    numbered = {id(c) for m in modules for name, c in m.named_children() if name.isdigit()}
    inner = {id(child) for module in modules for child in module.children()}
    whole = [
        m for m in modules if id(m) not in numbered and (id(m) not in inner or any(m.children()))
    ]
    trained = {layout(m) for m in whole if held.issuperset(map(id, m.parameters()))}
    copies = [m for m in whole if held.isdisjoint(map(id, m.parameters())) and layout(m) in trained]
    return orphans.intersection(id(each) for module in copies for each in module.parameters())
