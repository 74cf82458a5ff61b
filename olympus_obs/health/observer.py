"""`Health`: the checks, as an observer."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from ..observers.observer import Observer
from ..registry import suggestion
from ..taps import patches
from ..taps.loop import Deliberate
from .check import Check, Examination
from .data import DataBound, SameOrder
from .findings import Finding, Unhealthy, warn_of
from .finite import NotFinite
from .gradients import NotCleared, NotClearedByHand, WithoutGradient
from .losses import Diverging, WrongLossInput
from .modes import EvaluatingInTrainMode, TrainingInEvalMode
from .replicas import Replicas
from .schedulers import NotStepped
from .weights import NoBackward, Weights

_CHECKS: tuple[type[Check], ...] = (
    NotCleared,
    NotClearedByHand,
    NoBackward,
    Weights,
    WithoutGradient,
    TrainingInEvalMode,
    EvaluatingInTrainMode,
    WrongLossInput,
    SameOrder,
    Replicas,
    NotStepped,
    Diverging,
    NotFinite,
    DataBound,
)
CODES = tuple(dict.fromkeys(code for check in _CHECKS for code in check.codes))


class _Watch:
    """The checks of one run. The taps hold them, so they must not hold the `Health`."""

    def __init__(self, health: Health) -> None:
        observers = health.observers
        record = partial(_record, weakref.ref(health))
        self.examination = examination = Examination(observers.clock, observers.ranks.size, record)
        examination.found.update(health.ignore, (finding.code for finding in health.findings))
        kinds = [kind for kind in _CHECKS if not set(health.ignore).issuperset(kind.codes)]
        shared = observers.ranks.size > 1
        self.checks = [kind(examination) for kind in kinds if shared or kind is not Replicas]
        self.by_batch = [c for c in self.checks if type(c).batch_ended is not Check.batch_ended]
        self.identity = observers.run.identity
        self._removal: Any = None

    def start(self, health: Health) -> None:
        self.stop()
        listeners = (self.examination, *self.checks)
        self.examination.loop = patches.listen(*listeners, timer=health.observers.clock.timer)
        self._removal = weakref.finalize(health, patches.stop_listening, *listeners)

    def stop(self) -> None:
        if self._removal is not None:
            self._removal()

    def call(self, function: Any, *args: Any) -> None:
        patches.guarded(self.examination.loop, function, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a list watches nothing until it is run.


def _record(reference: weakref.ref[Health], code: str, message: str, step: int) -> None:
    if (health := reference()) is not None:
        try:
            health.note(Finding(code, message, step))
        except Exception as error:  # From `strict`, or a filter that makes warnings errors.
            raise Deliberate(error) from None


class Health(
    Observer, every={"batch": 1, "epoch": 1}, keep_defaults=True, same_on_ranks=("ignore",)
):
    """Finds the mistakes that let a loop run and learn the wrong thing.

    It watches what the loop asks of torch, so it needs neither the model nor `record`. Each
    finding comes once, as a warning that starts with its code, and is kept in `findings`.

    Args:
        ignore: The codes of findings not to look for.
        strict: If true, a finding raises a `RuntimeError`.

    Example:
        oo.ObserverList(oo.Loss(), oo.Health(ignore=["data-bound"]))
    """

    priority = 50  # Ahead of the Logger and the Checkpointer, which store what it found.

    def __init__(self, *, ignore: Iterable[str] = (), strict: bool = False) -> None:
        super().__init__()
        if not isinstance(ignore, Iterable):
            raise TypeError(f"Health: ignore is a list of codes, not {ignore!r}.")
        if not isinstance(strict, bool):
            raise TypeError(f"Health: strict must be True or False, not {strict!r}.")
        self.ignore = (ignore,) if isinstance(ignore, str) else tuple(sorted(ignore, key=str))
        for code in self.ignore:
            if code not in CODES:
                raise ValueError(f"Health has no finding {code!r}. {suggestion(code, CODES)}")
        self.strict = strict
        self.state.findings = ()
        self._watch: _Watch | None = None

    @property
    def findings(self) -> list[Finding]:
        """What was found in this run, each with `code`, `message` and `global_step`."""
        return [Finding(*fields) for fields in self.state.findings]

    def note(self, finding: Finding) -> None:
        """Keeps a finding, and makes it known."""
        self.state.findings = (*self.state.findings, tuple(finding.values()))
        self._post()
        if self.strict:
            raise Unhealthy(f"{finding.code}: {finding.message}")
        if self.observers.ranks.rank == 0:
            self.tell(finding)

    def tell(self, finding: Finding) -> None:
        """Warns of a finding. A subclass may send it elsewhere."""
        warn_of(finding)

    def _post(self) -> None:
        self.observers.annotate(findings=[dict(finding) for finding in self.findings])

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self.state.findings = ()

    def on_enter_loop(self, task: Any) -> None:
        if self._watch is None or self._watch.identity is not self.observers.run.identity:
            self.on_leave_loop(task)
            self._watch = _Watch(self)
            self._post()
        self._watch.start(self)

    def on_leave_loop(self, task: Any) -> None:
        if self._watch is not None:
            self._watch.stop()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if self._watch is not None:
            for check in self._watch.by_batch:
                self._watch.call(check.batch_ended, self.observers)

    def on_values_merged(self, task: Any) -> None:
        if self._watch is not None:
            self._watch.call(self._watch.examination.read)

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.on_values_merged(task)
        self._share("Health's findings of an epoch")

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self.on_values_merged(task)
        if self._watch is not None:
            for check in self._watch.checks:
                self._watch.call(check.run_ends, self.observers)
        self._share("Health's last findings")

    def _share(self, point: str) -> None:
        """The first rank speaks and writes for all, so it takes over what the others found."""
        if not self.observers.run.shared or self._watch is None:
            return
        found = self._watch.examination.found
        for rank, findings in enumerate(self.observers.ranks.gather(point, self.state.findings)):
            for code, message, step in findings:
                if code not in found:
                    found.add(code)
                    self.note(Finding(code, f"On rank {rank}: {message}", step))
