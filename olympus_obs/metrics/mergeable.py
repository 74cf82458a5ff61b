"""The base of every metric that sums batches up."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any, Generic

from ..accumulators.accumulator import A, Accumulator, check_summary
from ..accumulators.series import Series, Window
from ..observers.batch import NO_CONTEXT, BadBatch, Batch, Blank, Leftover, Observed, describe
from ..observers.observer import Observer, name_of
from ..observers.schedule import checked_choice
from ..observers.view import Clock
from ..problems import warn
from .options import checked_type, checked_window

# These are no identifiers, so that no attribute of a subclass or of its `state` can meet them.
IDENTITY = "name and window"
_LONG_EPOCH = 4  # Batches. With fewer, a look at each epoch's first would be no rare one.
_SAVED_AS = {"own series": "series", "own name": "name"}


class _EmptyOf:
    """A metric's `empty`, held weakly, so that a dropped list frees its model at once."""

    def __init__(self, metric: Any) -> None:
        self._metric: Any = weakref.ref(metric)

    def __call__(self) -> Any:
        return self._metric().empty()

    def __reduce__(self) -> tuple[Any, ...]:
        return _EmptyOf, (self._metric(),)


class MergeableMetric(
    Observer,
    Generic[A],
    every={"batch": 1, "epoch": 1},
    keep_defaults=True,
    same_on_ranks=(IDENTITY,),
):
    """A subclass says what an empty summary is, how a batch adds to it, and what it comes to.

    Windows, the intervals of log rows, devices, ranks, resuming and validation follow from that.

    Keep nothing on `self`, since there are several summaries. For a dict of values, override
    `modes()`. In a hook, `series_of(self).current()` is the summary of the window; an override of
    `on_end_batch` must call this class's.

    Args:
        name: The name of the value. If `compute` gives a dict, it is the prefix of its keys.
        window: "epoch", "global", or a number of the latest batches.
        mode: "min" or "max", if one is better, so that decisions need not be told.
        optional: Whether a batch that lacks an item is passed over, and does not raise.

    Example:
        class WorstError(MergeableMetric):
            def empty(self):
                return Max()

            def update(self, summary, batch):
                summary.add((batch["predictions"] - batch["targets"]).abs())

            def compute(self, summary):
                return summary.result()

        obs = oo.ObserverList(WorstError("worst_error", mode="min"))
    """

    #: Whether it needs to know how the loss was taken, which has to be seen from the start.
    _follows_the_loss = False

    def __init__(
        self,
        name: str,
        *,
        window: Window = "epoch",
        mode: str | None = None,
        optional: bool = False,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        self.__name = checked_type(owner, "name", name, str)
        self.__mode = checked_choice(owner, "mode", mode, ("min", "max", None))
        self.__optional = checked_type(owner, "optional", optional, bool)
        self.__series: Series[A] = Series(_EmptyOf(self), checked_window(owner, window))
        self.__batch = Batch(Clock(time.perf_counter))
        # What the latest batch lacked, while no batch has counted and nothing has been said.
        self.__lacking: str | None = None
        self.__settled = self.__checked = False
        setattr(self, IDENTITY, (self.__name, self.__series.window))
        vars(self.state).update(zip(_SAVED_AS, (self.__series, self.__name), strict=True))

    def empty(self) -> A:
        """A new accumulator, which stands for no batches."""
        raise NotImplementedError(f"{type(self).__name__} must define empty().")

    def update(self, summary: A, batch: Batch) -> bool | None:
        """Adds `batch` to `summary`, or returns False to pass over it.

        It raises `BadBatch` before it adds anything, so that a refused batch leaves no trace.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(summary, batch).")

    def compute(self, summary: A) -> Any:
        """The value of `summary`, or a dict of values. It must not change the summary.

        It is also called on an empty summary, and gives None where there is no value.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute(summary).")

    def on_join_list(self, task: Any) -> None:
        owner = type(self).__name__
        if not hasattr(self, IDENTITY):
            raise TypeError(f"{owner}.__init__ must call super().__init__(name).")
        check_summary(self.empty(), self.empty(), f"{owner}.empty()", used=False)
        self.__batch = self.observers.run.batch
        if self._follows_the_loss:
            self.__batch.losses.prepare(self)

    def on_enter_loop(self, task: Any) -> None:
        run, window = self.observers.run, self.__series.window
        if self._follows_the_loss:
            run.batch.losses.start()
        if window != "epoch":  # For the report, whose training values are otherwise an epoch's.
            windows = {**run.annotations.get("windows", {}), run.prefix + self.__name: window}
            self.observers.annotate(windows=windows)

    def on_start_epoch(self, task: Any, epoch: int) -> None:
        """The loss may be another from this `epoch` of `task` on, as when it gets class weights."""
        clock = self.__batch.clock
        if (
            self._follows_the_loss
            and clock.epoch_open
            and clock.batches >= _LONG_EPOCH * clock.epoch
        ):
            self.__batch.losses.start()

    def on_leave_loop(self, task: Any) -> None:
        self.__batch.losses.stop()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        batch, series = self.__batch, self.__series
        given = NO_CONTEXT if context is None else context
        if given is not batch.context or input is not batch.input:  # A subclass changed them.
            batch = Batch(batch.clock)
            batch.losses = self.__batch.losses
            batch.open(input, context, *describe(input, context)[:3])
        try:
            if series.ready_for == batch.clock.epoch:
                self.update(series.open, batch)  # type: ignore[arg-type]
            else:
                summary = series.target(batch.clock)
                if (result := self.update(summary, batch)) is not False:
                    if not self.__checked:
                        self.__check_first_update(summary, result)
                    series.commit(summary, batch.clock)
                self.__settled = True
        except BadBatch as error:
            if error.kind is not KeyError or not self.__may_lack(given, str(error)):
                raise error.blaming(name_of(self)) from None
        except KeyError as error:
            if not self.__may_lack(given, f"needs {error} in the context."):
                raise

    def __check_first_update(self, summary: A, result: Any) -> None:
        owner = type(self).__name__
        if isinstance(result, Accumulator) and result is not summary:
            raise TypeError(f"{owner}.update() returned a new summary. Add to the given one.")
        check_summary(summary, self.empty(), f"{owner}.empty()", used=True)
        self.__checked = True

    def __may_lack(self, context: Any, lacking: str) -> bool:
        if self.__optional or isinstance(context, Observed):
            self.__series.pass_over(self.__batch.clock)
        if isinstance(context, Leftover):
            return True
        self.__lacking = lacking
        return self.__optional or type(context) is Blank

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.__warn_if_unfed("a whole epoch")

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        clock = self.__batch.clock
        if clock.epoch and not (clock.batches or clock.behind) and self.frequency_batch:
            self.__try_an_empty_batch()
        self.__warn_if_unfed("the whole run")

    def __try_an_empty_batch(self) -> None:
        """The loop has told of no batch, so only this shows what the metric waits for."""
        batch = Batch(self.__batch.clock)
        batch.open(None, None, None, 0, None)
        try:
            self.update(self.empty(), batch)
        except Exception as error:  # Whatever else a user's `update` makes of it is no fault.
            self.__lacking = str(error) if isinstance(error, BadBatch) else None

    def __warn_if_unfed(self, when: str) -> None:
        if self.__lacking and not self.__settled:
            self.__settled = True
            # The input may have come before a resume, or on another rank.
            if not self.__values(self.__series.current()):
                warn(f"{name_of(self)} got no input in {when}. It {self.__lacking}")

    def __values(self, summary: A) -> dict[str, Any]:
        name, result = self.__name, self.compute(summary)
        if type(result) is not float and isinstance(result, (dict, Mapping)):
            return {f"{name}_{k}" if name else k: v for k, v in result.items() if v is not None}
        return {} if result is None else {name: result}

    def on_plan_series(self, task: Any) -> int:
        return 1 if self.__series.span else sys.maxsize

    def _catch_up(self) -> None:
        if self.__batch.held:
            self.observers.wait_for_device()

    def __getstate__(self) -> object:
        self._catch_up()
        return super().__getstate__()

    def value(self) -> dict[str, Any]:
        self._catch_up()
        return self.__values(self.__series.current())

    def on_read_interval(self, task: Any, reader: str) -> dict[str, Any]:
        # A window of the user's choosing holds in logs too, and so does their own `value`.
        if self.__series.window != "epoch" or type(self).value is not MergeableMetric.value:
            return self.value()
        return self.__values(self.__series.take(reader))

    def modes(self) -> dict[str, str]:
        return {self.__name: self.__mode} if self.__mode else {}

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        state = super().state_dict()
        for own, usual in _SAVED_AS.items():
            if usual not in state:
                state[usual] = state.pop(own)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._catch_up()
        state = dict(state_dict)
        for own, usual in _SAVED_AS.items():
            if own not in state and usual in state:
                state[own] = state.pop(usual)
        check_same(str(state.get("own name", self.__name)), self.__name)
        super().load_state_dict(state)


def check_same(saved: Any, own: Any) -> None:
    """For a setting that says what is summed up."""
    if saved != own:
        raise ValueError(f"the saved state is of {saved!r}, not of {own!r}")


def value_name(observer: Observer) -> str | None:
    """The `name` that a mergeable metric was given; None for any other observer."""
    return getattr(observer, IDENTITY, (None,))[0]


def series_of(metric: MergeableMetric[A]) -> Series[A]:
    """The summaries of `metric`: `current()` gives its window's, and `clear()` empties them."""
    metric._catch_up()
    series: Series[A] = getattr(metric.state, "own series")
    return series
