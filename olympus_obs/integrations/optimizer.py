"""Driving a list from an optimizer's steps, for a loop that cannot be edited."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

import torch

from ..metrics.learning_rate import checked_optimizer
from ..metrics.options import check_fits
from ..observers.observer_list import ObserverList
from ..probes.optimizers import around_steps_of
from .adapter import checked_list, context_of

Results = Callable[[], Mapping[str, Any]]


class _Stopped(BaseException):
    """Leaves the loop. It is no `Exception`, which loops catch to skip a bad batch."""


class Attachment:
    """`remove()` detaches. A `with` block also leaves the loop at a stop, and ends the run."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, obs: ObserverList, context: Results | None
    ) -> None:
        self._obs, self._context = obs, context
        self._entered = False
        self._unhook = around_steps_of(optimizer, after=self._after_step)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        context = context_of({} if self._context is None else self._context())
        self._obs.end_batch(self._obs.clock.batch + 1, None, context)
        if self._entered and self._obs.should_stop:
            raise _Stopped(self)

    def remove(self) -> None:
        self._unhook()

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.remove()
        if isinstance(error, _Stopped):
            self._obs.end_train()
            return error.args[0] is self
        self._obs.__exit__(kind, error, traceback)
        return False


def attach_optimizer(
    optimizer: torch.optim.Optimizer, obs: ObserverList, *, context: Results | None = None
) -> Attachment:
    """Sends a batch to `obs` after each `optimizer.step()`, and returns what detaches it.

    In a `with` block, a stop leaves the loop by an exception from `optimizer.step()`, which the
    block catches, and leaving the block ends the run. Without one, a stop only warns; call
    `remove()` on the result and `obs.end_train()`. There are no epochs but those of `obs.epochs()`.

    Args:
        optimizer: The one whose steps are the run's.
        obs: The list that gets the batches.
        context: Returns the step's context. Under accumulation, its loss has to cover all the
            micro-batches since the last step. Without it, the list counts no samples.
    """
    fits = context is None or callable(context)
    check_fits("attach_optimizer", "context", context, fits, "a function that returns a context")
    optimizer = checked_optimizer("attach_optimizer", optimizer)
    if not checked_list("attach_optimizer", obs).run.running:
        obs.set_totals(has_epochs=False)  # Until epochs() says otherwise.
    return Attachment(optimizer, obs, context)
