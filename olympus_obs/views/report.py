"""The final report: one layout for `report()`, a notebook, `olympus-obs show` and the page."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..runs.columns import is_number
from ..runs.formatting import format_bytes, format_count, format_span, format_value
from ..runs.history import Reading
from ..runs.modes import SCRIPT_PREFIX
from .layout import Cell, Table, exact
from .splits import PUBLISHED, TRAIN, by_split

_MOST_CLASSES = 30
_LARGEST_MATRIX = 12
_MOST_IN_A_PAGE = 100
_LONGEST_TEXT = 200
_MOST_RESUMES = 5
MOST_SCRIPT_VALUES = 20
_WIDEST_CLASS_NAMES = 50

_SPEEDS = (
    "samples_per_second",
    "tokens_per_second",
    "step_time",
    "data_time",
    "epoch_time",
    "mfu",
)
_MEMORIES = {"peak_memory_bytes": "at its peak", "peak_device_memory_bytes": "on the device"}
_SETTING = re.compile(r"(lr|momentum)(_.+)?")
_REPLAYS = {
    "equal": "replay equal",
    "close": "replay close (equal but for rounding)",
    "differs": "replay differs (the steps that ran twice gave other values)",
    "unchecked": "replay unchecked",
}

Facts = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class RunOutcome:
    """What the final report is made from.

    `measured` names the values that came from a validation or `publish`. `annotations` may hold
    `findings`, `resumes`, `folder`, `best_checkpoint`, `time`, `rerun`, `classes` and `windows`, as
    `run.json` does.
    """

    status: str
    values: Mapping[str, Any]
    best: Mapping[str, Reading] = field(default_factory=dict)
    modes: Mapping[str, str] = field(default_factory=dict)
    measured: Collection[str] = ()
    name: str | None = None
    stop_reason: str | None = None
    started: str | None = None
    #: The finished epochs. `in_epoch` says whether the next has begun.
    epoch: int = 0
    in_epoch: bool = False
    global_step: int = 0
    samples: float = 0
    tokens: float = 0
    seconds: float | None = None
    #: The samples and tokens a second over the whole run, by unit.
    rates: Mapping[str, float] = field(default_factory=dict)
    #: The part of the run that the values of training cover, such as "epoch 8".
    covered: str = ""
    annotations: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.status.startswith("running")

    def noted(self, name: str) -> Mapping[str, Any]:
        """An annotation that is a mapping. A user may have given its name to something else."""
        found = self.annotations.get(name)
        return found if isinstance(found, Mapping) else {}


def coverage(covered: int | range | None) -> str:
    """`History.covered` in words."""
    if isinstance(covered, range):
        first, last = covered[0], covered[-1]
        return f"steps {first:,}-{last:,}" if first < last else f"step {last:,}"
    return f"epoch {covered:,}" if covered else ""


def report_tables(outcome: RunOutcome, *, roomy: bool = False) -> list[Table]:
    """How the run stands, its metrics, its per-class values and matrices, and notes on it.

    `roomy` is for a page, whose tables scroll, and so can have more classes.
    """
    most, largest = (_MOST_IN_A_PAGE,) * 2 if roomy else (_MOST_CLASSES, _LARGEST_MATRIX)
    values = dict(_flat(outcome.values))
    numbers = {name: value for name, value in values.items() if is_number(value)}
    etas = [n for n in numbers if n.endswith("eta") and f"{n[:-3]}step_time" in numbers]
    left = numbers[etas[0]] if etas and outcome.is_running else None
    costs = {
        name: value
        for name, value in numbers.items()
        if name in _SPEEDS or name in _MEMORIES or _SETTING.fullmatch(name)
        if name not in outcome.modes
    }
    own = {name: value for name, value in numbers.items() if name.startswith(SCRIPT_PREFIX)}
    apart = {*costs, *etas, *own}
    metrics = {name: value for name, value in numbers.items() if name not in apart}
    rest = {name: value for name, value in values.items() if name not in numbers}
    per_class = {name: value for name, value in rest.items() if _is_per_class(value, most)}
    matrices = {name: v for name, v in rest.items() if 0 < _side(v) <= largest}
    texts = {name: v for name, v in rest.items() if name not in per_class and name not in matrices}
    tables = [
        _facts([*_standing(outcome, left), *_costs(outcome, costs), *_time_shares(outcome)]),
        _metric_table(outcome, metrics),
        _script_table(outcome, own),
        *_class_tables(outcome, per_class),
        *(_matrix_table(outcome, name, matrix) for name, matrix in matrices.items()),
        _facts([(name, _brief(name, value)) for name, value in texts.items()]),
        _facts(list(_notes(outcome))),
    ]
    return [table for table in tables if table.rows]


def other_bests(outcome: RunOutcome, report: Sequence[Table]) -> list[Table]:
    """A table of the bests that `report` lacks, such as a second validation's, if there are any.

    A value that is at its best now needs no row.
    """
    shown = [(cell.key, cell.value) for table in report for row in table.rows for cell in row]
    rows = [
        [Cell(name), Cell(best.value, name), Cell(_place(best))]
        for name, last in outcome.values.items()
        if (best := outcome.best.get(name)) and (name, best.value) not in shown
        if not _is_better(last, best.value, outcome.modes[name])
        and not name.startswith(SCRIPT_PREFIX)
    ]
    return [Table(["other values", "best", "where"], rows)] if rows else []


def _is_better(value: Any, other: float, mode: str) -> bool:
    return is_number(value) and (value < other if mode == "min" else value > other)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With nested names joined as they are in the log."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}_")
        elif value is not None:
            yield f"{prefix}{name}", value


def _facts(facts: Sequence[tuple[str, str]]) -> Table:
    cells = ([Cell(label), Cell(text, short=_short(label, text))] for label, text in facts)
    return Table(["", ""], list(cells))


def _short(label: str, text: str) -> str:
    """All six shares of the time fit in 80 columns."""
    shares = re.sub(r"\b(optim|eval)(izer|uation)\b", r"\1", text)
    return exact(shares) if label == "time" else ""


# Above the metrics


def _standing(outcome: RunOutcome, seconds_left: float | None) -> Facts:
    if outcome.name:
        yield "run", outcome.name
    changed = any(resume.get("changed") for resume in outcome.annotations.get("resumes") or ())
    yield "status", outcome.status + ", changed on a resume" * changed
    if outcome.stop_reason:
        yield "reason", outcome.stop_reason
    if outcome.started:
        yield "started", outcome.started
    counts = {
        "epoch": outcome.epoch,
        "step": outcome.global_step,
        "sample": outcome.samples,
        "token": outcome.tokens,
    }
    done = [f"{format_count(n)} {unit}{'s' * (n != 1)}" for unit, n in counts.items() if n]
    if done:
        took = f" in {format_span(outcome.seconds)}" if outcome.seconds else ""
        unfinished = f"; epoch {outcome.epoch + 1:,} is unfinished" * outcome.in_epoch
        yield "trained", ", ".join(done) + took + unfinished
    if seconds_left:
        yield "time left", f"about {format_span(seconds_left)}"


def _costs(outcome: RunOutcome, costs: Mapping[str, float]) -> Facts:
    """`Speed` tells of the latest batches alone, so the run's speed comes from its totals."""
    if outcome.seconds and any(name in costs for name in _SPEEDS):
        rates = [f"{format_count(rate)} {unit}/s" for unit, rate in outcome.rates.items()]
        counts = {"a step": outcome.global_step, "an epoch": outcome.epoch * (not outcome.in_epoch)}
        rates += [f"{format_span(outcome.seconds / n)} {unit}" for unit, n in counts.items() if n]
        if rates:
            yield "speed", f"{', '.join(rates)}, over the whole run"
    if each := costs.get("step_time"):
        parts = [f"{format_span(each)} each"]
        if (wait := costs.get("data_time")) is not None:
            parts.append(f"{wait / each:.0%} of it waiting for data")
        if "mfu" in costs:
            parts.append(f"MFU {costs['mfu']:.1%}")
        covered = _window(outcome, "step_time") or outcome.covered
        yield "batches", ", ".join(parts) + f" ({covered})" * bool(covered)
    if peaks := [f"{format_bytes(costs[n])} {what}" for n, what in _MEMORIES.items() if n in costs]:
        yield "memory", ", ".join(peaks)
    if settings := [f"{n} {value:.4g}" for n, value in costs.items() if _SETTING.fullmatch(n)]:
        yield "optimizer", ", ".join(settings)


