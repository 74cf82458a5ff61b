"""Showing an observer's own evaluation, such as a `Validation`'s, to those who check the data.

The probes hide all that observers do, so this is the only way in which such a pass is seen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

from torch.utils import data

from .calls import OPEN
from .datasets import source_of, tensors_in
from .events import BatchFetched, InferenceBegins, PassEnded, PassStarted, Shown
from .stream import LOCAL, Stream

_NUMBER = -1  # No pass of the loop's own has it.


@contextmanager
def shown() -> Iterator[None]:
    """The forward passes in the block are told of, though it is in an observer's hook."""
    stream, outer = LOCAL.stream, OPEN.shown_to
    if InferenceBegins in stream.handlers:
        stream.run(stream.deliver, InferenceBegins())
    if Shown in stream.handlers:
        OPEN.shown_to = Stream(inside_hooks=True)
        OPEN.shown_to.set_subscribers(stream.subscribers)
    try:
        yield
    finally:
        own, OPEN.shown_to = OPEN.shown_to, outer
        if own is not None:  # An error may have cut a pass short.
            own.emit(Shown, PassEnded(_NUMBER, False, 0.0))


def is_shown() -> bool:
    return OPEN.shown_to is not None


def shown_pass(loader: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Within `shown`, it tells of `batches` as of one whole pass over `loader`."""
    if (stream := OPEN.shown_to) is None:
        yield from batches
        return
    stream.emit(_started, loader)
    for batch in batches:
        stream.emit(_fetched, batch)
        yield batch
    stream.emit(Shown, PassEnded(_NUMBER, True, 0.0))


def _started(loader: Any) -> Shown:
    own = vars(loader) if isinstance(loader, data.DataLoader) else {}
    sampler = getattr(own.get("batch_sampler"), "__dict__", own).get("sampler")
    return Shown(PassStarted(_NUMBER, source_of(own.get("dataset", loader), sampler)))


def _fetched(batch: Any) -> Shown:
    tensors = [each for each in tensors_in(batch) if each.ndim]
    size = tensors[0].shape[0] if tensors else 0
    return Shown(BatchFetched(_NUMBER, size, 0.0, 0.0, False, tensors=tuple(map(ref, tensors))))
