"""Losses that are given the wrong thing."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...probes.events import LossCall
from ...probes.graph import shape_before_flattening
from ...probes.nodes import PASSING, kind_of
from ..records import BackwardPass, ForwardPass, SeenLoss
from ..rule import Rule
from ..tensors import copy_of

_REARRANGING = (*PASSING, "Transpose", "Permute", "T", "Slice", "Select", "Index", "Alias")
_LINEAR = ("Addmm", "Mm", "Bmm", "Convolution", "Relu")
_SQUASHING = {"Softmax": "softmax", "Sigmoid": "sigmoid", "Relu": "ReLU", "Tanh": "tanh"}


def _source_of(node: Any) -> Any:
    """The latest node that changed the values."""
    while type(node).__name__.partition("Backward")[0] in _REARRANGING:
        node = node.next_functions[0][0]
    return node


def _is_dropped_relu(node: Any) -> bool:
    """On the CPU, a dropout is a product with a constant."""
    if kind_of(node) not in ("NativeDropout", "Mul") or any(e for e, _ in node.next_functions[1:]):
        return False
    return kind_of(_source_of(node.next_functions[0][0])) == "Relu"


class WrongLossInput(Rule):
    """A softmax, sigmoid, ReLU or tanh comes right before a loss that takes logits; or no logarithm
    comes before `nll_loss` or `kl_div`; or the softmax is over the batch. Not reported: a softmax
    further inside the model, a tanh that is scaled to cap the logits, and a softmax over the
    columns of a square, as in a contrastive loss.
    """

    code = "wrong-loss-input"

    def loss_called(self, loss: SeenLoss) -> None:
        if (node := _source_of(loss.input.grad_fn)) is None:
            return
        name, kind, is_compiled = loss.call.name, kind_of(node), isinstance(node, BackwardCFunction)
        if name == "cross_entropy" and kind in ("Addmm", "Convolution"):  # The usual case.
            return
        scores = loss.input.detach()
        evidence: Any = True
        is_logarithmic = name == "kl_div" or (name == "nll_loss" and loss.call.reduction != "none")
        before = kind
        if (kind, name) in (("LogSoftmax", "nll_loss"), ("Sigmoid", "binary_cross_entropy")):
            before = kind_of(_source_of(node.next_functions[0][0]))
        elif name not in ("cross_entropy", "binary_cross_entropy_with_logits"):
            before = ""
        elif _is_dropped_relu(node):
            before, kind, evidence = "Relu", "Relu", scores.min() >= 0
        is_known = name == "kl_div" or kind in (*_SQUASHING, *_LINEAR) or is_compiled
        is_direct = node is loss.input.grad_fn and scores.ndim == 2 and loss.call.classes
        # The scores of all pairs are normalized along either axis.
        is_direct = is_direct and len(scores) != loss.call.classes
        if kind == "LogSoftmax" and is_direct and node._saved_dim == 0:
            message = (
                f"{name} gets a log_softmax over dimension 0%s, which is the batch. Take it over "
                "the classes, with dim=1."
            )
        elif before in _SQUASHING or (before and is_compiled and loss.call.classes > 1):
            what = _SQUASHING.get(before, "softmax")
            if is_compiled:  # The graph cannot tell.
                evidence = ((scores.sum(1) - 1).abs().max() < 1e-3) & (scores.min() >= 0)
            taker = name if before == kind else kind.lower().replace("log", "log_")
            message = (
                f"{taker} takes logits, and gets the output of a {what}%s. That narrows their "
                f"range, so the model learns slowly. Remove the {what} before the loss."
            )
        elif is_logarithmic and kind not in ("LogSoftmax", "Log") and is_known:
            what = _SQUASHING.get(kind, "") if kind in ("Softmax", "Sigmoid") else ""
            evidence = True if what else scores.max() > 0.01
            other = ", or give the logits to cross_entropy" * (name == "nll_loss")
            message = (
                f"{name} takes log-probabilities, and gets "
                f"{f'the output of a {what}' if what else 'raw scores'}%s. Give it the log_softmax "
                f"of the logits{other}."
            )
        else:
            return
        judge = partial(self._judge, message % self.facts.line(), self.facts.step)
        self.if_trained(loss, lambda _: self.read([evidence], judge))

    def _judge(self, message: str, step: int, is_true: float) -> None:
        if is_true:
            self.report(message, step)


def _unexpanded(tensor: Tensor) -> tuple[int, ...]:
    return tuple(
        size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _shape_of(node: Any, output: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


class Broadcasts(Rule):
    """A loss's input and target broadcast against each other, so that each prediction meets every
    target; also in a mean of squared or absolute differences that is written out. Not reported: a
    constant target, and pairs that are masked, ranked or reduced in some other way.
    """

    code = "loss-broadcasts"
    #: A loss that is written out is looked at in so many backward passes, and to so many nodes.
    passes, nodes = 4, 32
    _OUTER = (*PASSING, "Mean", "Sum", "Add", "Mul", "Div", "Sqrt")

    def loss_called(self, loss: SeenLoss) -> None:
        given, target = loss.input, loss.target
        if loss.call.classes or given.shape != target.shape:
            return
        if given.is_sparse or target.is_sparse or given.is_nested:
            return
        if 0 in given.stride() and 0 in target.stride():
            one, other = _unexpanded(given), _unexpanded(target)
            if one != other and given.shape[0] in one[:2] and given.shape[0] in other[:2]:
                call, shapes = loss.call, (one, other, tuple(given.shape))
                report = partial(self._report, call.name, *shapes)
                if call.reduction != "none":
                    return report()
                self.if_trained(loss, lambda backward: backward.counts_all_of(call) and report())

    def backward_started(self, backward: BackwardPass) -> None:
        if self.facts.backwards > self.passes:
            return
        open_ = [(root.grad_fn, False) for root in backward.roots]
        for _ in range(self.nodes):
            node, is_error = open_.pop(0) if open_ else (None, False)
            kind, inner = kind_of(node), [e for e in getattr(node, "next_functions", ()) if e[0]]
            if kind == "Sub" and is_error and len(inner) == 1:
                shape, own = _shape_of(node), _shape_of(*inner[0])
                if shape[1:] and shape[0] == shape[1] > 3 and own in _folded(shape):
                    self._report("The loss", own, _folded(shape)[own == _folded(shape)[0]], shape)
            elif kind in ("Pow", "Abs"):
                open_.append((inner[0][0], True))
            elif kind in self._OUTER and (kind not in ("Mean", "Sum") or not _shape_of(node)):
                is_square = kind == "Mul" and len(inner) == 2 and inner[0] == inner[1]
                # A product with a matrix of constants may be a mask or weights for the pairs.
                if is_square or kind != "Mul" or not _shape_of(node):
                    open_ += [(each, is_square) for each, _ in inner]

    def _report(self, name: str, *shapes: tuple[int, ...]) -> None:
        self.report(
            f"{name}{self.facts.line()} compares predictions of shape {shapes[0]} with targets of "
            f"shape {shapes[1]}. They broadcast to {shapes[2]}, so each prediction meets every "
            "target, and the model learns their mean. Give both one shape, with squeeze() or "
            "unsqueeze()."
        )


def _folded(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The two shapes that broadcast to a square."""
    return [(shape[0], 1, *shape[2:]), shape[1:]]


