"""Reading a configuration: defaults, then a file, then overrides.

The layers are merged and their references followed as plain data. OmegaConf gets only the
outcome, to check its types and freeze it: its own interpolation calls resolvers, and has no
limit on size.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..problems import require, warn
from ..registry import suggestion
from ..runs.formatting import printable
from .kinds import as_setting, below, declared, is_stand_in, typed_example
from .parsing import (
    MAX_DEPTH,
    MAX_NODES,
    TOO_DEEP,
    TOO_LARGE,
    LineError,
    nodes_in,
    parse_yaml,
    read_file,
)

if TYPE_CHECKING:
    from omegaconf import DictConfig

_NODES_OF_REFERENCE = 10  # Following one takes about as long as copying that many.
_KEY = r"[\w-]+(?:\.[\w-]+|\[[0-9]+\])*"
_REFERENCE = re.compile(rf"\$\{{(\.*)({_KEY})\}}")
# Text that was meant as a number or a flag. Other text, such as "auto", may be meant as it is.
_MISTYPED = re.compile(r"[-+., ]*\d[-+.,'%e\d\s]*|true|false", re.IGNORECASE)

Place = tuple[Any, ...]


def load_config(
    path: str | os.PathLike[str] | None, overrides: Iterable[str] = (), defaults: Any = None
) -> DictConfig:
    """Reads `defaults`, then a file, then `overrides`, into a read-only OmegaConf `DictConfig`.

    It needs the extra `config`.

    Mappings merge key by key, and a list replaces the one before. Overrides may be `sizes=[64,32]`,
    `observers.2.patience=5` or `observers[2].patience=5`. Any key is allowed inside a list, and
    below a default of `{}` or None.

    Numbers are always decimal, and times and dates are text. `yes`, `no`, `on` and `off` are flags,
    and `null` is None, unless the setting is text. `${sgd.lr}` is another key's value after all
    overrides, `${.lr}` that of a key beside it, and `???` one that a later layer must give. YAML's
    anchors and merges work.

    The file may be in UTF-8, UTF-16 or UTF-32. Characters that only look right, such as no-break
    spaces or curly quotes, get an error or a warning. Tags, resolvers, repeated keys and circles of
    references are refused, and so is a file over 1 MB, 50 levels or 100,000 expanded nodes.

    Args:
        path: A YAML file, or a JSON file if it ends in `.json`. None for no file.
        overrides: Texts such as `"sgd.lr=0.1"`, as in `sys.argv[1:]`. Each keeps the type of the
            setting that it replaces. Unquoted text for a number, a flag or a list raises, unless
            it is a word that stands in for one, such as `auto` or `all`.
        defaults: A mapping or a dataclass. With one, a key that it lacks raises.

    Example:
        config = oo.load_config("run.yaml", sys.argv[1:], defaults={"lr": 0.1, "epochs": 10})
    """
    omega = require("omegaconf", "config").OmegaConf
    overrides = _checked_arguments(path, overrides, defaults)
    with _blaming("defaults"):
        schema = omega.create({} if defaults is None else defaults)
        tree = known = omega.to_container(schema, resolve=False)
        examples = [declared(defaults), known]
    if path is not None:
        with _blaming(str(path)):
            layer, written = read_file(Path(path))
            if written:
                layer = as_setting(layer, written, examples, override=False)
            tree = _merged(tree, layer, known, ())
    for override in overrides:
        with _blaming(f"The override {override!r}"):
            tree = _overridden(tree, override, known, [*examples, tree])
    with _blaming("The configuration" if path is None else str(path)):
        config: DictConfig = omega.merge(schema, _Expansion(tree).of(tree, (), 0))
    omega.set_struct(config, True)
    omega.set_readonly(config, True)
    return config


def _checked_arguments(path: Any, overrides: Any, defaults: Any) -> list[str]:
    is_yaml = isinstance(defaults, str) and ":" in defaults  # OmegaConf reads that too.
    if isinstance(defaults, str | os.PathLike) and not is_yaml:
        raise TypeError(f"load_config: defaults is a mapping or a dataclass, not {defaults!r:.80}.")
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(
            f"load_config: path is a file's path or None, not {path!r:.80}. "
            "Pass a dict of settings as defaults=."
        )
    is_many = isinstance(overrides, Iterable) and not isinstance(overrides, str)
    texts = list(overrides) if is_many else [overrides]
    if (texts and isinstance(overrides, Mapping)) or not all(isinstance(t, str) for t in texts):
        raise TypeError(
            f"load_config: overrides is a list of texts such as 'lr=0.1', not {overrides!r:.80}."
        )
    return texts


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        yield
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        raise ValueError(f"{source}: {key}{str(error).splitlines()[0].rstrip('.')}.") from None
    except (ValueError, YAMLError) as error:
        stop = "" if str(error).endswith((".", "?")) else "."
        joint = "," if isinstance(error, LineError) else ":"
        raise ValueError(f"{source}{joint} {printable(str(error))}{stop}") from None
    except RecursionError:
        raise ValueError(f"{source}: {TOO_DEEP}.") from None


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
        if isinstance(known, int | float) and isinstance(new, str) and _is_mistyped(new, known):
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


def _is_mistyped(text: str, default: float) -> bool:
    """For a flag, any other text than a stand-in would count as true."""
    return not is_stand_in(text) if isinstance(default, bool) else bool(_MISTYPED.fullmatch(text))


def _overridden(tree: Any, override: str, known: Any, examples: list[Any]) -> Any:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not re.fullmatch(_KEY, key) or key.startswith("-"):
        raise ValueError("write it as key=value, such as optimizer.lr=0.1")
    for step in _steps(key):
        index = _key_in(examples[-1], step)
        examples = [below(example, index) for example in examples]
    value, written = _parsed(text, f"The override {override!r}", typed_example(examples))
    value, old = as_setting(value, written, examples, override=True), examples[-1]
    changed = _with_value(tree, _steps(key), value, known, ())
    if isinstance(value, str) and (is_stand_in(value) or text.startswith(("'", '"'))):
        return changed
    if isinstance(old, int | float) and isinstance(value, str):
        kind = "true or false" if isinstance(old, bool) else "a number"
        raise ValueError(f"{key} is {kind}, not {value!r}. If you mean that text, quote it")
    if isinstance(old, list) and isinstance(value, str):
        raise ValueError(f"{key} is a list. Write it as [a,b], or quote a text that replaces it")
    if isinstance(old, list) and not isinstance(value, list | None):
        warn(f"The override {override!r} puts one value in place of a list. Write it as [a,b].")
    return changed


def _parsed(text: str, source: str, example: Any) -> tuple[Any, Any]:
    """An override's value, and that value as it was written."""
    if type(example) in (int, float) and text in ("inf", "-inf"):
        return float(text), text
    # On a command line, `${a}` and `#1` are text, and so is `a: b`.
    starts = text.startswith(("[", "{", "'", '"'))
    if not starts and not re.fullmatch(r"~|(-?[\w.+][\w.+-]*)?", text):
        return text, text
    if starts and isinstance(example, str) and text[-1] not in "]}'\"":  # As in `[draft] run`.
        return text, text
    return parse_yaml(text, source)


def _with_value(node: Any, steps: list[str], value: Any, known: Any, place: Place) -> Any:
    if not steps:
        return _merged(node, value, known, place)
    key, rest = _key_in(node, steps[0]), steps[1:]
    if isinstance(node, dict | None):
        inner, node = _known_below(known, key, place), node or {}
        return node | {key: _with_value(node.get(key), rest, value, inner, (*place, key))}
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
        if self._nodes > MAX_NODES or depth > MAX_DEPTH:
            raise ValueError(TOO_LARGE if self._nodes > MAX_NODES else TOO_DEEP)

    def of(self, node: Any, place: Place, depth: int) -> Any:
        if isinstance(node, dict):
            self._spend(1 + sum(nodes_in(str(key)) for key in node), depth + 1)
            return {key: self.of(item, (*place, key), depth + 1) for key, item in node.items()}
        if isinstance(node, list | tuple):
            self._spend(1, depth + 1)
            return [self.of(item, (*place, index), depth + 1) for index, item in enumerate(node)]
        if not isinstance(node, str):
            self._spend(nodes_in(str(node)), depth)
            return node
        self._spend(nodes_in(node), depth)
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
