"""Which column of the report a value belongs in: `validation_loss` is `loss`, of validation."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

TRAIN = "train"
#: The column of what was published under a name that tells of no split.
PUBLISHED = "published"

_USUAL_SPLIT = re.compile(r"(train|(?:validation|valid|val|evaluation|eval|test)\d*)[_/](.+)")


def by_split(
    names: Sequence[str], measured: Collection[str], scored: Collection[str]
) -> dict[str, dict[str, str]]:
    """`{split: {metric: name}}`, with training first. Each of `names` is in it once.

    `measured` names came from a validation or `publish`, and `scored` ones have a best.
    """
    if prefix := _list_prefix(names):
        short = [[n.removeprefix(prefix) for n in each] for each in (names, measured, scored)]
        return {
            split: {metric: prefix + name for metric, name in metrics.items()}
            for split, metrics in by_split(*short).items()
        }
    usual = {name: match.groups() for name in names if (match := _USUAL_SPLIT.fullmatch(name))}
    metrics = {"loss", "accuracy", *(metric for _, metric in usual.values())}
    metrics.update(name for name in names if name not in measured and name not in usual)
    # A validation under any other name shows by its metrics, which have a best. A published
    # `kl_loss` has none, and so does not make a column of `kl`.
    others = [
        split
        for name in names
        if name in measured and name in scored and name not in usual
        for split in [s for s, metric in _cuts(name) if metric in metrics][:1]
    ]

    splits: dict[str, dict[str, str]] = {TRAIN: {}, "validation": {}}
    for name in names:
        whole = (PUBLISHED if name in measured else TRAIN, name)
        named = [cut for cut in _cuts(name) if cut[0] in others and name in measured]
        split, metric = usual.get(name) or (named[-1] if named else whole)
        if metric in splits.get(split, ()) or (split == TRAIN and metric in names):
            split, metric = whole
        splits.setdefault(split, {})[metric] = name
    order = sorted(splits, key=lambda split: split == PUBLISHED)
    return {split: splits[split] for split in order if splits[split]}


def _list_prefix(names: Sequence[str]) -> str:
    """A list with a name puts it before all its values, as in `gan_loss`, `gan_validation_loss`."""
    found = (name.partition("_validation_") for name in names)
    starts = (f"{start}_" for start, middle, _ in found if middle)
    return next((start for start in starts if all(n.startswith(start) for n in names)), "")


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read `name` as a split and a metric, the shortest split first."""
    for match in re.finditer(r"(?<=.)[_/](?=.)", name):
        yield name[: match.start()], name[match.end() :]
