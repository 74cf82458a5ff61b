"""Subscribing to events. A probe is in place while any thread has a subscriber that needs it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import (
    backward,
    calls,
    events,
    forward,
    loaders,
    losses,
    nodes,
    optimizers,
    states,
    tuning,
    workers,
)
from .events import Detail
from .patching import Installer
from .stream import LOCAL, ON_NEW_THREAD, Handlers, Stream

_STEPS = (optimizers.install_steps, optimizers.install_scalers)
_INSTALLERS: dict[type, tuple[Installer, ...]] = {
    events.PassStarted: (loaders.install,),
    events.BatchFetched: (loaders.install,),
    events.PassEnded: (loaders.install,),
    events.ModuleCalled: (forward.install,),
    events.LossCalled: (losses.install,),
    events.BackwardStarted: (backward.install, nodes.install, losses.install, *_STEPS),
    events.LossSent: (backward.install, nodes.install, losses.install, optimizers.install_scalers),
    events.BackwardEnded: (backward.install,),
    events.BackwardFailed: (backward.install,),
    events.OptimizersFound: (backward.install,),
    events.WeightsMoved: (backward.install, *_STEPS),
    events.StepStarted: _STEPS,
    events.StepEnded: _STEPS,
    events.Repeated: _STEPS,
    events.ModelRan: (calls.install,),
    events.InferenceBegins: (calls.install_switches, *_STEPS),
    events.Shown: (),
    events.StateTaken: (states.install,),
    events.StateLoaded: (states.install,),
    events.GradientsClipped: (tuning.install_clipping,),
    events.PlateauStepped: (tuning.install_plateau,),
    events.WorkersDrew: (workers.install,),
    events.GroupEnding: (optimizers.install_group_end,),
}

_lock = threading.RLock()
_users: Counter[Installer] = Counter()
_undo: dict[Installer, ExitStack] = {}


def _count(kinds: Iterable[type], change: int) -> None:
    with _lock:
        for install in {each for kind in kinds for each in _INSTALLERS[kind]}:
            _users[install] += change
            if not _users[install]:
                _undo.pop(install).close()
            elif install not in _undo:
                _undo[install] = ExitStack()
                install(_undo[install])


class Subscription:
    """Has `handlers` called with the events of this thread, by their types, until `close`.

    What a handler raises reaches the loop. With `on_error`, that gets the error instead, and the
    subscription is closed; an error in a `Deliberate` still reaches the loop.

    `detail` says how much of training losses it needs. Handlers are called in the order of
    subscribing, unless one asks to be `first`. The probes hold them, so a handler must not hold
    an owner that relies on being freed.

    If every subscriber `waits`, a series of usual steps has no events but a `Repeated`. One who
    does not take that still gets the start and the end of each series' last step.
    """

    def __init__(
        self,
        handlers: Handlers,
        on_error: Callable[[Exception], object] | None = None,
        *,
        detail: Detail = Detail.NONE,
        first: bool = False,
        waits: bool = False,
    ) -> None:
        self.handlers, self.detail, self._on_error = handlers, detail, on_error
        self.stream = stream = LOCAL.stream
        self.waits = waits
        if stream.routine is not None:  # Those events are of the time before it.
            stream.run(type(None))
        with _lock:
            _count(handlers, 1)
            others = stream.subscribers
            stream.set_subscribers((self, *others) if first else (*others, self))

    def set_detail(self, detail: Detail) -> None:
        with _lock:
            self.detail = detail
            self.stream.set_subscribers(self.stream.subscribers)

    def poll(self) -> None:
        """Delivers what no probe has had the occasion to: a pass that was left, moved weights."""
        self.stream.emit(self.stream.unstepped or type(None))

    def close(self) -> None:
        """Any thread may call it, any number of times."""
        with _lock:
            if self in (subscribers := self.stream.subscribers):
                self.stream.set_subscribers(tuple(s for s in subscribers if s is not self))
                _count(self.handlers, -1)

    def fail(self, error: Exception) -> bool:
        if self._on_error is not None:
            self.close()
            self._on_error(error)
        return self._on_error is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of its owner is subscribed to nothing.


@contextmanager
def captured(handlers: Handlers, detail: Detail = Detail.VALUES) -> Iterator[Stream]:
    """Gives this thread's events in the block to `handlers` alone, even in an observer's hook."""
    outer, LOCAL.stream = LOCAL.stream, Stream(inside_hooks=True)
    subscription = Subscription(handlers, detail=detail)
    try:
        yield LOCAL.stream
    finally:
        subscription.close()
        LOCAL.stream = outer


@contextmanager
def in_every_thread(subscribe: Callable[[], object]) -> Iterator[None]:
    """Calls `subscribe` in this thread, and in each other when a probe first fires there."""
    subscribe()
    ON_NEW_THREAD.append(subscribe)
    try:
        yield
    finally:
        if subscribe in ON_NEW_THREAD:
            ON_NEW_THREAD.remove(subscribe)
