"""The front of the bus."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from ..building import build_list
from ..bus import trials
from ..bus.dispatcher import Dispatcher, should_run
from ..bus.exchange import Exchange
from ..bus.loop import Events
from ..bus.members import Member, Members
from ..bus.results import Results
from ..bus.run import Body, Run
from ..bus.triggers import Triggers
from ..data.position import Place
from ..hooks.batch import Batch
from ..hooks.checks import check_observer
from ..hooks.observer import Context, Observer
from ..hooks.schedule import checked_count
from ..ranks import Ranks
from ..runs.tables import costs_table, values_table
from ..state.clock import Clock
from ..state.stop import Stop, Stopping
from ..state.stopwatch import Stopwatch
from .saving import Saving
from .wrappers import Wrappers, warn_of_mid_epoch

T = TypeVar("T")


class ObserverList:
    """Sends a loop's events to observers, and gathers their values and state.

    `task` is handed to every hook. `name` prefixes all values. With `distributed=True` or a
    process group, ranks merge their values and exchange flags every `sync_every` updates.
    `parameters` describe the run in its log.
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
        self.name = name
        self.parameters = parameters
        self.clock = clock = Clock(timer)
        self.batch = Batch(clock)
        self.stopwatch = Stopwatch(clock)
        self.ranks = ranks = Ranks(distributed)
        self._members = members = Members()
        self._dispatcher = dispatcher = Dispatcher(members, self.stopwatch, task)
        self.results = results = Results(dispatcher, clock, name)
        triggers, place, stopping = Triggers(members, clock), Place(dispatcher), Stopping()
        self.generators, self._place = place.generators, place
        sync_every = checked_count("ObserverList", "sync_every", sync_every)
        exchange = Exchange(ranks, clock, members, triggers, results, stopping, sync_every)
        self.run = run = Run(dispatcher, results, exchange, stopping, self._reset)
        self._events = events = Events(run, dispatcher, triggers, exchange, self.batch)
        self._wrappers = Wrappers(events, place, ranks)
        parts: dict[str, Any] = {"run": run, "events": events, "results": results}
        parts |= {"triggers": triggers, "stopwatch": self.stopwatch}
        self._saving = Saving(members, clock, ranks, place, parts)
        # These run at each step, where passing a call on is much of the cost.
        for method, direct in (("end_batch", events.end_batch), ("record", self._wrappers.record)):
            if getattr(type(self), method) is getattr(ObserverList, method):
                setattr(self, method, direct)
        for observer in observers:
            self.append(observer)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **objects: Any) -> Self:
        """Builds a list from `{"observers": [{"type": ...}, ...]}`; see `load_config`."""
        return build_list(cls, config, objects)

    def _reset(self) -> None:
        for part in (self.clock, *self._saving.parts.values()):
            part.reset()
        self._wrappers.reset()
        self.run.stopping.reset()
        self.replan()

    # The observers

    def append(self, m: Observer, key: str | None = None) -> None:
        check_observer(m)
        key = self._members.free_key(m, key)
        self._members.add(Member(key, m, m.join(self)))
        self.replan()

    def replan(self) -> None:
        """Observers call this when their schedule or priority changes."""
        self._members.reorder()
        self._dispatcher.replan()
        self.run.smooth = False

    def get(self, key: str | int, default: Any = None) -> Any:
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

    @property
    def task(self) -> Any:
        return self._dispatcher.task

    @task.setter
    def task(self, task: Any) -> None:
        self._dispatcher.task = task

    # Events

    def start_train(self) -> None:
        """Starts a fresh run, or goes on from state that was just loaded."""
        if self.run.status not in ("new", "running"):
            self._reset()
            self.clock.has_epochs = True
        self.run.begin()

    def resume_train(self, start_epoch: int) -> None:
        self.run.begin(start_epoch=start_epoch)

    def start_or_resume(self) -> Clock:
        """Restores the newest checkpoint if there is one. The loop goes on from the clock."""
        self.run.begin(may_restore=True)
        clock = self.clock
        if (
            clock.batch
            and clock.has_epochs
            and not self.should_stop
            and not self._place.resumes_in(clock.epoch)
        ):
            warn_of_mid_epoch(clock.batch)
        return clock

    def end_train(self) -> None:
        self._events.end_train(close_epoch=not self._wrappers.cut_short)

    def new_batch(self, step: int, input: Any = None, context: Context | None = None) -> None:
        self._events.new_batch(step, input, context)

    def end_batch(self, step: int, input: Any = None, context: Context | None = None) -> None:
        self._events.end_batch(step, input, context)

    def new_epoch(self, epoch: int, context: Context | None = None) -> None:
        self._events.new_epoch(epoch, context)

    def end_epoch(self, epoch: int, context: Context | None = None) -> None:
        if self.run.stopping.halted and self.run.body == Body.EPOCH:
            self.end_train()  # The epoch stays open, but the body may go on to read a validation.
        else:
            self._events.end_epoch(epoch, context)

    def new_trial(self, parameters: Any, uid: Any) -> None:
        trials.new_trial(self._events, parameters, uid)

    def end_trial(self) -> None:
        trials.end_trial(self._events)

    def broadcast_event(
        self, event_name: str, task: Any, step: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Calls `on_<event_name>` where it is defined and due. The clock does not move."""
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
        if error is not None and (self.run.running or self.run.status == "new"):
            self.run.close("failed" if isinstance(error, Exception) else "stopped")
        elif self.run.running:
            self.end_train()
        elif error is None:
            self.run.end_trial()

    # The wrappers

    def epochs(self, n: int) -> Iterator[int]:
        """Epochs 1 to `n`, without those that a checkpoint has done."""
        return self._wrappers.epochs(checked_count("epochs()", "n", n, least=0))

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """The loader's batches, from where a checkpoint left them."""
        return self._wrappers.batches(loader)

    def steps(self, n: int) -> Iterator[int]:
        """Updates 1 to `n`, for a loop with no epochs."""
        return self._wrappers.steps(checked_count("steps()", "n", n, least=0))

    def record(self, **context: Any) -> None:
        """The results of the batch under way. They are sent when its body is over."""
        self._wrappers.record(**context)

    # Stopping

    def request_stop(
        self, reason: str, *, status: str = "stopped", error: BaseException | None = None
    ) -> None:
        """Ends the run after the current event. `error` is raised once it has ended cleanly."""
        self.run.request_stop(Stop(str(reason), status, error))

    @property
    def should_stop(self) -> bool:
        stopping = self.run.stopping
        return stopping.halted or (stopping.agreed is not None and not self.run.accumulating)

    @property
    def stop_reason(self) -> str | None:
        stop = self.run.stopping.agreed
        return stop and stop.reason

    def request_safe_point(self) -> None:
        """Has `on_safe_point` sent when the current event and all that follows are over."""
        self.run.unsettled = True

    # Values

    def publish(self, **values: Any) -> None:
        """Values that the loop measured itself. They count as a validation's do."""
        if not self.run.replaying:
            self.results.publish(values, at_once=not self.run.shared)
            self._settle_soon()

    def announce(self, values: Mapping[str, Any]) -> None:
        """For observers, on all ranks at once: these values of mine are a new measurement."""
        self.results.announce(values)
        self._settle_soon()

    def sync(self, point: str = "sync()") -> None:
        """Merges the ranks' values. Every rank must call it; `point` names the place in errors."""
        self.results.wait_for_device(read=True)
        self.run.merge(point)
        self._dispatcher.send("values_merged")
        if self.run.unsettled:
            self._settle_soon()

    def _settle_soon(self) -> None:
        self.run.unsettled = True
        if self._dispatcher.busy or self.run.status == "new":
            return
        if self.run.left:
            self._events.close_batch()
            self.run.begin()
        if not self._events.sent:
            self.run.settle(Body.NONE)

    def value(self) -> dict[str, Any]:
        return self.results.value()

    def report(
        self, pprint: bool = True, print_fun: Callable[[str], object] = print
    ) -> dict[str, Any]:
        values = self.value()
        if pprint and self.ranks.rank == 0:
            print_fun(values_table(values))
        return values

    def _repr_html_(self) -> str:
        return values_table(self.value(), "html")

    def costs(self) -> dict[str, dict[str, float]]:
        """`seconds` and `calls` for each observer's key."""
        return self._members.costs()

    def report_costs(
        self, pprint: bool = True, print_fun: Callable[[str], object] = print
    ) -> dict[str, dict[str, float]]:
        """Prints where the wall time went, and returns `costs()`."""
        if pprint and self.ranks.rank == 0:
            data = self.stopwatch.data if self.stopwatch.shows_data else None
            print_fun(costs_table(self.costs(), self.clock.seconds, data))
        return self.costs()

    # State

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """A copy, in tensors and plain types, whatever `keep_vars` says."""
        self.results.wait_for_device(read=True)
        destination = {} if destination is None else destination
        state = self._saving.state_dict(self.stopwatch.began)
        destination.update({prefix + key: entry for key, entry in state.items()})
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> dict[str, list[str]]:
        """Loads all or nothing. Returns the `missing` and `unexpected` keys."""
        differences = self._saving.load_state_dict(state_dict, strict)
        self.replan()
        return differences


MetricList = ObserverList
