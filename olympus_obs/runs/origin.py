"""Where a run came from: `origin` in `run.json`. What is slow to find is found once a process."""

from __future__ import annotations

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from .. import __version__
from ..masking import masked
from .source import program, source_files

_GIT_SECONDS = 2


class Git(TypedDict):
    commit: str
    #: Whether a tracked file was changed, or some of the source is untracked. None if git was slow.
    dirty: bool | None


class Origin(TypedDict):
    command: list[str]
    cwd: str
    python: str
    packages: dict[str, str]
    git: Git | None
    host: str
    devices: list[str]


def origin() -> Origin:
    """That of a run which starts now, without secrets."""
    running = program()
    files = tuple((file.path, file.digest) for file in source_files().values())
    return {
        "command": masked(running.command),
        "cwd": running.cwd,
        "python": platform.python_version(),
        "packages": imported_packages(),
        "git": _git(running.root, files),
        "host": platform.node(),
        "devices": devices(),
    }


def devices() -> list[str]:
    """The names of the accelerators, if the process has begun to use them. This starts none."""
    backends = (sys.modules.get(name) for name in ("torch.cuda", "torch.xpu"))
    used = [backend for backend in backends if backend and backend.is_initialized()]
    names = [each.get_device_name(i) for each in used for i in range(each.device_count())]
    return names or ["cpu"]


def imported_packages() -> dict[str, str]:
    """The versions of the distributions that were imported so far, by their names on PyPI."""
    return dict(_imported(len(sys.modules), tuple(sys.path)))


@functools.lru_cache(1)
def _imported(module_count: int, path: tuple[str, ...]) -> dict[str, str]:
    installed = _installed(path)
    found = [pair for module in sys.modules.copy().keys() & installed for pair in installed[module]]
    return dict(sorted([*found, ("olympus-obs", __version__)]))


def installed_packages() -> dict[str, str]:
    """The versions of all distributions, under the names that `imported_packages` gives."""
    found = (pair for pairs in _installed(tuple(sys.path)).values() for pair in pairs)
    return dict(found) | {"olympus-obs": __version__}


def _installed(path: Iterable[str]) -> dict[str, list[tuple[str, str]]]:
    """By top-level module. The earlier folder wins, as it does for an import."""
    return {k: v for folder in reversed(list(path)) for k, v in _distributions(str(folder)).items()}


@functools.lru_cache(256)
def _distributions(folder: str) -> dict[str, list[tuple[str, str]]]:
    """`importlib.metadata` would parse every package's list of files, which takes a second."""
    found = defaultdict(list)
    entries = set(os.listdir(folder or ".")) if os.access(f"{folder or '.'}/.", os.R_OK) else set()
    for entry in entries:
        if parts := re.fullmatch(r"([^-]+)-([^-]+).*\.(dist|egg)-info", entry):
            name, modules = parts[1].lower(), set[str]()
            with suppress(OSError):
                modules = {name} if name in entries else _top_level(Path(folder, entry))
            for module in modules or {name}:
                found[module].append((re.sub("[_.]+", "-", name), parts[2]))
    return dict(found)


def _top_level(metadata: Path) -> set[str]:
    listing = metadata / "top_level.txt"
    if listing.exists():
        return set(listing.read_text("utf-8", "replace").split())
    files = (metadata / "RECORD").read_text("utf-8", "replace")
    return set(re.findall(r"(?m)^(\w+)(?:/__init__)?\.py,", files))


@functools.lru_cache(1)
def _git(root: Path, files: tuple[tuple[str, str], ...]) -> Git | None:
    """`files` has each source file's path and digest, so a reloaded module renews the answer."""
    head = _ask_git(root, "rev-parse", "--show-toplevel", "HEAD")
    if not head:
        return None
    top, _, commit = head.rpartition("\n")
    real = (os.path.realpath(path) for path, _ in files)
    inside = [path for path in real if Path(path).is_relative_to(top)]
    changes = _ask_git(root, "status", "--porcelain", "--untracked-files=no")
    if changes == "" and inside:
        changes = _ask_git(root, "ls-files", "--others", "--exclude-standard", "--", *inside)
    return {"commit": commit, "dirty": None if changes is None else bool(changes)}


def _ask_git(root: Path, *arguments: str) -> str | None:
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # To search the path itself, `subprocess` makes Python forget which warnings it has shown.
    if not (git := shutil.which("git")):
        return None
    command = [os.path.abspath(git), "--no-optional-locks", "--literal-pathspecs", *arguments]
    try:
        answer = subprocess.check_output(command, cwd=root, timeout=_GIT_SECONDS, **options)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(answer).strip()
