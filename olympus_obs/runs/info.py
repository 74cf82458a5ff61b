"""`run.json`: what a run is, and how it stands. Its version covers the logs beside it."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..masking import masked, masked_texts
from ..problems import warn
from .durable import replacing
from .folder import INFO_FILE as INFO_FILE
from .folder import own_file

FORMAT_VERSION = 2

_MAX_DEPTH = 100
_ADDRESS = re.compile(r" at 0x\w+")
_CLOSING = {"{": "}", "(": ")", "[": "]"}
#: A quoted text, a separator, a word, or any one character.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|, |\w+|.""", re.DOTALL)


class DamagedInfo(ValueError):
    """A `run.json` that cannot be read. A newer format is not damaged, and is a plain error."""


def jsonable(value: Any, *, strict: bool = True, within: tuple[int, ...] = ()) -> Any:
    """Parameters as strict JSON can hold them: what it cannot, becomes text.

    The result is the same in every process, since a resume compares it with a saved one.
    Without `strict`, floats that are not finite stay as they are. `within` has the ids of the
    containers around `value`.
    """
    if value is None or isinstance(value, bool):
        return value
    # A checkpoint holds the result too, and cannot hold a subclass such as an enum's.
    if isinstance(value, float):
        return float(value) if not strict or math.isfinite(value) else str(value)
    if isinstance(value, int | str):
        return int(value) if isinstance(value, int) else str.__str__(value)
    if id(value) in within or len(within) > _MAX_DEPTH:
        return "..."
    inner = partial(jsonable, strict=strict, within=(*within, id(value)))
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_text(key): inner(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):  # Only its names tell a secret.
        return list(masked_texts(inner(value._asdict())).values())
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return inner(value.tolist())
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    # Hashes, and so the order of a set, differ between processes for all but numbers.
    if isinstance(value, set | frozenset) and not all(isinstance(v, int | float) for v in value):
        items = (
            "{" + ", ".join(sorted(repr(v) if type(v) is str else _text(v) for v in value)) + "}"
        )
        return items if isinstance(value, set) else f"frozenset({items})"
    return _ADDRESS.sub("", str(value))


def flat_parameters(parameters: Any, prefix: str = "") -> dict[str, Any]:
    """What `jsonable` gave, with nested names joined by dots."""
    if not isinstance(parameters, dict) or (prefix and not parameters):
        return {prefix.removesuffix(".") or "parameters": parameters}
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        flat |= flat_parameters(value, f"{prefix}{name}.")
    return flat


def run_parameters(*sources: Any) -> dict[str, Any]:
    """The list's parameters and then the trial's, as one dict without secrets."""
    parameters: dict[str, Any] = {}
    for given in map(jsonable, sources):
        if given is not None:
            parameters |= given if isinstance(given, dict) else {"parameters": given}
    return dict(masked(parameters))


def changes_between(old: Any, new: Any) -> dict[str, list[Any]]:
    """`{name: [old, new]}` for what differs between two results of `jsonable`, but secrets."""
    before, after = (flat_parameters(side) for side in masked([old, new]))
    pairs = {name: [before.get(name), after.get(name)] for name in before | after}
    return {
        name: pair for name, pair in pairs.items() if comparable(pair[0]) != comparable(pair[1])
    }


def comparable(value: Any) -> Any:
    """Version 1 stored addresses, and sets in the order of the process that wrote them."""
    if isinstance(value, dict):
        return {comparable(key): comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, str):
        return sorted_sets(_ADDRESS.sub("", value))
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


def write_info(directory: Path, info: Mapping[str, Any], *, sync: bool = False) -> None:
    write_info_to(own_file(directory, INFO_FILE), jsonable(info), sync=sync)


def write_info_to(path: Path, info: Mapping[str, Any], *, sync: bool) -> None:
    """`info` is as `jsonable` gives it."""
    text = json.dumps({"version": FORMAT_VERSION, **info}, indent=2) + "\n"
    for pause in (0.02, 0.2, 0):
        try:
            with replacing(path, sync=sync) as file:
                file.write(text.encode())
            return
        except PermissionError as error:  # Windows replaces no file that a reader has open.
            reason = error.strerror
            time.sleep(pause)
    warn(
        f"{path} cannot be replaced ({reason}), so it is out of date until it is "
        "next written. Does another program have it open?"
    )


def updated(info: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`info` with those fields set, as JSON and without secrets. A new `origin` adds to the old."""
    new = {**info, **masked(jsonable(changes))}
    if isinstance(info.get("origin"), dict) and isinstance(new["origin"], dict):
        new["origin"] = info["origin"] | new["origin"]
    return new


def amend_info(directory: Path, run_id: str | None, changes: Mapping[str, Any]) -> None:
    """For a run that has ended. Its folder may be another run's by now, and is then left alone."""
    with suppress(DamagedInfo):
        if (info := read_info(directory)) and info.get("id") == run_id:
            write_info(directory, updated(info, changes), sync=True)


def mark_run(directory: Path, status: str, reason: str | None = None) -> None:
    """Says how the run in `directory` ended, for one whose process is gone."""
    with suppress(DamagedInfo):
        changes = {"status": status, "stop_reason": reason}
        amend_info(directory, read_info(directory).get("id"), changes)


def read_info(directory: Path) -> dict[str, Any]:
    """The contents of `run.json`; empty where there is no such file."""
    path = own_file(directory, INFO_FILE)
    if not path.exists():
        return {}
    data = path.read_bytes()
    if not data.strip(b"\0 \r\n"):
        raise DamagedInfo(f"{path} is damaged: it is empty, as a power cut can leave it.")
    try:
        info = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedInfo(f"{path} is damaged: {error}.") from None
    return checked_version(path, info, FORMAT_VERSION)


def checked_version(path: Path, contents: Any, newest: int) -> dict[str, Any]:
    if not isinstance(contents, dict) or not isinstance(contents.get("version"), int):
        raise DamagedInfo(f"{path} has no format version, so olympus_obs did not write it.")
    if contents["version"] > newest:
        raise ValueError(
            f"{path} has format version {contents['version']}, newer than {newest}. "
            "Upgrade olympus_obs to read it."
        )
    return contents
