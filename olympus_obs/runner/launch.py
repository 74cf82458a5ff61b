"""`olympus-obs run`: running a script as `python` would, with all that keeps its record around it.

Nothing here imports torch. A script may set environment variables before it does so itself.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from ..masking import masked
from ..problems import is_ours
from ..runs import source
from ..runs.folder import shared_with_script
from .backlog import Backlog
from .changes import Changes
from .configured import ConfiguredObservers
from .hydra_jobs import HydraJobs
from .job import Job, failure_of
from .messages import Refusal, remark
from .options import LaunchedRank, RunOptions, checked_folder, default_folder, launched_ranks
from .output import Streams
from .parameters import ScriptParameters
from .patching import after_import, wrapped
from .script import Script, hide_our_frames, without_our_frames
from .script_values import scalar_patterns
from .spawning import Spawning
from .termination import before_termination
from .trackers import follow_trackers

#: The exit status of `--strict` after a finding.
UNHEALTHY = 3


class Launch:
    """Building it checks the options, so that bad ones are refused before the script starts."""

    def __init__(self, options: RunOptions, script: Script | None = None) -> None:
        if options.strict and not options.health:
            raise ValueError("--strict needs the findings that --no-health turns off.")
        scalar_patterns(options.scalars)
        self.options, self.script = options, script or Script(options.command, options.stored)
        self.folder = checked_folder(options.folder or default_folder(self.script.name))
        options.folder, options.config = self.folder, options.config and options.config.absolute()
        self._configured = ConfiguredObservers(options.config) if options.config else None
        self._ranks = launched_ranks()
        self.parameters = ScriptParameters(self.script, Changes(options.changes))
        self.backlog = Backlog(self._flush, lambda: self.job.locator() if self.job else None)
        self._streams = Streams(self._read, self._keep, self.backlog.add)
        self._stack = ExitStack()
        #: None between the jobs of a multirun, and in a child process that is no rank.
        self.job: Job | None = None
        self._has_record = self._has_findings = False

    def run(self) -> int:
        """What the script raises goes on to the interpreter, which ends as it would have."""
        self.script.prepare()
        process, threads, ending = os.getpid(), threading.enumerate(), None
        with self._stack:
            try:
                self.install()
                self.open_job(self.folder, self._ranks)
                self.run_script("__main__")
                _wait_for_threads(threads)
            except BaseException as error:
                ending = error
                sys.excepthook = without_our_frames(sys.excepthook)
                if failure_of(error) or os.getpid() != process:
                    raise
            finally:
                if os.getpid() == process:  # A child that the script forked comes through here too.
                    self._end(ending)
        return UNHEALTHY if self.options.strict and self._has_findings else 0

    def run_script(self, name: str) -> None:
        script = self.script
        self._stack.callback(script.forget)
        script.become_main(name)
        path = Path(script.path) if os.path.isabs(script.path) else None
        masked(self.options.changes)  # Its secrets may recur in the source and the output.
        self._stack.enter_context(source.launched(script.command, path, script.source))
        script.run(self.parameters.changes)

    def install(self) -> None:
        stack = self._stack
        self.parameters.arguments.install(stack)
        HydraJobs(self.parameters, self._hydra_job_begins, self.close_job).install(stack)
        Spawning(self).install(stack)
        follow_trackers(stack, self._take_tracked)
        self._streams.follow()
        stack.callback(self._streams.leave)
        stack.enter_context(after_import("torch", self._torch_imported))
        stack.enter_context(after_import("olympus_obs.writers.logger", self._follow_loggers))
        stack.enter_context(self.terminating())

    # Jobs

    def open_job(self, folder: Path, ranks: LaunchedRank) -> Job:
        self._stack.enter_context(shared_with_script(folder))
        given = self.options, self.parameters, self._configured
        self.job = job = Job(folder, *given, ranks, self.backlog, self._streams.follow)
        if "torch" in sys.modules:
            job.watch()
        return job

    def close_job(self, ending: BaseException | None) -> None:
        self._finish_lines()
        job, self.job = self.job, None
        if job is not None:
            if ending is not None:
                hide_our_frames(ending)
            job.close(ending)
            self._has_record |= job.has_record
            self._has_findings |= bool(job.findings)

    def _drop_job(self) -> None:
        """Values that wait for a folder make none."""
        if self.job is not None and not self.job.has_list:
            self.job.hand_over()
            self.close_job(None)

    def _hydra_job_begins(self, number: int | None, arguments: list[str]) -> None:
        self.parameters.check()
        if number is not None:
            self._drop_job()  # What came before belongs to no job of the multirun.
            command = self.script.command
            program = command[: 1 + (command[0] == "-m")]
            job = self.open_job(self.folder / f"job-{number}", self._ranks)
            job.fields["origin"] = {"command": program + arguments}

    def _end(self, ending: BaseException | None) -> None:
        has_spawned = self.job is not None and self.job.has_spawned
        try:
            if not failure_of(ending) and not has_spawned:
                self.parameters.check()
        except Refusal as refusal:
            ending = refusal
            raise
        finally:
            if isinstance(ending, Refusal):
                self._drop_job()
            self.close_job(ending)
        if not self._has_record and not failure_of(ending) and not self._ranks.rank:
            remark("saw no training and no numbers of the script's own, so there is no run.")

    # What the script does

    def _torch_imported(self, torch: ModuleType) -> None:
        self._streams.follow()
        if self.job is not None:
            self.job.watch()

    def _follow_loggers(self, module: ModuleType) -> None:
        def starts(start: Callable[..., None], logger: Any, *args: Any, **kwargs: Any) -> None:
            begin = functools.partial(start, logger, *args, **kwargs)
            self.job.logger_starts(logger, begin) if self.job else begin()

        self._stack.enter_context(wrapped(module.Logger, "on_start_train", starts))

    def _read(self, line: str, is_redraw: bool) -> None:
        if (job := self.job) and not ((job.has_own_list or self._configured) and _is_a_lists()):
            job.values.read(line, is_redraw)

    def _keep(self, lines: str) -> None:
        is_runs = ": ObserverWarning: " in lines or (self._configured and _is_a_lists())
        if (job := self.job) and (job.has_own_list or not is_runs):
            job.unwritten.append(lines)

    def _take_tracked(self, tagged: dict[str, float]) -> None:
        if self.job is not None:
            self.backlog.add(self.job.values.take_tracked, tagged)

    def _flush(self) -> None:
        if self.job is not None:
            self.job.flush()

    def _finish_lines(self) -> None:
        self.backlog.release()
        self.backlog.add(lambda _: self._streams.finish(), "")

    def terminating(self) -> AbstractContextManager[None]:
        """In the block, SIGTERM leaves a whole record."""
        return before_termination(self._mark)

    def _mark(self) -> None:
        if self.job is not None:
            self._finish_lines()
            self.job.mark("SIGTERM")


def _is_a_lists() -> bool:
    """Whether the line comes from a list's bar, log or report, whose values the log has already."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(is_ours(c) and (c.co_name == "report" or "writers" in c.co_filename) for c in codes)


def _wait_for_threads(earlier: list[threading.Thread]) -> None:
    """As Python does next, if the script has left its work to a thread."""
    started = (each for each in threading.enumerate() if each not in earlier and not each.daemon)
    if any(not each.name.startswith("ThreadPoolExecutor") for each in started):
        threading._shutdown()  # type: ignore[attr-defined]
