"""Telling the time that trains from the time that does not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..accumulators.series import fetch_states
from ..probes.stream import IN_HOOKS
from .clock import Clock


class Stopwatch:
    """`began - paused` is a clock that stands still while observers hold training up.

    On the CPU every hook does. An accelerator goes on with queued steps while hooks run, so
    there a hook holds training up only once the device is known to have finished them.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        #: When the latest event's hooks began, and when the latest hook returned.
        self.began = self.now = clock.timer()
        #: How long observers have held training up.
        self.paused = 0.0
        #: The accelerator on which the steps are queued, once a batch has shown one.
        self.device: torch.device | None = None
        self._drained = (-1, 0.0)  # After which batch, and when.
        self.reset()

    @property
    def in_hook(self) -> bool:
        return self in IN_HOOKS

    def reset(self) -> None:
        #: Seconds spent waiting for batches, where the loop shows it.
        self.data = 0.0
        self.shows_data = False
        #: When this process began to train, and how many batches were over by then.
        self.origin = (self.now, 0)

    def add_data(self, seconds: float) -> None:
        self.data += seconds
        self.shows_data = True

    def mark(self) -> None:
        self.now = self.clock.timer()

    def pause_since(self, then: float) -> None:
        """For time outside the hooks that was no training either."""
        self.now = self.clock.timer()
        self.paused += self.now - then

    def restart(self, batches: int) -> None:
        self.now = self.clock.timer()
        self.origin = (self.now, batches)

    def pace(self) -> float | None:
        """Wall seconds a batch in this process, validation and saving included."""
        (since, before), clock = self.origin, self.clock
        batches = clock.earlier_batches + clock.batch - before
        return (self.now - since) / batches if batches > 0 else None

    def eta(self) -> float | None:
        """Seconds until the run ends, if its length is known."""
        pace, left = self.pace(), self.clock.batches_left()
        return None if pace is None or left is None else pace * left

    def pause_on_device(self) -> None:
        batch, when = self._drained
        if batch == self.clock.batches:
            self.paused += max(0.0, self.now - max(self.began, when))

    def drain(self, states: Iterable[object]) -> float:
        """Reads the observers' sums, waits for the device, and says how long the steps took yet."""
        before = self.clock.timer()
        fetch_states(states)
        if self._drained[0] == self.clock.batches or self.device is None:
            return 0.0
        if self.device.type != "meta":
            torch.accelerator.synchronize(self.device)
        after = self.clock.timer()
        self._drained = (self.clock.batches, after)
        self.now += after - before  # No observer is to blame for the wait.
        return after - before

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.data, "shows_data": self.shows_data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data, self.shows_data = state["data"], state["shows_data"]
