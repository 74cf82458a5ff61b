"""`olympus-obs run`: running a script as `python` would, with a session watching it.

Nothing here imports torch. A script may set environment variables before it does so itself.
"""

from __future__ import annotations

import builtins
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from .messages import remark
from .parameters import ScriptArguments

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
# Where torchrun, srun and the two kinds of mpirun put a process's rank and the number of ranks.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}


class Script:
    """Building it checks the options, so that bad ones are refused before the script starts."""

    def __init__(self, options: Namespace) -> None:
        self._argv: list[str] = options.script[options.script[:1] == ["--"] :]
        if not self._argv:
            raise ValueError("run needs a script, as in: olympus-obs run train.py --lr 0.1")
        self._path = os.path.join(os.getcwd(), self._argv[0])
        with open(self._argv[0], "rb") as file:
            self._source = file.read()
        self._folder = _checked_folder(options.dir or _default_folder(Path(self._path).stem))
        self._health = not options.no_health
        self._launched = _launched_processes()
        self._configured = None
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        if options.config is not None:
            from .session import configured

            self._configured = configured(options.config)
        self._arguments = ScriptArguments(self._argv)
        self._session: Any = None

    def run(self) -> None:
        """What the script raises goes on to the interpreter, which ends as it would have."""
        process, ending = os.getpid(), None
        main = _main_module(self._path)
        self._replaced, sys.modules["__main__"] = sys.modules["__main__"], main
        sys.argv = list(self._argv)
        try:
            with self._arguments, _WithTorch(self._watch):
                exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(main))
        except BaseException as error:
            ending = error
            sys.excepthook = _without_our_frames(sys.excepthook)
            raise
        finally:
            if os.getpid() == process:  # A child that the script forked comes through here too.
                self._end(ending)

    def _watch(self) -> None:
        try:
            from .session import Session

            self._session = Session(
                self._folder, self._arguments, self._configured, self._health, self._launched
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


def _main_module(path: str) -> ModuleType:
    """`runpy` would put the old one back at the end, while threads and exit handlers still run."""
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    vars(main).update(__annotations__={})
    return main


def _without_our_frames(hook: Callable[..., Any]) -> Callable[..., Any]:
    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace is not None and trace.tb_frame.f_code is not Script.run.__code__:
            trace = trace.tb_next
        error.__traceback__ = trace
        open_, seen = [error], set()
        while open_:
            seen.add(id(each := open_.pop()))
            each.__traceback__ = _theirs(each.__traceback__)
            open_ += [e for e in (each.__cause__, each.__context__) if e and id(e) not in seen]
        hook(kind, error, error.__traceback__)

    return show


def _theirs(trace: TracebackType | None) -> TracebackType | None:
    """Leaves out the taps and this command, but not the calls that the script made to a list."""
    kept = []
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not file.startswith((f"{_PACKAGE}taps", f"{_PACKAGE}probes", f"{_PACKAGE}runner")):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace


class _WithTorch:
    """Calls `action` as soon as torch is imported, and no module of ours is only half so."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._finding = False
        self._depth = 0

    def __enter__(self) -> None:
        if "torch" in sys.modules:
            self._action()
        else:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._finding or not (name == "torch" or name.startswith("olympus_obs.")):
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._depth += 1
            try:
                loader.exec_module(module)
            finally:
                self._depth -= 1
            if not self._depth and "torch" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        loader.exec_module = exec_module
