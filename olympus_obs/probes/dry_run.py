"""Running a model once more, in eval mode, so that nothing in the program can tell.

Writes to its tensors are refused before they happen. Python objects that its code can reach are
put back. A model whose code can reach anything else, such as a file or a hook, is not run.
"""

from __future__ import annotations

import argparse
import dataclasses
import dis
import enum
import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from types import SimpleNamespace as Namespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..problems import no_warnings
from . import private
from .calls import ModelCall
from .events import IGNORED
from .modules import uncompiled

_MOST_OBJECTS = 50_000
_CONSTANTS = (int, float, complex, str, bytes, range, slice, type(None), enum.Enum, np.number)
_TORCHS = (torch.dtype, torch.device, torch.memory_format)
#: Libraries whose functions change nothing but tensors and the global generators.
_PURE = {"torch", "math", "numpy", "random", "einops", "operator", "_operator", "itertools"}
_PURE |= {"functools", "collections", "typing", "copy", "builtins", "warnings", "_warnings"}
_IMPURE = {"print", "open", "breakpoint", "exec", "globals", "save", "distributed"}
_IMPURE |= {"manual_seed", "seed", "set_rng_state"}
#: As attributes, these are a layer and a module's method.
_IMPURE_GLOBALS = {"input", "eval"}
_DROPPING = ("bernoulli_.float", "native_dropout.default")
_OUTLINED_ROWS = 2
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class _Unsafe(Exception):
    pass


class Sequenced(NamedTuple):
    """What a recurrent layer or an attention of torch's took its input for."""

    layer: str
    batch_first: bool
    length: int
    batch: int


class Outline(NamedTuple):
    """What ran in a forward pass."""

    #: The modules with parameters of their own, and those that ran a dropout.
    layers: list[nn.Module]
    dropouts: list[nn.Module]
    #: The first layer, if the model's input reached it with its values as they were.
    first_layer: nn.Module | None


