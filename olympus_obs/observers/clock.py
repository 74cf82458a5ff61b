"""Where a run stands, and how far it has to go."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..accumulators.scalars import Total

_COUNTS = ("epoch", "batch", "global_step", "earlier_batches", "own_samples")
_COUNTS_OF_PEERS = ("peer_samples", "peer_tokens", "behind")


class Clock:
    """`epoch` counts finished epochs, `batch` the finished batches of this epoch, and
    `global_step` optimizer updates. `samples`, `tokens` and `seconds` cover the whole run.
    """

    def __init__(self, timer: Callable[[], float]) -> None:
        self.timer = timer
        # Known from the wrappers or from Progress, or not at all.
        self.max_epochs: int | None = None
        self.max_steps: int | None = None
        self.epoch_length: int | None = None
        self.has_epochs = True
        self.reset()

    def reset(self) -> None:
        self.epoch = 0
        self.batch = 0
        self.global_step = 0
        self.earlier_batches = 0
        self.epoch_open = False
        self.own_samples = 0
        self.own_tokens = Total()
        self.peer_samples = 0
        self.peer_tokens = 0
        #: Batches that other ranks took while this one had none.
        self.behind = 0
        self._seconds = 0.0
        self._origin: float | None = None

    @property
    def batches(self) -> int:
        """Batches in all epochs."""
        return self.earlier_batches + self.batch

    @property
    def position(self) -> int:
        """A number that changes whenever the model may have, even in a loop without batches.

        After a merge it is the same on all ranks, so it may decide whether they communicate.
        """
        return (self.batches + self.behind) or self.epoch

    @property
    def current_epoch(self) -> int:
        """The epoch under way or just finished, from 1; 0 in a run that has none."""
        return self.epoch + (self.has_epochs and (self.epoch_open or self.batch > 0))

    @property
    def samples(self) -> int:
        """Other ranks' samples count as of the last exchange."""
        return self.own_samples + self.peer_samples

    @property
    def tokens(self) -> int:
        """Reads from the device, if the loop gave its counts as tensors there."""
        return int(self.own_tokens.read()) + self.peer_tokens

    @property
    def seconds(self) -> float:
        """Time spent running, without the time between a kill and its resume."""
        return self._seconds if self._origin is None else self.timer() - self._origin

    def set_totals(self, **totals: Any) -> None:
        for name, total in totals.items():
            setattr(self, name, total)

    def meet_peers(self, samples: int, tokens: int) -> None:
        """Notes what the other ranks have seen."""
        self.peer_samples, self.peer_tokens = samples, tokens

    def catch_up(self, global_step: int, batches: int) -> None:
        """Falls into step with the rank that has got furthest."""
        self.global_step, self.behind = global_step, batches - self.batches

    def start(self) -> None:
        self._origin = self.timer() - self.seconds

    def stop(self) -> None:
        self._seconds, self._origin = self.seconds, None

    def finish_epoch(self) -> None:
        self.epoch += 1
        self.epoch_open = False
        self.set_batches_aside()

    def set_batches_aside(self) -> None:
        self.earlier_batches += self.batch
        self.batch = 0

    def batches_left(self) -> float | None:
        """An estimate, from the last epochs' length where no other is known."""
        estimates = []
        if self.max_steps is not None and self.global_step:
            per_update = self.batches / self.global_step
            estimates.append((self.max_steps - self.global_step) * per_update)
        length = self.epoch_length or (self.epoch and self.earlier_batches / self.epoch)
        if self.max_epochs is not None and length:
            estimates.append((self.max_epochs - self.epoch) * length - self.batch)
        return max(0, min(estimates)) if estimates else None

    def redistribute(self, keeps_own: bool, takes_peers: bool) -> None:
        """See `Series.redistribute`."""
        samples, tokens = self.samples, self.tokens
        self.own_samples = keeps_own * self.own_samples + takes_peers * self.peer_samples
        self.own_tokens.host = keeps_own * self.own_tokens.host + takes_peers * self.peer_tokens
        self.peer_samples = samples - self.own_samples
        self.peer_tokens = tokens - self.own_tokens.host

    def state_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in (*_COUNTS, *_COUNTS_OF_PEERS)}
        flags = {"epoch_open": self.epoch_open, "has_epochs": self.has_epochs}
        return counts | flags | {"own_tokens": self.own_tokens.read()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in (*_COUNTS, *_COUNTS_OF_PEERS, "epoch_open"):
            setattr(self, name, state[name])
        if not state["has_epochs"] and self.max_epochs is None:
            self.has_epochs = False
        self.own_tokens = Total()
        self.own_tokens.add(state["own_tokens"])
        self._seconds = state["seconds"]
        if self._origin is not None:
            self._origin = self.timer() - self._seconds

    def __repr__(self) -> str:
        return f"Clock(epoch={self.epoch}, batch={self.batch}, global_step={self.global_step})"
