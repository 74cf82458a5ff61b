"""How the package tells a user that something is off."""

from __future__ import annotations

import importlib
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TextIO

_PACKAGE = str(Path(__file__).parent)
_INSTALLED = tuple(
    folder + os.sep
    for folder in (_PACKAGE, *map(sysconfig.get_path, ("stdlib", "purelib", "scripts")))
)


class ObserverWarning(UserWarning):
    """The category of every warning that this package gives.

    Example:
        warnings.simplefilter("error", oo.ObserverWarning)
    """


@contextmanager
def no_warnings(message: str = "") -> Iterator[None]:
    """Hides those that begin so. `catch_warnings` would make Python forget which it has shown."""
    filters: Any = warnings.filters
    filters.insert(0, ignoring := ("ignore", re.compile(message), Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ignoring)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def user_frames() -> Iterator[FrameType]:
    """The calls under way that are not ours, the innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if not is_ours(frame.f_code))


def is_installed(path: str) -> bool:
    """Whether the file is Python's or a library's, and not the user's own."""
    return path.startswith((*_INSTALLED, "<frozen")) or bool(
        re.search(r"(site|dist)-packages[/\\]", path)
    )


def loop_frame() -> FrameType | None:
    """The innermost call of the user's own code, past whatever a library has put around us."""
    return next((f for f in user_frames() if not is_installed(f.f_code.co_filename)), None)


def code_in_reach(frame: FrameType) -> list[CodeType]:
    """The code of a frame, and of the functions that it names."""
    code, scope = frame.f_code, {**frame.f_globals, **frame.f_locals}
    named = map(scope.get, (*code.co_names, *code.co_varnames, *code.co_freevars))
    return [code, *(each.__code__ for each in named if type(each) is FunctionType)]


def warn(message: str) -> None:
    """Warn, pointing at the user's line rather than at one of ours."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_ours(frame.f_code):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ObserverWarning, stacklevel=level)


def say(text: str, file: TextIO | None = None) -> None:
    """Prints a line, by default to standard error. A closed pipe does not end the training."""
    stream = file or sys.stderr
    try:
        encoding = getattr(stream, "encoding", None) or "utf-8"  # A pipe on Windows has cp1252.
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # The line is still in the buffer. Python would flush it at exit, and end with status 120.
        with suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
    except (OSError, ValueError):  # A pipe on Windows, a terminal that hung up, or a closed file.
        pass


def check_flags(owner: str, **flags: object) -> None:
    """Refuses text for a flag, since any text, even "false", would count as true."""
    for name, flag in flags.items():
        if isinstance(flag, str | bytes):
            raise TypeError(f"{owner}: {name} must be True or False, not the text {flag!r}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from the extra olympus_obs[{extra}]. "
            f'Install it with: pip install ".[{extra}]" in a clone of olympus_obs.'
        ) from error
