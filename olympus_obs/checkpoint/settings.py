"""What a script was started with, as plain values that another process can compare."""

from __future__ import annotations

import inspect
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..decisions.monitor import Monitor
from ..masking import masked
from ..observers.host import Host
from ..observers.observer import name_of
from ..runs.info import jsonable, run_parameters
from ..signatures import signature
from ..validation.validation import Validation
from .objects import Objects, optimizer_moved_by, tensors_in, without_accelerate
from .weights import parameters_of

#: `[old, new]` by name.
Pairs = Mapping[str, list[Any]]

_NO_SETTINGS = {"params", "param_names", "initial_lr", "last_epoch", "base_lrs"}
# A scheduler's other private entries are its progress.
_PRIVATE_SETTINGS = {"_schedulers", "_milestones", "_schedule_phases"}


def _plain(value: Any) -> Any:
    """Without subclasses of text and numbers, such as enums, which would not load safely."""
    return json.loads(json.dumps(masked(jsonable(value))))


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


def flat_settings(name: str, state: Any) -> dict[str, Any]:
    """The settings in parameter groups or in a scheduler's state, with names joined by dots."""
    return dict(_flat(name, state))


def schedulers_of(objects: Objects, optimizer: Any) -> list[str]:
    """The names of those in `objects` that move `optimizer`."""
    inner = without_accelerate(optimizer)
    return [name for name, thing in objects.by_name.items() if optimizer_moved_by(thing) is inner]


def _given_rates(objects: Objects, optimizer: Any, by_hand: bool) -> Iterator[Any]:
    """A scheduler has moved each rate, and noted the one it was given. A script may set another."""
    schedulers = (without_accelerate(objects.by_name[n]) for n in schedulers_of(objects, optimizer))
    scheduled = [rates for each in schedulers if (rates := getattr(each, "_last_lr", None))]
    for index, group in enumerate(optimizer.param_groups):
        own = [rates[index] for rates in scheduled if index < len(rates)]
        is_set = by_hand and own and group["lr"] not in own
        yield group.get("lr") if is_set else group.get("initial_lr", group.get("lr"))


def built_with(objects: Objects, by_hand: bool = True) -> dict[str, dict[str, Any]]:
    """By object: an optimizer's or scheduler's settings, or which parameters of a model train."""
    found: dict[str, dict[str, Any]] = {}
    for name, thing in objects.by_name.items():
        if name in objects.modules:
            found[name] = {key: p.requires_grad for key, p in parameters_of(thing).items()}
        elif name in objects.optimizers:
            found[name] = _group_settings(name, objects, thing, by_hand)
        else:
            found[name] = _inner_settings(name, objects, by_hand)
    return found


def _group_settings(name: str, objects: Objects, optimizer: Any, by_hand: bool) -> dict[str, Any]:
    rates = zip(optimizer.param_groups, _given_rates(objects, optimizer, by_hand), strict=True)
    return flat_settings(name, [group | {"lr": rate} for group, rate in rates])


def _inner_settings(name: str, objects: Objects, by_hand: bool) -> dict[str, Any]:
    """Those of a scheduler, and of the optimizers that an object such as a trainer saves itself."""
    thing, found = objects.by_name[name], {}
    if optimizer_moved_by(thing) is not None:
        with suppress(Exception):  # The save reports it.
            state = objects.state(name)
            # One of another kind that has tensors is a trainer, which holds more than settings.
            if name in objects.schedulers or not tensors_in(state):
                found = flat_settings(name, state)
    named = [without_accelerate(each) for each in objects.optimizers.values()]
    for key, inner in () if name in objects.schedulers else getattr(thing, "__dict__", {}).items():
        if isinstance(inner, Optimizer) and without_accelerate(inner) not in named:
            found |= _group_settings(f"{name}.{key}", objects, inner, by_hand)
    return found


def classes_of(objects: Objects) -> dict[str, str]:
    names = *objects.optimizers, *objects.schedulers
    return {f"{n}.type": type(without_accelerate(objects.by_name[n])).__name__ for n in names}