def _time_shares(outcome: RunOutcome) -> Facts:
    stored = outcome.noted("time")
    parts = {part: seconds for part, seconds in stored.items() if is_number(seconds) and seconds}
    if (total := sum(parts.values())) > 0:
        shares = ((part, f"{seconds / total:.0%}") for part, seconds in parts.items())
        yield "time", ", ".join(f"{p} {'<1%' if s == '0%' else s}" for p, s in shares)


# The metrics


def _metric_table(outcome: RunOutcome, values: Mapping[str, float]) -> Table:
    splits = by_split(list(values), outcome.measured, outcome.modes)
    rows = []
    for metric in dict.fromkeys(metric for names in splits.values() for metric in names):
        names = {split: each[metric] for split, each in splits.items() if metric in each}
        cells = [Cell(values[names[s]], names[s]) if s in names else Cell(None) for s in splits]
        if TRAIN in names and (window := _window(outcome, names[TRAIN])):
            metric += f" (train: {window})"
        rows.append([Cell(metric), *cells, *_best_cells(outcome, names)])
    rows.sort(key=lambda row: row[-1].value is None)  # Those with a best are what a run is for.
    titles = [f"{s} ({outcome.covered})" if s == TRAIN and outcome.covered else s for s in splits]
    headers = ["metric", *(["value"] if titles == [PUBLISHED] else titles), "best", "where"]
    return _without_empty_bests(headers, rows)


