"""A list's side of the final report, which `runs.report` lays out."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from ..runs.history import Reading
from ..runs.run import Run
from ..views.layout import Table, as_html, as_plain_text
from ..views.outcome import Outcome
from ..views.report import report_tables
from .host import Host


def text_report(observers: Host) -> str:
    """As wide as the terminal, if there is one. In a file, lines stay whole."""
    # Whatever stands in for standard output may have no more than `write`.
    in_terminal = getattr(sys.stdout, "isatty", bool)()
    width = shutil.get_terminal_size().columns if in_terminal else None
    return as_plain_text(_tables(observers), width)


def html_report(observers: Host) -> str:
    return as_html(_tables(observers))


def _tables(observers: Host) -> list[Table]:
    run, clock, modes = observers.run, observers.clock, observers.value_modes(chosen=True)
    measured = {name: run.best(name, mode) for name, mode in modes.items()}
    best = {name: Reading(*found) for name, found in measured.items() if found}
    if not run.running and any(name not in run.measured for name in modes):
        best = _logged_bests(observers) | best
    outcome = Outcome(
        name=f"trial {run.trial.uid}" if run.trial else None,
        status="not started" if run.status == "new" and not run.started else run.status,
        stop_reason=observers.stop_reason,
        values=observers.value(),
        best=best,
        modes=modes,
        measured=run.measured,
        epoch=clock.epoch,
        in_epoch=clock.current_epoch > clock.epoch,
        global_step=clock.global_step,
        samples=clock.samples,
        tokens=clock.tokens,
        seconds=clock.seconds,
        annotations=run.annotations,
    )
    return report_tables(outcome)


def _logged_bests(observers: Host) -> dict[str, Reading]:
    """Training's earlier values are only in the log: to keep them, a list would have to compute
    values that nobody asked for. Like `show`, this reads the whole log, so it is for a run's end.
    """
    if (folder := observers.run.annotations.get("folder")) is None:
        return {}
    try:
        logged = Run(Path(folder))
        # The time, which is exact, tells this run from a later one in the same folder.
        return logged.load().history.best if logged.seconds == observers.clock.seconds else {}
    except (OSError, ValueError):  # A damaged log must not cost the user the report.
        return {}
