"""The commands that run a script."""

from __future__ import annotations

from argparse import REMAINDER, Namespace
from collections.abc import Callable

from ..runner.launch import Script
from .parsing import Commands, path


def run(options: Namespace) -> Callable[[], None]:
    return Script(options).run


def add_to(commands: Commands) -> None:
    command = commands.add(
        run,
        "run a training script unedited, log it, and find mistakes in its loop",
        ["train.py --lr 0.1", "--dir runs/a --no-health train.py"],
        usage="%(prog)s [--dir FOLDER] [--config FILE] [--no-health] SCRIPT [ITS ARGUMENTS]",
        allow_abbrev=False,
    )
    command.add_argument(
        "--dir",
        type=path,
        metavar="FOLDER",
        help="the run's folder (default: runs/<script>-<date>-<time>)",
    )
    command.add_argument(
        "--config", type=path, metavar="FILE", help="a YAML or JSON file with more observers"
    )
    command.add_argument("--no-health", action="store_true", help="do not look for mistakes")
    command.add_argument(
        "script", nargs=REMAINDER, metavar="SCRIPT", help="all that follows it is its own"
    )
