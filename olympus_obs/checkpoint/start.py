"""Which checkpoint a run goes on from. Finding it changes nothing; `make_way` then does."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..masking import masked
from ..problems import warn
from ..ranks import Ranks
from ..runs.checkpoints import (
    FOLDER,
    NOT_FINITE,
    SHARDS_SUFFIX,
    UNRESUMABLE,
    Damaged,
    copy_checkpoint,
    delete_unfinished,
    entries_in,
    entry_of,
    fingerprint_of,
    parts_of,
    read_checkpoint,
)
from ..runs.folder import RunFolder
from ..runs.trials import same_parameters
from .together import together


def checked_path(option: str, path: Any) -> Path:
    """Absolute, so that a loop may change the working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Checkpointer: {option} must be a file's path, not {path!r}.")
    if "://" in os.fspath(path):
        raise ValueError(f"Checkpointer: {option} must be a local path, not the URL {path!r}.")
    return Path(path).expanduser().absolute()


def checked_resume(resume: Any) -> bool | Path:
    if resume in (True, False, None):
        return bool(resume)
    if isinstance(resume, str) and not (set(resume) & set("./\\") or os.path.exists(resume)):
        raise ValueError(
            f"Checkpointer: resume must be True, False or a path, not the text {resume!r}."
        )
    return checked_path("resume", resume)


@dataclass
class Start:
    #: None for a fresh run.
    path: Path | None = None
    contents: dict[str, Any] = field(default_factory=dict)
    #: What `resume=path` named, if this run descends from that.
    origin: dict[str, Any] | None = None
    #: Whether `resume=path` chose this file, so that the folder's later ones have to go.
    chosen: bool = False
    #: Newer files that were passed over, and why.
    damaged: dict[Path, Damaged] = field(default_factory=dict)


def read_whole(path: Path, ranks: Ranks) -> dict[str, Any]:
    """Every rank gets the contents, or the same error. They share the checking of the shards."""
    with together(ranks, "reading a checkpoint"):
        contents = read_checkpoint(path)
        if contents.get("shards"):
            from .shards import verify_shards

            verify_shards(path, contents["shards"], ranks)
    return contents


def _newest_whole(folder: Path, ranks: Ranks) -> Start:
    start = Start()
    for entry in reversed(ranks.on_first("finding a checkpoint", lambda: entries_in(folder))):
        if entry.resumable:
            path = folder / entry.path.name
            try:
                start.contents = read_whole(path, ranks)
            except Damaged as error:
                start.damaged[path] = error
                continue
            start.path, start.origin = path, start.contents.get("origin")
            break
    return start


def find_start(
    folder: Path, resume: bool | Path, trial: str | None, may_restore: bool, ranks: Ranks
) -> Start:
    """`folder` holds the run's own checkpoints, and `trial` is its parameters as text."""
    start = _candidate(folder, resume, ranks)
    if start.path is None:
        return start
    if not may_restore:
        raise RuntimeError(
            f"{start.path.parent} holds another run's checkpoints. To go on from them, use "
            "epochs(), steps() or start_or_resume() in place of start_train(). To start "
            "afresh, use another folder, or resume=False, which keeps them in previous/."
        )
    saved = start.contents["trial"]
    saved = saved and json.dumps(masked(json.loads(saved)))  # An older one may hold secrets.
    if start.chosen or same_parameters(saved, trial):
        return start
    if ranks.rank == 0:
        warn(
            f"{folder.parent} holds a trial with other parameters: {saved}. "
            "This one starts afresh, and the old files go to previous/."
        )
    return Start(damaged=start.damaged)


def _candidate(folder: Path, resume: bool | Path, ranks: Ranks) -> Start:
    if not resume:
        return Start()
    own = _newest_whole(folder, ranks)
    if isinstance(resume, Path) and resume.resolve() not in (
        folder.resolve(),
        folder.parent.resolve(),
    ):
        origin = ranks.on_first("finding resume=", lambda: _origin_of(resume))
        return own if _descends(own.origin, origin) else _chosen(origin, ranks)
    if own.path is None and own.damaged:
        raise ValueError(
            f"Every checkpoint in {folder} is damaged: {', '.join(p.name for p in own.damaged)}. "
            "Put a whole copy there, or pass resume=False to start afresh."
        )
    return own


