"""From a held-out batch to its context, by calling the model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..losses.alignment import Alignment, alignments_by_value, alignments_seen, are_sequences
from ..losses.tracing import excerpt_of, loss_weight
from ..losses.weighing import WEIGHED, Weighed
from ..metrics.next_token import IGNORED, USE_NEXT_TOKEN
from ..models import accepts, signature_of
from ..observers.batch import TARGET_NAMES, default_targets, describe
from ..probes.operations import Trace, TracedCall, is_scalar
from .batches import target_key
from .contexts import Criterion, Losses, Warn


class Needs(NamedTuple):
    """What the metrics of a `Validation` ask of a context."""

    #: Whether one compares class scores with targets.
    scores: bool
    #: Whether they get a sequence's scores as rows `(N * T, V)`.
    rows: bool
    #: Whether one takes the loss of each sample.
    by_sample: bool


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
        self._criterion = None if loss_fn is None else Criterion(loss_fn, needs.by_sample)
        self._own = Losses(needs.by_sample and loss_fn is None)
        self._takes_labels: bool | None = None
        self._predicts_apart: bool | None = None
        #: How the model's own loss lines up a sequence's logits, and whether nothing says how.
        self._alignment: Alignment | None = None
        self._meets_otherwise = False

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
        key, name = target_key(batch), type(self._model).__name__
        has_sequences = are_sequences(batch.get(key))  # Only the model knows if they need a shift.
        try:
            output, trace = self._call_with_labels(batch)
        except Exception as error:
            if key not in signature_of(self._model).parameters:
                return self._without_labels(batch)
            if has_sequences:
                raise
            context = self._without_labels(batch)
            self._warn(
                "labels",
                f"Validation calls {name} without {key!r}, since with them it raised {error!r}. "
                "To call it in another way, pass step=.",
            )
            return context
        loss = _read(output).loss
        # A `loss_fn` expects the tuple that the model gives without labels.
        named = isinstance(output, Mapping) or hasattr(output, "loss")
        if isinstance(self._model, nn.DataParallel) and isinstance(loss, Tensor):
            # Each replica has given the mean of its own rows, in a thread of its own.
            self._model = self._model.module
            return self._first(batch)
        if is_scalar(loss) and (named or self._criterion is None):
            # A scalar with no name is the loss if one was seen, or if the model needs the labels.
            if not named and not (trace and trace.calls):
                with suppress(Exception):
                    return self._without_labels(batch)
            self._takes_labels = True
            return self._with_own_loss(batch, output, trace)
        if named and isinstance(loss, Tensor) and (has_sequences or self._criterion is None):
            raise ValueError(
                f"Validation cannot use the loss of {name}, which has shape {tuple(loss.shape)}. "
                "Pass step=, a function from a batch to its context."
            )
        del output, trace, loss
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
        if self._criterion is not None:
            self._criterion.add_loss(context, batch, pair)
        return context

    def _predictions_apart(self, batch: Any, otherwise: Any) -> Any:
        """Some models return the loss if they get labels, and the logits only if they do not."""
        if self._predicts_apart is None:
            self._predicts_apart = False
            with suppress(Exception):  # Then it needs the labels, and has only its loss to give.
                otherwise, self._predicts_apart = self._predict(batch)[0], True
            return otherwise
        return self._predict(batch)[0] if self._predicts_apart else otherwise

    def _call_with_labels(self, batch: Any) -> tuple[Any, Trace | None]:
        with self._own.watch() as trace:
            return self._model(**batch), trace

    def _with_own_loss(self, batch: Any, output: Any, trace: Trace | None) -> dict[str, Any]:
        own, logits = _read(output)
        predictions, labels = getattr(output, "logits", output), batch.get(target_key(batch))
        context, samples = {"loss": own, "targets": labels}, describe(batch, None)[1]
        is_replaced = self._criterion is not None
        context |= {"batch_size": samples} if is_replaced else {}
        weighed = self._own.weigh(context, trace, batch, samples, (None, None))
        if logits is None:
            if context["loss"] is own:  # A CUDA graph's next replay overwrites it.
                context["loss"] = own.clone()
            predictions = self._predictions_apart(batch, predictions)
            logits = predictions if getattr(predictions, "ndim", 0) else None
        context["predictions"] = predictions if logits is None else logits
        has_positions = are_sequences(labels) and getattr(logits, "ndim", 3) == 3
        call = None if trace is None else self._line_up(trace, own, logits, labels, has_positions)
        pairs = [(predictions, labels)]
        if logits is not None and logits is not predictions:
            pairs.append((logits, labels))
        if (alignment := self._alignment) is not None:
            context["targets"] = targets = alignment.targets(logits, labels)
            pairs.append((logits.movedim(alignment.class_dim or 1, 1), targets))
        if self._criterion is not None:
            del context["batch_size"]
            theirs = self._criterion.add_loss(context, batch, *pairs)
            self._compare_shifts(theirs if trace else None, logits, labels)
        elif weighed.weight is None and alignment is not None:
            context["tokens"] = alignment.weight(context["targets"])
        elif weighed.weight is None:
            context["tokens"] = loss_weight(labels)
            if self._meets_otherwise:
                self._own.check_unweighed(labels, f"the loss of {type(self._model).__name__}")
        if alignment is not None:
            given = call.targets if call is not None and call.varies else None
            classes = logits.shape[alignment.class_dim]
            lined_up = alignment._replace(shift=0, classes=classes, given=given)
            context[WEIGHED] = context[WEIGHED]._replace(alignment=lined_up)
            if alignment.class_dim == -1 and self._needs.rows:
                # Rows suit both `class_dim=1` and `class_dim=-1`, and are no copy.
                context["predictions"] = logits.flatten(0, 1)
                context["targets"] = context["targets"].flatten()
        elif self._meets_otherwise and self._needs.scores:
            self._score_as_the_loss(context, call)
        return context | {"batch_size": len(labels)} if has_positions else context

    def _line_up(
        self, trace: Trace, loss: Tensor, logits: Any, labels: Any, has_positions: bool
    ) -> TracedCall | None:
        """Returns the cross-entropy of the logits, if one was seen. It also settles whether later
        batches are traced, where it knows more than the weighing does.
        """
        # A loss that is reduced by hand may go on to leave out other positions.
        calls = [
            each for each in trace.calls if each.call.classes and each.call.reduction != "none"
        ]
        alike = [
            each for each in calls if (each.call.classes,) == getattr(logits, "shape", ())[-1:]
        ]
        call, found = (alike or calls)[0] if len(alike or calls) == 1 else None, []
        if has_positions and logits is not None:
            found = alignments_seen([excerpt_of(each) for each in calls], logits, labels)
            # Once a batch has gone without accuracy, that of the others would mislead.
            if not found and not self._meets_otherwise:
                ignored = next((each.call.ignored for each in trace.calls), IGNORED)
                found = alignments_by_value(loss, logits, labels, ignored)
            self._meets_otherwise = not found
        elif has_positions:
            self._meets_otherwise = True
        elif calls and getattr(logits, "shape", ())[:-1] == getattr(labels, "shape", None):
            own = labels.flatten()
            self._meets_otherwise = not any(
                each.targets.flatten().equal(own.to(each.targets)) for each in calls
            )
        self._alignment = next(iter(found), None)
        if len(found) == 1 and call is not None and self._own.is_plain_mean:
            self._own.watching = False
        elif len(found) > 1 or (self._meets_otherwise and call and self._needs.scores):
            self._own.watching = True
        return call

    def _compare_shifts(self, trace: Trace | None, logits: Any, labels: Any) -> None:
        if trace is None or self._alignment is None:
            return
        excerpts = [excerpt_of(each) for each in trace.calls if each.call.classes]
        own, found = self._alignment.shift, alignments_seen(excerpts, logits, labels)
        if [each.shift for each in found] == [1 - own]:
            meets = ("its own label", "the next label")
            self._warn(
                "shift",
                f"Validation's loss_fn holds each position to {meets[1 - own]}, but the model's "
                f"own loss holds it to {meets[own]}. Leave loss_fn out to measure the model's own.",
            )

    def _score_as_the_loss(self, context: dict[str, Any], call: TracedCall | None) -> None:
        """Where logits and labels do not line up, the metrics get what the loss got, or nothing."""
        alignment = None
        if call is not None:
            context["predictions"] = call.scores.movedim(1, -1).flatten(0, -2)
            context["targets"] = call.targets.flatten()
            alignment = Alignment(ignore_index=call.call.ignored, classes=call.call.classes)
        else:
            self._warn(
                "alignment",
                f"Validation cannot see which labels the loss of {type(self._model).__name__} "
                "holds its predictions to, and gives no accuracy. Pass step=; for a causal "
                f"language model, one that returns {USE_NEXT_TOKEN}.",
            )
            classes = getattr(context["predictions"], "shape", (2,))[-1:] or (2,)
            context["predictions"] = torch.empty(0, *classes)
            context["targets"] = torch.empty(0, dtype=torch.long)
        context[WEIGHED] = context.get(WEIGHED, Weighed())._replace(alignment=alignment)
