"""A run's folder: which job may write to it, which files are ours, and where displaced ones go."""

from __future__ import annotations

import errno
import functools
import hashlib
import itertools
import json
import os
import re
import sys
import tempfile
import traceback
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..problems import warn
from .durable import NOT_OFFERED, naming

if TYPE_CHECKING:
    from filelock import BaseFileLock

INFO_FILE, ROWS_FILE, TEXT_FILE, CSV_FILE = "run.json", "metrics.jsonl", "train.log", "metrics.csv"
SOURCE_FOLDER = "source"
#: Our file has this before its name where something else has that name.
OWN_PREFIX = "olympus-obs."
#: Locked while a loop is running.
LOCK_FILE = ".lock"
#: Locked by the job whose folder it is, also between its loops.
JOB_FILE = ".job"
TRIAL_PREFIX = "trial-"

_TEXT = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  (run|step|epoch|result)\b|[\d :-]*\w{0,5}$")
_HEADER = re.compile(r"\W*kind\W+global_step\W+epoch")
_ROW = re.compile(r'\{"kind":"[ser]|\{(?=.*"kind": ?"(step|epoch|result)").*"global_step"')
#: A search with a list for each trial would run out of file descriptors if all kept their locks.
_MAX_KEPT = 32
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


def own_file(directory: Path, name: str) -> Path:
    """Where the run in `directory` has its file `name`."""
    other = directory / (OWN_PREFIX + name)
    return other if os.path.exists(other) else directory / name


def _lines_of(path: Path) -> Iterator[str]:
    """The start of each line that is not blank, however an editor or a power cut has left it."""
    with suppress(OSError), path.open(encoding="ascii", errors="ignore") as file:
        starts = True
        while part := file.readline(1000):
            if starts and (line := part.replace("\0", "").strip()):
                yield line
            starts = part.endswith("\n")


def _has_our_form(path: Path, name: str) -> bool:
    """Whether the file holds what we write under `name`. An empty one could be anyone's."""
    lines = _lines_of(path)
    if name == TEXT_FILE:
        first = next(lines, "")
        return first[4:5] == "-" and all(map(_TEXT.match, itertools.chain([first], lines)))
    if name == CSV_FILE:
        return bool(_HEADER.match(next(lines, "")))
    if name == ROWS_FILE:
        return any(map(_ROW.match, itertools.islice(lines, 100)))
    try:
        info = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):  # It is damaged, if our log is beside it.
        return path.is_file() and _has_our_form(own_file(path.parent, ROWS_FILE), ROWS_FILE)
    return isinstance(info, dict) and {"version", "id", "start_time"} <= info.keys()


def is_ours(directory: Path, name: str, written: Container[str] = ()) -> bool:
    """Whether `own_file` gives a file that this package wrote.

    The logs are told by their contents. Any other file is ours if its name is among `written`.
    """
    path = own_file(directory, name)
    if (renamed := path != directory / name) or not os.path.lexists(path):
        return renamed
    if name not in (INFO_FILE, ROWS_FILE, TEXT_FILE, CSV_FILE):
        return name in written
    if name == ROWS_FILE and not any(_lines_of(path)):
        return _has_our_form(own_file(directory, INFO_FILE), INFO_FILE)
    return _has_our_form(path, name)


def _lock_of(path: Path) -> BaseFileLock:
    import filelock

    # A soft lock is a marker file, which outlives a kill and blocks a resume on another host.
    return filelock.FileLock(path, thread_local=False, fallback_to_soft=False)


def in_use(directory: Path) -> bool:
    """Whether a loop is running in `directory`. OSError where the lock cannot be tried."""
    import filelock

    if not (directory / LOCK_FILE).exists():
        return False
    try:
        with _lock_of(directory / LOCK_FILE).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True


