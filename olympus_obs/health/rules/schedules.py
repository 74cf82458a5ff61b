"""Schedulers that are never stepped, stepped at the wrong pace, or pointed the wrong way."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.optim import Optimizer, swa_utils
from torch.optim import lr_scheduler as schedulers

from ...probes import private
from ...probes.events import PlateauStepped
from ..records import BackwardPass, SeenLoss
from ..rule import Rule

_BY_STEP = (schedulers.OneCycleLR, schedulers.CyclicLR)
_GEOMETRIC = (schedulers.ExponentialLR, schedulers.StepLR)
_MOST_OPTIMIZERS = 16


def _rate_of(optimizer: Optimizer) -> float | None:
    """The highest of its groups'. None if they are tensors, which may be on a device."""
    highest = None
    for group in optimizer.param_groups:
        if isinstance(rate := group.get("lr"), int | float) and (highest is None or rate > highest):
            highest = rate
    return highest


@dataclass
class _Unstepped:
    optimizer: weakref.ref[Optimizer]
    schedulers: list[weakref.ref[Any]]
    name: str
    by_step: bool
    step: int
    epochs: int
    #: These change if a scheduler is stepped, or if the loop sets the rate in some other way.
    counts: list[int]
    rate: float | None

    def has_moved(self) -> bool:
        optimizer = self.optimizer()
        pairs = zip(self.schedulers, self.counts, strict=True)
        is_stepped = any(getattr(each(), "last_epoch", count) != count for each, count in pairs)
        return is_stepped or (optimizer is not None and _rate_of(optimizer) != self.rate)


class NotStepped(Rule):
    """A scheduler was never stepped in a run of two epochs or more, or with no epochs of 40 steps.
    A schedule may start late, so this comes at the run's end; for `OneCycleLR` and `CyclicLR`, in
    the second epoch. Not reported: a scheduler that waits while something else sets the rate.
    """

    code = "scheduler-not-stepped"
    steps, epochs = 40, 2

    def start(self) -> None:
        self._unstepped: list[_Unstepped] = []

    def optimizer_found(self, optimizer: Optimizer) -> None:
        facts, rate = self.facts, _rate_of(optimizer)
        found = facts.schedulers_of(optimizer)
        # At a rate of 0 no weight moves, which is another finding.
        if not rate or any(isinstance(each, swa_utils.SWALR) for each in found):
            return
        if found or private.had_scheduler(optimizer):
            entry = _Unstepped(
                weakref.ref(optimizer),
                list(map(weakref.ref, found)),
                type(found[0]).__name__ if len(found) == 1 else "scheduler",
                any(isinstance(each, _BY_STEP) for each in found),
                facts.step,
                facts.epochs,
                [getattr(each, "last_epoch", 0) for each in found],
                rate,
            )
            # Of one that is gone, it is not known how its run ended.
            alive = [each for each in self._unstepped[-_MOST_OPTIMIZERS:] if each.optimizer()]
            self._unstepped = [*alive, entry]

    def step_ended(self, optimizer: Optimizer) -> None:
        for entry in list(self._unstepped):
            if entry.has_moved():
                self._unstepped.remove(entry)
            elif entry.optimizer() is optimizer:
                self._latest = entry, self.facts.step - entry.step + 1
                is_due = self.facts.epochs > entry.epochs or not self.facts.has_epochs
                if entry.by_step and is_due and self._latest[1] >= self.steps:
                    self._report(entry)

    def run_ended(self) -> None:
        facts = self.facts
        for entry in self._unstepped:
            by_steps = not facts.has_epochs and facts.step - entry.step + 1 >= self.steps
            is_latest = hasattr(self, "_latest") and self._latest[0] is entry
            is_long = by_steps or facts.epochs - entry.epochs >= self.epochs
            if is_latest and is_long and not entry.has_moved():
                self._report(entry)

    def _report(self, entry: _Unstepped) -> None:
        when = "each optimizer.step()" if entry.by_step else "each epoch or update, as it counts"
        self.report(
            f"The optimizer's {entry.name} has not been stepped in {self._latest[1]} "
            f"updates, so the learning rate stays as it is. Call scheduler.step() after {when}.",
            min(self.facts.step, entry.step + self.steps - 1),
        )


@dataclass
class _Course:
    """Of one optimizer's rate. It outlives the optimizer and its scheduler."""

    scheduler: Any
    kind: type
    #: The scheduler's numbers, as they were at the first step.
    settings: dict[str, Any]
    first_update: int
    first_epoch: int
    first_rate: float
    #: The rate that a warm-up leads to.
    full_rate: float
    line: str
    rate: float = 0.0
    peak: float = 0.0
    has_fallen: bool = False
    #: The updates so far, the scheduler's steps, and the update since which the rate is tiny.
    updates: int = 0
    ticks: int = 0
    collapsed_at: int | None = None
    #: How often the rate has changed from one update to the very next.
    changes: int = 0

    @property
    def horizon(self) -> float | None:
        """The steps that the schedule is made for, as far as it tells or shows."""
        given = self.settings
        if known := given.get("total_steps") or given.get("T_max") or given.get("total_iters"):
            return float(known)
        return None

    def implied_horizons(self) -> list[float]:
        """Those of a line and of a cosine that fall to 0 through the present rate."""
        if not 0 < (share := self.rate / self.first_rate if self.first_rate else 0) < 1:
            return []
        return [self.ticks / (1 - share), math.pi * self.ticks / math.acos(2 * share - 1)]


