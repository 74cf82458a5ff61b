"""A run's folder: who may write to it, and where displaced files go."""

from __future__ import annotations

import hashlib
import itertools
import re
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from .durable import naming

LOCK_FILE = ".lock"
TRIAL_PREFIX = "trial-"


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


def in_use(directory: Path) -> bool:
    """Whether a live job is writing to `directory`."""
    import filelock

    if not (directory / LOCK_FILE).exists():
        return False
    try:
        with filelock.FileLock(directory / LOCK_FILE, timeout=0):
            return False
    except filelock.Timeout:
        return True


class RunFolder:
    """One run's hold on a folder, shared by all that write there for that run.

    A second process is refused. Within a process the newest run takes the folder over, so that
    a notebook cell can be run again after an interrupt, and the older run may write no more.
    """

    def __init__(self, path: Path, run: object) -> None:
        import filelock

        self.path = path
        self._run = run
        self._lock = filelock.FileLock(path / LOCK_FILE, thread_local=False)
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
            self._lock.acquire(timeout=1)  # `in_use` holds it for an instant.
        except filelock.Timeout:
            raise RuntimeError(
                f"Another process is running in {self.path}. Stop it, or use another folder. "
                "Ranks of one job need ObserverList(distributed=True)."
            ) from None
        except OSError as error:
            raise naming(self.path, error) from error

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
