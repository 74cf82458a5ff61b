"""What a script was started with, as plain values that another process can compare."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..hooks.host import Host
from ..hooks.observer import name_of
from ..metrics.validation import Validation
from ..runs.info import jsonable, run_parameters
from .monitor import Monitor
from .objects import Objects
from .weights import parameters_of

_NO_SETTINGS = {"params", "param_names", "initial_lr", "last_epoch", "base_lrs"}
# A scheduler's other private entries are its progress.
_PRIVATE_SETTINGS = {"_schedulers", "_milestones", "_schedule_phases"}


def _plain(value: Any) -> Any:
    """Without subclasses of text and numbers, such as enums, which would not load safely."""
    return json.loads(json.dumps(jsonable(value)))


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flat(f"{name}.{index}" if len(value) > 1 else name, item)
    elif isinstance(value, dict) and not isinstance(value, Counter):
        for key, item in value.items():
            if key in _PRIVATE_SETTINGS or not (key in _NO_SETTINGS or str(key).startswith("_")):
                yield from _flat(f"{name}.{str(key).lstrip('_')}", item)
    else:
        yield name, _plain(sorted(value.elements()) if isinstance(value, Counter) else value)


def built_with(objects: Objects) -> dict[str, dict[str, Any]]:
    """By object: an optimizer's or scheduler's settings, or which parameters of a model train."""
    found: dict[str, dict[str, Any]] = {}
    for name, optimizer in objects.optimizers.items():
        # A scheduler has moved the rate already, and noted the one that it was given.
        groups = [g | {"lr": g.get("initial_lr", g.get("lr"))} for g in optimizer.param_groups]
        found[name] = dict(_flat(name, groups))
    for name in objects.schedulers:
        found[name] = {}
        with suppress(Exception):  # The save reports it.
            found[name] = dict(_flat(name, objects.state(name)))
    for name, settings in found.items():
        thing = objects.by_name[name]
        inner = getattr(thing, "optimizer", thing) if name in objects.optimizers else thing
        settings[f"{name}.type"] = type(getattr(inner, "scheduler", inner)).__name__
    for name, module in objects.modules.items():
        found[name] = {key: p.requires_grad for key, p in parameters_of(module).items()}
    return found


def decisions_of(observers: Host) -> dict[str, Monitor]:
    counts: Counter[str] = Counter()
    found = {}
    for observer in observers:
        if isinstance(observer, Monitor):
            counts[name := name_of(observer)] += 1
            found[name if counts[name] == 1 else f"{name}{counts[name]}"] = observer
    return found


def _validation_sets(observers: Host) -> dict[str, dict[str, Any]]:
    sets = {}
    for validation in observers:
        if isinstance(validation, Validation):
            sizes = validation.describe()
            # Another batch size leaves the set as it is, unless only some batches are taken.
            by_batches = sizes["samples"] is None or sizes["max_batches"] is not None
            sets[validation.label] = sizes | {"batches": sizes["batches"] if by_batches else None}
    return sets


def script_settings(observers: Host) -> dict[str, Any]:
    """All but the objects and the training loaders."""
    trial, sets = observers.run.trial, _validation_sets(observers)
    decisions = {}
    for name, decision in decisions_of(observers).items():
        monitor = (decision.monitor or "").removeprefix(observers.run.prefix)
        labels = [label for label in sets if monitor.startswith(f"{label}_")]
        mode = decision.mode or observers.value_modes().get(decision.monitor or "")
        source = max(labels, key=len, default=None)
        decisions[name] = {"monitor": decision.monitor, "mode": mode, "validation": source}
    parameters = run_parameters(observers.parameters, trial and trial.parameters)
    return dict(_plain({"parameters": parameters, "decisions": decisions, "validations": sets}))


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A name that only one side has is no change, since another version of torch may add one."""
    return {name: [old[name], new[name]] for name in old if name in new and old[name] != new[name]}
