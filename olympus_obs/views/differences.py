"""What differs between two runs: parameters, origin, packages, source and results."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..runs.columns import is_number
from ..runs.finding import listing
from ..runs.folder import own_file
from ..runs.formatting import printable, printable_line
from ..runs.run import Run
from .groups import parameter_names, setting
from .keys import all_keys, checked, headlines, numeric_keys
from .layout import Cell, Table, as_plain_text, parameter_cell
from .summary import facts, origin_of, packages_of

_SOURCE_FOLDER = "source"
_NOT_IMPORTED = "not imported"
_STANDING = ("status", "changed", "epoch", "global_step")
_ARGUMENTS = ("command", "set")
_COLORS = {"+": 32, "-": 31, "@": 36}
#: difflib's time can grow with the square of a file's length.
_MOST_LINES = 20_000


class DiffSection(NamedTuple):
    """One kind of difference: a table, or the `lines` of a unified diff. Neither, if none."""

    name: str
    table: Table | None = None
    lines: Sequence[str] = ()
    #: The runs that did not record it, so that nothing can be said.
    lacking: Sequence[str] = ()

    @property
    def differs(self) -> bool:
        return bool(self.lines or (self.table and self.table.rows))


def _changes(
    old: Mapping[str, Any], new: Mapping[str, Any], missing: str
) -> Iterator[tuple[str, Any, Any]]:
    for name in {**old, **new}:
        if (pair := (old.get(name, missing), new.get(name, missing)))[0] != pair[1]:
            yield name, *pair


def causes(a: Run, b: Run, without: Sequence[str] = ()) -> list[DiffSection]:
    """How the origin, but for the fields `without`, the packages and the source differ."""
    parts = []
    old: Any
    new: Any
    for name, header, missing, pair in (
        ("origin", "origin", "not recorded", [origin_of(run) or None for run in (a, b)]),
        ("packages", "package", _NOT_IMPORTED, [packages_of(run) for run in (a, b)]),
        ("source", "", "", [_source_of(run) for run in (a, b)]),
    ):
        old, new = pair
        if old is None or new is None:
            lacking = [run.label for run, each in zip((a, b), pair, strict=True) if each is None]
            parts.append(DiffSection(name, lacking=lacking))
        elif name == "source":
            lines = _unified(a.label, old, b.label, new)
            parts.append(DiffSection(name, lines=list(map(printable_line, lines))))
        else:
            changes = _changes(old, new, missing)
            rows = [list(map(Cell, row)) for row in changes if row[0] not in without]
            parts.append(DiffSection(name, Table([header, a.label, b.label], rows)))
    return parts


class _File(NamedTuple):
    name: str
    #: None if the copy is missing, or the file was past a limit of size.
    text: str | None


def _source_of(run: Run) -> dict[str, _File] | None:
    """The script is under "", so that train2.py is compared with the train.py that it came from."""
    stored, files = run.info.get("source") or {}, {}
    top = own_file(run.directory.resolve(), _SOURCE_FOLDER)
    listed = {**dict.fromkeys(stored.get("left_out") or ()), **(stored.get("files") or {})}
    for name, entry in sorted(listed.items()):
        path, text = top / name, None
        # A page gets shared, so neither a link nor a name may draw in a file from elsewhere.
        if entry and path.is_file() and path.resolve().is_relative_to(top):
            text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        is_script = isinstance(entry, dict) and entry.get("module") == "__main__"
        files["" if is_script else name] = _File(name, text)
    return files or None


def _unified(a: str, old: Mapping[str, _File], b: str, new: Mapping[str, _File]) -> Iterator[str]:
    for key in {**old, **new}:
        sides = [(a, old.get(key)), (b, new.get(key))]
        names = [f"{run}/{file.name}" if file else "/dev/null" for run, file in sides]
        texts = [file.text if file else "" for _, file in sides]
        first, second = (text.removesuffix("\n").split("\n") if text else [] for text in texts)
        if None in texts:
            yield f"Not compared: the run has no copy of {names[texts.index(None)]}."
        elif first != second and max(len(first), len(second)) > _MOST_LINES:
            yield f"{' and '.join(names)} differ, and have over {_MOST_LINES:,} lines."
        elif first != second:
            yield from difflib.unified_diff(first, second, names[0], names[1], lineterm="")


def _parameters(a: Run, b: Run) -> DiffSection:
    names = [n for n in parameter_names([a, b]) if setting(a, [n]) != setting(b, [n])]
    rows = [
        [Cell(name), *(parameter_cell(run.parameters.get(name, "not set")) for run in (a, b))]
        for name in names
    ]
    is_known = all("launch" in run.info for run in (a, b))  # `run` has looked, and found none.
    if not names and not a.parameters and not is_known:
        return DiffSection("parameters", lacking=[a.label, b.label])
    return DiffSection("parameters", Table(["parameter", a.label, b.label], rows))


def _optimizers(a: Run, b: Run) -> list[DiffSection]:
    """Only `run` records them, so nothing is said unless they differ."""
    old, new = a.optimizers, b.optimizers
    changes = _changes(old, new, "not set") if old and new else ()
    rows = [[Cell(name), *map(parameter_cell, pair)] for name, *pair in changes]
    return [DiffSection("optimizers", Table(["optimizer", a.label, b.label], rows))] * bool(rows)


def _results(a: Run, b: Run, keys: Sequence[str] | None) -> DiffSection:
    """Times always differ, so speed and memory count only if `keys` names them."""
    runs = [a, b]
    pairs: dict[tuple[str, str], list[Any]] = {
        (name, ""): [facts(run).get(name) for run in runs] for name in _STANDING
    }
    for key in checked(keys, all_keys(runs)) if keys else headlines(numeric_keys(runs)):
        last, best = (
            [reading.value if (reading := each.get(key)) else None for each in readings]
            for readings in ([r.history.last for r in runs], [r.history.best for r in runs])
        )
        pairs[f"last {key}", key] = last
        if best != last and a.modes.get(key) == b.modes.get(key):
            pairs[f"best {key}", key] = best
    rows = []
    for (name, key), (old, new) in pairs.items():
        if repr(old) != repr(new) and old != new:  # Two NaNs are the same result.
            change = new - old if is_number(old) and is_number(new) else None
            rows.append([Cell(name), *(Cell(value, key) for value in (old, new, change))])
    return DiffSection("results", Table(["result", a.label, b.label, "change"], rows))


def remarks(parts: Sequence[DiffSection]) -> list[str]:
    """Sentences on the parts that are the same, and on those that cannot be compared."""
    same = [part.name for part in parts if not part.differs and not part.lacking]
    lacks: dict[str, list[str]] = defaultdict(list)
    for part in (part for part in parts if part.lacking):
        lacks[" and ".join(dict.fromkeys(part.lacking))].append(part.name)
    sentences = [f"The same: {listing(same)}."] * bool(same)
    return sentences + [
        printable(f"Not recorded in {runs}, so not compared: {listing(names)}.")
        + " Older versions stored no origin, packages or source." * ("origin" in names)
        for runs, names in lacks.items()
    ]


def diff_text(a: Run, b: Run, keys: Sequence[str] | None, width: int | None, color: bool) -> str:
    """All that `olympus-obs diff` prints."""
    parts = [_parameters(a, b), *_optimizers(a, b), *causes(a, b), _results(a, b, keys)]
    blocks = [
        as_plain_text([part.table], width)
        if part.table
        else "\n".join(_colored(line) if color else line for line in part.lines)
        for part in parts
        if part.differs
    ]
    return "\n\n".join(filter(None, [*blocks, "\n".join(remarks(parts))]))


def _colored(line: str) -> str:
    code = 1 if line.startswith(("--- ", "+++ ")) else _COLORS.get(line[:1])
    return f"\x1b[{code}m{line}\x1b[0m" if code else line


class Variant(NamedTuple):
    """How the runs `labels`, which are alike among themselves, differ from the first of a page."""

    labels: list[str]
    parts: list[DiffSection]


def variants(runs: Sequence[Run]) -> list[Variant]:
    """Commands are left out: they differ wherever parameters do, which a page has already."""
    alike: dict[int, list[Run]] = defaultdict(list)
    for run in runs[1:]:
        origin = origin_of(run) | dict.fromkeys(_ARGUMENTS, "")
        alike[hash(repr([origin, packages_of(run), _source_of(run)]))].append(run)
    return [
        Variant([run.label for run in each], causes(runs[0], each[0], without=_ARGUMENTS))
        for each in alike.values()
    ]
