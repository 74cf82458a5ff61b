"""A finding, and the words that its message points with."""

from __future__ import annotations

import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ..problems import ObserverWarning

_NOT_THEIRS = tuple(
    str(folder) + os.sep
    for folder in (
        Path(__file__).parent.parent,
        Path(torch.__file__).parent.parent,
        sysconfig.get_path("stdlib"),
    )
)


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


def user_frames() -> Iterator[tuple[FrameType, int]]:
    """The frames that are in no library, from the innermost, and how far up each is."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None:
        if not frame.f_code.co_filename.startswith((*_NOT_THEIRS, "<frozen")):
            yield frame, level
        frame, level = frame.f_back, level + 1


def user_line() -> str:
    """Such as " (train.py, line 31)"."""
    for frame, _ in user_frames():
        return f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"
    return ""


def warn_of(finding: Finding) -> None:
    """The warning points past torch, which has called the tap, to the user's line."""
    _, level = next(user_frames(), (None, 1))
    warnings.warn(f"{finding.code}: {finding.message}", ObserverWarning, stacklevel=level)