def _window(outcome: RunOutcome, key: str) -> str:
    """What `key` covers, if its metric was given a window of its own."""
    windows = outcome.noted("windows")
    window = windows.get(
        key, next((w for n, w in windows.items() if key.startswith(f"{n}_")), None)
    )
    return "" if window is None else "all" if window == "global" else f"last {window} batches"


def _script_table(outcome: RunOutcome, values: Mapping[str, float]) -> Table:
    names = sorted(values, key=lambda name: name not in outcome.best)
    rows = [
        [Cell(name), Cell(values[name], name), *_best_cells(outcome, {PUBLISHED: name})]
        for name in names[:MOST_SCRIPT_VALUES]
    ]
    if more := len(names) - len(rows):
        rows.append([Cell(f"and {more:,} more"), *[Cell(None)] * 3])
    return _without_empty_bests(["the script's own", "last", "best", "where"], rows)


def _without_empty_bests(headers: list[str], rows: list[list[Cell]]) -> Table:
    if all(row[-1].value is None for row in rows):
        return Table(headers[:-2], [row[:-2] for row in rows])
    return Table(headers, rows)


def _best_cells(outcome: RunOutcome, names: Mapping[str, str]) -> list[Cell]:
    """The best of the first validation that has one, or else of training."""
    for split in sorted(names, key=lambda split: split == TRAIN):
        if (best := outcome.best.get(names[split])) is not None:
            where = f"{split}, " * (len(names) > 1) + _place(best)
            return [Cell(best.value, names[split]), Cell(where)]
    return [Cell(None), Cell(None)]


def _place(reading: Reading) -> str:
    return f"epoch {reading.epoch:,}, " * bool(reading.epoch) + f"step {reading.global_step:,}"


def _is_per_class(value: Any, most: int) -> bool:
    return isinstance(value, list) and 0 < len(value) <= most and all(map(is_number, value))


def _side(value: Any) -> int:
    """The size of a square matrix, and 0 for anything else."""
    size = len(value) if isinstance(value, list) else 0
    return size if size and all(isinstance(r, list) and len(r) == size for r in value) else 0


