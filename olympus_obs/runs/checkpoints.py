"""The files in `checkpoints/`: their names, and writing and reading them safely.

A file is what `torch.save` writes: a zip archive, whose records have checksums. Its comment is
a checksum of the rest, headers and all, which passes over large records so as not to read them
back. `torch.load` checks nothing, so a flipped bit would load unnoticed.

Sharded tensors are in a folder beside the file. The file is written last and deleted first, so
it alone says whether there is a checkpoint.
"""

from __future__ import annotations

import os
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .durable import PARTIAL_SUFFIX, replacing, sync_directory
from .info import checked_version

FOLDER = "checkpoints"
VERSION = 2
SHARDS_SUFFIX = ".shards"

#: The ends of the names of files that no run goes on from.
UNRESUMABLE, NOT_FINITE = "-unresumable", "-nonfinite"

_NAME = re.compile(rf"(\d{{6,}})-(epoch\d+-batch\d+-step(\d+))({UNRESUMABLE}|{NOT_FINITE}|)\.pt")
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
    step: int
    mark: str
    path: Path

    @property
    def resumable(self) -> bool:
        return not self.mark


def entry_of(path: Path) -> Entry | None:
    """What the name says, if it is one of ours."""
    match = _NAME.fullmatch(path.name)
    return Entry(int(match[1]), match[2], int(match[3]), match[4], path) if match else None


def entries_in(folder: Path) -> list[Entry]:
    """Our checkpoints, oldest first."""
    return sorted(filter(None, map(entry_of, folder.glob("*.pt"))))


def file_name(serial: int, epoch: int, batch: int, step: int, mark: str) -> str:
    return f"{serial:06}-epoch{epoch}-batch{batch}-step{step}{mark}.pt"


def shards_of(path: Path) -> Path:
    return path.with_suffix(SHARDS_SUFFIX)


def parts_of(path: Path) -> list[Path]:
    """The file, and then its folder of shards, as far as they exist."""
    return [part for part in (path, shards_of(path)) if part.exists()]


def delete_checkpoint(path: Path) -> None:
    path.unlink(missing_ok=True)
    shutil.rmtree(shards_of(path), ignore_errors=True)


def copy_checkpoint(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    shards = [(part, shards_of(target) / part.name) for part in shards_of(source).glob("*")]
    for original, copy in (*shards, (source, target)):
        copy.parent.mkdir(exist_ok=True)
        with original.open("rb") as reading, replacing(copy) as writing:
            shutil.copyfileobj(reading, writing, _BLOCK)


def delete_unfinished(folder: Path) -> None:
    """What a kill left of a save. No save may be under way."""
    for path in folder.glob(f"*.pt{PARTIAL_SUFFIX}"):
        if _NAME.fullmatch(path.stem):
            path.unlink()
    for shards in folder.glob(f"*{SHARDS_SUFFIX}"):
        path = shards.with_suffix(".pt")
        if entry_of(path) and not path.exists():
            delete_checkpoint(path)


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    if "shards" in contents:
        sync_directory(shards_of(path))
    with replacing(path) as file:
        with torch_saving(checksums=True):
            torch.save({"version": VERSION, **contents}, file)
        file.seek(-2, os.SEEK_END)
        file.write(_COMMENT_BYTES.to_bytes(2, "little"))
        size = file.tell()
        file.write(bytes(_COMMENT_BYTES))
        comment = _comment_for(file, zipfile.ZipFile(file), size)
        file.seek(size)
        file.write(comment)


@contextmanager
def torch_saving(*, checksums: bool) -> Iterator[None]:
    """Around `torch.save`. After a failed write, closing its archive fails too and hides why."""
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(checksums)
    try:
        yield
    except RuntimeError as error:
        cause = error.__context__
        if isinstance(cause, OSError | KeyboardInterrupt | SystemExit):
            raise cause from None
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


def fingerprint_of(path: Path) -> str:
    """Tells checkpoints apart wherever they lie, by their size and their closing checksum."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _COMMENT_BYTES))
        return f"{size}:{file.read().hex()}"
