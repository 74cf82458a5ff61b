"""Running a list's `Validation` once on another set, with no trace on the list."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from ..data.loaders import check_loader
from ..observers.host import Host, link_of
from ..observers.observer_list import ObserverList
from ..validation.validation import Validation


def copy_of_validation(
    observers: Host, monitor: str | None, loader: Iterable[Any], name: str
) -> Validation:
    """Of the one that measures `monitor`, or else the first. It has metrics of its own."""
    check_loader("Checkpointer.test()", loader)
    found = [each for each in observers if isinstance(each, Validation)]
    if not found:
        raise ValueError(
            "Checkpointer.test() measures as the list's Validation does, and the list has none. "
            "Call load_best(), measure the model, and pass the results to obs.publish()."
        )
    if not isinstance(name, str) or not name or name in (each.label for each in found):
        raise ValueError(f"Checkpointer.test() needs a name that no Validation has, not {name!r}.")
    key = (monitor or "").removeprefix(observers.run.prefix)
    original = next((each for each in found if key in each.value()), found[0])
    shared = [observers.task, observers.clock.timer, *(observers.run.generators)]
    shared += [original.model, original.step, original.loss_fn, original.within]
    memo = {id(each): each for each in shared}
    twin = copy.deepcopy(
        original, memo | {id(original.loader): loader, id(link_of(original)): None}
    )
    twin.loader, twin.max_batches = loader, None
    return twin


def measure(validation: Validation, observers: Host, name: str) -> dict[str, Any]:
    """Its values, with `name` as their prefix."""
    group = observers.ranks.group or False
    own = ObserverList(validation, task=observers.task, distributed=group)
    own.watch_objects(observers.run.generators)
    prefix = f"{validation.label}_" if validation.label else ""
    return {f"{name}_{key.removeprefix(prefix)}": v for key, v in validation.run().items()}
