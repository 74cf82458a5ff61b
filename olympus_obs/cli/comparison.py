"""Several runs in one table: a row for each, with the parameters that differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runs.columns import is_number
from ..runs.run import Run
from .keys import all_keys, checked, headlines, numeric_keys
from .summary import facts
from .tables import Cell, Table, exact, parameter_cell


class _Column(NamedTuple):
    header: str
    cells: list[Cell]
    descending: bool = False


def differing_parameters(runs: Sequence[Run]) -> list[str]:
    parameters = [run.parameters for run in runs]

    def identity(of: dict[str, Any], name: str) -> tuple[bool, bool, Any]:
        return name in of, isinstance(of.get(name), bool), of.get(name)  # True == 1 in Python.

    return [
        name
        for name in dict.fromkeys(name for each in parameters for name in each)
        if any(identity(each, name) != identity(parameters[0], name) for each in parameters)
    ]


def _digits_that_differ(numbers: set[float]) -> int | None:
    """Tuners draw 17 digits. Four are shown, or as many as tell the runs apart."""
    enough = (d for d in range(4, 17) if len({f"{n:.{d}g}" for n in numbers}) == len(numbers))
    return next(enough, None)


class Comparison:
    """`runs` side by side. A value's column holds its best if it has one, unless `last`."""

    def __init__(
        self,
        runs: Sequence[Run],
        keys: Sequence[str] | None = None,
        *,
        sort: str | None = None,
        reverse: bool = False,
        last: bool = False,
    ) -> None:
        self._runs = runs
        self._last = last
        self._parameters = differing_parameters(runs)
        values = all_keys(runs)
        self._keys = checked(keys, values) if keys else headlines(numeric_keys(runs))
        order = list(range(len(runs)))
        self._order = self._sorted(sort, reverse) if sort else order[::-1] if reverse else order

    def table(self) -> Table:
        name, status, *progress = self._fact_columns()
        parameters = [self._parameter_column(name) for name in self._parameters]
        columns = [name, status, *parameters, *map(self._value_column, self._keys), *progress]
        rows = [[column.cells[index] for column in columns] for index in self._order]
        return Table([column.header for column in columns], rows)

    def document(self) -> list[dict[str, Any]]:
        return [self._entry(self._runs[index]) for index in self._order]

    def _entry(self, run: Run) -> dict[str, Any]:
        parameters, last, best = run.parameters, run.history.last, run.history.best
        return {
            "run": run.label,
            **facts(run),
            "parameters": {n: parameters[n] for n in self._parameters if n in parameters},
            "last": {key: last[key].value for key in self._keys if key in last},
            "best": {key: best[key].value for key in self._keys if key in best},
        }

    def _fact_columns(self) -> list[_Column]:
        known = [facts(run) | {"run": run.label} for run in self._runs]
        names = ["run", "status", "epoch", "global_step", "run_time"]
        return [
            _Column(name, [Cell(each[name], name) for each in known])
            for name in names
            if name == "global_step" or any(each[name] for each in known)
        ]

    def _parameter_column(self, name: str) -> _Column:
        taken = name in (column.header for column in self._fact_columns())
        parameters = [run.parameters for run in self._runs]
        cells = [parameter_cell(each[name]) if name in each else Cell(None) for each in parameters]
        digits = _digits_that_differ({cell.value for cell in cells if type(cell.value) is float})
        cells = [cell._replace(digits=digits) for cell in cells]
        return _Column(f"parameter {name}" if taken else name, cells)

    def _value_column(self, key: str) -> _Column:
        modes = {run.modes.get(key) for run in self._runs if key in run.history.last}
        # One run's best beside another's last would favour the first.
        use_best = not self._last and modes in ({"min"}, {"max"})
        # A value that was never finite has no best, and shows as it last was.
        found = [
            (r.history.last | (r.history.best if use_best else {})).get(key) for r in self._runs
        ]
        cells = [Cell(None if reading is None else reading.value, key) for reading in found]
        header = f"{'best' if use_best else 'last'} {key}"
        return _Column(header, cells, descending=modes - {None} == {"max"})

    def _sorted(self, key: str, reverse: bool) -> list[int]:
        column = self._sort_column(key)
        values = [cell.value for cell in column.cells]
        ranked = [i for i, value in enumerate(values) if value is not None and value == value]
        numbers = [i for i in ranked if is_number(values[i])]
        texts = [i for i in ranked if not is_number(values[i])]
        numbers.sort(key=values.__getitem__, reverse=column.descending != reverse)
        texts.sort(key=lambda i: exact(values[i]), reverse=reverse)
        return list(dict.fromkeys([*numbers, *texts, *range(len(values))]))  # NaN and gaps last.

    def _sort_column(self, key: str) -> _Column:
        shown = [
            *self._fact_columns(),
            *map(self._parameter_column, self._parameters),
            *map(self._value_column, self._keys),
        ]
        if column := next((column for column in shown if column.header == key), None):
            return column
        values = all_keys(self._runs)
        if key in values:
            self._keys = list(dict.fromkeys([key, *self._keys]))  # In view in a narrow terminal.
            return self._value_column(key)
        parameters = [name for run in self._runs for name in run.parameters]
        names = [*values, *parameters, *(column.header for column in self._fact_columns())]
        checked([key], list(dict.fromkeys(names)), "value or parameter")
        return self._parameter_column(key)
