"""The two streams: results go to standard output, and messages to standard error."""

from __future__ import annotations

import os
import shutil
import sys

from ..runs.formatting import printable

PROGRAM = "olympus-obs"


def tell(message: str) -> None:
    """One line on standard error, after the results so far."""
    sys.stdout.flush()
    print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def has_color() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR")


def size() -> os.terminal_size:
    return shutil.get_terminal_size((100, 40))


def shorten(text: str, width: int) -> str:
    """`text`, printable and without its middle if need be: names tend to differ at an end."""
    text = printable(text)
    if len(text) <= width:
        return text
    tail = (width - 1) // 2
    return text[: width - 1 - tail] + "…" + text[len(text) - tail :]
