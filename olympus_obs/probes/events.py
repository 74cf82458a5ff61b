"""What the probes emit. This module imports no torch, and neither need its readers.

An event holds torch's objects only weakly, so a handler may look at them, and may keep the event.
Times are readings of the subscriber's timer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

#: A Python number; or, so that nothing waits for an accelerator, a scalar tensor that is on it.
Number: TypeAlias = Any
#: A tensor that was made for the event, and is no part of a graph.
Array: TypeAlias = Any

#: `build(kind, fields)` makes a record from all its fields. On the path of every step it stands
#: for `kind(*fields)`, which would be one more call of Python code.
build = tuple.__new__

#: The target that stands for "not counted" in a `Term`.
IGNORED = -100
CLASS_LOSSES = ("cross_entropy", "nll_loss")
#: The functions of means that are followed, by torch's names: their arguments, and each on floats.
FUNCTIONS: dict[str, tuple[tuple[str, ...], Callable[..., float]]] = {
    **{
        name: (("self",), getattr(math, name))
        for name in ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "tanh")
    },
    "abs": (("self",), abs),
    "reciprocal": (("self",), lambda x: 1 / x),
    "rsqrt": (("self",), lambda x: 1 / math.sqrt(x)),
    "relu": (("self",), lambda x: max(x, 0.0)),
    "sigmoid": (("self",), lambda x: (1 + math.tanh(x / 2)) / 2),
    "pow": (("self", "exponent"), math.pow),
    "mul": (("self", "other"), lambda x, y: x * y),
    "div": (("self", "other"), lambda x, y: x / y),
    "maximum": (("self", "other"), max),
    "minimum": (("self", "other"), min),
    "clamp_min": (("self", "min"), max),
    "clamp_max": (("self", "max"), min),
    "clamp": (("self", "min", "max"), lambda x, low, high: min(max(x, low), high)),
}
_UNBOUNDED = 1e20


def is_plain(number: Number) -> bool:
    return isinstance(number, int | float)


def beside(number: Number, other: Any) -> Number:
    """`number` on the device of `other`, since a model may be spread over several."""
    is_apart = not (is_plain(number) or is_plain(other) or number.is_cpu)
    return number.to(other.device) if is_apart else number


def times(number: Number, factor: Number) -> Number:
    return number * beside(factor, number)


class Detail(IntEnum):
    """How much of each training loss the probes read."""

    NONE = 0
    VALUES = 1
    LABELS = 2
    SCORES = 3


@dataclass(slots=True)
class Attention:
    """What a thread's subscribers want beyond the cheap fields. They set it; the probes read it."""

    detail: Detail = Detail.NONE
    #: Whether to read losses whatever `detail` says, and to walk the graphs of backward passes.
    closely: bool = False
    #: Whether a loss that has a graph may belong to an evaluation, and so needs its `Sums`.
    evaluating: bool = False
    #: The samples of the present batch, if a loss is to give its sums for each of them.
    samples: int = 0
    #: So many more steps may be told as one `Repeated`, if they are like the latest: each with a
    #: batch of that pass, and a `Term` like that as its whole loss. Either may be None.
    patience: int = 0
    pass_number: int | None = None
    term: Any = None


class Place(NamedTuple):
    """Where in the program a call was made."""

    #: Equal for calls that were reached through the same lines.
    site: int
    #: The loops that were under way, in all frames.
    loops: frozenset[Hashable]


# Loaders


class Source(NamedTuple):
    """The data that a loader goes over."""

    #: It stands for the dataset object beneath any `Subset`.
    identity: Hashable
    #: Equal for datasets that hold equal arrays. None if the dataset shows none.
    content: int | None = None
    #: A bit for each of that dataset's samples that was chosen. None if all may be.
    chosen: int | None = None
    #: It stands for a sampler of the user's own, which may choose any part.
    sampler: Hashable = None
    #: It stands for the dataset's flags, by which a loop may switch it to another split.
    flags: Hashable = None
    #: Those that a `ConcatDataset` joins.
    parts: tuple[Source, ...] = ()


