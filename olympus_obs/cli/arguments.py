"""The command line's grammar and its help."""

from __future__ import annotations

import math
import textwrap
from argparse import (
    REMAINDER,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..runs.columns import AXES
from . import commands
from .console import PROGRAM, tell
from .tables import FORMATS

BAD_INPUT = 2

EXAMPLES = {
    "run": ["train.py --lr 0.1", "--dir runs/a --no-health train.py"],
    "show": ["runs/a", "runs/a --table epochs --format markdown", "runs/a --format json"],
    "compare": [
        "runs --sort validation_loss",
        "runs --over seed --at-best validation_loss --format latex",
    ],
    "plot": ["runs/a", "runs --over seed --keys loss --x samples --log-y --output curves.png"],
    "watch": ["runs/a", "runs/a --keys loss validation_loss --lines"],
    "report": ["runs --output report.html"],
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(f"{message}. See {self.prog} --help.")
        self.exit(BAD_INPUT)


def _epilog(lines: list[str]) -> str:
    return "examples:\n" + "\n".join(f"  {PROGRAM} {line}" for line in lines)


def _at_least(least: float, kind: Callable[[str], float], what: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= (number := kind(text)) < 1e9:
                return number
        except ValueError:
            pass
        raise ArgumentTypeError(f"{text!r} is not {what}, {least} or more")

    return convert


def _output(text: str) -> Path:
    return Path(text).expanduser()


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="Observe a training script, and look at runs.",
        epilog=_epilog([f"{name} {lines[0]}" for name, lines in EXAMPLES.items()]),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(action: Callable[[Namespace], None], about: str, many: bool) -> ArgumentParser:
        name = action.__name__
        command = subparsers.add_parser(
            name,
            help=about,
            description=textwrap.fill(f"{about[0].upper()}{about[1:]}.", 78),
            epilog=_epilog([f"{name} {line}" for line in EXAMPLES[name]]),
            formatter_class=RawDescriptionHelpFormatter,
        )
        command.set_defaults(action=action)
        where = "a run's folder, or a folder of runs or trials"
        if many:
            command.add_argument("runs", nargs="+", metavar="RUN", help=where)
        else:
            command.add_argument("run", metavar="RUN", help=where)
        command.add_argument(
            "--keys", nargs="+", action="extend", metavar="KEY", help="the values to show"
        )
        return command

    _add_run(subparsers.add_parser)
    _show_options(add(commands.show, "how a run went, with its parameters and epochs", False))
    _compare_options(
        add(commands.compare, "runs side by side, with the parameters that differ", True)
    )
    _plot_options(add(commands.plot, "curves in the terminal, or as a picture", True))
    _watch_options(add(commands.watch, "follow a live job, through a resume too", False))
    _report_options(add(commands.report, "one HTML page that opens offline", True))
    return parser


def _add_run(add_parser: Callable[..., ArgumentParser]) -> None:
    command = add_parser(
        "run",
        help="run a training script unedited, log it, and find mistakes in its loop",
        usage="%(prog)s [--dir FOLDER] [--config FILE] [--no-health] SCRIPT [ITS ARGUMENTS]",
        description="Run a training script unedited, log it, and find mistakes in its loop.",
        epilog=_epilog([f"run {line}" for line in EXAMPLES["run"]]),
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_argument(
        "--dir",
        type=_output,
        metavar="FOLDER",
        help="the run's folder (default: runs/<script>-<date>-<time>)",
    )
    command.add_argument(
        "--config", type=_output, metavar="FILE", help="a YAML or JSON file with more observers"
    )
    command.add_argument("--no-health", action="store_true", help="do not look for mistakes")
    command.add_argument(
        "script", nargs=REMAINDER, metavar="SCRIPT", help="all that follows it is its own"
    )


def _format_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--format",
        choices=FORMATS,
        metavar="FORMAT",
        help="csv, tsv, json, markdown, or any of tabulate's: latex, html, rst, grid, ...",
    )


def _sort_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--sort",
        metavar="KEY",
        help="a value or parameter: best first where the run says what is better, else lowest",
    )


def _over_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--over",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY",
        help="mean and deviation of the runs that differ only in these parameters, such as seed",
    )


def _curve_options(command: ArgumentParser) -> None:
    _over_option(command)
    command.add_argument("--x", choices=AXES, default="step", help="the horizontal axis")
    command.add_argument(
        "--smooth",
        type=_at_least(1, int, "a whole number of points"),
        default=1,
        metavar="N",
        help="draw the mean of each point and the N - 1 before it",
    )
    command.add_argument("--log-y", action="store_true", help="a logarithmic vertical axis")


def _show_options(command: ArgumentParser) -> None:
    _format_option(command)
    command.add_argument(
        "--table", choices=commands.TABLES, help="only this table (csv and tsv: epochs)"
    )
    command.add_argument(
        "--rows",
        type=_at_least(0, int, "a whole number"),
        metavar="N",
        help=f"the last N epochs; 0 for all (default: {commands.TABLE_ROWS}; below the report in a "
        f"terminal: {commands.SCREEN_ROWS}; csv, tsv, json: all)",
    )


def _compare_options(command: ArgumentParser) -> None:
    _format_option(command)
    _sort_option(command)
    command.add_argument("--reverse", action="store_true", help="the opposite order")
    _over_option(command)
    which = command.add_mutually_exclusive_group()
    which.add_argument("--last", action="store_true", help="last values in place of the best")
    which.add_argument(
        "--at-best", metavar="KEY", help="all values from the step where this one was best"
    )
    command.add_argument(
        "--mode", choices=("min", "max"), help="which is best for --at-best, if the runs do not say"
    )


def _plot_options(command: ArgumentParser) -> None:
    command.add_argument(
        "-o", "--output", type=_output, metavar="FILE", help="a .png, .svg or .pdf file to write"
    )
    _curve_options(command)


def _watch_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--interval",
        type=_at_least(0.01, float, "a number of seconds"),
        default=1.0,
        metavar="SECONDS",
        help="the time between looks (default: 1)",
    )
    command.add_argument(
        "--wait",
        type=_at_least(0, float, "a number of seconds"),
        default=math.inf,
        metavar="SECONDS",
        help="how long to wait for a resume or the next trial (default: until Ctrl-C)",
    )
    command.add_argument(
        "--lines", action="store_true", help="a line for each row, as in a file or pipe"
    )


def _report_options(command: ArgumentParser) -> None:
    command.add_argument(
        "-o",
        "--output",
        type=_output,
        required=True,
        metavar="FILE",
        help="the .html file to write",
    )
    _sort_option(command)
    command.add_argument("--title", help="the page's heading")
    _curve_options(command)
