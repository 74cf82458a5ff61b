"""A list's side of the final report, which `views.report` lays out."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from ..accumulators.series import RECENT_BATCHES
from ..runs.history import History, Reading
from ..runs.modes import script_modes
from ..runs.run import Run
from ..views.layout import Table, as_html, as_plain_text
from ..views.report import RunOutcome, coverage, report_tables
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
    run, clock, values = observers.run, observers.clock, observers.value()
    modes = script_modes(run.measured) | observers.value_modes(chosen=True)
    measured = {name: run.best(name, mode) for name, mode in modes.items()}
    best = {name: Reading(*found) for name, found in measured.items() if found}
    covered = _covered(observers)
    needs_log = not clock.has_epochs or any(name not in run.measured for name in modes)
    if needs_log and not run.running and (log := _own_log(observers)):
        best = log.best | best
        if not clock.has_epochs and log.covered:
            # The mean of the latest 100 batches may be far from where a short run ended.
            logged = {k: r.value for k, r in log.last.items() if k not in run.measured}
            values |= {key: logged[key] for key in logged.keys() & values.keys()}
            covered = coverage(log.covered)
    counts = {"samples": clock.samples, "tokens": clock.tokens}
    seconds = clock.seconds
    outcome = RunOutcome(
        name=f"trial {run.trial.uid}" if run.trial else None,
        status="not started" if run.status == "new" and not run.started else run.status,
        stop_reason=observers.stop_reason,
        values=values,
        best=best,
        modes=modes,
        measured=run.measured,
        epoch=clock.epoch,
        in_epoch=clock.current_epoch > clock.epoch,
        global_step=clock.global_step,
        samples=counts["samples"],
        tokens=counts["tokens"],
        seconds=seconds,
        rates={unit: count / seconds for unit, count in counts.items() if count and seconds},
        covered=covered,
        annotations=run.annotations,
    )
    return report_tables(outcome)


def _covered(observers: Host) -> str:
    """The part of the run that `value()` covers for a metric with the default window."""
    clock = observers.clock
    if not clock.has_epochs:
        recent = clock.batches > RECENT_BATCHES
        return f"last {RECENT_BATCHES} batches" if recent else "all batches"
    return f"epoch {clock.epoch + 1:,} so far" if clock.batch else coverage(clock.epoch)


def _own_log(observers: Host) -> History | None:
    """Training's earlier values are only in the log: to keep them, a list would have to compute
    values that nobody asked for. Like `show`, this reads the whole log, so it is for a run's end.
    """
    if (folder := observers.run.annotations.get("folder")) is None:
        return None
    try:
        logged = Run(Path(folder))
        # The time, which is exact, tells this run from a later one in the same folder.
        return logged.load().history if logged.seconds == observers.clock.seconds else None
    except (OSError, ValueError):  # A damaged log must not cost the user the report.
        return None
