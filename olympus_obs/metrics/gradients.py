"""The sizes of gradients, of weights, and of the changes that an update makes."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer

from ..accumulators.stage import widest_float
from ..models import model_of
from ..observers.observer import Observer, schedule_of
from ..observers.schedule import checked_choice
from ..probes.census import parameters_of
from ..probes.events import Number, StepEnded, StepStarted, beside
from ..probes.subscribing import Subscription
from ..problems import check_flags


def _squares(tensors: Iterable[Tensor]) -> list[Number]:
    """Summands of the sum of all squares: one for each device or mesh, so that nothing waits."""
    groups: defaultdict[object, list[Tensor]] = defaultdict(list)
    on_host = 0.0
    for tensor in tensors:
        is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and tensor.dtype is torch.float32 and not tensor.requires_grad:
            flat = tensor.ravel()  # Its product with itself is faster and nearer than its norm.
            if (square := flat.dot(flat).item()) < math.inf:
                on_host += square
                continue
        tensor = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        groups[tensor.device, tensor.dtype, getattr(tensor, "device_mesh", None)].append(tensor)
    squares: list[Number] = [on_host]
    for group in groups.values():
        dtype = torch.float32 if group[0].itemsize < 4 else None
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(group, 2, dtype)))
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        squares.append(norm.to(widest_float(norm.device)).square())
    return squares


def _gradient_squares(optimizer: Optimizer, parameters: list[Tensor]) -> list[Number]:
    squares = _squares([each.grad for each in parameters if each.grad is not None])
    # A GradScaler leaves it to a fused optimizer to take the scale out.
    scale = getattr(optimizer, "grad_scale", None)
    return (
        squares if scale is None else [s / beside(scale, s).reshape(()).square() for s in squares]
    )


class _Squares(NamedTuple):
    """Summands of the squared norms of one step."""

    gradients: list[Number]
    after: list[Number]
    before: list[Number]
    changes: list[Number]


#: By the parameters that a step had, so that a later step on them replaces an earlier one, and
#: by the suffix of the values' names.
_Steps = dict[frozenset[int], dict[str, _Squares]]


class _Meter:
    """Measures the optimizers' steps of the latest batch that was due."""

    def __init__(self, owner: Gradients) -> None:
        self._owner, self._clock = weakref.ref(owner), owner.observers.clock
        self.steps: _Steps = {}
        triggers = schedule_of(owner).triggers
        by_step = triggers.keys() == {"global_step"} and not owner.frequency_batch
        #: In updates. Only a schedule of `global_step` tells beforehand which will be asked for.
        self.period = triggers["global_step"] if by_step else 1
        #: The update that is to be measured though the schedule does not ask for it.
        self.extra = -1
        self._batch = 0
        #: For the step under way, by suffix: the parameters, their copies, and the gradients' part.
        self._open: dict[str, tuple[list[Tensor], list[Tensor], list[Tensor] | None]] = {}

    def before_step(self, event: StepStarted) -> None:
        self._open, step = {}, self._clock.global_step + event.ahead + 1
        if step % self.period and step != self.extra:
            return
        if (owner := self._owner()) is None or (reference := event.optimizer.reference) is None:
            return
        if (batch := self._clock.batches) != self._batch:
            self.steps, self._batch = {}, batch
        optimizer: Any = reference()
        trained = [
            each
            for each in parameters_of(optimizer)
            if each.requires_grad and type(each) is not UninitializedParameter
        ]
        for suffix, parameters in owner.divide(trained).items():
            copies = [each.detach().clone() for each in parameters] if owner.weights else []
            squares = None if event.has_closure else _gradient_squares(optimizer, parameters)
            self._open[suffix] = parameters, copies, squares

    def after_step(self, event: StepEnded) -> None:
        if not self._open or event.skipped or event.optimizer.reference is None:
            self._open = {}
            return
        optimizer: Any = event.optimizer.reference()
        step = self.steps[event.optimizer.parameters] = {}
        for suffix, (parameters, copies, squares) in self._open.items():
            squares = _gradient_squares(optimizer, parameters) if squares is None else squares
            step[suffix] = _Squares(squares, [], [], [])
            if copies:
                before = _squares(copies)
                changes = [
                    old.sub_(new.detach()) for new, old in zip(parameters, copies, strict=True)
                ]
                step[suffix] = _Squares(squares, _squares(parameters), before, _squares(changes))
        self._open = {}


