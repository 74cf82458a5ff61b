"""A script's own numbers as `script_…` values: their names, and where each came from."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from ..masking import masked_text
from ..runs.modes import SCRIPT_PREFIX
from .messages import remark
from .printed import MAX_LINE, SPLITS, snake_case, values_in

MAX_NAMES = 500
_SHOWN_LENGTH = 200
_BEST = re.compile(r"(?i)\W*+(new |the )?best\b")
_HEADING = re.compile(rf"(?i)\W*+(?!tr)({'|'.join(SPLITS)})( set| results?| metrics)?[^\w.]*+")


def scalar_patterns(scalars: Mapping[str, str]) -> dict[str, re.Pattern[str]]:
    patterns = {}
    for name, text in scalars.items():
        try:
            pattern = re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"--scalar {name}: this is no regular expression: {error}.") from None
        if not pattern.groups or not snake_case(name):
            raise ValueError(
                f"--scalar {name}: it needs a name, and a group around the number, as in "
                r"--scalar 'gap=gap of (\S+)'."
            )
        patterns[snake_case(name).removeprefix(SCRIPT_PREFIX)] = pattern
    return patterns


@functools.lru_cache(4 * MAX_NAMES)
def _name_of(tag: str) -> str:
    return snake_case(masked_text(tag))


class ScriptValues:
    """A name that `--scalar` or a tracker gives is not read from other lines, which may round it.

    Args:
        patterns: Those of `--scalar`.
        publish: Gets the values of each line or call, and whether they are partial: those of an
            evaluation's bar, which its next drawing replaces.
        describe: Gets `lines` whenever it has grown.
        is_evaluating: Whether the present line comes from an evaluation's loop.
    """

    def __init__(
        self,
        patterns: Mapping[str, re.Pattern[str]],
        publish: Callable[[dict[str, float], bool], None],
        describe: Callable[[dict[str, str]], None],
        is_evaluating: Callable[[], bool],
    ) -> None:
        self._patterns, self._publish, self._describe = patterns, publish, describe
        #: For each name, the first line or the tag that gave it.
        self.lines: dict[str, str] = {}
        self._taken = set(patterns)
        self._seen: set[str] = set()
        self._drawn: dict[str, str] = {}
        self._is_evaluating = is_evaluating
        self._of_training: set[str] = set()
        #: The held-out split that the last line without indentation has named, if that is all.
        self._heading = ""
        self._is_full = False

    def read(self, line: str, is_redraw: bool) -> None:
        values = values_in(line)
        if not self._seen.issuperset(values):  # A secret could become a part of a new name.
            values = values_in(line := masked_text(line))
            self._seen.update(values if len(self._seen) < MAX_NAMES else ())
        if self._taken:
            values = {name: value for name, value in values.items() if name not in self._taken}
            for name, pattern in self._patterns.items():
                if found := pattern.search(line, 0, 5 * MAX_LINE):
                    with suppress(ValueError, TypeError):
                        values[name] = float(found[1].rstrip("%,;"))
        if values and is_redraw:  # A bar draws a value again and again, until it gets the next.
            drawn = {name: repr(value) for name, value in values.items()}
            if drawn.items() <= self._drawn.items():
                return
            self._drawn |= drawn if len(self._drawn) < MAX_NAMES else {}
        if not line[:1].isspace():
            heading = None if values else _HEADING.fullmatch(line)
            self._heading = heading[1].lower() if heading else ""
        if not values:
            return
        is_evaluating = self._is_evaluating()
        if source := "best" if _BEST.match(line) else "evaluation" * is_evaluating or self._heading:
            values = {self._apart(name, source): value for name, value in values.items()}
        elif len(self._of_training) < MAX_NAMES:
            self._of_training.update(values)
        self._give(values, line, is_evaluating and is_redraw)

    def _apart(self, name: str, source: str) -> str:
        """Training, a test and a line on the best epoch may all say `loss`, for three values."""
        tells = not ({source} if source == "best" else SPLITS).isdisjoint(name.split("_"))
        is_shared = name in self._of_training and not tells and name not in self._patterns
        return f"{source}_{name}" if is_shared else name

    def take_tracked(self, tagged: dict[str, float]) -> None:
        tags = {name: tag for tag in tagged if (name := _name_of(tag))}
        for name in tags.keys() - self._taken:
            if len(self.lines) < MAX_NAMES:
                self._taken.add(name)
                self.lines.pop(SCRIPT_PREFIX + name, None)
        values = {name: tagged[tag] for name, tag in tags.items() if name not in self._patterns}
        self._give(values, tags)

    def _give(
        self, values: dict[str, float], source: str | dict[str, str], is_partial: bool = False
    ) -> None:
        named = {SCRIPT_PREFIX + name: value for name, value in values.items()}
        if not named.keys() <= self.lines.keys():
            known = len(self.lines)
            for name in values:
                self._admit(name, source if isinstance(source, str) else source[name])
            named = {name: value for name, value in named.items() if name in self.lines}
            if len(self.lines) > known:
                self._describe(dict(self.lines))
        if named:
            self._publish(named, is_partial)

    def _admit(self, name: str, source: str) -> None:
        if len(self.lines) < MAX_NAMES:
            self.lines.setdefault(SCRIPT_PREFIX + name, masked_text(source).strip()[:_SHOWN_LENGTH])
        elif not self._is_full and SCRIPT_PREFIX + name not in self.lines:
            self._is_full = True
            remark(f"a run keeps {MAX_NAMES} names of the script's own. Later ones are left out.")
