"""Saving a run, and going on from where it was saved."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..decisions.monitor import Monitor
from ..decisions.stopping import is_interruption
from ..observers.folder import FolderObserver
from ..observers.schedule import checked_choice, checked_count
from ..observers.view import Measurement
from ..problems import check_flags, warn
from ..ranks import Ranks
from ..runs.checkpoints import FOLDER, NOT_FINITE, UNRESUMABLE, Damaged, entries_in, read_checkpoint
from ..runs.source import source_files
from .changes import ScriptChanges
from .exactness import Exactness
from .export import export
from .interruptions import Lineage, Signals, check_finished, check_same_loop, note_ending
from .loading import Loading, LoopChanges
from .objects import Objects, why_unsavable
from .saving import CheckpointStore, Saver, holds_already, trial_text
from .settings import progress_of
from .start import Start, checked_path, checked_resume, find_start, is_foreign, make_way, read_whole
from .testing import copy_of_validation, measure
from .together import together


class Checkpointer(FolderObserver, Monitor, every={"epoch": 1, "seconds": 900, "trial": 1}):
    """Saves `objects`, the list and the random generators to `directory/checkpoints`.

    It saves on its schedule, at a stop, at the end, and whenever `monitor` is among the
    `keep_best`. A script that is started again goes on from the newest checkpoint. A save that is
    due between two micro-batches waits for the update. The generators that the loop's function, its
    loaders and the models hold are saved without being named.

    It reads from the loop's source, and that of your functions which it calls, what training
    depends on. If a resume would start any of that anew, since `objects` lacks it, the first save
    warns and the resume is an error: a counter, a tensor, a list, an iterator, an optimizer, a
    scheduler, a trained module, or a copy with a name such as `ema` or `target`. If only a resume
    in mid-epoch would, the run is saved between epochs, as with `islice` or `zip` around
    `batches()`, a hidden state, or labels that the model makes at the top of the epoch.

    An edited setting of an optimizer or scheduler is in force from the resume. A rate that moves
    from step to step, as under `StepLR`, goes on in proportion. One that is a function of the step,
    as under `LambdaLR` or a cosine, takes the value that the new schedule has at that step. If a
    decision's value or validation set has changed, its best score and its patience start anew.

    Models are saved without the prefixes of DDP and `torch.compile`, so plain, wrapped and sharded
    ones load each other's files. In a dict or list among `objects`, dicts, lists and trainable
    tensors are restored in place, and other tensors are replaced. Models and optimizers need names
    of their own. A resume refuses a checkpoint that lacks one of the objects. At the first save, a
    warning names the optimizers, schedulers, scalers and parameters in use that `objects` lacks. If
    the loop builds a new optimizer, the old one is still saved, so add a group to that instead.

    After a resume in mid-epoch, the epoch's code before `batches()` runs again, with the draws,
    parameters and groups that it had the first time, and the objects are then loaded once more. The
    same holds for the code between two loops on one list, except that a group which it adds is
    already there. After a change of the batch size, a plain `DataLoader` over an indexed dataset
    goes on at the same sample, and any other loader warns.

    With a path for `resume`, another run is left untouched, and its best checkpoints are copied.
    This folder's old or later checkpoints go to `previous/`. Once the run has saved, the same
    command goes on from its own newest file.

    A parameter or running statistic that has ceased to be finite makes a `NaNGuard` raise before
    anything is written. Without one, only the newest such file stays.

    Signals are caught only in the main thread, until the run ends. A handler that you had installed
    runs after the save. A second signal within 10 s is ignored. A signal to all of a job's
    processes also kills the loader's workers; `batches()` then saves the last step, unless an
    update is half done.

    With `trainable_only`, each save reads the frozen parameters for a checksum, and those that the
    loop moves are kept. To load a checkpoint from before the base was trained, build the model
    afresh.

    Args:
        directory: The run's folder. It may be the `Logger`'s.
        objects: By name, anything with `state_dict` and `load_state_dict`, random generators,
            and plain dicts and lists, which are restored in place. Models and optimizers may be
            sharded with `DTensor`.
        keep_last: How many of the newest checkpoints stay.
        monitor: The name of a value. The checkpoints at its best measurements stay too.
        mode: `"min"` or `"max"`. It may be left out for a built-in's value.
        keep_best: How many of the best stay.
        resume: True to go on from the folder's newest checkpoint. False to start afresh, with the
            old files in `previous/`. Or the path of a checkpoint or a run to branch off from.
        strict: Whether a `monitor` that nothing produces is an error.
        signals: More signals to treat as SIGTERM, which finishes the step, saves and exits.
        background: Whether the loop waits only for a copy in host memory.
        on_change: For a script that differs from the one that saved the checkpoint. By default,
            another experiment is an error before anything is touched: other `parameters`, another
            class of optimizer or scheduler, an earlier phase that has been trained further,
            or edited source or settings in a finished run. The
            loop's length, paths and secrets may change, and any other change gets a warning. A
            finished run also refuses another activation, dropout or seed, and if the list has no
            `parameters`, another value of an option on the command line.
            `"warn"`, `"raise"` and `"ignore"` treat all changes alike.
        keep_every: Saves at multiples of this many updates are never deleted. It does not itself
            save, so the schedule has to meet those steps.
        trainable_only: Whether to leave out parameters that are frozen and unchanged since the
            start. The script has to build those again, and a resume checks that it did.
        may_change: The names of parameters and source files that may differ at a resume.

    Example:
        objects = {"model": model, "optimizer": optimizer}
        checkpointer = Checkpointer("runs/first", objects, monitor="validation_loss")
        obs = ObserverList(validation, checkpointer.every(global_step=1000))
    """

    priority = -300

    def __init__(
        self,
        directory: str | os.PathLike[str],
        objects: Mapping[str, Any],
        keep_last: int = 2,
        monitor: str | None = None,
        mode: str | None = None,
        keep_best: int = 1,
        resume: bool | str | os.PathLike[str] = True,
        *,
        strict: bool = True,
        signals: Iterable[int | str] = (),
        background: bool = False,
        on_change: str | None = None,
        keep_every: int | None = None,
        trainable_only: bool = False,
        may_change: Collection[str] = (),
    ) -> None:
        super().__init__(directory)
        self.watch(monitor, mode, strict)
        check_flags("Checkpointer", background=background, trainable_only=trainable_only)
        keep_last = checked_count("Checkpointer", "keep_last", keep_last)
        self.keep_best = checked_count("Checkpointer", "keep_best", keep_best, least=0)
        if keep_every is not None:
            keep_every = checked_count("Checkpointer", "keep_every", keep_every)
        choices = "warn", "raise", "ignore", None
        self.on_change = checked_choice("Checkpointer", "on_change", on_change, choices)
        names = tuple(may_change) if isinstance(may_change, list | tuple | set) else (may_change,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"Checkpointer: may_change must be a list of names, not {may_change!r}."
            )
        self.may_change = names
        source_files()  # They are read now, so that an edit during the run is no part of it.
        self.resume, self.background = checked_resume(resume), background
        self.keep_every, self.trainable_only = keep_every, trainable_only
        self._objects = Objects(objects)
        self._changes = LoopChanges(self._objects)
        self._script = ScriptChanges(self._objects, on_change, names)
        self._loading = Loading(self._objects, self._changes)
        self._exactness = Exactness(self._objects, refuses=on_change in (None, "raise"))
        self._store = CheckpointStore(self.directory, keep_last, keep_every)
        self._saver = Saver(self._objects, self._changes, self._script, self._store, keep_every)
        self._signals = Signals(signals)
        self.state.best = []  # Scores and file names, the best first.
        self._lineage: Lineage | None = None  # Known once a run has started.
        self._start = Start()  # Without its contents.
        self._waiting = False  # Whether the restored checkpoint is that of a loop still to come.
        self._reset()

    def _reset(self) -> None:
        self._due = self._ending = False
        self._trained = False  # Whether the end has to look for changes since the last save.
        self._asked_if_savable = False
        self._score: float | None = None
        self._measured_at: int | None = None
        self._saved_at: tuple[int, int] | None = None
        self._written: Path | None = None  # This process's file of that position.
        self._restored: Path | None = None

    def on_join_list(self, task: Any) -> None:
        super().on_join_list(task)
        self.observers.watch_objects(self._objects.given)

    @property
    def _files(self) -> Path:
        return self.run_directory / FOLDER

    @property
    def _ranks(self) -> Ranks:
        return self.observers.ranks if hasattr(self, "observers") else Ranks(False)

    @property
    def _saved_here(self) -> bool:
        """Whether a run could go on from a checkpoint of the clock's present position."""
        clock = self.observers.clock
        return self._saved_at == (clock.epoch, clock.batch)

    @property
    def _beyond_the_end(self) -> bool:
        """Whether the run stands past the count that `epochs()` or `steps()` was given."""
        clock = self.observers.clock
        if clock.has_epochs:
            last = clock.max_epochs
            return last is not None and (clock.epoch, clock.batch) > (last, 0)
        return clock.max_steps is not None and clock.global_step > clock.max_steps

    def _cut_short_by(self) -> str | None:
        """The reason, if a time limit or a signal has stopped the run before its end."""
        stop, (done, length) = self.observers.run.stop, progress_of(self.observers)
        early = length is None or done < length
        return stop.reason if stop and early and is_interruption(stop) else None

    # The files

    @property
    def latest_path(self) -> Path | None:
        """The newest checkpoint that a run can go on from; or, if none is finite, the newest."""
        self._store.wait()
        entries = [entry for entry in entries_in(self._files) if entry.mark != UNRESUMABLE]
        return max(entries, key=lambda e: (e.resumable, e.serial)).path if entries else None

    @property
    def best_path(self) -> Path | None:
        """The checkpoint with the best monitored value, also of an earlier process."""
        self._store.wait()
        best = self.state.best
        for entry in reversed(entries_in(self._files)) if self._claimed_for is None else ():
            with suppress(Damaged):
                best = read_checkpoint(entry.path)["best"]
                break
        return next(
            (path for _, name in best if (path := self._files / Path(name).name).exists()), None
        )

    def _existing(self, best: bool) -> Path:
        if (path := self.best_path if best else self.latest_path) is not None:
            return path
        if best:
            raise FileNotFoundError(
                f"{self._files} has no best checkpoint. There is one once monitor= has had a "
                "finite measurement."
            )
        raise FileNotFoundError(f"{self._files} has no checkpoint yet.")

    def load_best(self) -> Path:
        """Loads rank 0's best checkpoint into `objects`, and leaves the list as it is.

        If a model is sharded, all ranks must call it, and each gets its own part.
        """
        path = self._existing(best=True)
        ranks = self._ranks if self._objects.any_sharded() else Ranks(False)
        contents = read_whole(path, ranks)
        self._loading.check(path, contents, ranks)
        self._loading.load_weights(path, contents, ranks.rank)
        return path

    def test(self, loader: Iterable[Any], name: str = "test") -> dict[str, Any]:
        """Measures the best checkpoint on `loader`, as the list's `Validation` would.

        The values are published as `test_loss` and so on, and returned. The objects are left as
        they were, and no decision counts the result. A run that a time limit or a signal has cut
        short is not tested, and gives no values. On several ranks, call it on all.

        Args:
            loader: The test set.
            name: The prefix of the values.

        Example:
            for epoch in obs.epochs(10):
                ...
            checkpointer.test(test_loader)
        """
        if not (self in getattr(self, "observers", ()) and self.observers.run.started):
            raise RuntimeError(
                "Checkpointer.test() comes after the loop, or after obs.start_or_resume(), and "
                "while a variable still holds the list."
            )
        observers, objects = self.observers, self._objects
        validation = copy_of_validation(observers, self.monitor, loader, name)
        if self._cut_short_by() is not None:
            return {}
        path = self._existing(best=True)
        contents = read_whole(path, self._ranks)
        self._loading.check(path, contents, self._ranks)
        with objects.loaded_for_now(contents, path, self._ranks.rank):
            values = measure(validation, observers, name)
        observers.publish(**values)
        return values

    def export(self, path: str | os.PathLike[str], name: str = "model", best: bool = False) -> Path:
        """Writes one object's whole state dict, which loads without this library.

        On several ranks, call it on all. Only rank 0 writes.

        Args:
            path: A `.safetensors` file; with any other ending, `torch.save` writes it.
            name: The object's name in `objects`.
            best: Whether to take it from the best checkpoint and not from the newest.
        """
        target = checked_path("export()'s path", path)
        if not isinstance(name, str):
            raise TypeError(f"Checkpointer: export() needs one object's name, not {name!r}.")
        if (writes := self._ranks.rank == 0) or self._objects.any_sharded():
            export(self._existing(best), name, self._objects, target, writes)
        return target

    def forget_scores(self) -> None:
        """The best score starts anew. The files of the old one stay for good."""
        super().forget_scores()
        self._saver.kept += [name for _, name in self.state.best]
        self.state.best, self._score = [], None
        self._announce_best()

    def _announce_best(self) -> None:
        path = self._files / self.state.best[0][1] if self.state.best else None
        if path is not None or self.observers.run.annotations.get("best_checkpoint"):
            self.observers.annotate(best_checkpoint=path and str(path))

    # Restoring

    def on_prepare_run(self, task: Any, may_restore: bool) -> None:
        super().on_prepare_run(task, may_restore)
        observers, fresh = self.observers, not self.observers.run.started
        if not fresh:
            check_same_loop(self.run_directory, progress_of(observers)[1])
        self._waiting = self._waiting and self._saved_here and not fresh
        self._ending = False
        if not self._waiting:
            self._reset()
            self._loading.edits = None
        if anew := fresh or self._lineage is None:
            self._exactness.note_start(observers)
            self._saver.note_start(observers, self.trainable_only)
            self._lineage = Lineage(self.run_directory, self._objects.weights())
            self._script.note_earlier_updates(self._lineage.updates)
        if fresh:
            trial = trial_text(observers)
            self._go_on_from(find_start(self._files, self.resume, trial, may_restore, self._ranks))
        elif self._waiting and not self._beyond_the_end and (path := self._restored):
            # The code between the loops has run again, and may have changed the objects.
            self._reset()
            self._restore(path, read_checkpoint(path))
        self._saver.open(self._files, self._ranks, anew)

    def _go_on_from(self, start: Start) -> None:
        if start.path is not None:  # All that may refuse it, while nothing has been touched.
            self._loading.check(start.path, start.contents, self._ranks)
            self._loading.edits = self._script.compare(
                start.path, start.contents, self.observers, start.chosen
            )
        else:
            with together(self._ranks, "looking for unfinished weights"):
                check_finished(self.run_directory, self._objects.weights())
        with together(self._ranks, "making way for the run"):
            if self.folder is not None:
                make_way(start, self.folder, bool(self.resume))
        self._start = replace(start, contents={})
        if start.path is not None:
            at_loop = progress_of(self.observers)[1] is not None
            self._restore(start.path, start.contents)
            if at_loop:
                self._exactness.check_resume(self.observers)

    def _restore(self, path: Path, contents: dict[str, Any]) -> None:
        observers, clock = self.observers, self.observers.clock
        start = replace(self._start, contents=contents)
        self._loading.restore(path, contents, observers)
        self._saved_at, self._restored, self._waiting = (clock.epoch, clock.batch), path, False
        self.state.best = self._saver.take_over(start, self._files, self.state.best, self._ranks)
        if is_foreign(start, self._files):
            observers.annotate(branched_from=str(path))
            self._trained = True  # Even if nothing is left to train, this folder gets a file.
        self._exactness.go_on(clock.batches, contents.get("longest_update", 0))
        self._exactness.carried.go_on(contents.get("carried", {}))
        self._script.take_effect(observers)
        self._announce_best()

    def on_annotate_run(self, task: Any, name: str, value: Any) -> None:
        if name == "loader":
            self._script.note_loader(value, self.observers)
            self._exactness.note_pass(self.observers)
        elif name == "first_loader":
            self._script.first_loader = value

    def on_enter_wrapper(self, task: Any) -> None:
        self._exactness.note_loop(self.observers)

    def on_loader_restored(self, task: Any, placed: list[Any]) -> None:
        # The top of the epoch's body has run again, and may have stepped a scheduler.
        if (path := self._restored) is not None:
            self._loading.load(path, read_checkpoint(path), self._ranks.rank, but=placed)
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
        elif self._ranks.rank == 0:
            warn(
                f"A best {self.monitor} reached the other ranks after the weights had moved on, "
                "so they are not saved. Publish at multiples of sync_every, or use Validation."
            )

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self._ending = True
        unmoved = self._restored is not None and self._saved_here
        self._waiting = unmoved and self._beyond_the_end

    def on_safe_point(self, task: Any, resumable: bool) -> None:
        if self._ranks.size == 1:  # Several ranks raise together, at the next save.
            self._store.check(wait=False)
        if self._waiting and self._saved_here and not self._trained:
            return  # The checkpoint has to stay as it is.
        super().on_safe_point(task, resumable)
        observers, clock = self.observers, self.observers.clock
        if not self._saved_here:
            self._loading.finish()
        if resumable and not (clock.batch or clock.epoch_open):
            self._changes.note_top()
        stopped = observers.run.stopping
        unsaved = (self._ending or (stopped and clock.position)) and not self._saved_here
        wanted = self._score is not None or self._due or unsaved
        resumable = self._exactness.allows(observers, resumable, bool(wanted), self._ending)
        resumable = resumable and not self._loading.unfinished
        if self._score is not None or (resumable and wanted):
            unmoved = self._restored is not None and self._saved_here
            self._save(resumable, self.background and not (stopped or self._ending or unmoved))
        elif resumable and self._ending and self._trained:
            self._save(resumable, background=False, like=self._written)

    # Saving

    def on_list_saved_objects(self, task: Any, found: list[Any]) -> None:
        # What another Checkpointer of the list saves is not missing.
        found.extend(self._objects.given)

    def _save(self, resumable: bool, background: bool, like: Path | None = None) -> None:
        """`like` is a checkpoint of this position. If it is equal, no new one is written."""
        observers, clock, before = self.observers, self.observers.clock, self.state.best
        observers.sync("a checkpoint")
        self._script.say(observers)
        states, finite = self._saver.take_states(observers, self.folder)
        # Only now has FSDP2 put its shards back in the model.
        self._exactness.report_unsaved(observers)
        mark = NOT_FINITE if not finite else "" if resumable else UNRESUMABLE
        path = self._files / self._saver.next_name(clock, mark)
        score, self._score = self._score, None
        if score is not None and finite:
            sign = Monitor.sign(self)  # A subclass may have a `sign` of its own.
            ranked = sorted([*before, (score, path.name)], key=lambda entry: sign * entry[0])
            self.state.best = ranked[: self.keep_best]
        try:
            payload = self._saver.payload(states, self.state.best, observers, self._exactness)
            if like is not None and holds_already(like, payload, observers.ranks):
                path = like
            else:
                self._saver.write(path, payload, background, observers)
        except BaseException:
            self.state.best = before
            raise
        if self.state.best[:1] != before[:1]:
            self._announce_best()
        if resumable:
            if self._restored is not None:  # This file has taken its place, or the run moved on.
                self._restored = path if self._saved_here else None
            self._due, self._trained = False, not self._ending
            self._saved_at, self._written = (clock.epoch, clock.batch), path

    # Holding and letting go

    def on_enter_loop(self, task: Any) -> None:
        super().on_enter_loop(task)
        self._signals.catch(self.observers)
        # A loop without batches() does not tell where its top ends, but no step may come first.
        before_step = self._loading.finish if self._loading.unfinished else None
        self._exactness.watch(self.observers, before_step)
        if not self._asked_if_savable:  # On every rank, since a state_dict() may communicate.
            self._asked_if_savable = True
            for reason in (*self._objects.unsavable(), *why_unsavable(self.observers.state_dict)):
                warn(f"The first checkpoint will fail. {reason}")

    def on_close_run(self, task: Any, status: str) -> None:
        try:
            self._loading.abandon()
            if status != "failed":
                reason, length = self._cut_short_by(), progress_of(self.observers)[1]
                note_ending(self.run_directory, self._objects.weights(), reason, length)
                if self._lineage is not None:
                    clock = self.observers.clock
                    self._lineage.note_end(
                        self._objects.weights(), clock.global_step or clock.epoch
                    )
            self._store.check(wait=True)
            self._script.say(self.observers)
            super().on_close_run(task, status)
        finally:
            self._signals.pass_on()

    def on_leave_loop(self, task: Any) -> None:
        self._exactness.pause()
        self._store.wait()
        self._signals.release()
        super().on_leave_loop(task)
