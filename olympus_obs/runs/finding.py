"""From the paths that a user names to the runs that they stand for."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .folder import TRIAL_PREFIX
from .info import INFO_FILE
from .rows import ROWS_FILE
from .run import Run

if TYPE_CHECKING:
    from .curves import Tracing

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder]

_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")
_RUN_FILES = (ROWS_FILE, INFO_FILE)
_NOT_RUNS = ("checkpoints", "previous", "rewound")


def listing(names: Sequence[str], limit: int = 30) -> str:
    """`names` for a message of one line."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more if names else "nothing"


def natural_order(text: str) -> tuple[list[float | str], str]:
    """A key for sorting that puts run2 before run10, and lr0.05 before lr0.1."""
    parts = _NUMBER.split(text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)], text


def named_folders(owner: str, given: Iterable[Folders]) -> list[Folder]:
    """The arguments of a function that takes folders and lists of them, as one list."""
    folders: list[Folder] = []
    for each in given:
        folders += each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
    for folder in folders:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"{owner} takes the paths of folders, not {folder!r:.60}.")
    if not folders:
        raise ValueError(f"{owner} got no folder. Name at least one: {owner}('runs/a').")
    return folders


def is_run(directory: Path) -> bool:
    # Unlike Path.is_file, this passes over a folder that may not be entered, such as lost+found.
    return any(os.path.isfile(directory / name) for name in _RUN_FILES)


def find_runs(path: Path) -> list[Path]:
    """The run at `path` and its trials, or else the runs directly inside it."""
    path = path.expanduser()
    if path.name in _RUN_FILES and path.is_file():
        return [path.parent]
    if not path.exists():
        parent = next(parent for parent in path.parents if parent.is_dir())
        raise ValueError(f"{path} does not exist. {parent}{os.sep} holds: {_contents(parent)}.")
    if not path.is_dir():
        raise ValueError(f"{path} is a file. Name a run's folder, the one that holds {ROWS_FILE}.")
    inside = [child for child in _children(path) if child.name not in _NOT_RUNS and is_run(child)]
    if is_run(path):
        return [path, *(child for child in inside if child.name.startswith(TRIAL_PREFIX))]
    if not inside:
        raise ValueError(
            f"{path} is no run: neither it nor a folder directly in it has {ROWS_FILE} or "
            f"{INFO_FILE}. It holds: {_contents(path)}."
        )
    return inside


def load_runs(
    paths: Iterable[Folder],
    *,
    table_rows: int | None = 0,
    curves: Tracing | None = None,
    modes: Mapping[str, str] | None = None,
) -> list[Run]:
    """Each run that `paths` stand for, once, read to its end and with a label of its own."""
    directories: dict[Path, Path] = {}
    for path in _as_counted([os.fspath(path) for path in paths]):
        for directory in find_runs(Path(path)):
            directories.setdefault(directory.resolve(), directory)
    runs = [
        Run(path, table_rows=table_rows, curves=curves, modes=modes)
        for path in directories.values()
    ]
    for run in _sharing_a_label(runs):
        run.label = run.directory.resolve().name
    for run in _sharing_a_label(runs):
        run.label = str(run.directory)
    return [run.load() for run in runs]


def _as_counted(paths: list[str]) -> list[str]:
    """A shell's `*` gives run10 before run2, which is undone. Any other order is the user's."""
    alike: dict[str, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        alike[_NUMBER.sub("0", path)].append(index)
    ordered = list(paths)
    for places in alike.values():
        names = [paths[index] for index in places]
        # In most locales a shell sorts as if there were no punctuation.
        if names in (sorted(names), sorted(names, key=lambda name: re.sub(r"[\W_]", "", name))):
            for index, name in zip(places, sorted(names, key=natural_order), strict=True):
                ordered[index] = name
    return ordered


def _sharing_a_label(runs: list[Run]) -> list[Run]:
    counts = Counter(run.label for run in runs)
    return [run for run in runs if counts[run.label] > 1]


def _children(directory: Path) -> list[Path]:
    return sorted(directory.iterdir(), key=lambda path: natural_order(path.name))


def _contents(directory: Path) -> str:
    shown = [path for path in _children(directory) if not path.name.startswith(".")]
    return listing([path.name + os.sep * os.path.isdir(path) for path in shown], 12)
