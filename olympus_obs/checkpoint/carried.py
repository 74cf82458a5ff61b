"""What a loop carries from round to round outside `objects`, and a resume would start anew.

The source tells which variables to watch, and their values tell whether anything is lost. A
checkpoint holds only checksums of them, and no variable is ever written to.
"""

from __future__ import annotations

import gc
import itertools
import re
import zlib
from collections import deque
from collections.abc import Mapping
from types import CodeType, FrameType, GeneratorType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..data.holders import found_in, loop_variables
from ..observers.host import Host
from ..problems import loop_frame, user_frames
from .flow import Flow, Place, counter_around_batches, value_at, variables_of
from .objects import saved_by, updated_by
from .tensors import is_dense, is_sharded, samples_of

#: A copy of a model that a loop moves without an optimizer.
_FOLLOWER = re.compile(
    r"(?i)(?<![a-z])(ema|swa|avg|averaged?|shadow|target|teacher)(?![a-z])|(?-i:Ema|EMA|Average)"
)

#: By description: the checksum at the save; and those from which loops began, or None for tensors.
Moved = dict[str, tuple[int, list[int] | None]]


class Carried:
    def __init__(self) -> None:
        self._code: CodeType | None = None
        #: By description: the place, and the divisor if only its remainder matters.
        self._watched: dict[str, tuple[Place, int | None]] = {}
        self._first: dict[str, int] = {}
        self._starts: dict[str, list[int]] = {}
        #: The names that carry over from epoch to epoch, and those that the script may restore.
        self._of_run: set[Any] = set()
        self._quiet: set[str] = set()
        self._held: set[int] = set()  # An average may refer to the model that it follows.
        self._passes: dict[tuple[CodeType, int], tuple[str, dict[Place, int]]] = {}
        #: Of the pass under way: its code, and its counts that go round, with their first values.
        self._cycle: tuple[CodeType, dict[Place, int], list[Any]] | None = None
        self._trained: set[int] = set()
        self._at_top, self._after_pass = "", set[Place]()
        self._companion, self.has_begun = "", False
        self.moved: Moved = {}
        #: That of the checkpoint, until a loop goes on from it.
        self._saved: Moved | None = None

    def go_on(self, saved: Moved) -> None:
        self._saved = self.moved = saved

    def watch(self, observers: Host, flow: Flow | None = None) -> None:
        """Notes the values from which a loop begins."""
        if (frame := loop_frame()) is None:
            return
        self._code, self._watched, self._first = frame.f_code, {}, {}
        variables, saved = variables_of(frame), saved_by(observers)
        carried = flow.carried() if flow else {}
        self._of_run, self._held = {place[-1] for place in carried}, set(saved)
        trained = self._trained = set[int]()
        for place, divisor in carried.items():
            value = value_at(place, variables)
            if issubclass(type(value), Optimizer):
                trained.update(map(id, updated_by(value)))
            if (is_saved := _is_saved(place, variables, saved)) is not True:
                self._watched[name := f"the variable {_label(place)!r}"] = place, divisor
                is_stepped = hasattr(type(value), "step")  # Another warning names it.
                if is_saved is None or is_stepped or (flow and place[-1] in flow.restored):
                    self._quiet.add(name)
        read = flow.read if flow and flow.is_known else {(name,) for name in loop_variables()}
        places, seen = {place[:end] for place in read for end in range(1, len(place) + 1)}, {*saved}
        for place in sorted(places, key=lambda place: (len(place), str(place))):
            value = value_at(place, variables)
            follows = _FOLLOWER.search(f"{place[-1]} {type(value).__name__}")
            if (follows or issubclass(type(value), nn.Module)) and id(value) not in saved:
                weights = [each for each in _weights_of(value) if id(each) not in seen]
                is_trained = not trained.isdisjoint(map(id, weights))
                if is_trained or (follows and _are_a_copy(value, weights, saved)):
                    self._watched[name := f"the weights {_label(place)!r}"] = place, None
                    self._quiet.update([name] * is_trained)
                    seen.update(map(id, weights))
        for name, (checksum, _) in self._read(variables).items():
            self._first[name] = checksum
            self._starts.setdefault(name, []).append(checksum)

    def _read(self, variables: dict[str, Any]) -> Moved:
        found: Moved = {}
        for name, (place, divisor) in self._watched.items():
            value = value_at(place, variables)
            if divisor is None or is_dense(value) or type(value) is nn.Parameter:
                weights = _weights_of(value) if divisor is None else [value]
                weights = [
                    each for each in weights if divisor is not None or id(each) not in self._held
                ]
                found[name] = zlib.crc32(b"".join(sorted(samples_of(weights)))), None
            elif (summary := _summary(value, divisor)) is not None:
                found[name] = zlib.crc32(repr(summary).encode()), self._starts.get(name, [])
        return found

    def begin(self, observers: Host, done: int, length: int | None, outer: bool = False) -> str:
        """As a loop asks for its first item. Gives what it has lost since the checkpoint."""
        self.has_begun, frame = True, loop_frame()
        if frame is None:
            return ""
        flow = Flow(frame, outer)
        self.watch(observers, flow)
        self._companion, self._at_top = flow.companion, ""
        if observers.clock.has_epochs:
            variables, around = variables_of(frame), Flow(frame, outer, top=True)
            self._after_pass = around.after_pass
            for place in around.run_at_top:
                weights = value_at(place, variables).parameters()
                if any(each.requires_grad and id(each) in self._trained for each in weights):
                    self._at_top = f"what {_label(place)!r} gives at the top of the epoch"
        saved, clock = self._saved, observers.clock
        if saved is None or (length is not None and done >= length):
            if done == length and not clock.batch:  # A later loop may have variables of its own.
                self._saved = None
            return ""
        self._saved, self.moved = None, {}
        lost = [
            name
            for name, (checksum, starts) in saved.items()
            if self._first.get(name, checksum) != checksum
            and (starts is None or self._first[name] in starts)
        ]
        return _advice(lost + [f"the count {self._companion}"] * bool(self._companion and done))

    def note_save(self) -> str:
        """Brings `moved` up to date. Gives what a resume is sure to lose."""
        if self._saved is None and self._watched and (variables := _variables_in(self._code)):
            now = self._read(variables).items()
            self.moved = {name: each for name, each in now if self._first.get(name) != each[0]}
        lost = [name for name in self.moved if name not in self._quiet]
        return _advice(lost + [f"the count {self._companion}"] * bool(self._companion))

    def of_pass(self, observers: Host) -> str:
        """As `batches()` begins: what a resume in mid-epoch could not restore, if anything."""
        if (frame := loop_frame()) is None or not observers.clock.has_epochs:
            self._cycle = None
            return counter_around_batches()
        if (line := (frame.f_code, frame.f_lineno)) not in self._passes:
            self._passes[line] = self._of_epoch(frame, saved_by(observers))
        variable, counts = self._passes[line]
        self._cycle = (line[0], counts, _counts_in(line[0], counts)) if counts else None
        return variable or self._at_top or counter_around_batches()

    def _of_epoch(self, frame: FrameType, saved: Mapping[int, Any]) -> tuple[str, dict[Place, int]]:
        """One of the epoch's variables that never comes back to its start, and those that may."""
        flow, variables, counts = Flow(frame, after=self._after_pass), variables_of(frame), {}
        for place, divisor in sorted(flow.carried().items(), key=str):
            is_epochs = place[-1] not in self._of_run | flow.restored and type(place[0]) is str
            is_stepped = hasattr(type(value_at(place, variables)), "step")
            if is_epochs and not is_stepped and _is_saved(place, variables, saved) is False:
                if not (divisor or place[-1] in flow.set_back):
                    return f"the variable {_label(place)!r}", {}
                counts[place] = divisor
        return "", counts

    def is_in_mid_cycle(self) -> bool:
        """Whether a count of the epoch, such as that of micro-batches, is not where it began."""
        return self._cycle is not None and _counts_in(*self._cycle[:2]) != self._cycle[2]


