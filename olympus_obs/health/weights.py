"""Weights that do not move: all of them, or those that no optimizer has."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ..models import is_sharded
from ..observers.host import Host
from ..taps.backward import Backward
from ..taps.census import parameters_of
from ..taps.evaluation import Evaluation
from ..taps.losses import LossCall
from ..taps.updates import Update
from .check import EARLY_EPOCHS, Check, Examination, checksum, is_readable
from .models import meant_to_stay
from .source import user_line

_PERIOD = 16
_STILL, _STILL_AT_END = 30, 8
_MOST_ACCUMULATED = 1024
_WALKED_A_LOOK = 4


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
    #: Whether an optimizer has stepped with it. That optimizer may be gone by now.
    optimized: bool = False


class Weights(Check):
    """Now and then it takes checksums of the tensors that the backward passes reach."""

    codes = ("no-update", "parameter-not-optimized")

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._leaves: dict[int, _Leaf] = {}
        #: The ids of what the latest walked graphs reach, and of the `Parameter`s among that.
        self._reached: set[int] = set()
        self._parameters: set[int] = set()
        self._passes = self._updates = self._steps = self._doubtful = 0
        self._looked: _Moment | None = None
        self._to_walk, self._is_looking = 0, False
        self._moved: _Moment | None = None
        self._judged: _Moment | None = None
        self._witness: _Leaf | None = None
        self._has_ended = False
        self._ever_moved = self._has_inputs = self._sharded = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._had_gradients, self._had_loss = True, False
        self._step_line = self._backward_line = ""
        self._orphans: list[_Leaf] = []

    def _now(self) -> _Moment:
        step, epochs = self.examination.step, self.examination.epochs
        return _Moment(step, self._passes, self._updates, self._steps, self._doubtful, epochs)

    def backward_begins(self, backward: Backward) -> None:
        self._passes += 1
        if not self._had_loss:  # One on a device is not waited for.
            self._had_loss = not isinstance(backward.value, float) or backward.value != 0
        last = self._looked
        due = last is None or self._updates - last.updates >= _PERIOD
        if due or (
            last and last.updates == self._updates and self._passes - last.passes >= _PERIOD
        ):
            if last is None:
                self._sharded = any(map(is_sharded, self.examination.loop.census.modules()))
            self._reached, self._parameters, self._backward_line = set(), set(), user_line()
            self._to_walk, self._is_looking = _WALKED_A_LOOK, True
            self._walk(backward)
            self._looked = self._now()
            self._look()
        elif self._to_walk:  # Each side of a GAN has a graph of its own.
            self._walk(backward)

    def _walk(self, backward: Backward) -> None:
        self._to_walk -= 1
        leaves = [] if self._sharded else backward.leaves()
        self._has_inputs = len({isinstance(leaf, Parameter) for leaf in leaves}) > 1
        self._reached.update(map(id, leaves))
        self._parameters.update(id(leaf) for leaf in leaves if isinstance(leaf, Parameter))
        self._track(leaves)

    def _track(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._leaves or self._leaves[id(leaf)].tensor() is not leaf:
                self._leaves[id(leaf)] = _Leaf(weakref.ref(leaf))

    def _alive(self) -> list[tuple[_Leaf, Tensor]]:
        pairs = [(leaf, t) for leaf in self._leaves.values() if (t := leaf.tensor()) is not None]
        self._leaves = {id(tensor): leaf for leaf, tensor in pairs}
        return pairs

    def _look(self) -> None:
        pairs = self._alive()
        # While the weights move, one stands for all those that optimizers have.
        if self._witness is not None and self._witness.tensor() is not None:
            for leaf, _ in pairs:
                if leaf.optimized and leaf is not self._witness:
                    leaf.checksum = None
            pairs = [pair for pair in pairs if not pair[0].optimized or pair[0] is self._witness]
        if pairs := [(leaf, tensor) for leaf, tensor in pairs if is_readable(tensor)]:
            judge = partial(self._judge, [leaf for leaf, _ in pairs], self._now())
            self.examination.ask([checksum(tensor) for _, tensor in pairs], judge)

    def step_ended(self, optimizer: Optimizer) -> None:
        # A GradScaler leaves it to a fused optimizer to hold its step back.
        if getattr(optimizer, "found_inf", None) is None:
            self._steps += 1
        else:
            self._doubtful += 1
        if self._is_looking or self._orphans:
            self._optimizers.add(optimizer)
            trainable = [each for each in parameters_of(optimizer) if each.requires_grad]
            self._had_gradients = any(each.grad is not None for each in trainable)
            self._step_line = user_line()
            if not self._sharded:  # Activation checkpointing may hide them from the graph.
                self._track(trainable)
                for each in trainable:
                    self._leaves[id(each)].optimized = True
            self._report_orphans(check_gradients=True)

    def updated(self, update: Update) -> None:
        self._updates, self._to_walk, self._is_looking = self._updates + 1, 0, False
        self._doubtful += update.skipped

    def epoch_ended(self) -> None:
        if self._looked is not None and self.examination.epochs <= EARLY_EPOCHS:
            self._look()
            self._report_orphans(check_gradients=False)

    def run_ends(self, observers: Host) -> None:
        self._has_ended = True
        if self._looked is not None:
            self._look()
            self.examination.read()
            self._report_orphans(check_gradients=False)
            self._report_stillness(at_end=True)

    # no-update

    def _judge(self, leaves: list[_Leaf], now: _Moment, sums: list[float]) -> None:
        compared, self._witness = False, None
        for leaf, total in zip(leaves, sums, strict=True):
            compared = compared or leaf.checksum is not None
            if total != leaf.checksum:
                if leaf.checksum is not None:
                    self._moved, self._ever_moved = now, True
                    self._witness = self._witness or (leaf if leaf.optimized else None)
                leaf.checksum, leaf.since = total, now
        self._judged = now
        if self._moved is None or not compared:
            self._moved = now
        elif self._moved is now:
            enough = _STILL_AT_END if now.epochs >= 2 or self._has_ended else _STILL
            still = [e for e in leaves if e.since and now.updates - e.since.updates >= enough]
            self._orphans = [leaf for leaf in still if id(leaf.tensor()) in self._parameters]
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
            return (
                "No optimizer has stepped. Call optimizer.step() after loss.backward()"
                f"{self._backward_line}."
            )
        if steps < _STILL and not (never and steps >= _STILL_AT_END):
            return None
        if not self._had_gradients:
            return self._why_no_gradients()
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if groups and all(_is_zero(group.get("lr")) for group in groups):
            # A warm-up by epochs spends all of the first at 0.
            scheduled = self.examination.has_epochs or any("initial_lr" in g for g in groups)
            if scheduled and not (two_epochs or never):
                return None
            return (
                "The learning rate is 0. Set it higher or, if a scheduler sets it, step that as "
                "often as it expects."
            )
        # It may have converged, or have met no reward yet.
        if self._ever_moved or not groups or not self._had_loss:
            return None
        return (
            f"The gradients are 0 at optimizer.step(){self._step_line}, or the learning rate is "
            "far too small. Call zero_grad() before backward(), or raise the rate."
        )

    def _why_no_gradients(self) -> str:
        if any(leaf.optimized for key, leaf in self._leaves.items() if key in self._reached):
            return (
                f"The gradients are gone at optimizer.step(){self._step_line}. Call zero_grad() "
                "after it."
            )
        if self._parameters:
            return (
                f"The optimizer{self._step_line} has other tensors than those that get gradients. "
                "Build it after the model is built, copied or loaded, from that model's "
                "parameters()."
            )
        return (
            f"The loss{self._backward_line} is cut off from the weights. Look for a detach(), "
            "item(), argmax() or no_grad() on the way, which requires_grad=True does not undo."
        )

    # parameter-not-optimized

    def _report_orphans(self, check_gradients: bool) -> None:
        leaves, self._orphans = [leaf for leaf in self._orphans if not leaf.optimized], []
        examination, census = self.examination, self.examination.loop.census
        if not leaves or "parameter-not-optimized" in examination.found:
            return
        held = {id(each) for optimizer in census.optimizers() for each in parameters_of(optimizer)}
        held.update(key for key, leaf in self._leaves.items() if leaf.optimized)
        # The optimizers may have only an input, or copies of the weights in a wider type.
        if held.isdisjoint(self._parameters) or not examination.loop.updates.has_stepped:
            return
        still = [each for leaf in leaves if (each := leaf.tensor()) is not None]
        still = [each for each in still if each.grad is not None or not check_gradients]
        if orphans := [each for each in still if id(each) not in held]:
            excused = meant_to_stay(census.modules(), held)
            if orphans := [each for each in orphans if id(each) not in excused]:
                examination.report(
                    "parameter-not-optimized",
                    f"No optimizer has {examination.describe(orphans)}, which got gradients and "
                    f"had not moved by step {examination.step}. Build the optimizer from all the "
                    "parameters, after any layer is replaced. If that part is meant to stay as it "
                    "is, set requires_grad_(False).",
                )


class NoBackward(Check):
    """A loop may also step an optimizer only to wind a scheduler on, but then it takes no loss."""

    codes = ("no-update",)

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination)
        self._has_loss, self._steps = False, 0

    def loss_called(self, call: LossCall, scores: Tensor, evaluation: Evaluation | None) -> None:
        self._has_loss = scores.requires_grad

    def step_ended(self, optimizer: Optimizer) -> None:
        had_loss, self._has_loss = self._has_loss, False
        # Optimizers from elsewhere may need no gradients.
        if self.examination.loop.backwards or not type(optimizer).__module__.startswith("torch."):
            return
        idle = had_loss and all(each.grad is None for each in parameters_of(optimizer))
        self._steps = self._steps + 1 if idle else 0
        if self._steps == _STILL_AT_END:
            self.report(
                f"optimizer.step(){user_line()} has found no gradient {self._steps} times, so no "
                "weight has moved. Call loss.backward() before it."
            )


def _is_zero(rate: object) -> bool:
    return isinstance(rate, int | float) and rate == 0
