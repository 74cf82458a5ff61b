"""The rows of `metrics.jsonl`: strict JSON, one flat object a line."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .info import read_info

ROWS_FILE = "metrics.jsonl"
POSITION_KEYS = ("kind", "global_step", "epoch")
MAX_LINE_BYTES = 16 * 2**20

Row = dict[str, Any]

# JSON has no NaN or infinity, so they are written as text. Real text that looks like one of
# them gains a backslash.
_RESERVED = re.compile(r"\\*(NaN|-?Infinity)")
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def encode_row(row: Mapping[str, Any]) -> str:
    """The line for `row`, with its newline."""
    try:
        line = _encode(row)
        if 'NaN"' not in line and 'Infinity"' not in line:
            return line + "\n"
    except ValueError:
        pass  # It holds a number that is not finite.
    return _encode({key: _spell(value) for key, value in row.items()}) + "\n"


def _spell(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str) and _RESERVED.fullmatch(value):
        return "\\" + value
    return [_spell(item) for item in value] if isinstance(value, list) else value


def _unspell(value: Any) -> Any:
    if isinstance(value, str) and _RESERVED.fullmatch(value):
        return value[1:] if value.startswith("\\") else float(value)
    return [_unspell(item) for item in value] if isinstance(value, list) else value


def decode_row(line: bytes) -> Row:
    row = json.loads(line)
    if not isinstance(row, dict) or not all(key in row for key in POSITION_KEYS):
        raise ValueError(f"a row is an object with {', '.join(POSITION_KEYS)}")
    if b'NaN"' in line or b'Infinity"' in line:
        return {key: _unspell(value) for key, value in row.items()}
    return row


def iter_rows(path: Path) -> Iterator[Row]:
    """The rows of a log, without a last line that a live or killed job left half-written."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"{path}, line {number}: longer than the limit of 16 MB.")
            if line.isspace():
                continue
            try:
                yield decode_row(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise ValueError(f"{path}, line {number} is damaged: {error}") from None


def read_log(directory: str | os.PathLike[str]) -> list[Row]:
    """The rows that a `Logger` wrote to `directory`, with NaN and infinities as floats."""
    read_info(Path(directory))  # Refuses a newer format.
    return list(iter_rows(Path(directory) / ROWS_FILE))
