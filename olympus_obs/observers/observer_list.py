"""The list that a loop talks to. Each method passes its work on to the bus."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, overload

from torch.optim import Optimizer

from ..data import randomness
from ..data.loaders import check_loader
from ..data.position import LoaderPosition
from ..masking import masked
from ..problems import check_flags, say
from ..ranks import Ranks
from ..runs.info import jsonable
from ..views.tables import costs_table
from .batch import Batch
from .body import Body
from .building import build_list
from .clock import Clock
from .dispatcher import Dispatcher, should_run
from .exchange import Exchange
from .holding import Holder
from .host import Link
from .iteration import Range
from .lifecycle import Lifecycle
from .loop import Loop
from .machine import EPOCH, RunState, Stop
from .measurements import Measurements
from .members import Member, Members, check_observer
from .observer import Context, Observer
from .report import html_report, text_report
from .saving import Saving
from .schedule import checked_choice, checked_count, checked_number
from .stopwatch import Stopwatch
from .triggers import Triggers
from .values import Values
from .view import RunView
from .wrappers import Wrappers, warn_of_mid_epoch

T = TypeVar("T")

_TOTALS = ("max_epochs", "max_steps", "epoch_length", "has_epochs")


class ObserverList:
    """Sends a loop's events to observers, and gathers their values and state.

    `obs[key]`, `len` and iteration give the observers, in the order of their calls. `clock` has
    `epoch` (finished ones), `current_epoch`, `batch` (finished in this epoch), `global_step`,
    `samples`, `tokens` and `seconds`. `run` is a `RunView`, and `ranks` has `rank`, `size` and
    `gather`. `with obs:` ends the run on the way out; after an exception it closes the files and
    saves no checkpoint.

    An event that the loop leaves out, even `start_train()`, is sent for it. A batch's start and new
    hooks come before its work only if the loop tells of it then: `batches()` and `steps()` send the
    start, and `new_batch(step)` before `end_batch` sends both.

    On several ranks, `value()` covers all ranks up to the last merge, and this rank since. If the
    ranks' lists differ, or they meet at different points of the loop, all raise.

    Args:
        observers: The observers. `append` adds more.
        task: Anything, usually the model. Every hook gets it as its first argument.
        name: A prefix for the names of all values.
        distributed: True or a process group, to merge values across ranks. False keeps the
            list to its own rank, without the warning that None gives under a process group.
        sync_every: Ranks tell each other of stops and published values every so many updates.
        timer: A function that gives the time in seconds.
        parameters: The run's settings, for its log. The list keeps no secret among them.

    Example:
        obs = oo.ObserverList(oo.Loss(), oo.Progress(), task=model)
        for epoch in obs.epochs(3):
            for x, y in obs.batches(loader):
                obs.record(loss=train_step(x, y))
        obs.report()
    """

    should_run = staticmethod(should_run)

    def __init__(
        self,
        *observers: Observer,
        task: Any = None,
        name: str | None = None,
        distributed: Any = None,
        sync_every: int = 10,
        timer: Callable[[], float] = time.perf_counter,
        parameters: Any = None,
    ) -> None:
        if not callable(timer):
            raise TypeError(f"ObserverList: timer must be a function, not {timer!r}.")
        sync_every = checked_count("ObserverList", "sync_every", sync_every)
        self.name, self.parameters = name, parameters
        self.clock = clock = Clock(timer)
        self.ranks = ranks = Ranks(distributed)
        # What the run remembers.
        self._state = state = RunState(clock)
        self._measurements = measurements = Measurements(clock, name)
        self._watch = watch = Stopwatch(clock)
        self._position = position = LoaderPosition()
        self.run = view = RunView(
            state, measurements, watch, ranks, Batch(clock), position.generators
        )
        # The bus.
        self._members = members = Members()
        self._dispatcher = dispatcher = Dispatcher(members, watch, view.batch, task)
        self._values = values = Values(dispatcher, measurements)
        triggers = Triggers(members, clock)
        exchange = Exchange(ranks, state, measurements, members, triggers, sync_every)
        self._lifecycle = life = Lifecycle(state, view, measurements, dispatcher, values, exchange)
        parts: dict[str, Any] = {"results": measurements, "triggers": triggers, "stopwatch": watch}
        self._saving = Saving(state, members, ranks, position, parts)
        resets = [state.reset, *(part.reset for part in self._saving.parts.values())]
        self._loop = loop = Loop(life, triggers, resets)
        # The wrappers.
        self._body = Body(loop)
        self._wrappers = Wrappers(loop, self._body, Holder(loop, triggers), position)
        self._link: Link | None = Link(self)
        for observer in observers:
            self.append(observer)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """An observer that outlives its list still has it, to answer `value()` and the like."""
        link, self._link = getattr(self, "_link", None), None
        if link is not None and not is_exiting():
            link.strengthen(self)
            if self._state.phase != "new":  # Or else the list would keep all of them alive.
                self._loop.drop_observers()

    def __getstate__(self) -> dict[str, Any]:
        """A model may hold its list, and be copied or pickled with it. The copy must not write
        to this run's files, so once those are open it gets the values and no observers.
        """
        self._dispatcher.send_held()
        has_run = self._state.phase != "new" or self._state.trials
        if not has_run or not any(member.traits.holds_resources for member in self._members):
            return vars(self)
        options = {"task": self.task, "name": self.name, "parameters": self.parameters}
        return {"inert": (options, self.read_values(quick=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "inert" not in state:
            return vars(self).update(state)
        options, values = state["inert"]
        ObserverList.__init__(self, **options, distributed=False)
        self._measurements.publish(values, shared=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **objects: Any) -> Self:
        """Builds a list from `config`, as in `{"observers": [{"type": "Loss"}]}`.

        `objects` are what no file can hold, such as the optimizer. See `load_config`.

        Each goes to every entry whose class has that argument and which does not set it, or to one
        that asks with `{"object": NAME}`. `name`, `distributed`, `sync_every` and `timer` go to the
        list alone, and `parameters` are merged over the configuration. A class's own `from_config`
        gets its entry with the nested entries built.
        """
        built: Self = build_list(cls, config, objects)
        return built

    # The observers

    def append(self, m: Observer, key: str | None = None) -> None:
        """Adds the observer `m` under `key`, which defaults to the name of its class.

        A repeated class gets `Loss_2` and so on, and a repeated explicit key raises.
        """
        check_observer(m)
        self._dispatcher.send_held()
        key = self._members.free_key(m, key)
        link = self._link or Link(self)
        link.attach(m)
        if (receiver := m.on_join_list(self.task) or m) is not m:
            link.detach(m)  # It may outlive this list, and must not keep its model alive.
            link.attach(receiver)
        self._members.add(Member(key, m, receiver))
        self.replan()

    def get(self, key: str | int, default: Any = None) -> Any:
        """The observer with that `key` or index, or else `default`."""
        try:
            return self[key]
        except LookupError:
            return default

    def __getitem__(self, key: str | int) -> Any:
        if not isinstance(key, str):
            return list(self)[key]
        if key not in self._members.by_key:
            raise KeyError(
                f"No observer has the key {key!r}. Keys: {', '.join(self._members.by_key)}."
            )
        return self._members.by_key[key].given

    def __contains__(self, item: object) -> bool:
        return any(
            item is m.given or (isinstance(item, str) and item == m.key) for m in self._members
        )

    def __iter__(self) -> Iterator[Observer]:
        return (member.given for member in self._members)

    def __len__(self) -> int:
        return len(self._members.by_key)

    def __repr__(self) -> str:
        named = ((key, type(member.given).__name__) for key, member in self._members.by_key.items())
        observers = [kind if key.startswith(kind) else f"{key}={kind}" for key, kind in named]
        clock, name = self.clock, f" {self.name!r}" if self.name else ""
        position = f"epoch {clock.current_epoch}, " if clock.current_epoch else ""
        status = f"{self.run.status}, {position}step {clock.global_step}"
        return f"<{type(self).__name__}{name} [{', '.join(observers)}]: {status}>"

    @property
    def parameters(self) -> Any:
        """The run's settings, with their secrets masked."""
        return _without_secrets(self._parameters)  # The user may have added one since.

    @parameters.setter
    def parameters(self, parameters: Any) -> None:
        self._parameters = _without_secrets(parameters)

    @property
    def task(self) -> Any:
        """What every hook gets as its first argument."""
        return self._dispatcher.task

    @task.setter
    def task(self, task: Any) -> None:
        self._dispatcher.task = task

    # Events

    def start_train(self) -> None:
        """Starts a fresh run, or goes on from state that was just loaded.

        It refuses a folder that has checkpoints: use `start_or_resume` or the wrappers there.
        """
        if self._state.phase == "closed":
            self._loop.reset()
            self.clock.set_totals(has_epochs=True)
        self._loop.begin()

    def resume_train(self, start_epoch: int) -> None:
        """Goes on from state that was just loaded, with the epoch `start_epoch` (from 1)."""
        self._loop.begin(start_epoch=start_epoch)

    def start_or_resume(self) -> Clock:
        """Restores the newest checkpoint if there is one. The loop goes on from the clock."""
        self._loop.begin(may_restore=True)
        clock = self.clock
        in_mid_epoch = clock.batch and clock.has_epochs and not self.should_stop
        if in_mid_epoch and not self._position.resumes_in(clock.epoch):
            warn_of_mid_epoch(clock.batch)
        return clock

    def end_train(self) -> None:
        """Ends the run. The wrappers and `with` do this themselves."""
        self._loop.end_train()

    def new_batch(self, step: int, input: Any = None, context: Context | None = None) -> None:
        """Tells of batch number `step` and its `input` before the work; with a `context`, after."""
        self._loop.new_batch(step, input, context)

    def end_batch(self, step: int, input: Any = None, context: Context | None = None) -> None:
        """Tells that batch number `step` is over, with its `input` and its results in `context`."""
        self._loop.end_batch(step, input, context)

    def new_epoch(self, epoch: int, context: Context | None = None) -> None:
        """Opens the epoch numbered `epoch`; or with a `context` or after its batches, closes it."""
        self._loop.new_epoch(epoch, context)

    def end_epoch(self, epoch: int, context: Context | None = None) -> None:
        """Tells that the epoch numbered `epoch` is over. Its hooks get `context`."""
        if self._state.halted and self._state.body == EPOCH:
            self.end_train()  # The epoch stays open, but the body may go on to read a validation.
        else:
            self._loop.end_epoch(epoch, context)

    def new_trial(self, parameters: Any, uid: Any) -> None:
        """Begins the trial `uid`, with these `parameters`, and resets the observers for it.

        Any text will do as a uid. A resume finds the trial by it, so it has to be the same in every
        process, which the text of a set is not. With other parameters, that trial starts afresh.
        One list can serve trial after trial, unless an observer holds one trial's model, as a
        `Checkpointer` does. With no `Logger` or `Checkpointer`, it may also be called after
        training, to label that run.
        """
        self._loop.new_trial(_without_secrets(parameters), uid)

    def end_trial(self) -> None:
        """Ends the trial, and its run if that is still going."""
        self._loop.end_trial()

    def broadcast_event(
        self, event_name: str, task: Any, step: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Calls `on_<event_name>(task, step, *args, **kwargs)` where it is defined and due."""
        due = self._dispatcher.due(event_name, step)
        calls = [(partial(hook, **kwargs), member, event) for hook, member, event in due]
        self._dispatcher.run(list(calls), (task, step, *args))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self._lifecycle.raise_deferred()
        if error is not None and self._state.phase != "closed":
            self._lifecycle.close("failed" if isinstance(error, Exception) else "stopped")
        elif self._state.running:
            self.end_train()
        elif error is None:
            self._lifecycle.end_trial()

    # The wrappers

    def epochs(self, n: int) -> Iterator[int]:
        """Epochs 1 to `n`, without those that a checkpoint has done.

        A `break` after an epoch's batches ends that epoch, with its validation, row and
        checkpoint. An earlier `break`, or an exception, leaves it open for a resume. The run stays
        open until `end_train()` or the end of `with`.
        """
        return Range(partial(self._wrappers.epochs, self, checked_count("epochs()", "n", n, 0)))

    def batches(self, loader: Iterable[T], *, limit: int | None = None) -> Iterator[T]:
        """The batches of `loader`, from where a checkpoint left them, up to `limit` in all.

        Outside `epochs()`, each call is an epoch. After a resume in mid-epoch, an `enumerate`
        directly around it goes on from the count that it had.

        Before each pass it calls `set_epoch` of the sampler, from 1, and of the dataset, from 0,
        unless your code or the loader does. `batches(tqdm(loader))` hides them, so write
        `tqdm(obs.batches(loader))`. If a variable holds the result, `del` it after a `break`.
        """
        check_loader("batches()", loader)
        limit = None if limit is None else checked_count("batches()", "limit", limit, 0)
        return self._wrappers.batches(self, loader, limit)

    @overload
    def steps(self, n: int) -> Iterator[int]: ...
    @overload
    def steps(self, n: int, loader: Iterable[T]) -> Iterator[tuple[int, T]]: ...
    @overload
    def steps(
        self, n: int, loader: Iterable[T], *, accumulate: int
    ) -> Iterator[tuple[int, list[T]]]: ...
    def steps(
        self, n: int, loader: Iterable[T] | None = None, *, accumulate: int | None = None
    ) -> Iterator[Any]:
        """Updates 1 to `n`, for a loop with no epochs.

        With a `loader` it gives `(step, batch)`, and goes round the loader as often as it takes.
        With `accumulate` too, it gives a list of that many batches in place of one. `epochs()` may
        follow on the same list, as after a warm-up: its epochs are whole, and the updates go on.
        """
        n = checked_count("steps()", "n", n, 0)
        if loader is not None:
            check_loader("steps()", loader)
        if accumulate is not None:
            accumulate = checked_count("steps()", "accumulate", accumulate)
            if loader is None:
                raise TypeError("steps(): accumulate needs a loader to take its batches from.")
        return Range(partial(self._wrappers.steps, self, n, loader, accumulate))

    def record(self, /, **context: Any) -> None:
        """Adds to the `context` of the batch under way, which is sent when its body is over.

        A scalar counts as it is now, and a larger tensor as it is then. A key may come once for a
        batch. `update=False` closes a micro-batch, so give `targets` with each that is cut from a
        larger batch. Once a loop has said so, a batch that records no `update` is a micro-batch
        too if no optimizer of `watch_objects` has stepped in it.
        """
        self._body.record(context)

    # Stopping

    def request_stop(
        self, reason: str, *, status: str = "stopped", error: BaseException | None = None
    ) -> None:
        """Ends the run after the current event, for this `reason` and with this `status`.

        `error` is raised in the loop once the run has ended cleanly.
        """
        if not isinstance(error, BaseException | None):
            raise TypeError(f"request_stop(): error must be an exception object, not {error!r}.")
        self._lifecycle.request_stop(Stop(masked(str(reason)), str(status), error))

    @property
    def should_stop(self) -> bool:
        """Whether a loop without wrappers should end now."""
        return self._state.should_stop

    @property
    def stop_reason(self) -> str | None:
        """Why the run was stopped, if it was."""
        stop = self._state.stop_agreed
        return stop and stop.reason

    # Values

    def publish(self, /, **values: Any) -> None:
        """Takes `values` that the loop measured itself. They count as a validation's do."""
        if not self._state.replaying:
            self._values.publish(values, self.run.shared)
            self._loop.settle_soon()

    def sync(self, point: str = "sync()") -> None:
        """Merges the ranks' values. Every rank must call it; `point` names the place in errors."""
        self._lifecycle.merge(point, read=True)
        self._dispatcher.send("values_merged")
        if self._state.unsettled:
            self._loop.settle_soon()

    def value(self) -> dict[str, Any]:
        """All values by name, as plain Python values."""
        return self._values.read()

    def report(
        self, pprint: bool = True, print_fun: Callable[[str], object] = print
    ) -> dict[str, Any]:
        """Returns `value()`. If `pprint` is true, rank 0 also hands the report to `print_fun`."""
        check_flags("report()", pprint=pprint)
        self._lifecycle.raise_deferred()
        if pprint and self.ranks.rank == 0:
            _print_with(print_fun, text_report(self))
        return self.value()

    def _repr_html_(self) -> str:
        return html_report(self)

    def costs(self) -> dict[str, dict[str, float]]:
        """`seconds` and `calls` for each observer's key."""
        self._dispatcher.send_held()
        return self._members.state_dict()

    def report_costs(
        self, pprint: bool = True, print_fun: Callable[[str], object] = print
    ) -> dict[str, dict[str, float]]:
        """Returns `costs()`. If `pprint` is true, `print_fun` gets where the wall time went."""
        check_flags("report_costs()", pprint=pprint)
        if pprint and self.ranks.rank == 0:
            data = self._watch.data if self._watch.shows_data else None
            _print_with(print_fun, costs_table(self.costs(), self.clock.seconds, data))
        return self.costs()

    # State

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """A copy in tensors and plain types, whatever `keep_vars` says.

        It is added to `destination` if there is one, with `prefix` before each key.

        What belongs to one rank is under keys such as "rank1". On one process,
        `torch.distributed.checkpoint` loads only the keys and shapes that a fresh list has, so an
        observer's dict or tensor that grows has to be inside a tuple.
        """
        self.wait_for_device(read=True)
        destination = {} if destination is None else destination
        state = self._saving.state_dict(self._watch.began)
        destination.update({prefix + key: entry for key, entry in state.items()})
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> dict[str, list[str]]:
        """Loads all of `state_dict` or nothing. Returns the `missing` and `unexpected` keys.

        If there are any and `strict` is true, it raises.
        """
        check_flags("load_state_dict()", strict=strict)
        self._dispatcher.send_held()
        differences = self._saving.load_state_dict(state_dict, strict)
        self._loop.forget_open_batch()
        return differences

    # For observers and integrations

    def read_values(self, reader: str | None = None, *, quick: bool = False) -> dict[str, Any]:
        """Like `value`. A named `reader` gets the means over the batches since it last asked.

        `quick` leaves out the observers that are declared `slow`.
        """
        return self._values.read(reader, quick)

    def value_modes(self, *, chosen: bool = False) -> dict[str, str]:
        """Which values are better at "min" or "max". `chosen` adds the modes given to decisions."""
        return self._values.modes(chosen)

    def announce(self, values: Mapping[str, Any]) -> None:
        """Says, on all ranks at once, that these of an observer's `values` are newly measured."""
        self._measurements.announce(self._values.labelled(values))
        self._loop.settle_soon()

    def annotate(self, **facts: Any) -> None:
        """Posts `facts` about the run, for the observers that show or store them.

        A fact replaces the last of its name, except that `findings` add up. They are dicts of
        `code`, `message` and `global_step`, and one that is posted again counts once.
        """
        for name, value in facts.items():
            self._lifecycle.annotate(name, value)

    def request_safe_point(self) -> None:
        """Has `on_safe_point` sent when the current event and all that follows are over."""
        self._state.request_safe_point()

    def wait_for_device(self, *, read: bool = False) -> None:
        """Sends any held batches, and lets the steps that a device has queued finish.

        The wait is those steps' time. `read` brings the sums to the host too.
        """
        self._values.wait_for_device(read)

    def call_as_hook(self, observer: Observer, function: Callable[[], object]) -> None:
        """Calls `function`, whose time counts as that of `observer` and not as training."""
        member = next((m for m in self._members if m.observer is observer), None)
        member = member or Member(type(observer).__name__, observer, observer)
        self._dispatcher.run([(function, member, None)], ())

    def discount_time(self, since: float) -> None:
        """Says that nothing was trained from the timer's reading `since` until now."""
        self._watch.pause_since(since)

    def note_data_wait(self, seconds: float) -> None:
        """Says that the loop has waited so many `seconds` for data, unseen by the list."""
        self._watch.data += seconds
        self._watch.shows_data = True

    def set_totals(self, **totals: Any) -> None:
        """Sets the clock's `totals`: `max_epochs`, `max_steps`, `epoch_length` or `has_epochs`."""
        for name, total in totals.items():
            checked_choice("set_totals()", "a total", name, _TOTALS)
            checked_number("set_totals()", name, total or 0)
        self.clock.set_totals(**totals)

    def watch_objects(self, objects: Iterable[Any]) -> None:
        """Tells the list of the loop's own random generators and optimizers among `objects`."""
        for each in objects:
            if isinstance(each, randomness.Generator):
                self._position.generators.append(each)
            elif isinstance(optimizer := getattr(each, "optimizer", each), Optimizer):
                self._body.updates.optimizers.append(optimizer)

    def replan(self) -> None:
        """Observers call this themselves, when their schedule or priority changes."""
        self._loop.replan()


def _without_secrets(parameters: Any) -> Any:
    """`parameters` themselves if they hold no secret, and else as the log has them, masked."""
    stored = jsonable(parameters)
    safe = masked(stored)
    return parameters if safe == stored else safe


def _print_with(print_fun: Callable[[str], object], text: str) -> None:
    if print_fun is print:  # It would end the training if its pipe has closed.
        return say(text, sys.stdout)
    if not callable(print_fun):
        raise TypeError(f"print_fun must be a function, not {print_fun!r}. Or pass pprint=False.")
    print_fun(text)


MetricList = ObserverList
