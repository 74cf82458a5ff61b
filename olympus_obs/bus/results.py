"""The values of a list: its observers', the published ones, and news of measurements."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..state.clock import Clock
from .dispatcher import Dispatcher

_PLAIN = (float, int, str, bool)


class Measurement(NamedTuple):
    values: dict[str, Any]
    global_step: int
    epoch: int


def plain(value: Any) -> Any:
    """`value` with tensors and arrays turned into numbers and lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


class Results:
    def __init__(self, dispatcher: Dispatcher, clock: Clock, name: str | None) -> None:
        self._dispatcher, self._members, self._clock = dispatcher, dispatcher.members, clock
        self.prefix = f"{name}_" if name else ""
        self.reset()

    def reset(self) -> None:
        self._published: dict[str, Any] = {}
        #: The names that validation or `publish` gives, which are news only when measured.
        self.measured: set[str] = set()
        # A published value waits for its step to end, then on several ranks for an exchange,
        # and then for the current event's hooks to finish.
        self._unplaced: list[dict[str, Any]] = []
        self.outbox: list[Measurement] = []
        self.ready: list[Measurement] = []

    def wait_for_device(self, read: bool) -> None:
        watch = self._dispatcher.watch
        if watch.device is not None:
            members = self._members if read else ()
            if waited := watch.drain(each for m in members for each in m.accumulators()):
                self._dispatcher.send("device_wait", waited)

    def value(self, reader: str | None = None, *, quick: bool = False) -> dict[str, Any]:
        """All values; for a `reader`, as they were since it last asked."""
        self.wait_for_device(read=True)
        values: dict[str, Any] = {}
        prefix, published = self.prefix, self._published
        for member in self._members.by_key.values():
            observer = member.observer
            if quick and observer.slow_to_read:
                continue
            given = observer.value() if reader is None else observer.value_since(reader)
            for name, value in (given or {}).items():
                label = f"{prefix}{name}"
                if label in values or label in published:
                    raise self._clash(label)
                values[label] = value if type(value) in _PLAIN else plain(value)
        return values | plain(published) if published else values

    def _clash(self, label: str, *others: str) -> ValueError:
        name = label.removeprefix(self.prefix)
        sources = [m.key for m in self._members if name in (m.observer.value() or {})]
        sources += ["publish()"] if label in self._published else others
        return ValueError(
            f"{' and '.join(sources)} both give a value named {label!r}. Rename one, with name=."
        )

    def modes(self) -> dict[str, str]:
        return self._labelled({n: d for m in self._members for n, d in m.observer.modes().items()})

    def _labelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: plain(value) for name, value in values.items()}

    def publish(self, values: Mapping[str, Any], at_once: bool) -> None:
        labelled = self._labelled(values)
        if new := labelled.keys() - self.measured:
            for label in new & self.value().keys():
                raise self._clash(label, "publish()")
        self._unplaced.append(labelled)
        if at_once:
            self._show(labelled)

    def _show(self, values: dict[str, Any]) -> None:
        self._published |= values
        self.measured.update(values)

    def announce(self, values: Mapping[str, Any]) -> None:
        labelled = self._labelled(values)
        self.measured.update(labelled)
        self.ready.append(self._here(labelled))

    def _here(self, values: dict[str, Any]) -> Measurement:
        return Measurement(values, self._clock.global_step, self._clock.current_epoch)

    def place(self, at_once: bool) -> None:
        """Gives published values the clock's present position."""
        (self.ready if at_once else self.outbox).extend(map(self._here, self._unplaced))
        self._unplaced = []

    def receive(self, outboxes: Sequence[Iterable[Measurement]]) -> None:
        """Takes all ranks' outboxes. What several published at a step counts once, the lowest's."""
        merged: dict[tuple[int, int, int], Measurement] = {}
        for outbox in outboxes:
            seen: dict[tuple[int, int], int] = {}
            for values, step, epoch in outbox:
                seen[step, epoch] = nth = seen.get((step, epoch), 0) + 1
                first = merged.setdefault((step, epoch, nth), Measurement({}, step, epoch))
                first.values.update(values | first.values)
        self.outbox = []
        for _, measurement in sorted(merged.items()):
            self._show(measurement.values)
            self.ready.append(measurement)

    def state_dict(self) -> dict[str, Any]:
        return {
            "published": self._published,
            "measured": sorted(self.measured),
            "outbox": self.outbox,
            "ready": self.ready,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._published, self.measured = state["published"], set(state["measured"])
        self.outbox = [Measurement(*fields) for fields in state["outbox"]]
        self.ready = [Measurement(*fields) for fields in state["ready"]]
