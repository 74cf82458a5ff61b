"""The parent of one trial, which sees to it that none of the trial's processes outlives it.

Usage: python -I -S guard.py DESCRIPTOR RUN_JSON COMMAND...

It is a program of its own, in a session of its own, so that it is still there when the sweep is
killed. It imports only the standard library, to start fast. It stops the trial when a signal
comes, or when its standard input, a pipe from the sweep, gives a status or closes. How the trial
ended is written as JSON to the file DESCRIPTOR, whose lock it holds until then.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

#: The seconds that a trial gets between SIGTERM and SIGKILL.
GRACE = 5.0
#: The same for what a trial leaves running when it has ended.
_GRACE_OF_ORPHANS = 1.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(outcome: int, info: str, command: list[str]) -> None:
    began, signals = time.monotonic(), []
    wakeup, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    trial, stopped = _start(command), None
    while trial.poll() is None and stopped is None:
        if wakeup in select.select([0, wakeup], [], [])[0]:
            os.read(wakeup, 4096)
            stopped = "interrupted" if signals else None
        else:
            stopped = os.read(0, 64).decode() or "interrupted"
    if stopped and _is_complete(info) and _ends_in_time(trial):
        stopped = None
    # The script alone gets it: a loader's worker that ends first would be an error in the script.
    trial.terminate()
    if not _ends_in_time(trial):
        trial.kill()
    code = trial.wait()
    if code and not stopped:
        time.sleep(0.2 * (code in (-signal.SIGTERM, 128 + signal.SIGTERM)))
        stopped = "interrupted" if signals else None  # A scheduler signals a job's every process.
    ending = {"code": code, "stopped": stopped, "seconds": time.monotonic() - began}
    try:
        os.write(outcome, json.dumps(ending).encode())
    finally:
        _end_orphans()
        os.killpg(0, signal.SIGKILL)  # The rest of the group where orphans are not ours, and us.


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    """On Linux, orphans from any session become our children, and the trial dies with us."""
    die_with_us = None
    if sys.platform == "linux":
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        die_with_us = partial(prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=die_with_us)


def _is_complete(info: str) -> bool:
    """Such a trial is only exiting. Later this proves nothing: a script may end well on SIGTERM."""
    with suppress(OSError, ValueError, LookupError, TypeError), open(info, "rb") as file:
        return bool(json.load(file)["status"] == "complete")
    return False


def _ends_in_time(trial: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        trial.wait(GRACE)
    return trial.returncode is not None


def _end_orphans() -> None:
    deadline, asked = time.monotonic() + _GRACE_OF_ORPHANS, set()
    while time.monotonic() < deadline + GRACE:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        is_late = time.monotonic() > deadline
        for child in _children():
            if is_late or child not in asked:
                asked.add(child)
                with suppress(OSError):
                    os.kill(child, signal.SIGKILL if is_late else signal.SIGTERM)
        time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
