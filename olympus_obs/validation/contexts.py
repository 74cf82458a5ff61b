"""From a held-out batch to its context, by the user's `step` and `loss_fn`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..losses.alignment import are_sequences
from ..losses.tracing import Parts, TracedLosses, loss_weight
from ..losses.weighing import WEIGHED, Weighed
from ..metrics.next_token import IGNORED, USE_NEXT_TOKEN
from ..observers.batch import TARGET_NAMES, default_targets, describe
from ..probes.operations import Trace
from .batches import spare_of, target_key
from .eval_mode import EvalMode

#: Gives a warning, unless one on that topic was given before.
Warn = Callable[[str, str], None]
Pair = tuple[Any, Any]
_HALF = (torch.float16, torch.bfloat16)


def parts_of(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    return {name: getattr(batch, name, None) for name in TARGET_NAMES} | {None: batch}


class Losses(TracedLosses):
    """Puts what was seen of a loss into the context."""

    def __init__(self, by_sample: bool = False) -> None:
        super().__init__(by_sample)
        self.by_sample = by_sample
        self._widths: set[int] = set()

    def weigh(
        self, context: dict[str, Any], trace: Trace | None, parts: Parts, samples: int, pair: Pair
    ) -> Weighed:
        """`pair` is what the metrics are going to compare. The context's own count comes first."""
        is_counted = "tokens" in context or "batch_size" in context
        weighed = self.weighed(context["loss"], trace, parts, samples, is_counted)
        if self.by_sample and "sample_losses" not in context:
            context["sample_losses"] = self.sample_losses(trace, samples)
        weighed = weighed._replace(alignment=self.lined_up(*pair, trace is not None))
        if weighed.mean is not None and not weighed.others:
            context["loss"] = weighed.mean
        if is_counted:
            weighed = Weighed(alignment=weighed.alignment)
        elif self.counts_targets and weighed.weight is not None:
            context["tokens"] = weighed.weight
        context[WEIGHED] = weighed
        return weighed

    def check_unweighed(self, labels: Any, whose: str) -> None:
        """A loss over tokens whose number cannot be seen adds up only if all batches are alike."""
        if are_sequences(labels):
            self._widths.add(labels.shape[1])
            if len(self._widths) > 1 or bool((labels == IGNORED).any()):
                raise ValueError(
                    f"Validation cannot see how many tokens {whose} is a mean over, and the "
                    "sequences differ in length. Have a step= return that number as 'tokens'; "
                    f"for a causal language model, return {USE_NEXT_TOKEN}."
                )


class Criterion:
    """A `loss_fn` during one pass. Its first batch shows how it wants to be called."""

    def __init__(self, loss_fn: Callable[..., Any], by_sample: bool) -> None:
        self._loss_fn, self.losses = loss_fn, Losses(by_sample)
        self._form: tuple[int, bool] | None = None

    def add_loss(self, context: dict[str, Any], batch: Any, *pairs: Pair) -> Trace | None:
        """Adds the loss of the first of these predictions and targets that `loss_fn` takes."""
        context["loss"], trace, taken = self._first_taken(pairs)
        samples, parts = describe(batch, {"targets": taken[1]})[1], {"targets": taken[1]}
        parts["predictions"] = taken[0]
        pair = context["predictions"], context.get("targets", taken[1])
        weighed = self.losses.weigh(context, trace, parts, samples, pair)
        if weighed.weight is None and "tokens" not in context and "batch_size" not in context:
            context["tokens"] = loss_weight(taken[1], self._loss_fn)
        if self.losses.by_sample and context["sample_losses"] is None:
            context["sample_losses"] = self._one_by_one(taken, samples)
        return trace

    def _first_taken(self, pairs: tuple[Pair, ...]) -> tuple[Any, Trace | None, Pair]:
        errors = []
        for index, pair in enumerate(pairs):
            for widen in (True, False) if self._form or _has_half(pair) else (False,):
                if self._form not in (None, (index, widen)):
                    continue
                try:
                    taken = _widened(pair) if widen else pair
                    with self.losses.watch() as trace:
                        loss = self._loss_fn(*taken)
                except Exception as error:
                    errors += [error] * (not widen or self._form is not None)
                else:
                    self._form = index, widen
                    errors.clear()  # They and this frame would keep each other alive.
                    return loss, trace, taken
        raise errors[0]

    def _one_by_one(self, pair: Pair, samples: int) -> Tensor:
        def loss_of(row: int) -> Tensor:
            def own(leaf: Any) -> Any:
                has_rows = getattr(leaf, "shape", ())[:1] == (samples,)
                return leaf[row : row + 1] if has_rows else leaf

            return torch.as_tensor(self._loss_fn(*tree_map(own, pair))).reshape(())

        return torch.stack([loss_of(row) for row in range(samples)])


