"""A run as a reader sees it: its description, how it stands, and its log so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..masking import masked
from .columns import by_kind
from .folder import TRIAL_PREFIX, in_use, own_file
from .history import History
from .info import INFO_FILE, flat_parameters, read_info
from .rows import PROGRESS_KEYS, ROWS_FILE, Cursor, Row, iter_batches, iter_rows
from .search import Search, read_search

if TYPE_CHECKING:
    from .curves import Curves, Tracing

RUNNING = "running"
INTERRUPTED = "interrupted"
UNCONFIRMED = "running (unconfirmed)"
UNKNOWN = "unknown"
MOVED = "moved or deleted"

_FIELDS = {
    "parameters": (dict, "an object"),
    "modes": (dict, "an object"),
    "status": (str, "text"),
    "stop_reason": (str, "text"),
    "global_step": (int, "a whole number"),
    "finished_epochs": (int, "a whole number"),
    "seconds": (int | float, "a number"),
    "findings": (list, "a list"),
    "resumes": (list, "a list"),
    "own_values": (list, "a list"),
    "own_since": (dict, "an object"),
    "windows": (dict, "an object"),
}
#: Any observer may annotate these names. What is no object is a user's own, and no view reads it.
_ANNOTATED = {"origin", "source", "time", "rerun", "script_lines", "classes", "hardest_samples"}
_ANNOTATED |= {"optimizers"}
_ENDINGS_OF_A_SEARCH = ("failed", "pruned", INTERRUPTED)
_MAY_HOLD_SECRETS = ("parameters", "resumes", "findings", "stop_reason", "script_lines")


class Run:
    """The run in `directory`. Its log is read by `load`, or piece by piece by `read_on`.

    `table_rows` bounds the epoch table, and `curves` says which curves to keep. `modes` says for
    some values whether "min" or "max" is best, whatever the run says. `search_in` reads a folder's
    search, and may be a cache that many trials share.
    """

    def __init__(
        self,
        directory: Path,
        *,
        table_rows: int | None = 0,
        curves: Tracing | None = None,
        modes: Mapping[str, str] | None = None,
        search_in: Callable[[Path], Search | None] = read_search,
    ) -> None:
        self.directory = directory
        self.info, self.status = read_standing(directory)
        self.name = str(self.info.get("name") or directory.resolve().name)
        #: The name of its folder, with as much of the path as tells it from the runs beside it.
        self.label = directory.resolve().name
        real = directory.resolve()
        trial = next((p for p in (real, *real.parents) if p.name.startswith(TRIAL_PREFIX)), None)
        #: The name of the trial's folder that is or holds `directory`, or else "".
        self.trial = trial.name if trial else ""
        self.search = search = search_in(trial.parent) if trial else None
        self._record = search.trials.get(self.trial) if search else None
        #: With nested names joined by dots.
        self.parameters: dict[str, Any] = {}
        #: The optimizers' settings, as in `Adam.lr`; and those together with the parameters.
        self.optimizers: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self._take_record()
        known = _modes(self.info)
        if search and search.objective and search.mode:
            known[search.objective] = search.mode
        self.history = History({**known, **(modes or {})}, table_rows)
        if search and search.objective and self._record and not self.has_log:
            self.history.take_score(search.objective, self._record.best, self._record.last)
        self.curves: Curves | None = None
        self._cursor = Cursor()
        if curves is not None:
            from . import curves as module  # It imports numpy, which tables start faster without.

            self.curves = module.Curves(curves)

    def _take_record(self) -> None:
        """A search knows of a failure after training, and of a trial that never logged."""
        record = self._record
        self.parameters = (record.parameters if record else {}) | _parameters(self.info)
        self.optimizers = flat_parameters(self.info.get("optimizers") or {})
        self.settings = self.optimizers | self.parameters
        if record and self.status == UNKNOWN:
            self.status = UNCONFIRMED if record.status == RUNNING else record.status
        elif record and self.status != RUNNING and record.status in _ENDINGS_OF_A_SEARCH:
            self.status = record.status

    @property
    def _log(self) -> Path:
        return own_file(self.directory, ROWS_FILE)

    @property
    def has_log(self) -> bool:
        return bool(self.info) or self._log.exists()

    @property
    def modes(self) -> dict[str, str]:
        return self.history.modes

    @property
    def global_step(self) -> int:
        """Where the job ended, which may be past its last row."""
        return self.info.get("global_step") or self.history.global_step

    @property
    def finished_epochs(self) -> int:
        """As the job wrote at its end. A killed job's, or an older version's, are in the rows."""
        if (written := self.info.get("finished_epochs")) is not None:
            return int(written)
        return self.history.epoch if self.status == "complete" else self.history.finished_epochs

    @property
    def counters(self) -> list[str]:
        """The keys under which the Logger counted. They are axes, and no results of the run.

        A user's own value may have such a name, and in format version 1 it always is the user's.
        """
        own = self.info.get("own_values") or ()
        return [key for key in PROGRESS_KEYS if key not in own and self.info.get("version", 0) > 1]

    @property
    def results(self) -> list[str]:
        """The keys of all that was logged, but for the counters."""
        counters = self.counters
        return [key for key in self.history.last if key not in counters]

    @property
    def changes(self) -> list[str]:
        """The names of what the script changed at any resume."""
        resumes = self.info.get("resumes") or ()
        return list(dict.fromkeys(name for each in resumes for name in each.get("changed") or ()))

    @property
    def seconds(self) -> float | None:
        """The run time, once the job has ended and written it."""
        return self.info.get("seconds") if self.info.get("status") != RUNNING else None

    @property
    def standing(self) -> str:
        """The status, with the reason for a stop."""
        reason = self.info.get("stop_reason")
        return f"{self.status} ({reason})" if reason else self.status

    @property
    def is_final(self) -> bool:
        """Whether a resume would train nothing, or there is nothing left to read."""
        stopped_for_good = self.standing.startswith("stopped (EarlyStopping")
        return stopped_for_good or self.status in ("complete", "pruned", MOVED)

    def load(self) -> Run:
        for _ in self.read_on():
            pass
        return self

    def read_on(self) -> Iterator[list[Row]]:
        """Takes in the rows written since the last call, and yields them in batches."""
        try:
            for rows in iter_batches(self._log, self._cursor):
                groups = by_kind(list(self._without_counts(rows)) if self._own_since else rows)
                self.history.add(rows, groups)
                if self.curves is not None:
                    for group in groups:
                        self.curves.add(group)
                yield rows
        except FileNotFoundError:
            return  # The job has logged nothing yet.
        except OverflowError:
            raise ValueError(
                f"{self._log} has a number too large for 64 bits, "
                f"before line {self._cursor.line}. Mend or delete that line."
            ) from None

    def rows(self) -> Iterator[Row]:
        """The log once more from its start, for what its summary does not keep."""
        logged = iter_rows(self._log) if self._cursor.offset else ()
        return self._without_counts(logged)

    @property
    def _own_since(self) -> dict[str, Any]:
        return self.info.get("own_since") or {}

    def _without_counts(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Until a user's value took a counter's name, the rows had the Logger's count under it."""
        own_since = self._own_since.items()
        for row in rows:
            at = row["global_step"]
            for key, (step, first) in own_since:
                if at < step or (at == step and row.get(key) != first):
                    row.pop(key, None)
            yield row

    def values_at_best(self, key: str) -> dict[str, Any]:
        """All that was logged at the step where `key` was best, with that step and its epoch."""
        if (best := self.history.best.get(key)) is None:
            return {}
        rows = [
            row
            for row in self.rows()
            if row["global_step"] == best.global_step
            and (best.global_step or row["epoch"] == best.epoch)
        ]
        # An epoch's values win over a step row's, and the row of the best itself over all.
        rows.sort(
            key=lambda r: (r["kind"] != "step", r["epoch"] == best.epoch, r.get(key) == best.value)
        )
        return {k: v for row in rows for k, v in row.items() if v is not None and k != "kind"}

    def refresh(self) -> bool:
        """Reads the status again. False if what was read so far no longer holds."""
        info, self.status = read_standing(self.directory)
        if self.info and not info:  # As `keep_local=False` leaves it, or a new run for an instant.
            self.status = RUNNING if in_use(self.directory) else MOVED
            return True
        before, self.info = self.info, info
        if self.status == RUNNING:  # What the search said was of an earlier attempt.
            self._record = self._record and self._record._replace(status=RUNNING)
        self._take_record()
        return (
            info.get("id") == before.get("id")
            and _modes(info) == _modes(before)
            and self._cursor.is_valid(self._log)
        )


