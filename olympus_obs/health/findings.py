"""A finding, and the user's line that it points at."""

from __future__ import annotations

import os
import sys
import sysconfig
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ..problems import ObserverWarning

LIBRARIES = tuple(
    str(folder) + os.sep
    for folder in (Path(torch.__file__).parent.parent, sysconfig.get_path("stdlib"))
)
_NOT_THEIRS = (str(Path(__file__).parent.parent) + os.sep, "<frozen", *LIBRARIES)


class Finding(dict[str, Any]):
    """The dict that `run.json` holds, whose items are attributes too."""

    code: str
    message: str
    global_step: int

    def __init__(self, code: str, message: str, global_step: int) -> None:
        super().__init__(code=code, message=message, global_step=global_step)
        vars(self).update(self)


class Unhealthy(RuntimeError):
    """A finding of `Health(strict=True)`."""


def _user_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """The innermost that is in no library, and its `stacklevel` as seen from `frame`.

    A rule of the user's own is no part of the loop, so frames inside a probe's event do not count.
    """
    event, level = frame, 1
    while event is not None and event.f_code.co_qualname not in ("Stream.emit", "Stream.run"):
        event = event.f_back
    while frame is not None and (event or frame.f_code.co_filename.startswith(_NOT_THEIRS)):
        event = None if frame is event else event
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    """Such as " (train.py, line 31)"."""
    if (found := _user_frame(sys._getframe())[0]) is None:
        return ""
    return f" ({found.f_code.co_filename.rpartition(os.sep)[2]}, line {found.f_lineno})"


def warn_at_user_line(text: str) -> None:
    """The warning points past torch, which has called the probe."""
    warnings.warn(text, ObserverWarning, stacklevel=_user_frame(sys._getframe())[1])
