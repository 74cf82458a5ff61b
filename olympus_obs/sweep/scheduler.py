"""The sweep's loop: take a trial that nobody has, run it, and record how it ended."""

from __future__ import annotations

import select
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

from ..masking import remember_environment
from ..problems import require
from ..runs.folder import trial_name
from ..views.console import tell
from .display import Display
from .folder import SweepFolder, TrialRow
from .plan import Plan
from .scores import Report
from .space import grid_point
from .trial import TrialProcess

if TYPE_CHECKING:
    from .study import Study

#: If so many trials fail before any succeeds, the fault is not in their values.
_FIRST_FAILURES = 3
_POLL_SECONDS = 0.1
#: How often the rows of other sweeps are read, for the live table.
_SHARE_SECONDS = 5.0


class Sweep:
    """Runs `plan`, with one trial at a time for each of `environments`.

    A failed trial is finished like any other, unless no trial in the folder has succeeded. Then
    the same command tries it again, since the script has presumably been mended.
    """

    def __init__(self, plan: Plan, environments: Sequence[Mapping[str, str]]) -> None:
        uses_optuna = plan.prune or not plan.is_grid
        if uses_optuna:
            require("optuna", "optuna")
        self._plan, self._environments = plan, environments
        self._folder = SweepFolder(plan.directory, plan.info())
        self._study: Study | None = None
        if uses_optuna:
            from . import study

            self._study = study.Study(self._folder)
        self._rows = self._folder.rows()
        self._has_success = any(row.succeeded for row in self._rows.values())
        #: When the failed attempts began that are to be made again.
        self._retries = {n: r.began for n, r in self._rows.items() if not self._has_success}
        self._running: dict[int, TrialProcess] = {}
        self._numbers_started: list[int] = []
        self._failures: dict[int, TrialProcess] = {}
        self._signal = 0
        self._fatal = ""
        self._display = Display(plan, len(environments))

    def run(self) -> int:
        """Returns the exit status."""
        remember_environment()
        if self._folder.is_edited:
            tell("The script was edited since the trials so far. The rest run the new text.")
        with self._noting_signals(), self._display:
            try:
                self._loop()
            finally:
                self._interrupt()
            if self._fatal:
                raise ValueError(self._fatal)
            rows = self._rows = self._folder.rows()
            if self._is_hopeless(is_over=not self._signal):
                self._display.failure(next(iter(self._failures.values())), len(self._failures))
                return 1
        self._display.summary(list(rows.values()), {} if self._signal else self._importances())
        size = self._plan.size
        left = sum(n not in rows or not rows[n].finished for n in range(1, size + 1))
        if left and self._signal:
            tell(f"Interrupted with {left:,} of {size:,} trials left. The same command goes on.")
        elif left:
            tell(f"Other sweeps are still running {left:,} of the {size:,} trials.")
        return 128 + self._signal if self._signal else 0

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        """An exception could come between the start of a process and its entry in the books."""

        def note(number: int, _: object) -> None:
            self._signal = self._signal or number

        numbers = [signal.SIGINT, signal.SIGTERM]
        numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _loop(self) -> None:
        #: Trials that another sweep had. It may die, so they are tried again while any runs here.
        taken: list[int] = []
        fresh = (n for n in range(1, self._plan.size + 1) if not self._is_done(self._rows.get(n)))
        shared_at = time.monotonic()
        while not (self._signal or self._fatal or self._is_hopeless(is_over=False)):
            for job in set(range(len(self._environments))) - self._running.keys():
                if trial := self._take(fresh, taken):
                    self._running[job] = trial
            if not self._running:
                return
            busy = len(self._running)
            for job, trial in list(self._running.items()):
                if trial.process is None and trial.claim.is_vacant():
                    self._begin(job, trial)
            if time.monotonic() > shared_at + _SHARE_SECONDS:
                shared_at = time.monotonic()
                self._read_others(taken)
            self._display.update(self._rows, len(taken))
            self._watch(_POLL_SECONDS if len(self._running) == busy else 0)

    def _is_done(self, row: TrialRow | None) -> bool:
        return row is not None and row.finished and self._retries.get(row.uid) != row.began

    def _take(self, fresh: Iterator[int], taken: list[int]) -> TrialProcess | None:
        for number in chain(fresh, list(taken)):
            if (claim := self._folder.claim(number)) is None:
                taken += [number] * (number not in taken)
                continue
            if number in taken:
                taken.remove(number)
            if (row := self._folder.row(number)) and self._is_done(row):
                self._rows[number] = row
                claim.release()
                continue
            if row is None:
                claim.forget_outcome()
                row = TrialRow(number, {}, self._plan.objective or "", self._plan.mode, began=0)
            return TrialProcess(row, claim, self._plan.directory / trial_name(number))
        return None

    def _read_others(self, taken: list[int]) -> None:
        for number in list(taken):
            if row := self._folder.row(number):
                self._rows[number] = row
                if self._is_done(row):
                    taken.remove(number)

    def _begin(self, job: int, trial: TrialProcess) -> None:
        row, plan = trial.row, self._plan
        if row.began:  # An earlier attempt may have got to its end, with no sweep there to see it.
            is_retry, reports = row.status == "failed", trial.conclude()
            if row.succeeded or (row.finished and not is_retry):
                self._record(job, reports)
                return
        elif plan.is_grid:
            row.parameters = grid_point(self._folder.info.space, row.uid - 1)
        elif self._study is not None:
            row.parameters = self._study.choose(row.uid)
        row = self._rows[row.uid] = TrialRow(
            row.uid, row.parameters, row.monitor, row.mode, time.time()
        )
        trial = self._running[job] = TrialProcess(row, trial.claim, trial.folder)
        trial.claim.forget_outcome()
        self._folder.write(row)
        self._numbers_started.append(row.uid)
        if plan.names_the_folder:
            trial.folder.mkdir(exist_ok=True)
        trial.start(plan.arguments(row.parameters, trial.folder), self._environments[job])

    def _watch(self, patience: float) -> None:
        started = {job: trial for job, trial in self._running.items() if trial.process}
        pipes = [trial.ended for trial in started.values()]
        ended = select.select(pipes, [], [], patience)[0]
        for job, trial in started.items():
            if self._signal:
                return
            if trial.ended in ended:
                trial.wait()
                self._record(job, trial.conclude())
            elif (reports := trial.read_on()) and self._plan.prune and self._study:
                self._study.report(trial.row.uid, reports)
                if self._study.is_behind(trial.row.uid, reports[-1][0]):
                    trial.stop("pruned")

    def _record(self, job: int, reports: list[Report]) -> None:
        """The row is written last, so that a kill before it leads to all this being done again."""
        trial = self._running.pop(job)
        row = self._rows[trial.row.uid] = trial.row
        self._has_success |= row.succeeded
        if self._study and row.finished and self._has_success:  # Or it may be tried again.
            self._study.report(row.uid, reports if self._plan.prune else [])
            self._study.tell(row)
        self._folder.write(row)
        trial.claim.release()
        if row.status == "failed" and not self._has_success:
            self._failures[row.uid] = trial
        if trial.lacks_objective and not self._any_success():
            self._fatal = self._fatal or f"{trial_name(row.uid)} has no score. {trial.error}"
        if trial.has_unknown_name and not self._any_success():
            self._fatal = self._fatal or trial.error.replace("--set", "--vary or --set", 1)
        if not self._fatal:
            self._display.ended(trial)

    def _interrupt(self) -> None:
        for trial in self._running.values():
            trial.stop("interrupted")
        for trial in self._running.values():
            trial.wait()
        for job, trial in list(self._running.items()):
            if trial.process is None:
                self._running.pop(job).claim.release()
            else:
                self._record(job, trial.conclude())

    def _any_success(self) -> bool:
        """Here, or in another sweep that shares the folder."""
        rows = () if self._has_success else self._folder.rows().values()
        self._has_success |= any(row.succeeded for row in rows)
        return self._has_success

    def _is_hopeless(self, is_over: bool) -> bool:
        first = self._numbers_started[:_FIRST_FAILURES]
        is_enough = len(first) == _FIRST_FAILURES or (is_over and bool(first))
        return is_enough and all(n in self._failures for n in first) and not self._any_success()

    def _importances(self) -> dict[str, float]:
        """Pruned trials count with their scores so far. Without them, only good values would."""
        from ..views.search import importances

        info, rows = self._folder.info, [row for row in self._rows.values() if row.succeeded]
        scored = [(row.parameters, row.best) for row in rows if row.best is not None]
        log = [name for name, dimension in info.space.items() if dimension.log]
        try:
            shares = importances(
                [p for p, _ in scored], [s for _, s in scored], info.mode or "", log
            )
        except ImportError:  # A grid does without Optuna.
            return {}
        self._folder.store_importances(shares)
        return shares
