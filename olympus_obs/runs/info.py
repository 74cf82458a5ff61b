"""`run.json`: what a run is, and how it stands. Its version covers the logs beside it."""

from __future__ import annotations

import dataclasses
import json
import math
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .durable import replacing

INFO_FILE = "run.json"
FORMAT_VERSION = 1


def jsonable(value: Any) -> Any:
    """Parameters as strict JSON can hold them: what it cannot, becomes text."""
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def flat_parameters(parameters: Any, prefix: str = "") -> dict[str, Any]:
    """What `jsonable` gave, with nested names joined by dots."""
    if not isinstance(parameters, dict) or (prefix and not parameters):
        return {prefix.removesuffix(".") or "parameters": parameters}
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        flat |= flat_parameters(value, f"{prefix}{name}.")
    return flat


def write_info(directory: Path, info: Mapping[str, Any]) -> None:
    text = json.dumps(jsonable({"version": FORMAT_VERSION, **info}), indent=2) + "\n"
    with replacing(directory / INFO_FILE, sync=False) as file:
        file.write(text.encode())


def read_info(directory: Path) -> dict[str, Any]:
    """The contents of `run.json`; empty where there is no such file."""
    path = directory / INFO_FILE
    if not path.exists():
        return {}
    try:
        info = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return checked_version(path, info, FORMAT_VERSION)


def checked_version(path: Path, contents: Any, newest: int) -> dict[str, Any]:
    if not isinstance(contents, dict) or not isinstance(contents.get("version"), int):
        raise ValueError(f"{path} has no format version, so olympus_obs did not write it.")
    if contents["version"] > newest:
        raise ValueError(
            f"{path} has format version {contents['version']}, newer than {newest}. "
            "Upgrade olympus_obs to read it."
        )
    return contents
