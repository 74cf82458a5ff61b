"""Turning a signal into a stop after the current step."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ..observers.host import Host

# Seconds in which a repeat is no reason to hurry, since SLURM and torchrun may both send one.
_GRACE = 10


def checked_signal(given: int | str) -> signal.Signals:
    try:
        found = signal.Signals[given] if isinstance(given, str) else signal.Signals(given)
    except (KeyError, ValueError):
        raise ValueError(f"Checkpointer: {given!r} is no signal. Try 'SIGUSR1'.") from None
    if found.name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"Checkpointer: no process can catch {found.name}.")
    return found


class Signals:
    def __init__(self, signals: Iterable[int | str] | int | str) -> None:
        if isinstance(signals, str | int) and not isinstance(signals, bool):
            signals = [signals]
        if not isinstance(signals, Iterable):
            raise TypeError(
                f"Checkpointer: signals must be a list, such as ['SIGUSR1'], not {signals!r}."
            )
        self._numbers = {signal.SIGTERM, *map(checked_signal, signals)}
        self._previous: dict[int, Any] = {}
        self._caught: int | None = None
        self._caught_at = 0.0

    def catch(self, observers: Host) -> None:
        if threading.current_thread() is threading.main_thread() and not self._previous:
            self._observers, self._process = weakref.ref(observers), os.getpid()
            self._previous = {n: signal.signal(n, self._handle) for n in self._numbers}

    def release(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:  # Or else the user has set another.
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        self._previous = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        observers = self._observers()
        if observers is None or os.getpid() != self._process or self._overdue(observers):
            ours = signal.getsignal(number) == self._handle
            self.release()
            if ours:
                signal.raise_signal(number)
            return
        if self._caught is None:
            self._caught_at = observers.clock.timer()
        self._caught, self._chained = number, self._previous.get(number)
        if hasattr(signal, "SIGCHLD"):  # Or torch raises in mid-save that its workers are dead.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        observers.request_stop(signal.Signals(number).name, error=SystemExit(128 + number))

    def _overdue(self, observers: Host) -> bool:
        """A loop that sends no more events must not leave the process deaf."""
        return self._caught is not None and observers.clock.timer() > self._caught_at + _GRACE

    def pass_on(self) -> None:
        """Runs the handler that the user had for the signal, if one was caught."""
        number, self._caught = self._caught, None
        if number is not None and callable(self._chained):
            self._chained(number, None)
