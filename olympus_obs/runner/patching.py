"""Wrapping a library's functions once the script has imported it. Nothing is imported for this."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """In the block, a call of `owner.name(...)` is one of `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


_OURS = "olympus_obs."


class _Imports:
    """One finder for all who wait, since Python asks every finder at every import."""

    def __init__(self) -> None:
        self.waiting: list[tuple[str, Callable[[ModuleType], object]]] = []
        self._finding: set[str] = set()
        self._loading: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_wanted = name.startswith(_OURS) or name in dict(self.waiting)
        if not is_wanted or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            self._follow(name, spec.loader)
        return spec

    def _follow(self, name: str, loader: Any) -> None:
        original = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            loader.exec_module = original
            self._loading.add(name)
            try:
                original(module)
            finally:
                self._loading.discard(name)
            if not any(each.startswith(_OURS) for each in self._loading.copy()):
                self._act()

        loader.exec_module = exec_module

    def _act(self) -> None:
        for entry in self.waiting.copy():
            name, action = entry
            if name in sys.modules and name not in self._loading and entry in self.waiting:
                self.waiting.remove(entry)
                action(sys.modules[name])


_imports = _Imports()


@contextmanager
def after_import(name: str, action: Callable[[ModuleType], object]) -> Iterator[None]:
    """In the block, `action` is called with the module `name` as soon as that is imported.

    It waits until no module of ours is only half imported, since `action` may need one.
    """
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _imports.waiting.append((name, action))
        if _imports not in sys.meta_path:
            sys.meta_path.insert(0, _imports)
    try:
        yield
    finally:
        with suppress(ValueError):
            _imports.waiting.remove((name, action))
        if not _imports.waiting and _imports in sys.meta_path:
            sys.meta_path.remove(_imports)
