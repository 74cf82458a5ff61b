"""The rows of a `TrialTable` on disk: a file each, so that processes need no lock."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .durable import replacing
from .folder import trial_name
from .info import jsonable

FOLDER = "trials"
VERSION = 1


def write_trial(directory: Path, row: Mapping[str, Any]) -> None:
    (directory / FOLDER).mkdir(parents=True, exist_ok=True)
    name = f"{trial_name(row['uid'])}.{zlib.crc32(ascii(row['monitor']).encode()):08x}.json"
    with replacing(directory / FOLDER / name, sync=False) as file:
        file.write(json.dumps(jsonable({"version": VERSION, **row})).encode() + b"\n")


def read_trials(directory: Path) -> list[dict[str, Any]]:
    folder = directory / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    return [_read(os.path.join(folder, name)) for name in names if name.endswith(".json")]


def _read(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            row: dict[str, Any] = json.loads(file.read())
            newer = row.pop("version") > VERSION
            if not newer and isinstance(row["last"], str):  # It is not finite.
                row["last"] = float(row["last"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Mend or delete it.") from None
    if newer:
        raise ValueError(f"{path} has a format newer than {VERSION}. Upgrade olympus_obs.")
    return row
