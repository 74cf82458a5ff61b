"""How the package tells a user that something is off."""

from __future__ import annotations

import importlib
import sys
import warnings
from pathlib import Path
from types import FrameType, ModuleType

_PACKAGE = str(Path(__file__).parent)


class ObserverWarning(UserWarning):
    """The category of every warning that this package gives."""


def warn(message: str) -> None:
    """Warn, pointing at the user's line rather than at one of ours."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ObserverWarning, stacklevel=level)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from the extra olympus_obs[{extra}]. "
            f'Install it with: pip install ".[{extra}]" in a clone of olympus_obs.'
        ) from error
