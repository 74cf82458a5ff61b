"""Outputs that depend on what they must not. These rules run the model, in eval mode."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...probes.dry_run import DryRun, Sequenced
from ...probes.events import BackwardEnded
from ...probes.nodes import kind_of
from ..records import BackwardPass, ForwardPass, SeenLoss
from ..rule import Rule

# An output has moved if it did so by this share of the outputs' spread. Rounding does less.
_MOVED, _MOVED_IN_HALF_PRECISION = 2e-4, 5e-2


def _threshold(model: torch.nn.Module) -> float:
    is_half = any(each.itemsize < 4 for each in model.parameters())
    return _MOVED_IN_HALF_PRECISION if is_half else _MOVED


class _Trying(Rule):
    """It keeps the first forward pass of an early update until the step, when the graph is gone."""

    #: The first update may have weights of 0, and a later one has had its chance.
    first_update, last_update = 2, 4

    def start(self) -> None:
        self._run: DryRun | None = None

    def forward_ended(self, forward: ForwardPass) -> None:
        trains = forward.output is not None and forward.output.requires_grad
        if self.facts.updates > self.last_update or self.facts.has_rivals:
            self._run = None
            self.stop()
        elif self.facts.updates >= self.first_update and trains and forward.inputs:
            self._run, self._inputs = DryRun(forward.call), forward.inputs
            self._name, self._line = type(forward.call.model).__name__, self.facts.line()
            self._threshold = _threshold(forward.call.model)
            self._is_compiled = forward.call.is_compiled

    def backward_ended(self, event: BackwardEnded) -> None:
        if not self.facts.steps:  # The loop updates its weights by hand.
            self.step_ended(None)

    def step_ended(self, optimizer: Optimizer | None) -> None:
        run, self._run = self._run, None
        if run is not None:
            self.stop()
            self.try_model(run)

    def try_model(self, run: DryRun) -> None:
        raise NotImplementedError


def _is_graph(tensor: Tensor, rows: int) -> bool:
    """Whether it may say which rows are linked, as an adjacency matrix or a list of edges."""
    is_edges = tensor.ndim == 2 and 2 in tensor.shape and not tensor.is_floating_point()
    return tensor.shape == (rows, rows) or tensor.layout != torch.strided or is_edges


class BatchMixed(_Trying):
    """In eval mode, one sample's output depends on another sample. Not reported: batch
    normalization, scores of all pairs, and rows that may belong to one set, sequence or graph.
    """

    code = "batch-mixed"
    least_rows = 3

    def start(self) -> None:
        super().start()
        self._sizes: set[int] = set()

    def backward_started(self, backward: BackwardPass) -> None:
        self._sizes.update(each.shape[0] for each in backward.inputs)

    def forward_ended(self, forward: ForwardPass) -> None:
        super().forward_ended(forward)
        if forward.output is not None and (node := forward.output.grad_fn) is not None:
            self._is_over_rows = "Softmax" in kind_of(node) and node._saved_dim == 0  # type: ignore[attr-defined]

    def try_model(self, run: DryRun) -> None:
        given = run.tensors[0]
        rows = len(given)
        if rows < self.least_rows or any(_is_graph(each, rows) for each in run.tensors[1:]):
            return
        other = given.clone()
        other[0] = given[rows // 2] if not given.is_floating_point() else 1.5 * given[rows // 2]
        if (moved := run.change(given, other)) is None or moved.shape[:2] == (rows, rows):
            return
        along = [each for each in run.sequenced if each.length == rows]
        # A loss inside the model may compare the samples on purpose.
        has_rows = len(moved) in (rows, given.shape[:2].numel()) and not run.gave_only_loss
        if not has_rows or not self._are_samples(given, moved, along, run):
            return
        self.read([moved.reshape(rows, -1)[1:].max()], partial(self._judge, along))

    def _judge(self, along: list[Sequenced], moved: float) -> None:
        if moved > self._threshold:
            self.report(
                f"In eval mode, {self._name}{self._line} gives other outputs for the rest of a "
                f"batch when only its first sample changes. {_cause(along)}"
            )

    def _are_samples(
        self, given: Tensor, output: Tensor, along: list[Sequenced], run: DryRun
    ) -> bool:
        """Whether the rows of the input surely are independent samples."""
        rows, batch, loss = len(given), self._inputs.batch, self.facts.only_loss
        is_loaded = batch is not None and len(batch.indices or ()) == rows
        is_sequence = given.ndim > 2 or (given.ndim == 2 and not given.is_floating_point())
        if is_sequence and given.shape[1] == rows:  # The loop may have swapped the axes.
            is_loaded = is_loaded and batch is not None and batch.rows == self._inputs.rows
        is_shuffled = is_loaded and batch is not None and batch.pass_.start.shuffles
        # An output for each place of both axes may be that of a model which takes time first.
        keeps_time = len(output) != rows or (is_sequence and output.shape[:2] == given.shape[:2])
        if (loss and output.shape == (rows, loss.classes)) or not keeps_time:
            keeps_time = is_sequence and given.shape[1] == rows
        if self._is_over_rows and output.ndim == 2 and output.shape[1] > 1:
            return True
        if along and all(each.batch == 1 for each in along):  # It takes the rows for one sequence.
            return is_shuffled and not (along[0].batch_first and "Attention" in along[0].layer)
        if along:
            return is_loaded or not keeps_time
        is_batch = (given.ndim == 3 and given.shape[1] > 1) or (
            not is_sequence and any(each.batch == rows for each in run.sequenced)
        )
        # The sentences of a document, or the frames of a film, are not always as many.
        has_classes = is_sequence and self.facts.classifies and self._sizes == {rows}
        is_batch = (is_batch or has_classes) and len(run.tensors) == 1
        is_text = has_classes and given.ndim == 2
        return is_shuffled or ((is_batch or is_text or is_loaded) and not keeps_time)


def _cause(along: list[Sequenced]) -> str:
    if not along:
        return (
            "Look for a softmax, mean or attention over dimension 0, or a view() or reshape() that "
            "stands where a permute() belongs."
        )
    fix = (
        "Give it a (batch, time, features) input"
        if along[0].batch_first
        else "Set batch_first=True"
    )
    return f"Its {along[0].layer} runs along the batch, as if that were time. {fix}."


class FutureLeak(_Trying):
    """A model whose targets are its inputs shifted by one has an output that depends on a later
    input. Not reported: a model that fills in masked tokens, and a prefix that the loss leaves out.
    """

    code = "future-leak"
    #: The share of targets that must be the next input, and that may be the present one.
    shifted, unshifted, least_targets = 0.9, 0.8, 8

    def start(self) -> None:
        super().start()
        self._targets: tuple[Tensor, int] | None = None

    def loss_called(self, loss: SeenLoss) -> None:
        if self.facts.updates >= self.first_update and loss.target.numel() <= 2**20:
            targets = loss.target.detach().clone(), loss.call.ignored
            self.if_trained(loss, lambda backward: self._keep(targets, backward))

    def _keep(self, targets: tuple[Tensor, int], backward: BackwardPass) -> None:
        self._targets = targets

    def try_model(self, run: DryRun) -> None:
        if self._targets is None and self._is_compiled and not run.tensors[0].is_floating_point():
            self._targets = run.targets()
        (targets, ignored), self._targets = self._targets or (None, 0), None
        places = []
        for given in run.tensors if targets is not None else ():
            for axis in (1, 0) if given.ndim >= 2 and given.layout == torch.strided else ():
                if (counted := self._counted(given, targets, ignored, axis)) is not None:
                    places.append(self._leak(run, given, axis, counted))
                    break
        # In a task such as copying, the source holds the targets too, and may be read in full.
        if places and all(places):
            self.report(
                f"{self._name}{self._line} is trained to predict the next token, but its output "
                f"before position {places[-1]} changes with the tokens from there on. So it can "
                "read its target, and the loss is too good. Give each attention a causal mask, pad "
                "convolutions only on the left, and use no bidirectional layer."
            )

    def _counted(self, given: Tensor, targets: Any, ignored: int, axis: int) -> list[int] | None:
        """The places of the first sequence whose target is the next input, if most targets are."""
        shape, length = list(given.shape), given.shape[axis]
        shape[axis] -= targets.numel() != given.numel()
        if torch.Size(shape).numel() != targets.numel() or length < 4:
            return None
        inputs, targets = given.movedim(axis, 1), targets.reshape(shape).movedim(axis, 1)
        targets = targets[:, : length - 1].to(inputs.device)

        def equal(other: Tensor) -> Any:
            return (targets == other).reshape(*targets.shape[:2], -1).all(2)

        is_next, is_present = equal(inputs[:, 1:]), equal(inputs[:, :-1])
        counts = ~equal(torch.full_like(targets, ignored)) if given.ndim == 2 else is_next | True
        number = int(counts.sum())
        if number < self.least_targets or (is_next & counts).sum() < self.shifted * number:
            return None
        if (is_present & counts).sum() > self.unshifted * number:
            return None
        return list((is_next & counts & ~is_present)[0].nonzero().flatten().tolist())

    def _leak(self, run: DryRun, given: Tensor, axis: int, counted: list[int]) -> int:
        """A position whose token moves an earlier output, or else 0."""
        if not counted:
            return 0
        place, other = counted[len(counted) // 2] + 1, given.clone()
        sequence = other.movedim(axis, 1)[0]
        sequence[place:] = sequence[place - 1 : -1].clone()
        if (moved := run.change(given, other)) is None:
            return 0
        leading, layouts = list(given.shape[:2]), []
        for _ in range(2):  # The model itself may leave out the last place, which has no target.
            if list(moved.shape[:2]) == leading or len(moved) == math.prod(leading):
                layouts.append(moved.reshape(*leading, -1))
            if moved.ndim == 3 and axis == 1 and [len(moved), moved.shape[2]] == leading:
                layouts.append(moved.transpose(1, 2))  # The classes come before the time.
            leading[axis] -= 1
        earlier = [at for at in counted if at < place]
        peaks = [each.movedim(axis, 1)[0, earlier].max() for each in layouts]
        return place if peaks and min(peaks) > self._threshold else 0
