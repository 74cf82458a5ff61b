"""The pictures by which people choose among the trials of a search."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ..runs.columns import is_number
from ..runs.finding import natural_order
from .console import shorten
from .drawing import VERBATIM, Picture, blank_axes, label_numbers, look, picture_of
from .layout import exact
from .panels import PRUNED
from .search import ScoredTrial, SearchScores, importances

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PARAMETERS = 12
_MOST_TICKS = 8


def search_pictures(scores: SearchScores) -> list[Picture]:
    ranked = scores.ranked
    if not ranked:
        return []
    shares = scores.importances
    if not shares and len(scores.is_log) > 1:
        varied = [{n: v for n, v in t.parameters.items() if n in scores.is_log} for t in ranked]
        log = [name for name, is_log in scores.is_log.items() if is_log]
        with suppress(ImportError):  # The page says so.
            shares = importances(varied, [t.score or 0 for t in ranked], scores.mode, log)
    names = sorted(scores.is_log, key=lambda name: -shares.get(name, 0))[:_MOST_PARAMETERS]
    pictures = [_against(name, scores) for name in names]
    return [*pictures, _progress(scores), *([_importances(shares)] if len(shares) > 1 else [])]


def _score_axes(scores: SearchScores, trials: Sequence[ScoredTrial], x: Sequence[float]) -> Axes:
    """Each of `trials` at its place in `x`: pruned ones as grey crosses, the best in a ring."""
    axes, best = blank_axes(), scores.ranked[0]
    marks: list[tuple[list[bool], dict[str, Any]]] = [
        ([t.status == "pruned" for t in trials], {"marker": "x", "color": look(PRUNED)["color"]}),
        ([t.status != "pruned" for t in trials], {"marker": "o", "color": look(0)["color"]}),
        ([t is best for t in trials], {"marker": "o", "ms": 12, "mfc": "none", "color": "C3"}),
    ]
    for chosen, style in marks:
        points = [(at, t.score) for at, t, is_in in zip(x, trials, chosen, strict=True) if is_in]
        axes.plot(*zip(*points, strict=True), **{"ms": 5, "linestyle": "", **style})
    values = [trial.score or 0 for trial in trials]
    # One trial that diverged would leave all the others on one line.
    if values and 0 < min(values) < max(values) / 20:
        axes.set_yscale("log")
    axes.set_ylabel(shorten(f"best {scores.objective}", 40), **VERBATIM)
    label_numbers(axes, scores.objective)
    return axes


def _marks(scores: SearchScores) -> str:
    pruned = any(trial.status == "pruned" for trial in scores.ranked)
    return " The best is ringed" + ", and crosses were pruned" * pruned + "."


def _against(name: str, scores: SearchScores) -> Picture:
    trials = [trial for trial in scores.ranked if name in trial.parameters]
    values = [trial.parameters[name] for trial in trials]
    numeric = all(is_number(value) and math.isfinite(value) for value in values)
    is_log = numeric and scores.is_log[name] and min(values, default=0) > 0
    texts = sorted(set(map(exact, values)), key=natural_order)
    places = {text: number for number, text in enumerate(texts)}
    axes = _score_axes(scores, trials, values if numeric else [places[exact(v)] for v in values])
    if is_log:
        axes.set_xscale("log")
    if not numeric:
        turned: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(texts)) > 40 else {}
        axes.set_xticks(range(len(texts)), [shorten(t, 20) for t in texts], **turned, **VERBATIM)
        axes.set_xlim(-0.5, len(texts) - 0.5)
    elif len(texts) <= _MOST_TICKS and 2 * len(texts) <= len(values):  # The values of a list.
        axes.set_xticks(sorted(set(values)), [f"{value:.4g}" for value in sorted(set(values))])
        axes.set_xticks([], minor=True)
    axes.set_xlabel(shorten(name, 50), **VERBATIM)
    caption = f"Each trial's best {scores.objective} against {name}" + ", on a log axis" * is_log
    return picture_of(axes, name, f"{caption}.{_marks(scores)}")


def _progress(scores: SearchScores) -> Picture:
    numbered = [(n, trial) for n, trial in enumerate(scores.trials, 1) if trial.score is not None]
    x, trials = [number for number, _ in numbered], [trial for _, trial in numbered]
    axes = _score_axes(scores, trials, x)
    so_far = list(accumulate((t.score or 0 for t in trials), max if scores.mode == "max" else min))
    axes.step([*x, len(scores.trials)], [*so_far, so_far[-1]], where="post", color="C3", lw=1.2)
    axes.set_xlabel("trials, in the order in which they began")
    axes.locator_params("x", integer=True)
    lacking = len(scores.trials) - len(trials)
    caption = f"The line is the best {scores.objective} so far.{_marks(scores)}"
    gaps = f" Trials that failed or have no score leave a gap ({lacking:,})." * bool(lacking)
    return picture_of(axes, "best so far", caption + gaps)


def _importances(shares: Mapping[str, float]) -> Picture:
    shown = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_PARAMETERS][::-1]
    axes = blank_axes()
    bars = axes.barh(range(len(shown)), [share for _, share in shown], 0.6, color=look(0)["color"])
    axes.bar_label(bars, [f"{share:.0%}" for _, share in shown], padding=3)
    axes.set_yticks(range(len(shown)), [shorten(name, 24) for name, _ in shown], **VERBATIM)
    axes.set(xlim=(0, 1.1), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.grid(False)
    caption = "Each parameter's share in what sets the best trials apart, by Optuna's PED-ANOVA."
    return picture_of(axes, "importances", caption)
