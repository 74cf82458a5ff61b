"""Deciding when a row is logged, and what is in it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..data.randomness import untouched_random
from ..hooks.folder import FolderObserver
from ..hooks.observer import schedule_of
from ..hooks.schedule import checked_count
from ..hooks.view import Clock, Measurement
from ..problems import warn
from ..runs.formatting import printable
from ..runs.info import changes_between, jsonable
from ..runs.rows import POSITION_KEYS, PROGRESS_KEYS, Row
from ..runs.upload import Destination
from . import custom_keys as customs
from .lines import position_of, value_texts
from .logbook import BLANK_MARK, Logbook
from .replay import (
    TOLERANCE,
    TOLERANCE_ON_ACCELERATOR,
    UNCHECKED,
    Position,
    Replay,
    complaint,
    is_repeatable,
)

_NUMBERS, _POSITION = frozenset((float, int)), frozenset(POSITION_KEYS)


class Logger(
    FolderObserver,
    every={"batch": 1, "epoch": 1, "trial": 1},
    keep_defaults=True,
    same_on_ranks=("interval", "by_epoch", "ignore_last"),
):
    """Writes `metrics.jsonl`, `train.log` and `run.json` to `directory`, and feeds `writers`.

    A step row comes every `interval` batches of an epoch, or without `by_epoch` or epochs,
    every `interval` updates. Its means cover the batches since the last one.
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
        self.writers = [writers] if hasattr(writers, "write") else list(writers)
        for writer in self.writers:
            if isinstance(writer, type) or not hasattr(writer, "write"):
                raise TypeError(f"Logger: a writer is an object with write(row), not {writer!r}.")
        self._destination = None
        if out_dir is not None:
            with untouched_random():  # The clients of cloud storage draw to spread their retries.
                self._destination = Destination(out_dir, out_suffix, keep_local, storage_options)
                self._destination.check(self.directory, self._copy_name())
        elif not keep_local:
            raise ValueError("Logger: keep_local=False needs an out_dir to copy the files to.")
        self._customs = customs.parse(custom_keys, interval, by_epoch)
        for custom in self._customs:
            setattr(self.state, f"custom {custom.label}", custom.series)
        vars(self.state).update(BLANK_MARK, last_row=0, named_at=0, parameters=None)
        self._book: Logbook | None = None
        self._restored = False
        self._replay: Replay | None = None

    # The files

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        observers = self.observers
        # Several loggers in a list each have intervals of their own.
        self._reader = f"log {[o for o in observers if isinstance(o, Logger)].index(self)}"
        if self.state.id is None and not self.state.last_row:
            observers.read_values(self._reader)
            if self._customs:
                observers.read_values(f"{self._reader} batch", quick=True)
        observers.ranks.on_first("opening the log", self._open)

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self.on_start_train(task)

    def _open(self) -> None:
        assert self.folder is not None
        observers, state, trial = self.observers, self.state, self.observers.run.trial
        book, clock = Logbook(self.folder, state, self.console), observers.clock
        position = Position(clock.global_step, clock.epoch, clock.current_epoch)
        restored, self._restored, self._replay = self._restored, False, None
        if fresh := state.id is None:
            book.begin()
        else:
            if self._destination is not None:
                with untouched_random():
                    self._destination.restore(self.run_directory, self._copy_name(), state.id)
            book.go_on(position)
        self._name = self.directory.resolve().name + (f"/{trial.uid}" if trial else "")
        parameters = self._parameters()
        first = book.info.get("parameters", state.parameters or parameters)
        resumes = list(book.info.get("resumes") or ())
        if restored and not fresh:
            changed = changes_between(state.parameters or first, parameters)
            resumes += [{"global_step": clock.global_step, "changed": changed, "replay": UNCHECKED}]
            counted = [name for name, mode in self._modes().items() if mode == "max"]
            self._replay = Replay(book.rewound_rows(), position, self._unrepeatable, counted)
        state.parameters = parameters
        description = {"name": self._name, "uid": trial and trial.uid, "parameters": first}
        description |= {"modes": self._modes(), "resumes": resumes, **dict.fromkeys(self._ending())}
        self._book = book
        book.start(description, self.writers)
        if fresh:
            book.say(f"run {printable(self._name)}")

    def _parameters(self) -> dict[str, Any]:
        trial, parameters = self.observers.run.trial, {}
        for given in map(jsonable, (self.observers.parameters, trial and trial.parameters)):
            if given is not None:
                parameters |= given if isinstance(given, dict) else {"parameters": given}
        return parameters

    def _modes(self) -> dict[str, str]:
        """A decision's mode also tells readers of the log which value is the best."""
        return self.observers.value_modes(chosen=True)

    def state_dict(self) -> dict[str, Any]:
        if self._book is not None:  # No checkpoint may count on rows that a power cut can take.
            self._book.sync()
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._restored = True

    def on_close_run(self, task: Any, status: str) -> None:
        book, self._book = self._book, None
        if book is None:
            return
        book.close(status, **self._ending())
        if self._destination is not None and status != "failed":
            with untouched_random():
                self._destination.upload(self.run_directory, self._copy_name())

    def _ending(self) -> dict[str, Any]:
        reason, clock = self.observers.stop_reason, self.observers.clock
        return {"stop_reason": reason, "seconds": clock.seconds, "global_step": clock.global_step}

    def _copy_name(self) -> str:
        inside = self.run_directory.relative_to(self.directory)
        return (self.directory.resolve().name / inside).as_posix()

    # The rows

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        observers = self.observers
        clock = observers.clock
        if self._customs:
            customs.add_batch(self._customs, observers, f"{self._reader} batch")
        if self.by_epoch and clock.has_epochs:
            due = not clock.batch % self.interval
        else:
            due = not clock.global_step % self.interval and not observers.run.accumulating
        if due or schedule_of(self).throttled:
            self._log_step()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self._log_short_interval()
        if self._book is not None:
            self._log("epoch", self._current(None))

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self._log_short_interval()

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        if self._book is None and self.observers.run.status != "running":
            self._log_after_the_end(measurement)
        elif self._book is not None:
            self._log("result", measurement.values, measurement)

    def _log_after_the_end(self, measurement: Measurement) -> None:
        if self.folder is None or self._claimed_for is not self.observers.run.identity:
            return
        self.folder.hold()
        try:
            self._open()
            self._log("result", measurement.values, measurement)
        finally:
            self.on_close_run(None, self.observers.run.status)
            self.folder.release()

    def _log_short_interval(self) -> None:
        if not self.ignore_last:
            batches = self.observers.clock.batches > self.state.last_row
            if any(self.observers.ranks.gather("the last interval", batches)):
                self._log_step()

    def _log_step(self) -> None:
        self.observers.sync("a log row")
        self.state.last_row = self.observers.clock.batches
        values = self._current(self._reader)
        if self._book is not None:
            self._log("step", {k: v for k, v in values.items() if type(v) is not list})

    def _current(self, reader: str | None) -> dict[str, Any]:
        values = self.observers.read_values(reader)
        for name in self.observers.run.measured:
            values.pop(name, None)
        for custom in self._customs:
            if custom.label != custom.key and custom.label in values:
                raise ValueError(
                    f"Logger: the log_name {custom.label!r} is a value's name already."
                )
            if reader is None and custom.label in values and custom.series.span:
                continue  # An epoch's row covers the epoch, and not its last few batches.
            if (result := custom.series.current().result()) is not None:
                values[custom.label] = result
        return values

    def _log(self, kind: str, values: Mapping[str, Any], at: Measurement | None = None) -> None:
        assert self._book is not None
        clock, state = self.observers.clock, self.state
        step, epoch = (at.global_step, at.epoch) if at else (clock.global_step, clock.current_epoch)
        if step // self.interval_exp_name > state.named_at // self.interval_exp_name:
            state.named_at = step
            self._book.say(f"run {printable(self._name)}")
        usual = _NUMBERS.issuperset(map(type, values.values())) and _POSITION.isdisjoint(values)
        flat = values if usual else self._flat(values, step)
        row: Row = {"kind": kind, "global_step": step, "epoch": epoch, **flat}
        if step == clock.global_step:  # Another rank's value may arrive when these have moved on.
            for name, count in zip(PROGRESS_KEYS, _progress(clock), strict=True):
                if count is not None and name not in self.observers.run.measured:
                    row.setdefault(name, count)
        if "eta" not in flat and kind != "result" and (eta := self.observers.run.timing.eta()):
            flat = {**flat, "eta": eta}
        self._book.write(row, "  ".join([f"{kind:6}", position_of(clock), *value_texts(flat)]))
        if self._replay is not None:
            self._check_replay(self._book, self._replay, row)

    def _flat(self, values: Mapping[Any, Any], step: int, prefix: str = "") -> dict[str, Any]:
        """Nested names are joined. A name that the row itself needs gains an underscore."""
        assert self._book is not None
        flat = {}
        for key, value in values.items():
            name = f"{prefix}{key}"
            label = f"{name}_" if name in POSITION_KEYS else name
            if isinstance(value, Mapping):
                flat |= self._flat(value, step, f"{name}_")
            elif hasattr(value, "to_file"):
                flat[label] = self._book.store(name, value, step)
            elif isinstance(value, list) and any(hasattr(item, "to_file") for item in value):
                flat |= self._flat(dict(enumerate(value)), step, f"{name}_")
            else:
                flat[label] = jsonable(value, strict=False)
        return flat

    # The replay check

    def _check_replay(self, book: Logbook, replay: Replay, row: Row) -> None:
        on_cpu = self.observers.run.timing.device is None
        replay.check(row, TOLERANCE if on_cpu else TOLERANCE_ON_ACCELERATOR)
        if replay.is_over(self.observers.clock.global_step):
            self._replay = None
        *earlier, resume = book.info["resumes"]
        if replay.verdict != resume["replay"]:
            book.describe(resumes=[*earlier, resume | {"replay": replay.verdict}])
        if replay.difference is not None:
            warn(complaint(row, replay.difference, resume["changed"]))

    def _unrepeatable(self, row: Row) -> set[str]:
        """The names whose values depend on a clock, although they do not sound like it."""
        timed = [
            o for o in self.observers if schedule_of(o).triggers.keys() & {"seconds", "budget"}
        ]
        if row["kind"] == "result":
            return set()
        if row["kind"] == "step" and self in timed:
            return set(row)
        prefix = self.observers.run.prefix
        names = {f"{prefix}{name}" for o in timed for name in o.value() or ()}
        return names | {
            c.label for c in self._customs if c.key in names or not is_repeatable(c.key)
        }


def _progress(clock: Clock) -> tuple[int, int | None, float]:
    return clock.samples, clock.tokens or None, round(clock.seconds, 6)