class Gradients(Observer, every={"batch": 1, "epoch": 1}, keep_defaults=True):
    """`gradient_norm`, `parameter_norm` and `update_ratio` of the latest measured update.

    It covers the trainable parameters of every optimizer that steps in the loop's thread; if one
    steps several times in a batch, its last step counts. The gradients are those that the optimizer
    gets: after any clipping, and without a `GradScaler`'s scale. `parameter_norm` is that of the
    updated weights, and `update_ratio` is the norm of their change over their norm before it.
    A log's row has the values only if an update was measured since the row before.

    Only a schedule of `global_step` spares the other updates the work.

    Args:
        by: With "module", each top-level module of the list's `task` has the values too, as in
            `gradient_norm_encoder`.
        weights: If false, it gives `gradient_norm` alone, and so needs no copy of the weights.

    Example:
        oo.ObserverList(oo.Gradients(by="module").every(global_step=50), task=model)
    """

    #: Whether its list hears of several updates at once, of which it measures only the last.
    waits = False

    def __init__(self, by: str | None = None, *, weights: bool = True) -> None:
        super().__init__()
        check_flags("Gradients", weights=weights)
        self.by = by if by is None else checked_choice("Gradients", "by", by, ("module",))
        self.weights = weights
        self.state.values = ()  # Pairs, since torch.distributed.checkpoint loads no new key.
        self.state.readers = ()  # Those who have had these values.
        self._unread: _Steps = {}
        self._meter: _Meter | None = None

    def on_enter_loop(self, task: Any) -> None:
        if self.by and self._model() is None:
            raise ValueError('Gradients(by="module") needs the model. Give the list task=model.')
        self.on_leave_loop(task)
        meter = self._meter = _Meter(self)
        # Another handler may end the last batch as a step starts, and this one as it ends.
        before = Subscription({StepStarted: meter.before_step}, waits=self.waits)
        after = Subscription({StepEnded: meter.after_step}, first=True, waits=self.waits)
        self._closers = [weakref.finalize(self, each.close) for each in (before, after)]

    def on_leave_loop(self, task: Any) -> None:
        self._meter = None
        for close in vars(self).pop("_closers", ()):
            close()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_closers"} | {"_meter": None}

    def _model(self) -> Any:
        model = model_of(self.observers.task)
        while len(inner := dict(model.named_children()) if model is not None else {}) == 1 and (
            inner.keys() & {"module", "_orig_mod"}
        ):
            (model,) = inner.values()
        return model

    def measure_update(self) -> None:
        """Has the update under way measured for the epoch's end, whatever the schedule says."""
        if self._meter is not None:
            self._meter.extra = self.observers.clock.global_step + 1

    def divide(self, parameters: list[Tensor]) -> dict[str, list[Tensor]]:
        """The parameters behind each set of values, by the suffix of its names."""
        parts = {"": parameters}
        for name, module in self._model().named_children() if self.by else ():
            own = set(map(id, module.parameters()))
            if found := [parameter for parameter in parameters if id(parameter) in own]:
                parts[f"_{name}"] = found
        return parts

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if (meter := self._meter) is not None and meter.steps:
            self._unread, meter.steps, self.state.readers = meter.steps, {}, ()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        if self._meter is not None and self._meter.extra == self.observers.clock.global_step:
            self.on_end_batch(task, 0)

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        if reader in self.state.readers:
            return {}
        self.state.readers += (reader,)
        return self.value()

    def value(self) -> dict[str, Any]:
        if self._unread:
            values: dict[str, float] = {}
            parts: defaultdict[str, list[_Squares]] = defaultdict(list)
            for step in self._unread.values():
                for suffix, squares in step.items():
                    parts[suffix].append(squares)
            for suffix, steps in parts.items():
                kinds = zip(*steps, strict=True)
                gradient, after, before, change = [sum(map(float, chain(*k))) ** 0.5 for k in kinds]
                values[f"gradient_norm{suffix}"] = gradient
                if self.weights:
                    values[f"parameter_norm{suffix}"] = after
                if before:
                    values[f"update_ratio{suffix}"] = change / before
            self.state.values, self._unread = tuple(values.items()), {}
        return dict(self.state.values)

    def state_dict(self) -> dict[str, Any]:
        self.value()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._unread = {}
        super().load_state_dict({"readers": (), **state_dict})
