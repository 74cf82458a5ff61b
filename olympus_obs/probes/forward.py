"""The probe of forward passes. It runs for every module, so subscribe to it only for a while."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from . import private
from .events import ModuleCalled
from .stream import LOCAL


def _called(module: Module, args: tuple[Any, ...]) -> ModuleCalled:
    parameters = tuple(id(each) for each in module._parameters.values() if each is not None)
    inputs = tuple(ref(each) for each in args if isinstance(each, Tensor))
    return ModuleCalled(weak := ref(module), parameters, inputs, partial(_held_by, weak))


def _held_by(weak: ref[Module]) -> list[int]:
    parts = () if (module := weak()) is None else Module.modules(module)
    return [id(each) for part in parts for each in part._parameters.values() if each is not None]


def _before_forward(module: Module, args: tuple[Any, ...]) -> None:
    if not is_dynamo_compiling() and ModuleCalled in (stream := LOCAL.stream).handlers:
        stream.emit(_called, module, args)


def install(undo: ExitStack) -> None:
    if not private.has_compiled():  # A global hook makes a compiled module warn, and recompile.
        private.never_compile(_before_forward)
        undo.callback(register_module_forward_pre_hook(_before_forward).remove)
