"""The probe of forward passes. It runs for every module, so subscribe to it only for a while."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from itertools import count
from types import FrameType
from typing import Any
from weakref import ref

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from . import private
from .events import ModuleCalled
from .stream import LOCAL

_MOST_EVENTS = 100_000  # No loss may come to end the watch.


def _called(module: Module, is_whole: bool = False) -> ModuleCalled:
    own = (id(each) for each in module._parameters.values() if each is not None)
    held = partial(_held_by, weak := ref(module))
    return ModuleCalled(weak, tuple(held() if is_whole else own), held)


def _held_by(weak: ref[Module]) -> list[int]:
    parts = () if (module := weak()) is None else Module.modules(module)
    return [id(each) for part in parts for each in part._parameters.values() if each is not None]


def _before_forward(module: Module, args: tuple[Any, ...]) -> None:
    if not is_dynamo_compiling() and ModuleCalled in (stream := LOCAL.stream).handlers:
        stream.emit(_called, module)


def _follow_calls(undo: ExitStack) -> None:
    """A global hook makes a compiled module warn, and recompile. Python's profiler sees this
    thread's calls of modules as well, until one enters compiled code, which counts as a whole.
    """
    events, call = count(), Module.__call__.__code__

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        if next(events) > _MOST_EVENTS:
            sys.setprofile(None)
        elif event == "call" and ModuleCalled in (stream := LOCAL.stream).handlers:
            if enters := frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
                sys.setprofile(None)
            if enters or frame.f_code is call:
                module: Any = frame.f_locals.get("self")
                if issubclass(type(module), Module) and "_modules" in vars(module):
                    stream.emit(_called, module, "_orig_mod" in module._modules)

    def remove() -> None:
        if sys.getprofile() is profile:
            sys.setprofile(None)

    private.never_compile(profile)
    undo.callback(remove)
    sys.setprofile(profile)


def install(undo: ExitStack) -> None:
    if not private.has_compiled():
        private.never_compile(_before_forward)
        undo.callback(register_module_forward_pre_hook(_before_forward).remove)
    elif sys.getprofile() is None:
        _follow_calls(undo)
