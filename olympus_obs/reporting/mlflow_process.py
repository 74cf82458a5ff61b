"""MLflow's client, in a process of its own.

MLflow's telemetry and retries draw from Python's global `random`. In the training process they
would change a loop that uses it, and no state can be put back beside a loop that is running.

That process runs this file as a script, so the file imports nothing of the package.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any


class _Process:
    """It ends when this object is dropped, or when its input closes because ours was killed."""

    def __init__(self) -> None:
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the loop, which then closes the run here.
        )
        weakref.finalize(self, _end, self._child)

    @property
    def alive(self) -> bool:
        """False in a forked process too, whose child it is not."""
        return self._child.poll() is None

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        request = pickle.dumps((method, args, options))
        try:
            self._child.stdin.write(request)
            self._child.stdin.flush()
            result, error = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            _end(self._child)
            raise RuntimeError("The process that talks to MLflow has ended.") from None
        if error is not None:
            raise error
        return result


def _end(child: Any) -> None:
    child.kill()
    with suppress(OSError), child:  # Leaving closes its pipes, and waits for it.
        pass


#: Importing MLflow takes seconds, so the next trial uses the process that the last one left.
_idle: list[_Process] = []


class RemoteClient:
    """Has the methods of an `MlflowClient`, between `connect` and `release`."""

    def __init__(self) -> None:
        self._process: _Process | None = None

    def connect(self, uri: Any) -> None:
        while self._process is None or not self._process.alive:
            try:
                self._process = _idle.pop()
            except IndexError:
                self._process = _Process()
                break
        self._process.call("connect", uri, os.getcwd(), dict(os.environ))

    def release(self) -> None:
        if self._process is not None:
            _idle.append(self._process)
            self._process = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or self._process is None:
            raise AttributeError(method)
        return partial(self._process.call, method)


def _serve() -> None:
    # A scheduler warns every process of a job, and the loop still has its last rows to send.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What MLflow prints must not get among the answers.
    import mlflow

    client = None
    while True:
        method, args, options = pickle.load(sys.stdin.buffer)
        result = error = None
        try:
            if method == "connect":
                uri, directory, environment = args
                os.chdir(directory)
                os.environ.clear()
                os.environ.update(environment)
                mlflow.set_tracking_uri(uri)  # A server's artifacts are found through it.
                client = mlflow.MlflowClient(uri)
            else:
                result = getattr(client, method)(*args, **options)
        except Exception as raised:
            error = _sendable(raised)
        answers.write(pickle.dumps((result, error)))
        answers.flush()


def _sendable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return copy


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _serve()
