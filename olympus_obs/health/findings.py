"""A finding, and the words that its message points with."""

from __future__ import annotations

import os
import sys
import sysconfig
import warnings
from collections.abc import Sequence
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


def _user_frame() -> tuple[FrameType | None, int]:
    """The innermost frame that is in no library, and how far it is above the caller."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith((*_NOT_THEIRS, "<frozen")):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    """Such as " (train.py, line 31)"."""
    if (frame := _user_frame()[0]) is None:
        return ""
    return f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"


def warn_of(finding: Finding) -> None:
    """The warning points past torch, which has called the tap, to the user's line."""
    message = f"{finding.code}: {finding.message}"
    warnings.warn(message, ObserverWarning, stacklevel=_user_frame()[1])


def some_of(names: Sequence[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
