"""Values that were validated or published, on their way to the observers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..masking import masked, masked_texts
from ..runs.info import jsonable
from .clock import Clock


class Measurement(NamedTuple):
    """What one validation run or one call of `publish` gave, and where the run stood.

    Args:
        values: The values by name.
        global_step: The updates that were done.
        epoch: The epoch that was under way or had just finished, or 0 in a run that has none.

    Example:
        def on_measurement(self, task, measurement):
            print(measurement.global_step, measurement.values)
    """

    values: dict[str, Any]
    global_step: int
    epoch: int


class Best(NamedTuple):
    value: float
    global_step: int
    epoch: int


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    """A secret, a picture or the like goes to the observers once, and is not kept."""
    others = {name: v for name, v in values.items() if type(v) not in (float, int)}
    return values | masked_texts(_described(others)) if others else dict(values)


def _described(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_described(item) for item in value]
    return str(value) if hasattr(value, "to_file") else value


class Measurements:
    """A published value waits for its step to end, then on several ranks for an exchange, and
    then for the current event's hooks to finish.
    """

    def __init__(self, clock: Clock, list_name: str | None) -> None:
        self._clock = clock
        self.prefix = f"{list_name}_" if list_name else ""
        self.reset()

    def reset(self) -> None:
        #: The latest published value of each name.
        self.published: dict[str, Any] = {}
        #: The names that validation or `publish` gives, which count only when newly measured.
        self.names: set[str] = set()
        #: Under "min" and "max", the extreme of each measured number.
        self.best: dict[str, dict[str, Best]] = {"min": {}, "max": {}}
        self._best_unknown: set[str] = set()  # Measured before a state that held no extremes.
        #: Facts about the run that observers have posted for each other.
        self.annotations: dict[str, Any] = {}
        self._unplaced: list[dict[str, Any]] = []
        self.outbox: list[Measurement] = []
        self.ready: list[Measurement] = []

    def _here(self, values: dict[str, Any]) -> Measurement:
        return Measurement(values, self._clock.global_step, self._clock.current_epoch)

    def _show(self, values: dict[str, Any]) -> None:
        self.published |= _storable(values)
        self.names.update(values)

    def publish(self, values: dict[str, Any], *, shared: bool) -> None:
        self._unplaced.append(values)
        if not shared:
            self._show(values)

    def announce(self, values: dict[str, Any]) -> None:
        self.names.update(values)
        self.ready.append(self._here(values))

    def annotate(self, name: str, value: Any) -> Any:
        """Returns what stands under `name` now. Findings add up, and any other fact is replaced."""
        self.annotations[name] = self._with_findings(value) if name == "findings" else value
        return self.annotations[name]

    def _with_findings(self, posted: Any) -> list[dict[str, Any]]:
        if not isinstance(posted, list | tuple) or not all(
            isinstance(finding, Mapping) and "code" in finding for finding in posted
        ):
            raise TypeError(
                "annotate(): findings is a list of dicts, each with a code and a message, "
                f"not {posted!r:.80}."
            )
        findings: dict[tuple[str, str], dict[str, Any]] = {}
        for given in (*self.annotations.get("findings", ()), *masked(jsonable(posted))):
            finding = given | {"global_step": given.get("global_step", self._clock.global_step)}
            findings.setdefault((str(finding["code"]), str(finding.get("message"))), finding)
        return list(findings.values())

    def place(self, *, shared: bool) -> None:
        """Gives published values the clock's present position."""
        if self._unplaced:
            (self.outbox if shared else self.ready).extend(map(self._here, self._unplaced))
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

    def undelivered(self, *, shared: bool) -> list[dict[str, Any]]:
        return [each.values for each in self.ready] + ([] if shared else self._unplaced)

    def take(self) -> Measurement:
        """The oldest measurement that is ready."""
        values, step, epoch = measurement = self.ready.pop(0)
        for name, value in values.items():
            finite = type(value) is int or (type(value) is float and math.isfinite(value))
            if finite and name not in self._best_unknown:
                new = Best(value, step, epoch)
                for extremes, pick in ((self.best["min"], min), (self.best["max"], max)):
                    extremes[name] = pick(extremes.get(name, new), new, key=lambda b: b.value)
        return measurement

    def state_dict(self) -> dict[str, Any]:
        return {
            "published": self.published,
            "measured": sorted(self.names),
            "outbox": [each._replace(values=_storable(each.values)) for each in self.outbox],
            "ready": [each._replace(values=_storable(each.values)) for each in self.ready],
            "findings": self.annotations.get("findings"),
            "best": self.best,
            "best_unknown": sorted(self._best_unknown),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.published, self.names = state["published"], set(state["measured"])
        self.annotations.pop("findings", None)
        if state.get("findings") is not None:
            self.annotations["findings"] = state["findings"]
        self._unplaced, self._best_unknown = [], set(state["best_unknown"])
        self.outbox = [Measurement(*fields) for fields in state["outbox"]]
        self.ready = [Measurement(*fields) for fields in state["ready"]]
        self.best = {
            mode: {name: Best(*fields) for name, fields in extremes.items()}
            for mode, extremes in state["best"].items()
        }
