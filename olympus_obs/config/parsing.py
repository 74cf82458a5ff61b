"""YAML and JSON as plain data, within limits on size. Nothing is ever built from a tag."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ..problems import warn
from .typos import false_space, likely_cause, suspicion

_MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_NODES = 100_000
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
TOO_LARGE = f"it expands to more than {MAX_NODES:,} nodes"


def nodes_in(text: str) -> int:
    """So that repeating a long text is limited as repeating a long list is."""
    return 1 + len(text) // 100


class LineError(ValueError):
    """A fault at a line of the text, counted from 1."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_file(path: Path) -> tuple[dict[Any, Any], dict[Any, Any] | None]:
    """The file's settings. For YAML, also the same tree with each value as it was written."""
    with path.expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("it is larger than 1 MB")
    try:
        text = data.decode(
            json.detect_encoding(data)
        )  # It knows UTF-8, 16 and 32, and their marks.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not in UTF-8. Save the file with that encoding") from None
    is_json = path.suffix.lower() == ".json"
    tree, written = (_parse_json(text), None) if is_json else parse_yaml(text, str(path))
    if not isinstance(tree, dict | None):
        cause = likely_cause(text, 1, is_json)
        raise ValueError(f"it must hold `key: value` pairs, not a {type(tree).__name__}.{cause}")
    return tree or {}, written


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = likely_cause(text, error.lineno, is_json=True)
        raise ValueError(f"{error}.{cause}") from None


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def parse_yaml(text: str, source: str) -> tuple[Any, Any]:
    """The data, and the same tree with its numbers and flags as they were written."""
    import yaml

    try:
        _check_yaml(text, source)
        return yaml.load(text, _yaml_loader()), yaml.load(text, _verbatim_loader())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise LineError(line, f"{problem}.{likely_cause(text, line, is_json=False)}") from None


def _check_yaml(text: str, source: str) -> None:
    """From the parser's events, since building the document is what takes time and stack."""
    import yaml

    nodes = 0
    sizes: dict[str | None, int] = {}  # By anchor.
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _yaml_loader()):
        mark: Any = event.start_mark
        line = mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            if not event.style and (cause := false_space(event.value)):
                raise LineError(line, cause)
            if cause := suspicion(event.value, quoted=bool(event.style)):
                warn(f"{source}, line {line}: {event.value[:80]!r} is read as text, but {cause}.")
            sizes[event.anchor] = nodes_in(event.value)
            nodes += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = MAX_NODES  # An alias inside its own anchor has no end.
            opened.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        if tag := getattr(event, "tag", None):
            problem = f"the tag {tag} is not allowed. A configuration holds plain values"
            raise LineError(line, problem)
        if nodes > MAX_NODES or len(opened) > MAX_DEPTH:
            raise LineError(line, TOO_LARGE if nodes > MAX_NODES else TOO_DEEP)


@cache
def _yaml_loader() -> Any:
    """Numbers are decimal. PyYAML alone takes 1e-3 for text, 010 for 8 and 12:30 for 750."""
    import yaml

    tag, digits = "tag:yaml.org,2002:", r"[0-9]+(?:_[0-9]+)*"

    class Loader(yaml.CSafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            if not hasattr(node, "checked"):  # Once flat, it repeats the keys that it overrides.
                vars(node)["checked"] = True
                keys = (key for key, _ in node.value if isinstance(key, yaml.ScalarNode))
                _without_repeats((key.value, None) for key in keys)
            super().flatten_mapping(node)

    kept = {tag + kind for kind in ("bool", "null", "merge")}
    Loader.yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0] in kept]
        for first, resolvers in Loader.yaml_implicit_resolvers.items()
    }
    numbers = {
        "int": rf"[-+]?{digits}",
        "float": rf"[-+]?(?:(?:{digits}(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|\.inf)|\.nan",
    }
    for kind, pattern in numbers.items():
        Loader.add_implicit_resolver(tag + kind, re.compile(rf"(?i:{pattern})$"), "+-.0123456789")
    Loader.add_constructor(tag + "int", lambda _, node: int(node.value))
    return Loader


@cache
def _verbatim_loader() -> Any:
    loader: Any = type("Verbatim", (_yaml_loader(),), {})
    for kind in ("int", "float", "bool"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda _, node: node.value)
    return loader
