"""The probe of backward passes, and the one weight that shows what happened between two."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from .census import Census, parameters_of
from .events import (
    BackwardEnded,
    BackwardFailed,
    BackwardStarted,
    LossSent,
    OptimizersFound,
    Reach,
    WeightsMoved,
    build,
)
from .graph import formula_sent, reach_of, rows_fed
from .optimizers import info_of, rates_of
from .patching import Function, patch
from .places import place
from .private import is_local, memory, never_compile
from .stream import LOCAL, Stream

_MOST_CENSUSES = 32  # A script may build a new model for each update.
_BYTES = 256


def _nothing() -> None:
    return None


def _is_readable(tensor: Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and is_local(tensor)
    return is_plain and tensor.is_contiguous() and tensor.untyped_storage().nbytes() > 0


class Witness:
    """One trained weight stands for all: it shows whether gradients were cleared, whether the
    weights moved, and which mode the model is in. It holds all that weakly.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.weight: Any = _nothing
        self.module: Any = _nothing
        self.census, self._censuses = Census(), 0
        self.state: object = None
        self._moved = WeightsMoved()
        #: Of the weight's gradient after the latest backward pass.
        self.gradient_version: int | None = None
        #: Of the weight after the latest step.
        self.stepped_version: int | None = None
        self.stepped_values: bytes | None = None
        #: The steps at the end of the latest epoch, and some of the weight's values then.
        self._marked: tuple[int, Tensor | None] = -1, None

    def choose(self, reach: Reach) -> None:
        leaves = [reference() for reference in reach.leaves.values()]
        weights: list[Tensor] = [each for each in leaves if isinstance(each, Parameter)]
        # Reentrant checkpointing hides the parameters from the graph, and shows only its input.
        held = (each for owner in self.census.optimizers() for each in parameters_of(owner))
        weights = weights or [each for each in held if id(each) in reach.leaves]
        # A bias may keep its values when a model is initialized anew.
        matrices = [each for each in weights if each.ndim > 1]
        if (weight := next(iter(matrices or weights or leaves), None)) is None:
            return
        module = self.census.owner_of(weight)
        if module is None and weights and self._censuses < _MOST_CENSUSES:
            self.census, self._censuses = Census(), self._censuses + 1
            module = self.census.owner_of(weight)
        self.weight, self.module = ref(weight), _nothing if module is None else ref(module)
        self.gradient_version = self.stepped_version = self.stepped_values = None

    def values(self) -> bytes | None:
        """The first of the weight's, since a change through `.data` leaves its version as it is."""
        weight = self.weight()
        if weight is None or not _is_readable(weight):
            return None
        return cast(bytes, memory(min(weight.nbytes, _BYTES))(weight.data_ptr()).raw)

    def is_rewritten(self) -> bool:
        """Whether the weight has changed since the latest step."""
        if (weight := self.weight()) is None or self.stepped_version is None:
            return False
        is_same = self.stepped_values is None or self.values() in (None, self.stepped_values)
        return weight._version != self.stepped_version or not is_same

    def _state_of(self, weight: Tensor) -> object:
        return weight._version, not self._stream.steps and self.values()

    def note(self, weight: Tensor) -> None:
        """Until a step is seen, there may be none to see."""
        self.state, self._moved = self._state_of(weight), WeightsMoved()
        for optimizer in self.census.optimizers():
            if id(weight) in (info := info_of(optimizer)).parameters:
                self._moved = WeightsMoved(info, rates_of(optimizer))

    def look(self) -> None:
        if (weight := self.weight()) is not None and self.state != (now := self._state_of(weight)):
            self.state = now
            self._stream.deliver(WeightsMoved() if self._stream.steps else self._moved)

    def _some_values(self) -> Tensor | None:
        weight = self.weight()
        is_whole = type(weight) is Parameter and weight.layout == torch.strided
        if not (is_whole and weight.is_contiguous() and weight.untyped_storage().nbytes()):
            return None
        return None if weight.is_meta else weight.detach().view(-1)[: _BYTES // 4].clone()

    def mark(self) -> None:
        if self._marked[0] != self._stream.steps:
            self._marked = self._stream.steps, self._some_values()

    def swapped(self) -> Callable[[], bool] | None:
        """For `LossCalled.are_back`. It waits for the device, as the evaluation is going to."""

        def now() -> Any:
            return None if (values := self._some_values()) is None else values.tolist()

        groups = (group for each in self.census.optimizers() for group in each.param_groups)
        if any(group.get("train_mode") is False for group in groups):
            return None  # A schedule-free optimizer has put the model's proper weights in.
        steps, marked = self._marked
        if marked is not None and steps == self._stream.steps:
            left = marked.tolist()
            return None if now() == left else lambda: bool(now() == left)
        if self._stream.unstepped is not None or not self.is_rewritten():
            return None
        if (stepped := self.stepped_values) is not None:
            return None if self.values() == stepped else lambda: self.values() == stepped
        evaluated = now()  # On a device and in mid-epoch, only their changing again shows.
        return lambda: bool(now() != evaluated)

    def was_cleared(self, weight: Tensor) -> bool | None:
        if self.gradient_version is None:
            return False
        if (gradient := weight.grad) is None:
            return True
        if gradient._version == self.gradient_version:
            return False
        return not gradient.any() if _is_readable(gradient) else None


def _is_unused(optimizer: Optimizer) -> bool:
    has_gradients = any(each.grad is not None for each in parameters_of(optimizer))
    return not has_gradients and not getattr(optimizer, "state", None)


def _optimizers_in(census: Census) -> OptimizersFound:
    if sum(map(_is_unused, census.optimizers())) > 1:
        gc.collect()  # One of them may be left over from code that is done with it.
    optimizers = census.optimizers()
    unused = frozenset(info_of(each).number for each in optimizers if _is_unused(each))
    return OptimizersFound(tuple(map(info_of, optimizers)), unused)


def _is_for_an_input(reached: Any, census: Census) -> bool:
    """Whether the loop keeps a pass from the weights, as an adversarial attack does."""
    held = {id(each) for optimizer in census.optimizers() for each in parameters_of(optimizer)}
    has_weights = any(isinstance(each, Parameter) for each in reached)
    return bool(held) and not has_weights and held.isdisjoint(map(id, reached))


def _sent(roots: Any, gradients: Any) -> LossSent | None:
    return None if (loss := formula_sent(roots, gradients)) is None else LossSent(loss)


def _started(stream: Stream, roots: Any, gradients: Any, inputs: Any) -> BackwardStarted | None:
    time, attention = stream.timer(), stream.attention
    if (witness := stream.witness) is None:
        witness = stream.witness = Witness(stream)
        stream.deliver(_optimizers_in(witness.census))
    roots = roots if isinstance(roots, (list, tuple)) else (roots,)
    weight, reach = witness.weight(), None
    if attention.closely or weight is None or not weight.requires_grad:
        reach = reach_of([node for each in roots if (node := getattr(each, "grad_fn", None))])
        weak = [ref(each) for each in roots if isinstance(each, Tensor)]
        reach = Reach(*reach[:2], tuple(weak), partial(rows_fed, weak))
    if inputs is not None and isinstance(inputs, Tensor | list | tuple):
        if _is_for_an_input([inputs] if isinstance(inputs, Tensor) else inputs, witness.census):
            return None
    elif reach is not None and not getattr(weight, "requires_grad", False):
        held = (p for each in witness.census.optimizers() for p in parameters_of(each))
        leaves = [reference() for reference in reach.leaves.values()]
        if not any(p.requires_grad for p in held) and _is_for_an_input(leaves, witness.census):
            return None
    cleared: bool | None = False
    if stream.unstepped is not None and weight is not None:
        witness.look()
        cleared = witness.was_cleared(weight)
    # Another model may have taken over, while the first is still alive.
    if reach is not None and stream.unstepped is None and id(weight) not in reach.leaves:
        weight = None
    if reach is not None and (weight is None or not weight.requires_grad):
        witness.choose(reach)
        weight = witness.weight()
    rewritten = weight is not None and witness.stepped_version not in (None, weight._version)
    if weight is not None and stream.steps:
        witness.state = weight._version, False
    elif weight is not None:
        witness.note(weight)
    loss = formula_sent(roots, gradients) if attention.detail or attention.closely else None
    if loss is not None and LossSent in stream.handlers:
        stream.deliver(LossSent(loss))
    in_eval_mode = not getattr(witness.module(), "training", True)
    where = place() if attention.closely else None
    return build(BackwardStarted, (time, loss, in_eval_mode, cleared, reach, where, rewritten))


def _probe_backward(original: Function) -> Function:
    """torch.compile ends its graph at a backward pass anyway, so this need not hide from it."""

    def backward(tensors: Any = None, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if BackwardStarted not in (stream := LOCAL.stream).handlers:
            if LossSent in stream.handlers:
                stream.emit(_sent, tensors, grad_tensors)
            return original(tensors, grad_tensors, *args, **kwargs)
        routine, inputs = stream.routine, kwargs.get("inputs")
        is_usual = routine is not None and grad_tensors is inputs is None
        is_noted = is_usual and routine.sending(tensors)
        if not is_noted and stream.emit(_started, stream, tensors, grad_tensors, inputs) is None:
            return original(tensors, grad_tensors, *args, **kwargs)
        began = stream.timer()
        try:
            result = original(tensors, grad_tensors, *args, **kwargs)
        except Exception:
            stream.emit(BackwardFailed)
            raise
        if (witness := stream.witness) is not None:
            gradient = getattr(witness.weight(), "grad", None)
            witness.gradient_version = None if gradient is None else gradient._version
            stream.unstepped = witness.look
        if stream.routine is not None:
            stream.routine.sent()
        elif BackwardEnded in stream.handlers:
            stream.queued.append(build(BackwardEnded, (stream.timer(), began)))
            if stream.attention.closely:
                stream.emit(type(None))
        return result

    return backward


def install(undo: ExitStack) -> None:
    never_compile(Witness.values, _is_readable, is_local)
    patch(undo, torch.autograd, "backward", _probe_backward)
