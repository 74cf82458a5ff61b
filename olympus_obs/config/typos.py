"""What editors, web pages and keyboards do to a file, where a parser would not name the cause."""

from __future__ import annotations

import re
import unicodedata

#: Characters that look like a space or like nothing, and that YAML takes for letters.
_BLANK = "[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
_CURLY = "[\u2018\u2019\u201c-\u201e]"
_DASH = "[\u2010-\u2015\u2212]"
_WIDE_COLON = "\uff1a"

_RETYPE = "it has {character}, which is not a plain space. Type that part again"
_STRAIGHTEN = "it has {character}, which is not a quote. Use straight quotes"
_BACKSLASH = "a backslash in double quotes starts an escape. Write the path with /"

_IN_ANY_FILE = {
    f"({_BLANK})": _RETYPE,
    f"({_CURLY})": _STRAIGHTEN,
    f"({_DASH}|{_WIDE_COLON}|\uff0c)": "it has {character}. Use the plain character",
    r"^```": "it has Markdown's ``` lines. Delete them",
    r"^(?:<{7}|={7}|>{7})": "it has the marks of a merge conflict",
    r"\\rtf1": "it was saved as rich text. Save it as plain text",
    r'"[^"\n]*[\w:.]\\[\w ]': _BACKSLASH,
}
_IN_YAML = {
    r"^ *\t": "indent with spaces, not tabs",
    r"[:-] +[@`%*]": "quote text that starts with @, `, % or *",
    r"^[ -]*\w+(?::\w| *=)": "write `key: value`, with a space after the colon",
}
_IN_JSON = {
    r"(?:^|\s)(?://|/\*|#)": "JSON has no comments. Delete them, or use YAML",
    r",\s*[}\]]": "JSON allows no comma after the last item",
    r"'|\b(?:True|False|None)\b": "JSON has double quotes, true, false and null, unlike Python",
    r"\A\s*\Z": "it is empty",
}
#: In an unquoted value, these stand where YAML needs a space, and so change the structure.
_FOR_A_SPACE = rf"\A(?:-|[\w.-]+ ?:)?({_BLANK})"
_SUSPICIOUS = {
    r"\ANone\Z": "Python's None is written null. If you mean the word, quote it",
    rf"({_BLANK})(?:\Z|#)": _RETYPE,
    rf"\A({_CURLY}).*{_CURLY}\Z": _STRAIGHTEN,
    rf"\A(?:[\d.]+[eE])?({_DASH})[\d.]+\Z": "it has {character}, which is not a minus. Use -",
    rf"\A[A-Za-z_]+({_WIDE_COLON})": "it has {character}. After a key, use a plain colon",
}


def _first(causes: dict[str, str], text: str) -> str | None:
    for pattern, cause in causes.items():
        if found := re.search(pattern, text, re.MULTILINE):
            odd = next(filter(None, found.groups()), None)
            name = odd and f"the character U+{ord(odd):04X} ({unicodedata.name(odd).lower()})"
            return cause.format(character=name)
    return None


def likely_cause(text: str, line: int, is_json: bool) -> str:
    """A sentence on why a parser stopped at `line`, or nothing. It may have stopped a line late."""
    nearby = "\n".join(each[:1000] for each in text.splitlines()[max(0, line - 2) : line])
    cause = _first(_IN_ANY_FILE | (_IN_JSON if is_json else _IN_YAML), nearby)
    return f" Likely cause: {cause}." if cause else ""


def false_space(unquoted: str) -> str | None:
    """Why this piece of YAML cannot have the structure that it seems to have."""
    return _first({_FOR_A_SPACE: _RETYPE}, unquoted)


def suspicion(value: str, quoted: bool) -> str | None:
    """Why this text may not be what its author sees."""
    if quoted:  # "C:\new" is valid, and holds a line break.
        return _first({r"\A[A-Za-z]:[\0-\x1f]": _BACKSLASH}, value)
    return _first(_SUSPICIOUS, value)
