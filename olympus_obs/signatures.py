"""Reading a user's signatures, whose annotations may name what only a type checker imports.

From Python 3.14 on, annotations are evaluated when they are read, so that a plain
`inspect.signature` raises NameError for such a function.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

_LENIENT: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LENIENT["annotation_format"] = Format.FORWARDREF


def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, **_LENIENT)


def init_parameters(cls: Any) -> dict[str, inspect.Parameter]:
    """Those of the class's `__init__`, without `self`."""
    if cls.__init__ is object.__init__:
        return {}
    return dict(list(signature(cls.__init__).parameters.items())[1:])
