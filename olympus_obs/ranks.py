"""The processes of a job, and the one collective that they use."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .problems import warn

T = TypeVar("T")

#: The exchange every few updates, which a rank may miss. All ranks must reach any other point.
IN_PASSING = "a periodic exchange"


def _is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


# Each goes with the user's group, since gloo's threads live as long as anything holds it.
_HOST_GROUPS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def store_of(group: Any) -> Any:
    """The store through which the group's ranks met. Its `timeout` is the user's."""
    return dist.distributed_c10d._get_process_group_store(group)


def _host_group(group: Any) -> Any:
    """A group of the same ranks whose messages never touch an accelerator.

    It is not made by `new_group`, whose names depend on the groups that each rank has made
    before: ranks that differ in those would wait for each other under different names.
    """
    if "gloo" in dist.get_backend(group):
        return group
    if group not in _HOST_GROUPS:
        store, rank, size = store_of(group), group.rank(), group.size()
        own = dist.PrefixStore("olympus_obs", store)  # type: ignore[attr-defined]
        gloo, kind = (
            dist.ProcessGroupGloo(own, rank, size, store.timeout),
            dist.ProcessGroup.BackendType.GLOO,
        )
        _HOST_GROUPS[group] = host = dist.ProcessGroup(own, rank, size)
        host._register_backend(torch.device("cpu"), kind, gloo)
        host._set_default_backend(kind)
    return _HOST_GROUPS[group]


class Ranks:
    """It holds no process group, so that `destroy_process_group()` is the end of one."""

    def __init__(self, distributed: Any) -> None:
        is_group = dist.is_available() and isinstance(distributed, dist.ProcessGroup)
        if distributed not in (None, False) and distributed is not True and not is_group:
            raise TypeError(
                f"ObserverList: distributed must be True, False or a group, not {distributed!r}."
            )
        self._distributed = weakref.ref(distributed) if is_group else distributed
        #: What the lists of all ranks must have in common.
        self.signature = ""

    @property
    def group(self) -> Any:
        given = self._distributed
        if given is not True and not isinstance(given, weakref.ref):
            return given or None
        group = None if not _is_up() else dist.group.WORLD if given is True else given()
        if group is None:
            raise RuntimeError(
                "ObserverList(distributed=True) needs a process group. Call "
                "torch.distributed.init_process_group() first, and start the job with torchrun. "
                "Call destroy_process_group() only once the run has ended."
            )
        return group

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

        A rank that ran out of batches waits here while the others have periodic exchanges.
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
