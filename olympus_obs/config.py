"""Reading a configuration: defaults, then a file, then overrides.

The layers are merged and their references followed as plain data. OmegaConf gets only the
outcome, to check its types and freeze it: its own interpolation calls resolvers, and has no
limit on size.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .problems import require
from .registry import suggestion

if TYPE_CHECKING:
    from omegaconf import DictConfig

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 50
_MAX_NODES = 100_000
_NODES_OF_REFERENCE = 10  # Following one takes about as long as copying that many.
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"
_TOO_LARGE = f"it expands to more than {_MAX_NODES:,} nodes"

_KEY = r"[\w-]+(?:\.[\w-]+|\[[0-9]+\])*"
_REFERENCE = re.compile(rf"\$\{{(\.*)({_KEY})\}}")
# Text that was meant as a number or a flag. Other text, such as "auto", may be meant as it is.
_MISTYPED = re.compile(r"[-+., ]*\d[-+.,'%e\d\s]*|true|false", re.IGNORECASE)

Place = tuple[Any, ...]


def load_config(
    path: str | os.PathLike[str] | None, overrides: Iterable[str] = (), defaults: Any = None
) -> DictConfig:
    """`defaults`, then a YAML or JSON file, then `key=value` overrides, as a frozen `DictConfig`.

    `defaults` is a mapping or a dataclass. Given one, a key that it lacks raises.
    """
    omega = require("omegaconf", "config").OmegaConf
    with _blaming("defaults"):
        schema = omega.create({} if defaults is None else defaults)
        tree = known = omega.to_container(schema, resolve=False)
    if path is not None:
        with _blaming(str(path)):
            tree = _merged(tree, _read(Path(path)), known, ())
    for override in [overrides] if isinstance(overrides, str) else overrides:
        with _blaming(f"The override {override!r}"):
            tree = _overridden(tree, override, known)
    with _blaming("The configuration" if path is None else str(path)):
        config: DictConfig = omega.merge(schema, _Expansion(tree).of(tree, (), 0))
    omega.set_struct(config, True)
    omega.set_readonly(config, True)
    return config


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    from omegaconf.errors import OmegaConfBaseException
    from yaml import MarkedYAMLError, YAMLError

    try:
        yield
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "cannot start any token" in problem:
            problem += ". Indent with spaces, not tabs, and quote text that starts with @, ` or %"
        raise ValueError(f"{source}{line}: {problem}.") from None
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        raise ValueError(f"{source}: {key}{str(error).splitlines()[0]}.") from None
    except (ValueError, YAMLError) as error:
        stop = "" if str(error).endswith((".", "?")) else "."
        raise ValueError(f"{source}: {error}{stop}") from None
    except RecursionError:
        raise ValueError(f"{source}: {_TOO_DEEP}.") from None


def _nodes_in(text: str) -> int:
    """So that repeating a long text is limited as repeating a long list is."""
    return 1 + len(text) // 100


# Parsing


def _read(path: Path) -> dict[Any, Any]:
    with path.expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("it is larger than 1 MB")
    is_json = path.suffix.lower() == ".json"
    tree = json.loads(data, object_pairs_hook=_without_repeats) if is_json else _parse_yaml(data)
    if not isinstance(tree, dict | None):
        raise ValueError(f"it must hold `key: value` pairs, not a {type(tree).__name__}")
    return tree or {}


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _parse_yaml(data: bytes | str) -> Any:
    import yaml

    _check_yaml(data)
    return yaml.load(data, _yaml_loader())


def _check_yaml(data: bytes | str) -> None:
    """From the parser's events, since building the document is what takes time and stack."""
    import yaml

    nodes = 0
    sizes: dict[str | None, int] = {}  # By anchor.
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, _yaml_loader()):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _nodes_in(event.value)
            nodes += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = _MAX_NODES  # An alias inside its own anchor has no end.
            opened.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        if tag := getattr(event, "tag", None):
            problem = f"the tag {tag} is not allowed. A configuration holds plain values"
        elif nodes > _MAX_NODES or len(opened) > _MAX_DEPTH:
            problem = _TOO_LARGE if nodes > _MAX_NODES else _TOO_DEEP
        else:
            continue
        mark: Any = event.start_mark
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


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


# Layers. Nothing is changed in place, since YAML's aliases share their values.


def _label(place: Place) -> str:
    return "".join(f"[{k}]" if type(k) is int else f".{k}" for k in place).removeprefix(".")


def _steps(key: str) -> list[str]:
    return re.findall(r"[\w-]+", key)


def _key_in(node: Any, step: str) -> Any:
    """`step` as an index or a whole-number key, where `node` has that."""
    keys = range(len(node)) if isinstance(node, list | tuple) else node
    is_number = step.isdecimal() and isinstance(keys, range | dict) and int(step) in keys
    return int(step) if is_number else step


def _known_below(known: Any, key: Any, place: Place) -> Any:
    """The defaults for `key`. Where they hold no keys, anything goes."""
    if not known or not isinstance(known, dict):
        return None
    if key not in known:
        raise ValueError(f"{_label((*place, key))!r} is not a setting. {suggestion(key, known)}")
    return known[key]


