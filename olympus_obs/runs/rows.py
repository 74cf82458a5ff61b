"""The rows of `metrics.jsonl`: strict JSON, one flat object a line."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from .folder import ROWS_FILE as ROWS_FILE
from .folder import local_folder, own_file
from .info import read_info
from .journal import UTF16_MARKS

POSITION_KEYS = ("kind", "global_step", "epoch")
#: How far the run had got, beside its step. Rows have them from format version 2.
PROGRESS_KEYS = ("samples_seen", "tokens_seen", "elapsed_seconds")
KINDS = ("step", "epoch", "result")
MAX_LINE_BYTES = 16 * 2**20
BLOCK_BYTES = 2**17

Row = dict[str, Any]

_COUNTS = ("global_step", "epoch")
_ENDING_BYTES = 2**14

# JSON has no NaN or infinity, so they are written as text. Real text that looks like one of
# them gains a backslash.
_RESERVED = re.compile(r"\\*(NaN|-?Infinity)")
_encode = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


def encode_row(row: Mapping[str, Any]) -> str:
    """The line for `row`, with its newline."""
    try:
        line = _encode(row)
        if 'NaN"' not in line and 'Infinity"' not in line:
            return line + "\n"
    except ValueError:
        pass  # It holds a number that is not finite.
    return _encode(_spell(dict(row))) + "\n"


def encode_rows(rows: list[Row]) -> str:
    """What `encode_row` gives for each. One call to the encoder takes less than half the time."""
    with suppress(ValueError):
        text = _encode(rows)
        if text.count("},{") == len(rows) - 1 and 'NaN"' not in text and 'Infinity"' not in text:
            return text[1:-1].replace("},{", "}\n{") + "\n"
    return "".join(map(encode_row, rows))


def _spell(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str) and _RESERVED.fullmatch(value):
        return "\\" + value
    if isinstance(value, dict):
        return {key: _spell(item) for key, item in value.items()}
    return [_spell(item) for item in value] if isinstance(value, list) else value


def _unspell(value: Any) -> Any:
    if isinstance(value, str) and _RESERVED.fullmatch(value):
        return value[1:] if value.startswith("\\") else float(value)
    if isinstance(value, dict):
        return {key: _unspell(item) for key, item in value.items()}
    return [_unspell(item) for item in value] if isinstance(value, list) else value


def _restore_non_finite(rows: list[Row], source: bytes) -> None:
    # Looking for one byte is many times faster, and names seldom have capitals.
    if (b"N" in source and b'NaN"' in source) or (b"I" in source and b'Infinity"' in source):
        for row in rows:
            for key, value in row.items():
                if type(value) is not float and type(value) is not int and key != "kind":
                    row[key] = math.nan if value == "NaN" else _unspell(value)


def decode_row(line: bytes) -> Row:
    row = json.loads(line.decode())
    if not isinstance(row, dict) or not all(key in row for key in POSITION_KEYS):
        raise ValueError(f"a row is an object with {', '.join(POSITION_KEYS)}")
    if row["kind"] not in KINDS:
        raise ValueError(f"kind is {row['kind']!r:.40}, not one of {', '.join(KINDS)}")
    for key in _COUNTS:
        if type(row[key]) is not int:
            raise ValueError(f"{key} is {row[key]!r:.40}, not a whole number")
    _restore_non_finite([row], line)
    return row


def decode_together(block: bytes) -> list[Row] | None:
    """What `decode_row` gives for each line, or None if the block is at all unusual.

    One call to the parser for many lines takes about half the time of a call for each.
    """
    *lines, rest = block.split(b"\n")
    starts = set(map(itemgetter(0), lines)) if all(lines) else None
    # With one brace a line, at its start, no row can span two lines or share one.
    if rest or starts != {ord("{")} or block.count(b"{") != len(lines):
        return None
    try:
        rows: list[Row] = json.loads("[" + b",\n".join(lines).decode() + "]")
        if (
            len(rows) != len(lines)
            or not set(map(itemgetter("kind"), rows)).issubset(KINDS)
            or any(set(map(type, map(itemgetter(key), rows))) != {int} for key in _COUNTS)
        ):
            return None
        _restore_non_finite(rows, block)
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return rows


@dataclass
class Cursor:
    """How far a log has been read."""

    offset: int = 0
    line: int = 1
    ending: bytes = b""

    def advance(self, read: bytes) -> None:
        self.offset += len(read)
        self.line += read.count(b"\n")
        self.ending = (self.ending + read[-_ENDING_BYTES:])[-_ENDING_BYTES:]

    def is_valid(self, path: Path) -> bool:
        """Whether the log still holds what was read last. Its size cannot tell: it may regrow."""
        try:
            with path.open("rb") as file:
                file.seek(self.offset - len(self.ending))
                return file.read(len(self.ending)) == self.ending
        except FileNotFoundError:
            return self.offset == 0


def iter_batches(path: Path, cursor: Cursor) -> Iterator[list[Row]]:
    """The rows after `cursor`, a few hundred at a time. It stops before a half-written line."""
    with path.open("rb") as file:
        file.seek(cursor.offset)
        while block := file.read(BLOCK_BYTES) + file.readline(MAX_LINE_BYTES + 2):
            if cursor.offset == 0 and block.startswith(UTF16_MARKS):
                raise ValueError(f"{path} was saved as UTF-16. Save it as UTF-8.")
            if cursor.offset == 0 and block.startswith(codecs.BOM_UTF8):
                cursor.advance(codecs.BOM_UTF8)
                block = block.removeprefix(codecs.BOM_UTF8)
            at_end = not block.endswith(b"\n")
            last_start = block.rfind(b"\n", 0, -1) + 1
            if len(block[last_start:].rstrip(b"\r\n")) > MAX_LINE_BYTES:
                number = cursor.line + block.count(b"\n", 0, last_start)
                raise ValueError(f"{path}, line {number}: longer than the limit of 16 MB.")
            if at_end and _is_half_written(block[last_start:]):
                block = block[:last_start]
            rows = decode_together(block)
            if rows is None:
                rows = list(_decode_each(block, path, cursor.line))
            cursor.advance(block)
            if rows:
                yield rows
            if at_end:
                return


def _is_half_written(line: bytes) -> bool:
    """Whether a line with no newline is the start of one row, and not a whole value or more."""
    try:
        json.JSONDecoder().raw_decode(line.decode().lstrip())
    except (ValueError, RecursionError):
        return True
    return False


def _decode_each(block: bytes, path: Path, first_line: int) -> Iterator[Row]:
    for number, line in enumerate(block.split(b"\n"), first_line):
        try:
            if line.strip():
                yield decode_row(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number} is damaged: {_reason(error)}. Mend or delete that line."
            ) from None


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):  # Its own message would always say "line 1".
        return f"no valid JSON at column {error.colno}"
    return "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else str(error)


def iter_rows(path: Path) -> Iterator[Row]:
    """The rows of a log, without a last line that a live or killed job left half-written."""
    return chain.from_iterable(iter_batches(path, Cursor()))


def read_log(directory: str | os.PathLike[str]) -> list[Row]:
    """The rows that a `Logger` wrote, oldest first, with NaN and infinities as floats.

    Args:
        directory: The run's folder. Its job may still be running.
    """
    folder = local_folder("read_log", directory)
    if folder.is_file():
        raise NotADirectoryError(f"read_log: directory is the run's folder, not the file {folder}.")
    read_info(folder)  # Refuses a newer format.
    return list(iter_rows(own_file(folder, ROWS_FILE)))
