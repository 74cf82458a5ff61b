"""tabulate's formats, made to show a cell's text and never to obey it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import tabulate

# The raw formats differ from these only in that they escape nothing.
_ALIASES = {"markdown": "github", "latex_raw": "latex", "unsafehtml": "html"}

TEXT_FORMATS = sorted({*tabulate.tabulate_formats, *_ALIASES})

_LOOSE_UNDERSCORE = r"(?<![^\W_])_|_(?![^\W_])"  # Inside a word, as in step_time, it is inert.
_PUNCTUATION = rf"[!-+/:-@\[-^`{{-~]|(?<!\w)-|-(?!\w)|\.(?!\d)|{_LOOSE_UNDERSCORE}"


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
    form = _ALIASES.get(form, form)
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
