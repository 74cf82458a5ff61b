"""A run's folder: who may write to it, and where displaced files go."""

from __future__ import annotations

import errno
import hashlib
import itertools
import os
import re
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..problems import warn
from .durable import NOT_OFFERED, naming

if TYPE_CHECKING:
    from filelock import BaseFileLock

LOCK_FILE = ".lock"
TRIAL_PREFIX = "trial-"

_NO_LOCKS = NOT_OFFERED | {errno.ENOLCK}
# `Path("s3://b")` has lost one slash already. A single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][\w+.-]+:(:|[/\\])")


def local_folder(owner: str, directory: str | os.PathLike[str]) -> Path:
    """The `directory` argument as an absolute path, so that a loop may change its own."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"{owner}: directory is a folder's path, not {directory!r}.")
    if _URL.match(os.fspath(directory)):
        raise ValueError(
            f"{owner}: directory must be a local folder, not the URL {os.fspath(directory)!r}. "
            "To copy a run there when it ends, use Logger(local_folder, out_dir=url)."
        )
    return Path(directory).expanduser().absolute()


def trial_name(uid: object) -> str:
    """A file name for any uid, distinct for distinct uids even where case is ignored."""
    text = str(uid)
    slug = re.sub(r"[^a-z0-9_-]+", "_", text.lower())[:64]
    if slug != text:
        slug += "." + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
    return TRIAL_PREFIX + slug


def new_subfolder(parent: Path) -> Path:
    """Makes the first of `parent/1`, `parent/2`, ... that is free."""
    path = next(p for n in itertools.count(1) if not (p := parent / str(n)).exists())
    path.mkdir(parents=True)
    return path


def _lock_of(directory: Path) -> BaseFileLock:
    import filelock

    # A soft lock is a marker file, which outlives a kill and blocks a resume on another host.
    return filelock.FileLock(directory / LOCK_FILE, thread_local=False, fallback_to_soft=False)


def in_use(directory: Path) -> bool:
    """Whether a live job is writing to `directory`. OSError where the lock cannot be tried."""
    import filelock

    if not (directory / LOCK_FILE).exists():
        return False
    try:
        with _lock_of(directory).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True


class RunFolder:
    """One run's hold on a folder, shared by all that write there for that run.

    A second process is refused. Within a process the newest run takes the folder over, so that
    a notebook cell can be run again after an interrupt, and the older run may write no more.
    """

    def __init__(self, path: Path, run: object) -> None:
        self.path = path
        self._run = run
        self._lock = _lock_of(path)
        self._lockable = True
        self._aside: Path | None = None
        self.taken_over = False

    @classmethod
    def claim(cls, path: Path, run: object) -> RunFolder:
        path = path.expanduser().resolve()
        folder = _claims.get(path)
        if folder is not None and folder._run is not run:
            folder.release()
            folder.taken_over, folder = True, None
        if folder is None:
            folder = _claims[path] = cls(path, run)
        folder.hold()
        return folder

    def check_claim(self) -> None:
        if self.taken_over:
            raise RuntimeError(
                f"Another ObserverList has taken over {self.path}. Give each list its own folder."
            )

    def hold(self) -> None:
        """Makes sure that this run, and no other, may write here."""
        if self._lock.is_locked:
            return
        import filelock

        self.check_claim()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            if self._lockable:
                self._acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"Another process is running in {self.path}. Stop it, or use another folder. "
                "Ranks of one job need ObserverList(distributed=True)."
            ) from None
        except OSError as error:
            raise naming(self.path, error) from error

    def _acquire(self) -> None:
        try:
            self._lock.acquire(timeout=1)  # `in_use` holds it for an instant.
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            self._lockable = False
            (self.path / LOCK_FILE).touch()  # Or readers would take a live job for a killed one.
            warn(
                f"The file system of {self.path} has no locks ({error.strerror}), so the run goes "
                "on unlocked. Take care that no second job uses this folder at the same time."
            )

    def release(self) -> None:
        self._lock.release(force=True)

    def set_aside(self, paths: Iterable[Path]) -> Path | None:
        """Moves an earlier run's files to `previous/<n>/`, and says where, if there were any."""
        found = [path for path in paths if path.exists()]
        if not found:
            return None
        self._aside = self._aside or new_subfolder(self.path / "previous")
        for path in found:
            target = self._aside / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        return self._aside


_claims: weakref.WeakValueDictionary[Path, RunFolder] = weakref.WeakValueDictionary()