def layers_of(objects: Objects) -> dict[str, str]:
    """Torch's layers that leave no trace in a state dict, such as activations and dropout."""
    return {
        f"{name}.{key}": re.sub(r"(, )?inplace=\w+", "", repr(layer))
        for name, module in objects.modules.items()
        for key, layer in module.named_modules()
        if re.search(r"^torch\.nn\.modules\.(activation|dropout|pooling)", type(layer).__module__)
        and not layer._modules
    }


def rate_functions(objects: Objects) -> dict[str, Any]:
    """What is in no state dict: a `LambdaLR`'s function, as in the schedulers of transformers."""
    found = {}
    for name in objects.schedulers:
        functions = list(dict.fromkeys(_functions_in(without_accelerate(objects.by_name[name]))))
        for index, function in enumerate(functions):
            label = f"{name}.lr_lambda{index + 1 if index else ''}"
            with suppress(TypeError, ValueError):  # Not written in Python, or not ready to call.
                found[label] = getattr(getattr(function, "func", function), "__name__", None)
                found |= {f"{label}.{key}": value for key, value in _numbers_of(function).items()}
    return dict(_plain(found))


def _functions_in(scheduler: Any) -> Iterator[Any]:
    for function in getattr(scheduler, "lr_lambdas", ()):
        if inspect.isfunction(function) or isinstance(function, partial):
            yield function
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _functions_in(part)


def _numbers_of(function: Any) -> dict[str, Any]:
    """Those that it was given or refers to, also as `args.warmup` or `config["warmup"]`."""
    plain = getattr(function, "func", function)
    seen = inspect.getclosurevars(plain)
    values = {name: each.default for name, each in signature(function).parameters.items()}
    values |= {**seen.globals, **seen.nonlocals}
    for name, value in list(values.items()):
        if not inspect.ismodule(value):
            attributes = getattr(value, "__dict__", {})
            attributes = value if isinstance(value, dict) else attributes
            keys = (*plain.__code__.co_names, *plain.__code__.co_consts)
            values |= {f"{name}.{key}": attributes.get(key) for key in keys if type(key) is str}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def parameter_order(objects: Objects) -> dict[str, list[str | None]]:
    """By optimizer, the names of what it updates. Its state dict knows them only by position."""
    names = {id(p): ".".join(key) for key, p in objects.parameters().items()}
    return {
        name: [names.get(id(p)) for group in optimizer.param_groups for p in group["params"]]
        for name, optimizer in objects.optimizers.items()
    }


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


def script_settings(objects: Objects, observers: Host) -> dict[str, Any]:
    """All that a checkpoint does not restore, but for the training loaders."""
    trial, sets = observers.run.trial, _validation_sets(observers)
    decisions = {}
    for name, decision in decisions_of(observers).items():
        monitor = (decision.monitor or "").removeprefix(observers.run.prefix)
        labels = [label for label in sets if monitor.startswith(f"{label}_")]
        mode = decision.mode or observers.value_modes().get(decision.monitor or "")
        source = max(labels, key=len, default=None)
        decisions[name] = {"monitor": decision.monitor, "mode": mode, "validation": source}
    parameters = run_parameters(observers.parameters, trial and trial.parameters)
    return {
        **_plain({"parameters": parameters, "decisions": decisions, "validations": sets}),
        "classes": classes_of(objects),
        "layers": layers_of(objects),
        # A process that sets no seed draws one of 64 bits.
        "seed": {"torch.initial_seed": seed} if (seed := torch.initial_seed()) < 2**32 else {},
        "functions": rate_functions(objects),
        "order": parameter_order(objects),
    }


def progress_of(observers: Host) -> tuple[int, int | None]:
    """The epochs that are done and that the loop asks for; or without epochs, the updates."""
    clock = observers.clock
    if clock.has_epochs:
        return clock.epoch, clock.max_epochs
    return clock.global_step, clock.max_steps


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A name that only one side has is no change, since another version of torch may add one."""
    return {name: [old[name], new[name]] for name in old if name in new and old[name] != new[name]}