class PaddingInLoss(Rule):
    """A fifth or more of a token loss's targets are the padding at the ends of sequences of
    different lengths. Not reported: padding that is ignored, masked or weighted, and a label that
    holds to the end of tokens that are not padded.
    """

    code = "padding-in-loss"
    share, passes, most_targets = 0.2, 8, 65_536
    #: So many losses of one size in a backward pass are those of a decoder's steps in time.
    least_steps = 6

    def start(self) -> None:
        self._tokens: Tensor | None = None
        self._passes = self._padded = 0
        #: The latest losses with one target a row, and those targets.
        self._steps: list[tuple[LossCall, Any]] = []

    def forward_ended(self, forward: ForwardPass) -> None:
        given = forward.input
        if given is not None and given.ndim == 2 and not given.is_floating_point():
            self._tokens = given.clone() if given.numel() <= self.most_targets else None

    def loss_called(self, loss: SeenLoss) -> None:
        call, targets = loss.call, loss.target
        is_weighted = isinstance(call.weight, int | float) and call.weight != call.count
        is_weighted = is_weighted or (loss.is_weighted and not loss.input.is_cpu)
        if call.classes and not is_weighted:
            shape = targets.shape if targets.ndim > 1 else shape_before_flattening(loss.input)[:-1]
            if not shape and targets.ndim and len(targets) * self.least_steps <= self.most_targets:
                self._steps = [*self._steps[-256:], (call, copy_of(targets))]
            if (shape or self._tokens is not None) and targets.numel() <= self.most_targets:
                look = partial(self._look, call, targets.clone(), shape, self.facts.line())
                self.if_trained(loss, look)

    def backward_started(self, backward: BackwardPass) -> None:
        numbers = {each.number for each in backward.calls}
        steps = [each for each in self._steps if each[0].number in numbers]
        steps = [each for each in steps if backward.counts_all_of(each[0])]
        if len(steps) >= self.least_steps and len({(c.rows, c.classes) for c, _ in steps}) == 1:
            judge = partial(self._judge, steps[0][0].ignored, self.facts.line())
            self.read([each for _, each in steps], lambda *targets: judge(targets, None))
        self._tokens, self._steps, self._passes = None, [], self._passes + 1
        if self._passes == self.passes:
            self.stop()

    def _look(
        self, call: LossCall, targets: Tensor, shape: Any, line: str, backward: BackwardPass
    ) -> None:
        tokens = self._tokens
        tokens = tokens if tokens is not None and tokens.numel() == targets.numel() else None
        shape = shape or (() if tokens is None else tokens.shape)
        if len(shape) == 2 and backward.counts_all_of(call):
            tokens = tokens if tokens is not None and tokens.shape == shape else None
            self.read([targets.reshape(shape), tokens], partial(self._judge, call.ignored, line))

    def _judge(self, ignored: int, line: str, targets: Any, tokens: Any) -> None:
        for axes in ((0, 1), (1, 0)):  # Time may come first.
            labels = np.array(targets).transpose(axes)
            # Of two labels, one may simply hold from some point on.
            padding = _padding_of(labels) if len(np.unique(labels)) > 2 else None
            if tokens is not None:
                # A label of real tokens, such as a tagger's 0, may also serve for the padding.
                own = _padding_of(np.array(tokens).transpose(axes))
                padding = own if own is None or padding is None else padding
            if padding is None or len(values := np.unique(labels[padding])) > 1:
                continue
            share = padding.sum() / max(1, (labels != ignored).sum())
            if values[0] != ignored and share >= self.share:
                self._padded += 1
                if self._padded == 2:
                    self.report(
                        f"{share:.0%} of the targets of the loss{line} are the {values[0]:.0f} "
                        "that pads the sequences' ends, so the loss is mostly about predicting "
                        "that. Give the padding's label to the loss as ignore_index."
                    )


def _padding_of(rows: Any) -> Any:
    """Where rows end in runs of one value that is rare elsewhere, if those differ in length."""
    values, counts = np.unique(rows[:, -1], return_counts=True)
    is_pad = rows == values[counts.argmax()]
    ends = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
    lengths = set(ends.sum(1).tolist())
    is_rare = (is_pad & ~ends).sum() <= 0.02 * (~ends).sum()
    # Where the rows are the steps in time, all the late ones are padding from end to end.
    return ends if is_rare and len(lengths) >= 3 and rows.shape[1] not in lengths else None
