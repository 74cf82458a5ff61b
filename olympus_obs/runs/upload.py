"""Copying a run's files to another file system."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class Destination:
    def __init__(
        self,
        url: str | os.PathLike[str],
        suffixes: str | Iterable[str],
        keep_local: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        raise NotImplementedError

    def upload(self, directory: Path, name: str) -> None:
        raise NotImplementedError
