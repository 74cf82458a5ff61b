"""Parameters that no optimizer has, and those that never get a gradient."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...probes.census import parameters_of
from ..findings import LIBRARIES
from ..models import is_loaded, meant_to_stay
from ..records import BackwardPass, ForwardPass
from ..rule import Rule
from ..tensors import checksum, is_readable


class NotOptimized(Rule):
    """A parameter, or a tensor that requires gradients, gets them, has no optimizer and does not
    move. Not reported: a module in eval mode, one that was loaded or trained before, a copy of the
    trained model such as a target network, an input, a loop that optimizes only an input, and the
    backbone of a model whose smaller head alone was given to the optimizer.
    """

    code = "parameter-not-optimized"
    period, updates, updates_at_end = 16, 30, 8

    def start(self) -> None:
        self._held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: The tensors that no optimizer has, each with its checksum and the update since which it
        #: has had that.
        self._loose: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._sums: dict[int, tuple[float, int]] = {}
        #: Those that something else moves. They need no more looking at.
        self._settled: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: Of the model's inputs that get gradients, and 0 once it has been seen to run.
        self._lengths: set[int] = set()
        #: The ids of what the latest backward pass reached, and of backbones under trained heads.
        self._reached: list[int] = []
        self._backbones: set[int] = set()
        self._due, self._trains_weights, self._message = 0, False, ""

    def optimizer_found(self, optimizer: Optimizer) -> None:
        self._held.update(own := {id(each): each for each in parameters_of(optimizer)})
        if self.facts.is_sharded():
            return self.stop()
        # One that thaws later is not among these, and may well have been forgotten.
        if (others := set(self._reached) - own.keys()) and self._reached[0] in own:
            for model in self.facts.census.models():
                sizes = {id(each): each.numel() for each in model.parameters() if not is_lazy(each)}
                backbone, head = others & sizes.keys(), own.keys() & set(self._reached)
                if head <= sizes.keys() and sum(map(sizes.pop, head)) <= sum(sizes.values()):
                    self._backbones |= backbone

    def forward_ended(self, forward: ForwardPass) -> None:
        if forward.input is not None and len(self._lengths) < self.updates:
            self._lengths |= {0}
            for given in (*forward.call.args, *forward.call.kwargs.values(), forward.input):
                if type(given) is Tensor and given.requires_grad:
                    self._lengths.update(given.shape[:1])

    def backward_started(self, backward: BackwardPass) -> None:
        if not self.facts.knows_all_optimizers:
            return self.stop()
        self._reached = list(map(id, backward.leaves))
        # Each side of a GAN has a graph of its own, so a whole update is looked at.
        if (updates := self.facts.updates) < self._due - self.period + 1 or updates >= self._due:
            held = set(self._held.data)  # type: ignore[attr-defined]
            for leaf in backward.leaves:
                if id(leaf) in held:
                    self._trains_weights |= type(leaf) is Parameter
                elif id(leaf) not in self._settled and not is_loaded(leaf, self.facts.loaded):
                    if type(leaf) is Parameter and id(leaf) not in self._loose:
                        self.facts.look_closely(2 * self.period + 2)  # It may have just thawed.
                    self._loose[id(leaf)] = leaf
            self._due = updates + self.period if updates >= self._due else self._due

    def step_ended(self, optimizer: Optimizer) -> None:
        if self.facts.updates == self._due - self.period and self._loose:
            self._look(check_gradients=True)

    def epoch_ended(self) -> None:
        if self.facts.epochs <= 2:
            self._look()

    def run_ended(self) -> None:
        self._look()
        self.read([], lambda: self.report(self._message) if self._message else None)

    def _look(self, check_gradients: bool = False) -> None:
        for key, tensor in list(self._loose.items()):
            # The optimizer's own gradients may have been cleared by the time of the other looks.
            if key in self._held or (check_gradients and tensor.grad is None):
                del self._loose[key]
        tensors = {key: each for key, each in self._loose.items() if is_readable(each)}
        judge = partial(self._judge, list(tensors), self.facts.updates)
        self.read(list(map(checksum, tensors.values())), judge)

    def _judge(self, keys: list[int], now: int, *sums: float) -> None:
        before, self._sums, self._message = self._sums, {}, self._message * (not keys)
        for key, total in zip(keys, sums, strict=True):
            self._sums[key] = before.get(key, (total, now))
            if self._sums[key][0] != total and key in self._loose:
                self._settled[key] = self._loose.pop(key)
        ages = {key: now - since for key, (_, since) in self._sums.items()}
        still = [t for key, t in self._loose.items() if ages.get(key, 0) >= self.updates_at_end]
        # The optimizers may have only an input, or copies of the weights in a wider type.
        if not still or not self._trains_weights:
            return
        facts = self.facts
        held = {id(p) for each in facts.census.optimizers() for p in parameters_of(each)}
        excused = meant_to_stay(facts.modules(), held | set(self._held)) | held | self._backbones
        excused |= {id(t) for t in still if is_loaded(t, facts.loaded) or self._is_input(t)}
        if not (orphans := [each for each in still if id(each) not in excused]):
            return
        fix = "Build the optimizer from all the parameters, after any layer is replaced."
        if not isinstance(orphans[0], Parameter):
            fix = "Make it an nn.Parameter of the model, so that model.parameters() has it."
        self._message = (
            f"No optimizer has {facts.describe(orphans)}, which got gradients and had not moved by "
            f"step {facts.step}. {fix} If that part is meant to stay as it is, set "
            "requires_grad_(False)."
        )
        if facts.epochs >= 2 or max(ages[id(each)] for each in orphans) >= self.updates:
            self.report(self._message)

    def _is_input(self, tensor: Tensor) -> bool:
        """A loop may need the gradients of its fixed inputs, as for a differential equation."""
        if isinstance(tensor, Parameter) or not tensor.ndim:
            return False
        return len(tensor) in self._lengths if self._lengths else tensor.numel() > 1


class BuiltInForward(Rule):
    """The same for a layer that a forward pass builds anew, in five updates in a row."""

    code = "parameter-not-optimized"
    updates = 5

    def start(self) -> None:
        self._known: weakref.WeakSet[Module] = weakref.WeakSet()
        self._steps: set[int] = set()

    def forward_ended(self, forward: ForwardPass) -> None:
        if self.facts.updates > self.updates * (2 if self._steps else 1):
            return self.stop()
        call = forward.call
        inside = set(map(id, call.model.modules()))
        new = [each for each in call.layers if id(each) not in inside and each not in self._known]
        # A forward pass may also make the layer an attribute, in the place of the last one.
        if call.model in self._known:
            new = [each for each in call.layers if each not in self._known]
        self._known.update((call.model, *call.layers))
        weights = [p for each in new for p in each._parameters.values() if p is not None]
        if not new or not self.facts.is_trained(call.model.parameters()):
            return
        if any(each.requires_grad for each in weights) and type(new[0]) is not type(call.model):
            self._steps.add(step := self.facts.step)
            if self._steps.issuperset(range(step - self.updates + 1, step)):
                layer = f"{type(new[0]).__name__}({new[0].extra_repr()})"
                self.report(
                    f"Each call of {type(call.model).__name__}{self.facts.line()} runs a new "
                    f"{layer}, with random weights that no optimizer has. Build the layer once, in "
                    "__init__, before the optimizer."
                )


@dataclass
class _Missing:
    #: With their versions, which any step that has their gradients changes.
    parameters: list[tuple[weakref.ref[Tensor], int]]
    first_step: int
    steps: int = 0
    #: Those of them that are to be reported, in words, since the model may be gone by then.
    names: str | None = None
    #: True if a layer like theirs is in use, so that they may yet take their turn.
    may_alternate: bool = False
    in_a_model: bool = True


class WithoutGradient(Rule):
    """An optimizer has a trainable parameter that got no gradient in its first 40 steps. Not
    reported: experts and heads that are not chosen, and a small unused part of a model that was
    loaded or comes from a library, such as BERT's pooler. A layer that is like one in use may be
    waiting for its turn, and is reported only at the run's end.
    """

    code = "parameter-without-gradient"
    steps, steps_at_end = 40, 16

    def start(self) -> None:
        self._missing: weakref.WeakKeyDictionary[Optimizer, _Missing] = weakref.WeakKeyDictionary()
        self._named: list[_Missing] = []
        self._reached: set[int] = set()
        #: The most often that each layer has run in one forward pass.
        self._ran: Counter[int] = Counter()

    def forward_ended(self, forward: ForwardPass) -> None:
        if self.facts.updates < self.steps_at_end:
            self._ran |= Counter(map(id, forward.call.layers))

    def backward_started(self, backward: BackwardPass) -> None:
        if self.facts.updates < self.steps:
            self._reached.update(map(id, backward.leaves))

    def step_ended(self, optimizer: Optimizer) -> None:
        missing = self._missing.get(optimizer)
        if missing is not None and not missing.parameters:
            return
        trainable = [p for p in parameters_of(optimizer) if p.requires_grad and not is_lazy(p)]
        without = [each for each in trainable if each.grad is None and each.numel()]
        if len(without) == len(trainable):  # The weights stand still, which is another finding.
            return
        if missing is None:
            versions = [(weakref.ref(each), each._version) for each in without]
            missing = self._missing[optimizer] = _Missing(versions, self.facts.step)
        now = {id(each): each._version for each in without}
        if now != {id(reference()): version for reference, version in missing.parameters}:
            missing.parameters = []  # A model that routes its inputs may leave a part out for long.
        missing.steps = self.facts.step - missing.first_step + 1
        if missing.parameters and missing.steps >= self.steps_at_end and missing.names is None:
            self._name(missing, without)
        if missing.steps >= self.steps and not missing.may_alternate:
            self._judge(missing)

    def run_ended(self) -> None:
        for missing in self._named:
            self._judge(missing)

    def _name(self, missing: _Missing, without: list[Tensor]) -> None:
        modules, unused = self.facts.modules(), {id(each) for each in without} - self._reached
        used = self._reached | {
            id(p) for m in modules for p in m.parameters(False) if p.grad is not None
        }
        excused, alike = _alternatives(modules, used, self._ran)
        excused |= _spare_parts(modules, unused, set(self.facts.loaded))
        missing.names = ""
        if found := [each for each in without if id(each) in unused - excused]:
            missing.names = self.facts.describe(found)
            missing.may_alternate = alike.issuperset(map(id, found))
            owned = {id(each) for module in modules for each in module.parameters(recurse=False)}
            missing.in_a_model = not owned.isdisjoint(map(id, found))
            self._named.append(missing)

    def _judge(self, missing: _Missing) -> None:
        parameters, missing.parameters = missing.parameters, []
        # A layer that was replaced leaves its parameters in the optimizer. That is one mistake.
        replaced = not missing.in_a_model and NotOptimized.code in self.facts.found
        if parameters and missing.names and not replaced:
            self.report(
                f"The optimizer has {missing.names}, which got no gradient in {missing.steps} "
                "steps. Look for a layer that forward() leaves out, or a detach(), .data or "
                "no_grad() on the way to the loss. If that part is meant to be unused, set "
                "requires_grad_(False).",
                min(self.facts.step, missing.first_step + self.steps - 1),
            )


def _shapes(module: Module) -> list[tuple[int, ...]]:
    return [() if is_lazy(each) else tuple(each.shape) for each in module.parameters()]


def _alternatives(modules: list[Module], used: set[int], ran: Counter[int]) -> tuple[set[int], ...]:
    """The parameters of modules that stand beside a used one: surely as a choice, and perhaps."""

    def inputs(module: Module) -> tuple[object, ...]:
        return type(module), *(shape[1:] for shape in _shapes(module)[:1])

    def is_head(module: Module) -> bool:
        """A layer that is merely left out would have to keep its input's width."""
        shapes = [shape for shape in _shapes(module) if shape[1:]]
        has_run = not ran.keys().isdisjoint(map(id, module.modules()))
        return bool(shapes) and shapes[0][1] != shapes[-1][0] and bool(ran) and not has_run

    surely: set[int] = set()
    perhaps: set[int] = set()
    for parent in modules:
        children = list(parent.children())
        busy = [each for each in children if not used.isdisjoint(map(id, each.parameters()))]
        kinds, is_menu = set(map(inputs, busy)), isinstance(parent, ModuleList | ModuleDict)
        # One that runs twice may stand where the other was meant to.
        has_heads = all(ran[id(each)] <= 1 for each in busy)
        for child in children if busy else ():
            if is_menu or inputs(child) in kinds:
                chosen = surely if is_menu or (has_heads and is_head(child)) else perhaps
                chosen.update(map(id, child.parameters()))
    return surely, perhaps


def _spare_parts(modules: list[Module], unused: set[int], loaded: set[int]) -> set[int]:
    """A pretrained model comes with all its parts, and the user cannot edit a library's."""
    spare: set[int] = set()
    for module in modules:
        kind, own = type(module), set(map(id, module.parameters()))
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_a_librarys = file.startswith(LIBRARIES) and not kind.__module__.startswith("torch.nn.")
        if (is_a_librarys or own <= loaded) and 2 * len(own & unused) <= len(own):
            spare |= own & unused
    return spare
