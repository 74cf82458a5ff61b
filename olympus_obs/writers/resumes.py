"""A resume's entry in `run.json`, and the verdict that the replayed rows give it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..masking import masked
from ..observers.host import Host
from ..observers.observer import Observer, schedule_of
from ..problems import warn
from ..runs.info import jsonable
from ..runs.rows import Row
from .logbook import Logbook
from .replay import DIFFERS, TOLERANCE, TOLERANCE_ON_ACCELERATOR, Position, Replay, is_repeatable


class Resume:
    """`news` has what the entry says of changes, and `sources` the key of each custom value."""

    def __init__(
        self,
        book: Logbook,
        position: Position,
        news: Mapping[str, Any],
        modes: Mapping[str, str],
        sources: Mapping[str, str],
    ) -> None:
        self._book, self._position, self._sources = book, position, sources
        self._news = news
        self._changed = _without_secrets(news["changed"])
        self._replay = Replay(book.rewound_rows(), position, modes)

    def entry(self) -> dict[str, Any]:
        step, verdict = self._position.global_step, self._replay.verdict
        return {"global_step": step, **self._news, "changed": self._changed, "replay": verdict}

    def note_changes(self, changed: Mapping[str, Any], observers: Host) -> None:
        """A loader's are known only when its first pass opens."""
        self._changed = _without_secrets(changed)
        self._store(observers)

    def _store(self, observers: Host) -> None:
        resumes = [*self._book.info["resumes"][:-1], self.entry()]
        self._book.describe({"resumes": resumes})
        observers.annotate(resumes=resumes)

    def check(self, row: Row, logger: Observer) -> bool:
        """Compares a new row with the rewound ones. False once the verdict is final."""
        observers, replay, before = logger.observers, self._replay, self._replay.verdict
        left_out = self._decided_by_a_clock(observers) if row["kind"] != "result" else set()
        if row["kind"] == "step" and _is_on_a_clock(logger):
            left_out = set(row)
        on_cpu = observers.run.timing.device is None
        replay.check(row, left_out, TOLERANCE if on_cpu else TOLERANCE_ON_ACCELERATOR)
        if replay.verdict != before:
            self._store(observers)
        if replay.difference is not None and replay.verdict == DIFFERS:
            warn(self._complaint(row["global_step"], *replay.difference))
        return not replay.is_over(observers.clock.global_step)

    def _decided_by_a_clock(self, observers: Host) -> set[str]:
        timed = filter(_is_on_a_clock, observers)
        names = {f"{observers.run.prefix}{name}" for o in timed for name in o.value() or ()}
        sources = self._sources.items()
        return names | {label for label, key in sources if key in names or not is_repeatable(key)}

    def _complaint(self, step: int, name: str, old: Any, new: Any) -> str:
        new, old = (f"{v:.6g}" if isinstance(v, float) else f"{v!r:.60}" for v in (new, old))
        changes = f"the changes to {', '.join(self._changed)}; " if self._changed else ""
        return (
            f"The resume is not exact: the replay differs at step {step}, where {name!r} is {new} "
            f"and was {old} before the interruption. Likely causes: {changes}something with state "
            "that is not in the Checkpointer's objects, such as a scheduler, a random generator of "
            "your own or a counter; edited code or data; or operations that are not deterministic. "
            "If that value is a timing, give it a name that ends in _time."
        )


def _without_secrets(changed: Mapping[str, Any]) -> dict[str, Any]:
    return dict(masked(jsonable(changed)))


def _is_on_a_clock(observer: Observer) -> bool:
    return not schedule_of(observer).triggers.keys().isdisjoint({"seconds", "budget"})
