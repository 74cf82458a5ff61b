"""A job that is cut short: catching its signal, and guarding its unfinished weights."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from ..observers.host import Host
from .tensors import samples_of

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
            if (handler := signal.getsignal(number)) == self._handle:  # Or else another was set.
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
            while isinstance(later := getattr(handler, "__self__", None), Signals):
                if (handler := later._previous.get(number)) == self._handle:
                    handler = later._previous[number] = previous  # It must not put ours back.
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


class _Unfinished(NamedTuple):
    reason: str
    #: The epochs or updates that its loop had asked for.
    length: int | None
    #: The weights that were being trained, by their `id`.
    weights: weakref.WeakValueDictionary[int, Any]
    #: Their first numbers, by which a copy is known.
    samples: set[bytes]


_ADVICE = (
    "Run the script again, and it goes on where it was. To end the job quietly, look at "
    "obs.stop_reason after the first loop."
)
#: The runs of this process that a time limit or a signal has stopped, by their folders.
_unfinished: dict[Path, _Unfinished] = {}


def note_ending(
    folder: Path, weights: Iterable[Any], cut_short_by: str | None, length: int | None
) -> None:
    _unfinished.pop(folder, None)
    if cut_short_by is not None:
        trained = weakref.WeakValueDictionary({id(w): w for w in weights if w.requires_grad})
        _unfinished[folder] = _Unfinished(
            cut_short_by, length, trained, samples_of(trained.values())
        )


class Lineage:
    """Whether a run begins with weights that the one before it in this process has trained."""

    #: That run's folder, its updates, and the first numbers of the weights that it moved.
    _last: ClassVar[tuple[Path | None, int, set[bytes]]] = None, 0, set()

    def __init__(self, folder: Path, weights: Iterable[Any]) -> None:
        self._folder, self._samples = folder, samples_of(weights)
        other, updates, moved = Lineage._last
        #: The updates of that run, if so.
        self.updates = updates if other != folder and _are_copies(self._samples, moved) else None

    def note_end(self, weights: Iterable[Any], updates: int) -> None:
        Lineage._last = self._folder, updates, samples_of(weights) - self._samples


def _are_copies(samples: set[bytes], others: set[bytes]) -> bool:
    return 2 * len(samples & others) > min(len(samples), len(others))


def check_same_loop(folder: Path, length: int | None) -> None:
    """A list that was cut short may run that loop again, but no later phase."""
    if (run := _unfinished.get(folder)) is not None and run.length != length:
        raise RuntimeError(
            f"The last loop in {folder} is unfinished ({run.reason}), so the next one does not "
            f"start. {_ADVICE}"
        )


def check_finished(folder: Path, weights: Collection[Any]) -> None:
    """A run that began from another's unfinished weights would keep them when the job goes on."""
    others = {other: run for other, run in _unfinished.items() if other != folder}
    samples = samples_of(weights) if others else set()
    for other, run in others.items():
        if _are_copies(samples, run.samples) or any(id(each) in run.weights for each in weights):
            raise RuntimeError(
                f"The run in {other} is unfinished ({run.reason}), so the one in {folder} does not "
                f"start from its weights. {_ADVICE}"
            )
