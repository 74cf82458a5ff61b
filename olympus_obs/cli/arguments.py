"""The grammar and the help of the commands that read runs."""

from __future__ import annotations

import functools
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from ..runs.columns import AXES
from ..views import commands
from ..views.console import DATA_FORMATS
from ..views.markup import text_formats
from .parsing import Commands, at_least, path

EXAMPLES = {
    "show": ["runs/a", "runs/a --table epochs --format markdown", "runs/a --format json"],
    "compare": [
        "runs --sort validation_loss",
        "runs --over seed --at-best validation_loss --format latex",
    ],
    "diff": ["runs/a runs/b"],
    "plot": ["runs/a", "runs --over seed --keys loss --x samples --log-y --output curves.png"],
    "watch": ["runs/a", "runs/a --keys loss validation_loss --lines"],
    "report": [
        "runs --output report.html",
        "runs --over seed --at-best validation_loss --output report.html",
    ],
}
_WHERE = "a run's folder, or a folder with runs or trials at any depth"
_FOLDERS: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": _WHERE},
    "runs": {"metavar": "RUN", "help": _WHERE, "nargs": "+"},
    "a": {"metavar": "A", "help": "a run's folder"},
    "b": {"metavar": "B", "help": "the folder of the run to compare it with"},
}


def add_to(program: Commands) -> None:
    def add(function: Callable[..., None], about: str, *folders: str) -> ArgumentParser:
        """Each option goes to `function` under its own name."""

        @functools.wraps(function)
        def action(options: Namespace) -> None:
            function(**{name: value for name, value in vars(options).items() if name != "action"})

        command = program.add(action, about, EXAMPLES[function.__name__])
        for name in folders:
            command.add_argument(name, **_FOLDERS[name])
        command.add_argument(
            "--keys", nargs="+", action="extend", metavar="KEY", help="the values to show"
        )
        return command

    _show_options(add(commands.show, "how a run went, with its parameters and epochs", "run"))
    _compare_options(
        add(commands.compare, "runs side by side, with the parameters that differ", "runs")
    )
    add(commands.diff, "what differs in two runs: parameters, packages, source, results", "a", "b")
    _plot_options(add(commands.plot, "curves in the terminal, or as a picture", "runs"))
    _watch_options(add(commands.watch, "follow a live job, through a resume too", "run"))
    _report_options(add(commands.report, "one HTML page that opens offline", "runs"))


def _format_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--format",
        dest="form",
        choices=sorted({*text_formats(), *DATA_FORMATS}),
        metavar="FORMAT",
        help="csv, tsv, json, markdown, or any of tabulate's: latex, html, rst, grid, ...",
    )


def _best_options(command: ArgumentParser, *, or_last: bool = False) -> None:
    which = command.add_mutually_exclusive_group()
    if or_last:
        which.add_argument("--last", action="store_true", help="last values in place of the best")
    which.add_argument(
        "--at-best",
        metavar="KEY",
        help="the values of the step where this one was best, and those measured only once",
    )
    command.add_argument(
        "--mode", choices=("min", "max"), help="which is best for --at-best, if the runs do not say"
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
        type=at_least(1, int, "a whole number of points"),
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
        type=at_least(0, int, "a whole number"),
        metavar="N",
        help=f"the last N epochs; 0 for all (default: {commands.TABLE_ROWS}; below the report in a "
        f"terminal: {commands.SCREEN_ROWS}; csv, tsv, json: all)",
    )


def _compare_options(command: ArgumentParser) -> None:
    _format_option(command)
    _sort_option(command)
    command.add_argument("--reverse", action="store_true", help="the opposite order")
    _over_option(command)
    _best_options(command, or_last=True)


def _plot_options(command: ArgumentParser) -> None:
    command.add_argument(
        "-o", "--output", type=path, metavar="FILE", help="a .png, .svg or .pdf file to write"
    )
    _curve_options(command)


def _watch_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--interval",
        type=at_least(0.01, float, "a number of seconds"),
        default=1.0,
        metavar="SECONDS",
        help="the time between looks (default: 1)",
    )
    command.add_argument(
        "--wait",
        type=at_least(0, float, "a number of seconds"),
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
        type=path,
        required=True,
        metavar="FILE",
        help="the .html file to write",
    )
    _sort_option(command)
    _best_options(command)
    command.add_argument("--title", help="the page's heading")
    _curve_options(command)
