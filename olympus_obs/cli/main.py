"""The entry point, which turns what can go wrong into one line and an exit status."""

from __future__ import annotations

import io
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from .. import __version__
from ..views.console import PROGRAM, tell
from . import run
from .parsing import BAD_INPUT, Commands

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            outcome = _run(arguments)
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
    # Out here, since a script's errors and its exit status are its own.
    status = outcome() if callable(outcome) else outcome
    return status if isinstance(status, int) else 0


def build_parser(only_run: bool = False) -> ArgumentParser:
    """A script's start does not wait for the imports of the other commands."""
    commands = Commands("Observe a training script, and look at runs.")
    commands.parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    run.add_to(commands)
    if not only_run:
        from . import arguments, sweep

        sweep.add_to(commands)
        arguments.add_to(commands)
    return commands.parser


def _run(arguments: Sequence[str] | None) -> object:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = build_parser(only_run=not {"run", "rerun"}.isdisjoint(arguments[:1]))
    options = parser.parse_args(arguments)
    if "action" not in options:
        parser.print_help()
        return None
    # Curves and names need more than a code page. A script's own output stays as it is.
    if options.action not in (run.run, run.rerun) and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    return options.action(options)


def _drop_output() -> None:
    """Python flushes standard output once more as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
