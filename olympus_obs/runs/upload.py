"""Copying a run's files to another file system."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import uuid4

from ..masking import masked, masked_text
from ..problems import require, warn
from .durable import replacing
from .folder import CSV_FILE, OWN_PREFIX, SOURCE_FOLDER, TEXT_FILE, TRIAL_PREFIX, is_ours, own_file
from .info import INFO_FILE, read_info
from .media import MEDIA_FOLDER, media_file
from .rows import ROWS_FILE

_CHECKPOINTS = "checkpoints/"
_SHARDS = ".shards"
_JOURNALS = (ROWS_FILE, TEXT_FILE)
#: A run writes these anew as it goes, so its older copies of them hold nothing more.
_REWRITTEN = (INFO_FILE, CSV_FILE, _CHECKPOINTS)
_FOREIGN_FOLDERS = ("previous", "rewound", "wandb")
_BLOCK_BYTES = 2**22
#: These have no folders to make. Asked for one, they create the bucket, also a mistyped one.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "cos", "tos"}


class Destination:
    """An fsspec URL, under which each run has a folder. `name` is that folder's path in it."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        suffixes: str | Iterable[str],
        keep_local: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        require("fsspec", "remote")
        if not isinstance(url, str | os.PathLike):
            raise TypeError(f"Logger: out_dir is a URL or a folder, not {url!r}.")
        if not isinstance(storage_options or {}, Mapping):  # It may hold secrets.
            kind = type(storage_options).__name__
            raise TypeError(f"Logger: storage_options is a dict, not a {kind}.")
        is_many = isinstance(suffixes, Iterable) and not isinstance(suffixes, str)
        self._suffixes: tuple[Any, ...] = tuple(suffixes) if is_many else (suffixes,)
        if not self._suffixes or not all(isinstance(s, str) and s for s in self._suffixes):
            raise ValueError(f"Logger: out_suffix lists endings such as '.csv', not {suffixes!r}.")
        self._url, self._keep_local = os.fspath(url), keep_local
        if not self._url:
            raise ValueError("Logger: out_dir is empty. Give a URL or a folder, or None.")
        self._options = {**(storage_options or {})}
        masked([self._url, self._options])  # From here on, their secrets are known.
        # Most file systems check nothing until they are used, which would be after the training.
        try:
            fs, self._root = self._connect()
            _make_folder(fs, self._root)
            fs.pipe_file(probe := self._folder(f".olympus_obs-{uuid4().hex}"), b"probe")
            fs.rm_file(probe)
        except ImportError:
            raise
        except Exception as error:
            raise ValueError(
                f"Logger cannot write to out_dir: {masked_text(repr(error))}. Check it and "
                "storage_options. A bucket must exist already."
            ) from None

    def check(self, directory: Path, name: str) -> None:
        """Refuses a copy that would lie in `directory` itself."""
        fs, _ = self._connect()
        target = self._folder(name)
        if "local" in fs.protocol and Path(target).resolve().is_relative_to(directory.resolve()):
            raise _own_folder(directory)

    def restore(self, directory: Path, name: str, run_id: str) -> None:
        """Brings back the logs that `keep_local=False` removed, so that a resume adds to them."""
        names = [INFO_FILE, *_JOURNALS]
        missing = [n for n in names if not own_file(directory, n).exists()]
        missing += [OWN_PREFIX + n for n in names if not is_ours(directory, n)]
        if not missing:
            return
        copy = _Copy(self._connect()[0], self._folder(name))
        # Another run of the same name may have displaced it.
        found = copy if copy.run_id() in (run_id, None) else copy.displaced(run_id)
        if found is None:
            return
        # The logs come last, so that a fetch that is cut short is tried again.
        media = [file for file in found.files(MEDIA_FOLDER) if media_file(file)]
        for file in (*media, *filter(found.has, missing)):
            if not (directory / file).exists():
                (directory / file).parent.mkdir(exist_ok=True)
                with replacing(directory / file) as local, found.open(file) as remote:
                    shutil.copyfileobj(remote, local, _BLOCK_BYTES)

    def upload(self, directory: Path, name: str) -> None:
        """Nothing is removed until every file has been copied and read back, and only ours are."""
        self.check(directory, name)
        copy = _Copy(self._connect()[0], self._folder(name))
        # Links, mounts and chained URLs can lead back here in ways that no path shows.
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".") as probe:
            if copy.has(Path(probe.name).name):
                raise _own_folder(directory)
        found = (p for p in directory.rglob("*") if p.is_file() and not p.is_symlink())
        files = self._chosen(path.relative_to(directory).as_posix() for path in found)
        displaced = self._make_way(copy, directory, files)
        # What a log or a checkpoint's file refers to arrives before it.
        for file in sorted(files, key=lambda file: -file.count("/")):
            copy.put(directory / file, file)
        if not self._keep_local:
            ours = {file for file in files if media_file(file) or _is_log(directory, file)}
            for file in sorted(files, key=lambda file: file.count("/")):
                if file in ours:
                    _remove(directory / file)
        if displaced:
            warn(
                f"The copy of {name} in out_dir had lines that the logs in {directory} lack. "
                f"That copy is now in {displaced}."
            )

    def _make_way(self, copy: _Copy, directory: Path, files: list[str]) -> str | None:
        """Sets aside what the upload would destroy. Says where, if logs lost lines."""
        theirs, ours = copy.run_id(), read_info(directory).get("id")
        if theirs not in (ours, None):
            copy.set_aside(self._chosen(copy.files()))
            return None
        precious = [
            file
            for file in files
            if theirs is None or not file.removeprefix(OWN_PREFIX).startswith(_REWRITTEN)
        ]
        lost = [f for f in precious if copy.has(f) and not copy.begins(directory / f, f)]
        aside = copy.set_aside(lost)
        return aside if set(lost) & set(_JOURNALS) else None

    def _chosen(self, files: Iterable[str]) -> list[str]:
        """This run's files with the suffixes. A trial or another run inside makes its own copy."""
        paths = sorted(map(PurePosixPath, files))
        inner_runs = {path.parent for path in paths if path.name == INFO_FILE and path.parent.name}
        return [
            str(path)
            for path in paths
            if self._wanted(path)
            and path.parts[0] not in _FOREIGN_FOLDERS
            and not str(path.parent).startswith(TRIAL_PREFIX)
            and inner_runs.isdisjoint(path.parents)
        ]

    def _wanted(self, path: PurePosixPath) -> bool:
        """Media go with the log that names them, and a folder of shards with the `.pt` files."""
        if media_file(str(path)) and ROWS_FILE.endswith(self._suffixes):
            return True
        if path.parts[0].removeprefix(OWN_PREFIX) == SOURCE_FOLDER and path.parent.name:
            return ".py" in self._suffixes
        # A hidden file among the shards is their index, without which they cannot be read.
        if path.match(f"{_CHECKPOINTS}[!.]*{_SHARDS}/*"):
            return path.parent.with_suffix(".pt").name.endswith(self._suffixes)
        hidden = any(part.startswith(".") for part in path.parts)
        return path.name.endswith(self._suffixes) and not hidden

    def _connect(self) -> Any:
        # A connection or a listing from the start of a long run would be stale by its end.
        options = {**self._options, "skip_instance_cache": True}
        return require("fsspec", "remote").core.url_to_fs(self._url, **options)

    def _folder(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if self._root else name


class _Copy:
    """A run's remote folder. It avoids fsspec's `put` and `mv`, which read `[` as a pattern."""

    def __init__(self, fs: Any, folder: str) -> None:
        self._fs, self._folder = fs, folder

    def has(self, file: str) -> bool:
        return bool(self._fs.exists(f"{self._folder}/{file}"))

    def files(self, inside: str = "") -> list[str]:
        if inside and not self.has(inside):
            return []
        listed_as = self._fs.info(self._folder)["name"].rstrip("/")
        paths = self._fs.find(f"{self._folder}/{inside}".rstrip("/"))
        return [path.removeprefix(f"{listed_as}/") for path in paths]

    def open(self, file: str) -> Any:
        return self._fs.open(f"{self._folder}/{file}", "rb")

    def run_id(self) -> Any:
        if not (name := next(filter(self.has, (OWN_PREFIX + INFO_FILE, INFO_FILE)), None)):
            return None
        with self.open(name) as remote:
            text = remote.read()
        try:
            return json.loads(text)["id"]
        except (ValueError, KeyError, TypeError):  # An upload was cut short, or it is not ours.
            return None

    def displaced(self, run_id: str) -> _Copy | None:
        """The newest copy of that run in `previous/`."""
        folders = itertools.takewhile(self.has, (f"previous/{n}" for n in itertools.count(1)))
        copies = [_Copy(self._fs, f"{self._folder}/{folder}") for folder in folders]
        return next((copy for copy in reversed(copies) if copy.run_id() == run_id), None)

    def begins(self, path: Path, file: str) -> bool:
        """Whether the copy is `path`, or the start of it."""
        with path.open("rb") as local, self.open(file) as remote:
            return _begins(local, remote)

    def put(self, path: Path, file: str) -> None:
        with path.open("rb") as local:
            self._write(local, file)

    def set_aside(self, files: list[str]) -> str | None:
        if not files:
            return None
        aside = next(p for n in itertools.count(1) if not self.has(p := f"previous/{n}"))
        for file in files:
            with self.open(file) as source:
                self._write(source, f"{aside}/{file}")
        # While anything of that run is left, `run.json` must be there to say whose it is.
        for file in sorted(files, key=lambda file: file == INFO_FILE):
            self._fs.rm_file(f"{self._folder}/{file}")
        return f"{self._folder}/{aside}"

    def _write(self, source: Any, file: str) -> None:
        target = f"{self._folder}/{file}"
        _make_folder(self._fs, target.rpartition("/")[0])
        with self._fs.open(target, "wb") as remote:
            shutil.copyfileobj(source, remote, _BLOCK_BYTES)
        source.seek(0)
        with self.open(file) as remote:
            if not _begins(source, remote) or source.read(1):
                raise OSError(f"{target} differs from what was written. The original is kept.")


def _is_log(directory: Path, file: str) -> bool:
    name = file.removeprefix(OWN_PREFIX)
    return own_file(directory, name) == directory / file and is_ours(directory, name)


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except PermissionError:  # Windows removes no file that is open.
        warn(f"{path} was copied, but cannot be removed. Does another program have it open?")


def _make_folder(fs: Any, path: str) -> None:
    layer = fs
    while layer is not None:  # A cache or a prefix wraps the file system that stores the files.
        protocols = [layer.protocol] if isinstance(layer.protocol, str) else layer.protocol
        if _OBJECT_STORES.intersection(protocols):
            return
        layer = getattr(layer, "fs", None)
    fs.makedirs(path, exist_ok=True)


def _begins(whole: Any, part: Any) -> bool:
    while block := part.read(_BLOCK_BYTES):
        if whole.read(len(block)) != block:
            return False
    return True


def _own_folder(directory: Path) -> ValueError:
    return ValueError(
        f"Logger: out_dir would put the copy in the run's own folder, {directory}. "
        "Choose an out_dir elsewhere."
    )
