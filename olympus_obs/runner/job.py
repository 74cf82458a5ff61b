"""One run of a script: its output and its own numbers, and the log that they go to."""

from __future__ import annotations

import functools
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..masking import masked
from ..runs.info import read_info
from ..runs.rows import Row
from ..writers.logbook import Logbook
from .backlog import Backlog, Locator, RowPosition
from .configured import ConfiguredObservers
from .messages import refuse, remark, show, terminal_width
from .options import LaunchedRank, RunOptions
from .output import OUTPUT_FILE, OutputLog
from .parameters import ScriptParameters
from .plain_record import Mirror, PlainRecord, result_row
from .script_values import ScriptValues, scalar_patterns

if TYPE_CHECKING:
    from ..writers.logger import Logger
    from .session import Session

#: No more rows than this wait in memory for a list of the script's own to resume.
_MAX_WAITING = 1000
#: What a run's `run.json` does not take from that of the script's own Logger.
_NOT_MIRRORED = {"id", "name", "uid", "origin", "source", "side_files", "parameters"}
_NOT_MIRRORED |= {"best_checkpoint", "resumes"}


def failure_of(ending: BaseException | None) -> BaseException | None:
    return None if isinstance(ending, SystemExit) and not ending.code else ending


class Beginning(NamedTuple):
    """What a script gave before it spawned its ranks. The first rank's record begins with it."""

    output: str
    waiting: list[dict[str, float]]
    fields: dict[str, Any]


