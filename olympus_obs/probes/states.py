"""The probes of modules' state dicts."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .events import StateLoaded, StateTaken
from .patching import Function, patch
from .stream import LOCAL


def _taken(state: Any) -> StateTaken | None:
    first = next(iter(dict.values(state)), None) if isinstance(state, dict) else None
    return StateTaken(ref(first)) if isinstance(first, Tensor) else None


def _probe_state_dict(original: Function) -> Function:
    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(self, *args, **kwargs)
        is_outermost = not args and kwargs.get("destination") is None
        if is_outermost and not is_dynamo_compiling() and StateTaken in LOCAL.stream.handlers:
            LOCAL.stream.emit(_taken, state)
        return state

    return state_dict


def _loaded(module: Any, state: Any, assigned: bool, result: Any) -> StateLoaded | None:
    if not isinstance(state, dict):
        return None
    given = {key: ref(each) for key, each in dict.items(state) if isinstance(each, Tensor)}
    missing, unexpected = tuple(result.missing_keys), tuple(result.unexpected_keys)
    return StateLoaded(ref(module), given, assigned, missing, unexpected)


def _probe_load(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, state_dict, *args, **kwargs)
        if not is_dynamo_compiling() and StateLoaded in LOCAL.stream.handlers:
            assigned = bool(args[1] if args[1:] else kwargs.get("assign"))
            LOCAL.stream.emit(_loaded, self, state_dict, assigned, result)
        return result

    return load_state_dict


def install(undo: ExitStack) -> None:
    patch(undo, nn.Module, "state_dict", _probe_state_dict)
    patch(undo, nn.Module, "load_state_dict", _probe_load)
