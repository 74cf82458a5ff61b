"""What a sweep's command line asks for, checked before any trial starts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..masking import masked
from ..runs.sweeps import SweepInfo
from .space import Space

MAX_TRIALS = 10_000
DEFAULT_TRIALS = 20
FOLDER_FIELD = "{dir}"


@dataclass(frozen=True)
class Plan:
    """`run` is what follows `olympus-obs run` in every trial: its options, and the script's."""

    directory: Path
    space: Space
    run: Sequence[str]
    trials: int | None = None
    objective: str | None = None
    mode: str | None = None
    prune: bool = False
    seed: int = 0
    #: A checksum of the script's text.
    source: str | None = None

    def __post_init__(self) -> None:
        if self.size > MAX_TRIALS:
            what = "The grid has" if self.is_grid else "--trials asks for"
            advice = " Shorten a list, or let --trials N choose among them." * self.is_grid
            raise ValueError(f"{what} {self.size:,} trials. The limit is {MAX_TRIALS:,}.{advice}")
        if self.objective == "":
            raise ValueError(f"--{self.mode}imize needs the name of a value, such as loss.")
        if self.objective is None and (self.prune or not self.is_grid):
            what = "--prune" if self.prune else "A search, with a range or --trials,"
            raise ValueError(f"{what} needs --minimize KEY or --maximize KEY.")

    @property
    def is_grid(self) -> bool:
        return self.trials is None and self.space.grid_size is not None

    @property
    def size(self) -> int:
        return self.trials or self.space.grid_size or DEFAULT_TRIALS

    @property
    def names_the_folder(self) -> bool:
        """Whether the script is given its trial's folder, and so may write there at once."""
        return any(FOLDER_FIELD in word for word in self.run)

    def info(self) -> SweepInfo:
        return SweepInfo(
            command=masked(list(self.run)),
            space=self.space.dimensions,
            method="grid" if self.is_grid else "search",
            trials=self.size,
            objective=self.objective,
            mode=self.mode,
            seed=None if self.is_grid else self.seed,
            source=self.source,
        )

    def arguments(self, values: Mapping[str, Any], folder: Path | None) -> list[str]:
        """What `olympus-obs` is given to run the script with `values`, into `folder`."""
        settings = [word for each in self.space.settings(values) for word in ("--set", each)]
        words = [*settings, *self.run]
        if folder is None:
            return ["run", *words]
        return ["run", "--dir", str(folder), *(w.replace(FOLDER_FIELD, str(folder)) for w in words)]


def job_environments(jobs: int | None, devices: str | None) -> list[dict[str, str]]:
    """The environment of each trial that runs at one time: its threads, and its device.

    A number of threads that the user has set stays. Where `CUDA_VISIBLE_DEVICES` is set, as by
    SLURM, the devices are among those: 0 is the first of them, as it is to torch.
    """
    named = [] if devices is None else _visible([name.strip() for name in devices.split(",")])
    jobs = jobs or len(named) or 1
    if named and jobs > len(named):
        raise ValueError(f"--jobs {jobs} needs {jobs} devices, and --devices names {len(named)}.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = {"OMP_NUM_THREADS": str(max(1, (cores or 1) // jobs))} if jobs > 1 else {}
    own = [{"CUDA_VISIBLE_DEVICES": name} for name in named[:jobs]] or [{}] * jobs
    return [threads | dict(os.environ) | each for each in own]


def _visible(names: list[str]) -> list[str]:
    given = ",".join(names)
    names = [name.removeprefix("cuda:") for name in names]
    is_device = (name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names)
    if not all(is_device) or len(set(names)) < len(names):
        raise ValueError(f"--devices {given}: name each GPU once by its number, as in 0,1.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if visible and all(name.isdecimal() and int(name) < len(visible) for name in names):
        return [visible[int(name)] for name in names]
    if visible and not set(names) <= set(visible):
        raise ValueError(f"--devices {given}: CUDA_VISIBLE_DEVICES has only {','.join(visible)}.")
    return names
