"""`watch` for a terminal: the status, the last values and the curves, redrawn in place."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..runs.curves import Tracing
from ..runs.formatting import format_value
from ..runs.rows import Row
from ..runs.run import RUNNING, UNCONFIRMED, UNKNOWN, Run
from . import console, terminal_plot
from .keys import awaited, headlines, numeric_keys
from .panels import arrange, wanted

# The alternate screen, with no cursor and no wrapping of lines; and the way back.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"


class ScreenView:
    def __init__(self, keys: Sequence[str] | None) -> None:
        self._keys = keys
        self._drawn: object = None
        self._frame: list[str] = []

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Takes over the terminal, and gives it back with the last frame left in view."""
        try:
            sys.stdout.write(_ENTER)
            yield
        finally:
            sys.stdout.write(_LEAVE + "".join(f"{line}\n" for line in self._frame))
            sys.stdout.flush()

    def open(self, directory: Path) -> Run:
        self._drawn = None
        return Run(directory, curves=Tracing(wanted(self._keys)))

    def update(self, run: Run, batches: Iterator[list[Row]]) -> None:
        grew = sum(map(len, batches)) > 0
        if not self._frame:
            awaited(run, self._keys)
        size = console.size()
        if grew or self._drawn != (size, run.status):
            self._drawn = (size, run.status)
            self._frame = frame(run, self._keys, size.columns, size.lines - 1)
            lines = "".join(f"{_CLEAR_LINE}{line}\n" for line in self._frame)
            sys.stdout.write(_HOME + lines + _CLEAR_BELOW)
            sys.stdout.flush()


def frame(run: Run, keys: Sequence[str] | None, width: int, height: int) -> list[str]:
    history = run.history
    heading = [run.label, run.standing, f"step {history.global_step:,}"]
    if history.epoch:
        heading.insert(2, f"epoch {history.epoch:,}")
    if run.status not in (RUNNING, UNCONFIRMED, UNKNOWN) and not run.is_final:
        heading.append("waiting for a resume; Ctrl-C leaves")
    values = [
        f"{key} {format_value(key, history.last[key].value)}"
        if key in history.last
        else f"{key} (not logged yet)"
        for key in keys or numeric_keys([run])
    ]
    lines = [*_flow(heading, width), *_flow(values, width)[: max(height // 4, 1)], ""]
    room = height - len(lines)
    if panels := arrange([run], keys or headlines(numeric_keys([run]))):
        # One line is kept for the note on values that are not finite.
        rows = (room - 1) // terminal_plot.MIN_HEIGHT
        if panels := panels[: rows * terminal_plot.columns_for(len(panels), width)]:
            plot = terminal_plot.draw(panels, width, room, color=console.has_color(), by_run=False)
            lines += plot.splitlines()
    return lines[:height]


def _flow(items: Sequence[str], width: int) -> list[str]:
    """Lines that break between items only."""
    lines: list[str] = []
    for item in (console.shorten(item, width) for item in items):
        if lines and len(lines[-1]) + 3 + len(item) <= width:
            lines[-1] += "   " + item
        else:
            lines.append(item)
    return lines