def _is_pure(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or "torch"
    return name.partition(".")[0] in _PURE and not name.startswith("torch.distributed")


@functools.lru_cache(256)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """All that it uses, and those that are globals: `self.out` does not reach a script's `out`."""
    names, steps = set(code.co_names), dis.get_instructions(code)
    globals_ = {e.argval for e in steps if e.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS"))}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= _names_in(inner)[0]
            globals_ |= _names_in(inner)[1]
    return names, globals_


def _refill(container: Any, copy: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(copy)


def _put_back(container: Any, copy: Any) -> None:
    """Only if it has changed, since another thread may be reading it."""
    parts = (dict.keys, dict.values) if isinstance(container, dict) else (iter,)
    if any(list(map(id, part(container))) != list(map(id, part(copy))) for part in parts):
        _refill(container, copy)


class _Reachable:
    """All that a model's forward pass can get at. `undo` puts it back as it is now."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.storages: set[int] = set()
        self.modules: list[nn.Module] = []
        #: Whether it can get at the global generators of Python or numpy.
        self.may_draw = False
        self._undo, self._names = undo, {"forward", "__call__"}
        self._seen: dict[int, Any] = {}
        self._scopes: list[Any] = []
        self._open: list[Any] = [model]
        while self._open:
            while self._open:
                if id(thing := self._open.pop()) not in self._seen:
                    self._seen[id(thing)] = thing
                    self._visit(thing)
                if len(self._seen) > _MOST_OBJECTS:
                    raise _Unsafe
            # Of a class or of a module of the user's, only what some code has named.
            named = (scope[name] for scope in self._scopes for name in self._names & scope.keys())
            self._open = [each for each in named if id(each) not in self._seen]

    def _keep(self, container: Any) -> None:
        copy = dict(container) if isinstance(container, dict) else container.copy()
        self._undo.callback(_put_back, container, copy)

    def _visit(self, thing: Any) -> None:
        if isinstance(thing, _CONSTANTS + _TORCHS):
            return
        if isinstance(thing, Tensor):
            if type(thing) not in (Tensor, nn.Parameter) or thing.layout != torch.strided:
                raise _Unsafe
            self.storages.add(thing.untyped_storage().data_ptr())
            self._undo.callback(_keep_data, thing, thing.data)
        elif isinstance(thing, tuple | frozenset):
            self._open += thing
        elif type(thing) in (list, set, dict, OrderedDict):
            self._keep(thing)
            self._open += thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, nn.Module):
            self._visit_module(thing)
        elif isinstance(thing, ModuleType | type | FunctionType | BuiltinFunctionType):
            self._visit_code(thing)
        elif isinstance(thing, MethodType):
            self._open += thing.__self__, thing.__func__
        elif isinstance(thing, functools.partial):
            self._open += thing.func, thing.args, thing.keywords
        elif isinstance(thing, staticmethod | classmethod | property):
            self._open.append(thing.fget if isinstance(thing, property) else thing.__func__)
        elif isinstance(thing, Namespace | argparse.Namespace):
            self._open.append(vars(thing))
        elif dataclasses.is_dataclass(thing) or type(thing).__bases__ == (object,):
            self._open += vars(thing), type(thing)
        else:
            raise _Unsafe

    def _visit_module(self, module: nn.Module) -> None:
        is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        own = vars(module)
        if is_wrapper or isinstance(module, torch.jit.ScriptModule) or any(map(own.get, _HOOKS)):
            raise _Unsafe
        self.modules.append(module)
        self._keep(own)
        self._open.append(type(module))
        for name, each in own.items():
            if not name.endswith(("_hooks", "_with_kwargs", "_called", "_flat_weight_refs")):
                self._open.append(each)

    def _visit_code(self, thing: Any) -> None:
        if isinstance(thing, FunctionType) and hasattr(thing, "__wrapped__") and _is_ours(thing):
            self._open.append(thing.__wrapped__)
        elif not isinstance(getattr(thing, "__self__", None), ModuleType | type | None):
            self._open.append(thing.__self__)  # It is a method of a list, or the like.
        elif _is_pure(thing):
            name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
            self.may_draw |= name.startswith(("random", "numpy"))
        elif isinstance(thing, BuiltinFunctionType):
            raise _Unsafe
        elif isinstance(thing, FunctionType):
            names, globals_ = _names_in(thing.__code__)
            if names & _IMPURE or globals_ & _IMPURE_GLOBALS:
                raise _Unsafe
            self._names |= names
            self._open += thing.__defaults__ or ()
            for name in globals_ & thing.__globals__.keys():
                self._open.append(value := thing.__globals__[name])
                self._undo.callback(thing.__globals__.__setitem__, name, value)
            for cell in thing.__closure__ or ():
                self._open.append(cell.cell_contents)
                self._undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        else:
            self._scopes.append(scope := dict(vars(thing)))
            self._open += getattr(thing, "__bases__", ())
            self._undo.callback(_keep_attributes, thing, scope)


def _is_ours(function: FunctionType) -> bool:
    """A probe, or a decorator of torch's such as `no_grad`."""
    return function.__globals__["__name__"].partition(".")[0] in ("torch", "olympus_obs")


def _keep_data(tensor: Tensor, data: Tensor) -> None:
    if tensor.data_ptr() != data.data_ptr():
        tensor.data = data


def _keep_attributes(owner: Any, scope: dict[str, Any]) -> None:
    for name, value in scope.items():
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)


class _ReadOnly(TorchDispatchMode):
    """A generator is put back only if it is drawn from, since another thread may use it too."""

    def __init__(self, storages: set[int], undo: ExitStack, on_dropout: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages, self._undo = storages - {0}, undo
        self._on_dropout = on_dropout
        #: What the latest loss over classes was given: scores, and targets with an `ignore_index`.
        self.scores: Tensor | None = None
        self.targets: tuple[Tensor, int] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, arguments = kwargs or {}, func._schema.arguments
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        # Batch normalization writes its statistics, though its schema does not say so.
        if func.namespace != "aten" or ("batch_norm" in func.__name__ and given.get("training")):
            raise _Unsafe
        for argument in arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in tree_leaves(given.get(argument.name)):
                    if tensor is not None and tensor.untyped_storage().data_ptr() in self._storages:
                        raise _Unsafe
        if torch.Tag.nondeterministic_seeded in func.tags:
            tensors = (each for each in tree_leaves(args) if isinstance(each, Tensor))
            device = kwargs.get("device") or next(tensors, torch.empty(0, device="cpu")).device
            devices = [] if device.type == "cpu" else [device]
            self._undo.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        if func.__name__.startswith("nll_loss"):
            self.scores = args[0].squeeze(2) if args[0].ndim == 4 else args[0]
            self.targets = args[1], given.get("ignore_index", IGNORED)
        if func.__name__ in _DROPPING or given.get("dropout_p"):
            self._on_dropout()
        return func(*args, **kwargs)


class DryRun:
    """A call of a model, kept so that it can be made again with one of its tensors changed.

    Its methods give None if the model cannot safely be run. A compiled model runs uncompiled.
    """

    def __init__(self, call: ModelCall) -> None:
        is_wrapped = isinstance(call.model, nn.parallel.DistributedDataParallel)
        self._model: Any = call.model.module if is_wrapped else call.model
        self._arguments = tree_map_only(Tensor, Tensor.detach, (call.args, call.kwargs))
        #: The tensors among its arguments.
        self.tensors = [each for each in tree_leaves(self._arguments) if isinstance(each, Tensor)]
        self.sequenced: list[Sequenced] = []
        #: Whether the model gave only a loss, so that this loss's input stood for its output.
        self.gave_only_loss = False
        self._targets: tuple[Tensor, int] | None = None
        self._running: list[nn.Module] = []
        self._outline, self._has_first = Outline([], [], None), False

    def change(self, tensor: Tensor, other: Tensor) -> Tensor | None:
        """How far each value of the output moves if `other` stands for `tensor`, as a share of the
        output's spread.
        """
        if (before := self._try()) is None:
            return None
        after = self._try(lambda each: other if each is tensor else each)
        if after is None or after.shape != before.shape:
            return None
        return after.sub_(before).abs_().div_(before.std()).nan_to_num_(0, 0, 0)

    def targets(self) -> tuple[Tensor, int] | None:
        """Those of a loss over classes inside the model, with its `ignore_index`."""
        return None if self._try() is None else self._targets

    def outline(self, in_eval_mode: bool) -> Outline | None:
        """It takes only a few rows, since the loop's own graph may be alive."""
        rows = [each.shape[:1] for each in self.tensors[:1] if each.ndim]
        output = self._try(lambda t: t[:_OUTLINED_ROWS] if t.shape[:1] in rows else t, in_eval_mode)
        return None if output is None else self._outline

    def _try(
        self, replaced: Callable[[Tensor], Tensor] = lambda each: each, in_eval_mode: bool = True
    ) -> Tensor | None:
        if any(vars(nn.modules.module)[f"_global{name}"] for name in _HOOKS):
            return None
        try:
            args, kwargs = tree_map_only(Tensor, lambda t: replaced(t).clone(), self._arguments)
            return self._run(args, kwargs, in_eval_mode)
        except Exception:  # The model's own code may fail in eval mode, or without autocast.
            return None

    def _run(self, args: Any, kwargs: Any, in_eval_mode: bool) -> Tensor:
        leaves = tree_leaves((args, kwargs))
        if not all(isinstance(each, (Tensor, *_CONSTANTS)) for each in leaves):
            raise _Unsafe
        self._given = next(each for each in leaves if isinstance(each, Tensor))
        self.sequenced, self._outline, self._has_first = [], Outline([], [], None), False
        with ExitStack() as undo:
            reachable = _Reachable(self._model, undo)
            for module in reachable.modules:
                if in_eval_mode or isinstance(module, private.NORM):
                    module.training = False
                vars(module)["forward"] = self._noting(module.forward, module)
            undo.enter_context(no_warnings())
            if reachable.may_draw:
                undo.callback(random.setstate, random.getstate())
                undo.callback(np.random.set_state, np.random.get_state())
            if private.has_compiled():
                undo.enter_context(uncompiled())
            undo.enter_context(torch.autocast(self._given.device.type, enabled=False))
            undo.enter_context(torch.no_grad())
            with _ReadOnly(reachable.storages, undo, self._note_dropout) as mode:
                outputs = tree_leaves(self._model(*args, **kwargs))
            output = next((e for e in outputs if isinstance(e, Tensor) and e.ndim), mode.scores)
            self.gave_only_loss = output is mode.scores and not any(e is output for e in outputs)
            if output is None or output.untyped_storage().data_ptr() in reachable.storages:
                raise _Unsafe
            self._targets = mode.targets
            return output.float()

    def _note_dropout(self) -> None:
        self._outline.dropouts.extend(self._running[-1:])

    def _noting(self, forward: Callable[..., Any], module: Any) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if isinstance(given := next(iter((*args, *kwargs.values())), None), Tensor):
                self._note_input(module, given)
            if module._parameters:
                self._outline.layers.append(module)
            self._running.append(module)
            try:
                return forward(*args, **kwargs)
            finally:
                self._running.pop()

        return noted

    def _note_input(self, module: Any, given: Tensor) -> None:
        if module._parameters and not module._modules and not self._has_first:
            place = given.data_ptr(), given.numel(), given._version
            is_view = place == (self._given.data_ptr(), self._given.numel(), 0)
            self._has_first = True
            self._outline = self._outline._replace(first_layer=module if is_view else None)
        if isinstance(module, nn.TransformerEncoderLayer):  # It may bypass its attention.
            module = module.self_attn
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            shape: Sequence[int] = given.shape[:2] if given.ndim == 3 else (len(given), 1)
            length, batch = shape[::-1] if module.batch_first and given.ndim == 3 else shape
            name = type(module).__name__
            self.sequenced.append(Sequenced(name, module.batch_first, length, batch))
