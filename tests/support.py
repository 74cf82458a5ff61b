"""What several test files share."""

import io
import os
import subprocess
import sys
from pathlib import Path

import torch

import olympus_obs as oo

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class Timer:
    """A clock that moves only when told to."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


class Recorder(oo.Observer):
    """Notes each event of the loop as `(name, number)`."""

    def __init__(self, epoch=1, batch=1, trial=1, **options):
        super().__init__(epoch, batch, trial, **options)
        self.events = []

    def named(self, name):
        return [number for event, number in self.events if event == name]


def _noting(name):
    def hook(self, task, number=None, *rest):
        self.events.append((name, number))

    return hook


for _name in (
    *(f"{phase}_{unit}" for phase in ("start", "new", "end") for unit in ("batch", "epoch")),
    *("start_train", "resume_train", "end_train", "new_trial", "end_trial"),
):
    setattr(Recorder, f"on_{_name}", _noting(_name))


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def feed(obs, *contexts):
    for context in contexts:
        obs.end_batch(obs.clock.batch + 1, None, context)
    return obs


def value_of(observer, *contexts):
    return feed(oo.ObserverList(observer), *contexts).value()


def pair(predictions, targets):
    return {"predictions": torch.as_tensor(predictions), "targets": torch.as_tensor(targets)}


def untimed(values):
    timings = ("_time", "_per_second", "elapsed_seconds", "eta", "_bytes", "mfu")
    return {name: value for name, value in values.items() if not name.endswith(timings)}


def untimed_log(directory):
    return [untimed(row) for row in oo.read_log(directory)]


def python(*args, cwd=None, timeout=150, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done
