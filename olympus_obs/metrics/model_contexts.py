"""From a held-out batch to its context, by calling the model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hooks.batch import TARGET_NAMES, default_targets
from ..looking.alignment import (
    Alignment,
    alignments_by_value,
    alignments_seen,
    are_sequences,
    shift_seen,
)
from ..looking.losses import LossCall, is_scalar, source_of
from ..looking.models import accepts, signature_of
from .counting import LossCounter, Warn
from .criterion import Criterion, are_classes, loss_weight
from .inference import target_key
from .next_token import USE_NEXT_TOKEN


class Needs(NamedTuple):
    """What the metrics of a `Validation` ask of a context."""

    #: Whether one compares class scores with targets.
    scores: bool
    #: Whether the user chose that one. The default accuracy bows out where it does not fit.
    insists: bool
    #: Whether they get a sequence's scores as rows `(N * T, V)`.
    rows: bool


class _Output(NamedTuple):
    loss: Any
    logits: Any


def _read(output: Any) -> _Output:
    if isinstance(output, Mapping):
        return _Output(output.get("loss"), output.get("logits"))
    if not isinstance(output, tuple | list | Tensor) or hasattr(output, "loss"):
        return _Output(getattr(output, "loss", None), getattr(output, "logits", None))
    items = [output] if isinstance(output, Tensor) else [i for i in output if torch.is_tensor(i)]
    scalars = [item for item in items if not item.ndim]
    return _Output(
        scalars[0] if len(scalars) == 1 else None, next((i for i in items if i.ndim), None)
    )


class ModelContexts:
    """Calls the model on the batches of one pass. The first shows whether it takes the labels."""

    def __init__(self, model: Any, loss_fn: Any, needs: Needs, warn: Warn) -> None:
        self._model, self._needs, self._warn = model, needs, warn
        self._criterion = None if loss_fn is None else Criterion(loss_fn, warn)
        self._counter = LossCounter(warn if loss_fn is None else lambda topic, message: None)
        self._predicts_apart: bool | None = None
        self._alignment: Alignment | None = None
        self._meets_otherwise = False
        self._checks_shift = needs.insists
        #: None until the first batch has shown it.
        self.takes_labels: bool | None = None

    @property
    def ignore_index(self) -> int:
        """The target that the loss was seen to leave out."""
        if self._alignment is not None:
            return self._alignment.ignore_index
        if self._criterion is None or self._meets_otherwise:
            return self._counter.ignore_index
        return self._criterion.counter.ignore_index

    def __call__(self, batch: Any) -> dict[str, Any]:
        if self.takes_labels is None:
            return self._first(batch)
        if self.takes_labels:
            return self._with_own_loss(batch, *self._call_with_labels(batch))
        return self._without_labels(batch)

    def _first(self, batch: Any) -> dict[str, Any]:
        self.takes_labels = False
        if not isinstance(batch, Mapping) or not accepts(self._model, batch):
            return self._without_labels(batch)
        key, name = target_key(batch), type(self._model).__name__
        try:
            output, calls = self._call_with_labels(batch)
        except Exception as error:
            context = self._without_labels(batch)
            if key in signature_of(self._model).parameters:
                self._warn(
                    "labels",
                    f"Validation calls {name} without {key!r}, since with them it raised "
                    f"{error!r}. Its predictions meet the targets as they are, with no shift. "
                    "To call it in another way, pass step=.",
                )
            return context
        loss = _read(output).loss
        # A `loss_fn` expects the tuple that the model gives without labels.
        named = isinstance(output, Mapping) or hasattr(output, "loss")
        if is_scalar(loss) and (named or self._criterion is None):
            # A scalar with no name is the loss if one was seen, or if the model needs the labels.
            if not named and not calls:
                with suppress(Exception):
                    return self._without_labels(batch)
            self.takes_labels = True
            return self._with_own_loss(batch, output, calls)
        if named and isinstance(loss, Tensor):
            self._warn(
                "labels",
                f"Validation cannot use the loss of {name}, which has shape {tuple(loss.shape)}. "
                "Its predictions meet the targets as they are, with no shift. Pass the model "
                "without DataParallel as model=, or pass step=.",
            )
        del output, calls, loss
        return self._without_labels(batch)

    def _predict(self, batch: Any) -> tuple[Any, Any]:
        """The predictions that the model makes without the targets, and those targets."""
        if isinstance(batch, tuple | list) and len(batch) > 1:
            output, targets = self._model(batch[0]), default_targets(batch)
        elif key := target_key(batch):
            inputs = {name: item for name, item in batch.items() if name != key}
            output = self._model(*inputs.values()) if len(inputs) == 1 else self._model(**inputs)
            targets = batch[key]
        else:
            raise TypeError(
                f"Validation cannot find the targets in a {type(batch).__name__}. It takes "
                f"(x, targets), or a dict with one of {', '.join(TARGET_NAMES)}. For any other "
                "kind, pass step=, a function from a batch to its context."
            )
        return getattr(output, "logits", output), targets

    def _without_labels(self, batch: Any) -> dict[str, Any]:
        predictions, targets = pair = self._predict(batch)
        context = {"predictions": predictions, "targets": targets}
        calls = [] if self._criterion is None else self._criterion.add_loss(context, pair)
        checks, self._checks_shift = self._checks_shift, False
        if checks and shift_seen(calls, *pair):
            self._warn(
                "shift",
                "Validation's loss_fn holds each position to the next label, but its metrics get "
                "the targets with no shift. Pass a step= that returns "
                "oo.next_token(logits, labels) and the loss.",
            )
        return context

    def _predictions_apart(self, batch: Any, otherwise: Any) -> Any:
        """Some models return the loss if they get labels, and the logits only if they do not."""
        if self._predicts_apart is None:
            self._predicts_apart = False
            with suppress(Exception):  # Then it needs the labels, and has only its loss to give.
                otherwise, self._predicts_apart = self._predict(batch)[0], True
            return otherwise
        return self._predict(batch)[0] if self._predicts_apart else otherwise

    def _call_with_labels(self, batch: Any) -> tuple[Any, list[LossCall]]:
        with self._counter.watch() as calls:
            return self._model(**batch), calls

    def _with_own_loss(self, batch: Any, output: Any, calls: list[LossCall]) -> dict[str, Any]:
        (own, logits), labels = _read(output), batch.get(target_key(batch))
        predictions = getattr(output, "logits", output)
        if logits is None:
            predictions = self._predictions_apart(batch, predictions)
            logits = predictions if getattr(predictions, "ndim", 0) else None
        has_positions = are_sequences(labels) and getattr(logits, "ndim", 3) == 3
        looks = self._counter.watching
        loss, weight = self._counter.count(own, calls, batch)
        if looks:
            self._line_up(calls, own, logits, labels, has_positions)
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
            found = found or alignments_by_value(loss, logits, labels)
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
            self._counter.watching = len(found) > 1 or summed or (call is not None and call.masked)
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
                f"Validation cannot see which labels the loss of {type(self._model).__name__} "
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
