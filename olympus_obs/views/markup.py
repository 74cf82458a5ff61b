"""tabulate's formats, made to show a cell's text and never to obey it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import chain
from operator import call

# The raw formats differ from these only in that they escape nothing.
_ALIASES = {"markdown": "github", "latex_raw": "latex", "unsafehtml": "html"}

_LOOSE_UNDERSCORE = r"(?<![^\W_])_|_(?![^\W_])"  # Inside a word, as in step_time, it is inert.
_PUNCTUATION = rf"[!-+/:-@\[-^`{{-~]|(?<!\w)-|-(?!\w)|\.(?!\d)|{_LOOSE_UNDERSCORE}"


def text_formats() -> set[str]:
    import tabulate

    return {*tabulate.tabulate_formats, *_ALIASES}


def _entity(match: re.Match[str]) -> str:
    return f"&#{ord(match[0])};"


def _markdown(text: str) -> str:
    # Not every dialect takes a backslash before these, but all take entities.
    return re.sub(
        r"[&<>|~$]", _entity, re.sub(rf"[\\`*\[\]]|{_LOOSE_UNDERSCORE}", r"\\\g<0>", text)
    )


def _wiki(text: str) -> str:
    return re.sub(_PUNCTUATION, _entity, text)


def _rst(text: str) -> str:
    return re.sub(_PUNCTUATION, r"\\\g<0>", text)


def _org(text: str) -> str:
    # Org has no escape character: markup is broken up with zero-width spaces.
    parts = (re.sub(_PUNCTUATION, "\u200b\\g<0>\u200b", part) for part in text.split("|"))
    return r"\vert{}".join(parts)


# tabulate escapes HTML and LaTeX itself, and its other formats are plain text.
_ESCAPES: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("github", "pipe", "colon_grid"), _markdown),
    **dict.fromkeys(("asciidoc", "jira", "mediawiki", "moinmoin", "textile", "youtrack"), _wiki),
    "rst": _rst,
    "orgtbl": _org,
}


def lay_out(
    headers: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool], form: str
) -> str:
    """A table of printable text. `numeric` columns hold only numbers, and align to the right."""
    is_plain = all(text.isascii() and text.isprintable() for text in chain(headers, *rows))
    if form == "simple" and rows and is_plain:
        return _simple(headers, rows, numeric)
    return _tabulated(headers, rows, numeric, _ALIASES.get(form, form))


def _simple(headers: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> str:
    """tabulate's "simple" for ASCII cells of one line. `run` ends sooner without that import."""
    lines = [[text.strip() for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headers, *lines, strict=True)]
    if any(headers):
        lines[:0] = list(headers), ["-" * width for width in widths]
    sides = [str.rjust if number else str.ljust for number in numeric]
    return "\n".join("  ".join(map(call, sides, line, widths)).rstrip() for line in lines)


def _tabulated(
    headers: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool], form: str
) -> str:
    import tabulate

    if form == "simple" and not any(headers):
        form, headers = "plain", []
    if escape := _ESCAPES.get(form):
        headers = [escape(header) for header in headers]
        rows = [
            [text if number else escape(text) for text, number in zip(row, numeric, strict=True)]
            for row in rows
        ]
    align = ["right" if number else "left" for number in numeric]
    # By default every header gains two spaces, and a usual epoch table outgrows 80 columns.
    padding, tabulate.MIN_PADDING = tabulate.MIN_PADDING, 0 if form == "simple" else 2
    try:
        table = tabulate.tabulate(rows, headers, form, disable_numparse=True, colalign=align)
    finally:
        tabulate.MIN_PADDING = padding
    if form.startswith("latex"):
        # The \\ that ends a row would take a [ or * that starts the next as its argument.
        return re.sub(r"(?m)^ *(?=[\[*])", " {}", table)
    return str(table)
