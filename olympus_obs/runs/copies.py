"""`source/` in a run's folder, and its entry in `run.json`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..problems import warn
from .durable import errors_naming
from .folder import SOURCE_FOLDER, RunFolder, own_file
from .source import LIMITS, edited_since, source_files, without_known_secrets


class SourceCopies:
    """The copies that `entry` lists, which is as `update` gave it or as an edit has left it.

    `run.json` names a copy before it is written, so that no kill leaves one that seems another's.
    """

    def __init__(self, folder: RunFolder, entry: Any = None) -> None:
        self._folder = folder
        files = entry.get("files") if isinstance(entry, dict) else None
        self._files: dict[str, dict[str, Any]] = {
            name: file
            for name, file in (files.items() if isinstance(files, dict) else ())
            if isinstance(file, dict) and not Path(name).anchor and ".." not in Path(name).parts
        }
        self._warned = bool(files is not None and entry.get("left_out"))
        self._waiting: dict[str, bytes] = {}
        if self._files:
            folder.written.add(SOURCE_FOLDER)

    def edited(self) -> list[str]:
        """The names of the files that this process has otherwise."""
        digests = {name: str(file.get("digest")) for name, file in self._files.items()}
        files = source_files().items() if digests else ()
        scripts = [name for name, file in files if file.module == "__main__" and file.data]
        return edited_since(digests) + [name for name in scripts if name not in digests]

    def update(self) -> dict[str, Any]:
        """Adds the files that are new, and gives the entry. `write` then copies them."""
        files = source_files()
        for name, file in files.items():
            if name not in self._files and file.data is not None:
                fields = without_known_secrets(file)._asdict()
                self._waiting[name], self._files[name] = fields.pop("data"), fields
        left_out = [name for name in files if name not in self._files]
        if left_out and not self._warned:
            self._warned = True
            warn(f"source/ holds at most {LIMITS}, so it lacks {left_out[0]}. run.json lists all.")
        return {"files": dict(self._files), "left_out": left_out}

    def write(self) -> None:
        while self._waiting:
            name, data = self._waiting.popitem()
            with errors_naming(path := self._folder.place(SOURCE_FOLDER) / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)

    def move_all(self, move: Callable[[Path], object]) -> None:
        """What else someone has put among the copies stays."""
        folder = own_file(self._folder.path, SOURCE_FOLDER)
        for name in self._files:
            if (folder / name).is_file():
                move(folder / name)
            for parent in Path(name).parents:
                with suppress(OSError):
                    (folder / parent).rmdir()
        self._files = {}