class PassStarted(NamedTuple):
    """A loader is about to give the first batch of a pass."""

    number: int
    source: Source
    #: In batches, if that can be known without asking the user's code.
    length: int | None = None
    dataset: ref[Any] | None = None
    sampler: str = ""
    shuffles: bool = False
    #: Whether the sampler gives each rank a part, which it may pad with repeated samples.
    sharded: bool = False
    workers: int = 0


class BatchFetched(NamedTuple):
    pass_number: int
    #: Its samples; 0 if unknown.
    size: int
    began: float
    ended: float
    grad_enabled: bool = True
    #: What the sampler gave for it, if that is known.
    indices: list[Any] | None = None
    #: A hash of each of its rows, early in the first pass over a source.
    rows: tuple[int, ...] = ()
    #: Its tensors, when looking closely or evaluating.
    tensors: tuple[ref[Any], ...] = ()
    #: Beside `rows`: a hash of each sample's label, if it has one that is a single number.
    labels: tuple[int, ...] = ()
    #: Beside `rows`: a hash of each row of its first tensor alone.
    inputs: tuple[int, ...] = ()


class PassEnded(NamedTuple):
    number: int
    #: False if the loop let go of the iterator before it had run out.
    exhausted: bool
    time: float


class WorkersDrew(NamedTuple):
    """Each worker of a loader has made its first batch. Only forked workers tell of it."""

    dataset: ref[Any] | None
    #: For each worker and generator that it drew from: the generator's number, and hashes of its
    #: states before and after. The latter is 0 for a generator that cannot be seeded anew.
    draws: tuple[tuple[tuple[int, int, int], ...], ...]


# Forward passes and losses


class ModuleCalled(NamedTuple):
    """Before its forward pass. A compiled module has one, for all its parameters, and ends them."""

    module: ref[Any]
    #: The ids of its own parameters, without those of its children.
    parameters: tuple[int, ...]
    #: It gives the ids of its children's parameters too.
    held: Callable[[], list[int]] = list


class ModelRan(NamedTuple):
    """A call of a module that is inside no other has ended. Once anything in the process is
    compiled, it comes only for the modules that `torch.compile` returns.
    """

    #: A `calls.ModelCall`, which lives until the handlers have returned.
    call: ref[Any]


class InferenceBegins(NamedTuple):
    """Some steps after the last time, the loop has called `eval()` or switched gradients off."""


class Shown(NamedTuple):
    """An event of an observer's own pass over held-out data."""

    event: PassStarted | BatchFetched | PassEnded


class StateTaken(NamedTuple):
    """A module's `state_dict()` has returned."""

    #: The first of its tensors.
    tensor: ref[Any]


class StateLoaded(NamedTuple):
    module: ref[Any]
    #: The tensors of the dict, by their keys.
    given: dict[str, ref[Any]]
    #: Whether the module took those very tensors, and did not copy their values.
    assigned: bool
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


class LossCall(NamedTuple):
    """One call of a loss of torch's own."""

    number: int
    #: As in `torch.nn.functional`.
    name: str
    #: "none", "mean" or "sum".
    reduction: str
    rows: int
    #: What its mean is divided by: items, rows, or the counted targets with their classes' weights.
    weight: Number
    #: The targets that count; or its rows, if its targets are no classes.
    count: Number
    #: How many classes there are, if the targets are their numbers, and else 0.
    classes: int = 0
    #: Its `ignore_index`.
    ignored: int = IGNORED
    #: The values that it gives unreduced, if its targets are classes.
    items: int = 0


class Sums(NamedTuple):
    """What a call adds to the means over many: `total / weight` and `hits / count`."""

    total: Number
    weight: Number
    hits: Number = 0
    count: Number = 0


class LossCalled(NamedTuple):
    call: LossCall
    time: float
    has_graph: bool
    #: Whether the model that is being trained is in eval mode.
    in_eval_mode: bool = False
    #: Whether it has no graph, and is taken while the input of the latest loss with one is alive.
    beside_graph: bool = False
    #: Whether its input is that very input.
    repeats_input: bool = False
    #: These are given if the call may belong to an evaluation.
    sums: Sums | None = None
    place: Place | None = None
    #: With `Attention.samples`: an array with the four `Sums` in a row for each sample.
    by_sample: Array = None
    input: ref[Any] | None = None
    target: ref[Any] | None = None
    result: ref[Any] | None = None
    #: When looking closely: whether it was given weights of any kind, or smoothed its labels.
    is_weighted: bool = False
    #: For an evaluation's first batch, if the trained weights are not as training left them: a
    #: function that says whether they have been put back since.
    are_back: Callable[[], bool] | None = None


