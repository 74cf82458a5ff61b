"""A last action before SIGTERM ends the process, for a script that does not handle the signal."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_actions: list[Callable[[], None]] = []


@contextmanager
def before_termination(action: Callable[[], None]) -> Iterator[None]:
    """SIGTERM calls `action`, and then ends the process as it would have."""

    _actions.append(action)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        _actions.pop()
        _restore_termination()


def _terminate(number: int, frame: object) -> None:
    if signal.getsignal(number) is _terminate:  # Or else a handler of the script's has called.
        _restore_termination()
        with suppress(BaseException):
            _actions[-1]()
        signal.raise_signal(number)


def _restore_termination() -> None:
    if signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_termination)
