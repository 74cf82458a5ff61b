"""Sending rows to Weights & Biases."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..problems import require
from ..registry import suggestion
from ..runs.durable import replacing
from ..runs.folder import own_file
from ..runs.rows import KINDS, ROWS_FILE, Row, iter_rows
from ..signatures import signature
from .tracked import encodable, media_files, media_name, numbers_and_texts, read_histogram
from .writers import Writer


class WandbWriter(Writer):
    """Sends rows to a W&B run of its own, and leaves `wandb.run` alone. Needs the extra `wandb`.

    A resume goes on in the same W&B run, and first sends the rows that a killed process had not.
    Steps that were trained twice are there twice, and the later has the higher `_step`. With
    `WANDB_MODE=offline` each resume leaves one more folder; sync them oldest first. A failed run
    gets exit code 1. Start any run of your own before training, since a plain `wandb.init()`
    returns the writer's run while that is going.

    Args:
        project: The W&B project. By default, W&B chooses it.
        run: A run that you started, to write to instead. You finish it.
        **options: For `wandb.init`, such as `entity`, `group` or `tags`. The writer sets `id`,
            `resume` and `reinit` itself.

    Example:
        oo.Logger("runs/a", writers=[oo.WandbWriter("digits", group="wide")])
    """

    def __init__(self, project: str | None = None, *, run: Any = None, **options: Any) -> None:
        known = signature(require("wandb", "wandb").init).parameters
        for name in options:
            if name not in known:
                raise TypeError(
                    f"WandbWriter: {name!r} is not an option of wandb.init(). "
                    f"{suggestion(name, known)}"
                )
            if name in ("id", "resume", "reinit"):
                raise ValueError(
                    f"WandbWriter sets {name!r} itself, so that a resume finds its run. "
                    "To choose it, pass run=wandb.init(...)."
                )
        if not isinstance(project, str | None):
            raise TypeError(
                f"WandbWriter: project is a name, not {project!r}. Pass a run of yours as run=."
            )
        if run is not None and not hasattr(run, "define_metric"):
            raise TypeError(f"WandbWriter: run is what wandb.init() returns, not {run!r}.")
        if run is not None and (project is not None or options):
            raise ValueError("WandbWriter takes a run, or the options to start one, not both.")
        self._given = run
        self._options = {"project": project, **options}
        self._run: Any = None

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        if self._run is not None:  # The last trial ended without closing its run.
            self.close("stopped")
        self._directory, self._run, self._id = directory, self._given, info["id"]
        # W&B cannot say how many rows it has while it is offline, so the count is kept here.
        self._count, self._rows = directory / ".wandb-rows", kept_rows
        with suppress(OSError, ValueError):
            run_id, sent = self._count.read_text().split()
            self._rows = min(kept_rows, int(sent)) if run_id == self._id else kept_rows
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
        if self._rows < kept_rows:
            for row in islice(iter_rows(own_file(directory, ROWS_FILE)), self._rows, kept_rows):
                self.write(row)
        self.flush()

    def write(self, row: Row) -> None:
        self._rows += 1
        numbers, texts = numbers_and_texts(row)
        values: dict[str, Any] = {"global_step": row["global_step"], **numbers, **texts}
        for name, kind, path in media_files(row, self._directory):
            values |= _media_values(name, kind, path)
        self._run.log(values)

    def flush(self) -> None:
        with suppress(OSError), replacing(self._count, sync=False) as file:
            file.write(f"{self._id} {self._rows}".encode())

    def close(self, status: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            self.flush()
        if run is not None and run is not self._given:
            run.finish(exit_code=int(status == "failed"))


def _media_values(name: str, kind: str, path: Path) -> dict[str, Any]:
    wandb = require("wandb", "wandb")
    if kind == "image":
        return {media_name(name): wandb.Image(str(path))}
    if kind == "text":  # W&B shows a plain string only for the last step.
        page = html.escape(path.read_text("utf-8", "replace"))
        return {media_name(name): wandb.Html(f'<pre style="white-space: pre-wrap">{page}</pre>')}
    if kind != "histogram":
        return {name: encodable(path.name)}
    edges, counts, not_finite = read_histogram(path)
    joined = math.ceil(len(counts) / wandb.Histogram.MAX_LENGTH)  # It refuses more bins.
    counts = [sum(counts[first : first + joined]) for first in range(0, len(counts), joined)]
    histogram = wandb.Histogram(np_histogram=(counts, [*edges[:-1:joined], edges[-1]]))
    return {name: histogram} | ({f"{name}/not_finite": not_finite} if not_finite else {})
