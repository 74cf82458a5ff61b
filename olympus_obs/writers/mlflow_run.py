"""The side of `MLflowWriter` that talks to MLflow. It runs in a process of its own."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag

from ..problems import require
from ..runs.folder import own_file
from ..runs.info import flat_parameters
from ..runs.media import MEDIA_FOLDER
from ..runs.rows import ROWS_FILE, Row, iter_rows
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

_ID_TAG = "olympus_obs.id"
#: How many of the log's rows MLflow has been given.
_ROWS_TAG = "olympus_obs.rows"
_STATUS_TAG = "olympus_obs.status"
#: A request holds 1000 items at most, and up to 100 of them are tags.
_BATCH = 900


class MLflowRun:
    """Each method that sends rows gives the error that kept media back, if there was one."""

    def move_to(self, directory: str, environment: Mapping[str, str]) -> None:
        """The training process may have changed these since this one began."""
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)

    def connect(self, options: Mapping[str, Any], directory: Path, info: Mapping[str, Any]) -> None:
        """`options` are the writer's, with an `experiment_id` if the environment had one."""
        self._options, self._directory, self._info = options, directory, info
        mlflow.set_tracking_uri(options["tracking_uri"])  # A server's artifacts are found by it.
        self._client: Any = mlflow.MlflowClient()
        given = options["run_id"]
        run = self._own_run() if given is None else self._client.get_run(given)
        self._log_parameters(run)
        self._run_id, self._rows = run.info.run_id, int(run.data.tags.get(_ROWS_TAG, 0))
        self._metrics: list[Metric] = []
        self._texts: dict[str, str] = {}
        self._media_error: Exception | None = None

    def rewind(self, rows: int) -> None:
        """A killed process may have sent more rows than the log has kept."""
        if rows < self._rows:
            self._rows = rows
            self._send_held()

    def catch_up(self, logged: int) -> Exception | None:
        """Sends the log's first `logged` rows, but for those that MLflow has."""
        rows = iter_rows(own_file(self._directory, ROWS_FILE)) if self._rows < logged else ()
        return self.send(islice(rows, self._rows, logged))

    def send(self, rows: Iterable[Row]) -> Exception | None:
        for row in rows:
            self._rows += 1
            self._hold(row)
            if len(self._metrics) >= _BATCH:
                self._send_held()
        self._send_held()
        error, self._media_error = self._media_error, None
        return error

    def end(self, status: str) -> None:
        self._client.set_tag(self._run_id, _STATUS_TAG, status, synchronous=True)
        if self._options["run_id"] is None:
            ending = "FAILED" if status == "failed" else "FINISHED"
            self._client.set_terminated(self._run_id, ending)

    def _own_run(self) -> Any:
        options, identity = self._options, self._info["id"]
        experiment = options["experiment_id"] or self._experiment_named(options["experiment"])
        for run in self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'"):
            self._client.update_run(run.info.run_id, "RUNNING")
            return run
        name = encodable(options["run_name"] or self._info["name"] or identity)[:MAX_NAME]
        tags = {**options["tags"], _ID_TAG: identity}
        return self._client.create_run(experiment, tags=tags, run_name=name)

    def _experiment_named(self, name: str) -> Any:
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Jobs of a sweep start together.
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _log_parameters(self, run: Any) -> None:
        """MLflow refuses to change a parameter, so a resume's new value becomes a tag."""
        new, changed = [], []
        for key, value in flat_parameters(self._info["parameters"]).items():
            name, text = legal_name(key), as_text(str(value))
            if name not in run.data.params:
                new.append(Param(name, text))
            elif text != run.data.params[name] or f"changed.{name}" in run.data.tags:
                changed.append(RunTag(f"changed.{name}", text))
        self._client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)

    def _hold(self, row: Row) -> None:
        numbers, texts = numbers_and_texts(row)
        now, step = int(time.time() * 1000), row["global_step"]
        for name, kind, path in media_files(row, self._directory):
            if kind == "histogram" and (not_finite := read_histogram(path)[2]):
                numbers[f"{name}/not_finite"] = not_finite
            try:
                if self._media_error is None:
                    self._send_file(name, kind, path, step)
            except Exception as error:  # Artifacts have a store of their own. The numbers still go.
                self._media_error = error
        self._metrics += [Metric(legal_name(n), value, now, step) for n, value in numbers.items()]
        self._texts |= {legal_name(name): text for name, text in texts.items()}

    def _send_held(self) -> None:
        texts = {**self._texts, _ROWS_TAG: str(self._rows)}
        tags = [RunTag(name, text) for name, text in texts.items()]
        metrics, self._metrics, self._texts = self._metrics, [], {}
        # The client splits a long batch, tags first. The count must not arrive before its rows.
        self._client.log_batch(self._run_id, metrics[:-_BATCH], synchronous=True)
        self._client.log_batch(self._run_id, metrics[-_BATCH:], tags=tags, synchronous=True)

    def _send_file(self, name: str, kind: str, path: Path, step: int) -> None:
        if kind == "image":  # By key and step, MLflow's charts show it with a slider.
            # Older versions cannot download a picture whose key has a slash.
            key = media_name(name).replace("/", ".")
            with require("PIL.Image", "media").open(path) as image:
                self._client.log_image(self._run_id, image, key=key, step=step, synchronous=True)
        else:
            self._client.log_artifact(self._run_id, str(path), MEDIA_FOLDER)
