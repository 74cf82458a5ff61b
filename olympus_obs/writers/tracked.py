"""A row in the terms that trackers share: numbers, texts and files, each under its own name."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runs.media import media_file, media_in
from ..runs.rows import Row

#: A list of numbers up to this long gives a curve for each. More would bury the other charts.
MAX_CURVES = 32
MAX_TEXT = 5000
#: MLflow allows 250, and a changed parameter's name gains a prefix.
MAX_NAME = 240
#: A picture's name becomes part of a file's, beside a step, a time and a digest.
_MAX_MEDIA_NAME = 120


def numbers_and_texts(row: Row) -> tuple[dict[str, float], dict[str, str]]:
    """Names start with the row's kind, since rows of two kinds can share a step and a key."""
    numbers: dict[str, float] = {}
    texts: dict[str, str] = {}
    for key, value in row.items():
        if key in ("kind", "global_step") or value is None or media_file(value):
            continue
        name = encodable(f"{row['kind']}/{key}")
        if isinstance(value, int | float):
            numbers[name] = float(value)
        elif _is_short_vector(value):
            numbers |= {f"{name}/{index}": float(item) for index, item in enumerate(value)}
        else:
            texts[name] = as_text(value)
    return numbers, texts


def media_files(row: Row, directory: Path) -> Iterator[tuple[str, str, Path]]:
    """The name, kind and path of each file that the row names and that is still there."""
    for key, file in media_in(row).items():
        if (directory / file.path).is_file():
            yield encodable(f"{row['kind']}/{key}"), file.kind, directory / file.path


def read_histogram(path: Path) -> tuple[list[float], list[int], int]:
    """The edges of its bins, their counts, and how many values were not finite."""
    histogram = json.loads(path.read_bytes())
    return histogram["edges"], histogram["counts"], histogram["not_finite"]


def legal_name(name: str, refused: str = r"[^\w. /-]", longest: int = MAX_NAME) -> str:
    """A normal path of few characters, as MLflow requires. A digest keeps mended names distinct."""
    parts = re.sub(refused, "_", name).split("/")
    mended = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    if mended == name and len(name) <= longest:
        return name
    return f"{mended[: longest - 7]}_{hashlib.sha256(encodable(name).encode()).hexdigest()[:6]}"


def media_name(name: str) -> str:
    """W&B and MLflow make a file's path out of it, and MLflow takes only ASCII there."""
    return legal_name(name, r"[^A-Za-z0-9_. /-]", _MAX_MEDIA_NAME)


def _is_short_vector(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= MAX_CURVES
        and all(isinstance(item, int | float) for item in value)
    )


def as_text(value: Any) -> str:
    text = encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "..."


def encodable(text: str) -> str:
    """A file's name can hold a lone surrogate, for which a tracker would refuse the whole row."""
    return text.encode(errors="backslashreplace").decode()
