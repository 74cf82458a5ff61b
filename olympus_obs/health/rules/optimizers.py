"""An optimizer that is built again and again."""

from __future__ import annotations

import weakref
from collections import deque
from typing import NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Adagrad, Optimizer

from ...probes.census import parameters_of
from ...script.looks import AT_START
from ..records import BackwardPass
from ..rule import Rule


class _Birth(NamedTuple):
    weight: weakref.ref[Tensor]
    #: What has to be the same for one optimizer to stand for another: its class, its parameters,
    #: the data that it trains on, and how often the weights had been replaced.
    setting: tuple[object, ...]
    updates: int
    epochs: int


class Recreated(Rule):
    """An optimizer with state was built anew for the same parameters three times in a row, after
    an epoch or less. Not reported: a few phases, other data, a state that is carried over, and
    weights that were loaded or reset in between, as in a search or in federated learning.
    """

    code = "optimizer-recreated"
    times = 3
    #: With no loader it takes one time more, at even distances, each a step or a pass over the same
    #: rows. Else they may be phases, and it takes so many, of at most so many steps.
    phases, longest_phase = 10, 200
    most_rows = 8192

    def start(self) -> None:
        #: By the id of their first parameter.
        self._births: dict[int, deque[_Birth]] = {}
        self._suspect: weakref.ref[Optimizer] | None = None
        #: The rows of the update under way, and the different ones of the first optimizer's.
        self._rows: list[int] = []
        self._first_rows: set[int] = set()
        self._optimizers = self._seen = 0
        self._came_again = False

    def backward_started(self, backward: BackwardPass) -> None:
        if backward.inputs and len(self._rows) < self.most_rows:
            self._rows += backward.inputs[0].rows

    def optimizer_found(self, optimizer: Optimizer) -> None:
        facts, parameters = self.facts, parameters_of(optimizer)
        self._optimizers += 1
        self._births = {
            key: each for key, each in self._births.items() if each[-1].weight() is not None
        }
        if not parameters or isinstance(optimizer, LBFGS):
            return
        births = self._births.setdefault(id(parameters[0]), deque(maxlen=self.phases))
        source = facts.interpreter.feed.source
        data = source and (source.content or source.identity, source.chosen)
        trainable = [id(each) for each in parameters if each.requires_grad]
        setting = type(optimizer), trainable, data, facts.restarts
        is_carried = getattr(optimizer, "state", None) and not isinstance(optimizer, Adagrad)
        if births and (is_carried or births[-1].setting != setting):
            births.clear()
        births.append(_Birth(weakref.ref(parameters[0]), setting, facts.updates, facts.epochs))
        pairs = list(zip(births, list(births)[1:], strict=False))
        if facts.has_epochs:
            lives = [later.epochs - earlier.epochs for earlier, later in pairs[-self.times :]]
            is_often = len(lives) == self.times and max(lives) <= 1
        else:
            lives = [later.updates - earlier.updates for earlier, later in pairs]
            is_pass = self._came_again and len(self._first_rows) >= 0.995 * self._seen
            is_many = len(births) == self.phases and lives[-1] <= self.longest_phase
            is_even = len(lives) > self.times and min(lives) == max(lives)
            is_often = is_even and (lives[-1] == 1 or is_pass or is_many)
        self._suspect = weakref.ref(optimizer) if is_often else None

    def step_ended(self, optimizer: Optimizer) -> None:
        rows, self._rows = self._rows, []
        if self._optimizers > 1:
            self._came_again |= not self._first_rows.isdisjoint(rows)
        elif self._seen < self.most_rows and self.facts.updates < AT_START:
            self._first_rows.update(rows)
            self._seen += len(rows)
        if self._suspect is not None and self._suspect() is optimizer:
            self._suspect, states = None, getattr(optimizer, "state", {}).values()
            if any(isinstance(each, Tensor) for state in states for each in state.values()):
                self.report(
                    f"At step {self.facts.step}{self.facts.line()}, a new "
                    f"{type(optimizer).__name__} takes over the same parameters yet again, and "
                    "starts without the moments that the last one had gathered. Build it once, "
                    "before the loop. To change the rate, use a scheduler."
                )
