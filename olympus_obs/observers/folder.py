"""The base of observers that write into a run's folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..runs.folder import RunFolder, local_folder, trial_name
from .observer import Observer, name_of


class FolderObserver(Observer, holds_resources=True):
    """Rank 0 holds the folder while the loop runs. A trial has its own, inside `directory`."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self.directory = local_folder(name_of(self), directory)
        #: None until the run starts, and on other ranks than the first.
        self.folder: RunFolder | None = None
        self._claimed_for: object = None

    @property
    def run_directory(self) -> Path:
        trial = self.observers.run.trial if hasattr(self, "observers") else None
        return self.directory if trial is None else self.directory / trial_name(trial.uid)

    def on_prepare_run(self, task: Any, may_restore: bool) -> None:
        self._claimed_for = self.observers.run.identity
        self.observers.ranks.on_first("claiming the folder", self._claim)

    def _claim(self) -> None:
        self.folder = RunFolder.claim(self.run_directory, self._claimed_for)

    def on_enter_loop(self, task: Any) -> None:
        if self.folder is not None:
            self.folder.hold()

    def on_leave_loop(self, task: Any) -> None:
        if self.folder is not None:
            self.folder.release()

    def on_new_trial(self, task: Any, step: int, parameters: Any, uid: Any) -> None:
        if self._claimed_for is self.observers.run.identity:
            raise RuntimeError(
                f"{name_of(self)} gives each trial a folder of its own, so new_trial() must come "
                f"before training starts. This run's files are in {self.directory}."
            )

    def on_join_list(self, task: Any) -> None:
        if self.observers.run.running:
            raise RuntimeError(f"{name_of(self)} must be in the list before the run starts.")
        for other in self.observers:
            if type(other) is type(self) and other.directory == self.directory:
                raise ValueError(f"Two {name_of(self)}s cannot share {self.directory}.")
