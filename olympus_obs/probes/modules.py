"""Watching which modules a function runs, and on which it calls `train` or `eval`."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..problems import no_warnings

T = TypeVar("T")
Told = Callable[[nn.Module], object]


class Shared:
    """A change of the whole process, which its first user makes and its last one undoes."""

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change, self._undo = contextmanager(change), ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@Shared
def _forced_eager() -> Iterator[None]:
    with (
        torch.compiler.set_stance("force_eager"),
        no_warnings("Using `torch.compile.*global hooks"),
    ):
        yield


def uncompiled() -> AbstractContextManager[None]:
    """Compiled code runs as it was written, so that it can be watched and is not compiled anew."""
    # Without that import nothing is compiled, and it takes a second.
    return _forced_eager if "torch._dynamo" in sys.modules else nullcontext()


#: The watches whose `call` is under way, by process and thread.
_CALLING: dict[tuple[int, int], ModuleWatch] = {}


def _here() -> tuple[int, int]:
    """A forked worker of a loader has its parent's thread number."""
    return os.getpid(), threading.get_ident()


@Shared
def _train_is_watched() -> Iterator[None]:
    train = nn.Module.train

    @functools.wraps(train)
    def watched_train(module: nn.Module, mode: bool = True) -> Any:
        if not torch.compiler.is_compiling() and (watch := _CALLING.get(_here())):
            watch.on_train(module)
        return train(module, mode)

    nn.Module.train = watched_train  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        nn.Module.train = train  # type: ignore[method-assign]


class ModuleWatch:
    """Tells of a module before it first runs, and before each change of its mode; and in the first
    `call`, after its forward pass.

    It does so only inside `call`, and only for the calling thread.
    """

    def __init__(self, on_run: Told, on_train: Told, on_return: Told) -> None:
        self._on_run, self.on_train, self._on_return = on_run, on_train, on_return
        self._ran: set[nn.Module] = set()
        self._hook = ExitStack()
        self._first = True
        self._compiled = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with _train_is_watched, self._hook:
            self._hook.enter_context(register_module_forward_pre_hook(self._before_forward))
            yield

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Compiled code runs uncompiled in the first call. If there is any, later calls are not
        watched for new modules, since a hook would become a part of what is compiled.
        """
        outer, _CALLING[here] = _CALLING.get(here := _here()), self
        try:
            if not self._first:
                return function(*args)
            with uncompiled(), register_module_forward_hook(self._after_forward):
                result = function(*args)
            self._first = False
            if self._compiled:
                self._hook.close()
            return result
        finally:
            del _CALLING[here]
            if outer is not None:
                _CALLING[here] = outer

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or module in self._ran:
            return
        if _CALLING.get(_here()) is self:
            for each in reversed(self._callers()):
                if each not in self._ran:
                    self._ran.add(each)
                    self._on_run(each)

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and _CALLING.get(_here()) is self:
            self._on_return(module)

    def _callers(self) -> list[nn.Module]:
        """New modules with a method under way, innermost first. No hook sees `generate()`."""
        found = []
        frame: FrameType | None = sys._getframe(1)  # This one's locals would hold itself.
        while frame is not None and frame.f_code is not ModuleWatch.call.__code__:
            self._compiled |= frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
            is_method = frame.f_code.co_varnames[:1] == ("self",)
            if is_method and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                if owner in self._ran:  # Its own callers were found when it first ran.
                    break
                found.append(owner)
            frame = frame.f_back
        return found
