"""Trials on disk. A `TrialTable` has a file for each row, so that processes need no lock."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .durable import replacing
from .folder import trial_name
from .info import jsonable

FOLDER = "trials"
VERSION = 1

_CLOSING = {"{": "}", "(": ")", "[": "]"}
#: A quoted text, a separator, a word, or any one character.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|, |\w+|.""", re.DOTALL)


def same_parameters(saved: str | None, given: str | None) -> bool:
    """Whether two JSON texts hold one trial's parameters, whatever the order of their sets."""
    if saved is None or given is None:
        return saved == given
    return bool(_unordered(json.loads(saved)) == _unordered(json.loads(given)))


def _unordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unordered(key): _unordered(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unordered(item) for item in value]
    if isinstance(value, str):
        return sorted_sets(value)
    return (value,) if isinstance(value, bool) else value  # True is not the trial with 1.


def sorted_sets(text: str) -> str:
    """`text` with the items between each pair of braces in order.

    A set is stored as Python prints it, alone or inside the text of another object, and each
    process prints it in an order of its own.
    """
    opened: list[tuple[str, list[str]]] = [("", [""])]
    for token in _TOKEN.findall(text):
        bracket, items = opened[-1]
        if token in _CLOSING:
            opened.append((token, [""]))
        elif token == _CLOSING.get(bracket):
            opened.pop()
            opened[-1][1][-1] += bracket + ", ".join(sorted(items) if bracket == "{" else items)
            opened[-1][1][-1] += token
        elif token == ", ":
            items.append("")
        else:
            items[-1] += token
    return "".join(bracket + ", ".join(items) for bracket, items in opened)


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
