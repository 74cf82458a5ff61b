"""The files in `checkpoints/`: their names, and writing and reading them safely.

A file is what `torch.save` writes: a zip archive, whose records have checksums. Its comment is
a checksum of the rest, headers and all, which passes over large records so as not to read them
back. `torch.load` checks nothing, so a flipped bit would load unnoticed.
"""

from __future__ import annotations

import os
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .durable import PARTIAL_SUFFIX, replacing
from .info import checked_version

FOLDER = "checkpoints"
VERSION = 1

_NAME = re.compile(r"(\d{6,})-(epoch\d+-batch\d+-step\d+)(-unresumable)?\.pt")
_TAG = b"olympus_obs crc32 "
_COMMENT_BYTES = len(_TAG) + 8
_BLOCK = 2**20
_LARGE_RECORD = 2**16
_HEADER_BYTES = 30  # A record's. It ends with the lengths of the two fields that follow it.


class Damaged(Exception):
    """A checkpoint is not what was written."""


class Entry(NamedTuple):
    serial: int
    position: str
    resumable: bool
    path: Path


def entries_in(folder: Path) -> list[Entry]:
    """Our checkpoints, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("*.pt"))
    return sorted(Entry(int(m[1]), m[2], not m[3], path) for m, path in matches if m)


def file_name(serial: int, epoch: int, batch: int, step: int, resumable: bool) -> str:
    return (
        f"{serial:06}-epoch{epoch}-batch{batch}-step{step}{'' if resumable else '-unresumable'}.pt"
    )


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        _save({"version": VERSION, **contents}, file)
        file.seek(-2, os.SEEK_END)
        file.write(_COMMENT_BYTES.to_bytes(2, "little"))
        size = file.tell()
        file.write(bytes(_COMMENT_BYTES))
        comment = _comment_for(file, zipfile.ZipFile(file), size)
        file.seek(size)
        file.write(comment)


def _save(contents: Mapping[str, Any], file: BinaryIO) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(contents, file)
    except RuntimeError as error:  # Closing the archive fails too, and hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def _comment_for(file: BinaryIO, archive: zipfile.ZipFile, size: int) -> bytes:
    gaps = []
    for record in archive.infolist():
        if record.compress_size > _LARGE_RECORD:
            file.seek(record.header_offset + _HEADER_BYTES - 4)
            start = record.header_offset + _HEADER_BYTES + sum(struct.unpack("<HH", file.read(4)))
            gaps.append((start, start + record.compress_size))
    checksum = done = 0
    for start, end in (*sorted(gaps), (size, size)):
        file.seek(done)
        for block in range(done, min(start, size), _BLOCK):
            checksum = zlib.crc32(file.read(min(_BLOCK, start - block)), checksum)
        done = end
    return _TAG + b"%08x" % checksum


def _is_whole(file: BinaryIO) -> bool:
    size = file.seek(0, os.SEEK_END) - _COMMENT_BYTES
    try:
        archive = zipfile.ZipFile(file)
        # There is no comment if someone saved it again with torch.save.
        framed = not archive.comment or archive.comment == _comment_for(file, archive, size)
        return framed and archive.testzip() is None
    except Exception:  # A wrong bit in the directory can make zipfile raise almost anything.
        return False


def read_checkpoint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if not _is_whole(file):
            raise Damaged(f"{path} is damaged: it was cut short, or its checksum is wrong")
        file.seek(0)
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"{path} is whole, but torch.load(weights_only=True) refuses it, and nothing "
                "else is tried, since that could run code. Move it away to go on."
            ) from error
    return checked_version(path, contents, VERSION)


def prune(folder: Path, keep_last: int, best: Collection[str]) -> None:
    """Deletes our own files but the `best`, and the newest of the last `keep_last` positions."""
    entries = entries_in(folder)
    newest = {entry.position: entry for entry in entries if entry.resumable}
    kept = sorted(newest.values())[-keep_last:]
    for entry in entries:
        if entry not in kept and entry.path.name not in best:
            entry.path.unlink()
    for path in folder.glob(f"*.pt{PARTIAL_SUFFIX}"):  # What a kill left.
        if _NAME.fullmatch(path.stem):
            path.unlink()
