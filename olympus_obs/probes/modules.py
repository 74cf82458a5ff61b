"""Watching which modules a function runs, and on which it calls `train` or `eval`."""

from __future__ import annotations

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..models import uncompiled

T = TypeVar("T")


def _here() -> tuple[int, int]:
    """A forked worker of a loader has its parent's thread number."""
    return os.getpid(), threading.get_ident()


class ModuleWatch:
    """Tells of a module before it first runs, and before each change of its mode.

    It does so only inside `call`, and only for the calling thread.
    """

    def __init__(
        self, on_run: Callable[[nn.Module], None], on_train: Callable[[nn.Module, bool], None]
    ) -> None:
        self._on_run, self._on_train = on_run, on_train
        self._ran: set[nn.Module] = set()
        self._thread: tuple[int, int] | None = None
        self._hook = ExitStack()
        self._first = True
        self._compiled = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        train = nn.Module.train

        @functools.wraps(train)
        def watched_train(module: nn.Module, mode: bool = True) -> Any:
            if not torch.compiler.is_compiling() and self._thread == _here():
                self._on_train(module, mode)
            return train(module, mode)

        with self._hook:
            self._hook.enter_context(register_module_forward_pre_hook(self._before_forward))
            nn.Module.train = watched_train  # type: ignore[method-assign,assignment]
            try:
                yield
            finally:
                nn.Module.train = train  # type: ignore[method-assign]

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Compiled code runs uncompiled in the first call. If there is any, later calls are not
        watched for new modules, since a hook would become a part of what is compiled.
        """
        self._thread = _here()
        try:
            if not self._first:
                return function(*args)
            with uncompiled(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
                result = function(*args)
            self._first = False
            if self._compiled:
                self._hook.close()
            return result
        finally:
            self._thread = None

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or module in self._ran:
            return
        if self._thread == _here():
            for each in reversed(self._callers()):
                if each not in self._ran:
                    self._ran.add(each)
                    self._on_run(each)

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
