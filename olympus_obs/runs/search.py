"""A folder of trials as a reader sees it, whether `sweep` or a `TrialTable` filled it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..masking import masked
from .folder import TRIAL_PREFIX, trial_name
from .info import flat_parameters
from .sweeps import SweepInfo, read_sweep
from .trials import FOLDER, read_trials


class TrialRecord(NamedTuple):
    """What the search wrote of a trial. It is there even if the trial logged nothing."""

    parameters: dict[str, Any]
    status: str
    best: float | None
    last: float | None
    began: float


@dataclass(frozen=True, eq=False)
class Search:
    #: The key whose best value is a trial's score, and "min" or "max". A grid may have neither.
    objective: str | None
    mode: str | None
    #: By the name of each trial's folder, in the order in which they began.
    trials: dict[str, TrialRecord]
    sweep: SweepInfo | None


def read_search(directory: Path) -> Search | None:
    """None for a folder in which no search has recorded a trial."""
    if not any((directory / FOLDER).glob(f"{TRIAL_PREFIX}*.????????.json")):
        return None
    try:
        rows = sorted(read_trials(directory), key=lambda row: row["began"])
        # Several tables may share a folder, each with its own monitor. The first one counts.
        rows = [row for row in rows if row["monitor"] == rows[0]["monitor"]]
        trials = {
            trial_name(row["uid"]): TrialRecord(
                flat_parameters(masked(row["parameters"] or {})),
                *(row[field] for field in TrialRecord._fields[1:]),
            )
            for row in rows
        }
        mode = next((row["mode"] for row in rows if row["mode"]), None)
    except (KeyError, TypeError) as error:
        raise ValueError(f"A file in {directory / FOLDER} is damaged ({error!r}).") from None
    return Search(rows[0]["monitor"] or None, mode, trials, read_sweep(directory))