def _origin_of(path: Path) -> dict[str, Any]:
    path = (path.with_suffix(".pt") if path.suffix == SHARDS_SUFFIX else path).resolve()
    return {"path": str(path), "fingerprint": fingerprint_of(path) if path.is_file() else None}


def _descends(saved: dict[str, Any] | None, origin: dict[str, Any]) -> bool:
    """The named file may have been moved or pruned since, or replaced by another."""
    key = "fingerprint" if origin["fingerprint"] else "path"
    return saved is not None and saved[key] == origin[key]


def _chosen(origin: dict[str, Any], ranks: Ranks) -> Start:
    path = Path(origin["path"])
    if origin["fingerprint"] is None:  # A folder stands for its newest checkpoint.
        found = _newest_whole(path / FOLDER if (path / FOLDER).is_dir() else path, ranks)
        if found.path is None:
            why = "holds no whole checkpoint" if path.is_dir() else "does not exist"
            raise FileNotFoundError(
                f"Checkpointer cannot resume from {path}, which {why}. Nothing was changed. Name "
                "a checkpoint's file, or pass resume=True for this folder's newest."
            )
        for problem in found.damaged.values() if ranks.rank == 0 else ():
            warn(f"{problem}. Going on from {found.path.name}.")
        return Start(found.path, found.contents, origin, chosen=True)
    try:
        contents = read_whole(path, ranks)
    except Damaged as error:
        raise ValueError(f"{error}. Nothing was changed. Resume from another file.") from None
    if not {"objects", "observers", "ranks"} <= contents.keys():
        raise ValueError(f"{path} is no checkpoint of a Checkpointer, so no run can go on from it.")
    if path.stem.endswith(UNRESUMABLE) and ranks.rank == 0:
        warn(f"{path} was saved where no run can go on, so this resume is not exact.")
    return Start(path, contents, origin, chosen=True)


def is_foreign(start: Start, folder: Path) -> bool:
    """Whether the run branches off from a file that is not among its own checkpoints."""
    if start.path is None or not start.chosen:
        return False
    return entry_of(start.path) is None or start.path.parent != folder.resolve()


def make_way(start: Start, run: RunFolder, resume: bool) -> None:
    """On rank 0, once `start` is known to fit. It moves old files, and deletes no checkpoint."""
    folder = run.path / FOLDER
    for path, problem in start.damaged.items():
        warn(f"{problem}. Going on from {start.path.name if start.path else 'the start'}.")
        for part in parts_of(path):
            names = (part.name + f".{n}" * (n > 1) + ".damaged" for n in itertools.count(1))
            part.rename(next(folder / name for name in names if not (folder / name).exists()))
    delete_unfinished(folder)
    foreign = is_foreign(start, folder)
    own = entry_of(start.path) if start.path and not foreign else None
    later = [entry for entry in entries_in(folder) if own is None or entry.serial > own.serial]
    diverged = [entry.path.name for entry in later if entry.mark == NOT_FINITE]
    if diverged and resume and not start.chosen:
        instead = f"goes on from {own.path.name}, the last finite one" if own else "starts afresh"
        warn(f"The weights in the checkpoint {diverged[-1]} are not finite, so the run {instead}.")
    if own is None or start.chosen:
        run.set_aside(part for entry in later for part in parts_of(entry.path))
    if start.path is not None and foreign:
        _copy_best(start.path.parent, folder, (name for _, name in start.contents["best"]))


def _copy_best(source: Path, folder: Path, names: Iterable[str]) -> None:
    """The best so far stays the best until it is beaten, and the other run may prune its file."""
    for name in names:
        path = source / Path(name).name
        if entry_of(path) and path.is_file():
            copy_checkpoint(path, folder / path.name)
