"""The command that runs a script many times."""

from __future__ import annotations

import hashlib
import os
from argparse import REMAINDER, Namespace
from pathlib import Path

from .parsing import Commands, at_least, path


def sweep(options: Namespace) -> int:
    if os.name != "posix":
        raise ValueError("sweep needs Linux or macOS. On Windows, run it under WSL.")
    from ..sweep.plan import Plan, job_environments
    from ..sweep.scheduler import Sweep
    from ..sweep.space import Space

    space = Space(options.vary)
    script = options.script[options.script[:1] == ["--"] :]
    if not script:
        raise ValueError("sweep needs a script, as in: olympus-obs sweep --vary lr=0.1,1 train.py")
    mode = (
        "min" if options.minimize is not None else "max" if options.maximize is not None else None
    )
    plan = Plan(
        options.dir or Path("runs", f"{Path(script[0]).stem}-sweep"),
        space,
        script,
        trials=options.trials,
        objective=options.maximize if mode == "max" else options.minimize,
        mode=mode,
        prune=options.prune,
        seed=options.seed,
        source=hashlib.sha256(Path(script[0]).read_bytes()).hexdigest(),
    )
    return Sweep(plan, job_environments(options.jobs, options.devices)).run()


def add_to(commands: Commands) -> None:
    command = commands.add(
        sweep,
        "run a script unedited for a grid or a search of values; the same command again goes on",
        [
            "--vary lr=0.1,0.01 --vary seed=0,1,2 train.py",
            "--maximize validation_accuracy --trials 20 --prune --vary lr=1e-4..0.1:log train.py",
            "--vary hidden=32,64 --devices 0,1 train.py --out {dir}",
        ],
        usage="%(prog)s --vary NAME=SPEC ... [OPTIONS] SCRIPT [ITS ARGUMENTS]",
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
        help="the sweep's folder, which several machines may share (default: runs/<script>-sweep)",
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
    command.add_argument(
        "script",
        nargs=REMAINDER,
        metavar="SCRIPT",
        help="all that follows it is its own; {dir} becomes the trial's folder",
    )
