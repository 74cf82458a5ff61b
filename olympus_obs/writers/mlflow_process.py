"""A second Python process, which holds an `MLflowRun`.

MLflow's telemetry and retries draw from Python's global `random`. In the training process they
would change a loop that uses it, and no state can be put back beside a loop that is running.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..problems import require


class MLflowProcess:
    """It ends when this object is dropped, or when its input closes because ours was killed."""

    def __init__(self) -> None:
        paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,  # Ctrl-C is for the loop, which then closes the run here.
        )
        weakref.finalize(self, _end, self._child)
        self.call("import")

    @classmethod
    def take(cls) -> MLflowProcess:
        """Importing MLflow takes seconds, so a trial uses the process that the last one left."""
        with suppress(IndexError):
            while not (process := _idle.pop()).alive:
                pass
            return process
        return cls()

    def release(self) -> None:
        _idle.append(self)

    @property
    def alive(self) -> bool:
        """False in a forked process too, whose child it is not."""
        return self._child.poll() is None

    def call(self, method: str, *args: Any) -> Any:
        """Calls a method of the run, and gives its result or raises its error."""
        request = pickle.dumps((method, args))
        try:
            self._child.stdin.write(request)
            self._child.stdin.flush()
            failed, answer = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            _end(self._child)
            raise RuntimeError("The process that talks to MLflow has ended.") from None
        if failed:
            raise answer
        return answer


def _end(child: Any) -> None:
    child.kill()
    with suppress(OSError), child:  # Leaving closes its pipes, and waits for it.
        pass


_idle: list[MLflowProcess] = []


def _serve() -> None:
    # A scheduler warns every process of a job, and the loop still has its last rows to send.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What MLflow prints must not get among the answers.
    run = None
    while True:
        method, args = pickle.load(sys.stdin.buffer)
        failed, answer = False, None
        try:
            if method == "import":
                require("mlflow", "mlflow")
                from .mlflow_run import MLflowRun

                run = MLflowRun()
            else:
                answer = getattr(run, method)(*args)
        except Exception as error:
            failed, answer = True, error
        answers.write(pickle.dumps((failed, _sendable(answer))))
        answers.flush()


def _sendable(error: Exception | None) -> object:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _serve()