def _merged(old: Any, new: Any, known: Any, place: Place) -> Any:
    if not isinstance(new, dict):
        if known and isinstance(known, dict) and new is not None and "${" not in str(new):
            raise ValueError(f"{_label(place)} is a group of {', '.join(map(str, known))}")
        if isinstance(known, int | float) and isinstance(new, str) and _MISTYPED.fullmatch(new):
            raise ValueError(
                f"{_label(place)} is the text {new!r}. Write it as its default is, {known}, "
                "with no quotes or separators"
            )
        return new
    merged = dict(old) if isinstance(old, dict) else {}
    for key, value in new.items():
        merged[key] = _merged(
            merged.get(key), value, _known_below(known, key, place), (*place, key)
        )
    return merged


def _overridden(tree: Any, override: str, known: Any) -> Any:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not re.fullmatch(_KEY, key) or key.startswith("-"):
        raise ValueError("write it as key=value, such as optimizer.lr=0.1")
    # On a command line, `${a}` and `#1` are text, and so is `a: b`.
    is_yaml = text.startswith(("[", "{", "'", '"')) or re.fullmatch(r"~|(-?[\w.+][\w.+-]*)?", text)
    return _with_value(tree, _steps(key), _parse_yaml(text) if is_yaml else text, known, ())


def _with_value(node: Any, steps: list[str], value: Any, known: Any, place: Place) -> Any:
    if not steps:
        return _merged(node, value, known, place)
    key, rest = _key_in(node, steps[0]), steps[1:]
    if isinstance(node, dict | None):
        below, node = _known_below(known, key, place), node or {}
        return node | {key: _with_value(node.get(key), rest, value, below, (*place, key))}
    if not isinstance(node, list | tuple):
        raise ValueError(f"{_label(place)} is {node!r}, which has no {key!r} to set")
    if not isinstance(key, int):
        raise ValueError(f"{_label(place)} is a list of {len(node)}, numbered from 0")
    return [*node[:key], _with_value(node[key], rest, value, None, (*place, key)), *node[key + 1 :]]


# References


class _Expansion:
    """A copy of a tree with each `${key}` replaced, within the limits."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._nodes = 0
        self._following: list[Place] = []

    def _spend(self, nodes: int, depth: int) -> None:
        self._nodes += nodes
        if self._nodes > _MAX_NODES or depth > _MAX_DEPTH:
            raise ValueError(_TOO_LARGE if self._nodes > _MAX_NODES else _TOO_DEEP)

    def of(self, node: Any, place: Place, depth: int) -> Any:
        if isinstance(node, dict):
            self._spend(1 + sum(_nodes_in(str(key)) for key in node), depth + 1)
            return {key: self.of(item, (*place, key), depth + 1) for key, item in node.items()}
        if isinstance(node, list | tuple):
            self._spend(1, depth + 1)
            return [self.of(item, (*place, index), depth + 1) for index, item in enumerate(node)]
        if not isinstance(node, str):
            self._spend(_nodes_in(str(node)), depth)
            return node
        self._spend(_nodes_in(node), depth)
        if node == "???":
            raise ValueError(f"{_label(place)} needs a value")
        if whole := _REFERENCE.fullmatch(node):
            return self._follow(whole, place, depth)
        text = _REFERENCE.sub(lambda reference: self._as_text(reference, place, depth), node)
        # Checked last, or pieces could be joined into something that OmegaConf would resolve.
        if "${" in text:
            raise ValueError(
                f"{_label(place)} is {node[:80]!r}, but ${{...}} can only name another key. "
                "Pass anything else as a default or an override"
            )
        return text

    def _as_text(self, reference: re.Match[str], place: Place, depth: int) -> str:
        value = self._follow(reference, place, depth)
        if isinstance(value, dict | list | None):
            kind = "empty" if value is None else "a group"
            raise ValueError(f"{_label(place)} has {reference[0]} in a text, but that is {kind}")
        return str(value)

    def _follow(self, reference: re.Match[str], place: Place, depth: int) -> Any:
        if place in self._following:
            raise ValueError(f"{_label(place)} refers to itself, through {reference[0]}")
        self._following.append(place)
        dots, key = reference.groups()
        self._spend(_NODES_OF_REFERENCE + len(_steps(key)), depth)
        node, target = self._root, list(place[: -len(dots)] if dots else ())
        for step in target:
            node = node[step]
        for step in _steps(key):
            if isinstance(node, str):
                node = self.of(node, tuple(target), depth + 1)
            target.append(found := _key_in(node, step))
            if not isinstance(found, int) and not (isinstance(node, dict) and found in node):
                hint = suggestion(found, node) if isinstance(node, dict) else ""
                raise ValueError(f"{_label(place)}: there is no {reference[0]}. {hint}".strip())
            node = node[found]
        value = self.of(node, tuple(target), depth + 1)
        self._following.pop()
        return value
