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


class AfterImport:
    """While it is entered, it calls `action` with the module `name` as soon as that is imported.

    It waits until no module of ours is only half imported, since `action` may need one.
    """

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action = name, action
        self._finding = False
        self._depth = 0

    def __enter__(self) -> None:
        if self._name in sys.modules:
            self._action(sys.modules[self._name])
        else:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (name == self._name or name.startswith("olympus_obs.")) or self._finding:
            return None
        self._finding = True
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        original = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            loader.exec_module = original
            self._depth += 1
            try:
                original(module)
            finally:
                self._depth -= 1
            if not self._depth and self._name in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action(sys.modules[self._name])

        loader.exec_module = exec_module
