"""The command that runs a script many times."""

from __future__ import annotations

import hashlib
import os
from argparse import Namespace
from pathlib import Path

from ..runner.changes import no_such_parameter
from ..runner.script_values import scalar_patterns
from ..sweep.plan import Plan, job_environments
from ..sweep.space import Space, stored_name
from .parsing import Commands, at_least, path
from .run import add_script_options, script_command


def sweep(options: Namespace) -> int:
    if os.name != "posix":
        raise ValueError("sweep needs Linux or macOS. On Windows, run it under WSL.")
    from ..sweep.scheduler import Sweep

    space = Space(options.vary)
    script = script_command(options)
    name = script[1] if options.module else Path(script[0]).stem
    mode = (
        "min" if options.minimize is not None else "max" if options.maximize is not None else None
    )
    plan = Plan(
        options.dir or Path("runs", f"{name}-sweep"),
        space,
        [*_run_options(options, space), *script],
        trials=options.trials,
        objective=options.maximize if mode == "max" else options.minimize,
        mode=mode,
        prune=options.prune,
        seed=options.seed,
        source=_checksum(script),
    )
    if not options.module:
        _check_names(Path(script[0]), [*space.dimensions, *dict(options.set)])
    return Sweep(plan, job_environments(options.jobs, options.devices)).run()


def _run_options(options: Namespace, space: Space) -> list[str]:
    """Those that every trial's `run` gets, as far as they can be checked without the script."""
    words = ["--no-health"] * options.no_health
    for name, text in options.set:
        if stored_name(name) in space.dimensions:
            raise ValueError(f"{name} has both --set and --vary. Leave one out.")
        words += ["--set", f"{name}={text}"]
    scalar_patterns(dict(options.scalar))
    for name, pattern in options.scalar:
        words += ["--scalar", f"{name}={pattern}"]
    if options.config is not None:
        options.config.open().close()
        words += ["--config", str(options.config)]
    return words


def _check_names(script: Path, names: list[str]) -> None:
    """Where the script's text cannot tell, its first trial does."""
    from ..sweep.names import settable_names

    if (found := settable_names(script)) is None:
        return
    known = sorted(set(map(stored_name, found)))
    if unknown := [name for name in names if stored_name(name) not in known]:
        raise ValueError(f"--vary or {no_such_parameter(unknown, known)}")


def _checksum(script: list[str]) -> str | None:
    """A module outside the working directory has none: only running its packages finds it."""
    file = Path(script[0])
    if script[0] == "-m":
        place = script[1].replace(".", os.sep)
        file = Path(place, "__main__.py") if os.path.isdir(place) else Path(f"{place}.py")
        if not file.exists():
            return None
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def add_to(commands: Commands) -> None:
    command = commands.add(
        sweep,
        "run a script unedited for a grid or a search of values; the same command again goes on",
        [
            "--vary lr=0.1,0.01 --vary seed=0,1,2 train.py",
            "--maximize validation_accuracy --trials 20 --prune --vary lr=1e-4..0.1:log train.py",
            "--vary hidden=32,64 --devices 0,1 train.py --out {dir}",
        ],
        usage="%(prog)s --vary NAME=SPEC ... [OPTIONS] (SCRIPT | -m MODULE) [ITS ARGUMENTS]",
        allow_abbrev=False,
    )
    count = at_least(1, int, "a whole number")
    command.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="NAME=SPEC",
        help="a name that --set takes, with a list a,b,c, a range a..b (of integers if both are) "
        "or a range a..b:log; lists alone make a grid of at most 10,000 trials",
    )
    command.add_argument(
        "--dir",
        type=path,
        metavar="FOLDER",
        help="the sweep's folder, which several machines may share (default: runs/<script>-sweep); "
        "{dir} in the script's arguments becomes a trial's folder inside it",
    )
    objective = command.add_mutually_exclusive_group()
    objective.add_argument("--minimize", metavar="KEY", help="score a trial by its lowest KEY")
    objective.add_argument("--maximize", metavar="KEY", help="score a trial by its highest KEY")
    command.add_argument(
        "--trials",
        type=count,
        metavar="N",
        help="let Optuna choose N trials in all (default with a range: 20)",
    )
    command.add_argument(
        "--seed",
        type=at_least(0, int, "a whole number"),
        default=0,
        metavar="N",
        help="the seed of Optuna's choices, not of the script (default: 0)",
    )
    command.add_argument(
        "--prune",
        action="store_true",
        help="once 3 trials are complete, end those that fall behind their median",
    )
    command.add_argument(
        "--jobs",
        type=count,
        metavar="N",
        help="trials at a time, which share the cores unless OMP_NUM_THREADS is set "
        "(default: one for each device, or 1)",
    )
    command.add_argument("--devices", metavar="0,1", help="GPUs, of which each trial gets one")
    add_script_options(command)
