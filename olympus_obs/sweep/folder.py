"""A sweep's folder, which several sweeps may share: its description, its rows and its locks."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock

from ..runs import trials
from ..runs.durable import NOT_OFFERED
from ..runs.folder import TRIAL_PREFIX, local_folder, trial_name
from ..runs.info import INFO_FILE
from ..runs.sweeps import SWEEP_FILE, SweepInfo, read_sweep, write_sweep
from .space import Values

STUDY_FILE = "optuna.log"
_CLAIMS = ".sweep"
_COMPARED = {
    "space": "another search space",
    "command": "another script or other arguments",
    "method": "another method",
    "seed": "another --seed",
}

Status = Literal["running", "interrupted", "complete", "pruned", "failed"]


@dataclass
class TrialRow:
    """A row as a `TrialTable` stores it. `uid` is the trial's number, from 1."""

    uid: int
    parameters: Values
    monitor: str
    mode: str | None
    began: float
    status: Status = "running"
    best: float | None = None
    last: float | None = None
    duration: float = 0.0

    @property
    def succeeded(self) -> bool:
        return self.status in ("complete", "pruned")

    @property
    def finished(self) -> bool:
        return self.succeeded or self.status == "failed"


class Outcome(NamedTuple):
    """How a trial's process ended. `stopped` is the status for which it was told to end."""

    code: int
    stopped: Status | None
    seconds: float


class Claim:
    """The right to run one trial. The system drops its locks when their holders die.

    One lock is the sweep's. The other is on the file of the outcome, and passes to the trial's
    guard, so that a trial does not start again while a killed sweep's attempt is still ending.
    """

    def __init__(self, path: Path) -> None:
        self._own = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self.descriptor = os.open(path.with_suffix(".outcome"), flags, 0o666)

    def acquire(self) -> bool:
        return _try_lock(self._own)

    def is_vacant(self) -> bool:
        """Whether all processes of an earlier attempt are gone."""
        return _try_lock(self.descriptor)

    def outcome(self) -> Outcome | None:
        try:
            return Outcome(**json.loads(os.pread(self.descriptor, 4096, 0)))
        except (ValueError, TypeError):
            return None

    def forget_outcome(self) -> None:
        os.ftruncate(self.descriptor, 0)

    def release(self) -> None:
        os.close(self.descriptor)
        os.close(self._own)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class SweepFolder:
    """Opening it starts the sweep `wanted` there, or checks that this is the one that is there.

    `--trials` may change. The objective may while no trial has a value for it, and all may while
    every trial so far has failed. An edited script goes on, unless the sweep has finished.
    """

    def __init__(self, path: Path, wanted: SweepInfo) -> None:
        self.path, self.info = local_folder("--dir", path), wanted
        #: Whether trials that succeeded here ran another text of the script.
        self.is_edited = False
        if not (self.path / _CLAIMS).exists() and not (self.path / SWEEP_FILE).exists():
            self._check_unused()
        (self.path / _CLAIMS).mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.path / _CLAIMS / "lock", fallback_to_soft=False)
        try:
            with self.lock:
                if (stored := read_sweep(self.path)) is not None:
                    self._go_on(stored)
                if self.info != stored:
                    write_sweep(self.path, self.info)
        except OSError as error:
            if error.errno not in NOT_OFFERED | {errno.ENOLCK}:
                raise
            raise ValueError(
                f"The file system of {path} has no locks. Use another --dir."
            ) from None

    def _check_unused(self) -> None:
        names = os.listdir(self.path) if self.path.exists() else []
        taken = [n for n in names if n in (INFO_FILE, trials.FOLDER, STUDY_FILE)]
        taken += [name for name in names if name.startswith(TRIAL_PREFIX)]
        if taken and _CLAIMS not in names:  # Another sweep may have begun this instant.
            raise ValueError(
                f"{self.path} has {taken[0]}, which no sweep wrote. Use another --dir."
            )

    def _go_on(self, stored: SweepInfo) -> None:
        wanted, rows = self.info, self.rows().values()
        changed = [key for key in _COMPARED if getattr(stored, key) != getattr(wanted, key)]
        succeeded = any(row.succeeded for row in rows)
        if changed:
            if succeeded or not any(row.finished for row in rows) or self._is_in_use():
                raise self._refusal(_COMPARED[changed[0]], _described(stored, changed[0]))
            for path in (self.path / _CLAIMS).glob("*.outcome"):
                path.unlink()
            self._forget_scores()
            return
        if stored.source != wanted.source and succeeded:
            if sum(row.finished for row in rows) >= wanted.trials:
                raise self._refusal("another text of the script", "it was edited since")
            self.is_edited = True
        self.info = replace(wanted, space=stored.space)  # Its order numbers a grid's trials.
        if (stored.objective, stored.mode) == (wanted.objective, wanted.mode):
            self.info = replace(self.info, importances=stored.importances)
            return
        if any(row.succeeded and row.monitor for row in rows) or self._is_in_use():
            was = f"--{stored.mode}imize {stored.objective}" if stored.objective else "none"
            raise self._refusal("another objective", was)
        self._forget_scores()
        for row in rows:  # Those that have an outcome are scored again, and do not run again.
            status: Status = "failed" if row.status == "failed" else "interrupted"
            monitor = wanted.objective or ""
            self.write(TrialRow(row.uid, row.parameters, monitor, wanted.mode, row.began, status))

    def _refusal(self, what: str, detail: str) -> ValueError:
        return ValueError(f"{self.path} holds a sweep with {what} ({detail}). Use another --dir.")

    def _forget_scores(self) -> None:
        shutil.rmtree(self.path / trials.FOLDER, ignore_errors=True)
        (self.path / STUDY_FILE).unlink(missing_ok=True)

    def _is_in_use(self) -> bool:
        for number in (row.uid for row in self.rows().values() if not row.finished):
            if (claim := self.claim(number)) is None:
                return True
            claim.release()
        return False

    def claim(self, number: int) -> Claim | None:
        """None if another sweep has that trial."""
        claim = Claim(self.path / _CLAIMS / trial_name(number))
        if claim.acquire():
            return claim
        claim.release()
        return None

    def rows(self) -> dict[int, TrialRow]:
        return {row.uid: row for row in map(self._row, trials.read_trials(self.path))}

    def row(self, number: int) -> TrialRow | None:
        stored = trials.read_trial(self.path, number, self.info.objective or "")
        return None if stored is None else self._row(stored)

    def _row(self, stored: dict[str, Any]) -> TrialRow:
        try:
            return TrialRow(**{field.name: stored[field.name] for field in fields(TrialRow)})
        except KeyError as error:
            where = self.path / trials.FOLDER
            raise ValueError(f"A row in {where} has no {error}. Mend or delete it.") from None

    def write(self, row: TrialRow) -> None:
        trials.write_trial(self.path, vars(row))

    def store_importances(self, importances: dict[str, float]) -> None:
        with self.lock:
            write_sweep(self.path, replace(self.info, importances=importances))


def _described(info: SweepInfo, field: str) -> str:
    if field == "space":
        return " ".join(f"--vary {name}={each}" for name, each in info.space.items())
    return " ".join(info.command) if field == "command" else str(getattr(info, field))
