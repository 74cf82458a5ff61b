"""Runs that repeat one setting, as its seeds do."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ..runs.run import Run
from .layout import exact

_FOLDER = r"dir|directory|folder|(^|[._-])(out|output)"
_RUN_NAME = r"^name|(run|exp|experiment|job|trial)[._-]?name"
_NAMES_A_FOLDER = re.compile(rf"({_FOLDER})$", re.IGNORECASE)
_NAMES_A_PLACE = re.compile(rf"({_FOLDER}|{_RUN_NAME}|path|file)$", re.IGNORECASE)
_SEPARATOR = re.compile(r"[/\\]")


class Group(NamedTuple):
    """`parameters` are those that tell these runs from the other groups."""

    runs: list[Run]
    parameters: dict[str, Any]

    @property
    def label(self) -> str:
        settings = (f"{name}={exact(value)}" for name, value in self.parameters.items())
        return ", ".join(settings) or "mean"


class Spread(NamedTuple):
    """`std` is the sample standard deviation, which one number does not have."""

    mean: float
    std: float | None
    n: int


def spread(numbers: Sequence[float]) -> Spread:
    """A NaN among them makes a NaN: leaving out a run that diverged would flatter the rest."""
    n, first = len(numbers), numbers[0]
    # Offsets keep the mean of equal numbers exact, and their deviation at zero.
    origin = first if all(map(math.isfinite, numbers)) else 0
    mean = origin + sum(number - origin for number in numbers) / n
    std = math.hypot(*(number - mean for number in numbers)) / math.sqrt(n - 1) if n > 1 else None
    return Spread(mean, std, n)


def parameter_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.parameters))


def setting(run: Run, names: Collection[str]) -> tuple[object, ...]:
    """A key that is equal where these parameters are. Missing, null, true and 1 all differ."""
    settings = run.settings
    return tuple(_identity(settings[name]) if name in settings else () for name in names)


def _identity(value: Any) -> object:
    return (json.dumps(value, sort_keys=True),) if type(value) in (bool, list, dict) else value


def differing_parameters(runs: Sequence[Run]) -> list[str]:
    """But for those that only hold a trial's own folder, as a sweep's `{dir}` makes them."""
    names = [n for n in parameter_names(runs) if len({setting(run, [n]) for run in runs}) > 1]
    if len({run.trial for run in runs}) < 2:
        return names
    return [name for name in names if not all(_is_in_own_trial(run, name) for run in runs)]


def edited_settings(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    """The optimizers' settings that differ between runs which agree in the parameters `names`.

    Such a one is written in the script, and was edited there. One that a parameter holds is none.
    """
    runs = [run for run in runs if run.optimizers]
    count = len({setting(run, names) for run in runs})
    held = {tuple(setting(run, [name]) for run in runs) for name in parameter_names(runs)}
    return [
        name
        for name in dict.fromkeys(name for run in runs for name in run.optimizers)
        if len({setting(run, [name, *names]) for run in runs}) > count
        and tuple(setting(run, [name]) for run in runs) not in held
    ]


def _is_in_own_trial(run: Run, name: str) -> bool:
    value = run.parameters.get(name, run.trial)
    return bool(run.trial) and isinstance(value, str) and run.trial in _SEPARATOR.split(value)


def group_runs(runs: Sequence[Run], over: Sequence[str]) -> tuple[list[Group], list[str]]:
    """The groups of runs that differ only in `over`, and sentences on what is doubtful in them."""
    names = [name for name in differing_parameters(runs) if name not in over]
    names = [name for name in names if not _is_own_folder(runs, name)]
    paths = [name for name in names if _is_path_of_one_repeat(runs, name, over)]
    # A path is a setting after all if, without it, a group would hold the same seed twice.
    merged = len({setting(run, [*over, *(n for n in names if n not in paths)]) for run in runs})
    paths = [
        path
        for path in paths
        if len({setting(r, [*over, path, *(n for n in names if n not in paths)]) for r in runs})
        == merged
    ]
    names = [name for name in names if name not in paths]
    names += [name for name in edited_settings(runs, names) if name not in over]

    members: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        members[setting(run, names)].append(run)
    groups = [
        Group(each, {n: each[0].settings[n] for n in names if n in each[0].settings})
        for each in members.values()
    ]
    return groups, _doubts(groups, over, names, paths)


def _is_own_folder(runs: Sequence[Run], name: str) -> bool:
    """Whether this parameter says where each run was written."""
    for run in runs:
        if (value := run.parameters.get(name)) is None:
            continue
        if not isinstance(value, str) or not _NAMES_A_FOLDER.search(name):
            return False
        # `data_dir="data/cifar"` in `runs/cifar` is a setting, so the whole path has to fit.
        parts = tuple(part for part in _SEPARATOR.split(value) if part not in ("", ".", ".."))
        if run.directory.absolute().parts[-len(parts) :] != parts:
            return False
    return True


def _is_path_of_one_repeat(runs: Sequence[Run], name: str, over: Sequence[str]) -> bool:
    """A path that several seeds share, such as a data set's, is a setting like any other."""
    repeats: dict[str, object] = {}
    for run in runs:
        if (value := run.parameters.get(name)) is None:
            continue
        if not isinstance(value, str):
            return False
        if not (_SEPARATOR.search(value) or _NAMES_A_PLACE.search(name) or value == run.name):
            return False
        if repeats.setdefault(value, setting(run, over)) != setting(run, over):
            return False
    return True


def _doubts(
    groups: list[Group], over: Sequence[str], names: list[str], paths: list[str]
) -> list[str]:
    doubts, keys = [], " and ".join(over)
    if paths:
        doubts.append(f"Taken for names or paths that go with {keys}: {', '.join(paths)}.")
    if len(groups) > 1 and all(len(group.runs) == 1 for group in groups):
        doubts.append(f"No two runs differ only in {keys}. They differ in: {', '.join(names)}.")
    for group in groups:
        # If each run has a source of its own, the seed is written there.
        sources = {files: run for run in group.runs if (files := _digests(run))}
        if 1 < len(sources) < sum(bool(_digests(run)) for run in group.runs):
            a, b, *_ = sources.values()
            doubts.append(f"{a.label} and {b.label} ran different source. Both count.")
            break
    for group in groups:
        seen: dict[object, Run] = {}
        for run in group.runs:
            if (twin := seen.setdefault(setting(run, over), run)) is not run:
                return [*doubts, f"{twin.label} and {run.label} have the same {keys}. Both count."]
    return doubts


def _digests(run: Run) -> frozenset[str]:
    files = (run.info.get("source") or {}).get("files")
    entries = files.values() if isinstance(files, dict) else ()
    return frozenset(str(each.get("digest")) for each in entries if isinstance(each, dict))
