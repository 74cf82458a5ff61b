"""Joining the probes to the interpreter. Each thread has one, which all its listeners share."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .probes import events
from .probes.stream import LOCAL
from .probes.subscribing import Subscription
from .script.interpreter import Interpreter
from .script.listener import Listener

_lock = threading.RLock()


class Connection(Listener):
    """It subscribes a thread's interpreter to the events that its listeners need."""

    period = sys.maxsize

    def __init__(self, timer: Callable[[], float]) -> None:
        self.stream = LOCAL.stream
        self.stream.reset()
        self.interpreter = Interpreter(self.stream.attention)
        self._events = Subscription(self.interpreter.handlers(), self.fail, waits=True)
        self._others: dict[type, Subscription] = {}
        self.stream.timer, self.stream.connection = timer, self

    @property
    def listeners(self) -> tuple[Listener, ...]:
        return self.interpreter.listeners[1:]

    def set_listeners(self, listeners: tuple[Listener, ...]) -> None:
        """With none, it is closed. Any thread may call it."""
        with _lock:
            self.interpreter.set_listeners((self, *listeners))
            detail = max((each.detail for each in listeners), default=events.Detail.NONE)
            self._events.set_detail(detail)
            # Only those who log every loss also log the time, and name evaluations.
            self._follow(events.BackwardEnded, self.interpreter.backward_ended, bool(detail))
            if not listeners:
                self.model_wanted(False)
                self._events.close()
                self.stream.reset()

    def remove(self, listener: Listener) -> None:
        with _lock:
            if listener in self.listeners:
                self.set_listeners(tuple(each for each in self.listeners if each is not listener))

    def _follow(self, kind: type, handler: Callable[[Any], None], wanted: bool) -> None:
        if wanted and kind not in self._others:
            self._others[kind] = Subscription({kind: handler}, self.fail, waits=True)
        elif not wanted and kind in self._others:
            self._others.pop(kind).close()

    def model_wanted(self, wanted: bool) -> None:
        wanted = wanted and bool(self._events.detail)
        self._follow(events.ModuleCalled, self.interpreter.module_called, wanted)

    def poll(self) -> None:
        """Lets the interpreter see what has happened since the last event."""
        self._events.poll()

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """Runs our own code as a handler is run: unseen by the probes, and guarded."""
        self.stream.run(function, *args)

    def fail(self, error: Exception) -> None:
        listeners = self.listeners
        self.set_listeners(())
        for listener in listeners[:1]:
            listener.failed(error)


def listen(listener: Listener, timer: Callable[[], float] = time.perf_counter) -> Connection:
    """Has `listener` told of this thread's loop, until the connection's `remove`."""
    with _lock:
        connection: Connection = LOCAL.stream.connection or Connection(timer)
        connection.call(type(None))  # What was held back is of the time before this listener.
        connection.set_listeners((*connection.listeners, listener))
    return connection
