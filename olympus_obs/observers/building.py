"""Building a list from a configuration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

from ..problems import warn
from ..registry import TYPES, nearest, suggestion
from ..runs.formatting import printable
from ..signatures import init_parameters
from .observer import Observer
from .schedule import UNITS

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# How alike two names must be for one to be taken for a slip, where it might be meant as it is.
_ALIKE = 0.8


def build_list(cls: Any, config: Mapping[str, Any], objects: Mapping[str, Any]) -> Any:
    if not isinstance(config, Mapping):
        raise TypeError(
            f"from_config takes a mapping with the key 'observers', not a {type(config).__name__}. "
            "To read a file, use load_config()."
        )
    try:
        config = _plain(config)
    except RecursionError:
        raise ValueError("The configuration holds itself, or is nested too deep.") from None
    if "observers" not in config:
        found = printable(", ".join(map(str, config))) or "nothing"
        raise ValueError(f"The configuration needs the key 'observers', and has {found}.")
    if not isinstance(entries := config["observers"], list):
        raise ValueError("observers must be a list of entries, such as [{type: Loss}].")
    own = {n: objects[n] for n, p in init_parameters(cls).items() if n in objects and _is_named(p)}
    # The list's `name` is a prefix, and must not rename each metric as well.
    builder = _Builder({n: o for n, o in objects.items() if n not in own or n == "task"})
    observers = cls(**own | {"parameters": config | dict(own.get("parameters") or {})})
    for index, entry in enumerate(entries):
        observer, key = builder.build(entry, f"observers[{index}]", keyed=True)
        with _at(f"observers[{index}]"):
            observers.append(observer, key)
    builder.warn_of_misspelt_objects()
    return observers


def _plain(value: Any) -> Any:
    """A copy in dicts and lists, whichever library's containers it came in."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value


def _is_named(parameter: Parameter) -> bool:
    return parameter.kind not in _VARIADIC


def _builds_itself(cls: Any) -> bool:
    owner = next((base for base in cls.__mro__ if "from_config" in vars(base)), Observer)
    return owner is not Observer


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) in (TypeError, ValueError):
            raise type(error)(f"{place}: {error}") from error
        error.add_note(f"Raised while building {place} of the configuration.")
        raise


class _Builder:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._unused = set(objects)
        self._unfilled: set[str] = set()

    def build(self, entry: Any, place: str, keyed: bool = False) -> tuple[Any, str | None]:
        """What `entry` describes, and its key in the list."""
        cls = _type_of(entry, place)
        parameters = init_parameters(cls)
        options = {name: value for name, value in entry.items() if name != "type"}
        general = ["every", "priority"] if issubclass(cls, Observer) else []
        general += ["key"] if keyed and "key" not in parameters else []
        settings = {name: options.pop(name) for name in general if name in options}
        if not (custom := _builds_itself(cls)):
            _check_options(cls, options, general, place)
        options = {n: self._value(v, f"{place}.{n}", custom) for n, v in options.items()}
        for name in [n for n, p in parameters.items() if _is_named(p) and n not in options]:
            if name in self._objects:
                options[name] = self._object(name, place)
            else:
                self._unfilled.add(name)
        with _at(place):
            built = cls.from_config(options) if custom else self._construct(cls, options)
            _schedule(built, settings.get("every"), settings.get("priority"))
        return built, settings.get("key")

    def _construct(self, cls: Any, options: dict[str, Any]) -> Any:
        parameters, args = init_parameters(cls), []
        starred = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        for name, p in parameters.items():
            if _is_named(p) and p.default is p.empty and name not in options:
                meant = nearest(name, self._unused, _ALIKE)
                raise ValueError(
                    f"{cls.__name__} needs {name!r}. Give it in the entry, or as "
                    f"from_config(config, {name}=...)."
                    + (f" You passed {meant}=." if meant else "")
                )
            if p.kind is p.VAR_POSITIONAL:
                given = options.pop(name, None)
                args += given if isinstance(given, list) else [] if given is None else [given]
            elif p.kind is p.POSITIONAL_ONLY or (starred and p.kind is p.POSITIONAL_OR_KEYWORD):
                args.append(options.pop(name, p.default))
        return cls(*args, **options)

    def _value(self, value: Any, place: str, custom: bool, listed: bool = False) -> Any:
        if isinstance(value, list):
            return [self._value(v, f"{place}[{i}]", custom, True) for i, v in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if list(value) == ["object"]:
            return self._object(value["object"], place)
        # A mapping of tags, or one for the user's own from_config, may have a `type` of its own.
        if "type" in value and ((listed and not custom) or nearest(value["type"], TYPES, _ALIKE)):
            return self.build(value, place)[0]
        return {key: self._value(item, f"{place}.{key}", custom) for key, item in value.items()}

    def _object(self, name: Any, place: str) -> Any:
        if not isinstance(name, str) or name not in self._objects:
            raise ValueError(
                f"{place}: from_config was given no object {name!r}. "
                f"{suggestion(name, self._objects)}"
            )
        self._unused.discard(name)
        return self._objects[name]

    def warn_of_misspelt_objects(self) -> None:
        """An unused object is no mistake in itself: another file may need it."""
        for name in sorted(self._unused):
            meant = nearest(name, self._unfilled, _ALIKE)
            if meant and not any(name in init_parameters(load()) for load in TYPES.values()):
                warn(f"from_config found no use for {name}=. Did you mean {meant}=?")


def _type_of(entry: Any, place: str) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        name = entry if isinstance(entry, str) else "ItsName"
        raise ValueError(f"{place} needs a type, as in {{type: {name}}}, but is {entry!r}.")
    if (name := entry["type"]) not in TYPES:
        raise ValueError(
            f"{place}: there is no type {name!r}. {suggestion(name, TYPES)} "
            "A class of your own needs @olympus_obs.register."
        )
    return TYPES[name]()


def _check_options(cls: Any, options: Mapping[str, Any], general: list[str], place: str) -> None:
    parameters = init_parameters(cls)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name, value in options.items():
        if name not in parameters and not takes_any:
            hint = suggestion(name, {*parameters, *general})
            raise ValueError(f"{place}: {cls.__name__} has no option {name!r}. {hint}")
        # The text "false" would count as true.
        if isinstance(value, str) and name in parameters and type(parameters[name].default) is bool:
            raise ValueError(f"{place}: {name} must be true or false, not the text {value!r}.")


def _schedule(observer: Any, every: Any, priority: Any) -> None:
    if priority is not None:
        observer.priority = priority
    if every is None:
        return
    if not isinstance(every, dict):
        raise ValueError(f"every needs a unit, as in every: {{epoch: {every!r}}}.")
    for unit in every:
        if unit not in UNITS:
            raise ValueError(f"every has no unit {unit!r}. {suggestion(unit, UNITS)}")
    observer.every(**every)
