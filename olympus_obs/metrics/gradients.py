"""The sizes of gradients, of weights, and of the changes that an update makes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..accumulators.stage import widest_float
from ..models import model_of
from ..observers.observer import Observer, schedule_of
from ..observers.schedule import checked_choice
from ..observers.view import RunView


def _squares(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The sum of all squares, as a tensor for each device, so that nothing waits for one."""
    by_device: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
        by_device[tensor.device].append(tensor.float() if tensor.itemsize < 4 else tensor)
    norms = [torch.nn.utils.get_total_norm(each) for each in by_device.values()]
    whole = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    return [norm.to(widest_float(norm.device)).square() for norm in whole]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


@torch.no_grad()
def gradient_squares(optimizer: Optimizer, parameters: list[Tensor] | None = None) -> list[Tensor]:
    """Summands of the squared norm of the gradients that `optimizer` is stepping on."""
    parameters = _parameters(optimizer) if parameters is None else parameters
    squares = _squares(each.grad for each in parameters if each.grad is not None)
    # A GradScaler leaves it to a fused optimizer to take the scale out.
    scale = getattr(optimizer, "grad_scale", None)
    return squares if scale is None else [s / scale.to(s).reshape(()).square() for s in squares]


class _Squares(NamedTuple):
    """Summands of the squared norms of one step."""

    gradients: list[Tensor]
    after: list[Tensor]
    before: list[Tensor]
    changes: list[Tensor]


#: By the parameters that a step had, so that a later step on them replaces an earlier one, and
#: by the suffix of the values' names.
_Steps = dict[frozenset[int], dict[str, _Squares]]


class _Meter:
    """Measures the optimizers' steps of the latest batch that had any."""

    def __init__(self, owner: Gradients) -> None:
        self._owner = weakref.ref(owner)
        self.steps: _Steps = {}
        self._batch = 0
        self._stepping: Optimizer | None = None
        self._before: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._gradients: dict[str, list[Tensor]] = {}

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling() or (owner := self._owner()) is None or RunView.any_in_hook():
            return
        # An optimizer may call another's step, or its base class's, on the same parameters.
        if self._stepping is not None or not owner.is_due():
            return
        self._stepping = optimizer
        if (batch := owner.observers.clock.batches) != self._batch:
            self.steps, self._batch = {}, batch
        for suffix, parameters in owner.divide(_parameters(optimizer)).items():
            self._before[suffix] = [(p, p.detach().clone()) for p in parameters if p.requires_grad]
        if (args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            self._note_gradients(optimizer)

    def _note_gradients(self, optimizer: Optimizer) -> None:
        for suffix, pairs in self._before.items():
            self._gradients[suffix] = gradient_squares(optimizer, [each for each, _ in pairs])

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling() or optimizer is not self._stepping:
            return
        if not self._gradients:  # A closure has only now computed them.
            self._note_gradients(optimizer)
        with torch.no_grad():
            self.steps[frozenset(map(id, _parameters(optimizer)))] = {
                suffix: _Squares(
                    self._gradients[suffix],
                    _squares(parameter for parameter, _ in pairs),
                    _squares(copy for _, copy in pairs),
                    _squares(copy.sub_(parameter) for parameter, copy in pairs),
                )
                for suffix, pairs in self._before.items()
            }
        self.forget_step()

    def forget_step(self) -> None:
        self._stepping, self._before, self._gradients = None, {}, {}


class Gradients(Observer, every={"batch": 1}, keep_defaults=True):
    """`gradient_norm`, `parameter_norm` and `update_ratio` of the latest measured update.

    It covers the trainable parameters of every optimizer that steps. The gradients are those that
    the optimizer gets, so after any clipping. `parameter_norm` is that of the updated weights, and
    `update_ratio` is the norm of their change over their norm before it. To measure, it copies the
    weights, so give a large model a schedule of `global_step`.

    Args:
        by: With "module", each top-level module of the list's `task` has the three values too,
            as in `gradient_norm_encoder`.

    Example:
        oo.ObserverList(oo.Gradients(by="module").every(global_step=50), task=model)
    """

    def __init__(self, by: str | None = None) -> None:
        super().__init__()
        self.by = by if by is None else checked_choice("Gradients", "by", by, ("module",))
        self.state.values = ()  # Pairs, since torch.distributed.checkpoint loads no new key.
        self._unread: _Steps = {}
        self._meter: _Meter | None = None

    def on_enter_loop(self, task: Any) -> None:
        if self.by and self._model() is None:
            raise ValueError('Gradients(by="module") needs the model. Give the list task=model.')
        self.on_leave_loop(task)
        meter, hooks = _Meter(self), ExitStack()
        hooks.callback(register_optimizer_step_pre_hook(meter.before_step).remove)
        after: Any = register_optimizer_step_post_hook(meter.after_step)
        hooks.callback(after.remove)
        # It must come first, since another such hook may end the batch, as that of `observe` does.
        after.hooks_dict_ref().move_to_end(after.id, last=False)
        self._meter, self._unhook = meter, weakref.finalize(self, hooks.close)

    def on_leave_loop(self, task: Any) -> None:
        if self._meter is not None:
            self._unhook()
            self._meter = None
            del self._unhook

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_unhook"} | {"_meter": None}

    def _model(self) -> Any:
        model = model_of(self.observers.task)
        while len(inner := dict(model.named_children()) if model is not None else {}) == 1 and (
            inner.keys() & {"module", "_orig_mod"}
        ):
            (model,) = inner.values()
        return model

    def is_due(self) -> bool:
        """Whether the list will ask for the update that is under way."""
        clock, triggers = self.observers.clock, schedule_of(self).triggers
        if self.frequency_batch or triggers.keys() != {"global_step"}:
            return True
        return not (clock.global_step + 1) % triggers["global_step"]

    def divide(self, parameters: list[Tensor]) -> dict[str, list[Tensor]]:
        """The parameters behind each set of values, by the suffix of its names."""
        parts = {"": parameters}
        for name, module in self._model().named_children() if self.by else ():
            own = set(map(id, module.parameters()))
            if found := [parameter for parameter in parameters if id(parameter) in own]:
                parts[f"_{name}"] = found
        return parts

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if (meter := self._meter) is not None:
            self._unread, meter.steps = meter.steps or self._unread, {}
            meter.forget_step()

    def value(self) -> dict[str, Any]:
        if self._unread:
            values: dict[str, float] = {}
            parts: defaultdict[str, list[_Squares]] = defaultdict(list)
            for step in self._unread.values():
                for suffix, squares in step.items():
                    parts[suffix].append(squares)
            for suffix, steps in parts.items():
                sums = (sum(map(float, chain(*each))) for each in zip(*steps, strict=True))
                gradient, after, before, change = (total**0.5 for total in sums)
                values |= {f"gradient_norm{suffix}": gradient, f"parameter_norm{suffix}": after}
                if before:
                    values[f"update_ratio{suffix}"] = change / before
            self.state.values, self._unread = tuple(values.items()), {}
        return dict(self.state.values)

    def state_dict(self) -> dict[str, Any]:
        self.value()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._unread = {}
        super().load_state_dict(state_dict)
