"""The observers of `--config`. The file is read before the script starts, and without torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .messages import refuse

if TYPE_CHECKING:
    from ..observers.observer import Observer

#: They stop, save or evaluate, which only a loop that calls the list can let them do.
_NEED_THE_LOOP = {"Checkpointer", "EarlyStopping", "TimeLimit", "Validation", "Evaluate"}
_NEED_THE_LOOP |= {"OptunaPruning", "TrialReporter", "TrialTable"}


class ConfiguredObservers:
    def __init__(self, path: Path) -> None:
        from ..config import load_config

        self._path, self._config = path, load_config(path)
        for name in _NEED_THE_LOOP.intersection(_types(self._config.get("observers"))):
            raise ValueError(self._cannot_work(name))

    def build(self) -> list[Observer]:
        """Once training begins, so that the file may name a class which the script imports."""
        from ..observers.observer_list import ObserverList

        try:
            observers = list(ObserverList.from_config(self._config))
        except (TypeError, KeyError, ValueError, ImportError) as error:
            refuse(f"{self._path}: {error}")
        for observer in observers:
            if not _NEED_THE_LOOP.isdisjoint(kind.__name__ for kind in type(observer).__mro__):
                refuse(self._cannot_work(type(observer).__name__))
        return observers

    def _cannot_work(self, name: str) -> str:
        return (
            f"{self._path}: {name} cannot work on an unedited script, since it has to steer the "
            "loop. Take it out, or give the script an ObserverList of its own."
        )


def _types(entries: Any) -> Iterator[str]:
    if isinstance(entries, str):
        yield entries
    elif isinstance(entries, Mapping):
        yield from [str(entries["type"])] if "type" in entries else _types([*entries.values()])
    elif isinstance(entries, Sequence):
        for entry in entries:
            yield from _types(entry)
