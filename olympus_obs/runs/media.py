"""The files under `media/`, and how a row names them.

A row holds the file's path inside the run's folder: `media/<name>-step<step>-<number>.<suffix>`.
The number counts the run's files from 1, so that no two share a name and a resume can tell which
came after its checkpoint.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

MEDIA_FOLDER = "media"

_KINDS = {"png": "image", "txt": "text", "json": "histogram"}
_PATH = re.compile(rf"{MEDIA_FOLDER}/\w[\w.-]*-step\d+-(?P<number>\d+)\.(?P<suffix>\w+)")


class MediaFile(NamedTuple):
    #: "image", "text" or "histogram"; or "file", for a value of the user's own class.
    kind: str
    #: Inside the run's folder, which it cannot leave. The file may be missing.
    path: str


def media_file(value: object) -> MediaFile | None:
    """The file that a value of a row names, if it names one."""
    if isinstance(value, str) and (found := _PATH.fullmatch(value)):
        return MediaFile(_KINDS.get(found["suffix"], "file"), value)
    return None


def media_in(row: Mapping[str, Any]) -> dict[str, MediaFile]:
    """The files that a row names, by the names of their values."""
    return {name: file for name, value in row.items() if (file := media_file(value))}


def media_stem(name: str, step: int, number: int) -> str:
    """A file's path without its suffix. It is safe whatever the value's name."""
    # Most file systems allow 255 bytes in a name.
    safe = re.sub(r"^\W|[^\w.-]|^$", "_", name).encode()[:160].decode(errors="ignore")
    return f"{MEDIA_FOLDER}/{safe}-step{step}-{number}"


def media_after(directory: Path, number: int) -> list[Path]:
    """The run's files with a higher number. A user's own files in `media/` are not among them."""
    paths = sorted((directory / MEDIA_FOLDER).glob("*"))
    found = ((path, _PATH.fullmatch(f"{MEDIA_FOLDER}/{path.name}")) for path in paths)
    return [path for path, match in found if match and int(match["number"]) > number]
