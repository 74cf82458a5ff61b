"""What it takes to drive a list from any framework's events."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from ..observers.batch import Blank
from ..observers.observer_list import ObserverList
from ..observers.saving import describe
from ..problems import warn

# A task that a framework gave, unlike the user's own, gives way to that of the next run.
_given_tasks: WeakKeyDictionary[ObserverList, int] = WeakKeyDictionary()


def checked_list(caller: str, obs: Any) -> ObserverList:
    if not isinstance(obs, ObserverList):
        raise TypeError(f"{caller} needs an ObserverList, not a {type(obs).__name__}.")
    return obs


def load_saved(obs: ObserverList, state: Mapping[str, Any]) -> None:
    """Restores what a framework's checkpoint has of the list."""
    if any((differences := obs.load_state_dict(state, strict=False)).values()):
        warn(f"The checkpoint was saved with other observers: {describe(differences)}.")


def context_of(results: Mapping[str, Any]) -> Mapping[str, Any]:
    """A step that gave no results adds nothing to the metrics, as under the wrappers."""
    return results if results.keys() - {"update"} else Blank(results)


class Adapter:
    """The list's clock numbers epochs and batches, since after a resume frameworks repeat some
    of their events and leave out others. Their numbers only show that an epoch has changed.
    """

    def __init__(self, obs: ObserverList) -> None:
        self._obs, self._clock = obs, obs.clock
        self._their_epoch = 0

    def start(
        self, task: Any, goes_on: bool, epochs: int | None, length: int | None, steps: int | None
    ) -> None:
        obs, clock = self._obs, self._clock
        if obs.task is None or id(obs.task) == _given_tasks.get(obs):
            obs.task, _given_tasks[obs] = task, id(task)
        totals = {"max_epochs": epochs, "max_steps": steps, "epoch_length": length}
        obs.set_totals(**{name: total for name, total in totals.items() if total})
        if goes_on and clock.position:
            obs.resume_train(clock.epoch + 1)
        else:
            obs.start_train()
        self._their_epoch = clock.epoch + 1

    def reach_epoch(self, their_epoch: int) -> None:
        """Ends an epoch that the framework has left with no event. They count from 1."""
        if their_epoch > self._their_epoch:
            self.end_epoch()
        self._their_epoch = their_epoch

    def start_epoch(self, their_epoch: int) -> None:
        self.reach_epoch(their_epoch)
        if not self._clock.epoch_open and not self._obs.should_stop:
            self._obs.new_epoch(self._clock.epoch + 1)

    def start_batch(self, input: Any) -> None:
        self._obs.new_batch(self._clock.batch + 1, input)

    def end_batch(self, input: Any, results: Mapping[str, Any]) -> None:
        self._obs.end_batch(self._clock.batch + 1, input, context_of(results))

    def end_epoch(self) -> None:
        if self._clock.epoch_open or self._clock.batch:
            self._obs.end_epoch(self._clock.epoch + 1, {})
