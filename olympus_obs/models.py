"""What a model takes, behind its wrappers."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from .signatures import signature

_PASSED_ON = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


def model_of(task: Any) -> Any:
    """The task if it can be called, and else its `model`; None if neither can."""
    unwritten = (nn.Module.forward.__qualname__, "LightningModule.forward")
    runs = (
        isinstance(task, nn.Module) and getattr(task.forward, "__qualname__", "") not in unwritten
    )
    found = task if runs else getattr(task, "model", task)
    return found if callable(found) else None


def signature_of(model: Any) -> inspect.Signature:
    """That of the model's own `forward`. Raises ValueError if it does not tell.

    Wrappers such as DDP, `torch.compile` and peft have one child, and take any arguments.
    """
    if not isinstance(model, nn.Module):
        return signature(model)
    children = list(model.children())
    if len(children) == 1 and _takes_anything(type(model).forward, model.forward):
        return signature_of(children[0])
    return signature(model.forward)


def _takes_anything(written: Any, bound: Any) -> bool:
    if written is nn.Module.forward:  # `torch.compile` sets `forward` on the instance.
        return True
    return [p.kind for p in signature(bound).parameters.values()] == _PASSED_ON


def accepts(model: Any, names: Iterable[Any]) -> bool:
    """Whether the model can be called with these keyword arguments and no others."""
    try:
        signature_of(model).bind(**dict.fromkeys(names))
    except (TypeError, ValueError, AttributeError):
        return False
    return True


def is_sharded(module: nn.Module) -> bool:
    """Whether its forward pass gathers parameters from the other ranks."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Without the import there can be none.
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)
