"""From the paths that a user names to the runs that they stand for."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .folder import OWN_PREFIX, TRIAL_PREFIX, own_file
from .info import INFO_FILE
from .rows import ROWS_FILE
from .run import Run
from .search import read_search

if TYPE_CHECKING:
    from .curves import Tracing

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder]

_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")
_RUN_FILES = (ROWS_FILE, INFO_FILE)
_SET_ASIDE = ("previous", "rewound")
_PARTS_OF_A_RUN = ("checkpoints", "media", "source")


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
    return any(os.path.isfile(own_file(directory, name)) for name in _RUN_FILES)


def find_runs(path: Path, *, inner: bool = False, unlogged: bool = False) -> list[Path]:
    """The run at `path` and its trials, or else the runs at any depth below it.

    `inner` adds the other runs below a run at `path`, and `unlogged` the folders of a search's
    trials that logged nothing, which may not exist.
    """
    path = path.expanduser()
    if path.name.removeprefix(OWN_PREFIX) in _RUN_FILES and path.is_file():
        return [path.parent]
    if not path.exists():
        parent = next(parent for parent in path.parents if parent.is_dir())
        raise ValueError(f"{path} does not exist. {parent}{os.sep} holds: {_contents(parent)}.")
    if not path.is_dir():
        raise ValueError(f"{path} is a file. Name a run's folder, the one that holds {ROWS_FILE}.")
    only = TRIAL_PREFIX if is_run(path) and not inner else ""
    found = list(_walk(path, set(), unlogged, only))
    if not found and unlogged and (search := read_search(path.resolve().parent)):
        found = [path] * (path.resolve().name in search.trials)
    if not found:
        raise ValueError(
            f"{path} is no run: neither it nor a folder in it has {ROWS_FILE} or "
            f"{INFO_FILE}. It holds: {_contents(path)}."
        )
    return found


def find_run(path: Path) -> Path:
    """The one run that `path` stands for."""
    found = find_runs(path)
    if len(found) > 1 and not is_run(path.expanduser()):
        names = listing([str(each) for each in found], 5)
        raise ValueError(f"{path} holds {len(found):,} runs. Name one of them: {names}.")
    return found[0]


def _walk(directory: Path, seen: set[str], unlogged: bool, only: str = "") -> Iterator[Path]:
    """Goes into the folders whose names start with `only`. Links may lead in a circle."""
    if (real := os.path.realpath(directory)) in seen:
        return
    seen.add(real)
    if here := is_run(directory):
        yield directory
    if not os.access(directory, os.R_OK | os.X_OK):
        return
    with os.scandir(directory) as entries:
        names = {entry.name for entry in entries if entry.is_dir() and entry.name[0] != "."}
    names -= {*_SET_ASIDE, *(_PARTS_OF_A_RUN if here else ())}
    trials = search.trials if unlogged and names and (search := read_search(directory)) else {}
    for name in sorted({*names, *trials}, key=natural_order):
        if name.startswith(only):
            below = list(_walk(directory / name, seen, unlogged))
            yield from below or [directory / name] * (name in trials)


def load_runs(
    paths: Iterable[Folder],
    *,
    table_rows: int | None = 0,
    curves: Tracing | None = None,
    modes: Mapping[str, str] | None = None,
    inner: bool = False,
) -> list[Run]:
    """Each run that `paths` stand for, once, read to its end and labelled by its folder."""
    named = [Path(path).expanduser() for path in _as_counted([os.fspath(path) for path in paths])]
    search_in = functools.cache(read_search)
    runs: dict[Path, Run] = {}
    for path in named:
        found = find_runs(path, inner=inner, unlogged=True)
        top = path if path.is_dir() else path.parent
        # Below a single folder of runs, that folder's name would only be repeated.
        start = Path(os.path.abspath(top)).name if len(named) > 1 or top in found else ""
        for directory in found:
            if (real := directory.resolve()) in runs:
                continue
            runs[real] = run = Run(
                directory, table_rows=table_rows, curves=curves, modes=modes, search_in=search_in
            )
            run.label = (start / directory.relative_to(top)).as_posix()
    counts = Counter(run.label for run in runs.values())
    for run in runs.values():
        run.label = run.label if counts[run.label] == 1 else str(run.directory)
    return [run.load() for run in runs.values()]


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


def _contents(directory: Path) -> str:
    shown = [path for path in directory.iterdir() if not path.name.startswith(".")]
    shown.sort(key=lambda path: natural_order(path.name))
    return listing([path.name + os.sep * os.path.isdir(path) for path in shown], 12)
