"""The probes of optimizers' steps, of gradient scalers, and of the process group's end."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .census import parameters_of
from .events import GroupEnding, OptimizerInfo, Rate, StepEnded, StepStarted, build
from .graph import NOTE, SCALED
from .nodes import kind_of
from .patching import Function, patch, patch_overrides
from .private import never_compile
from .routine import Routine
from .stream import LOCAL, Stream

Action = Callable[[Optimizer], object]

_numbers = count()
_infos: dict[int, OptimizerInfo] = {}  # By the id of an optimizer that is alive.


def info_of(optimizer: Optimizer) -> OptimizerInfo:
    if (info := _infos.get(id(optimizer))) is None:
        parameters = parameters_of(optimizer)
        sized = (each for each in parameters if not torch.nn.parameter.is_lazy(each))
        shapes = hash(tuple(each.shape for each in sized))
        ids, reference = frozenset(map(id, parameters)), weakref.ref(optimizer)
        info = _infos[id(optimizer)] = OptimizerInfo(next(_numbers), ids, shapes, reference)
        weakref.finalize(optimizer, _infos.pop, id(optimizer))
    return info


def rates_of(optimizer: Optimizer) -> tuple[Rate, ...]:
    rates = []
    for index, group in enumerate(optimizer.param_groups):
        if type(rate := group.get("lr")) is not float and isinstance(rate, Tensor):
            rate = rate.item() if rate.is_cpu else rate.clone()
        if rate is not None:
            rates.append((group.get("name", index), rate, group.get("initial_lr")))
    return tuple(rates)


def settings_of(optimizer: Optimizer, rates: tuple[Rate, ...]) -> dict[str, Any]:
    """Its groups' numbers and the switches that are on. Where groups differ, each has its value.

    `rates` are those of a step. A scheduler's initial rates take their place.
    """
    groups, settings = optimizer.param_groups, {}
    for name in groups[0] if groups else ():
        values = [group.get(name) for group in groups]
        if name == "lr" and rates:
            values = [float(rate if initial is None else initial) for _, rate, initial in rates]
        items = [x for value in values for x in (value if type(value) is tuple else [value])]
        is_plain = all(isinstance(item, int | float) for item in items)
        if is_plain and name != "initial_lr" and any(item is not False for item in items):
            settings[name] = values if len(set(values)) > 1 else values[0]
    return settings


def _steps_under_way() -> int:
    number = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        number += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return number


def _started(stream: Stream, optimizer: Optimizer, closure: Any) -> StepStarted | None:
    # A step that raised has left the depth too high, so the stack decides.
    stream.step_depth = _steps_under_way() if stream.step_depth else 1
    if stream.step_depth > 1:
        return None
    info = _infos.get(id(optimizer)) or info_of(optimizer)
    return build(StepStarted, (info, stream.timer(), closure is not None, 0))


def _ended(stream: Stream, optimizer: Optimizer, skipped: bool) -> StepEnded | None:
    stream.step_depth = max(0, stream.step_depth - 1)
    if stream.step_depth:
        return None
    stream.steps, stream.unstepped = stream.steps + 1, None
    if (witness := stream.witness) is not None:
        witness.stepped_version = getattr(witness.weight(), "_version", None)
        witness.stepped_values = witness.values()
    # A scaler leaves it to a fused optimizer to hold its step back.
    if stream.scaler is not None and isinstance(found := vars(optimizer).get("found_inf"), Tensor):
        skipped = found.is_cpu and bool(found)
    info = _infos.get(id(optimizer)) or info_of(optimizer)
    rates = rates_of(optimizer) if stream.attention.detail or stream.attention.closely else ()
    return build(StepEnded, (info, stream.timer(), rates, stream.scaler, skipped))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling() and (stream := LOCAL.stream).handlers:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if stream.routine is None or closure or not stream.routine.stepping(optimizer):
            stream.emit(_started, stream, optimizer, closure)


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling() and (stream := LOCAL.stream).handlers:
        routine, attention = stream.routine, stream.attention
        is_noted = routine and routine.stepped(rates_of(optimizer) if attention.detail else ())
        is_seen = is_noted or stream.emit(_ended, stream, optimizer, False)
        if is_seen and stream.routine is None and stream.attention.patience and stream.may_wait:
            stream.routine = Routine(stream, _infos[id(optimizer)])


def install_steps(undo: ExitStack) -> None:
    never_compile(_before_step, _after_step, rates_of)
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)


def around_steps_of(
    optimizer: Optimizer, before: Action | None = None, after: Action | None = None
) -> Callable[[], None]:
    """Has these called with this one optimizer at each of its steps. Returns what ends that.

    Unlike the events, they come in any thread, inside a wrapping optimizer, and for a compiled
    step, whose graph they may break. So they are for an optimizer that the user has named.
    """
    undo, stepping = ExitStack(), [False]

    def started(optimizer: Optimizer, *_: Any) -> None:
        stepping[0] = True
        if before is not None:
            before(optimizer)

    def ended(optimizer: Optimizer, *_: Any) -> None:
        if stepping[0] and after is not None:  # With super().step(), the hooks run twice.
            stepping[0] = False
            after(optimizer)

    undo.callback(optimizer.register_step_pre_hook(started).remove)
    if after is not None:
        undo.callback(optimizer.register_step_post_hook(ended).remove)
    return undo.close


def _probe_scale(original: Function) -> Function:
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if not is_dynamo_compiling() and scaled is not outputs:
            node = getattr(scaled, "grad_fn", None)
            if kind_of(node) == "ToCopy":  # FSDP's scaler gives the loss its type back.
                node = node.next_functions[0][0]  # type: ignore[union-attr]
            if node is not None:
                node.metadata[NOTE] = SCALED
            if (routine := LOCAL.stream.routine) is not None:
                routine.scaled(outputs, scaled)
        return scaled

    return scale


def _probe_scaled_step(original: Function) -> Function:
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self._enabled or (stream := LOCAL.stream).scaler:
            return original(self, optimizer, *args, **kwargs)
        before, stream.scaler = stream.steps, weakref.ref(self)
        try:
            result = original(self, optimizer, *args, **kwargs)
            if stream.steps == before and stream.handlers and _found_inf(self, optimizer):
                stream.emit(_ended, stream, optimizer, True)
        finally:
            stream.scaler = None
        return result

    return step


def _found_inf(scaler: Any, optimizer: Any) -> bool:
    """A compiled step is unseen too. The scaler has read these already, so nothing waits long."""
    return any(map(Tensor.item, scaler._found_inf_per_device(optimizer).values()))


def install_scalers(undo: ExitStack) -> None:
    never_compile(kind_of, _found_inf)
    patch_overrides(undo, torch.amp.GradScaler, {"scale": _probe_scale, "step": _probe_scaled_step})


def _probe_group_end(original: Function) -> Function:
    def destroy_process_group(group: Any = None) -> Any:
        if group in (None, torch.distributed.group.WORLD):
            LOCAL.stream.emit(GroupEnding)
        return original(group)

    return destroy_process_group


def install_group_end(undo: ExitStack) -> None:
    if torch.distributed.is_available():
        patch(undo, torch.distributed, "destroy_process_group", _probe_group_end)
