"""What `HardestSamples` stored in a run, with classes by their names."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..runs.folder import own_file
from ..runs.formatting import format_value
from ..runs.info import INFO_FILE
from ..runs.run import Run


class ShownSample(NamedTuple):
    #: In the dataset, if its order can be known.
    position: int | None
    loss: float
    target: str
    prediction: str
    #: Its `shape`, as height, width and channels, and its `pixels` in Base64.
    picture: dict[str, Any] | None


class Hardest(NamedTuple):
    """The worst samples of the validation `name`, the last time that it ran."""

    name: str
    global_step: int
    samples: list[ShownSample]


def hardest_in(run: Run) -> list[Hardest]:
    classes = run.info.get("classes") or {}
    try:
        return [
            Hardest(
                name,
                int(stored["global_step"]),
                [_sample(each, classes.get(name) or []) for each in stored["samples"]],
            )
            for name, stored in (run.info.get("hardest_samples") or {}).items()
        ]
    except (LookupError, TypeError, ValueError) as error:
        path = own_file(run.directory, INFO_FILE)
        raise ValueError(f"{path} is damaged: hardest_samples ({error!r}).") from None


def _sample(stored: dict[str, Any], classes: list[str]) -> ShownSample:
    def text(value: Any) -> str:
        if type(value) is int and 0 <= value < len(classes):
            value = classes[value]
        return "" if value is None else format_value("", value)

    labels = text(stored["target"]), text(stored["prediction"])
    return ShownSample(stored["index"], float(stored["loss"]), *labels, stored.get("picture"))
