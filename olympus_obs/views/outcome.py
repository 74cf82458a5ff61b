"""How a run went, whether that comes from a live list or from the run's folder."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..runs.history import Reading


@dataclass(frozen=True)
class Outcome:
    """What the final report is made from.

    `measured` names the values that came from a validation or `publish`. `annotations` may hold
    `findings`, `resumes`, `folder` and `best_checkpoint`, as `run.json` does.
    """

    status: str
    values: Mapping[str, Any]
    best: Mapping[str, Reading] = field(default_factory=dict)
    modes: Mapping[str, str] = field(default_factory=dict)
    measured: Collection[str] = ()
    name: str | None = None
    stop_reason: str | None = None
    started: str | None = None
    #: The finished epochs. `in_epoch` says whether the next has begun.
    epoch: int = 0
    in_epoch: bool = False
    global_step: int = 0
    samples: float = 0
    tokens: float = 0
    seconds: float | None = None
    annotations: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.status.startswith("running")
