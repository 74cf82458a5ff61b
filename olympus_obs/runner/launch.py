"""`olympus-obs run`: running a script as `python` would, and keeping its record.

Nothing here imports torch. A script may set environment variables before it does so itself.
"""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..masking import masked
from ..runs import source
from ..runs.info import flat_parameters, jsonable
from .arguments import ParsedArguments
from .changes import Changes
from .hydra_jobs import HydraJobs
from .messages import remark
from .patching import AfterImport
from .script import Script, without_our_frames

# Where torchrun, srun and the two kinds of mpirun put a process's rank and the number of ranks.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}


@dataclass
class RunOptions:
    #: What would follow `python`.
    command: list[str]
    folder: Path | None = None
    changes: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, str] = field(default_factory=dict)
    config: Path | None = None
    health: bool = True
    strict: bool = False


class Launch:
    """Building it checks the options, so that bad ones are refused before the script starts."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._script = Script(options.command)
        self._folder = _checked_folder(options.folder or _default_folder(self._script.name))
        self._launched = _launched_processes()
        self._configured = None
        if options.config is not None:
            from .session import configured

            self._configured = configured(options.config)
        self._changes = Changes(options.changes)
        self._arguments = ParsedArguments(self._changes)
        self._hydra = HydraJobs(self._changes, lambda number: self._check(), lambda error: None)
        self._session: Any = None

    def run(self) -> None:
        """What the script raises goes on to the interpreter, which ends as it would have."""
        script, process, ending = self._script, os.getpid(), None
        script.prepare()
        with ExitStack() as stack:
            try:
                self._arguments.install(stack)
                self._hydra.install(stack)
                stack.enter_context(AfterImport("torch", lambda _: self._watch()))
                script.find()
                stack.enter_context(
                    source.launched(script.command, Path(script.path), script.source)
                )
                script.run(self._changes)
                self._check()
            except BaseException as error:
                ending = error
                sys.excepthook = without_our_frames(sys.excepthook)
                raise
            finally:
                if os.getpid() == process:  # A child that the script forked comes through here too.
                    self._end(ending)

    def _parameters(self) -> dict[str, Any]:
        given = self._arguments.values | self._hydra.values
        return dict(masked(jsonable(self._script.constants() | given)))

    def _check(self) -> None:
        found = self._parameters()
        self._changes.refuse_the_rest(flat_parameters(found) if found else ())

    def parameters(self) -> dict[str, Any]:
        self._check()
        command = self._script.command
        is_parsed = (
            self._arguments.values or self._hydra.values or len(command) == 1 + (command[0] == "-m")
        )
        return self._parameters() | ({} if is_parsed else {"command": shlex.join(masked(command))})

    def _watch(self) -> None:
        try:
            from .session import Session

            self._session = Session(
                self._folder,
                self.parameters,
                self._configured and (lambda: self._configured),
                self._options.health,
                self._launched,
            )
        except Exception as error:
            remark(f"cannot observe: {type(error).__name__}: {error}. The script goes on.")

    def _end(self, error: BaseException | None) -> None:
        if self._session is not None and self._session.close(error):
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            remark("saw no training: no backward pass and no step in the script's main thread.")


def _launched_processes() -> int:
    """It is read before the script starts, which may set these variables for ranks of its own."""
    sizes = (os.environ.get(size, "") for rank, size in _LAUNCHERS.items() if rank in os.environ)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def _default_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    return Path("runs", stem + f"-{os.getpid()}" * Path("runs", stem).exists())


def _checked_folder(folder: Path) -> Path:
    if "://" in str(folder) or ":/" in str(folder)[2:]:
        raise ValueError(f"--dir needs a local folder, not {folder}.")
    folder = folder.absolute()  # The script may change the working directory.
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}: {error.strerror}. Choose a --dir.") from None
    return folder
