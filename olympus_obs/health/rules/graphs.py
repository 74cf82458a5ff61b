"""Graphs that stay alive."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..records import BackwardPass, ForwardPass, Inference, SeenLoss
from ..rule import Rule

_KEY = "olympus_obs: marker"


class _Marker:
    """A node of a graph holds it, so it lives as long as that node."""


class _Mark(NamedTuple):
    marker: weakref.ref[_Marker]
    #: The update that it belongs to, or follows.
    update: int
    inference: Inference | None


class GraphKept(Rule):
    """The graphs of ten steps in a row stay alive, as in `total += loss`; or those of a whole short
    epoch, of three batches of an evaluation, or of four evaluations. Not reported: losses that are
    gathered for one backward pass.
    """

    code = "graph-kept"
    steps, batches, evaluations = 10, 3, 4
    most_marks, most_collections = 512, 3

    def start(self) -> None:
        self._marks: list[_Mark] = []
        #: The inferences that have held the graphs of several batches at once.
        self._piled: weakref.WeakSet[Inference] = weakref.WeakSet()
        self._evaluations: weakref.WeakSet[Inference] = weakref.WeakSet()
        self._collections, self._line = 0, ""

    def _mark(self, tensor: Tensor | None, inference: Inference | None = None) -> None:
        if tensor is not None and (node := tensor.grad_fn) is not None:
            if _KEY in (notes := node.metadata):  # type: ignore[operator]
                return
            marker = notes[_KEY] = _Marker()  # type: ignore[index]
            alive = [each for each in self._marks[-self.most_marks :] if each.marker() is not None]
            self._marks = [*alive, _Mark(weakref.ref(marker), self.facts.step, inference)]

    def forward_ended(self, forward: ForwardPass) -> None:
        inference = forward.inference
        if inference is not None and inference.has_graph and forward.inputs is not None:
            earlier = sum(m.inference is inference and m.marker() is not None for m in self._marks)
            calls = len(inference.inputs) // (inference.pass_.batches if inference.pass_ else 1)
            if earlier >= self.batches * (max(1, calls) if inference.pass_ else 1):
                self._piled.add(inference)
        if inference is None or forward.inputs is not None:
            self._mark(forward.output, inference)

    def loss_called(self, loss: SeenLoss) -> None:
        if loss.inference is None:
            self._mark(loss.result)

    def inferred(self, inferences: list[Inference]) -> None:
        self._evaluations.update(inferences)
        for inference in inferences:
            if inference in self._piled or self._is_confirmed(self._kept_evaluations):
                self.report(
                    f"The evaluation after step {inference.step}{inference.line} runs with "
                    "gradients on, and its graphs stay alive, with all their activations. Put it "
                    "under torch.no_grad().",
                    inference.step,
                )

    def backward_started(self, backward: BackwardPass) -> None:
        for root in backward.roots:
            self._mark(root)
        if self._marks and self._marks[0].update <= self.facts.step - 2 and self._are_kept(2):
            self.facts.look_closely()
        if len(self._marks) >= self.steps // 2:
            self._line = self.facts.line()
            self._judge(self.steps)

    def epoch_ended(self) -> None:
        if self.steps // 2 <= self.facts.epoch_length <= self.steps and self._line:
            self._judge(self.facts.epoch_length - 1)

    def _are_kept(self, steps: int) -> bool:
        alive = {each.update for each in self._marks if each.marker() is not None}
        return alive.issuperset(range(self.facts.step - steps, self.facts.step))

    def _judge(self, steps: int) -> None:
        if self._is_confirmed(lambda: self._are_kept(steps)):
            self.report(
                f"At step {self.facts.step}, the graphs of the last {steps} backward passes"
                f"{self._line} are still alive, so memory grows with each step. Something holds "
                "their losses or outputs, as total += loss does. Keep loss.item(), or a detach(), "
                "instead."
            )

    def _kept_evaluations(self) -> bool:
        alive = {
            m.update
            for m in self._marks
            if m.marker() and m.inference and m.inference in self._evaluations
        }
        return len(alive) >= self.evaluations

    def _is_confirmed(self, is_true: Callable[[], bool]) -> bool:
        """They may only be waiting for the garbage collector."""
        if self._collections == self.most_collections or not is_true():
            return False
        self._collections += 1
        gc.collect()
        return is_true()