class Job:
    """The log is that of the `Session`'s list, from the first sign of training, or that of a Logger
    of the script's own. A script that only gives numbers gets a `PlainRecord`.

    `begins` is called when training begins.
    """

    def __init__(
        self,
        folder: Path,
        options: RunOptions,
        parameters: ScriptParameters,
        configured: ConfiguredObservers | None,
        ranks: LaunchedRank,
        backlog: Backlog,
        begins: Callable[[], None],
    ) -> None:
        self.folder, self._options, self._parameters = folder, options, parameters
        self._configured, self._ranks, self._begins = configured, ranks, begins
        self._started = time.perf_counter()
        self.log = OutputLog()
        patterns = scalar_patterns(options.scalars)
        self.values = ScriptValues(patterns, self._publish, self._describe, self._is_evaluating)
        #: More for `run.json`.
        self.fields = dict(options.annotations)
        self._waiting: list[dict[str, float]] = []
        self._drawn: dict[str, float] = {}
        self._backlog = backlog
        #: The text and the rows that the backlog's items have given, until `flush`.
        self.unwritten: list[str] = []
        self._rows: list[Row] = []
        self._session: Session | None = None
        self._logger: Logger | None = None
        self._plain: PlainRecord | None = None
        #: With no training to count, a script's next step begins when it gives a name again.
        self._plain_step, self._named_in_step = 0, set[str]()
        self._mirror: Mirror | None = None
        #: Whether a list has started, which writes the folder on the first rank.
        self.has_list = self.has_own_list = False
        #: Once ranks are spawned, the id of the run that the folder had before.
        self._before_ranks: list[object] = []
        self.findings: list[Any] = []

    @property
    def has_record(self) -> bool:
        return self.has_list or self._plain is not None

    # Lists

    def watch(self) -> None:
        """Once torch is imported."""
        try:
            from .session import Session

            observers = self._configured.build if self._configured else None
            given = self._options.health, self._ranks, self._backlog
            self._session = Session(self.folder, self._begin, observers, *given)
        except Exception as error:
            remark(f"cannot observe: {type(error).__name__}: {error}. The script goes on.")

    def _begin(self) -> dict[str, Any]:
        """Gives the parameters, as training begins."""
        self._parameters.check_for_training()
        if self._options.changes and self._session and self._session.has_unobserved_ranks():
            refuse(
                "--set cannot reach the ranks that this script starts itself. Start them with "
                "torchrun -m olympus_obs run, or give the values as the script's arguments."
            )
        self._begins()
        self._withdraw_plain_record()
        self.has_list = True
        return self._parameters.recorded()

    def _withdraw_plain_record(self) -> None:
        """A list's log takes its place, and begins with its values and its output."""
        self._backlog.release()
        if self._plain is not None and not self.has_list:
            plain, self._plain = self._plain, None
            self.log.start_over()
            self._waiting = plain.withdraw()

    def logger_starts(self, logger: Logger, start: Callable[[], None]) -> None:
        """On all ranks. The first Logger of the script's own takes the place of the session's."""
        from ..writers.logger import open_logbook

        session = self._session
        is_own = session is None or logger.observers is not getattr(session, "obs", None)
        is_here = logger.directory.resolve() == self.folder.resolve()
        if is_own and not self.has_own_list and (is_here or not self.has_list):
            if session is not None:
                session.leave_the_log()
            parameters, self.has_own_list, self._logger = self._begin(), True, None
            if not is_here and logger.folder is not None:
                self._plain = PlainRecord(self.folder)
                self._plain.begin_run(parameters)
                self._mirror = Mirror(self._plain)
                logger.writers.append(self._mirror)
        elif is_own and logger is not self._logger:
            return start()
        start()
        if (book := open_logbook(logger)) and self._logger is None:
            self._logger, self._clock = logger, logger.observers.clock
            self._loggers_book = functools.partial(open_logbook, logger)
            listed = book.field("parameters", dict)
            self._opened(self._plain or book, self._parameters.recorded() | listed)
        elif book and self._plain is None:
            self._write_waiting(book)

    def _opened(self, book: Logbook, parameters: dict[str, Any]) -> None:
        options, torch = self._options, sys.modules.get("torch")
        launch = {  # What a rerun needs besides the origin.
            "set": masked(options.changes),
            "scalars": list(options.scalars.items()),
            "config": options.config,
            "health": options.health,
            "ranks": self._ranks.launched,
            "own_list": self.has_own_list,
            "torch_seed": torch.initial_seed() if torch and self.has_list else None,
        }
        book.describe(self.fields | {"parameters": parameters, "launch": launch})
        self.log.open(book.side_file(OUTPUT_FILE))
        self._write_waiting(book)

    def _open_book(self) -> Logbook | None:
        return self._plain or (self._loggers_book() if self._logger else None)

    # The script's own numbers

    def _is_evaluating(self) -> bool:
        """A line of an evaluation's never waits in the backlog."""
        session = self._session
        return session is not None and not self._backlog.position and session.is_evaluating()

    def _publish(self, values: dict[str, float], is_partial: bool) -> None:
        if is_partial and self._session is not None and self._session.is_logging():
            self._drawn = (self._drawn if self._session.after_evaluation else {}) | values
            self._session.after_evaluation = functools.partial(self._write, self._drawn)
        elif (late := self._backlog.position) and self._logger is not None:
            self._rows.append(result_row(values, *late))
        elif late and self._plain is not None and not self._before_ranks:
            self._rows.append(result_row(values, self._plain_step_of(values), 0, late[2]))
        elif self._session is not None and self._session.is_logging():
            self._session.soon(functools.partial(self._write, values))
        elif self.has_record or self._ranks.rank or self._before_ranks:
            self._write(values)
        else:
            is_early = self._parameters.may_parse_later()
            if not is_early:
                self._parameters.check()
            self._waiting.append(values)
            # Beside torch or before a parser, one row is more often a baseline than the work.
            is_due = len(self._waiting) >= (2 if self._session or is_early else 1)
            if (is_due and not self._may_be_resumed()) or len(self._waiting) >= _MAX_WAITING:
                self._open_plainly()

    def locator(self) -> Locator | None:
        """Lines cannot wait where only the stack tells whether a list wrote them."""
        if self._configured or self.has_own_list:
            return None
        if self.has_list:
            return self._session.locator() if self._session else None
        return lambda: (0, 0, time.perf_counter() - self._started)

    def flush(self) -> None:
        text, rows = self.unwritten, self._rows
        self.unwritten, self._rows = [], []
        if text:
            self.log.add("".join(text))
        if rows and (book := self._open_book()):
            book.write_all(rows)

    def _may_be_resumed(self) -> bool:
        """The run that is in the folder, by a list of the script's own. It has to stay there."""
        info = self._stored_info()
        return bool(info and (info.get("launch") or {}).get("own_list", True))

    def _write(self, values: dict[str, float]) -> None:
        if book := self._open_book():
            book.write(result_row(values, *self._position(book, values)), None)
        elif self._may_get_a_log():
            self._waiting.append(values)

    def _may_get_a_log(self) -> bool:
        """Once a list has started, only the rank whose Logger has opened does."""
        return self._logger is not None or not (self.has_list or self._ranks.rank)

    def _position(self, book: Logbook, values: dict[str, float]) -> RowPosition:
        if self._logger is not None:
            return self._clock.global_step, self._clock.current_epoch, self._clock.seconds
        seconds = book.info.get("seconds") or time.perf_counter() - self._started
        if self.has_list or self.has_spawned:
            return book.field("global_step", int), book.field("finished_epochs", int), seconds
        return self._plain_step_of(values), 0, seconds

    def _plain_step_of(self, values: dict[str, float]) -> int:
        if not self._named_in_step.isdisjoint(values):
            self._plain_step, self._named_in_step = self._plain_step + 1, set()
        self._named_in_step.update(values)
        return self._plain_step

    def _write_waiting(self, book: Logbook) -> None:
        waiting, self._waiting = self._waiting, []
        for values in waiting:
            book.write(result_row(values, *self._position(book, values)), None)

    def _describe(self, lines: dict[str, str]) -> None:
        self.fields["script_lines"] = self.fields.get("script_lines", {}) | lines
        if book := self._open_book():
            book.describe({"script_lines": self.fields["script_lines"]})

    def _open_plainly(self) -> PlainRecord:
        plain = PlainRecord(self._logger.run_directory if self._logger else self.folder)
        if self._logger is None and not self._ranks_have_run():
            plain.begin_run(parameters := self._parameters.recorded())
            self._plain = plain
            self._opened(plain, parameters)
            return plain
        plain.reopen()
        if lines := plain.field("script_lines", dict) | self.fields.get("script_lines", {}):
            plain.describe({"script_lines": lines})
        if self._logger is None:
            self.log.open(plain.side_file(OUTPUT_FILE))
        self._plain = plain
        self._write_waiting(plain)
        return plain

    # Ranks that the script spawns

    def hand_over(self) -> Beginning:
        self._withdraw_plain_record()
        self._before_ranks = [self._stored_info().get("id")]
        waiting, self._waiting = self._waiting, []
        return Beginning(self.log.take_waiting(), waiting, self.fields)

    def take_over(self, beginning: Beginning) -> None:
        self.log.add(beginning.output)
        self._waiting, self.fields = list(beginning.waiting), dict(beginning.fields)

    @property
    def has_spawned(self) -> bool:
        return bool(self._before_ranks)

    def _ranks_have_run(self) -> bool:
        return self.has_spawned and [self._stored_info().get("id")] != self._before_ranks

    def _stored_info(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return read_info(self.folder)
        return {}

    # The end

    def mark(self, reason: str) -> None:
        """For a signal that ends the process."""
        if self._logger is not None and self._loggers_book() is not None:
            if self._session is not None:
                self._session.catch_up()
            self._logger.mark("stopped", reason)
        if not self.has_spawned:
            self._close_plainly("stopped", {"stop_reason": reason})
        self.log.close()

    def close(self, ending: BaseException | None) -> None:
        error, session = failure_of(ending), self._session
        if isinstance(error, SystemExit):
            self.log.add("" if isinstance(error.code, int) else f"{error.code}\n")
        elif error is not None:
            self.log.add("".join(traceback.format_exception(error)))
        status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        try:
            if book := self._open_book():  # A constant may be assigned after the first step.
                book.describe(
                    {"parameters": self._parameters.named() | book.field("parameters", dict)}
                )
            if session is not None:
                session.close(ending)
                self.findings = list(session.findings)
            self._close_plainly(status if error else None, {})
            self._report()
        except Exception as failure:
            remark(f"cannot write the run: {type(failure).__name__}: {failure}")
        finally:
            self.log.close()

    def _close_plainly(self, status: str | None, changes: dict[str, Any]) -> None:
        """`status` is None if the script has ended well."""
        plain = self._plain
        is_late = self._waiting or self._ranks_have_run() or (status and self._logger)
        if plain is None and self._may_get_a_log() and is_late and not self._open_book():
            plain = self._open_plainly()
        if plain is None:
            return
        if self._mirror is not None and self._mirror.directory is not None:
            theirs = read_info(self._mirror.directory)
            changes = {k: v for k, v in theirs.items() if k not in _NOT_MIRRORED} | changes
        elif not self.has_list and not self._ranks_have_run():
            changes |= {"seconds": time.perf_counter() - self._started}
        stood = (plain.info | changes)["status"]
        plain.close(status or ("complete" if stood == "running" else stood), changes)

    def _report(self) -> None:
        """Spawned ranks leave it to their parent, which may give more numbers."""
        from ..runs.run import Run
        from ..views.layout import as_plain_text
        from ..views.summary import final_report

        if self._logger is None and self._plain is None:
            return
        run = Run(self._logger.run_directory if self._logger and not self._mirror else self.folder)
        self.findings += run.info.get("findings") or []
        if not self.has_own_list:
            if not self._ranks.are_spawned:
                show("\n" + as_plain_text(final_report(run.load(), brief=True), terminal_width()))
            for note in self._session.notes() if self._session and self.has_list else ():
                remark(note)
