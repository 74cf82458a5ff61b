"""Sending rows to Weights & Biases."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..problems import require
from ..runs.rows import KINDS, Row
from .tracked import numbers_and_texts
from .writers import Writer


class WandbWriter(Writer):
    """Starts a W&B run beside any other, with `project` and `options` as for `wandb.init`.

    Given `run`, one that the caller started, it writes there instead and never finishes it.
    """

    def __init__(self, project: str | None = None, *, run: Any = None, **options: Any) -> None:
        known = inspect.signature(require("wandb", "wandb").init).parameters
        for name in options:
            if name not in known:
                raise TypeError(f"WandbWriter: {name!r} is not an option of wandb.init().")
            if name in ("id", "resume", "reinit"):
                raise ValueError(
                    f"WandbWriter sets {name!r} itself, so that a resume finds its run. "
                    "To choose it, pass run=wandb.init(...)."
                )
        if run is not None and (project is not None or options):
            raise ValueError("WandbWriter takes a run, or the options to start one, not both.")
        self._given = run
        self._options = {"project": project, **options}
        self._run: Any = None

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        self._run = self._given
        if self._run is None:
            options = {"name": info["name"], **self._options}
            # "create_new" leaves `wandb.run`, and any run that the user has going, as they are.
            self._run = require("wandb", "wandb").init(
                id=info["id"], resume="allow", reinit="create_new", **options
            )
        self._run.config.update(info["parameters"], allow_val_change=True)
        # W&B drops a row whose own step is behind, as after a resume. An axis of ours may repeat.
        for kind in KINDS:
            self._run.define_metric(f"{kind}/*", step_metric="global_step")

    def write(self, row: Row) -> None:
        numbers, texts = numbers_and_texts(row)
        self._run.log({"global_step": row["global_step"], **numbers, **texts})

    def close(self, status: str) -> None:
        run, self._run = self._run, None
        if run is not None and run is not self._given:
            run.finish(exit_code=int(status == "failed"))
