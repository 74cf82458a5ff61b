"""Driving a list from an Ignite engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..observers.observer_list import ObserverList
from ..problems import require
from .adapter import Adapter, checked_list

if TYPE_CHECKING:
    from ignite.engine import Engine

_IGNITE_NAMES = {"y_pred": "predictions", "y": "targets"}


def attach_ignite(
    engine: Engine, obs: ObserverList, *, output_transform: Callable[[Any], Any] | None = None
) -> None:
    """Has `engine` send its events to `obs`, and terminate when that asks to stop.

    It needs the extra `ignite`.

    In a dict, `y_pred` and `y` stand for `predictions` and `targets`. Ignite does not say which
    batches step the optimizer, so under accumulation return `"update"` in it too.

    Args:
        engine: The engine that trains.
        obs: The list that gets its events.
        output_transform: Turns the engine's output into a context, a loss or `(y_pred, y)`, if
            it is none of those.

    Example:
        oo.integrations.attach_ignite(trainer, obs, output_transform=lambda out: out["loss"])
    """
    events = require("ignite.engine", "ignite").Events
    if not hasattr(engine, "add_event_handler"):
        raise TypeError(f"attach_ignite: engine is an Ignite Engine, not {engine!r:.80}.")
    if output_transform is not None and not callable(output_transform):
        raise TypeError(
            "attach_ignite: output_transform is a function of the engine's output, "
            f"not {output_transform!r:.80}."
        )
    adapter = Adapter(checked_list("attach_ignite", obs))

    def start() -> None:
        state = engine.state
        adapter.start(engine, state.iteration > 0, state.max_epochs, state.epoch_length, None)
        adapter.reach_epoch(state.epoch + 1)

    def end_batch() -> None:
        output = engine.state.output
        results = _results_in(output if output_transform is None else output_transform(output))
        adapter.end_batch(engine.state.batch, results)

    def handle(engine: Engine, action: Callable[[], None]) -> None:
        action()
        if obs.should_stop and not engine.should_terminate:
            engine.terminate()

    for event, action in {
        events.STARTED: start,
        events.EPOCH_STARTED: lambda: adapter.start_epoch(engine.state.epoch),
        events.ITERATION_COMPLETED: end_batch,
        events.EPOCH_COMPLETED: adapter.end_epoch,
    }.items():
        engine.add_event_handler(event, handle, action)
    # No stop here, or a batch would be counted that was never trained.
    engine.add_event_handler(events.ITERATION_STARTED, lambda e: adapter.start_batch(e.state.batch))
    # A termination may skip COMPLETED. A handler for exceptions would make Ignite swallow them.
    engine.add_event_handler(events.TERMINATE | events.COMPLETED, lambda: obs.end_train())


def _results_in(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        renamed = {ours: output[name] for name, ours in _IGNITE_NAMES.items() if name in output}
        return renamed | dict(output)
    if not isinstance(output, tuple | list):
        return {} if output is None else {"loss": output}
    if len(output) != 2:
        raise TypeError(
            f"attach_ignite cannot tell what an output of {len(output)} items holds. Pass an "
            "output_transform that returns a context, such as {'loss': loss}."
        )
    return dict(zip(_IGNITE_NAMES.values(), output, strict=True))
