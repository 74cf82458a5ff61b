"""The commands that run a script."""

from __future__ import annotations

from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from ..runner.options import RunOptions
from .parsing import Commands, path


def run(options: Namespace) -> Callable[[], object]:
    from ..runner.launch import Launch

    given = RunOptions(
        script_command(options), options.dir, dict(options.set), dict(options.scalar)
    )
    given.config, given.health, given.strict = options.config, not options.no_health, options.strict
    return Launch(given).run


def rerun(options: Namespace) -> Callable[[], object]:
    from ..runner.rerun import Rerun

    return Rerun(options.run, options.dir, dict(options.set)).run


def script_command(options: Namespace) -> list[str]:
    """What would follow `python`."""
    words: list[str] = options.script[options.script[:1] == ["--"] :]
    if not words:
        raise ValueError("This needs a script, as in: olympus-obs run train.py --lr 0.1")
    return ["-m"] * options.module + words


def assignment(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or not has_value:
        raise ArgumentTypeError("it needs a name, then '=', then a value")
    return name, value


def _add_assignments(command: ArgumentParser, flag: str, metavar: str, about: str) -> None:
    command.add_argument(
        flag, type=assignment, action="append", default=[], metavar=metavar, help=about
    )


def add_script_options(command: ArgumentParser) -> None:
    """The script, and the options that say how to run it."""
    about = "change an argparse argument, a Hydra value or a constant of the script"
    _add_assignments(command, "--set", "NAME=VALUE", about)
    about = "log as script_NAME the number that the regex's group finds in a printed line"
    _add_assignments(command, "--scalar", "NAME=REGEX", about)
    command.add_argument(
        "--config", type=path, metavar="FILE", help="a YAML or JSON file with more observers"
    )
    command.add_argument("--no-health", action="store_true", help="do not look for mistakes")
    command.add_argument(
        "-m", dest="module", action="store_true", help="SCRIPT is a module, as for python -m"
    )
    command.add_argument(
        "script", nargs=REMAINDER, metavar="SCRIPT", help="all that follows it is its own"
    )


def add_to(commands: Commands) -> None:
    command = commands.add(
        run,
        "run a training script unedited, log it, and find mistakes in its loop",
        ["train.py --lr 0.1", "--dir runs/a --set lr=0.01 train.py", "--strict -m tool.train"],
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ITS ARGUMENTS]",
        allow_abbrev=False,
    )
    command.add_argument(
        "--dir",
        type=path,
        metavar="FOLDER",
        help="the run's folder (default: runs/<script>-<date>-<time>)",
    )
    command.add_argument(
        "--strict", action="store_true", help="after the script, exit with 3 if there was a finding"
    )
    add_script_options(command)
    command = commands.add(
        rerun,
        "run a stored run again, and say whether its results repeat; this is the only command that "
        "runs stored code, so use it only on runs that you trust",
        ["runs/a", "runs/a --dir runs/b --set lr=0.01"],
    )
    command.add_argument("run", type=path, metavar="RUN", help="the stored run's folder")
    command.add_argument(
        "--dir", type=path, metavar="FOLDER", help="the new run's folder (default: one beside RUN)"
    )
    about = "give a masked secret again, or change a parameter; then the logs are not compared"
    _add_assignments(command, "--set", "NAME=VALUE", about)
