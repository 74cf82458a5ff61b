"""The context of a model that returns its own loss, lined up as that loss is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..metrics.next_token import USE_NEXT_TOKEN
from ..probes.operations import LossCall, source_of
from .alignment import (
    Alignment,
    alignments_by_value,
    alignments_seen,
    are_sequences,
    shift_seen,
)
from .counting import LossCounter, Warn
from .criterion import Criterion, are_classes, loss_weight
from .inference import target_key


class Needs(NamedTuple):
    """What the metrics of a `Validation` ask of a context."""

    #: Whether one compares class scores with targets.
    scores: bool
    #: Whether the user chose that one. The default accuracy bows out where it does not fit.
    insists: bool
    #: Whether they get a sequence's scores as rows `(N * T, V)`.
    rows: bool


class OwnLoss:
    """For the model called `name`, during one pass. A `criterion` replaces the model's loss."""

    def __init__(self, name: str, criterion: Criterion | None, needs: Needs, warn: Warn) -> None:
        self._name, self._criterion, self._needs, self._warn = name, criterion, needs, warn
        self._counter = LossCounter(warn if criterion is None else lambda topic, message: None)
        self.watch = self._counter.watch
        self._alignment: Alignment | None = None
        #: Whether the logits should meet the labels, but no alignment says how.
        self._meets_otherwise = False

    @property
    def ignore_index(self) -> int:
        """The target that the loss was seen to leave out."""
        if self._alignment is not None:
            return self._alignment.ignore_index
        if self._criterion is None or self._meets_otherwise:
            return self._counter.ignore_index
        return self._criterion.counter.ignore_index

    def context(
        self,
        batch: Mapping[Any, Any],
        own: Tensor,
        predictions: Any,
        logits: Any,
        calls: list[LossCall],
    ) -> dict[str, Any]:
        """`own` is the model's loss, and `calls` are what `watch` saw on the way to it."""
        labels: Any = batch.get(target_key(batch))
        has_positions = are_sequences(labels) and getattr(logits, "ndim", 3) == 3
        looks = self._counter.watching
        loss, weight = self._counter.count(own, calls, batch)
        if looks:
            self._line_up(calls, own, logits, labels, has_positions)
            has_mean = any(call.has_classes and call.reduction == "mean" for call in calls)
            # A mean taken by hand, as in a focal loss, is not divided by the classes' weights.
            if self._alignment is not None and weight is None and not has_mean:
                self._alignment = self._alignment._replace(class_weights=None)
        alignment = self._alignment
        context = {"predictions": predictions if logits is None else logits, "targets": labels}
        pairs = [(predictions, labels)]
        if logits is not None and logits is not predictions:
            pairs.append((logits, labels))
        if has_positions and alignment is not None:
            context["targets"] = targets = alignment.targets(logits, labels)
            pairs.append((logits.movedim(alignment.class_dim, 1), targets))
        if self._criterion is not None:
            theirs = self._criterion.add_loss(context, *pairs)
            if looks and alignment is not None:
                self._compare_shifts(alignment.shift, shift_seen(theirs, logits, labels))
        elif alignment is not None:
            context |= {"loss": loss, "tokens": alignment.weight(context["targets"])}
        else:
            tokens = loss_weight(labels, None) if weight is None else weight
            context |= {"loss": loss, "tokens": tokens}
        if self._meets_otherwise:
            weighed = self._criterion is not None or weight is not None
            self._score_as_the_loss(context, _only_cross_entropy(calls, own, logits), weighed)
        elif has_positions and alignment and alignment.class_dim == -1 and self._needs.rows:
            # Rows suit both `class_dim=1` and `class_dim=-1`, and are no copy.
            context["predictions"] = logits.flatten(0, 1)
            context["targets"] = context["targets"].flatten()
        return context | {"batch_size": len(labels)} if has_positions else context

    def _line_up(
        self, calls: list[LossCall], loss: Tensor, logits: Any, labels: Any, has_positions: bool
    ) -> None:
        """Also settles whether later batches are watched, where it knows more than the counter."""
        found, should_meet = [], has_positions
        if has_positions and logits is not None:
            found = alignments_seen(calls, logits, labels)
            # Once a batch has gone without accuracy, that of the others would mislead.
            if not found and not self._meets_otherwise:
                found = alignments_by_value(loss, logits, labels, self._counter.ignore_index)
        elif not has_positions and isinstance(labels, Tensor) and are_classes(labels):
            by_class = [call for call in calls if call.has_classes]
            found = [
                Alignment(0, 1, call.options["ignore_index"], call.options["weight"])
                for call in by_class
                if call.args[1].flatten().equal(labels.flatten().to(call.args[1]))
            ][:1]
            should_meet = bool(by_class) and getattr(logits, "shape", ())[:-1] == labels.shape
        self._alignment = next(iter(found), None)
        self._meets_otherwise = should_meet and not found
        call = _only_cross_entropy(calls, loss, logits)
        if found:
            summed = call is not None and call.reduction == "sum" and call.result is loss
            # A mask may have left out nothing in this batch, and yet do so in the next.
            has_mask = call is not None and (call.masked or call.filled)
            self._counter.watching = len(found) > 1 or summed or has_mask
        elif should_meet and call is not None and self._needs.scores:
            self._counter.watching = True

    def _compare_shifts(self, own: int, theirs: int | None) -> None:
        if theirs == 1 - own:
            meets = ("its own label", "the next label")
            self._warn(
                "shift",
                f"Validation's loss_fn holds each position to {meets[1 - own]}, but the model's "
                f"own loss holds it to {meets[own]}. Leave loss_fn out to measure the model's own.",
            )

    def _score_as_the_loss(
        self, context: dict[str, Any], call: LossCall | None, weighed: bool
    ) -> None:
        """Where logits and labels do not line up, the metrics get what the loss got, or nothing."""
        effects = ["gives no accuracy"] * (self._needs.scores and call is None)
        effects += ["weighs the loss by the labels that are not -100"] * (not weighed)
        if effects:
            self._warn(
                "alignment",
                f"Validation cannot see which labels the loss of {self._name} "
                f"holds its predictions to. It {', and '.join(effects)}. Pass step=; for a causal "
                f"language model, one that returns {USE_NEXT_TOKEN}.",
            )
        if self._needs.scores and call is not None:
            context["predictions"] = call.args[0].movedim(1, -1).flatten(0, -2)
            context["targets"] = call.args[1].flatten()
        elif self._needs.scores:
            classes = getattr(context["predictions"], "shape", (2,))[-1:] or (2,)
            context["predictions"] = torch.empty(0, *classes)
            context["targets"] = torch.empty(0, dtype=torch.long)


def _only_cross_entropy(calls: list[LossCall], loss: Tensor, logits: Any) -> LossCall | None:
    """The one that is the model's loss, or else the only one that has the classes of its logits."""
    classes = getattr(logits, "shape", ())[-1:]
    reduced = [c for c in calls if c.has_classes and c.reduction != "none" and c.args[0].ndim > 1]
    alike = [call for call in reduced if call.args[0].shape[1:2] == classes]
    return source_of(loss, reduced) or (alike[0] if len(alike) == 1 else None)