def _class_names(outcome: RunOutcome, key: str, count: int) -> list[str]:
    """Those of the validation that measured `key`, or for training those that all agree on."""
    known = outcome.noted("classes")
    fitting = {n: c for n, c in known.items() if isinstance(c, list) and len(c) == count}
    own = [name for name in fitting if f"_{name}_" in f"_{key}"]
    if own:
        return list(map(str, fitting[max(own, key=len)]))
    choices = {tuple(map(str, names)) for names in fitting.values()}
    agreed = len(choices) == 1 and key not in outcome.measured
    return list(choices.pop() if agreed else map(str, range(count)))


def _class_tables(outcome: RunOutcome, lists: Mapping[str, list[float]]) -> Iterator[Table]:
    labels = {name: tuple(_class_names(outcome, name, len(each))) for name, each in lists.items()}
    for classes in dict.fromkeys(labels.values()):
        names = [name for name in lists if labels[name] == classes]
        rows = [[Cell(c), *(Cell(lists[n][i], n) for n in names)] for i, c in enumerate(classes)]
        yield Table(["class", *names], rows)


def _matrix_table(outcome: RunOutcome, name: str, matrix: list[list[Any]]) -> Table:
    down = across = _class_names(outcome, name, len(matrix))
    if sum(map(len, down)) > _WIDEST_CLASS_NAMES:  # The columns go by number, to stay narrow.
        across = [str(index) for index in range(len(matrix))]
        down = [f"{index} {label}" for index, label in enumerate(down)]
    rows = [[Cell(down[i]), *(Cell(item, "") for item in row)] for i, row in enumerate(matrix)]
    return Table([name, *across], rows)


def _brief(name: str, value: Any) -> str:
    if side := _side(value):
        return f"{side} x {side} matrix"
    text = format_value(name, value)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + " ..."


# Below the metrics


def _notes(outcome: RunOutcome) -> Facts:
    annotations = outcome.annotations
    for finding in annotations.get("findings") or ():
        code, step = finding.get("code"), format_value("", finding.get("global_step"))
        message = str(finding.get("message", "")).removeprefix(f"{code}:").strip()
        yield "finding", f"{code}, at step {step}: {message}"
    # Starting a finished script again, as a sweep's loop does, trains nothing and is no news.
    resumes = [
        resume
        for resume in annotations.get("resumes") or ()
        if resume.get("changed") or resume.get("global_step") != (outcome.global_step or None)
    ]
    # A job that is preempted every hour has many resumes. Those that went well can be counted.
    earlier = resumes[:-_MOST_RESUMES]
    plain = [
        r
        for r in earlier
        if not (r.get("changed") or r.get("edited")) and r.get("replay") == "equal"
    ]
    if plain:
        yield "resumed", f"{len(plain):,} earlier time{'s' * (len(plain) > 1)}, replay equal"
    for resume in (*(r for r in earlier if r not in plain), *resumes[-_MOST_RESUMES:]):
        yield "resumed", _resume(resume)
    if rerun := outcome.noted("rerun"):
        yield "rerun", _rerun(rerun)
    for key, label in (("folder", "folder"), ("best_checkpoint", "best checkpoint")):
        if path := annotations.get(key):
            yield label, _shortest(Path(str(path)))


def _resume(resume: Mapping[str, Any]) -> str:
    replay = str(resume.get("replay") or "unchecked")
    step = format_value("", resume.get("global_step"))
    changes = [
        f"{name} from {exact(old)} to {exact(new)}"
        for name, (old, new) in (resume.get("changed") or {}).items()
    ]
    text = f"at step {step}, {_REPLAYS.get(replay, f'replay {replay}')}"
    edited = ", ".join(map(str, resume.get("edited") or ()))
    return (
        text
        + f"; changed {', '.join(changes)}" * bool(changes)
        + f"; edited {edited}" * bool(edited)
    )


def _rerun(rerun: Mapping[str, Any]) -> str:
    text = f"of {_shortest(Path(str(rerun.get('of'))))}"
    if verdict := rerun.get("verdict"):
        text += f": {verdict}" + " (equal but for rounding)" * (verdict == "close")
    if verdict == "differs" and is_number(step := rerun.get("global_step")):
        text += f" from step {step:,}"
    return f"{text}. {rerun['cause']}" if rerun.get("cause") else text


def _shortest(path: Path) -> str:
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):  # It is elsewhere, or the working directory is gone.
        return str(path)