def _variables_in(code: CodeType | None) -> dict[str, Any]:
    return next((variables_of(frame) for frame in user_frames() if frame.f_code is code), {})


def _counts_in(code: CodeType, counts: Mapping[Place, int]) -> list[Any]:
    variables = _variables_in(code)
    return [_summary(value_at(place, variables), divisor) for place, divisor in counts.items()]


def _label(place: Place) -> str:
    return ".".join(map(str, place))


def _advice(lost: list[str]) -> str:
    return (
        f"The loop changes {' and '.join(lost)}, which a resume would start anew. Count with "
        "obs.clock, take the batches from batches() or steps(), and put the rest in the "
        "Checkpointer's objects, where a dict can hold numbers and tensors."
    ) * bool(lost)


def _is_saved(place: Place, variables: dict[str, Any], saved: Mapping[int, Any]) -> bool | None:
    """None if it is in an object whose `state_dict` may or may not have it."""
    *holders, value = (value_at(place[: end + 1], variables) for end in range(len(place)))
    if id(value) in saved and not isinstance(value, int | float):
        return True
    if holders and id(getattr(holders[-1], "__dict__", {})) in saved:  # As `vars(args)`.
        return True
    if not holders or id(holder := holders[-1]) not in saved:
        return None if any(id(each) in saved for each in holders) else False
    if issubclass(type(holder), nn.Module):
        if place[-1] in holder._buffers.keys() - holder._non_persistent_buffers_set:
            return True
        return False if type(holder).get_extra_state is nn.Module.get_extra_state else None
    return True if issubclass(type(holder), dict | list) else None


