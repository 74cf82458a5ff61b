"""The program that this process runs, and the user's own files that it is made of.

Each file is read once, as early as it is seen, so that an edit during the run does not reach its
copy. Installed packages and data are never among them.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import re
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder, SourceFileLoader
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..masking import has_known_secret, is_secret, masked, masked_source, remember_environment
from ..problems import is_installed

MAX_FILE_BYTES = 2**20
#: A larger JSON or YAML file is taken for data.
MAX_SETTINGS_BYTES = 2**17
MAX_FILES, MAX_BYTES = 500, 10 * 2**20
LIMITS = "1 MB a file, 128 kB a JSON or YAML file, and 500 files or 10 MB in all"

_MAIN = "__main__"
_SETTINGS = re.compile(r"conf|cfg|param|setting|arg|opt", re.IGNORECASE)
_DATA = re.compile(
    r"(?<![a-z])(data|train|val|eval|test|dev|ann|label|vocab|corpus|sample|input|out|result"
    r"|metric|pred|log|save|cred)",
    re.IGNORECASE,
)


class Program(NamedTuple):
    #: What follows `python`, as in `["train.py", "--lr", "1"]` or `["-m", "tool"]`. Not masked.
    command: list[str]
    #: The working directory in which it began.
    cwd: str
    #: The script's absolute path. None in a notebook, with `-c`, or from standard input.
    script: str | None

    @property
    def root(self) -> Path:
        """The folder from which it imports."""
        in_cwd = self.script is None or self.command[:1] == ["-m"]
        return Path(self.cwd if in_cwd else os.path.dirname(self.script or ""))


class SourceFile(NamedTuple):
    path: str
    #: `"__main__"` for the script, and None for a JSON or YAML file.
    module: str | None
    #: Without secrets. None if the file is past a limit.
    data: bytes | None
    #: Whether a secret was masked in it.
    masked: bool = False
    #: Of `data`, whatever its line endings are.
    digest: str = ""


_launched: Program | None = None
#: The files as they were loaded, by path.
_loaded: dict[str, bytes] = {}
_seen: set[str] = set()
#: The user's modules by name, each with the spec that a reload would replace.
_modules: dict[str, tuple[object, SourceFile]] = {}


def program() -> Program:
    """What `launched` named, or else what Python was started with."""
    if _launched is not None:
        return _launched
    main, command, cwd = _fields(_MAIN), list(map(str, sys.argv)), ""
    with suppress(OSError):  # It was removed.
        cwd = os.getcwd()
    script = main.get("__file__")
    if main.get("__spec__") is not None:
        command[:1] = "-m", main["__spec__"].name.removesuffix(".__main__")
    elif command[:1] == ["-c"] and "-c" in sys.orig_argv:
        command = sys.orig_argv[sys.orig_argv.index("-c") :]
    elif script and command and script.endswith(os.sep + command[0]):
        cwd = script.removesuffix(os.sep + command[0])  # Even if the script has left it since.
    is_own = isinstance(script, str) and not is_installed(script) and os.path.isabs(script)
    return Program(command, cwd, os.path.normpath(str(script)) if is_own else None)


@contextmanager
def launched(command: Sequence[str], script: Path | None, data: bytes | None) -> Iterator[None]:
    """For a launcher that runs a program in this process. Modules are read as they are imported.

    Args:
        command: What would follow `python`.
        script: The script's file, if it has one.
        data: The bytes that were loaded from it. None has them read now.
    """
    global _launched
    path = None if script is None else os.path.abspath(script)
    _launched = Program(list(command), os.getcwd(), path)
    _entry_files.cache_clear()
    if path and data is not None:
        _loaded[path] = data
    sys.meta_path.insert(0, _Watcher)
    try:
        source_files()
        yield
    finally:
        _launched = None
        with suppress(ValueError):
            sys.meta_path.remove(_Watcher)


class _Watcher:
    """Finds nothing for the import system. It only reads what is about to be imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if path is None or not all(is_installed(str(folder) + os.sep) for folder in path):
            with suppress(Exception):  # The import itself will say what is wrong.
                origin = PathFinder.find_spec(name, path).origin  # type: ignore[union-attr]
                if origin and origin.endswith(".py") and not is_installed(origin):
                    _loaded[os.path.abspath(origin)] = _head(origin)


def note_loaded(path: str, data: bytes) -> None:
    """For a loader that runs `data` in place of what the file at `path` holds now."""
    _loaded[path] = data


def source_files() -> dict[str, SourceFile]:
    """The script, its settings files and the user's modules so far, by their names in `source/`."""
    running = program()
    root = running.root
    found = [
        *_entry_files(tuple(running.command), running.cwd, running.script),
        *_own_modules(root),
    ]
    files: dict[str, SourceFile] = {}
    paths: set[str] = set()
    room = MAX_BYTES
    for file in found:
        if file.path not in paths:
            paths.add(file.path)
            name = _name_of(file.path, file.module, str(root))
            while name in files:
                name = f"_/{name}"
            room -= len(file.data or b"")
            files[name] = file if room >= 0 and len(files) < MAX_FILES else file._replace(data=None)
    return files


