"""Writing files so that a kill or a full disk never leaves half of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


def naming(path: Path, error: OSError) -> OSError:
    """The same kind of error, with the path that a failed `write` leaves out."""
    return OSError(error.errno, error.strerror or str(error), str(path))


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and with `sync`, on the disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("w+b") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
        if sync:
            _sync_directory(path.parent)
    except OSError as error:
        raise naming(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    if os.name != "posix":  # Windows cannot open a directory.
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
