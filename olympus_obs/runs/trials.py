"""Trials on disk. A `TrialTable` has a file for each row, so that processes need no lock."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..masking import masked
from .durable import replacing
from .folder import trial_name
from .info import comparable, jsonable

FOLDER = "trials"
VERSION = 1


def same_parameters(saved: str | None, given: str | None) -> bool:
    """Whether two JSON texts hold one trial's parameters, whatever the order of their sets."""
    if saved is None or given is None:
        return saved == given
    return bool(comparable(json.loads(saved)) == comparable(json.loads(given)))


def _path(directory: Path, uid: object, monitor: str) -> Path:
    return directory / FOLDER / f"{trial_name(uid)}.{zlib.crc32(ascii(monitor).encode()):08x}.json"


def stored_form(row: Mapping[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = jsonable(row)
    return stored | {"parameters": masked(stored["parameters"])}


def write_trial(directory: Path, row: Mapping[str, Any]) -> None:
    """It replaces the row with this `uid` and `monitor`."""
    (directory / FOLDER).mkdir(parents=True, exist_ok=True)
    with replacing(_path(directory, row["uid"], row["monitor"]), sync=False) as file:
        file.write(json.dumps({"version": VERSION, **stored_form(row)}).encode() + b"\n")


def keep_earlier_trial(directory: Path, row: Mapping[str, Any]) -> None:
    """Moves the record of another trial with this row's uid to a name of its own."""
    path = _path(directory, row["uid"], row["monitor"])
    with suppress(FileNotFoundError):  # There is none, or another process has just moved it.
        if not path.stat().st_size:  # A power cut can leave it so.
            return
        if (began := _read(str(path))["began"]) != row["began"]:
            path.replace(path.with_suffix(f".{float(began)!r}.json"))


def read_trial(directory: Path, uid: object, monitor: str) -> dict[str, Any] | None:
    path = _path(directory, uid, monitor)
    return _read(str(path)) if path.exists() else None


def read_trials(directory: Path) -> list[dict[str, Any]]:
    """In the order in which they began. A uid comes more than once if it was used again."""
    folder, rows = directory / FOLDER, []
    for name in os.listdir(folder) if folder.is_dir() else []:
        with suppress(FileNotFoundError):  # It has just been moved.
            rows += [_read(os.path.join(folder, name))] if name.endswith(".json") else []
    return sorted(rows, key=lambda row: (row["began"], row["duration"]))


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
    return row | {"parameters": masked(row.get("parameters"))}  # An older file may hold secrets.
