"""A row in the terms that trackers share: numbers and texts, each under a name of its own."""

from __future__ import annotations

import json
from typing import Any

from ..runs.rows import Row

#: A list of numbers up to this long gives a curve for each. More would bury the other charts.
MAX_CURVES = 32
MAX_TEXT = 5000


def numbers_and_texts(row: Row) -> tuple[dict[str, float], dict[str, str]]:
    """Names start with the row's kind, since rows of two kinds can share a step and a key."""
    numbers: dict[str, float] = {}
    texts: dict[str, str] = {}
    for key, value in row.items():
        if key in ("kind", "global_step") or value is None:
            continue
        name = encodable(f"{row['kind']}/{key}")
        if isinstance(value, int | float):
            numbers[name] = float(value)
        elif _is_short_vector(value):
            numbers |= {f"{name}/{index}": float(item) for index, item in enumerate(value)}
        else:
            texts[name] = as_text(value)
    return numbers, texts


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