def _fields_of(leaf: Any) -> dict[str, Any]:
    """Those of a dataclass, which torch's trees take for a leaf."""
    is_instance = is_dataclass(leaf) and not isinstance(leaf, type)
    return {f.name: getattr(leaf, f.name, None) for f in fields(leaf)} if is_instance else {}


def _has_half(tree: Any) -> bool:
    return any(
        leaf.dtype in _HALF if torch.is_tensor(leaf) else _has_half(_fields_of(leaf))
        for leaf in tree_leaves(tree)
    )


def _widened(tree: Any) -> Any:
    def widen(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return leaf.float() if leaf.dtype in _HALF else leaf
        if _has_half(values := _fields_of(leaf)):
            leaf = copy.copy(leaf)
            for name, value in _widened(values).items():
                object.__setattr__(leaf, name, value)  # It may be frozen.
        return leaf

    return tree_map(widen, tree)


class StepContexts:
    """Calls the user's `step`, which `modules` is watching, on the batches of one pass."""

    def __init__(
        self, step: Any, loss_fn: Any, modules: EvalMode, by_sample: bool, warn: Warn
    ) -> None:
        self._step, self._loss_fn, self._modules, self._warn = step, loss_fn, modules, warn
        self._criterion = None if loss_fn is None else Criterion(loss_fn, by_sample)
        self._losses, self._first = Losses(by_sample), True

    def __call__(self, batch: Any) -> dict[str, Any]:
        parts, first, self._first = parts_of(batch), self._first, False
        labels = parts.get(key) if (key := target_key(batch)) else None  # The step may pop them.
        with self._losses.watch() as trace:
            given = self._first_call(batch) if first else self._step(batch)
        if not isinstance(given, Mapping):
            raise TypeError(
                f"Validation's step returned a {type(given).__name__}. Return a context, such as "
                "{'loss': loss, 'predictions': logits}."
            )
        context = dict(given)
        targets = context.get("targets", default_targets(batch))
        if targets is None and not are_sequences(labels):
            targets = labels
        if "loss" in context:
            samples, pair = describe(batch, None)[1], (context.get("predictions"), targets)
            weighed = self._losses.weigh(context, trace, parts, samples, pair)
            if weighed.weight is None and "tokens" not in context and "batch_size" not in context:
                context["tokens"] = loss_weight(targets, self._loss_fn)
                self._losses.check_unweighed(labels if targets is None else None, "its step's loss")
        else:
            self._losses.watching = False
            if self._criterion is not None and "predictions" in context:
                self._criterion.add_loss(context, batch, (context["predictions"], targets))
        return context

    def _first_call(self, batch: Any, retries: int = 2) -> Any:
        """It is tried again with the unnamed modules in train mode, and then with all."""
        again = spare_of(batch)
        try:
            return self._step(batch)
        except Exception as error:
            if not retries or (module := self._modules.switch_back()) is None:
                raise
            given = self._first_call(again, retries - 1)
            self._warn(
                "mode",
                f"Validation's step raised {error!r} with {type(module).__name__} in eval mode, so "
                "it runs in train mode, with its buffers put back afterwards. If that is meant, "
                "call train() in the step.",
            )
            return given
