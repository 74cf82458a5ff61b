"""Deciding when a row is logged, and what is in it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..data.randomness import untouched_random
from ..masking import masked, masked_texts
from ..observers.folder import FolderObserver
from ..observers.observer import schedule_of
from ..observers.schedule import checked_count
from ..observers.view import Measurement, Oversized
from ..problems import check_flags, warn
from ..runs.formatting import printable
from ..runs.info import amend_info, changes_between, jsonable, run_parameters
from ..runs.rows import POSITION_KEYS, PROGRESS_KEYS, Row
from ..runs.source import source_files
from ..runs.upload import Destination
from . import custom_keys as customs
from .lines import position_of, value_texts
from .logbook import BLANK_MARK, Logbook
from .replay import Position
from .resumes import Resume

#: Annotations that are messages between observers, and the fields that only the Logger may set.
_NOT_STORED = {"folder", "loader", "first_loader", "changed", "resumes"}
_NOT_STORED |= {"version", "id", "start_time", "status", "source", "side_files"}
_NUMBERS, _POSITION = frozenset((float, int)), frozenset(POSITION_KEYS)


class Logger(
    FolderObserver,
    every={"batch": 1, "epoch": 1, "trial": 1},
    keep_defaults=True,
    same_on_ranks=("interval", "by_epoch", "ignore_last"),
):
    """Writes the list's values to a folder, with the run's origin and a copy of its source.

    A step row has means over the batches since the last one. Each epoch, validation and `publish`
    gets a row too. A resume winds the files back, and checks the steps that run again. `run.json`
    also keeps what observers `annotate`, but for names that start with an underscore. Secrets are
    masked in every file.

    `source/` has the script, the user's modules that it imported, and the JSON and YAML settings
    that its command line names: up to 1 MB a file (128 kB for settings), and 500 files or 10 MB
    in all. If a resume finds them edited, the earlier ones move to `rewound/`.

    A file that something else wrote is never moved or replaced. If it has the name of one of the
    Logger's, such as `train.log`, the Logger's is `olympus-obs.train.log`.

    A log that is replaced, removed or saved with other line endings goes on, with each step at most
    once, and a damaged `run.json` is written anew. A full disk ends the run with whole lines in the
    logs. On a file system without locks, there is a warning and no lock. A floating-point tensor of
    over 100,000 items is left out of its row, with a warning.

    Args:
        directory: A local folder. Each trial gets a folder inside it.
        interval: The number of batches between step rows, counted within each epoch.
        by_epoch: If false, and in a run without epochs, `interval` counts updates instead.
        ignore_last: If false, the last, short interval of an epoch or run gets a row too. In a
            job of one process, so does the one that Ctrl-C, an error or a `break` cuts short.
        custom_keys: Other summaries of values, by name. Each is a dict of `method_name`,
            `window_size` and `log_name`, or a list of such dicts. The methods are "mean", "sum",
            "min", "max", "median" and "last". A window is a number of batches (by default
            `interval`), "epoch" or "global". Without a `log_name` the summary replaces the value.
            Summing up another observer's value makes the loop wait for an accelerator.
        interval_exp_name: The number of updates between text lines with the run's name.
        console: Whether to print the text lines too.
        writers: Objects that get every row, such as `CSVWriter()` or `TensorBoardWriter()`.
        out_dir: A URL or folder to which the files are copied, under the last part of
            `directory`, when the run ends without an error. Each is read back and compared. What
            the copy would destroy there moves to `previous/`.
        out_suffix: The endings of the files to copy, from subfolders too. ".jsonl" brings
            `media/`, ".py" brings `source/`, and ".pt" the checkpoints with their shards.
        keep_local: If false, the Logger's own files are removed once they are copied. They
            are fetched back before a resume adds to them. Checkpoints always stay.
        storage_options: Options for the file system of `out_dir`, as fsspec takes them.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.Logger("runs/a", interval=50))
    """

    priority = -200

    def __init__(
        self,
        directory: str | os.PathLike[str],
        interval: int = 10,
        by_epoch: bool = True,
        ignore_last: bool = True,
        custom_keys: customs.CustomKeys | None = None,
        interval_exp_name: int = 1000,
        console: bool = False,
        writers: Iterable[Any] = (),
        out_dir: str | os.PathLike[str] | None = None,
        out_suffix: str | Iterable[str] = (".jsonl", ".json", ".csv", ".log"),
        keep_local: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(directory)
        self.interval = checked_count("Logger", "interval", interval)
        self.interval_exp_name = checked_count("Logger", "interval_exp_name", interval_exp_name)
        self.by_epoch, self.ignore_last, self.console = by_epoch, ignore_last, console
        flags = {"by_epoch": by_epoch, "ignore_last": ignore_last, "console": console}
        check_flags("Logger", keep_local=keep_local, **flags)
        self.writers = _checked_writers(writers)
        self._customs = customs.parse(custom_keys, self.interval, by_epoch)
        self._destination = None
        if out_dir is not None:
            with untouched_random():  # The clients of cloud storage draw to spread their retries.
                self._destination = Destination(out_dir, out_suffix, keep_local, storage_options)
                self._destination.check(self.directory, self._copy_name())
        elif not keep_local:
            raise ValueError("Logger: keep_local=False needs an out_dir to copy the files to.")
        for custom in self._customs:
            setattr(self.state, f"custom {custom.label}", custom.series)
            setattr(self.state, f"measured {custom.label}", custom.measured)
        vars(self.state).update(BLANK_MARK, last_row=0, named_at=0, parameters=None)
        self._book: Logbook | None = None
        self._restored = False
        self._resume: Resume | None = None
        self._oversized: set[str] = set()
        source_files()  # Before they can be edited.

    def on_join_list(self, task: Any) -> None:
        super().on_join_list(task)
        self._clock, self._run = self.observers.clock, self.observers.run  # Read at every batch.

    # The files

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        observers = self.observers
        # Several loggers in a list each have intervals of their own.
        self._reader = f"log {[o for o in observers if isinstance(o, Logger)].index(self)}"
        if self.state.id is None and not self.state.last_row:
            observers.read_values(self._reader)
            if self._customs:
                observers.read_values(f"{self._reader} batch", quick=True)
        self._throttled = schedule_of(self).throttled
        observers.annotate(folder=str(self.run_directory))
        observers.ranks.on_first("opening the log", self._open)

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self.on_start_train(task)

    def _open(self) -> None:
        assert self.folder is not None
        observers, state, trial = self.observers, self.state, self.observers.run.trial
        book, clock = Logbook(self.folder, state, self.console), observers.clock
        facts, modes = observers.run.annotations, observers.value_modes(chosen=True)
        position = Position(clock.global_step, clock.epoch, clock.current_epoch)
        restored, self._restored = self._restored and state.id is not None, False
        parameters = run_parameters(observers.parameters, trial and trial.parameters)
        before = state.parameters
        if state.id is None or (restored and "branched_from" in facts):
            book.begin()
            first = parameters
        else:
            self._fetch_the_copy()
            book.go_on(position)
            first = book.info.get("parameters", parameters if before is None else before)
        news = book.note_origin()
        resumes, self._resume = book.listed("resumes"), None
        if restored:
            changed = changes_between(first if before is None else before, parameters)
            sources = {custom.label: custom.key for custom in self._customs}
            news["changed"] = facts.get("changed", changed)
            self._resume = Resume(book, position, news, modes, sources)
            resumes.append(self._resume.entry())
        findings = [f for f in book.listed("findings") if f["global_step"] <= clock.global_step]
        state.parameters, self._book = parameters, book
        self._names: set[str] = set()
        #: Those of a row's counts whose names the user has taken for values of their own.
        self._own = book.field("own_values", list)
        self._name = self.directory.resolve().name + (f"/{trial.uid}" if trial else "")
        description = {"name": self._name, "uid": trial and trial.uid, "parameters": first}
        description |= {"modes": modes, **dict.fromkeys(self._ending()), "resumes": resumes}
        description |= {"findings": findings} | self._stored(facts)
        book.start(description, self.writers)
        observers.annotate(resumes=resumes)
        if not state.lines:
            book.say(f"run {printable(self._name)}")

    def _fetch_the_copy(self) -> None:
        if self._destination is not None:
            with untouched_random():
                self._destination.restore(self.run_directory, self._copy_name(), self.state.id)

    def _has_ended_here(self) -> bool:
        run = self.observers.run
        return self.folder is not None and not run.running and self._claimed_for is run.identity

    def on_annotate_run(self, task: Any, name: str, value: Any) -> None:
        if name == "changed" and self._resume is not None:
            self._resume.note_changes(value, self.observers)
        elif name in _NOT_STORED:
            return
        elif self._book is not None:
            self._book.describe(self._stored({name: value}))
        elif self._has_ended_here():
            amend_info(self.run_directory, self.state.id, self._stored({name: value}))

    def _stored(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Annotations as `run.json` keeps them. A path stays true if the folder is moved."""
        stored = {k: v for k, v in facts.items() if k not in _NOT_STORED and not k.startswith("_")}
        if best := stored.get("best_checkpoint"):
            with suppress(ValueError):  # It is on another drive.
                relative = os.path.relpath(self.run_directory / best, self.run_directory)
                stored["best_checkpoint"] = Path(relative).as_posix()
        return stored

    def side_file(self, name: str) -> Path:
        """The path of one more file of this run, to append to. A fresh run sets it aside.

        Args:
            name: Its name in the run's folder, such as "output.log".
        """
        if self._book is None:
            raise RuntimeError("Logger.side_file() needs a run that is going, and the first rank.")
        return self._book.side_file(name)

    def mark(self, status: str, reason: str) -> None:
        """Writes to `run.json` that the run is over, for a signal handler that ends the process.

        Args:
            status: "stopped", "pruned" or "failed".
            reason: What ended it.
        """
        if self._book is not None:
            self._book.end(self._ending() | {"status": status, "stop_reason": reason})

    def state_dict(self) -> dict[str, Any]:
        if self._book is not None:  # No checkpoint may count on rows that a power cut can take.
            self._book.sync()
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.state.parameters, self._restored = masked(self.state.parameters), True

    def on_leave_loop(self, task: Any) -> None:
        self._log_what_was_cut_short()
        super().on_leave_loop(task)

    def on_close_run(self, task: Any, status: str) -> None:
        self._log_what_was_cut_short()
        book, self._book, self._resume = self._book, None, None
        if book is None:
            return
        book.close(status, self._ending())
        if self._destination is not None and status != "failed":
            with untouched_random():
                self._destination.upload(self.run_directory, self._copy_name())

    def _ending(self) -> dict[str, Any]:
        reason, clock = self.observers.stop_reason, self.observers.clock
        counts = {"global_step": clock.global_step, "finished_epochs": clock.epoch}
        return {"stop_reason": reason, "seconds": clock.seconds, **counts}

    def _copy_name(self) -> str:
        inside = self.run_directory.relative_to(self.directory)
        return (self.directory.resolve().name / inside).as_posix()

    # The rows

    def on_plan_series(self, task: Any) -> int:
        clock = self._clock
        count = clock.batch if self.by_epoch and clock.has_epochs else clock.global_step
        return 1 if self._customs or self._throttled else self.interval - count % self.interval

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        clock = self._clock
        if self._customs:
            customs.add_batch(self._customs, self.observers, f"{self._reader} batch")
        if self.by_epoch and clock.has_epochs:
            due = not clock.batch % self.interval
        else:
            due = not clock.global_step % self.interval and not self._run.accumulating
        if due := due or self._throttled:
            self.observers.sync("a log row")
        for custom in self._customs:  # After the sync, which brings what other ranks published.
            custom.measured.end_batch(self.observers)
        if due:
            self._log_step()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self._log_short_interval()
        for custom in self._customs:
            custom.measured.end_epoch(self.observers)
        if self._book is not None:
            self._log("epoch", self._current(None))

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self._log_short_interval()

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        for custom in self._customs:
            custom.measured.receive(measurement.values)
        if self._book is not None:
            self._log("result", measurement.values, measurement)
        elif self._has_ended_here():
            self._log_after_the_end(measurement)

    def _log_after_the_end(self, measurement: Measurement) -> None:
        assert self.folder is not None
        self.folder.hold()
        try:
            self._open()
            self._log("result", measurement.values, measurement)
        finally:
            self.on_close_run(None, self.observers.run.status)
            self.folder.release()

    def _log_short_interval(self) -> None:
        if not self.ignore_last:
            batches = self._clock.batches > self.state.last_row
            if any(self.observers.ranks.gather("the last interval", batches)):
                self.observers.sync("a log row")
                self._log_step()

    def _log_what_was_cut_short(self) -> None:
        """Other ranks may never get here. What ended the loop matters more than this row."""
        if self._book is not None and self.observers.ranks.size == 1:
            with suppress(Exception):
                self._log_short_interval()

    def _log_step(self) -> None:
        self.state.last_row = self._clock.batches
        values = self._current(self._reader)
        if self._book is not None:
            self._log("step", values)

    def _current(self, reader: str | None) -> dict[str, Any]:
        values = self.observers.read_values(reader)
        for name in self._run.measured:
            values.pop(name, None)
        for custom in self._customs:
            if custom.label != custom.key and custom.label in values:
                raise ValueError(
                    f"Logger: the log_name {custom.label!r} is a value's name already."
                )
            if reader is None and custom.label in values and custom.series.span:
                continue  # An epoch's row covers the epoch, and not its last few batches.
            if (result := custom.result()) is not None:
                values[custom.label] = result
        return values

    def _log(self, kind: str, values: Mapping[str, Any], at: Measurement | None = None) -> None:
        assert self._book is not None
        clock, run, state = self._clock, self._run, self.state
        now = clock.current_epoch
        step, epoch = (at.global_step, at.epoch) if at else (clock.global_step, now)
        if step // self.interval_exp_name > state.named_at // self.interval_exp_name:
            state.named_at = step
            self._book.say(f"run {printable(self._name)}")
        flat = values
        if not (_NUMBERS.issuperset(map(type, flat.values())) and _POSITION.isdisjoint(flat)):
            kept = {k: v for k, v in values.items() if kind != "step" or type(v) is not list}
            flat = _flattened(kept, partial(self._store, step))
        row: Row = {"kind": kind, "global_step": step, "epoch": epoch, **flat}
        if not self._names.issuperset(flat):
            self._describe_names(self._book, flat, step)
        if step == clock.global_step:  # Another rank's value may arrive when these have moved on.
            samples = clock.samples or (None if clock.batches else 0)  # Sizes may be unknown.
            counts = samples, clock.tokens or None, round(clock.seconds, 6)
            own, measured = self._own, run.measured
            for name, count in zip(PROGRESS_KEYS, counts):  # noqa: B905 (keywords are slow)
                if count is not None and name not in own and name not in measured:
                    row[name] = count
        if "eta" not in flat and kind != "result" and (eta := run.timing.eta()):
            flat = {**flat, "eta": eta}
        self._book.write(
            row, "  ".join([kind.ljust(6), position_of(clock, now), *value_texts(flat)])
        )
        if self._resume is not None and not self._resume.check(row, self):
            self._resume = None

    def _describe_names(self, book: Logbook, values: Mapping[str, Any], step: int) -> None:
        """Tells `run.json` what readers need to know of values that are new in a row."""
        self._names.update(values)
        self._own = [name for name in PROGRESS_KEYS if name in values or name in self._own]
        # Rows before this one have the Logger's count under such a name.
        since = {name: [step, values[name]] for name in self._own if name in values}
        since |= book.field("own_since", dict)
        modes = self.observers.value_modes(chosen=True)
        facts = {"modes": modes, "own_values": self._own, "own_since": since}
        book.describe({key: fact for key, fact in facts.items() if fact})

    def _store(self, step: int, name: str, value: Any) -> str | None:
        assert self._book is not None
        if not isinstance(value, Oversized):
            return self._book.store(name, value, step)
        if name not in self._oversized:
            self._oversized.add(name)
            warn(
                f"{name!r} has the shape {value.shape}, with more than {value.LIMIT:,} numbers, "
                "so it is left out of the log. Publish it as oo.Image(x) or oo.Histogram(x), or "
                "a text as oo.Text(s)."
            )
        return None