def fingerprint() -> dict[str, str]:
    """A digest of each file, for `edited_since`. The script's is under `"__main__"`."""
    files = source_files().items()
    return {_MAIN if f.module == _MAIN else name: f.digest for name, f in files if f.digest}


def edited_since(saved: Mapping[str, str]) -> list[str]:
    """The names of the files that differ from an earlier `fingerprint()`.

    Another secret or other line endings are no edit. A module that is not imported yet is read
    from the disk. A file that only one side has does not count, since what names it has changed.
    """
    files, root = source_files(), program().root
    names = {_MAIN if file.module == _MAIN else name: name for name, file in files.items()}
    edited = []
    for key, digest in saved.items():
        name = names.get(key, key)
        file = files.get(name) or (_read(str(root / name), name) if name.endswith(".py") else None)
        if file and file.digest not in (digest, ""):
            edited.append(name)
    return edited


def _fields(module: str) -> dict[str, Any]:
    """Asking a lazy module for an attribute would import it."""
    found = sys.modules.get(module)
    return object.__getattribute__(found, "__dict__") if issubclass(type(found), ModuleType) else {}


def _own_modules(root: Path) -> list[SourceFile]:
    names = set(sys.modules.copy())
    reloaded = {name for name in _modules if _fields(name).get("__spec__") is not _modules[name][0]}
    new = names - _seen
    # Most modules are torch's, so each package is judged once.
    tops = {name.partition(".")[0] for name in new}
    installed = {top for top in tops if is_installed(str(_fields(top).get("__file__")))}
    for name in {name for name in new if name.partition(".")[0] not in installed} | reloaded:
        _modules.pop(name, None)
        spec = _fields(name).get("__spec__")
        path = _own_path(name, spec, root)
        if path and (file := _read(path, name, load=len(_modules) < MAX_FILES)):
            _modules[name] = spec, file
    _seen.clear()
    _seen.update(names)
    return [_modules[name][1] for name in sorted(_modules)]


def _own_path(name: str, spec: Any, root: Path) -> str | None:
    if not isinstance(getattr(spec, "loader", None), SourceFileLoader) or spec.name != name:
        return None
    path = str(spec.origin)
    if is_installed(path):
        return None
    path = os.path.abspath(path)
    # Debuggers, caches and libraries that generate code keep modules in such places.
    is_a_tools = f"{os.sep}." in path or name.startswith(("_", "sitecustomize", "pydev"))
    return None if is_a_tools and not Path(path).is_relative_to(root) else path


@functools.lru_cache(1)
def _entry_files(command: tuple[str, ...], cwd: str, script: str | None) -> list[SourceFile]:
    remember_environment()
    masked(command)  # Its secrets may recur in the files.
    files = [_read(script, _MAIN)] if script else []
    for before, word in pairwise(command):
        flag, _, name = word.rpartition("=")
        flag = flag or before * before.startswith("-")
        if name.lower().endswith((".json", ".yaml", ".yml")) and not is_secret(flag):
            file = _read(os.path.normpath(os.path.join(cwd, os.path.expanduser(name))), None)
            files += [file] if file and not _is_data(file, flag) else []
    return [file for file in files if file]


def _is_data(file: SourceFile, flag: str) -> bool:
    names = f"{flag} {os.path.basename(file.path)}"
    if _SETTINGS.search(names):
        return False
    if file.data is None or not file.path.lower().endswith(".json"):
        return file.data is None or bool(re.match(rb"(\s|#.*+|---)*+[-\[]", file.data))
    try:
        is_object = isinstance(json.loads(file.data), dict)
    except (ValueError, RecursionError):
        return True
    return not is_object or bool(_DATA.search(names)) or file.data.count(b",") > 500


def _head(path: str) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe would take the script's input.
        raise FileNotFoundError(path)
    with open(path, "rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def _read(path: str, module: str | None, load: bool = True) -> SourceFile | None:
    try:
        data = _loaded.pop(path) if path in _loaded else _head(path) if load else None
    except OSError:
        return None
    if data is None or len(data) > (MAX_FILE_BYTES if module else MAX_SETTINGS_BYTES):
        return SourceFile(path, module, None)
    return _safe(path, module, data)


def without_known_secrets(file: SourceFile) -> SourceFile:
    """A value may have turned out to be a secret since its file was read."""
    if file.data is None or not has_known_secret(file.data.decode(errors="replace")):
        return file
    again = _safe(file.path, file.module, file.data)
    return file._replace(data=again.data, masked=file.masked or again.masked)


def _safe(path: str, module: str | None, data: bytes) -> SourceFile:
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    except SyntaxError:
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    text = data.decode(encoding, "replace")
    safe = masked_source(text, ".py" if module else Path(path).suffix)
    digest = hashlib.sha256(re.sub("\r\n?", "\n", safe).encode()).hexdigest()[:16]
    data = data if safe == text else safe.encode(encoding, "replace")
    return SourceFile(path, module, data, safe != text, digest)


@functools.lru_cache(2 * MAX_FILES)
def _name_of(path: str, module: str | None, root: str) -> str:
    """A module from outside `root` gets the place from which it would be imported."""
    file = Path(path)
    if file.is_relative_to(root):
        return file.relative_to(root).as_posix()
    depth = (module or "").count(".") + (file.stem == "__init__")
    return "/".join(file.parts[1:][-1 - depth :])
