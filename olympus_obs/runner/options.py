"""What `olympus-obs run` was asked to do."""

from __future__ import annotations

import os
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# Where torchrun, srun and the two kinds of mpirun put a process's rank and the number of ranks.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}


@dataclass
class RunOptions:
    #: What would follow `python`.
    command: list[str]
    folder: Path | None = None
    #: The texts of `--set` and `--scalar`, by name.
    changes: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, str] = field(default_factory=dict)
    config: Path | None = None
    health: bool = True
    strict: bool = False
    #: For a rerun: by module, where its file was and the file that is run in its place.
    stored: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: More fields for `run.json`.
    annotations: dict[str, Any] = field(default_factory=dict)


class LaunchedRank(NamedTuple):
    """A process's place among those that run one command."""

    rank: int = 0
    #: How many a launcher such as torchrun started.
    launched: int = 1
    are_spawned: bool = False


def launched_ranks() -> LaunchedRank:
    """It is read before the script starts, which may set these variables for ranks of its own."""
    for names in _LAUNCHERS.items():
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return LaunchedRank(int(rank), int(size))
    return LaunchedRank()


def default_folder(name: str, parent: Path = Path("runs")) -> Path:
    folder = parent / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    return folder.with_name(f"{folder.name}-{os.getpid()}") if folder.exists() else folder


def checked_folder(folder: Path) -> Path:
    if "://" in str(folder) or ":/" in str(folder)[2:]:
        raise ValueError(f"--dir needs a local folder, not {folder}.")
    folder = folder.absolute()  # The script may change the working directory.
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}: {error.strerror}. Choose a --dir.") from None
    return folder
