"""What a rule is told of the loop."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..probes.calls import ModelCall
from ..probes.events import Formula, LossCall
from ..script.passes import Pass


class LoadedBatch(NamedTuple):
    """A batch as a DataLoader gave it. It holds no tensor."""

    pass_: Pass
    #: Its place in the pass, from 0, and what the sampler gave for it.
    number: int
    indices: list[object] | None
    #: A hash of each row of its largest tensor, and of its smallest if that is smaller.
    rows: tuple[int, ...]
    labels: tuple[int, ...]


class Inputs(NamedTuple):
    """The first tensor that a model was given. It holds no part of that tensor."""

    shape: tuple[int, ...]
    #: A hash of each of its first rows. Empty if they are only on a device.
    rows: tuple[int, ...]
    #: The loader's latest batch, while its pass is under way.
    batch: LoadedBatch | None
    #: Whether it is a view of the first rows of a larger tensor.
    is_head: bool = False


@dataclass(eq=False)
class Inference:
    """Forward passes of the trained model that train nothing: those for one pass over a loader,
    or else all those between two updates that have no loader.
    """

    pass_: Pass | None
    step: int
    line: str
    #: With no loader: the updates since the last such inference that was seen.
    gap: float = math.inf
    #: Of its first forward passes, and whether there were more.
    inputs: list[Inputs] = field(default_factory=list)
    is_cut_short: bool = False
    has_graph: bool = False
    has_loss: bool = False
    #: Whether it is that of an observer, such as a `Validation`.
    by_observer: bool = False


class ForwardPass(NamedTuple):
    """A call of a module that is inside no other. Keep only its `inputs` and its `inference`."""

    call: ModelCall
    #: The first tensors of its arguments and of its output.
    input: Tensor | None
    output: Tensor | None
    #: None if its input has a graph, and so is no data.
    inputs: Inputs | None
    #: What it may be a part of. Only `Rule.inferred` says that this has trained nothing.
    inference: Inference | None


class SeenLoss(NamedTuple):
    """A call of one of torch's losses. Keep only its `call`."""

    call: LossCall
    input: Tensor
    target: Tensor
    result: Tensor
    #: Whether it was given weights of any kind, or smoothed its labels.
    is_weighted: bool
    inference: Inference | None


class BackwardPass(NamedTuple):
    """A backward pass that is about to run. Keep none of its tensors."""

    #: The tensors that are sent backward, and those that get gradients, the nearest first.
    roots: list[Tensor]
    leaves: list[Tensor]
    #: By the list's timer.
    time: float
    #: None if no one number is sent backward.
    loss: Formula | None
    calls: tuple[LossCall, ...]
    #: Of the forward passes since the last backward pass that were no inference.
    inputs: list[Inputs]
    #: The loader's pass that feeds it, and whether that has given a new batch for it.
    pass_: Pass | None
    has_new_batch: bool
    #: Whether the gradients of earlier backward passes were cleared with no step in between.
    follows_discarded: bool

    def counts_all_of(self, call: LossCall) -> bool:
        """False if the loop has masked or weighted that loss's items, or may have."""
        terms = () if self.loss is None else self.loss.terms
        whole = {each.call.number for each in terms if each.call is not None}
        return call.reduction != "none" or call.number in whole
