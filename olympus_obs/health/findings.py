"""A finding, and the ways to make it known."""

from __future__ import annotations

import warnings
from typing import Any

from ..problems import ObserverWarning
from .source import user_frames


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


def warn_of(finding: Finding) -> None:
    """The warning points past torch, which has called the tap, to the user's line."""
    _, level = next(user_frames(), (None, 1))
    warnings.warn(f"{finding.code}: {finding.message}", ObserverWarning, stacklevel=level)
