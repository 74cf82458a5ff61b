"""What a checkpoint would miss: objects, micro-batches' gradients, and the loop's counters."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ..observers.host import Host
from ..probes.census import Census
from ..probes.events import StepEnded, StepStarted
from ..probes.subscribing import Subscription
from ..problems import warn
from .carried import Carried
from .objects import Objects, optimizer_moved_by, saved_by, updated_by, without_accelerate
from .settings import progress_of
from .tensors import is_dense, is_sharded, local_part
from .together import together


@dataclass
class _Use:
    """The batches, counted from 1 over the run, in which an optimizer stepped first and last."""

    first: int
    last: int
    scaler: weakref.ref[Any] | None = None
    checked: bool = False


class Exactness:
    """It watches the steps of all optimizers in the loop's thread."""

    def __init__(self, objects: Objects, refuses: bool) -> None:
        self._objects, self._refuses = objects, refuses
        self._unsubscribe: Callable[[], object] | None = None
        self.reset()

    def reset(self) -> None:
        self._uses: weakref.WeakKeyDictionary[Optimizer, _Use] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()
        #: What a resume within the latest `batches()` would start anew; None before there is one.
        self._counter: str | None = None
        self._deferred = False
        self.carried = Carried()
        self._versions = self._weight_versions()
        self.go_on(0, 0)

    def note_start(self, observers: Host) -> None:
        self.reset()
        self.carried.watch(observers)

    def go_on(self, batches: int, longest_update: int) -> None:
        """`longest_update` is the most batches that there have been from one step to the next."""
        self._stepped_at = batches
        self.longest_update = longest_update

    def watch(self, observers: Host, before_step: Callable[[], None] | None) -> None:
        self.pause()
        own, host = weakref.ref(self), weakref.ref(observers)

        def note(event: StepEnded) -> None:
            if (exactness := own()) is not None and (observers := host()) is not None:
                exactness._note_step(event, observers)

        handlers: dict[type, Callable[[Any], object]] = {StepEnded: note}
        if before_step is not None:
            handlers[StepStarted] = lambda _: before_step()
        self._unsubscribe = weakref.finalize(self, Subscription(handlers).close)

    def pause(self) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()
            self._unsubscribe = None

    def _note_step(self, event: StepEnded, observers: Host) -> None:
        batch, reference = observers.clock.batches + 1, event.optimizer.reference
        optimizer: Any = reference and reference()
        if (use := self._uses.get(optimizer)) is None:
            use = self._uses[optimizer] = _Use(batch, batch, event.scaler)
        if batch - self._stepped_at > self.longest_update:
            self.longest_update = batch - self._stepped_at
        use.last = self._stepped_at = batch
        if self._deferred:
            self._deferred = False
            observers.request_safe_point()

    def check_resume(self, observers: Host) -> None:
        """Where `epochs()` or `steps()` has loaded the checkpoint, and the logs are untouched."""
        trial = Carried()
        trial.go_on(self.carried.moved)
        self._begin(trial, observers, outer=False)

    def note_loop(self, observers: Host, outer: bool = False) -> None:
        """As the loop asks `epochs()` or `steps()` for its first item."""
        if lost := self._begin(self.carried, observers, outer):
            self._warn_once(observers, lost)

    def _begin(self, carried: Carried, observers: Host, outer: bool) -> str:
        with together(observers.ranks, "comparing the loop's variables"):
            lost = carried.begin(observers, *progress_of(observers), outer)
            if lost and self._refuses and not observers.ranks.rank:
                raise ValueError(
                    f"{lost} With a new entry in objects, start afresh by resume=False. To go on "
                    "inexactly, pass on_change='warn'."
                )
        return lost

    def note_pass(self, observers: Host) -> None:
        """As the loop asks `batches()` for its first batch."""
        if not self.carried.has_begun:  # The loop around it is the user's own.
            self.note_loop(observers, outer=True)
        self._counter = self.carried.of_pass(observers)
        if self._counter and observers.run.replaying:  # An older version or script saved it.
            self._warn_once(
                observers,
                f"The run goes on in mid-epoch, and cannot restore {self._counter}, so this epoch "
                "is not exact. Count with obs.clock.batch.",
            )

    # Where a run can go on

    def allows(self, observers: Host, resumable: bool, wanted: bool, ending: bool) -> bool:
        """At a safe point: whether a run could go on from it. The list thinks it `resumable`."""
        clock, run = observers.clock, observers.run
        self._stepped_at = min(self._stepped_at, clock.batches)  # A step may follow the last batch.
        if not wanted or (ending and not run.stopping):
            return resumable
        between_epochs = clock.has_epochs and not (clock.batch or clock.epoch_open)
        if between_epochs and (self._counter != "" or run.stopping):
            # No checkpoint within the next epoch could take this one's place.
            return resumable or bool(self._counter)
        if resumable and self._counter and clock.has_epochs:
            self._warn_once(
                observers,
                f"Training depends on {self._counter}, which a resume in mid-epoch cannot "
                "restore, so checkpoints are written only between epochs. For more, use "
                "obs.clock.batch, batches(loader, limit=n), batches(zip(a, b)), "
                "tqdm(enumerate(obs.batches(loader))), or a dict among the objects.",
            )
            return False
        if resumable and self._is_accumulating(observers):
            self._deferred = True
            if run.stopping:
                self._warn_once(
                    observers,
                    "The run was stopped between two micro-batches, so it will go on from an "
                    "earlier checkpoint. With record(update=False), a stop waits for the update.",
                )
            return False
        return resumable

    def _is_accumulating(self, observers: Host) -> bool:
        """Steps may be compiled or may have ceased, so no save waits for one that is overdue."""
        since, optimizers = observers.clock.batches - self._stepped_at, self._objects.optimizers
        if self.longest_update:
            waits = 0 < since < self.longest_update
        else:
            waits = bool(optimizers) and not any(each.state for each in optimizers.values())
            waits = waits and self._versions == self._weight_versions()
        own = waits and any(map(_has_gradient, self._objects.weights()))
        own = own or bool(observers.clock.batch and self.carried.is_in_mid_cycle())
        return any(observers.ranks.gather("looking for unused gradients", own))

    def _weight_versions(self) -> list[int]:
        return [weight._version for weight in self._objects.weights()]

    def gradients(self, observers: Host) -> dict[str, dict[int, Any]]:
        """Those that no step of the last batch has used, by optimizer and parameter's index."""
        stepped = (o for o, use in self._uses.items() if use.last >= observers.clock.batches)
        used = {id(weight) for optimizer in stepped for weight in updated_by(optimizer)}
        found: dict[str, dict[int, Any]] = {}
        for name, optimizer in self._objects.optimizers.items():
            if optimizer.state and not self.longest_update:  # Its steps are compiled, and unseen.
                continue
            for index, weight in enumerate(updated_by(optimizer)):
                if id(weight) not in used and not is_sharded(weight) and _has_gradient(weight):
                    found.setdefault(name, {})[index] = weight.grad.detach().to("cpu", copy=True)
        return found

    def _warn_once(self, observers: Host, message: str) -> None:
        if message not in self._said and observers.ranks.rank == 0:
            self._said.add(message)
            warn(message)

    # What is not in `objects`

    def report_unsaved(self, observers: Host) -> None:
        """Checks each optimizer once. One that steps in a single batch may be an inner loop's."""
        if observers.ranks.rank:
            return
        if lost := self.carried.note_save():
            self._warn_once(observers, lost)
        # The only optimizer of a run's first update is no inner one.
        only = len(self._uses) == 1 and observers.clock.global_step <= 1
        for optimizer in map(without_accelerate, self._objects.optimizers.values()):
            if optimizer.state:  # Its steps may be compiled, and so unseen.
                self._uses.setdefault(optimizer, _Use(-1, 0))
        uses = {o: u for o, u in self._uses.items() if (only or u.first < u.last) and not u.checked}
        if not uses:
            return
        for use in uses.values():
            use.checked = True
        found = _missing(uses, saved_by(observers))
        if missing := [m for m in dict.fromkeys(found) if m not in self._said]:
            self._said.update(missing)
            warn(
                f"The Checkpointer's objects lack {'; '.join(missing)}. A resume would start that "
                "afresh and give another run. Add it to objects, and start the run afresh."
            )


def _has_gradient(weight: Any) -> bool:
    gradient = weight.grad
    if gradient is None or not is_dense(gradient.detach()):
        return gradient is not None and gradient.is_sparse
    return bool(local_part(gradient).any())


def _missing(uses: Mapping[Optimizer, _Use], covered: Mapping[int, Any]) -> Iterator[str]:
    scheduled = [optimizer_moved_by(each) for each in covered.values()]
    unscheduled = [each for each in uses if each not in scheduled]
    schedulers = Census().schedulers() if unscheduled else []
    for optimizer, use in uses.items():
        kind = type(optimizer).__name__
        if id(optimizer) not in covered:
            yield f"the optimizer {kind}"
        for each in schedulers if optimizer in unscheduled else ():
            if optimizer_moved_by(each) is optimizer:
                yield f"the scheduler {type(each).__name__}"
        if use.scaler is not None and id(use.scaler()) not in covered:
            yield "the GradScaler"
        trained = (p for p in updated_by(optimizer) if p.requires_grad)
        if left := [tuple(p.shape) for p in trained if id(p) not in covered]:
            shapes = ", ".join(map(str, left[:3])) + ", ..." * (len(left) > 3)
            yield f"{len(left)} of the parameters that {kind} updates (shapes {shapes})"