# Backward passes


class Term(NamedTuple):
    """A summand of a loss."""

    #: None if it is none of torch's losses, or if weights or a mask were applied to one.
    call: LossCall | None
    #: What it is multiplied by inside the sum. None if that cannot be told.
    factor: float | None = 1.0
    #: Whether it is a sum over its items, and not a mean.
    summed: bool = False
    #: What those items weigh together, if that is known.
    weight: Number = None
    #: For a loss over classes, as far as `Detail` asks: scores or labels, and their targets.
    predictions: Array = None
    targets: Array = None
    #: Whether its rows are the positions of sequences, and not samples.
    has_tokens: bool = False
    #: The batch's size as the loss shows it. 0 if it does not.
    samples: int = 0
    #: With its own factor, if that is known.
    value: Number = None
    #: That of the tensor that was reduced by hand, if one was.
    shape: tuple[int, ...] | None = None
    #: What it was divided by inside the sum, where that may be a count. It is part of `factor`.
    divisor: Number = None
    #: Whether a mask chose its items, so that no other batch need have as many.
    varies: bool = False
    #: Whether its items were multiplied by a tensor or filled, so that a mask may hide some.
    is_product: bool = False
    #: If it is a function of means, and so has no weight of its own.
    function: Applied | None = None
    #: The whole numbers that it was multiplied by, of which one may be the size of the batch.
    multipliers: tuple[int, ...] = ()

    @property
    def is_bare_sum(self) -> bool:
        return self.summed and self.divisor is None

    @property
    def has_mean(self) -> bool:
        return self.function is not None or (self.weight is not None and not self.is_bare_sum)

    def scaled(self, number: Number, divisor: Number = None) -> Term:
        """Times `number`, which is None if it is out of reach, and may be one over `divisor`."""
        factor = self.factor * number if self.factor and is_plain(number) else None
        value = None if self.value is None or number is None else times(self.value, number)
        whole = () if divisor is not None else self.multipliers + (number,) * (type(number) is int)
        if divisor is None or not (self.summed or self.is_product):  # A mean has its count.
            divisor = self.divisor
        elif self.divisor is not None:
            divisor = times(self.divisor, divisor)
        if (function := self.function) is not None:
            function = None if value is None else function.scaled(number)
        return self._replace(
            factor=factor, value=value, divisor=divisor, function=function, multipliers=whole
        )


class Applied(NamedTuple):
    """One of `FUNCTIONS` of numbers that hold means, times a factor."""

    name: str
    arguments: tuple[Formula, ...]
    factor: Number = 1.0

    def scaled(self, number: Number) -> Applied:
        return self._replace(factor=times(self.factor, number))


def applied(name: str, value: Number, arguments: Sequence[Formula | None]) -> Term:
    """The term that one of `FUNCTIONS` gave. None stands for a bound that `clamp` was not given."""
    if name == "clamp":
        bounds = arguments[1] or Formula(-_UNBOUNDED), arguments[2] or Formula(_UNBOUNDED)
        arguments = arguments[0], *bounds
    known = tuple(each for each in arguments if each is not None and each.value is not None)
    has_mean = any(term.has_mean for each in known for term in each.terms)
    is_known = has_mean and value is not None and len(known) == len(FUNCTIONS[name][0])
    return Term(None, None, value=value, function=Applied(name, known) if is_known else None)


class Formula(NamedTuple):
    """A loss as its graph shows it: `value` is the product of `factors` and the sum of `terms`."""

    #: Without the scale of a `GradScaler`.
    value: Number
    #: From the last applied to the first. One that is out of reach is None.
    factors: tuple[Number, ...] = ()
    terms: tuple[Term, ...] = ()
    scaled: bool = False
    #: For each of the factors: what was divided by, or None where it was multiplied.
    divisors: tuple[Number, ...] = ()


