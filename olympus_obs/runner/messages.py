"""What `run` says beside a script, whose standard output is not ours to write to or flush."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, suppress
from threading import get_ident
from typing import NoReturn

from ..problems import say
from ..runs.formatting import printable
from ..views.console import PROGRAM

#: The threads that are writing a message now. It is no part of the script's output.
speaking: set[int] = set()


def show(text: str) -> None:
    """A script may have pointed `sys.stderr` at its standard output, or at a log of its own."""
    speaking.add(get_ident())
    try:
        with suppress(Exception), ExitStack() as bars:
            with suppress(Exception):  # A bar of the script's makes way, if it has imported tqdm.
                tqdm = sys.modules["tqdm"].tqdm
                bars.enter_context(tqdm.external_write_mode(sys.__stderr__, nolock=True))
            say(text, sys.__stderr__)
    finally:
        speaking.discard(get_ident())


def terminal_width() -> int | None:
    with suppress(OSError):
        return os.get_terminal_size(2).columns
    return None


def remark(message: str) -> None:
    show(f"{PROGRAM}: {printable(message)}")


class Refusal(SystemExit):
    """Bad input that shows only as the script runs. The script's `except Exception` lets it by."""


def refuse(message: str) -> NoReturn:
    remark(message)
    raise Refusal(2)
