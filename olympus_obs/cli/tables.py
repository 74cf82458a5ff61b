"""Tables, and their forms: text for people, and CSV, TSV and JSON for programs."""

from __future__ import annotations

import csv
import json
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..runs.formatting import format_value, printable, spreadsheet_cell
from ..runs.history import is_number
from ..runs.info import jsonable
from .markup import TEXT_FORMATS, lay_out

DELIMITERS = {"csv": ",", "tsv": "\t"}
DATA_FORMATS = (*DELIMITERS, "json")
FORMATS = sorted({*TEXT_FORMATS, *DATA_FORMATS})

_GAP = 2
_HEADER_PADDING = 2  # tabulate adds this to every header.


class Cell(NamedTuple):
    """A value, and the key that says how to round it. With no key it is shown exactly."""

    value: Any
    key: str | None = None

    @property
    def text(self) -> str:
        if self.value is None:
            return ""
        if self.key is None:
            return exact(self.value)
        return format_value(self.key, self.value)


def exact(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text)


def parameter_cell(value: Any) -> Cell:
    """A parameter that is set to null differs from one that is missing."""
    return Cell("null" if value is None else value)


@dataclass(frozen=True)
class Table:
    """`key_columns` leading columns say which row is which."""

    headers: list[str]
    rows: list[list[Cell]]
    key_columns: int = 1

    @property
    def titles(self) -> list[str]:
        return [printable(header) for header in self.headers]

    @property
    def numeric(self) -> list[bool]:
        return [
            all(row[index].value is None or is_number(row[index].value) for row in self.rows)
            for index in range(len(self.headers))
        ]

    @property
    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.rows]


def as_text(table: Table, form: str) -> str:
    return lay_out(table.titles, table.texts, table.numeric, form)


def fitted(table: Table, width: int) -> str:
    """The table within `width` columns: long cells wrap, and columns go on in a block below."""
    lines, numeric, keys = [table.titles, *table.texts], table.numeric, table.key_columns
    widths = [
        max([len(title) + _HEADER_PADDING, *map(len, texts)])
        for title, *texts in zip(*lines, strict=True)
    ]
    if sum(widths) + _GAP * (len(widths) - 1) > width:
        widths[:keys] = [min(each, max(width // 2 // keys, 8)) for each in widths[:keys]]
    room = max(width - sum(widths[:keys]) - _GAP * keys, 8)
    # One long text, such as a list, should wrap rather than push the numbers to another block.
    for index in range(keys, len(widths)):
        others = sum(widths[keys:]) - widths[index] + _GAP * (len(widths) - keys - 1)
        limit = room if numeric[index] else min(room, max(room - others, room // 2))
        widths[index] = min(widths[index], limit)
    blocks = []
    for block in _blocks(widths, keys, room):
        columns = [*range(keys), *block]
        titles = [_wrap(lines[0][i], widths[i] - _HEADER_PADDING) for i in columns]
        rows = [[_wrap(line[i], widths[i]) for i in columns] for line in lines[1:]]
        blocks.append(lay_out(titles, rows, [numeric[i] for i in columns], "simple"))
    return "\n\n".join(blocks)


def _wrap(text: str, width: int) -> str:
    return text if len(text) <= width else textwrap.fill(text, width)


def _blocks(widths: list[int], first: int, room: int) -> Iterator[range]:
    used = 0
    for index in range(first, len(widths)):
        if used and used + widths[index] > room:
            yield range(first, index)
            first, used = index, 0
        used += widths[index] + _GAP
    yield range(first, len(widths))


def write_delimited(table: Table, form: str) -> None:
    writer = csv.writer(sys.stdout, delimiter=DELIMITERS[form], lineterminator="\n")
    writer.writerow(map(spreadsheet_cell, table.titles))
    writer.writerows([_field(cell.value) for cell in row] for row in table.rows)


def _field(value: Any) -> object:
    return value if value is None or is_number(value) else spreadsheet_cell(exact(value))


def write_json(document: Any) -> None:
    print(json.dumps(jsonable(document), indent=2, allow_nan=False))
