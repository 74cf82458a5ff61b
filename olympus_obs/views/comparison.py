"""Several runs in one table: a row for each run or group, with the parameters that differ."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runs.columns import is_number
from ..runs.finding import listing, natural_order
from ..runs.formatting import format_value, printable
from ..runs.run import Run
from ..runs.search import Search
from .groups import (
    Group,
    Spread,
    differing_parameters,
    edited_settings,
    group_runs,
    parameter_names,
    spread,
)
from .keys import all_keys, checked, headlines, numeric_keys
from .layout import Cell, Table, exact, parameter_cell
from .summary import facts

_PROGRESS = ("epoch", "global_step", "run_time")
_SEED = re.compile(r"(.*[._-])?seed", re.IGNORECASE)


class _Column(NamedTuple):
    header: str
    cells: list[Cell]
    descending: bool = False
    #: For CSV, where a cell of several numbers becomes a column for each.
    parts: Sequence[_Column] = ()


def _digits_that_differ(numbers: set[float]) -> int | None:
    """Tuners draw 17 digits. Four are shown, or as many as tell the runs apart."""
    enough = (d for d in range(4, 17) if len({f"{n:.{d}g}" for n in numbers}) == len(numbers))
    return next(enough, None)


class Comparison:
    """`runs` side by side, or with `groups`, the mean and deviation of each group of them.

    A value's column holds its best if it has one. `last` asks for the last values, and `at_best`
    for those of the step where that value was best, and for any that was measured only once. The
    trials of a search are ranked by its objective unless `sort` names something else.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        keys: Sequence[str] | None = None,
        *,
        sort: str | None = None,
        reverse: bool = False,
        last: bool = False,
        at_best: str | None = None,
        groups: Sequence[Group] | None = None,
    ) -> None:
        self._runs, self._last, self._at_best, self._grouped = runs, last, at_best, bool(groups)
        if groups:
            self._parameters = list(dict.fromkeys(n for group in groups for n in group.parameters))
        else:
            self._parameters = differing_parameters(runs)
            unseeded = [name for name in self._parameters if not _SEED.fullmatch(name)]
            self._parameters += edited_settings(runs, unseeded)
        self._rows = [group.runs for group in groups] if groups else [[run] for run in runs]
        self._facts = {run: facts(run) | {"run": run.label} for run in runs}
        self._best = {run: run.history.best for run in runs}
        self._keys = checked(keys, all_keys(runs)) if keys else headlines(numeric_keys(runs))
        self._chosen: dict[Run, dict[str, Any]] = {}
        self._once: list[str] = []
        if at_best is not None:
            self._choose_steps(at_best, shows_all=not keys)
        self._standing, self._progress = self._standing_columns(), self._progress_columns()
        order = list(range(len(self._rows)))
        if sort is None and (search := common_search(runs)) and search.objective in self._keys:
            sort = search.objective
        self._order = self._sorted(sort, reverse) if sort else order[::-1] if reverse else order

    def _choose_steps(self, key: str, shows_all: bool) -> None:
        scored = list(dict.fromkeys(name for best in self._best.values() for name in best))
        if key not in scored:
            is_unsaid = key in numeric_keys(self._runs) and not any(
                key in r.modes for r in self._runs
            )
            advice = " To say whether lower or higher is better, add --mode min or max." * is_unsaid
            raise ValueError(
                f"--at-best is {key!r}, which has no best value in these runs. "
                f"These have one: {listing(scored)}.{advice}"
            )
        self._chosen = {run: run.values_at_best(key) for run in self._runs}
        for name in (name for name in self._keys if name != key):
            having = [run for run in self._runs if name in run.history.last]
            if all(run.history.measured_once(name) for run in having):
                self._once.append(name)
                for run in having:
                    self._chosen[run][name] = run.history.last[name].value
        if shows_all:
            there = [k for k in self._keys if any(k in each for each in self._chosen.values())]
            self._keys = list(dict.fromkeys([key, *there]))

    def table(self, for_programs: bool = False) -> Table:
        standing = self._standing
        parameters = [self._parameter_column(name) for name in self._parameters]
        lead = [*parameters, *standing] if self._grouped else [*standing, *parameters]
        columns = [*lead, *map(self._value_column, self._keys), *self._progress]
        if for_programs:
            columns = [part for column in columns for part in column.parts or [column]]
        rows = [[column.cells[index] for column in columns] for index in self._order]
        naming = max(len(parameters), 1) if self._grouped else 1
        return Table([column.header for column in columns], rows, key_columns=min(naming, 3))

    def document(self) -> list[dict[str, Any]]:
        return [self._entry(self._rows[index]) for index in self._order]

    def _entry(self, runs: list[Run]) -> dict[str, Any]:
        first = runs[0]
        entry: dict[str, Any] = {"run": first.label, **facts(first)}
        if self._grouped:
            entry = {"runs": [self._facts[run] for run in runs], "count": len(runs)}
        names = [name for name in self._parameters if name in first.settings]
        entry["parameters"] = {name: first.settings[name] for name in names}
        for which in ("last", "best", *(["at_best"] if self._chosen else [])):
            entry[which] = {}
            for key in [*self._keys, *(_PROGRESS[:2] if which == "at_best" else ())]:
                # Alone, a run with no best has none. In a group, it must not drop out of the mean.
                if which == "best" and not any(key in self._best[run] for run in runs):
                    continue
                values = [self._value(run, key, which) for run in runs]
                if self._grouped and (found := _spread(values)):
                    entry[which][key] = {"mean": found.mean, "std": found.std, "count": found.n}
                elif not self._grouped and values[0] is not None:
                    entry[which][key] = values[0]
        if self._once:
            entry["measured_once"] = self._once
        return entry

    def _value(self, run: Run, key: str, which: str) -> Any:
        if which == "at_best":
            if key == self._at_best and key not in self._chosen[run]:
                return self._value(run, key, "best")
            return self._chosen[run].get(key)
        # A value that was never finite has no best, and shows as it last was.
        reading = (which == "best" and self._best[run].get(key)) or run.history.last.get(key)
        return reading.value if reading else None

    # The columns

    def _standing_columns(self) -> list[_Column]:
        def texts(runs: list[Run], name: str) -> Any:
            counts = Counter(self._facts[run].get(name) for run in runs)
            if len(counts) == 1:
                return next(iter(counts))
            if name == "changed":
                return "; ".join(f"{text} in {n}" for text, n in counts.items() if text)
            return ", ".join(f"{n} {text}" for text, n in counts.items())

        names = ["status", *(["changed"] if any(run.changes for run in self._runs) else [])]
        first = (
            _Column("runs", [Cell(len(runs), "") for runs in self._rows])
            if self._grouped
            else _Column("run", [Cell(run.label, "") for (run,) in self._rows])
        )
        return [first, *(_Column(n, [Cell(texts(r, n), "") for r in self._rows]) for n in names)]

    def _progress_columns(self) -> list[_Column]:
        known = self._chosen or self._facts
        return [
            self._range_column(name, [[known[run].get(name) for run in r] for r in self._rows])
            for name in _PROGRESS
            if name == "global_step" or any(each.get(name) for each in known.values())
        ]

    def _range_column(self, name: str, values: list[list[Any]]) -> _Column:
        """How far the runs of each row went, which shows if a mean is over unequal ones."""
        numbers = [list(filter(is_number, each)) for each in values]
        low, high = ([Cell(pick(n, default=None), name) for n in numbers] for pick in (min, max))
        cells = [
            a if a.text == b.text else a._replace(suffix=f" to {b.text}")
            for a, b in zip(low, high, strict=True)
        ]
        parts = [_Column(f"{name} min", low), _Column(f"{name} max", high)]
        return _Column(name, cells, parts=parts if self._grouped else ())

    def _parameter_column(self, name: str) -> _Column:
        taken = name in (column.header for column in (*self._standing, *self._progress))
        parameters = [runs[0].settings for runs in self._rows]
        cells = [parameter_cell(each[name]) if name in each else Cell(None) for each in parameters]
        digits = _digits_that_differ({cell.value for cell in cells if type(cell.value) is float})
        cells = [cell._replace(digits=digits) for cell in cells]
        return _Column(f"parameter {name}" if taken else name, cells)

    def _value_column(self, key: str) -> _Column:
        modes = {run.modes.get(key) for run in self._runs if key in run.history.last}
        # One run's best beside another's last would favour the first.
        which = "best" if not self._last and modes in ({"min"}, {"max"}) else "last"
        header = f"{which} {key}"
        if self._chosen:
            which, header = "at_best", f"best {key}" if key == self._at_best else key
            header += " (measured once)" * (key in self._once)
        values = [[self._value(run, key, which) for run in runs] for runs in self._rows]
        descending = modes - {None} == {"max"}
        if not self._grouped:
            return _Column(header, [Cell(value, key) for (value,) in values], descending)
        spreads = list(map(_spread, values))
        cells = [_mean_cell(key, s, len(r)) for s, r in zip(spreads, self._rows, strict=True)]
        parts = [
            _Column(f"{header} {part}", [Cell(s[index] if s else None) for s in spreads])
            for index, part in enumerate(("mean", "std", "count"))
        ]
        return _Column(header, cells, descending, parts)

    # The order

    def _sorted(self, key: str, reverse: bool) -> list[int]:
        column = self._sort_column(key)
        values = [cell.value for cell in column.cells]
        ranked = [i for i, value in enumerate(values) if value is not None and value == value]
        if (search := common_search(self._runs)) and key == search.objective:
            ranked = [i for i in ranked if any(run.status != "failed" for run in self._rows[i])]
        numbers = [i for i in ranked if is_number(values[i])]
        texts = [i for i in ranked if not is_number(values[i])]
        numbers.sort(key=values.__getitem__, reverse=column.descending != reverse)
        texts.sort(key=lambda i: natural_order(exact(values[i])), reverse=reverse)
        return list(dict.fromkeys([*numbers, *texts, *range(len(values))]))  # NaN and gaps last.

    def _sort_column(self, key: str) -> _Column:
        known = [*self._standing, *self._progress]
        shown = [*known, *map(self._parameter_column, self._parameters)]
        shown += [self._value_column(k) for k in self._keys if k != key]
        if column := next((column for column in shown if column.header == key), None):
            return column
        values = all_keys(self._runs)
        if key in values:
            self._keys = list(dict.fromkeys([key, *self._keys]))  # In view in a narrow terminal.
            return self._value_column(key)
        names = [*values, *parameter_names(self._runs), *(column.header for column in known)]
        checked([key], list(dict.fromkeys(names)), "value or parameter")
        return self._parameter_column(key)


