"""Gathering the values of a list: its observers', and the published ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..packing import pack, plain
from .dispatcher import Dispatcher
from .measurements import Measurements
from .media import Image, is_picture
from .observer import modes_of
from .view import Oversized

_PLAIN = (float, int, str, bool)


def _measurable(value: Any) -> Any:
    """Like `plain`. What no checkpoint could hold, such as a path or a date, becomes text."""
    if type(value) in _PLAIN or hasattr(value, "to_file"):
        return value
    if is_picture(value):
        return Image(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fmMO":
        if value.dtype.kind != "f":
            return _measurable(value.tolist())
        value = value.astype(float, copy=False)  # The items of a longdouble are no floats.
    if hasattr(value, "tolist"):
        floating = "float" in str(getattr(value, "dtype", ""))
        large = floating and math.prod(value.shape) > Oversized.LIMIT
        return Oversized(value) if large else value.tolist()
    if isinstance(value, Mapping):
        return {key: _measurable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_measurable(item) for item in value]
    try:
        pack(value, "", copy=False)
    except TypeError:
        return str(value)
    return value


class Values:
    def __init__(self, dispatcher: Dispatcher, measurements: Measurements) -> None:
        self._dispatcher, self._members = dispatcher, dispatcher.members
        self._measurements = measurements
        self._prefix = measurements.prefix

    def wait_for_device(self, read: bool) -> None:
        watch = self._dispatcher.watch
        if self._dispatcher.held.batches:
            self._dispatcher.send_held()
        if watch.device is not None:
            states = [watch.clock, *(m.observer.state for m in self._members)] if read else []
            if waited := watch.drain(states):
                self._dispatcher.send("device_wait", waited)

    def read(self, reader: str | None = None, quick: bool = False) -> dict[str, Any]:
        """All values; for a `reader`, as they were since it last asked."""
        values, published = self._own_values(reader, quick), self._measurements.published
        if published:  # Only `value()` hands them to the user, who may change them.
            values |= plain(published) if reader is None and not quick else published
        return values

    def _own_values(self, reader: str | None, quick: bool) -> dict[str, Any]:
        self.wait_for_device(read=True)
        values: dict[str, Any] = {}
        prefix, published, task = self._prefix, self._measurements.published, self._dispatcher.task
        for member in self._members.by_key.values():
            observer = member.observer
            if (quick and member.traits.slow) or not member.has_values:
                continue
            try:
                given = (
                    observer.value() if reader is None else observer.on_read_interval(task, reader)
                )
                items = (given or {}).items()
            except Exception as error:
                error.add_note(
                    f"Raised by the observer {member.key!r}, asked for a dict of values."
                )
                raise
            for name, value in items:
                label = f"{prefix}{name}"
                if label in values or label in published:
                    raise self._clash(label, published=label in published)
                values[label] = value if type(value) in _PLAIN else plain(value)
        return values

    def _clash(self, label: str, published: bool) -> ValueError:
        name = label.removeprefix(self._prefix)
        sources = [m.key for m in self._members if name in (m.observer.value() or {})]
        return ValueError(
            f"{' and '.join(sources + ['publish()'] * published)} both give a value named "
            f"{label!r}. Rename one, with name=."
        )

    def modes(self, chosen: bool) -> dict[str, str]:
        observers = [member.observer for member in self._members]
        modes = {self._prefix + n: mode for o in observers for n, mode in modes_of(o).items()}
        told = [(getattr(o, "monitor", 0), getattr(o, "mode", 0)) for o in observers if chosen]
        return modes | {n: m for n, m in told if isinstance(n, str) and m in ("min", "max")}

    def labelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._prefix + name: _measurable(value) for name, value in values.items()}

    def publish(self, values: Mapping[str, Any], shared: bool) -> None:
        labelled = self.labelled(values)
        if new := labelled.keys() - self._measurements.names:
            for label in new & self._own_values(None, quick=False).keys():
                raise self._clash(label, published=True)
        self._measurements.publish(labelled, shared=shared)
