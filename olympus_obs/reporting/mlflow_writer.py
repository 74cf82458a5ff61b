"""Sending rows to MLflow."""

from __future__ import annotations

import hashlib
import os
import random
import re
import sys
import time
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ..problems import require
from ..runs.info import flat_parameters
from ..runs.rows import ROWS_FILE, Row, iter_rows
from .tracked import as_text, encodable, numbers_and_texts
from .writers import Writer

_ID_TAG = "olympus_obs.id"
#: How many of the log's rows MLflow has been given.
_ROWS_TAG = "olympus_obs.rows"
_STATUS_TAG = "olympus_obs.status"
#: A request holds 1000 items at most, and up to 100 of them are tags.
_BATCH = 900
#: MLflow allows 250, and a changed parameter's name gains a prefix.
_MAX_NAME = 240
#: These draw from the global `random`: to sample telemetry, and to spread their retries.
_DRAWING_MODULES = (
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.telemetry.client",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "urllib3.util.retry",
)


class MLflowWriter(Writer):
    """Keeps an MLflow run in `experiment`, through a client that leaves the active run alone.

    Given `run_id`, a run that the caller started, it writes there instead and never ends it.
    What an outage or a kill kept from MLflow is sent later, from `metrics.jsonl`.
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
        mlflow = require("mlflow", "mlflow")
        if run_id is not None and (experiment or run_name or tags):
            raise ValueError("MLflowWriter takes a run_id, or the options to start one, not both.")
        self._uri = tracking_uri or mlflow.get_tracking_uri()
        # `mlflow.set_experiment` sets the id in the environment too.
        self._experiment_id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        self._run_name, self._given = run_name, run_id
        self._run_tags = {_legal(name): as_text(value) for name, value in (tags or {}).items()}

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        self._log, self._info = directory / ROWS_FILE, info
        self._rows = self._sent = kept_rows
        #: None until MLflow has answered, and again after it has failed.
        self._run_id: str | None = None
        self.flush()

    def write(self, row: Row) -> None:
        self._rows += 1
        if self._run_id is not None:
            self._hold(row, self._rows)

    def flush(self) -> None:
        if self._run_id is None:
            self._connect()
        self._send(self._rows)

    def close(self, status: str) -> None:
        self.flush()
        self._client.set_tag(self._run_id, _STATUS_TAG, status, synchronous=True)
        if self._given is None:
            ending = "FAILED" if status == "failed" else "FINISHED"
            self._client.set_terminated(self._run_id, ending)

    def _connect(self) -> None:
        _spare_global_random()
        self._client = require("mlflow", "mlflow").MlflowClient(self._uri)
        _spare_global_random()  # The client has only now imported its store.
        run = self._own_run() if self._given is None else self._client.get_run(self._given)
        self._log_parameters(run)
        self._metrics: list[Any] = []
        self._texts: dict[str, str] = {}
        # A killed process may have sent rows that were wound back since.
        start = min(self._sent, int(run.data.tags.get(_ROWS_TAG, 0)))
        self._run_id = run.info.run_id
        if start < self._rows:
            for number, row in islice(enumerate(iter_rows(self._log), 1), start, self._rows):
                self._hold(row, number)

    def _own_run(self) -> Any:
        experiment, identity = self._experiment_id or self._named_experiment(), self._info["id"]
        for run in self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'"):
            self._client.update_run(run.info.run_id, "RUNNING")
            return run
        # Without a name, MLflow would draw one from the global `random`.
        name = encodable(self._run_name or self._info["name"] or identity)[:_MAX_NAME]
        tags = {**self._run_tags, _ID_TAG: identity}
        return self._client.create_run(experiment, tags=tags, run_name=name)

    def _named_experiment(self) -> Any:
        if self._client.get_experiment_by_name(self._experiment) is None:
            try:
                return self._client.create_experiment(self._experiment)
            except require("mlflow", "mlflow").MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Jobs of a sweep start together.
                    raise
        return self._client.get_experiment_by_name(self._experiment).experiment_id

    def _log_parameters(self, run: Any) -> None:
        """MLflow refuses to change a parameter, so a resume's new value becomes a tag."""
        entities = require("mlflow.entities", "mlflow")
        new, changed = [], []
        for key, value in flat_parameters(self._info["parameters"]).items():
            name, text = _legal(key), as_text(str(value))
            if name not in run.data.params:
                new.append(entities.Param(name, text))
            elif text != run.data.params[name] or f"changed.{name}" in run.data.tags:
                changed.append(entities.RunTag(f"changed.{name}", text))
        self._client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)

    def _hold(self, row: Row, number: int) -> None:
        metric = require("mlflow.entities", "mlflow").Metric
        numbers, texts = numbers_and_texts(row)
        now, step = int(time.time() * 1000), row["global_step"]
        self._metrics += [metric(_legal(name), value, now, step) for name, value in numbers.items()]
        self._texts |= {_legal(name): text for name, text in texts.items()}
        if len(self._metrics) >= _BATCH:
            self._send(number)

    def _send(self, rows: int) -> None:
        tag = require("mlflow.entities", "mlflow").RunTag
        tags = [tag(name, text) for name, text in {**self._texts, _ROWS_TAG: str(rows)}.items()]
        metrics, self._metrics, self._texts = self._metrics, [], {}
        run_id, self._run_id = self._run_id, None
        # The client splits a long batch, tags first. The count must not arrive before its rows.
        self._client.log_batch(run_id, metrics[:-_BATCH], synchronous=True)
        self._client.log_batch(run_id, metrics[-_BATCH:], tags=tags, synchronous=True)
        self._run_id, self._sent = run_id, rows


def _legal(name: str) -> str:
    """MLflow's names are normal paths of few characters. A digest keeps mended ones distinct."""
    parts = re.sub(r"[^\w. /-]", "_", name).split("/")
    mended = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    if mended == name and len(name) <= _MAX_NAME:
        return name
    return f"{mended[: _MAX_NAME - 7]}_{hashlib.sha256(encodable(name).encode()).hexdigest()[:6]}"


def _spare_global_random() -> None:
    """Gives MLflow a generator of its own. Restoring a state cannot work beside a running loop."""
    for name in _DRAWING_MODULES:
        if getattr(module := sys.modules.get(name), "random", None) is random:
            vars(module)["random"] = random.Random()