class WrongPace(Rule):
    """A schedule that is sized in epochs is stepped after each batch, so that the rate collapses
    or swings; or one that is sized in steps is stepped once an epoch, and never leaves its start.
    The latter may come only at the run's end. Not reported: a decay to 0 at the end of training.
    """

    code = "wrong-schedule"
    #: The rate has collapsed if it has been below this share of its peak for half of the run.
    collapse, least_updates = 1e-3, 30
    #: Or if it is below this share, and falls by a fixed factor, which has no end to aim at.
    spent = 9e-6
    #: A schedule has not left its start if it has come less than this share of its way.
    start_share = 0.25
    #: A warm-up of fewer steps than this may be meant in epochs.
    longest_warm_up = 21

    def start(self) -> None:
        self._courses: dict[int, _Course] = {}

    def optimizer_found(self, optimizer: Optimizer) -> None:
        facts, rate = self.facts, _rate_of(optimizer)
        self._courses.pop(id(optimizer), None)
        if len(self._courses) > _MOST_OPTIMIZERS:
            del self._courses[next(iter(self._courses))]
        if rate is None or facts.is_resumed:
            return
        found = facts.schedulers_of(optimizer)
        inner = {id(each) for outer in found for each in vars(outer).get("_schedulers", ())}
        outer = [each for each in found if id(each) not in inner]
        scheduler = outer[0] if len(outer) == 1 else None
        own = vars(scheduler) if scheduler is not None else {}
        settings = {name: each for name, each in own.items() if isinstance(each, int | float)}
        settings["milestone"] = max(own.get("milestones") or [math.inf])
        group = max(optimizer.param_groups, key=lambda each: each["lr"])
        full = group.get("max_lr", group.get("initial_lr", rate))
        self._courses[id(optimizer)] = _Course(
            weakref.ref(scheduler) if scheduler is not None else type(None),
            type(scheduler),
            settings,
            facts.updates,
            facts.epochs,
            rate,
            max(own.get("max_lrs") or [full]),
            facts.line(),
        )

    def step_ended(self, optimizer: Optimizer) -> None:
        if (course := self._courses.get(id(optimizer))) is None:
            return
        rate, updates = _rate_of(optimizer) or 0.0, self.facts.updates - course.first_update
        ticks = getattr(course.scheduler(), "last_epoch", 0) - course.settings.get("last_epoch", 0)
        course.changes += rate != course.rate and updates == course.updates + 1
        course.has_fallen = course.has_fallen or rate < course.rate
        course.rate, course.peak = rate, max(course.peak, rate)
        course.updates, course.ticks = updates, ticks
        if rate > self.collapse * course.peak * 1.001 or not course.peak:
            course.collapsed_at = None
        elif course.collapsed_at is None:
            course.collapsed_at = updates
        if updates >= self.least_updates and (ticks or course.changes):
            if ticks >= updates - 1 or (not ticks and course.changes >= self.least_updates / 2):
                self._judge_fast(course)
            elif 0 < 4 * ticks <= updates:
                self._judge_slow(course, at_end=False)

    def run_ended(self) -> None:
        for course in self._courses.values():
            if 0 < 4 * course.ticks <= course.updates:
                self._judge_slow(course, at_end=True)
            elif course.ticks >= course.updates - 1 >= self.least_updates:
                self._judge_fast(course, at_end=True)

    def _judge_fast(self, course: _Course, at_end: bool = False) -> None:
        settings, length = course.settings, self.facts.epoch_length
        epochs = self.facts.epochs - course.first_epoch
        whole = self.facts.updates - course.first_update if at_end else course.updates
        # With no epochs, a schedule that is over within so few updates was not meant for them.
        if not self.facts.has_epochs:
            length, epochs = self.least_updates, whole // self.least_updates - 2
        has_gone_on, cycle = length >= 8 and epochs >= 2, settings.get("T_max", math.inf)
        is_sized_in_epochs = at_end and self.facts.has_epochs and cycle == epochs != length
        is_spent = course.kind in _GEOMETRIC and course.rate < self.spent * course.peak
        is_spent = is_spent or course.kind is schedulers.ReduceLROnPlateau
        is_spent = is_spent and has_gone_on and self.facts.has_epochs
        if course.collapsed_at is not None and (
            is_spent or course.updates >= 2 * course.collapsed_at
        ):
            seen = (
                f"had fallen from {course.peak:.3g} to almost nothing by step "
                f"{course.collapsed_at + 1}, and is {course.rate:.3g} now"
            )
        elif has_gone_on and settings["milestone"] < length:
            seen = f"passed its last milestone at step {settings['milestone']}"
        elif has_gone_on and (is_sized_in_epochs or length // 2 != cycle < length):
            seen = f"falls to its lowest within {cycle} updates, and rises again, over and over"
        else:
            return
        name = course.kind.__name__ if course.ticks else "schedule"
        self.report(
            f"The learning rate {seen}. The {name} moves on after each update{course.line}. If it "
            "is sized in epochs, step it once an epoch; or else size it in updates."
        )

    def _judge_slow(self, course: _Course, at_end: bool) -> None:
        length, horizon, updates = self.facts.epoch_length, course.horizon, course.updates
        # The latest look at the rate was at most an epoch ago.
        most, whole = updates + updates / course.ticks, self.facts.updates - course.first_update
        is_over = at_end and course.ticks >= 2
        if horizon is not None and course.ticks < self.start_share * horizon:
            is_long = length >= 100 and horizon >= 1000 and not horizon % length
            is_as_long = (is_over and 0.9 * updates <= horizon <= 1.1 * most) or horizon == whole
            is_wrong = (is_long and course.ticks >= 2) or (at_end and is_as_long)
        else:
            implied = course.implied_horizons() if course.kind is schedulers.LambdaLR else []
            is_wrong = at_end and any(abs(each - whole) < 1 for each in implied)
        has_risen = course.rate > course.first_rate and not course.has_fallen
        # A short trial of a long run also ends in its warm-up, but that is some epochs long.
        way = (course.rate - course.first_rate) / ((course.full_rate - course.first_rate) or 1)
        longest = 15 if course.kind in _BY_STEP else self.longest_warm_up
        is_warming = has_risen and 0 < way < 0.5 and course.ticks / way >= longest
        if is_wrong or (is_over and is_warming and (horizon is None or horizon >= updates / 20)):
            self.report(
                f"The {course.kind.__name__} was stepped {course.ticks} times in {updates} updates"
                f"{course.line}, so it has hardly left its start, and the learning rate is "
                f"{course.rate:.3g}. It is sized in updates: call scheduler.step() after each "
                "optimizer.step()."
            )


@dataclass
class _Watched:
    values: list[float] = field(default_factory=list)
    #: Beside each, the mean losses since the one before: of training, and of each evaluation.
    losses: list[dict[object, float]] = field(default_factory=list)


class WrongPlateau(Rule):
    """A `ReduceLROnPlateau` has taken three values in a row for worse than its first, while the
    losses fell: an accuracy in mode "min", or a loss in mode "max". Not reported: a held-out loss
    that rises.
    """

    code = "wrong-schedule"
    values, most_values = 4, 8

    def start(self) -> None:
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._sums: dict[object, list[float]] = {}
        self._is_wanted = False

    def optimizer_found(self, optimizer: Optimizer) -> None:
        found = self.facts.schedulers_of(optimizer)
        self._is_wanted |= any(isinstance(each, schedulers.ReduceLROnPlateau) for each in found)

    def backward_started(self, backward: BackwardPass) -> None:
        if self._is_wanted and backward.loss is not None and backward.loss.value is not None:
            self.read([backward.loss.value], partial(self._add, "training"))

    def loss_called(self, loss: SeenLoss) -> None:
        if self._is_wanted and loss.inference is not None and not loss.result.requires_grad:
            pass_ = loss.inference.pass_
            key = loss.call.rows if pass_ is None else pass_.source
            self.read([loss.result.mean()], partial(self._add, key))

    def _add(self, key: object, value: float) -> None:
        sums = self._sums.setdefault(key, [0.0, 0])
        sums[:] = sums[0] + value, sums[1] + 1

    def plateau_stepped(self, event: PlateauStepped) -> None:
        where = self.facts.step, self.facts.line()
        self.read([], partial(self._judge, event.scheduler(), event.value, *where))

    def _judge(self, scheduler: Any, value: float, step: int, line: str) -> None:
        watched = self._watched.setdefault(scheduler, _Watched())
        sums, self._sums = self._sums, {}
        if len(watched.values) == self.most_values:
            self._is_wanted = False
            return
        watched.values.append(value)
        watched.losses.append({key: total / count for key, (total, count) in sums.items()})
        (first, *later), (early, *_, late) = watched.values, watched.losses * 2
        sign, keys = 1 if scheduler.mode == "min" else -1, early.keys() & late.keys()
        worse = [sign * (each - first) > 0 for each in later]
        if len(watched.values) < self.values or not all(worse[-3:]):
            return
        if not keys or any(late[key] > 0.9 * early[key] for key in keys):
            return
        if sign < 0:
            is_wrong = 0 <= value < 0.9 * first
        else:
            # With no evaluation's loss to go by, this may be one, computed by hand.
            is_score = 0.3 <= value <= 1 or 30 <= value <= 100 or value < 0
            is_wrong = is_score and (len(keys) > 1 or self.facts.classifies)
        if is_wrong:
            self.report(
                f'ReduceLROnPlateau is in mode "{scheduler.mode}", and the value that it is given'
                f"{line} has {'risen' if sign > 0 else 'fallen'} from {first:.3g} to {value:.3g} "
                "as the model learned. So it takes progress for a plateau, and cuts the rate. Set "
                f'mode="{"max" if sign > 0 else "min"}".',
                step,
            )