def read_standing(directory: Path) -> tuple[dict[str, Any], str]:
    """The contents of `run.json`, and the status, which a killed job had no time to write."""
    info = _checked_info(directory)
    if info.get("status") != RUNNING:
        return info, info.get("status") or UNKNOWN
    try:
        if in_use(directory):
            return info, RUNNING
    except OSError:  # Trying the lock takes the right to write.
        return info, UNCONFIRMED
    info = _checked_info(directory)  # The job may have ended since the first look.
    status = info.get("status") or UNKNOWN
    return info, INTERRUPTED if status == RUNNING else status


def _checked_info(directory: Path) -> dict[str, Any]:
    info, path = read_info(directory), own_file(directory, INFO_FILE)
    for field, (kind, what) in _FIELDS.items():
        value = info.get(field)
        if value is not None and not isinstance(value, kind):
            raise ValueError(f"{path} is damaged: {field} is {value!r:.40}, not {what}.")
    for field in ("findings", "resumes"):
        for entry in info.get(field) or ():
            if not _is_entry(entry):
                raise ValueError(
                    f"{path} is damaged: {field} holds {entry!r:.60}. Mend or delete that entry."
                )
    info = {k: v for k, v in info.items() if k not in _ANNOTATED or isinstance(v, dict)}
    # An earlier version stored secrets as they were.
    return info | {field: masked(info[field]) for field in _MAY_HOLD_SECRETS if field in info}


def _is_entry(entry: Any) -> bool:
    changed = (entry.get("changed") or {}) if isinstance(entry, dict) else None
    return isinstance(changed, dict) and all(
        isinstance(pair, list) and len(pair) == 2 for pair in changed.values()
    )


def _parameters(info: Mapping[str, Any]) -> dict[str, Any]:
    return flat_parameters(info.get("parameters") or {})


def _modes(info: Mapping[str, Any]) -> dict[str, str]:
    return {key: mode for key, mode in (info.get("modes") or {}).items() if mode in ("min", "max")}