def open_logbook(logger: Logger) -> Logbook | None:
    """For a launcher that adds to the run's record. Only the first rank has one, during a run."""
    return logger._book


def _flattened(
    values: Mapping[Any, Any], store: Callable[[str, Any], str | None], prefix: str = ""
) -> dict[str, Any]:
    """Values as a row holds them: side by side, in JSON's types, and without secrets.

    A name that the row itself needs gains an underscore. `store` gets each value that is too large
    for a row, and gives its file's path, if any.
    """
    flat = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        label = f"{name}_" if name in POSITION_KEYS else name
        if type(value) in _NUMBERS:
            flat[label] = value
        elif _is_large(value):
            if (path := store(name, value)) is not None:
                flat[label] = path
        elif isinstance(value, Mapping):
            flat |= _flattened(value, store, f"{name}_")
        elif _holds_large(value):
            flat |= _flattened(dict(enumerate(value)), store, f"{name}_")
        else:
            flat[label] = masked_texts({name: jsonable(value, strict=False)})[name]
    return flat


def _is_large(value: Any) -> bool:
    return isinstance(value, Oversized) or hasattr(value, "to_file")


def _holds_large(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_is_large(v) or _holds_large(v) for v in items if type(v) not in _NUMBERS)


def _checked_writers(given: Any) -> list[Any]:
    many = (
        isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "write")
    )
    writers = list(given) if many else [given]
    for writer in writers:
        if isinstance(writer, type) or not hasattr(writer, "write"):
            raise TypeError(
                f"Logger: writers lists objects with write(row), such as [oo.CSVWriter()], "
                f"and {writer!r} is not one."
            )
    return writers
