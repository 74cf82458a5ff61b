"""From a held-out batch to its context, by the user's `step`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..metrics.next_token import USE_NEXT_TOKEN
from ..observers.batch import default_targets
from ..probes.operations import LossCall, source_of
from .alignment import are_sequences, shift_seen
from .counting import LossCounter, Warn, items_of
from .criterion import Criterion, ignored_by, loss_weight
from .eval_mode import EvalMode
from .inference import spare_of, target_key


class StepContexts:
    """Calls the user's `step`, which `modules` is watching, on the batches of one pass."""

    def __init__(
        self, step: Callable[[Any], Any], loss_fn: Any, modules: EvalMode, warn: Warn
    ) -> None:
        self._step, self._loss_fn, self._modules, self._warn = step, loss_fn, modules, warn
        self._criterion = None if loss_fn is None else Criterion(loss_fn, warn)
        self._counter = LossCounter(warn, ignored_by(loss_fn))
        self._first = True
        self._widths: set[int] | None = set()
        #: The target that the latest loss left out.
        self.ignore_index = self._counter.ignore_index

    def __call__(self, batch: Any) -> dict[str, Any]:
        items, first = items_of(batch), self._first  # The step may pop the labels.
        labels = items.get(key) if (key := target_key(batch)) else None
        with self._counter.watch() as calls:
            given = self._first_call(batch) if first else self._step(batch)
        self._first = False
        if not isinstance(given, Mapping):
            raise TypeError(
                f"Validation's step returned a {type(given).__name__}. Return a context, such as "
                "{'loss': loss, 'predictions': logits}."
            )
        context = dict(given)
        targets = context.get("targets", default_targets(batch))
        if "loss" in context:
            self._weigh(context, calls, items, targets, labels)
        else:
            self._counter.watching = False
            if self._criterion is not None and "predictions" in context:
                if targets is None and not are_sequences(labels):
                    targets = labels
                calls += self._criterion.add_loss(context, (context["predictions"], targets))
                self.ignore_index = self._criterion.counter.ignore_index
        if first and shift_seen(calls, context.get("predictions"), targets):
            self._warn(
                "shift",
                "The loss in Validation's step holds each position to the next label, but the "
                f"step returned the targets with no shift. Return {USE_NEXT_TOKEN}.",
            )
        return context

    def _weigh(
        self, context: dict[str, Any], calls: list[LossCall], items: Any, targets: Any, labels: Any
    ) -> None:
        source = source_of(context["loss"], calls)
        context["loss"], weight = self._counter.count(context["loss"], calls, items)
        self.ignore_index = self._counter.ignore_index
        if "tokens" in context or "batch_size" in context:
            # Only a sum still needs its count.
            self._counter.watching &= source is not None and source.reduction == "sum"
            return
        context["tokens"] = loss_weight(targets, self._loss_fn) if weight is None else weight
        if targets is None and are_sequences(labels):
            self._check_weight(labels)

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

    def _check_weight(self, labels: Tensor) -> None:
        if self._widths is None:
            return
        self._widths.add(labels.shape[1])
        if len(self._widths) > 1 or bool((labels == -100).any()):
            self._widths = None
            self._warn(
                "weight",
                "Validation's step returned a loss with no weight for sequences of unequal "
                "lengths. The mean is that of a token only where their number can be seen, which "
                "slows the pass. Return it as 'tokens'; for a causal language model, return "
                f"{USE_NEXT_TOKEN}.",
            )