class Reach(NamedTuple):
    """All that a graph holds."""

    #: The tensors that get gradients, by their ids, from the nearest to the loss.
    leaves: dict[int, ref[Any]]
    calls: tuple[LossCall, ...] = ()
    #: The tensors that are sent backward.
    roots: tuple[ref[Any], ...] = ()
    #: Until the pass runs, it gives hashes of the model's input, as in `BatchFetched.inputs`.
    inputs: Callable[[], list[int]] = list


class BackwardStarted(NamedTuple):
    """A backward pass that may train. One that is kept from the weights has no event."""

    time: float
    #: None if no one number is sent backward, or if nobody asked.
    loss: Formula | None = None
    in_eval_mode: bool = False
    #: Whether the gradients of the passes since the last step are gone. None if they were changed
    #: in place on a device, so that it cannot be told.
    cleared: bool | None = False
    #: These are given when looking closely.
    reach: Reach | None = None
    place: Place | None = None
    #: Whether the weights were written to since the last step, as when they are initialized anew.
    rewritten: bool = False


class LossSent(NamedTuple):
    """One number is about to be sent backward. This alone costs less than `BackwardStarted`."""

    loss: Formula


class BackwardEnded(NamedTuple):
    """Between close looks, it is delivered only just before the next event."""

    time: float
    began: float


class BackwardFailed(NamedTuple):
    """The pass raised an error, as when memory runs out."""


# Optimizers


class OptimizerInfo(NamedTuple):
    number: int
    #: The ids of its parameters when it was first seen, and a hash of their shapes.
    parameters: frozenset[int]
    shapes: int = 0
    reference: ref[Any] | None = None


class OptimizersFound(NamedTuple):
    """Those that exist at a thread's first backward pass."""

    optimizers: tuple[OptimizerInfo, ...]
    #: The numbers of those that show no sign of use.
    unused: frozenset[int] = frozenset()


class StepStarted(NamedTuple):
    """A step that runs within another, as that of a base class, has no events."""

    optimizer: OptimizerInfo
    time: float
    has_closure: bool = False
    #: The steps before it whose `Repeated` is still to come.
    ahead: int = 0


#: Of a group of parameters: its name or else its index, its rate, and its initial rate.
Rate: TypeAlias = tuple[Any, Number, Any]


class StepEnded(NamedTuple):
    optimizer: OptimizerInfo
    time: float
    rates: tuple[Rate, ...] = ()
    #: The `GradScaler` that made the step, if one did.
    scaler: ref[Any] | None = None
    #: Whether the scaler held the step back. Unless the optimizer is fused, it never started.
    skipped: bool = False


class Repeated(NamedTuple):
    """Usual steps, in place of their events: see `Attention.patience`."""

    optimizer: OptimizerInfo
    #: Those of their batches, or 0 for each if they have none.
    sizes: list[int]
    #: If losses are read: the `value`, `weight` and `samples` of each step's term.
    means: list[tuple[Number, Number, int]]
    #: Together, these have the predictions and targets of all the steps. The predictions of a
    #: single one may be `copying.Labels`.
    terms: list[Term]
    #: Those of the last step.
    rates: tuple[Rate, ...]
    #: In waiting for data, in forward passes, in backward passes and in the optimizer.
    seconds: tuple[float, float, float, float]
    #: When the last step ended.
    time: float


class WeightsMoved(NamedTuple):
    """Since the last backward pass, and with no step seen: by hand, or by a compiled step."""

    #: The optimizer that has those weights, if one does, with its rates at that backward pass.
    optimizer: OptimizerInfo | None = None
    rates: tuple[Rate, ...] = ()


class GradientsClipped(NamedTuple):
    #: The ids of the tensors whose gradients they are.
    parameters: frozenset[int]
    limit: float


class PlateauStepped(NamedTuple):
    """A `ReduceLROnPlateau` has been given a value."""

    scheduler: ref[Any]
    value: float


class GroupEnding(NamedTuple):
    """The default process group is about to be destroyed."""
