"""A list's side of the final report, which `runs.report` lays out."""

from __future__ import annotations

import shutil
import sys

from ..hooks.host import Host
from ..runs.history import Reading
from ..runs.layout import Table, as_html, as_plain_text
from ..runs.outcome import Outcome
from ..runs.report import report_tables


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
    best = {name: run.best(name, mode) for name, mode in modes.items()}
    outcome = Outcome(
        name=f"trial {run.trial.uid}" if run.trial else None,
        status="not started" if run.status == "new" and not run.started else run.status,
        stop_reason=observers.stop_reason,
        values=observers.value(),
        best={name: Reading(*found) for name, found in best.items() if found},
        modes=modes,
        measured=run.measured,
        epoch=clock.current_epoch,
        global_step=clock.global_step,
        samples=clock.samples,
        tokens=clock.tokens,
        seconds=clock.seconds,
        annotations=run.annotations,
    )
    return report_tables(outcome)
