"""The trials of a search, ranked."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from ..observers.observer import Observer, schedule_of
from ..observers.schedule import checked_choice, checked_count
from ..runs.folder import local_folder
from ..runs.formatting import format_duration, format_value, printable
from ..runs.info import flat_parameters, jsonable
from ..runs.trials import keep_earlier_trial, read_trials, stored_form, write_trial
from ..views.tables import table
from .monitor import Monitor, check_monitor

Row = dict[str, Any]


class TrialTable(Observer, every={"epoch": 1, "trial": 1}):
    """A row for each trial of every list that it is in. Give it a schedule before `append`.

    Args:
        monitor: The name of the value by which trials are ranked.
        mode: "min" or "max", whichever is better. It may be left out for a built-in's value.
        directory: A folder in which the table outlives the process. Several processes can fill
            it at once.
        strict: Whether a name that nothing produces is an error.

    Example:
        table = oo.TrialTable("validation_loss")
        obs = oo.ObserverList(validation, table)
        for lr in (0.1, 0.01):
            obs.new_trial({"lr": lr}, uid=lr)
            train(obs, lr)
        table.report()
    """

    priority = -100

    def __init__(
        self,
        monitor: str,
        mode: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__()
        check_monitor("TrialTable", monitor, strict)
        self.monitor, self.strict = monitor, bool(strict)
        self.mode = checked_choice("TrialTable", "mode", mode, ("min", "max", None))
        self.directory = None if directory is None else local_folder("TrialTable", directory)
        self._rows: dict[tuple[str, float], Row] = {}

    def on_join_list(self, task: Any) -> Observer:
        return _Recorder(self)

    def enter(self, row: Row, write: bool) -> None:
        self._rows[_key(row)] = row
        if self.directory is not None and write:
            keep_earlier_trial(self.directory, row)
            write_trial(self.directory, row)

    @property
    def rows(self) -> list[Row]:
        """In the order in which the trials began.

        A uid that came again with other parameters has a row for each time. Of several attempts
        at one trial, the last one that has a value stands for it.
        """
        stored = read_trials(self.directory) if self.directory is not None else []
        rows = {_key(row): row for row in stored if row["monitor"] == self.monitor} | self._rows
        attempts = sorted(rows.values(), key=lambda row: (row["best"] is not None, row["began"]))
        trials = {
            (str(row["uid"]), json.dumps(stored_form(row)["parameters"], sort_keys=True)): row
            for row in attempts
        }
        return sorted(map(dict, trials.values()), key=lambda row: row["began"])

    def _ranked(self) -> list[Row]:
        rows = self.rows
        mode = self.mode or next((row["mode"] for row in rows if row["mode"]), None)
        sign = -1 if mode == "max" else 1
        return sorted(rows, key=lambda row: (row["best"] is None, sign * (row["best"] or 0)))

    @property
    def best(self) -> Row | None:
        """The row with the best value, unless no trial has one yet."""
        return next((row for row in self._ranked() if row["best"] is not None), None)

    def report(
        self, pprint: bool = True, print_fun: Callable[[str], object] = print, *, top: int = 20
    ) -> list[Row]:
        """Returns all rows, ranked. If `pprint` is true, `print_fun` gets the `top` ones."""
        top = checked_count("TrialTable.report()", "top", top, least=0)
        ranked = self._ranked()
        if pprint:
            print_fun(self._table(ranked, top, "simple"))
        return ranked

    def _repr_html_(self) -> str:
        return self._table(self._ranked(), 20, "html")

    def _table(self, ranked: list[Row], top: int, style: str) -> str:
        parameters = [flat_parameters(stored_form(row)["parameters"]) for row in ranked]
        names = dict.fromkeys(name for each in parameters for name in each)
        differing = [n for n in names if any(p.get(n) != parameters[0].get(n) for p in parameters)]
        lines = [
            [
                printable(str(row["uid"])),
                *(format_value("", own.get(name, "")) for name in differing),
                *(format_value(self.monitor, _or_blank(row[key])) for key in ("best", "last")),
                printable(row["status"]),
                format_duration(row["duration"]),
            ]
            for row, own in zip(ranked[:top], parameters, strict=False)
        ]
        headers = ["trial", *differing, f"best {self.monitor}", "last", "status", "duration"]
        rest = f"\n... and {len(ranked) - top:,} more" if len(ranked) > top else ""
        return table(lines, [printable(header) for header in headers], style) + rest


def _key(row: Row) -> tuple[str, float]:
    """A resumed trial keeps the time at which it began."""
    return str(row["uid"]), row["began"]


def _without_models(value: Any) -> Any:
    """Parameters, with the text of each module and optimizer in its place."""
    if isinstance(value, Mapping):
        return {name: _without_models(item) for name, item in value.items()}
    return jsonable(value) if isinstance(value, Module | Optimizer) else value


def _or_blank(value: float | None) -> float | str:
    return "" if value is None else value


class _Recorder(Monitor):
    """A table's part in one list. Its state is that list's trial, and resumes with it."""

    def __init__(self, table: TrialTable) -> None:
        super().__init__(table.monitor, table.mode, strict=table.strict)
        self.frequency_epoch, self.frequency_batch = table.frequency_epoch, table.frequency_batch
        self.frequency_trial, self.priority = 1, table.priority
        triggers: Any = schedule_of(table).triggers
        self.every(**triggers)
        self._table, self._starting = table, False
        self.state.best = self.state.last = self.state.began = None

    @classmethod
    def name(cls) -> str:
        return "TrialTable"

    def _enter(self, status: str) -> None:
        observers, state = self.observers, self.state
        if (trial := observers.run.trial) is None:  # It may yet be labelled after training.
            return
        state.began = state.began or time.time()
        row = {
            "uid": trial.uid,
            "parameters": _without_models(trial.parameters),
            "status": status,
            "best": state.best,
            "last": state.last,
            "duration": observers.clock.seconds,
            "began": state.began,
            "monitor": self.monitor,
            "mode": self.mode or observers.value_modes().get(self._table.monitor),
        }
        self._table.enter(row, write=observers.ranks.rank == 0)

    def on_score(self, score: float) -> None:
        self.state.last = score
        if self.beats(score, self.state.best):
            self.state.best = score
        self._enter(self._status())

    def forget_scores(self) -> None:
        super().forget_scores()
        self.state.best = self.state.last = None

    def _status(self) -> str:
        status = self.observers.run.status
        return "running" if status == "new" else status

    def on_new_trial(self, task: Any, step: int, parameters: Any, uid: Any) -> None:
        if self.observers.run.status != "new":  # Or a checkpoint may yet say which trial it is.
            self._enter(self._status())

    def on_prepare_run(self, task: Any, may_restore: bool) -> None:
        self._starting = True

    def on_enter_loop(self, task: Any) -> None:
        self._starting = False
        self._enter("running")

    def on_leave_loop(self, task: Any) -> None:
        if self.observers.run.running:  # An exception, unless end_train() follows a break.
            self._enter("failed")

    def on_close_run(self, task: Any, status: str) -> None:
        if not self._starting:  # A run that was refused its folder leaves no record there.
            self._enter(status)
        super().on_close_run(task, status)

    def on_end_trial(self, task: Any, step: int, parameters: Any, uid: Any) -> None:
        if self.observers.run.status == "new":
            self._enter("complete")
