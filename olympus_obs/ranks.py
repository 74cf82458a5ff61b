"""The processes of a job, and the one collective that they use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeVar

import torch.distributed as dist

from .problems import warn

T = TypeVar("T")

#: The point at which ranks exchange flags in passing. All others are points that all must reach.
IN_PASSING = "an exchange of flags"


def _is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def _host_group(group: Any) -> Any:
    """A group of the same ranks whose messages never touch an accelerator."""
    if "gloo" in dist.get_backend(group):
        return group
    ranks = dist.get_process_group_ranks(group)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)


class Ranks:
    def __init__(self, distributed: Any) -> None:
        self._distributed = distributed
        #: What the lists of all ranks must have in common.
        self.signature = ""

    @cached_property
    def group(self) -> Any:
        if self._distributed is not True:
            return self._distributed or None
        if not _is_up():
            raise RuntimeError(
                "ObserverList(distributed=True) needs a process group. Call "
                "torch.distributed.init_process_group() first, and start the job with torchrun."
            )
        return dist.group.WORLD

    @cached_property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @cached_property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def sign(self, signature: str) -> None:
        self.signature = signature

    def connect(self) -> None:
        if self._distributed is None and _is_up() and dist.get_world_size() > 1:
            self._distributed = False
            warn(
                "A process group is up, but this ObserverList stays local to its rank. Pass "
                "distributed=True to merge across ranks, or distributed=False to keep it so."
            )
        self.gather("the start", self.rank)

    def gather(self, point: str, payload: T) -> list[T]:
        """Every rank's payload, once all are at `point`.

        A rank that ran out of batches waits here while the others exchange flags in passing.
        Those exchanges come back empty, and so decide nothing.
        """
        if self.size == 1:
            return [payload]
        while True:
            messages: list[Any] = [None] * self.size
            group = _host_group(self.group)
            dist.all_gather_object(messages, (self.signature, point, payload), group)
            signatures, points, payloads = zip(*messages, strict=True)
            if len(set(signatures)) > 1:
                raise RuntimeError(
                    "The ranks' ObserverLists differ. Build the same one on all ranks; only "
                    f"rank 0 prints and writes.\n{_by_rank('has', signatures)}"
                )
            if len(set(points)) == 1:
                return list(payloads)
            if len(set(points) - {IN_PASSING}) > 1:
                raise RuntimeError(
                    "The ranks are out of step. All must send the same events and take the "
                    f"same number of training batches.\n{_by_rank('is at', points)}"
                )
            if point == IN_PASSING:
                return []

    def on_first(self, point: str, action: Callable[[], T]) -> T:
        """Rank 0 does `action`. All get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: tuple[Any, Exception | None] = None, None
        if self.rank == 0:
            try:
                outcome = action(), None
            except Exception as error:
                self.gather(point, (None, error))
                raise
        result: T
        result, failure = self.gather(point, outcome)[0]
        if failure is not None:
            raise failure
        return result


def _by_rank(verb: str, texts: tuple[str, ...]) -> str:
    return "\n".join(f"Rank {texts.index(text)} {verb} {text}." for text in dict.fromkeys(texts))