def _weights_of(value: Any) -> list[Any]:
    """Sharded ones are left out, since a forward pass may leave others in their place."""
    is_module = issubclass(type(value), nn.Module)
    found = list(value.parameters() if is_module else found_in(value, Tensor).values())
    return [] if any(nn.parameter.is_lazy(each) or is_sharded(each) for each in found) else found


def _are_a_copy(value: Any, weights: list[Any], saved: Mapping[int, Any]) -> bool:
    """Other tensors under such a name are a batch's targets, or means of the loss."""
    shapes = {each.shape for each in saved.values() if type(each) is nn.Parameter}
    shaped = [each.shape in shapes for each in weights if each.dim()]
    return bool(shaped) and (issubclass(type(value), nn.Module) or all(shaped))


def _summary(value: Any, divisor: int = 0, depth: int = 4) -> Any:
    """Numbers that differ once the value has moved on from its start, or None if there are none."""
    kind = type(value)
    if issubclass(kind, int | float | np.number):
        return float(value % divisor if divisor else value)
    if value is None:
        return "None"
    if issubclass(kind, Optimizer):
        return sum(each is not None for state in value.state.values() for each in state.values())
    if kind.__module__ == "torch.optim.lr_scheduler" and kind.__name__ != "ExponentialLR":
        return vars(value).get("last_epoch")
    if issubclass(kind, GradScaler):
        return value.state_dict()
    if kind is np.ndarray:
        return value.flat[:16].tolist()
    if kind in (list, deque):
        return len(value)
    if kind is tuple:
        return sorted(samples_of(each for each in value if issubclass(type(each), Tensor)))
    if kind is itertools.count:
        return repr(value)
    if kind.__module__ == "builtins" and hasattr(kind, "__length_hint__"):
        return value.__length_hint__()
    if kind.__name__.endswith("DataLoaderIter") and not hasattr(kind, "state_dict"):
        # A stream may well be endless and random.
        return None if vars(value).get("_dataset_kind") else vars(value).get("_num_yielded")
    if kind in (itertools.cycle, GeneratorType) and depth:
        inner = (each for each in gc.get_referents(value) if hasattr(type(each), "__next__"))
        inner = (
            each for each in inner if kind is itertools.cycle or "range" not in repr(type(each))
        )
        return [at for each in inner if (at := _summary(each, 0, depth - 1)) is not None]
    return None
