"""The base class of everything that watches a loop."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch

from ..packing import pack, unpack
from ..problems import check_flags
from ..signatures import init_parameters
from .host import Host, HostAttribute, link_of
from .schedule import (
    FREQUENCIES,
    TWIN_NAMES,
    UNITS,
    Schedule,
    checked_choice,
    checked_period,
    checked_priority,
)
from .view import Measurement

Context = Mapping[str, Any]

# The base class keeps its own attributes under names that no subclass would choose.
_DECLARED, _TRAITS, _SCHEDULE = "_Observer__declared", "_Observer__traits", "_Observer__schedule"


class Traits(NamedTuple):
    """What a subclass of `Observer` may declare as keywords of its `class` statement."""

    #: Arguments of `every` that hold until the user calls `every`.
    every: Mapping[str, float] = {}
    #: If true, a call of `every` replaces only the defaults of the units that it names.
    keep_defaults: bool = False
    #: If true, `value` is too much work to call for a progress bar.
    slow: bool = False
    #: If true, it holds files or a terminal, so a copy of its started list is inert.
    holds_resources: bool = False
    #: Attributes that ranks compare at the start, since a difference would put them out of step.
    same_on_ranks: tuple[str, ...] = ()


def _check_traits(owner: str, traits: Traits) -> None:
    if not isinstance(traits.every, Mapping):
        raise TypeError(f"{owner}: every needs a unit, as in every={{'batch': {traits.every!r}}}.")
    for unit, period in traits.every.items():
        checked_period(owner, checked_choice(owner, "a unit of every", unit, UNITS), period)
    flags = ("keep_defaults", "slow", "holds_resources")
    check_flags(owner, **{name: getattr(traits, name) for name in flags})
    if isinstance(traits.same_on_ranks, str):
        raise TypeError(f"{owner}: same_on_ranks lists names, as ({traits.same_on_ranks!r},).")


class Observer:
    """Override the hooks that you need, keep what must survive a resume in `self.state`, and
    give results in `value()`. A list calls the hooks as this loop would:

        on_start_train()                          # or on_resume_train()
        for epoch in ...:
            on_start_epoch()
            for batch in ...:
                on_start_batch(); on_new_batch(); on_end_batch()
            on_new_epoch(); on_end_epoch()
        on_end_train()

    The hooks of a unit run only if its frequency is above 0. From `append` on,
    `self.observers` is the list, and `self.observers.run` is a view of its run.

    A subclass may be a dataclass, and need not call `super().__init__()`. An argument that is left
    out is taken from the class's attribute of that name. `append` refuses a hook with a wrong
    signature. An exception in a hook reaches the loop, with a note that names the observer.

    `self.state` may hold what `torch.load(weights_only=True)` accepts, arrays, and objects with
    `state_dict` and `load_state_dict`. Each rank has its own. A new trial, and each pass of a
    `Validation`, puts it back as it was at `append`; other attributes stay.

    The class takes these keywords:

    - `every={...}`: its default schedule.
    - `keep_defaults=True`: a call of `every` replaces only the units that it names.
    - `slow=True`: `value()` is too much work for a progress bar.
    - `same_on_ranks=(...)`: attributes that all ranks compare at the start.
    - `holds_resources=True`: it has open files or locks, so a copied or pickled list keeps its
      values and no observers.

    The named priorities are HIGHEST 200, VERY_HIGH 150, HIGH 50, ABOVE_NORMAL 25, NORMAL 0,
    BELOW_NORMAL -25, LOW -50, VERY_LOW -250 and LOWEST -400. Ties keep their order.

    Args:
        frequency_new_epoch: The epoch hooks run at epochs whose number is a multiple of this.
        frequency_new_batch: The same for batches.
        frequency_new_trial: The same for trials.
        priority: A number, or a name such as "HIGH". Higher priorities run first.
        frequency_epoch: Another name for `frequency_new_epoch`.
        frequency_batch: Another name for `frequency_new_batch`.
        frequency_trial: Another name for `frequency_new_trial`.

    Example:
        class Greeter(oo.Observer, every={"epoch": 1}):
            def on_end_epoch(self, task, epoch, context):
                print("finished epoch", epoch)
    """

    frequency_new_epoch: int = 0
    frequency_new_batch: int = 0
    frequency_new_trial: int = 0
    frequency_epoch: int = 0
    frequency_batch: int = 0
    frequency_trial: int = 0
    priority: Any = 0

    state: SimpleNamespace
    observers: Host = HostAttribute()  # type: ignore[assignment]

    __traits = Traits()

    def __init_subclass__(cls, **options: Any) -> None:
        declared = {name: options.pop(name) for name in Traits._fields if name in options}
        super().__init_subclass__(**options)
        _check_traits(cls.__name__, Traits(**declared))
        own = dict(vars(cls))
        setattr(cls, _DECLARED, own.get(_DECLARED, {}) | declared)
        layers = [vars(base).get(_DECLARED, {}) for base in reversed(cls.__mro__)]
        cls.__traits = Traits(**{name: v for layer in layers for name, v in layer.items()})
        if "every" in declared:
            own = {name: declared["every"].get(u, 0) for u, name in FREQUENCIES.items()} | own
        for name, twin in TWIN_NAMES.items():
            if name in own and (twin not in own or name in vars(cls)):
                setattr(cls, name, own[name])
                setattr(cls, twin, own[name])

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here and not in __init__, which dataclasses and forgetful subclasses never call.
        self = super().__new__(cls)
        triggers = {u: n for u, n in cls.__traits.every.items() if u not in FREQUENCIES}
        object.__setattr__(self, "state", SimpleNamespace())
        object.__setattr__(self, _SCHEDULE, Schedule(triggers))
        return self

    def __init__(
        self,
        frequency_new_epoch: int | None = None,
        frequency_new_batch: int | None = None,
        frequency_new_trial: int | None = None,
        priority: int | str | None = None,
        *,
        frequency_epoch: int | None = None,
        frequency_batch: int | None = None,
        frequency_trial: int | None = None,
    ) -> None:
        """What is left out keeps the class's value, which is 0 unless a subclass sets it."""
        given = {
            "frequency_new_epoch": frequency_new_epoch,
            "frequency_new_batch": frequency_new_batch,
            "frequency_new_trial": frequency_new_trial,
            "frequency_epoch": frequency_epoch,
            "frequency_batch": frequency_batch,
            "frequency_trial": frequency_trial,
            "priority": priority,
        }
        for name, value in given.items():
            if value is not None:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _PLANNED:
            return object.__setattr__(self, name, value)
        if name == "priority":
            value = checked_priority(type(self).__name__, value)
        elif name in TWIN_NAMES:
            unit = name.rpartition("_")[2]
            value = checked_period(type(self).__name__, unit, value)
            object.__setattr__(self, TWIN_NAMES[name], value)
            if unit == "batch" and value:
                setattr(self, _SCHEDULE, schedule_of(self)._replace(throttled=True))
        object.__setattr__(self, name, value)
        if (link := link_of(self)) is not None:
            link.host().replan()

    def every(
        self,
        *args: Any,
        epoch: int | None = None,
        batch: int | None = None,
        trial: int | None = None,
        global_step: int | None = None,
        samples: int | None = None,
        tokens: int | None = None,
        seconds: float | None = None,
        budget: float | None = None,
    ) -> Self:
        """Sets the schedule, in place of the class's default, and returns the observer.

        Later calls add to it, also after `append`. Metrics, `Logger` and `Callback` keep their
        default for each unit that is not named, and a metric with a schedule of batches sees only
        those. Units that are due together make one call. Counts run across epochs and resumes. A
        budget takes the last call as its estimate of the cost, so the first call comes at once.

        Args:
            args: None are allowed, since a number alone does not say what it counts.
            epoch: It is due at epochs whose number is a multiple of this. 0 means never.
            batch: The same for the batches of an epoch.
            trial: The same for trials.
            global_step: It is due each time that this many more updates are done.
            samples: The same for samples.
            tokens: The same for tokens.
            seconds: The same for seconds of running.
            budget: It is due as often as keeps it within this share of the wall time.
        """
        owner, traits = type(self).__name__, self.__traits
        if args:
            raise TypeError(f"{owner}.every() needs a unit, as in every(batch={args[0]!r}).")
        given = {"epoch": epoch, "batch": batch, "trial": trial, "global_step": global_step}
        given |= {"samples": samples, "tokens": tokens}
        periods = {
            unit: checked_period(owner, unit, period)
            for unit, period in {**given, "seconds": seconds, "budget": budget}.items()
            if period is not None
        }
        triggers = {unit: period for unit, period in periods.items() if unit not in FREQUENCIES}
        paces_batches = bool(triggers) or "batch" in periods
        for unit, default in traits.every.items():
            name = FREQUENCIES.get(unit)
            if name is None or name in vars(self) or getattr(self, name) != default:
                continue  # No frequency, or one that the user set.
            if unit == "trial":
                continue
            if (unit == "batch" and paces_batches) if traits.keep_defaults else periods:
                setattr(self, name, 0)
        for unit in periods.keys() & FREQUENCIES:
            setattr(self, FREQUENCIES[unit], periods[unit])
        if periods:
            before = schedule_of(self)
            chosen = {**(before.triggers if before.chosen else {}), **triggers}
            chosen = {unit: period for unit, period in chosen.items() if period}
            setattr(self, _SCHEDULE, Schedule(chosen, before.throttled or bool(chosen), True))
        return self

    def value(self) -> dict[str, Any]:
        """Plain Python values by name. It changes nothing, and omits what has no data yet."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """A copy of `state`, in tensors and plain types."""
        return {
            name: pack(
                value.state_dict() if hasattr(value, "load_state_dict") else value,
                f"{type(self).__name__}.state.{name}",
            )
            for name, value in vars(self.state).items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Updates `state` from `state_dict`. Fields that it lacks keep their values."""
        for name, saved in unpack(dict(state_dict)).items():
            current: Any = getattr(self.state, name, None)
            if hasattr(current, "load_state_dict"):
                current.load_state_dict(saved)
                continue
            if isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
                saved = saved if current.is_cpu else saved.to(current.device)
            elif isinstance(current, defaultdict):
                saved = defaultdict(current.default_factory, saved)
            setattr(self.state, name, saved)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Builds one from `config`: its arguments by name, and maybe `every` and `priority`."""
        options = dict(config)
        options.pop("type", None)
        every, priority = options.pop("every", None), options.pop("priority", None)
        # What a class takes as `*metrics` comes as a list, after the arguments before it.
        parameters = init_parameters(cls).values()
        starred = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        before = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and starred in options]
        args = [options.pop(name) for name in before if name in options]
        observer = cls(*args, *options.pop(starred, ()), **options)
        if priority is not None:
            observer.priority = priority
        return observer.every(**every) if every else observer

    @classmethod
    def name(cls) -> str:
        """What messages call this kind of observer."""
        return cls.__name__

    # The loop's events. Each gets the list's `task` first.

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        """A fresh run of `task` starts, after `step` updates."""

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        """A restored run of `task` goes on, with the epoch numbered `start_epoch` (from 1)."""

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        """The run of `task` is over or was stopped, after `step` updates."""

    def on_start_batch(self, task: Any, step: int, input: Any = None) -> None:
        """`task` gets batch number `step`, which is `input`.

        This comes before the work if the loop tells of the batch then, and otherwise after.
        """

    def on_new_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        """`task` gets batch number `step`, which is `input`. Prefer `on_end_batch`.

        This comes before the work, with no `context`, or after it, as the loop chooses.
        """

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        """`task` has had batch number `step`. Keep neither its `input` nor its `context`."""

    def on_start_epoch(self, task: Any, epoch: int) -> None:
        """`task` begins this `epoch`. If the loop does not say so, this comes at its end."""

    def on_new_epoch(self, task: Any, epoch: int, context: Any) -> None:
        """`task` begins this `epoch`; or has had it, with a `context`. Prefer `on_end_epoch`."""

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        """`task` has had the batches of this `epoch`. `context` is what the loop passed."""

    def on_new_trial(self, task: Any, step: int, parameters: Any, uid: Any) -> None:
        """Trial number `step` of `task`, named `uid` and with these `parameters`, is told of.

        This comes before or after its training, as the loop chooses.
        """

    def on_end_trial(self, task: Any, step: int, parameters: Any, uid: Any) -> None:
        """Trial number `step` of `task`, named `uid` and with these `parameters`, is over."""

    # The list's own events, which no frequency throttles.

    def on_join_list(self, task: Any) -> Observer | None:
        """It is being appended to the list of `task`, and may raise to refuse.

        An observer that serves several lists returns another, to get this one's events.
        """
        return None

    def on_prepare_run(self, task: Any, may_restore: bool) -> None:
        """`task` is about to start or resume. If `may_restore`, a checkpoint may be loaded."""

    def on_enter_loop(self, task: Any) -> None:
        """`task` has started or resumed, or a loop that was left goes on."""

    def on_leave_loop(self, task: Any) -> None:
        """The run of `task` is over, or left its wrappers: let go of terminal, locks, signals.

        It may come twice in a row, or with no `on_enter_loop` before it.
        """

    def on_close_run(self, task: Any, status: str) -> None:
        """Nothing more of `task` will be trained or saved, and the run has this `status`.

        Under `with obs:` this is sent after an exception too.
        """

    def on_measurement(self, task: Any, measurement: Measurement) -> None:
        """`task` was validated, or values were published. They are in `measurement`."""

    def on_safe_point(self, task: Any, resumable: bool) -> None:
        """An event and all that follows from it are over. Ask for it with `request_safe_point`.

        If `resumable`, a run could go on exactly from the state that `task` and the list have.
        """

    def on_start_pass(self, task: Any) -> None:
        """The batches of `task` begin now. What the loop did since the last one was no step."""

    def on_loader_restored(self, task: Any, restored: list[Any]) -> None:
        """`task` resumes in mid-epoch, and the loader and samplers in `restored` are in place."""

    def on_values_merged(self, task: Any) -> None:
        """All values of `task` are on the host, and merged across ranks."""

    def on_device_wait(self, task: Any, seconds: float) -> None:
        """The host waited so many `seconds` for the device to finish the steps of `task`."""

    def on_side_work(self, task: Any, label: str, done: int, total: int | None) -> None:
        """The work named `label`, which does not train `task`, has `done` of `total` batches."""

    def on_annotate_run(self, task: Any, name: str, value: Any) -> None:
        """An observer has posted the fact `name` about the run of `task`, with this `value`."""

    # What the list asks, beside `value`.

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        """Like `value`, over the batches of `task` since `reader` last asked, if it can."""
        return self.value()

    def on_plan_series(self, task: Any) -> int:
        """How many of the next batches of `task` one call of `on_end_batch` may stand for.

        Beside a `Loss`, `batches()` may then join quick, small CPU batches into one, which has the
        last one's `step` and no `input`. Its `context` has their `batch_size`, their mean `loss`,
        and any `predictions` and `targets`. The list sends it before it reads any value; where an
        observer that is no `MergeableMetric` is read directly, call `wait_for_device()` first.
        A subclass that does not define this hook itself gets each batch.
        """
        return 1

    def modes(self) -> dict[str, str]:
        """For each value that has a better direction: `"min"` or `"max"`."""
        return {}


_PLANNED = frozenset({*TWIN_NAMES, "priority", _SCHEDULE})

Metric = Observer


class Callback(Observer, every={"epoch": 1, "batch": 1, "trial": 1}, keep_defaults=True):
    """An observer made of plain functions, which are called each time unless it is throttled.

    Args:
        hooks: Functions by the name of their hook, which take that hook's arguments. Other
            keywords are those of `Observer`.

    Example:
        oo.Callback(on_end_epoch=lambda task, epoch, context: print(epoch)).every(epoch=5)
    """

    def __init__(self, **hooks: Callable[..., object] | int | str) -> None:
        options: dict[str, Any] = {n: hooks.pop(n) for n in list(hooks) if not n.startswith("on_")}
        super().__init__(**options)
        for name, function in hooks.items():
            if not callable(function):
                raise TypeError(f"Callback: {name} must be a function, not {function!r}.")
            setattr(self, name, function)


def schedule_of(observer: Observer) -> Schedule:
    """The triggers of `observer`, and whether the user has throttled it."""
    schedule: Schedule = observer._Observer__schedule  # type: ignore[attr-defined]
    return schedule


def traits_of(observer: Observer) -> Traits:
    traits: Traits = getattr(observer, _TRAITS)
    return traits


def modes_of(observer: Observer) -> dict[str, str]:
    """Its `modes()`, unless it uses that name for something else."""
    return observer.modes() if callable(observer.modes) else {}


def name_of(observer: Observer) -> str:
    """Its `name()`, unless it uses that name for something else."""
    name = type(observer).name
    return name() if inspect.ismethod(name) else type(observer).__name__
