"""From a held-out batch to its context: by calling the model, or the user's `step`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ..hooks.batch import TARGET_NAMES, default_targets
from ..looking.alignment import Alignment, alignments_by_value, alignments_seen
from ..looking.losses import LossCall, is_scalar, source_of, watching_losses
from ..looking.models import accepts, signature_of
from .criterion import Criterion, are_classes, loss_weight
from .eval_mode import EvalMode
from .inference import spare_of

_USE_NEXT_TOKEN = "{'loss': out.loss, **oo.next_token(out.logits, labels)}"

#: Gives a warning, unless one on that topic was given before.
Warn = Callable[[str, str], None]


def _target_key(batch: Any) -> str | None:
    keys = TARGET_NAMES if isinstance(batch, Mapping) else ()
    return next((key for key in keys if key in batch), None)


def _are_sequences(labels: Any) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def _add_loss(context: dict[str, Any], criterion: Criterion, *pairs: Any) -> list[LossCall]:
    context["loss"], weight, calls = criterion(*pairs)
    if "tokens" not in context and "batch_size" not in context:
        context["tokens"] = weight
    return calls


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
    """Calls the model on the batches of one pass. The first shows whether it takes the labels.

    `scored` says whether a metric compares class scores with targets, and `as_rows` whether the
    metrics get a sequence's scores as rows `(N * T, V)`.
    """

    def __init__(
        self, model: Any, criterion: Criterion | None, scored: bool, as_rows: bool, warn: Warn
    ) -> None:
        self._model, self._criterion = model, criterion
        self._scored, self._as_rows, self._warn = scored, as_rows, warn
        self._takes_labels: bool | None = None
        self._predicts_apart: bool | None = None
        self._watching = True
        self._alignment: Alignment | None = None

    @property
    def ignore_index(self) -> int:
        """The target that the loss was seen to leave out."""
        seen = self._alignment or self._criterion
        return -100 if seen is None else seen.ignore_index

    def __call__(self, batch: Any) -> dict[str, Any]:
        if self._takes_labels is None:
            return self._first(batch)
        if self._takes_labels:
            return self._with_own_loss(batch, *self._call_with_labels(batch))
        return self._without_labels(batch)

    def _first(self, batch: Any) -> dict[str, Any]:
        self._takes_labels = False
        if not isinstance(batch, Mapping) or not accepts(self._model, batch):
            return self._without_labels(batch)
        key, name = _target_key(batch), type(self._model).__name__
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
        # A scalar with no name is the loss only if one was seen. A `loss_fn` expects the tuple
        # that the model gives without labels.
        named = isinstance(output, Mapping) or hasattr(output, "loss")
        if is_scalar(loss) and (named or (calls and self._criterion is None)):
            self._takes_labels = True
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
            output, targets = self._model(batch[0]), batch[1]
        elif key := _target_key(batch):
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
        if self._criterion is not None:
            _add_loss(context, self._criterion, pair)
        return context

    def _predictions_apart(self, batch: Any, otherwise: Any) -> Any:
        """Some models return the loss if they get labels, and the logits only if they do not."""
        if self._predicts_apart is None:
            self._predicts_apart = False
            with suppress(Exception):  # Then it needs the labels, and has only its loss to give.
                otherwise, self._predicts_apart = self._predict(batch)[0], True
            return otherwise
        return self._predict(batch)[0] if self._predicts_apart else otherwise

    def _call_with_labels(self, batch: Any) -> tuple[Any, list[LossCall] | None]:
        with watching_losses() if self._watching else nullcontext() as calls:
            return self._model(**batch), calls

    def _with_own_loss(
        self, batch: Any, output: Any, calls: list[LossCall] | None
    ) -> dict[str, Any]:
        (loss, logits), labels = _read(output), batch.get(_target_key(batch))
        predictions = getattr(output, "logits", output)
        if logits is None:
            predictions = self._predictions_apart(batch, predictions)
            logits = predictions if getattr(predictions, "ndim", 0) else None
        has_positions = _are_sequences(labels) and getattr(logits, "ndim", 3) == 3
        if calls is not None:
            found = _alignments(calls, loss, logits, labels, has_positions)
            source = source_of(loss, calls)
            summed = source is not None and source.reduction == "sum"
            self._alignment, self._watching = next(iter(found), None), len(found) > 1 or summed
            loss = loss if source is None else source.mean()
        alignment = self._alignment
        context = {"predictions": predictions if logits is None else logits, "targets": labels}
        pairs = [(predictions, labels)]
        if logits is not None and logits is not predictions:
            pairs.append((logits, labels))
        if has_positions and alignment is not None:
            context["targets"] = targets = alignment.targets(logits, labels)
            pairs.append((logits.movedim(alignment.class_dim, 1), targets))
        if self._criterion is None:
            counted = context["targets"]
            weight = loss_weight(counted, None) if alignment is None else alignment.weight(counted)
            context |= {"loss": loss, "tokens": weight}
        elif (theirs := _add_loss(context, self._criterion, *pairs)) and calls and has_positions:
            self._compare_shifts(theirs, logits, labels)
        return self._for_metrics(context, logits, len(labels)) if has_positions else context

    def _compare_shifts(self, calls: list[LossCall], logits: Any, labels: Any) -> None:
        if (own := self._alignment) is None or self._watching:
            return
        if [each.shift for each in alignments_seen(calls, logits, labels)] == [1 - own.shift]:
            meets = ("its own label", "the next label")
            self._warn(
                "shift",
                f"Validation's loss_fn holds each position to {meets[1 - own.shift]}, but the "
                f"model's own loss holds it to {meets[own.shift]}. Leave loss_fn out to measure "
                "the model's own.",
            )

    def _for_metrics(self, context: dict[str, Any], logits: Any, size: int) -> dict[str, Any]:
        """Scores as rows suit both `class_dim=1` and `class_dim=-1`, and are no copy."""
        if self._alignment is None:
            if self._scored or self._criterion is None:
                self._warn(
                    "alignment",
                    f"Validation cannot see which labels the loss of {type(self._model).__name__} "
                    "holds its predictions to. It gives no accuracy, and weighs the loss by the "
                    "labels that are not -100. Pass step=; for a causal language model, one that "
                    f"returns {_USE_NEXT_TOKEN}.",
                )
            if self._scored:
                classes = 2 if logits is None else logits.shape[-1]
                nothing = torch.empty(0, classes), torch.empty(0, dtype=torch.long)
                context["predictions"], context["targets"] = nothing
        elif self._alignment.class_dim == -1 and self._as_rows:
            context["predictions"] = logits.flatten(0, 1)
            context["targets"] = context["targets"].flatten()
        return context | {"batch_size": size}


def _alignments(
    calls: list[LossCall], loss: Tensor, logits: Any, labels: Any, has_positions: bool
) -> list[Alignment]:
    if has_positions:
        if logits is None:
            return []
        return alignments_seen(calls, logits, labels) or alignments_by_value(loss, logits, labels)
    if not isinstance(labels, Tensor) or not are_classes(labels):
        return []
    return [
        Alignment(0, 1, call.options["ignore_index"], call.options["weight"])
        for call in calls
        if call.has_classes and call.args[1].flatten().equal(labels.flatten().to(call.args[1]))
    ][:1]


class StepContexts:
    """Calls the user's `step`, which `modules` is watching, on the batches of one pass."""

    def __init__(
        self, step: Callable[[Any], Any], loss_fn: Any, modules: EvalMode, warn: Warn
    ) -> None:
        self._step, self._loss_fn, self._modules, self._warn = step, loss_fn, modules, warn
        self._criterion = None if loss_fn is None else Criterion(loss_fn)
        self._first = True
        self._widths: set[int] | None = set()

    @property
    def ignore_index(self) -> int:
        return -100 if self._criterion is None else self._criterion.ignore_index

    def __call__(self, batch: Any) -> dict[str, Any]:
        labels = batch[key] if (key := _target_key(batch)) else None  # The step may pop them.
        looks = self._first and _are_sequences(labels)
        with watching_losses() if looks else nullcontext() as calls:
            given = self._call(batch)
        if not isinstance(given, Mapping):
            raise TypeError(
                f"Validation's step returned a {type(given).__name__}. Return a context, such as "
                "{'loss': loss, 'predictions': logits}."
            )
        context = dict(given)
        targets = context.get("targets", default_targets(batch))
        if self._criterion is not None and "loss" not in context and "predictions" in context:
            if targets is None and not _are_sequences(labels):
                targets = labels
            _add_loss(context, self._criterion, (context["predictions"], targets))
        elif "loss" in context and "tokens" not in context and "batch_size" not in context:
            context["tokens"] = loss_weight(targets, self._loss_fn)
            if context["tokens"] is None and _are_sequences(labels):
                self._check_weight(labels)
        if calls:
            self._check_shift(calls, context.get("predictions"), targets)
        return context

    def _call(self, batch: Any) -> Any:
        first, self._first = self._first, False
        again = spare_of(batch) if first else None
        try:
            return self._step(batch)
        except Exception as error:
            if not first or not self._modules.switched:
                raise
            self._modules.stop_switching()
            given = self._step(again)
            self._warn(
                "mode",
                f"Validation's step raised {error!r} with "
                f"{type(self._modules.switched[0]).__name__} in eval mode, so it runs in train "
                "mode, with its buffers put back afterwards. If that is meant, call train() in "
                "the step.",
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
                "lengths, so batches count by their rows and the mean is not that of a token. "
                "Return the number of predicted targets as 'tokens'; for a causal language model, "
                f"return {_USE_NEXT_TOKEN}.",
            )

    def _check_shift(self, calls: list[LossCall], logits: Any, targets: Any) -> None:
        if not (_are_sequences(targets) and isinstance(logits, Tensor) and logits.ndim == 3):
            return
        if [each.shift for each in alignments_seen(calls, logits, targets)] == [1]:
            self._warn(
                "shift",
                "The loss in Validation's step holds each position to the next label, but the "
                f"step returned the targets with no shift. Return {_USE_NEXT_TOKEN}.",
            )
