"""Tables for people: their cells, and how they fit a terminal or a notebook."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..runs.columns import is_number
from ..runs.formatting import format_value, printable
from .markup import lay_out

_LIST_WIDTH = 40
_NARROWEST = 12
_WORD = re.compile(r"\([^()]{,16}\) ?|.*?(?:[ _/]|\.(?!\d)|$)")
_GAP = 2


class Cell(NamedTuple):
    """A value, and the key or number of digits to round it by. With neither it is exact.

    `suffix` follows the value where people read it, as the deviation follows a mean. `short`
    stands for the text in a table that would be too wide.
    """

    value: Any
    key: str | None = None
    digits: int | None = None
    suffix: str = ""
    short: str = ""

    @property
    def text(self) -> str:
        if self.value is None:
            return ""
        if self.digits is not None and _looks_computed(self.value):
            return repr(float(f"{self.value:.{self.digits}g}"))
        if self.key is None:
            return exact(self.value)
        text = format_value(self.key, self.value)
        if isinstance(self.value, list) and len(text) > _LIST_WIDTH:
            return text[:_LIST_WIDTH].rpartition(" ")[0] + " ..."
        return text + self.suffix


def _looks_computed(value: Any) -> bool:
    """A number that a person typed, such as a decay of 0.99995, means every digit."""
    return isinstance(value, float) and float(f"{value:.10g}") != value


def exact(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return printable(text)


def parameter_cell(value: Any) -> Cell:
    """A parameter that is set to null differs from one that is missing."""
    return Cell("null" if value is None else value)


@dataclass(frozen=True)
class Table:
    """`key_columns` leading columns say which row is which. A list of facts has empty headers."""

    headers: list[str]
    rows: list[list[Cell]]
    key_columns: int = 1

    @property
    def titles(self) -> list[str]:
        return [printable(header) for header in self.headers]

    @property
    def has_head(self) -> bool:
        return any(self.headers)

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


def as_plain_text(tables: Sequence[Table], width: int | None) -> str:
    """The tables one below the other, within `width` columns if that is given."""
    return "\n\n".join(fitted(t, width) if width else as_text(t, "simple") for t in tables)


def as_html(tables: Sequence[Table]) -> str:
    """For a notebook, which would align every cell to the right unless each says otherwise."""

    def line(tag: str, texts: list[str], numeric: list[bool]) -> str:
        sides = ("right" if number else "left" for number in numeric)
        cells = (
            f'<{tag} style="text-align: {side}; padding: .3em .6em">{html.escape(text)}</{tag}>'
            for text, side in zip(texts, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    parts = []
    for table in tables:
        numeric = table.numeric
        head = f"<thead>{line('th', table.titles, numeric)}</thead>" if table.has_head else ""
        body = "\n".join(line("td", row, numeric) for row in table.texts)
        parts.append(f'<table style="margin: 0 0 1em">{head}<tbody>\n{body}\n</tbody></table>')
    # The classes keep Jupyter from typesetting what stands between two dollar signs.
    return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(parts) + "\n</div>"


def fitted(table: Table, width: int) -> str:
    """The table within `width` columns: text wraps, and columns go on in a block below."""
    titles, texts, numeric, keys = table.titles, table.texts, table.numeric, table.key_columns
    if _total(_widths(titles, texts)) > width:
        texts = [[cell.short or cell.text for cell in row] for row in table.rows]
    widths = _widths(titles, texts)
    least = _widths([max(_WORD.findall(title), key=len) for title in titles], texts)
    for index in sorted(range(len(widths)), key=lambda i: least[i] - widths[i]):
        if _total(widths) > width:  # Titles wrap, first those with the most to gain.
            widths[index] = least[index]
    if _total(widths) > width:
        widths[:keys] = [min(each, max(width // 2 // keys, _NARROWEST)) for each in widths[:keys]]
        widest = max(range(len(widths)), key=lambda i: 0 if numeric[i] or i < keys else widths[i])
        spare = widths[widest] - max(_total(widths) - width, 0)
        if not numeric[widest] and spare >= _NARROWEST:
            widths[widest] = spare
    room = max(width - _total(widths[:keys]) - _GAP, _NARROWEST)
    widths[keys:] = [min(each, room) for each in widths[keys:]]
    blocks = []
    for block in _blocks(widths, keys, room):
        columns = [*range(keys), *block]
        headers = [_wrap(titles[i], widths[i]) for i in columns]
        rows = [[_wrap(row[i], widths[i]) for i in columns] for row in texts]
        blocks.append(lay_out(headers, rows, [numeric[i] for i in columns], "simple"))
    return "\n\n".join(blocks)


def _widths(titles: list[str], texts: list[list[str]]) -> list[int]:
    return [
        max([len(title), *map(len, column)]) for title, *column in zip(titles, *texts, strict=True)
    ]


def _total(widths: list[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _wrap(text: str, width: int) -> str:
    """Unlike textwrap, this keeps "epoch 5" together, and breaks a name that is too long after
    its underscores and dots.
    """
    words = [
        part
        for word in re.findall(r"\([^()]{,16}\)\S* *|\S+(?: \d\S*)? *", text)
        for part in (_WORD.findall(word) if len(word.rstrip()) > width else [word])
    ]
    lines = [""]
    for word in words if len(text) > width else [text]:
        for start in range(0, len(word), width):
            piece = word[start : start + width]
            if len(lines[-1]) + len(piece.rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def _blocks(widths: list[int], first: int, room: int) -> Iterator[range]:
    used = 0
    for index in range(first, len(widths)):
        if used and used + widths[index] > room:
            yield range(first, index)
            first, used = index, 0
        used += widths[index] + _GAP
    yield range(first, len(widths))
