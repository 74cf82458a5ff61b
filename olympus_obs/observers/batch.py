"""What observers share about a batch, worked out once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..accumulators.stage import Number, snapshots
from ..losses.tracking import TrackedLosses
from ..losses.weighing import WEIGHED, Weighed
from ..probes.copying import Copier, Labels, as_labels, tensors_of
from ..problems import warn
from .clock import Clock

#: Where a dict or an object keeps its targets, in the order of looking.
TARGET_NAMES = ("targets", "target", "labels", "label", "y")
_ARRAYS = (Tensor, np.ndarray)
_SEQUENCES = (tuple, list)
_only_results = frozenset({"targets", "batch_size", "tokens", "update"}).isdisjoint


class Blank(dict[str, Any]):
    """The context of a wrapper's body that recorded no results."""


class Leftover(dict[str, Any]):
    """What a step's body recorded after its last micro-batch, such as the gradient's norm.

    It has no samples of its own, and weighs what those micro-batches did.
    """

    weight = 0
    #: Where its loss has terms that are averaged apart.
    weighed: Weighed | None = None
    #: By their keys, the weights of those numbers that have their own.
    weights: Mapping[str, Any] | None = None


class Observed(Leftover):
    """What was seen of an update from outside the loop. Any key may be absent."""

    #: It may stand for a series of updates. Its loss is the last one's, and these are the others',
    #: each with its weight.
    length = 1
    earlier: Sequence[tuple[Number, Number]] = ()
    #: A series may have these in place of `predictions` and `targets`.
    labels: Labels | None = None


class Joined(dict[str, Any]):
    """Batches that were held, as one. Its predictions and targets are made when asked for."""

    #: Each batch's own.
    losses: Sequence[float]
    sizes: Sequence[int]
    #: The stopwatch's `began - paused` and `data` when the last one ended.
    lap_end: tuple[float, float]
    labels: Labels | None = None

    def __missing__(self, key: str) -> Tensor:
        if self.labels is None or key not in self:
            raise KeyError(key)
        self["predictions"], self["targets"] = tensors_of(self.labels)
        return cast(Tensor, self[key])

    def __contains__(self, key: object) -> bool:
        return key in self.keys() or (self.labels is not None and key in ("predictions", "targets"))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


#: The context of a batch that was given none.
NO_CONTEXT = Blank()
_DICTS = (dict, Blank)


class BadBatch(Exception):
    """What a metric's `update` raises for a batch that it cannot take.

    Args:
        message: What is wrong and what to do, worded to follow the metric's name.
        kind: The exception that the loop gets.

    Example:
        raise BadBatch("needs boxes of shape (N, 4). Pass them as corners.")
    """

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.kind = kind

    def blaming(self, owner: str) -> Exception:
        """The exception for the loop, with the name `owner` before the message."""
        return self.kind(f"{owner} {self}")


class _Disputed(int):
    """A batch's size, with which the batch's targets disagree."""

    of_targets = 0


