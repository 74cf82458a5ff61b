"""A run's checkpoints on rank 0: the one to resume from, and writing the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ..problems import warn
from ..runs.checkpoints import Damaged, entries_in, prune, read_checkpoint, write_checkpoint


def newest_whole(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The checkpoint to go on from. Damaged newer ones are renamed, and so kept but ignored."""
    damaged: dict[Path, Damaged] = {}
    for entry in reversed(entries_in(folder)):
        if not entry.resumable:
            continue
        try:
            contents = read_checkpoint(entry.path)
        except Damaged as error:
            damaged[entry.path] = error
            continue
        for path, problem in damaged.items():
            warn(f"{problem}. Going on from {entry.path.name}.")
            path.rename(path.with_name(path.name + ".damaged"))
        return entry.path, contents
    if damaged:
        raise ValueError(
            f"Every checkpoint in {folder} is damaged: {', '.join(p.name for p in damaged)}. "
            "Put a whole copy there, or pass resume=False to start afresh."
        )
    return None


class Shelf:
    """At most one write is under way. Its failure is raised by the next call here."""

    def __init__(self, keep_last: int) -> None:
        self._keep_last = keep_last
        self._pending: Future[None] | None = None

    def write(self, path: Path, contents: Mapping[str, Any], best: Collection[str]) -> None:
        write_checkpoint(path, contents)
        prune(path.parent, self._keep_last, best)

    def write_behind(
        self,
        path: Path,
        contents: Mapping[str, Any],
        best: Collection[str],
        failed: Callable[[], None],
    ) -> None:
        pool = ThreadPoolExecutor(1, "olympus_obs checkpoint")
        self._pending = pool.submit(self.write, path, contents, best)
        self._pending.add_done_callback(lambda future: failed() if future.exception() else None)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        if self._pending is not None:
            wait([self._pending])

    def check(self, *, wait: bool) -> None:
        if self._pending is not None and (wait or self._pending.done()):
            self.wait()
            pending, self._pending = self._pending, None
            pending.result()
