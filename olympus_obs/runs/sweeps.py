"""`sweep.json`: what the sweep in a folder varies, and what it looks for."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .durable import replacing
from .info import checked_version

SWEEP_FILE = "sweep.json"
VERSION = 1


@dataclass(frozen=True)
class Dimension:
    """What one parameter may be: one of `values`, or else a number from `low` to `high`.

    The range is of integers if its ends are. With `log`, it is sampled by its logarithm.
    """

    values: list[Any] | None = None
    low: float = 0
    high: float = 0
    log: bool = False

    def __str__(self) -> str:
        if self.values is not None:
            return ",".join(map(str, self.values))
        return f"{self.low}..{self.high}" + ":log" * self.log


@dataclass(frozen=True)
class SweepInfo:
    """Each trial is a run in `trial-<n>/`, and a row as `read_trials` gives it."""

    #: The script and its arguments, with secrets masked.
    command: list[str]
    space: dict[str, Dimension]
    #: "grid" or "search".
    method: str
    #: How many trials there are to be.
    trials: int
    #: The key whose best value is a trial's score, and "min" or "max". A grid needs neither.
    objective: str | None = None
    mode: str | None = None
    #: A search's seed, and a checksum of the script's text.
    seed: int | None = None
    source: str | None = None
    #: Each parameter's share in the differences between scores, once the sweep has ended.
    importances: dict[str, float] = field(default_factory=dict)


def write_sweep(directory: Path, info: SweepInfo) -> None:
    with replacing(directory / SWEEP_FILE) as file:
        file.write(json.dumps({"version": VERSION, **asdict(info)}, indent=2).encode() + b"\n")


def read_sweep(directory: Path) -> SweepInfo | None:
    """None for a folder that `olympus-obs sweep` did not make."""
    path = directory / SWEEP_FILE
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    checked_version(path, stored, VERSION)
    try:
        space = {name: Dimension(**each) for name, each in stored["space"].items()}
        importances = {name: float(share) for name, share in stored["importances"].items()}
        rest = {key: stored[key] for key in ("command", "method", "trials", "objective", "mode")}
        rest |= {key: stored.get(key) for key in ("seed", "source")}
        return SweepInfo(space=space, importances=importances, **rest)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from None
