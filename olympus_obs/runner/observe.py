"""`observe`: a list around code that knows nothing of it."""

from __future__ import annotations

from typing import Any

from ..observers.observer_list import ObserverList
from ..probes.patching import MISSING
from ..problems import warn
from .driver import Driver, detail_for


class observe:
    """Sends the training that happens in the block to a list, with no edit to the loop.

    The block is one run. Each update is a batch, whose context has `loss`, `lr`, and for a
    cross-entropy `predictions` and `targets`. Each pass over the DataLoader that feeds training
    is an epoch, and evaluations are published. It sees the calling thread alone.

    Args:
        obs: The list. The code in the block must not drive it as well.

    Example:
        with oo.observe(oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.Health())) as obs:
            train()
        obs.report()
    """

    def __init__(self, obs: ObserverList) -> None:
        if not isinstance(obs, ObserverList):
            raise TypeError(f"observe needs an ObserverList, not a {type(obs).__name__}.")
        self._obs = obs
        self._drivers: list[Driver] = []

    def __enter__(self) -> ObserverList:
        if self._obs.run.running:
            raise RuntimeError(
                "observe() got a list that is running already, so each update would count twice. "
                "Call its end_train() first, or use another list."
            )
        driver = Driver()
        driver.detail = detail_for(self._obs)
        driver.connect(self._obs.clock.timer)
        try:
            driver.connection.call(driver.start, self._obs)
        except BaseException:
            driver.disconnect()
            raise
        self._drivers.append(driver)
        return self._obs

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        driver = self._drivers.pop()
        is_sound = error is None and driver.is_connected
        try:
            with self._obs:
                if is_sound:
                    driver.connection.poll()
                    driver.connection.call(driver.finish)
                elif error is not None:
                    self._obs.__exit__(kind, error, traceback)
        finally:
            driver.disconnect()
        if is_sound and not driver.interpreter.backwards and not driver.interpreter.steps:
            warn("observe() saw no training: no backward pass and no step in this thread.")
        elif is_sound and MISSING:
            warn(f"This version of torch hides {', '.join(sorted(MISSING))} from observe().")
