"""Writing files so that a kill or a full disk never leaves half of one."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"

#: How network and FUSE file systems say that they do not offer a call.
NOT_OFFERED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY})


def naming(path: Path, error: OSError) -> OSError:
    """The same kind of error, with the path that a failed `write` leaves out."""
    return OSError(error.errno, error.strerror or str(error), str(path))


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """A network file system reports a full disk or quota as late as a sync or a close."""
    try:
        yield
    except OSError as error:
        raise naming(path, error) from error


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and with `sync`, on the disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("w+b") as file:
            yield file
            if sync:
                file.flush()
                sync_descriptor(file.fileno())
        os.replace(partial, path)
        if sync:
            sync_directory(path.parent)
    except OSError as error:
        raise naming(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _where_offered(refusals: Container[int | None] = NOT_OFFERED) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in refusals:
            raise


def sync_descriptor(descriptor: int) -> None:
    """Puts what was written on the disk, as far as the file system offers that."""
    if sys.platform == "darwin":  # Its fsync stops at the drive's cache.
        import fcntl

        with _where_offered():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with _where_offered():
        os.fsync(descriptor)


def sync_file(path: Path) -> None:
    """For a file that is closed already."""
    # Windows syncs only what is open for writing.
    with errors_naming(path), path.open("r+b") as file:
        sync_descriptor(file.fileno())


def sync_directory(directory: Path) -> None:
    """Puts the names of new and renamed files on the disk."""
    if os.name != "posix":  # Windows cannot open a directory.
        return
    # Some systems open or sync no directory.
    with errors_naming(directory), _where_offered({errno.EACCES, errno.EBADF}):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
