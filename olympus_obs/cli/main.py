"""The entry point, which turns what can go wrong into one line and an exit status."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from .arguments import BAD_INPUT, build_parser
from .console import tell
from .script import Script

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            script = _run(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if error.filename is None:  # Standard output itself may be what failed.
            _drop_output()
        tell(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        return BAD_INPUT
    except (ValueError, OverflowError, ImportError) as error:
        tell(str(error))
        return BAD_INPUT
    if script is not None:  # Out here, since its errors and its exit status are its own.
        script.run()
    return 0


def _run(arguments: Sequence[str] | None) -> Script | None:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if "script" in options:
        return Script(options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Curves and names need more than a code page.
    if "action" in options:
        options.action(options)
    else:
        parser.print_help()
    return None


def _drop_output() -> None:
    """Python flushes standard output once more as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
