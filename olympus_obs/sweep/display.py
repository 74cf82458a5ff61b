"""What a sweep prints: a live table or a line for each trial, and the result."""

from __future__ import annotations

import math
import shlex
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..masking import masked
from ..runner.output import OUTPUT_FILE
from ..runs.folder import trial_name
from ..runs.formatting import format_duration, format_span, format_value, printable
from ..views.console import PROGRAM, is_terminal, shorten, size, tell
from ..views.tables import table
from .folder import TrialRow
from .plan import FOLDER_FIELD, Plan
from .trial import TrialProcess

_TOP = 20
_ERROR_LINES = 30
_REDRAW_SECONDS = 0.25
_BAR_WIDTH = 20


def ranked(rows: Iterable[TrialRow]) -> list[TrialRow]:
    """The best first. A trial that failed or has not ended has no final score, and comes last."""

    def place(row: TrialRow) -> tuple[bool, float, bool, int]:
        score = math.inf if row.best is None else -row.best if row.mode == "max" else row.best
        return bool(row.monitor) and not row.succeeded, score, row.status == "pruned", row.uid

    return sorted(rows, key=place)


def seconds_left(rows: Collection[TrialRow], trials: int, jobs: int) -> float | None:
    """If the trials to come take as long as those so far, pruned and failed ones among them."""
    durations = [row.duration for row in rows if row.finished]
    if not any(row.succeeded for row in rows):
        return None
    mean = sum(durations) / len(durations)
    running = [max(0.0, mean - row.duration) for row in rows if row.status == "running"]
    waiting = max(0, trials - len(durations) - len(running))
    return max((sum(running) + waiting * mean) / jobs, *running, mean * bool(waiting))


class Display:
    """While it is entered, a terminal shows the live table below the lines of failed trials."""

    def __init__(self, plan: Plan, jobs: int) -> None:
        self._plan, self._jobs = plan, jobs
        self._is_live = is_terminal()
        self._height = 0
        self._drawn_at = -math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._draw([])

    def update(self, rows: Mapping[int, TrialRow], jobs_elsewhere: int) -> None:
        if not self._is_live or time.monotonic() < self._drawn_at + _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        columns, lines = size()
        room = max(1, min(_TOP, lines - 6))
        running = [row for row in rows.values() if row.status == "running"][:room]
        others = ranked(row for row in rows.values() if row.status != "running")
        shown = self._table([*others[: room - len(running)], *running], columns - 1)
        progress = self._progress(rows.values(), self._jobs + jobs_elsewhere)
        self._draw(
            [line[: columns - 1] for line in [*shown.splitlines(), "", progress][1 - lines :]]
        )

    def _draw(self, lines: list[str]) -> None:
        """Over the last drawing. Wrapping is off, since some characters take two columns."""
        if lines or self._height:
            back = f"\r\x1b[{self._height}A" if self._height else ""
            text = "".join(f"\x1b[K{line}\n" for line in lines)
            # Deleting lines, since tmux keeps a screen that is cleared in its history.
            spare = self._height - len(lines)
            rest, self._height = f"\x1b[{spare}M" * (spare > 0), len(lines)
            with suppress(OSError):  # The terminal has hung up, and SIGHUP ends the sweep.
                print(f"{back}\x1b[?7l{text}\x1b[?7h{rest}", end="", flush=True)

    def _progress(self, rows: Collection[TrialRow], jobs: int) -> str:
        total = self._plan.size
        done = sum(row.finished and row.uid <= total for row in rows)
        bar = ("█" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "░")
        left = seconds_left(rows, total, jobs)
        estimate = "" if left is None else f", about {format_span(math.ceil(left))} left"
        return f"{bar} {done:,} of {total:,} trials{estimate}"

    def _table(self, rows: list[TrialRow], width: int | None = None) -> str:
        """Where there is too little room, the last parameters give way to the score."""
        key, names = self._plan.objective, list(self._plan.space.dimensions)
        while True:
            lines = [
                [
                    trial_name(row.uid),
                    *(shorten(_text(row.parameters.get(name, "")), 30) for name in names),
                    *([_score(row)] if key else []),
                    row.status,
                    format_duration(row.duration) if row.duration else "",
                ]
                for row in rows
            ]
            headers = ["trial", *names, *([f"best {key}"] if key else []), "status", "duration"]
            text = table(lines, [printable(header) for header in headers])
            if width is None or not names or max(map(len, text.splitlines())) <= width:
                return text
            names.pop()

    def ended(self, trial: TrialProcess) -> None:
        row = trial.row
        if self._is_live and row.status != "failed":
            return
        self._draw([])
        values = " ".join(f"{name}={_text(value)}" for name, value in row.parameters.items())
        score = f", best {row.monitor} {_score(row)}" if row.last is not None else ""
        line = f"{trial_name(row.uid)} {row.status} after {format_duration(row.duration)}: {values}"
        cause = f". {shorten(trial.error, 300)}" if trial.error else ""
        print(printable(line + score + cause), flush=True)

    def failure(self, trial: TrialProcess, count: int) -> None:
        self._draw([])
        for line in trial.output.strip().splitlines()[-_ERROR_LINES:]:
            print(printable(line.expandtabs()), file=sys.stderr)
        which = "The first trial" if count == 1 else f"The first {count} trials"
        tell(
            f"{which} failed, so the sweep stops. See {trial.folder / OUTPUT_FILE}. "
            f"The same command tries again. {trial_name(trial.row.uid)}: {trial.error}"
        )

    def summary(self, rows: list[TrialRow], importances: Mapping[str, float]) -> None:
        if not rows:
            return
        rows, plan = ranked(rows), self._plan
        counts = Counter(row.status for row in rows)
        print("\n" * (not self._is_live) + self._table(rows[:_TOP]))
        if len(rows) > _TOP:
            print(f"... and {len(rows) - _TOP:,} more")
        print(f"\n{', '.join(f'{count:,} {status}' for status, count in counts.items())}.")
        if importances:
            shares = (f"{printable(name)} {share:.0%}" for name, share in importances.items())
            print(f"Importance: {', '.join(shares)}.")
        if (best := rows[0]).succeeded and best.best is not None:
            print(f"Best: {trial_name(best.uid)}, with {printable(best.monitor)} {_score(best)}.")
            # Its own folder is taken, and a script with a checkpoint there would train nothing.
            has_field = any(FOLDER_FIELD in word for word in plan.arguments(best.parameters, None))
            folder = Path(f"{plan.directory}-best" if plan.directory.name else "best")
            words = plan.arguments(best.parameters, folder if has_field else None)
            print(f"To run it again: {_command(words)}")
        elif plan.objective and counts["complete"]:
            print(f"No trial has a finite {printable(plan.objective)}.")
        seeds = [name for name in plan.space.dimensions if name.lower().endswith("seed")]
        over = ["--over", seeds[0]] if plan.is_grid and seeds else []
        print(f"To see more: {_command(['compare', str(plan.directory), *over])}")


def _text(value: object) -> str:
    """A number that a person typed is shown whole, and one that was drawn, with four digits."""
    is_drawn = isinstance(value, float) and float(f"{value:.10g}") != value
    return f"{value:.4g}" if is_drawn else str(value)


def _score(row: TrialRow) -> str:
    value = row.last if row.best is None else row.best
    return "" if value is None else format_value(row.monitor, value)


def _command(arguments: list[str]) -> str:
    """For a shell, on one line and with no character that a terminal would obey."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + repr(word.encode(errors="surrogateescape") + b"'\"")[2:-4] + "'"

    return " ".join([PROGRAM, *map(quoted, masked(arguments))])
