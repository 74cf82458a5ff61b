"""From a held-out batch to its context, by calling the model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models import accepts, signature_of
from ..observers.batch import TARGET_NAMES, default_targets
from ..probes.operations import LossCall, is_scalar
from .alignment import shift_seen
from .counting import Warn
from .criterion import Criterion
from .inference import target_key
from .own_loss import Needs, OwnLoss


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
        self._model, self._warn = model, warn
        self._criterion = None if loss_fn is None else Criterion(loss_fn, warn)
        self._own = OwnLoss(type(model).__name__, self._criterion, needs, warn)
        self._predicts_apart: bool | None = None
        self._checks_shift = needs.insists
        #: None until the first batch has shown it.
        self.takes_labels: bool | None = None

    @property
    def ignore_index(self) -> int:
        return self._own.ignore_index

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
        with self._own.watch() as calls:
            return self._model(**batch), calls

    def _with_own_loss(self, batch: Any, output: Any, calls: list[LossCall]) -> dict[str, Any]:
        loss, logits = _read(output)
        predictions = getattr(output, "logits", output)
        if logits is None:
            predictions = self._predictions_apart(batch, predictions)
            logits = predictions if getattr(predictions, "ndim", 0) else None
        return self._own.context(batch, loss, predictions, logits, calls)