class Batch:
    """The batch that has just ended. A list has one, and empties it after the batch's hooks.

    `input` and `context` are what the loop gave. `size` and `tokens` are its samples and tokens.

    Args:
        clock: The list's clock.

    Example:
        summary.add(batch["predictions"].amax(1))
    """

    __slots__ = (
        "_warned",
        "classes_first",
        "clock",
        "context",
        "copier",
        "held",
        "input",
        "losses",
        "shared",
        "size",
        "targets",
        "tokens",
    )

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.input: Any = None
        self.context: Any = None
        self.targets: Any = None
        self.size = 0
        self.tokens: Number | None = None
        #: Results that several observers need, so that the first works them out for all.
        self.shared: dict[Any, Any] = {}
        #: The keys of scores that were seen to have their classes in the second dimension.
        self.classes_first: set[Any] = set()
        self.losses = TrackedLosses()
        #: That of the latest small batch whose labels a metric needed.
        self.copier: Copier | None = None
        #: The batches that have ended, and are to be sent as one series.
        self.held: list[Any] = []
        self._warned = False

    def open(self, input: Any, context: Any, targets: Any, size: int, tokens: Any) -> None:
        """Fills it with `input` and `context`, and their `targets`, `size` and `tokens`."""
        if type(size) is _Disputed:
            if not self._warned:
                self._warned = True
                warn(
                    f"A batch counts as {size} samples, but its targets have {size.of_targets} "
                    "rows. Say which is right, as in record(batch_size=...): it weighs the means."
                )
            size = int(size)
        self.context = NO_CONTEXT if context is None else context
        self.input, self.targets, self.size, self.tokens = input, targets, size, tokens

    def weighed(self) -> Weighed:
        """What the loss is a mean over, and how it lined the predictions up with the targets."""
        found: Weighed | None = self.context.get(WEIGHED) or self.shared.get(WEIGHED)
        if found is None and isinstance(self.context, Leftover):  # It comes with its weight.
            self.losses.stop()
            self.losses.may_align = False
            return self.context.weighed or Weighed()
        if found is None:
            found = self.shared[WEIGHED] = self.losses.weighed(
                self.context, self.targets, self.size
            )
        return found

    def copy_labels(self) -> Labels | None:
        """If `copier` fits the predictions and targets, their copy, which is then in `shared`."""
        if (copier := self.copier) is None:
            return None
        copied = copier.copy(self.context.get("predictions"), self.targets)
        labels = self.shared[Copier] = as_labels(copied, copier.classes)
        return labels

    def __getitem__(self, key: str) -> Any:
        """`context[key]`, detached; for `"targets"`, with its default."""
        found = self._item(key)
        return found.detach() if isinstance(found, Tensor) else found

    def __contains__(self, key: str) -> bool:
        return self._found(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        """`batch[key]`, or `default` if the batch has no such item."""
        return self[key] if key in self else default  # noqa: SIM401

    def _found(self, key: str) -> Any:
        is_known = key == "targets" and self.targets is not None
        return self.targets if is_known else self.context.get(key)

    def _item(self, key: str) -> Any:
        if (found := self._found(key)) is not None:
            return found
        fix = f"Pass it to end_batch() or record({key}=...)."
        if key == "targets" and _named_targets(self.input) is not None:
            fix = (
                "The batch's labels are sequences, which may need a shift. For a causal model, "
                f"record(**next_token(logits, labels)). For any other, {fix[0].lower()}{fix[1:]}"
            )
        elif key == "targets":
            fix = f"{fix[:-1]}, or an input of the form (x, targets)."
        keys = ", ".join(map(str, self.context)) or "nothing"
        raise BadBatch(f"needs {key!r} in the context, which has {keys}. {fix}", KeyError)

    def number(self, key: str) -> Number:
        """The scalar `context[key]`: a Python number, or a copy on its accelerator."""
        value = self.context.get(key)
        if isinstance(value, Tensor) and not value.ndim:
            if value.is_cpu:
                return value.item()
            if (copies := self.shared.get(snapshot)) is None:
                copies = self.shared[snapshot] = snapshot(self.context)
            return copies[key]
        return as_number(key, self._item(key))

    def weight_of(self, key: str) -> Number:
        """What the batch counts for in a mean of `context[key]`."""
        if isinstance(self.context, Leftover):
            return self.context.weight
        if self.tokens is None or key != "loss":
            return self.size
        return self.number("tokens") if isinstance(self.tokens, Tensor) else self.tokens


def snapshot(context: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies of the context's scalars that are on an accelerator."""
    tensors = ((k, v) for k, v in context.items() if isinstance(v, Tensor))
    return snapshots({key: v for key, v in tensors if not v.is_cpu and v.numel() == 1})


def default_targets(input: Any) -> Any:
    """A sequence's second item; or a named tuple's field that is named as targets are."""
    if not isinstance(input, _SEQUENCES) or len(input) < 2:
        return None
    fields = getattr(input, "_fields", ())
    return next((getattr(input, name) for name in TARGET_NAMES if name in fields), input[1])


def _named_targets(input: Any) -> tuple[str, Any] | None:
    """The name and the array of the targets in a dict or an object."""
    if input is None or isinstance(input, (tuple, list, int, *_ARRAYS)):
        return None
    for name in TARGET_NAMES:
        if isinstance(input, Mapping):  # A defaultdict must not gain the key.
            found = input[name] if name in input else None  # noqa: SIM401
        else:
            found = getattr(input, name, None)
        if isinstance(found, _ARRAYS):
            return name, found
    return None


def _may_need_a_shift(targets: Any, predictions: Any) -> bool:
    """Whether these are tokens `(N, T)`, and not several labels with a score for each."""
    if targets.ndim != 2 or targets.shape[1] == 1 or is_floating(targets):
        return False
    scored = isinstance(predictions, _ARRAYS) and is_floating(predictions)
    return not (scored and predictions.shape == targets.shape)


def is_floating(array: Any) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"


def describe(input: Any, context: Any) -> tuple[Any, int, Number | None, bool]:
    """A batch's targets, size and tokens, and whether it stepped the optimizer."""
    # The usual batch, `(x, y)` with results alone, is sized without the calls below.
    if (
        type(input) in _SEQUENCES
        and len(input) == 2
        and type(targets := input[1]) is Tensor
        and (context is None or (type(context) in _DICTS and _only_results(context)))
        and (shape := targets.shape)
    ):
        return targets, shape[0], None, True
    try:
        get = ({} if context is None else context).get
    except AttributeError:
        raise TypeError(
            f"The context must be a mapping, such as {{'loss': loss}}, "
            f"not a {type(context).__name__}."
        ) from None
    targets, size, tokens = get("targets"), get("batch_size"), get("tokens")
    if targets is None:
        targets = default_targets(input)
    named = _named_targets(input) if targets is None else None
    if size is not None:
        size = size if type(size) is int and size >= 0 else int(_count("batch_size", size))
    elif type(targets) is Tensor and (shape := targets.shape):
        size = shape[0]
    else:
        size = _default_size(targets, input, context)
        if named is not None and named[1].ndim:
            size = _size_beside(*named, input, size)
    if named is not None and not _may_need_a_shift(named[1], get("predictions")):
        targets = named[1]
    return (
        targets,
        size,
        tokens if tokens is None else _count("tokens", tokens),
        get("update", True),
    )


def _size_beside(name: str, targets: Any, input: Any, of_input: int) -> int:
    """`y` says how many graphs a batch has. Other targets may be boxes, or joined sequences."""
    rows: int = targets.shape[0]
    fields = input if isinstance(input, Mapping) else getattr(input, "__dict__", None)
    if name == "y" or _leading_size(fields, rows) == rows:
        return rows
    disputed = _Disputed(of_input)
    disputed.of_targets = rows
    return of_input if of_input == rows else disputed


def as_number(key: str, value: Any) -> Number:
    """A Python number; or, so that nothing waits for a device, a tensor of no dimensions."""
    if isinstance(value, int | float):
        return value if type(value) is int else float(value)
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        raise BadBatch(f"needs {key!r} to be a number, not a {type(value).__name__}.", TypeError)
    if any(length != 1 for length in value.shape):
        raise BadBatch(
            f"needs {key!r} to be a scalar, but it has shape {tuple(value.shape)}. "
            "Reduce it first, with .mean() for example."
        )
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.detach().reshape(()) if value.ndim or value.requires_grad else value
    return as_number(key, value.item())


def _count(key: str, value: Any) -> Number:
    if type(value) is int and value >= 0:
        return value
    try:
        count = as_number(key, value)
    except BadBatch as error:
        raise error.blaming("ObserverList") from None
    if not isinstance(count, Tensor) and not count >= 0:
        raise ValueError(f"ObserverList needs {key!r} to be 0 or more, not {count}.")
    return count


def _default_size(targets: Any, input: Any, context: Any) -> int:
    if input is None and targets is None:
        return 0 if type(context) in (Blank, Leftover) else 1
    if not isinstance(targets, list | tuple):
        return _leading_size((targets, input), 1)
    # Several targets come as a tensor each, as long as the input. Else there is an item a sample.
    sizes = {t.shape[:1] for t in targets if isinstance(t, Tensor)}
    if len(sizes) == 1 and (size := sizes.pop()) and _leading_size(input, size[0]) == size[0]:
        return size[0]
    return len(targets)


def _leading_size(value: Any, default: int) -> int:
    return next((array.shape[0] for array in arrays_in(value) if array.ndim), default)


def arrays_in(value: Any) -> Iterator[Any]:
    """The tensors and NumPy arrays in nested tuples, lists and mappings."""
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(item)


def accelerator_of(value: Any) -> torch.device | None:
    tensors = (array for array in arrays_in(value) if isinstance(array, Tensor))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
