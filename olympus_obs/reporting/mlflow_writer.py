"""Sending rows to MLflow."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..problems import require
from ..runs.info import flat_parameters
from ..runs.media import MEDIA_FOLDER
from ..runs.rows import ROWS_FILE, Row, iter_rows
from .mlflow_process import RemoteClient
from .tracked import (
    MAX_NAME,
    as_text,
    encodable,
    legal_name,
    media_files,
    media_name,
    numbers_and_texts,
    read_histogram,
)
from .writers import Writer

_ID_TAG = "olympus_obs.id"
#: How many of the log's rows MLflow has been given.
_ROWS_TAG = "olympus_obs.rows"
_STATUS_TAG = "olympus_obs.status"
#: A request holds 1000 items at most, and up to 100 of them are tags.
_BATCH = 900


class MLflowWriter(Writer):
    """Sends rows to an MLflow run of its own. It needs the extra `mlflow`.

    What an outage or a kill kept from MLflow is sent later, from `metrics.jsonl`.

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
        mlflow = require("mlflow", "mlflow")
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
        self._uri = tracking_uri or mlflow.get_tracking_uri()
        # `mlflow.set_experiment` sets the id in the environment too.
        self._experiment_id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        self._run_name, self._given = run_name, run_id
        self._run_tags = {legal_name(str(k)): as_text(value) for k, value in (tags or {}).items()}
        self._client = RemoteClient()
        self._run_id: str | None = None
        self._media_error: Exception | None = None

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        if self._run_id is not None:  # The last trial ended without closing its run.
            with suppress(Exception):
                self.close("stopped")
        self._directory, self._info = directory, info
        self._rows = self._sent = kept_rows
        # The run's id is None until MLflow has answered, and again after it has failed.
        self._run_id = self._media_error = None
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
        try:
            self.flush()
            self._client.set_tag(self._run_id, _STATUS_TAG, status, synchronous=True)
            if self._given is None:
                ending = "FAILED" if status == "failed" else "FINISHED"
                self._client.set_terminated(self._run_id, ending)
        finally:
            self._run_id = None
            self._client.release()
        if self._media_error is not None:
            raise self._media_error

    def _connect(self) -> None:
        self._client.connect(self._uri)
        run = self._own_run() if self._given is None else self._client.get_run(self._given)
        self._log_parameters(run)
        self._metrics: list[Any] = []
        self._texts: dict[str, str] = {}
        self._media: list[tuple[str, str, Path, int]] = []
        # A killed process may have sent rows that were wound back since.
        start = min(self._sent, int(run.data.tags.get(_ROWS_TAG, 0)))
        self._run_id = run.info.run_id
        if start < self._rows:
            rows = iter_rows(self._directory / ROWS_FILE)
            for number, row in islice(enumerate(rows, 1), start, self._rows):
                self._hold(row, number)

    def _own_run(self) -> Any:
        experiment, identity = self._experiment_id or self._named_experiment(), self._info["id"]
        for run in self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'"):
            self._client.update_run(run.info.run_id, "RUNNING")
            return run
        name = encodable(self._run_name or self._info["name"] or identity)[:MAX_NAME]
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
            name, text = legal_name(key), as_text(str(value))
            if name not in run.data.params:
                new.append(entities.Param(name, text))
            elif text != run.data.params[name] or f"changed.{name}" in run.data.tags:
                changed.append(entities.RunTag(f"changed.{name}", text))
        self._client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)

    def _hold(self, row: Row, number: int) -> None:
        metric = require("mlflow.entities", "mlflow").Metric
        numbers, texts = numbers_and_texts(row)
        now, step = int(time.time() * 1000), row["global_step"]
        self._metrics += [
            metric(legal_name(name), value, now, step) for name, value in numbers.items()
        ]
        self._texts |= {legal_name(name): text for name, text in texts.items()}
        for name, kind, path in media_files(row, self._directory):
            self._media.append((name, kind, path, step))
            if kind == "histogram" and (not_finite := read_histogram(path)[2]):
                label = legal_name(f"{name}/not_finite")
                self._metrics.append(metric(label, not_finite, now, step))
        if len(self._metrics) >= _BATCH:
            self._send(number)

    def _send(self, rows: int) -> None:
        tag = require("mlflow.entities", "mlflow").RunTag
        tags = [tag(name, text) for name, text in {**self._texts, _ROWS_TAG: str(rows)}.items()]
        metrics, self._metrics, self._texts = self._metrics, [], {}
        run_id, self._run_id = self._run_id, None
        media_error = self._send_media(run_id)
        # The client splits a long batch, tags first. The count must not arrive before its rows.
        self._client.log_batch(run_id, metrics[:-_BATCH], synchronous=True)
        self._client.log_batch(run_id, metrics[-_BATCH:], tags=tags, synchronous=True)
        self._run_id, self._sent = run_id, rows
        self._media_error = self._media_error or media_error

    def _send_media(self, run_id: str | None) -> Exception | None:
        """Artifacts have a store of their own. If only that fails, the numbers still go."""
        media, self._media = self._media, []
        try:
            for name, kind, path, step in media:
                if kind == "image":  # By key and step, MLflow's charts show it with a slider.
                    with require("PIL.Image", "media").open(path) as image:
                        pixels = image.copy()
                    # Older versions cannot download a picture whose key has a slash.
                    key = media_name(name).replace("/", ".")
                    self._client.log_image(run_id, pixels, key=key, step=step, synchronous=True)
                else:
                    self._client.log_artifact(run_id, str(path), MEDIA_FOLDER)
        except Exception as error:
            return error
        return None
