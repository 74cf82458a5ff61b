"""One thread's events, on their way from the probes to the handlers."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from ..problems import warn
from . import events
from .events import Attention, Detail
from .private import (
    CUDA,
    dispatch_modes,
    graph_task,
    is_tracing,
    is_transforming,
    never_compile,
    swap_compiler,
)

Handlers = Mapping[type, Callable[[Any], object]]

#: The lists whose hooks are running, each with the thread that runs them. What an observer asks
#: of torch is no part of the user's loop.
IN_HOOKS: dict[object, int] = {}
#: Each is called in a thread when a probe first fires there, and may subscribe.
ON_NEW_THREAD: list[Callable[[], object]] = []
_OF_USUAL_STEPS = {
    events.BatchFetched,
    events.LossCalled,
    events.LossSent,
    events.BackwardStarted,
    events.BackwardEnded,
    events.StepStarted,
    events.StepEnded,
}


class Deliberate(BaseException):
    """Carries an error that is meant for the user's code past the guard around ours."""


class Subscriber(Protocol):
    handlers: Handlers
    detail: Detail
    waits: bool

    def fail(self, error: Exception) -> bool:
        """Says whether it has taken the error, and unsubscribed."""


class Stream:
    def __init__(self, inside_hooks: bool = False) -> None:
        #: The thread whose calls are hidden while it runs an observer's hook.
        self._thread = None if inside_hooks else threading.get_ident()
        self.subscribers: tuple[Subscriber, ...] = ()
        self.handlers: dict[type, tuple[Callable[[Any], object], ...]] = {}
        #: While true, the probes pass all calls on unseen, as they are ours or a loader's.
        self.busy = False
        #: Whether all who get the events of usual steps can do without most of them.
        self.may_wait = False
        #: Those of them who get the events of the last step of each series, and no `Repeated`.
        self.samplers: list[Subscriber] = []
        self.reset()

    def reset(self) -> None:
        details = (subscriber.detail for subscriber in self.subscribers)
        self.attention = Attention(max(details, default=Detail.NONE))
        self.timer: Callable[[], float] = time.perf_counter
        #: Events that arose where no handler may run, as in a finalizer. They go out with the next.
        self.queued: list[Any] = []
        #: A `routine.Routine`, while the events of usual steps are held back.
        self.routine: Any = None
        #: Set from a backward pass until a step. It looks for an update that no probe has seen.
        self.unstepped: Callable[[], None] | None = None
        #: What the interpreter and each probe keep for this thread.
        self.connection: Any = None
        self.witness: Any = None
        self.graph_input: Any = None
        self.scaler: Any = None
        self.hashed: set[object] = set()
        self.step_depth = self.steps = self.packed_until = 0
        self.loader_setup = 0.0
        self.switched: dict[str, int] = {}

    def set_subscribers(self, subscribers: tuple[Subscriber, ...]) -> None:
        handlers: dict[type, tuple[Callable[[Any], object], ...]] = {}
        for subscriber in subscribers:
            for kind, handler in subscriber.handlers.items():
                handlers[kind] = (*handlers.get(kind, ()), handler)
        self.subscribers, self.handlers = subscribers, handlers
        self.may_wait = all(
            each.waits or _OF_USUAL_STEPS.isdisjoint(each.handlers) for each in subscribers
        )
        self.samplers = [
            each for each in subscribers if each.waits and events.Repeated not in each.handlers
        ]
        if subscribers:
            self.attention.detail = max(subscriber.detail for subscriber in subscribers)
        else:
            self.reset()

    def emit(self, read: Callable[..., Any], *args: Any) -> Any:
        """Makes an event by `read(*args)`, delivers it and returns it; or None if it is hidden.

        All of it runs unseen by the probes and by torch.compile.
        """
        if self.busy or (IN_HOOKS and self._thread in IN_HOOKS.values()):
            return None
        # Activation checkpointing runs losses and backward passes within a backward pass.
        if is_tracing() or is_transforming() or dispatch_modes() or graph_task() != -1:
            return None
        if CUDA["_initialized"] and torch.cuda.is_current_stream_capturing():
            return None
        compiler, self.busy, handler = swap_compiler(None), True, None
        try:
            if self.routine is not None:
                self._end_routine()
            self.attention.patience = 0
            while self.queued:
                event = self.queued.pop(0)
                for handler in self.handlers.get(type(event), ()):
                    handler(event)
            handler = None
            event = read(*args)
            for handler in self.handlers.get(type(event), ()):
                handler(event)
            return event
        except Deliberate as carrier:
            raise carrier.args[0] from carrier.args[0].__cause__
        except Exception as error:
            return self._fail(error, handler)
        finally:
            self.busy = False
            swap_compiler(compiler)

    def run(self, function: Callable[..., Any], *args: Any) -> None:
        """Calls a subscriber's code, at a time of its own choosing, as `emit` would a handler."""
        compiler, busy, self.busy = swap_compiler(None), self.busy, True
        try:
            if self.routine is not None:
                self._end_routine()
            function(*args)
        except Deliberate as carrier:
            raise carrier.args[0] from carrier.args[0].__cause__
        except Exception as error:
            self._fail(error)
        finally:
            self.busy = busy
            swap_compiler(compiler)

    def sample(self, event: Any) -> None:
        """For the `samplers`, during a routine."""
        routine, self.routine = self.routine, None
        try:
            for each in self.samplers:
                if (handler := each.handlers.get(type(event))) is not None:
                    self.run(handler, event)
        finally:  # Its steps outlast a Ctrl-C, but not a reset.
            self.routine = routine if self.witness is not None else None

    def _end_routine(self) -> None:
        routine, self.routine, handler = self.routine, None, None
        try:
            for event in routine.events():
                for handler in self.handlers.get(type(event), ()):
                    handler(event)
        except Exception as error:
            self._fail(error, handler)

    def _fail(self, error: Exception, handler: object = None) -> None:
        """It ends the subscription of the handler that raised; or if a probe did, all."""
        owners = [each for each in self.subscribers if handler in each.handlers.values()]
        if not [each for each in owners or self.subscribers if each.fail(error)]:
            if owners:
                raise error
            warn(f"A probe of torch failed with {type(error).__name__}: {error}.")

    def deliver(self, event: Any) -> None:
        """For a further event, from within `emit`."""
        for handler in self.handlers.get(type(event), ()):
            handler(event)


class _Local(threading.local):
    def __init__(self) -> None:
        self.stream = Stream()
        for greet in ON_NEW_THREAD:
            greet()


LOCAL = _Local()
never_compile(Stream.emit, Stream.run, Stream.sample, _Local.__init__)


def _forget_parent() -> None:
    """A forked child, such as a loader's worker, is not the loop."""
    ON_NEW_THREAD.clear()
    LOCAL.stream = Stream()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_parent)
