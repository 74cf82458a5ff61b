"""Saving a run, and going on from where it was saved."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from ..bus.results import Measurement
from ..data.randomness import capture_random, restore_random
from ..hooks.folder import Housed
from ..hooks.observer import Observer
from ..hooks.schedule import checked_count
from ..observers.observer_list import ObserverList
from ..observers.saving import describe, joined_ranks
from ..packing import pack, unpack
from ..problems import warn
from ..runs.checkpoints import FOLDER, Damaged, entries_in, file_name, read_checkpoint
from ..runs.formatting import printable
from ..runs.info import jsonable
from ..runs.trials import same_parameters
from .monitor import Monitor
from .objects import Objects, gathered_by_first
from .signals import Signals
from .store import Shelf, newest_whole


class Checkpointer(Housed, Monitor):
    """Saves `objects`, the list and the random generators to `directory/checkpoints`.

    It saves on its schedule, at a stop, at the end, and whenever `monitor` is among the
    `keep_best`. SIGTERM and `signals` finish the step, save and exit. With `background`, the
    loop waits only for a copy in host memory.
    """

    default_schedule: ClassVar[Mapping[str, float]] = {"epoch": 1, "seconds": 900, "trial": 1}
    priority = -300

    def __init__(
        self,
        directory: str | os.PathLike[str],
        objects: Mapping[str, Any],
        keep_last: int = 2,
        monitor: str | None = None,
        mode: str | None = None,
        keep_best: int = 1,
        resume: bool = True,
        *,
        strict: bool = True,
        signals: Iterable[int | str] = (),
        background: bool = False,
    ) -> None:
        super().__init__(directory)
        self.watch(monitor, mode, strict)
        self.keep_best = checked_count("Checkpointer", "keep_best", keep_best, least=0)
        self.resume, self.background = resume, background
        self._objects = Objects(objects)
        self._shelf = Shelf(checked_count("Checkpointer", "keep_last", keep_last))
        self._signals = Signals([signals] if isinstance(signals, str | int) else signals)
        self.state.best = []  # Scores and file names, the best first.
        self._forget()

    def _forget(self) -> None:
        self._due = self._ending = self._trained = False
        self._score: float | None = None
        self._measured_at: int | None = None
        self._serial = 0
        self._saved_at: tuple[int, int] | None = None
        self._restored: Path | None = None

    def join(self, observers: ObserverList) -> Observer:
        joined = super().join(observers)
        observers.generators.extend(self._objects.generators)
        return joined

    @property
    def _files(self) -> Path:
        return self.run_directory / FOLDER

    @property
    def _saved_here(self) -> bool:
        """Whether a run could go on from a checkpoint of the clock's present position."""
        clock = self.observers.clock
        return self._saved_at == (clock.epoch, clock.batch)

    @property
    def latest_path(self) -> Path | None:
        """The newest checkpoint that a run can go on from."""
        self._shelf.wait()
        return next((e.path for e in reversed(entries_in(self._files)) if e.resumable), None)

    @property
    def best_path(self) -> Path | None:
        """The checkpoint with the best monitored value, also of an earlier process."""
        self._shelf.wait()
        best = self.state.best
        for entry in reversed(entries_in(self._files)) if self._claimed_for is None else ():
            with suppress(Damaged):
                best = read_checkpoint(entry.path)["best"]
                break
        return next(
            (path for _, name in best if (path := self._files / Path(name).name).exists()), None
        )

    def load_best(self) -> Path:
        """Loads rank 0's best checkpoint into `objects`, and leaves the list as it is."""
        if (path := self.best_path) is None:
            raise FileNotFoundError(
                f"{self._files} has no best checkpoint. There is one once monitor= has had a "
                "finite measurement."
            )
        states = read_checkpoint(path)["objects"]
        self._objects.check_fit(states, path)
        self._objects.load(states, path)
        return path

    # Restoring

    def on_prepare_run(self, task: Any, may_restore: bool) -> None:
        super().on_prepare_run(task, may_restore)
        self._forget()
        found: list[tuple[Path, dict[str, Any]]] = []

        def choose() -> tuple[Path | None, int]:
            if not self.observers.run.started:
                found.extend(filter(None, [self._clear_or_find(may_restore)]))
            serial = max((entry.serial for entry in entries_in(self._files)), default=0)
            return found[0][0] if found else None, serial

        path, self._serial = self.observers.ranks.on_first("finding a checkpoint", choose)
        if path is not None:
            self._restore(path, found[0][1] if found else read_checkpoint(path))

    def _clear_or_find(self, may_restore: bool) -> tuple[Path, dict[str, Any]] | None:
        assert self.folder is not None
        entries = entries_in(self._files)
        if self.resume and any(entry.resumable for entry in entries):
            if not may_restore:
                raise RuntimeError(
                    f"{self._files} holds another run's checkpoints. To go on from them, use "
                    "epochs(), steps() or start_or_resume() in place of start_train(). To start "
                    "afresh, use another folder, or resume=False, which keeps them in previous/."
                )
            found = newest_whole(self._files)
            if found is None or same_parameters(found[1]["trial"], self._trial()):
                return found
            warn(
                f"{self.run_directory} holds a trial with other parameters: {found[1]['trial']}. "
                "This one starts afresh, and the old files go to previous/."
            )
        self.folder.set_aside(entry.path for entry in entries)
        return None

    def _trial(self) -> str | None:
        """The trial's parameters, without the addresses that differ in each process."""
        if (trial := self.observers.run.trial) is None:
            return None
        return re.sub(r" at 0x\w+", "", json.dumps(jsonable(trial.parameters), sort_keys=True))

    def _restore(self, path: Path, contents: dict[str, Any]) -> None:
        observers, clock = self.observers, self.observers.clock
        self._objects.check_fit(contents["objects"], path)
        for name in self._objects.loaders_in_use():
            warn(
                f"An iterator of {name!r} was made before the checkpoint was loaded, so it starts "
                "from the top. Call start_or_resume() before iter()."
            )
        differences = observers.load_state_dict(contents["observers"], strict=False)
        differences["unexpected"] += self._objects.unused_among(contents["objects"])
        self._load_objects(path, contents)
        if observers.ranks.rank < len(contents["ranks"]):
            restore_random(unpack(contents["ranks"][observers.ranks.rank]["random"]))
        self._saved_at, self._restored = (clock.epoch, clock.batch), path
        if observers.ranks.rank == 0:
            if any(differences.values()):
                warn(f"{path} was saved with other observers or objects: {describe(differences)}.")
            where = f"epoch {clock.current_epoch}, " * bool(clock.current_epoch)
            where += f"batch {clock.batch}, " * bool(clock.batch and clock.has_epochs)
            message = f"Resuming after {where}step {clock.global_step}, from {path}"
            print(printable(message), file=sys.stderr, flush=True)

    def _load_objects(self, path: Path, contents: dict[str, Any], but: Sequence[Any] = ()) -> None:
        rank = self.observers.ranks.rank
        own = contents["ranks"][rank]["objects"] if rank < len(contents["ranks"]) else {}
        self._objects.load(self._objects.with_own(contents["objects"], own), path, but)

    def on_place_restored(self, task: Any, placed: list[Any]) -> None:
        # The top of the epoch's body has run again, and may have stepped a scheduler.
        if self._restored is not None:
            self._load_objects(self._restored, read_checkpoint(self._restored), placed)
            self._restored = None

    # Deciding to save

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        super().on_end_batch(task, step, input, context)
        self._due = True
        self.observers.request_safe_point()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        super().on_end_epoch(task, epoch, context)
        self._due = True

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        # A value that one rank published may arrive when the weights have moved on.
        self._measured_at = measurement.global_step
        super().on_measurement(task, measurement)
        self._measured_at = None
        # A resume would not repeat it, so the checkpoint of this position has to hold it.
        self._due = self._due or self._saved_here

    def on_score(self, score: float) -> None:
        best = self.state.best
        worst = best[-1][0] if best and len(best) >= self.keep_best else None
        if not self.keep_best or not self.beats(score, worst):
            return
        if self._measured_at in (None, self.observers.clock.global_step):
            self._score = score if self.beats(score, self._score) else self._score
            self.observers.request_safe_point()
        elif self.observers.ranks.rank == 0:
            warn(
                f"A best {self.monitor} reached the other ranks after the weights had moved on, "
                "so they are not saved. Publish at multiples of sync_every, or use Validation."
            )

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self._ending = True
        self._due = self._due or self._trained or not self._saved_here

    def on_safe_point(self, task: Any, resumable: bool) -> None:
        self._shelf.check(wait=False)
        super().on_safe_point(task, resumable)
        observers, clock = self.observers, self.observers.clock
        stopped = observers.run.stopping.in_force is not None
        unsaved = stopped and clock.position and not self._saved_here
        if self._score is not None or (resumable and (self._due or unsaved)):
            unmoved = self._restored is not None and self._saved_here
            self._save(resumable, self.background and not (stopped or self._ending or unmoved))

    # Saving

    def _save(self, resumable: bool, behind: bool) -> None:
        observers, clock, before = self.observers, self.observers.clock, self.state.best
        observers.sync("a checkpoint")
        self._shelf.check(wait=True)
        if self.folder is not None:
            self.folder.check_claim()
        self._serial += 1
        name = file_name(self._serial, clock.epoch, clock.batch, clock.global_step, resumable)
        score, self._score = self._score, None
        if score is not None:
            sign = self.sign()
            ranked = sorted([*before, (score, name)], key=lambda entry: sign * entry[0])
            self.state.best = ranked[: self.keep_best]
        try:
            contents = self._contents(copy=behind and observers.ranks.rank == 0)
            job = (self._files / name, contents, [name for _, name in self.state.best])
            if not behind:
                observers.ranks.on_first("writing a checkpoint", lambda: self._shelf.write(*job))
            elif observers.ranks.rank == 0:
                self._shelf.write_behind(*job, observers.request_safe_point)
        except BaseException:
            self.state.best = before
            raise
        if resumable:
            if self._restored is not None:  # This file has taken its place, or the run moved on.
                self._restored = job[0] if self._saved_here else None
            self._due, self._trained, self._saved_at = False, True, (clock.epoch, clock.batch)

    def _contents(self, copy: bool) -> dict[str, Any]:
        observers, ranks = self.observers, self.observers.ranks
        states = self._objects.states(copy)
        own = {
            "random": pack(capture_random(), "The random generators"),
            "objects": self._objects.unlike_first_rank(states, ranks) if ranks.size > 1 else {},
        }
        state = pack(observers.state_dict(), "The list", copy=False, host=True)
        everyone = gathered_by_first((own, state), ranks)
        return {
            "objects": states,
            "observers": joined_ranks([state for _, state in everyone]),
            "ranks": [own for own, _ in everyone],
            "best": self.state.best,
            "trial": self._trial(),
        }

    # Holding and letting go

    def on_enter_loop(self, task: Any) -> None:
        super().on_enter_loop(task)
        self._signals.catch(self.observers)

    def on_close_run(self, task: Any, status: str) -> None:
        try:
            self._shelf.check(wait=True)
            super().on_close_run(task, status)
        finally:
            self._signals.pass_on()

    def on_leave_loop(self, task: Any) -> None:
        self._shelf.wait()
        self._signals.release()
        super().on_leave_loop(task)
