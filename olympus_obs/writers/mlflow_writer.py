"""Sending rows to MLflow, which this process never has to import."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..masking import masked
from ..problems import require
from ..runs.rows import Row
from .mlflow_process import MLflowProcess
from .tracked import as_text, legal_name
from .writers import Writer

#: So many rows go together at most, if more keep coming.
_ROWS_AT_ONCE = 100


class MLflowWriter(Writer):
    """Sends rows to an MLflow run of its own. It needs the extra `mlflow`.

    What an outage or a kill kept from MLflow is sent later, from `metrics.jsonl`. Steps that a
    resume trains twice are there twice. The tag `olympus_obs.status` has the run's status, and a
    parameter that a resume changed is in the tag `changed.<name>`. A name that MLflow would refuse
    gets underscores and a short digest.

    MLflow's client draws from Python's global `random`, so it runs in a second process. That has
    your environment and installed plugins, but not what your script registers in code.

    Args:
        experiment: The experiment's name. A missing one is created. By default, the one that
            `mlflow.set_experiment` or the environment has chosen.
        tracking_uri: A server or a database. By default, `mlflow.get_tracking_uri()`.
        run_name: By default, the name of the run's folder.
        tags: Tags for the new run.
        run_id: The id of a run that you started, to write to instead. You end it.

    Example:
        writer = oo.MLflowWriter("digits", tracking_uri="sqlite:///mlflow.db")
        oo.Logger("runs/a", writers=[writer])
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        run_id: str | None = None,
    ) -> None:
        if importlib.util.find_spec("mlflow") is None:
            require("mlflow", "mlflow")
        for name, value, kind, meaning in [
            ("experiment", experiment, str, "a name"),
            ("tracking_uri", tracking_uri, str | os.PathLike, "a URI"),
            ("run_name", run_name, str, "a name"),
            ("tags", tags, Mapping, "a dict"),
            ("run_id", run_id, str, "a run's info.run_id"),
        ]:
            if value and not isinstance(value, kind):
                raise TypeError(f"MLflowWriter: {name} is {meaning}, not {value!r:.80}.")
        if run_id is not None and (experiment or run_name or tags):
            raise ValueError("MLflowWriter takes a run_id, or the options to start one, not both.")
        # Only a script that has imported MLflow can have chosen a URI through it.
        mlflow, chosen = sys.modules.get("mlflow"), os.environ.get
        uri = mlflow.get_tracking_uri() if mlflow else chosen("MLFLOW_TRACKING_URI")
        self._options = {
            "tracking_uri": tracking_uri or uri,
            "experiment": experiment or chosen("MLFLOW_EXPERIMENT_NAME") or "Default",
            # `mlflow.set_experiment` sets the id in the environment too.
            "experiment_id": None if experiment else chosen("MLFLOW_EXPERIMENT_ID"),
            "run_name": run_name,
            "tags": {
                legal_name(str(name)): as_text(value) for name, value in masked(tags or {}).items()
            },
            "run_id": run_id,
        }
        self._process: MLflowProcess | None = None
        #: False until MLflow has answered, and again after it has failed.
        self._connected = False
        # The import can take long on a cluster. Here it is not part of the wait at the run's end.
        MLflowProcess.take().release()

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        if self._connected:  # The last trial ended without closing its run.
            with suppress(Exception):
                self.close("stopped")
        self._directory, self._info = directory, info
        self._rows = kept_rows
        self._rewind_to: int | None = kept_rows
        self._held: list[Row] = []
        self._media_error: Exception | None = None
        self.flush()

    def write(self, row: Row) -> None:
        self._rows += 1
        if self._connected:
            self._held.append(row)
            if len(self._held) >= _ROWS_AT_ONCE:
                self.flush()

    def flush(self) -> None:
        connected, self._connected = self._connected, False
        held, self._held = self._held, []
        if self._process is None or not (connected or self._process.alive):
            self._process = MLflowProcess.take()
        if connected:
            media_error = self._process.call("send", held)
        else:
            self._process.call("move_to", os.getcwd(), dict(os.environ))
            self._process.call("connect", self._options, self._directory, self._info)
            if self._rewind_to is not None:
                self._process.call("rewind", self._rewind_to)
                self._rewind_to = None
            media_error = self._process.call("catch_up", self._rows)
        self._connected = True
        self._media_error = self._media_error or media_error

    def close(self, status: str) -> None:
        try:
            self.flush()
            assert self._process is not None
            self._process.call("end", status)
        finally:
            process, self._process, self._connected = self._process, None, False
            if process is not None:
                process.release()
        if self._media_error is not None:
            raise self._media_error
