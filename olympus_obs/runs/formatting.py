"""Values as a person reads them, the same in tables, bars and text logs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from .modes import SCRIPT_PREFIX

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_line(line: str) -> str:
    """A line of source or output, which keeps its tabs."""
    return "\t".join(map(printable, line.split("\t")))


def spreadsheet_cell(value: object) -> object:
    """`value`, with a quote before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + value
    return value


def format_number(number: float) -> str:
    """Four significant digits, or all the whole ones."""
    if isinstance(number, int) or 999.95 <= abs(number) < 1e15:
        return f"{number:,.0f}"
    return f"{number:#.4g}" if number else "0"


def format_duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return str(seconds)
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us" if seconds else "0 s"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole:02}"


def format_span(seconds: float) -> str:
    """A duration in a sentence, where `1:02:05` would have to be worked out."""
    if not 59.95 <= seconds < math.inf:
        return format_duration(seconds)
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if round(seconds / 60) < 48 * 60:
        return "{} h {} min".format(*divmod(round(seconds / 60), 60))
    return "{} days {} h".format(*divmod(round(seconds / 3600), 24))


def format_count(count: float) -> str:
    """A count or a rate in a sentence: 12.5, 48,000 or 1.25 billion."""
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if size * 0.9995 <= count < math.inf:
            return f"{count / size:.3g} {word}"
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def format_bytes(count: float) -> str:
    if count < 2**20:
        return f"{count:,.0f} B"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_value(name: str, value: object) -> str:
    """One line for `value`. The end of `name` says whether it is a time or a size."""
    if isinstance(value, (float, int)) and not isinstance(value, bool):
        return formatter_of(name)(value)
    if isinstance(value, list):
        shown = ", ".join(format_value(name, item) for item in value[:8])
        return f"[{shown}, ...]" if len(value) > 8 else f"[{shown}]"
    return printable(str(value))


@functools.lru_cache(4096)
def formatter_of(name: str) -> Callable[[float], str]:
    if name.startswith(SCRIPT_PREFIX):  # Only the script knows the unit.
        return format_number
    if name.endswith(("_time", "_eta")) or name == "eta":
        return format_duration
    return format_bytes if name.endswith("_bytes") else format_number