class RunFolder:
    """One run's hold on a folder, shared by all that write there for that run.

    A second process is refused for as long as this object lives, since another loop may follow.
    Within a process the newest run takes the folder over, so that a notebook cell can be run
    again after an interrupt, and the older run may write no more.
    """

    def __init__(self, path: Path, run: object) -> None:
        self.path = path
        self._run = run
        self._lock, self._job = _lock_of(path / LOCK_FILE), _lock_of(path / JOB_FILE)
        self._lockable = True
        self._aside: Path | None = None
        self.taken_over = False
        #: The names of the files that this run has written.
        self.written: set[str] = set()

    @classmethod
    def claim(cls, path: Path, run: object) -> RunFolder:
        path = path.expanduser().resolve()
        folder = _claims.get(path)
        if folder is not None and folder._run is not run:
            folder.give_up()
            folder = None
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
            self._job.release(force=True)
            raise RuntimeError(
                f"Another process is running in {self.path}, or has a list that has run there and "
                "may go on. Stop it, or use another folder. "
                "Ranks of one job need ObserverList(distributed=True)."
            ) from None
        except OSError as error:
            raise naming(self.path, error) from error

    def _acquire(self) -> None:
        try:
            if not (self.path / JOB_FILE).exists():  # The folder was deleted since the last loop.
                self._job.release(force=True)
            self._job.acquire(timeout=0)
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
        """The loop is over. The folder stays this job's, among the latest few that it has used."""
        self._lock.release(force=True)
        if (this := weakref.ref(self)) not in _kept:
            _kept.append(this)
        if len(_kept) > _MAX_KEPT and (old := _kept.popleft()()) and not old._lock.is_locked:
            old._job.release(force=True)

    def give_up(self) -> None:
        """To another run or another process. This run may write here no more."""
        self.release()
        self._job.release(force=True)
        self.taken_over = True

    def is_ours(self, name: str) -> bool:
        """Whether `own_file` gives a file that this package wrote."""
        return is_ours(self.path, name, self.written)

    def place(self, name: str) -> Path:
        """Where to write the file `name`. Another's file of that name is left alone."""
        free = not os.path.lexists(path := own_file(self.path, name)) or self.is_ours(name)
        if free:
            self.written.add(name)
        return path if free else self.path / (OWN_PREFIX + name)

    def set_aside(self, paths: Iterable[Path]) -> Path | None:
        """Moves an earlier run's files to `previous/<n>/`, and says where, if there were any."""
        found = [path for path in paths if path.exists()]
        if not found:
            return None
        self._aside = self._aside or new_subfolder(self.path / "previous")
        for path in found:
            target = self._aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return self._aside


_claims: weakref.WeakValueDictionary[Path, RunFolder] = weakref.WeakValueDictionary()
_kept: deque[weakref.ref[RunFolder]] = deque()
#: The folders that a script may write to as well.
_shared: list[Path] = []
#: The audit events that make a file, and which of their arguments is its path.
_WRITES = {"open": 0, "os.mkdir": 0, "os.rename": 1, "os.symlink": 1, "os.link": 1}
if hasattr(os, "register_at_fork"):  # A forked process is another job.
    os.register_at_fork(after_in_child=_claims.clear)
    os.register_at_fork(after_in_child=_kept.clear)


def claim_on(directory: Path) -> RunFolder | None:
    """That of this process, if it has one."""
    return _claims.get(directory.resolve())


@contextmanager
def shared_with_script(directory: Path) -> Iterator[None]:
    """For a script that knows nothing of us. Our file steps aside before it writes that name."""
    _watch_writes()
    _shared.append(path := directory.expanduser().resolve())
    try:
        yield
    finally:
        _shared.remove(path)


@functools.cache
def _watch_writes() -> None:
    sys.addaudithook(audit_hook)


def audit_hook(event: str, args: tuple[Any, ...]) -> None:
    if event in _WRITES and _shared:
        with suppress(OSError, TypeError, ValueError):  # An error here would be the script's.
            if event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR):
                _step_aside(os.fsdecode(args[_WRITES[event]]))


def _step_aside(target: str) -> None:
    name = os.path.basename(target.rstrip(os.sep))
    for folder in filter(None, map(_claims.get, _shared)):
        path = folder.path / name
        in_the_way = name in folder.written and own_file(folder.path, name) == path
        if in_the_way and os.path.samefile(target, path) and not _is_our_call():
            path.rename(folder.path / (OWN_PREFIX + name))


def _is_our_call() -> bool:
    """Whether the call that the hook interrupted comes from us, through the standard library."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(3)))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next((p for p in packages if p not in sys.stdlib_module_names), "") == "olympus_obs"
