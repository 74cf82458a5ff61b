"""The probes of a model's forward pass as a whole, and of the switches that come before one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from . import private
from .events import InferenceBegins, ModelRan
from .patching import Function, patch
from .stream import LOCAL, Stream

# A switch that comes again within so many steps is a part of the training step.
_LEAST_GAP = 5
_DROPOUTS = [
    f"{kind}dropout{in_place}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for in_place in ("", "_")
]


class ModelCall:
    """One call of a module that is inside no other. Keep none of it past the event."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        self.output: Any = None
        #: The modules with parameters of their own that ran, in order.
        self.layers: list[nn.Module] = []
        #: The first of them that has no children, and its first argument.
        self.first_layer: nn.Module | None = None
        self.first_input: Any = None
        #: For each dropout that was at work, the module that ran it.
        self.dropouts: list[nn.Module] = []
        self.running = model
        #: If so, the probe has seen only its arguments and its output.
        self.is_compiled = False


class _OpenCalls(threading.local):
    call: ModelCall | None = None
    #: Of a call that had no weights, as where a loop calls the model's `forward` itself.
    dropouts: Sequence[ref[nn.Module]] = ()
    #: While an observer shows its own evaluation: a stream that its hook does not hide.
    shown_to: Stream | None = None


OPEN = _OpenCalls()


def _probe_call(original: Function) -> Function:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if ModelRan not in (stream := OPEN.shown_to or LOCAL.stream).handlers:
            return original(self, *args, **kwargs)
        outer = OPEN.call
        call = OPEN.call = outer or ModelCall(self, args, kwargs)
        if (weights := self.__dict__.get("_parameters")) and isinstance(weights, dict):
            call.layers.append(self)
            if call.first_layer is None and args and not self._modules:
                call.first_layer, call.first_input = self, args[0]
        caller, call.running = call.running, self
        try:
            output = original(self, *args, **kwargs)
        finally:
            OPEN.call, call.running = outer, caller
        if outer is None and call.layers:
            before, OPEN.dropouts, call.output = OPEN.dropouts, (), output
            if before and self.training:
                call.dropouts += [each for known in before if (each := known()) and each.training]
            _tell(stream, call)
        elif outer is None and call.dropouts:
            OPEN.dropouts = list(map(ref, call.dropouts))
        return output

    return __call__


def _tell(stream: Stream, call: ModelCall) -> None:
    with private.C.DisableTorchFunction():  # An observer may be tracing the model's loss.
        stream.emit(ModelRan, ref(call))


def _probe_compiled(original: Function) -> Function:
    """The wrapper that `torch.compile` returns is called from outside the graph."""

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        if not is_dynamo_compiling() and ModelRan in (OPEN.shown_to or LOCAL.stream).handlers:
            compiler = private.swap_compiler(None)
            try:
                call = ModelCall(self._orig_mod, args, kwargs)
                call.output, call.is_compiled = output, True
                _tell(OPEN.shown_to or LOCAL.stream, call)
            finally:
                private.swap_compiler(compiler)
        return output

    return __call__


private.never_compile(_tell)


def _probe_dropout(original: Function) -> Function:
    def dropout(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (call := OPEN.call) is not None:
            rate, is_on = (*args[1:], *kwargs.values())[:2]
            if rate and is_on:
                call.dropouts.append(call.running)
        return original(*args, **kwargs)

    return dropout


def _probe_attention(original: Function) -> Function:
    def attention(*args: Any, **kwargs: Any) -> Any:
        has_dropout = args[4] if args[4:] else kwargs.get("dropout_p")
        if not is_dynamo_compiling() and has_dropout and (call := OPEN.call) is not None:
            call.dropouts.append(call.running)
        return original(*args, **kwargs)

    return attention


def install(undo: ExitStack) -> None:
    """It runs for every module, so subscribe only for a while. Compiled code would notice it."""
    if private.has_compiled():
        wrapper = sys.modules["torch._dynamo.eval_frame"].OptimizedModule
        return patch(undo, wrapper, "__call__", _probe_compiled)
    patch(undo, nn.Module, "__call__", _probe_call)
    patch(undo, nn.functional, "scaled_dot_product_attention", _probe_attention)
    for name in _DROPOUTS:
        patch(undo, sys.modules["torch._VF"], name, _probe_dropout)


def _probe_switch(original: Function, name: str) -> Function:
    def switch(*args: Any, **kwargs: Any) -> Any:
        # The compiler has its own `no_grad`, and so never reads this for that very class.
        if (args and args[0] is torch.no_grad) or not is_dynamo_compiling():
            stream = LOCAL.stream
            # Clipping and optimizers switch gradients off too, between backward pass and step.
            if stream.unstepped is None and InferenceBegins in stream.handlers:
                gap = stream.steps - stream.switched.get(name, 0)
                stream.switched[name] = stream.steps
                if gap >= _LEAST_GAP:
                    stream.emit(InferenceBegins)
        return original(*args, **kwargs)

    return switch


def install_switches(undo: ExitStack) -> None:
    patch(undo, nn.Module, "eval", _probe_switch, "eval")
    patch(undo, torch.inference_mode, "__enter__", _probe_switch, "inference_mode")
    # torch.jit compiles the methods of `no_grad` itself, so the probe is in its base class.
    patch(undo, torch.no_grad.__base__, "__new__", _probe_switch, "no_grad")


def first_tensor(thing: Any, depth: int = 3) -> Tensor | None:
    """Of a model's arguments or its output."""
    if isinstance(thing, Tensor):
        return thing
    if depth and isinstance(thing, dict | list | tuple):
        for item in dict.values(thing) if isinstance(thing, dict) else thing[:8]:
            if (tensor := first_tensor(item, depth - 1)) is not None:
                return tensor
    return None