class Captioned(NamedTuple):
    caption: str
    table: Table


def over_seeds(
    runs: Sequence[Run], keys: Sequence[str] | None, at_best: str | None = None
) -> Captioned | None:
    """The mean and deviation of each setting, if some of `runs` differ only in a seed."""
    seeds = [name for name in differing_parameters(runs) if _SEED.fullmatch(name)]
    groups, doubts = group_runs(runs, seeds) if seeds else ([], [])
    if all(len(group.runs) == 1 for group in groups):
        return None
    caption = " ".join([f"Mean ± standard deviation over {', '.join(seeds)}.", *doubts])
    table = Comparison(runs, keys, at_best=at_best, groups=groups).table()
    return Captioned(printable(caption), table)


def common_search(runs: Sequence[Run]) -> Search | None:
    """The search whose trials `runs` are, if they are all of one."""
    search, *others = {run.search for run in runs}
    return None if others else search


def _spread(values: list[Any]) -> Spread | None:
    numbers = list(filter(is_number, values))
    return spread(numbers) if numbers else None


def _mean_cell(key: str, found: Spread | None, runs: int) -> Cell:
    if found is None:
        return Cell(None)
    deviation = "" if found.std is None else f" ± {format_value(key, found.std)}"
    # As in a paper, the deviation has as many decimals as its mean.
    plain = re.fullmatch(r"-?\d+\.(\d+)", format_value(key, found.mean))
    if plain and found.std is not None:
        deviation = f" ± {found.std:.{len(plain[1])}f}"
    return Cell(found.mean, key, suffix=deviation + f" (n={found.n})" * (found.n < runs))
