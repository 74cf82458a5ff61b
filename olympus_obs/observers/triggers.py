"""Schedules that count on the list's clock: updates, samples, tokens, seconds and budgets."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

from .clock import Clock
from .members import Member, Members
from .observer import schedule_of


class Crossing:
    """Due when a count reaches the next multiple of a period."""

    def __init__(self, member: Member, unit: str, period: float, clock: Clock) -> None:
        self.member, self.unit, self.period = member, unit, period
        self.memory = getattr(clock, unit)  # The count when it was last due.

    def fires(self, counts: Any, spent: Mapping[str, float] | None) -> bool:
        count = getattr(counts, self.unit)
        if count // self.period <= self.memory // self.period:
            return False
        self.memory = count
        return True


class Budget:
    """Due when one more call, as long as the last, would still fit the observer's share."""

    unit = "budget"

    def __init__(self, member: Member, share: float) -> None:
        self.member, self.period = member, share
        # What the observer had spent when it was last due, and what the call before that took.
        # A checkpoint is written before its own cost is known, so a resume needs the latter.
        self.memory: Any = (member.seconds, 0.0)

    def fires(self, counts: Any, spent: Mapping[str, float] | None) -> bool:
        total = self.member.seconds if spent is None else spent[self.member.key]
        before, previous = self.memory
        expected = max(total - before, previous)
        if total + expected > self.period * (counts.seconds + expected):
            return False
        self.memory = (total, total - before)
        return True


class Triggers:
    def __init__(self, members: Members, clock: Clock) -> None:
        self._members, self._clock = members, clock
        self.reset()

    def reset(self) -> None:
        self._saved: dict[tuple[str, str], Any] = {}
        self._stepped: list[tuple[int, Member]] = []
        #: Those that one rank cannot judge alone.
        self.measured: list[Crossing | Budget] = []

    def plan(self) -> None:
        memories = self.state_dict()
        self.reset()
        for member in self._members:
            for unit, period in schedule_of(member.observer).triggers.items():
                if unit == "global_step":
                    self._stepped.append((int(period), member))
                    continue
                trigger = (
                    Budget(member, period)
                    if unit == "budget"
                    else Crossing(member, unit, period, self._clock)
                )
                trigger.memory = memories.get((member.key, unit), trigger.memory)
                self.measured.append(trigger)

    def next_step(self) -> int:
        """The first update at which a `global_step` trigger may be due."""
        step = self._clock.global_step
        return min([step + every - step % every for every, _ in self._stepped] or [step + 10**6])

    def quiet_for(self) -> tuple[int, float]:
        """For how many more updates, and seconds, it is sure that none will be due."""
        clock, seconds = self._clock, math.inf
        for each in self.measured:
            if each.unit != "seconds":
                return 0, 0.0
            seconds = min(seconds, (each.memory // each.period + 1) * each.period - clock.seconds)
        return self.next_step() - clock.global_step - 1 if self._stepped else sys.maxsize, seconds

    def due_by_step(self) -> list[Member]:
        step = self._clock.global_step
        return [member for every, member in self._stepped if step % every == 0]

    def due_by_measure(self, counts: Any, spent: Mapping[str, float] | None = None) -> list[Member]:
        """`counts` is the clock; or, on several ranks, the samples, tokens and seconds of all."""
        return [trigger.member for trigger in self.measured if trigger.fires(counts, spent)]

    def state_dict(self) -> dict[tuple[str, str], Any]:
        return self._saved | {(t.member.key, t.unit): t.memory for t in self.measured}

    def load_state_dict(self, state: Mapping[tuple[str, str], Any]) -> None:
        self.reset()
        self._saved = dict(state)
