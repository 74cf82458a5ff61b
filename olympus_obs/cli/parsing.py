"""What the grammars of all commands share."""

from __future__ import annotations

import textwrap
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..views.console import PROGRAM, tell

BAD_INPUT = 2


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(f"{message}. See {self.prog} --help.")
        self.exit(BAD_INPUT)


def epilog(lines: list[str]) -> str:
    return "examples:\n" + "\n".join(f"  {PROGRAM} {line}" for line in lines)


def at_least(least: float, kind: Callable[[str], float], what: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= (number := kind(text)) < 1e9:
                return number
        except ValueError:
            pass
        raise ArgumentTypeError(f"{text!r} is not {what}, {least} or more")

    return convert


def path(text: str) -> Path:
    return Path(text).expanduser()


class Commands:
    """The program's parser, to which each module of this package adds its commands."""

    def __init__(self, description: str) -> None:
        self.parser = Parser(
            prog=PROGRAM, description=description, formatter_class=RawDescriptionHelpFormatter
        )
        self._subparsers = self.parser.add_subparsers(title="commands", metavar="COMMAND")
        self._examples: list[str] = []

    def add(
        self, action: Callable[..., object], about: str, examples: list[str], **options: Any
    ) -> ArgumentParser:
        """`action` names the command. It gets the parsed options, and may return an exit status,
        or a function that `main` is to call outside its handling of errors.
        """
        name = action.__name__
        self._examples.append(f"{name} {examples[0]}")
        self.parser.epilog = epilog(self._examples)
        command = self._subparsers.add_parser(
            name,
            help=about,
            description=textwrap.fill(f"{about[0].upper()}{about[1:]}.", 78),
            epilog=epilog([f"{name} {line}" for line in examples]),
            formatter_class=RawDescriptionHelpFormatter,
            **options,
        )
        command.set_defaults(action=action)
        return command
