"""Evaluating on a schedule, without a trace on training."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..data.loaders import generators_of
from ..data.randomness import Generator, untouched_random
from ..metrics.options import check_fits, checked_type
from ..models import model_of
from ..observers.observer import Observer, schedule_of
from ..probes.showing import shown
from ..problems import warn
from .eval_mode import EvalMode


class Evaluator(Observer, every={"epoch": 1}):
    """Measures each epoch, and at the end if the model has moved since."""

    def __init__(self) -> None:
        super().__init__()
        self.state.position = None
        self.state.owed = False

    def _measure(self) -> None:
        raise NotImplementedError

    def _tell(self) -> None:
        """Hands the list what was measured."""
        raise NotImplementedError

    def _latest(self) -> dict[str, Any]:
        return self.value()

    @contextmanager
    def _harmless(
        self, models: Iterable[Any], generators: Iterable[Generator] = ()
    ) -> Iterator[EvalMode]:
        observers, modules = self.observers, EvalMode()
        roots = [each for each in (observers.task, *models) if isinstance(each, torch.nn.Module)]
        held = (each for root in roots for part in root.modules() for each in vars(part).values())
        own = [each for each in held if isinstance(each, Generator)]
        with (
            untouched_random([*generators, *own, *observers.run.generators]),
            modules.entered(roots, observers.ranks),
        ):
            yield modules

    def on_enter_loop(self, task: Any) -> None:
        scheduled = (
            self.frequency_new_batch or schedule_of(self).triggers or not self.frequency_new_epoch
        )
        if not self.observers.clock.has_epochs and not scheduled:
            warn(
                f"{type(self).__name__} runs each epoch, but steps() has none, so it will run only "
                "at the end. Give it a schedule, such as .every(global_step=1000)."
            )
        if self.state.owed:
            self.run()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        self.__run_if_moved()

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.__run_if_moved()

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        if self.observers.clock.position and not self.__exiting():
            self.__run_if_moved()

    def __exiting(self) -> bool:
        stop = self.observers.run.stop
        return stop is not None and stop.urgent

    def __run_if_moved(self) -> None:
        clock, run = self.observers.clock, self.observers.run
        if self.state.position == clock.position:
            return
        try:
            self.run()
        except Exception:
            # A signal for the whole job kills the loader's workers too. The resume makes up for
            # it, unless the rest of this epoch's body may be about to use the result.
            if not self.__exiting() or run.shared or (run.in_body and not clock.batch):
                raise
            self.state.owed = True

    def run(self) -> dict[str, Any]:
        """Measures at once, and returns the values. On several ranks, all must call it."""
        if not hasattr(self, "observers"):
            raise RuntimeError(f"{type(self).__name__}.run() needs it to be in an ObserverList.")
        if not self.observers.run.replaying:
            # As a hook, so that the time is this observer's even when the loop asks for it.
            self.observers.call_as_hook(self, self.__take_turn)
            self._tell()
        return self._latest()

    def __take_turn(self) -> None:
        self.observers.wait_for_device()
        with shown():
            self._measure()
        self.state.position, self.state.owed = self.observers.clock.position, False

    def is_pending(self) -> bool:
        return self.state.position is None


def _data_of(function: Any, depth: int = 3) -> Iterator[Any]:
    """The loaders and datasets that a function names, itself or in the functions that it names."""
    named: list[Any] = []
    if isinstance(function, partial):
        named = [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function) or inspect.ismethod(function):
        with suppress(ValueError, TypeError):  # A variable has no value yet.
            variables = inspect.getclosurevars(function)
            named = [*variables.nonlocals.values(), *variables.globals.values()]
        named += getattr(getattr(function, "__self__", None), "__dict__", {}).values()
    for each in named:
        if isinstance(each, (DataLoader, Dataset)):
            yield each
        elif depth > 1:
            yield from _data_of(each, depth - 1)


class Evaluate(Evaluator):
    """Calls a function each epoch and at the end, and publishes the dict that it returns.

    The function runs without gradients, and the modules that it runs are in eval mode. They are
    left as they were, as in a `Validation`; and so are the random generators of the process, and
    of the loaders and datasets that the function names.

    Args:
        fn: Takes no arguments, and returns values by name.
        name: A prefix for those names.

    Example:
        Evaluate(lambda: {"reward": play(policy, episodes=10)}).every(global_step=1000)
    """

    def __init__(self, fn: Callable[[], Mapping[str, Any]], name: str | None = None) -> None:
        super().__init__()
        check_fits("Evaluate", "fn", fn, callable(fn), "a function")
        self.fn, self.label = fn, checked_type("Evaluate", "name", name, str, optional=True)
        self.__values: dict[str, Any] = {}
        self.state.names = ()

    def _measure(self) -> None:
        generators = [each for data in _data_of(self.fn) for each in generators_of(data)]
        with (
            self._harmless([model_of(self.observers.task)], generators) as modules,
            modules.running(self.fn) as fn,
        ):
            values = fn()
        if not isinstance(values, Mapping):
            raise TypeError(
                f"Evaluate's function returned a {type(values).__name__}. Return values by name, "
                "such as {'reward': 1.5}."
            )
        prefix = f"{self.label}_" if self.label else ""
        self.__values = {f"{prefix}{name}": value for name, value in values.items()}

    def _tell(self) -> None:
        values, self.__values = self.__values, {}
        self.state.names = tuple(values)
        if values:
            self.observers.publish(**values)
        if self.observers.run.shared:  # Or the values would wait for the ranks' next exchange.
            self.observers.sync(f"the end of Evaluate({self.label or ''})")

    def _latest(self) -> dict[str, Any]:
        values, prefix = self.observers.value(), self.observers.run.prefix
        return {name: values[prefix + name] for name in self.state.names}
