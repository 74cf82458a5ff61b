"""Finding the random generators that a loader or a loop holds. It calls none of their code."""

from __future__ import annotations

import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ..problems import code_in_reach, is_installed, loop_frame
from .randomness import Generator, NamedGenerators, Order

_DEPTH, _ITEMS, _OBJECTS = 8, 100, 2000
_NO_HOLDERS = (NoneType, int, float, str, torch.Tensor, ModuleType, random.SystemRandom)
_OF_TRAINING = (DataLoader, Dataset, Sampler, torch.nn.Module)
_OF_PYTHON = ("builtins", "types", "functools", "collections", "argparse")
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))

Parts = Iterable[tuple[Any, Any]]


def _parts_of(holder: Any) -> Parts:
    """Of a long container, which holds data, it gives only the start."""
    kind = type(holder)
    if kind is MethodType:
        return [("self", holder.__self__)]
    if kind is partial:
        return [("func", holder.func), *enumerate(holder.args), *holder.keywords.items()]
    if kind is FunctionType:
        values = [*(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values()]
        with suppress(ValueError):  # A variable has no value yet.
            values += [cell.cell_contents for cell in holder.__closure__ or ()]
        return enumerate(values)
    if kind in (list, tuple):
        return enumerate(holder[:_ITEMS])
    named = holder if issubclass(kind, dict) else {}
    with suppress(AttributeError):
        named = named or object.__getattribute__(holder, "__dict__")
    items = list(itertools.islice(dict.items(named) if isinstance(named, dict) else (), _ITEMS))
    if issubclass(kind, torch.nn.Module):
        items = [item for item in items if item[0] not in _MODULE_FIELDS]
        items += [*holder._modules.items(), *holder._parameters.items()]
    for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
        with suppress(AttributeError):
            items += [(name, slot.__get__(holder))] if type(slot) is MemberDescriptorType else []
    return [(n, part) for n, part in items if type(n) in (str, int) and n != "_iterator"]


def generators_in(root: Any, parts_of: Callable[[Any], Parts] = _parts_of) -> NamedGenerators:
    return NamedGenerators(found_in(root, Generator, parts_of))


def found_in(root: Any, kind: Any, parts_of: Callable[[Any], Parts] = _parts_of) -> dict[str, Any]:
    """The objects of that kind, each by the shortest path of attributes that leads to it."""
    found, level, seen = {}, [("", root)], {}
    for _ in range(_DEPTH):
        level, holders = [], level
        for path, holder in holders:
            for name, part in parts_of(holder):
                is_wanted = issubclass(type(part), kind) and type(part) is not random.SystemRandom
                if id(part) in seen or (issubclass(type(part), _NO_HOLDERS) and not is_wanted):
                    continue
                seen[id(part)] = part
                if is_wanted:
                    found[f"{path}.{name}"] = part
                elif len(seen) < _OBJECTS:
                    level.append((f"{path}.{name}", part))
    return found


def generators_in_reach(root: Any) -> list[Generator]:
    """Also the global ones that the user's code in `root` names."""
    found = generators_in(root, lambda holder: [*_parts_of(holder), *_users_parts(holder)])
    return [each for each in (generators_in(root) | found).values() if isinstance(each, Generator)]


def loop_variables() -> dict[str, Any]:
    """What the function with the loop names, locally or globally."""
    if (frame := loop_frame()) is None:
        return {}
    code, scope = frame.f_code, {**frame.f_globals, **frame.f_locals}
    names = {*_names_in(code), *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    return {name: scope[name] for name in sorted(names & scope.keys())}


def generators_of_the_loop(objects: dict[str, Any]) -> NamedGenerators:
    """Those in `objects`, and those that the function with the loop can reach by name.

    It looks into no library's object but torch's, since a tuner's generator is not the run's.
    """
    variables, frame, orders = loop_variables(), loop_frame(), {}
    if frame and any("shuffle" in code.co_names for code in code_in_reach(frame)):
        orders = {name: Order(each) for name, each in variables.items() if _has_order(each)}
    root = object()

    def parts_of(holder: Any) -> Parts:
        if holder is root:
            return [*((f"[{name}]", each) for name, each in objects.items()), *variables.items()]
        return _users_parts(holder)

    found = generators_in(root, parts_of).items()
    return NamedGenerators(
        {f"{path} ({type(each).__name__})": each for path, each in found}, **orders
    )


def _has_order(value: Any) -> bool:
    is_indices = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu"
    return (type(value) is list or (is_indices and value.flags.writeable)) and len(value) > 1


def _users_parts(holder: Any) -> Parts:
    """With the globals that the user's functions name, and what the user's classes hold."""
    kind = type(holder)
    if kind is FunctionType:
        if is_installed(holder.__code__.co_filename):
            return ()
        scope, names = holder.__globals__, sorted(_names_in(holder.__code__))
        return [*_parts_of(holder), *((name, scope.get(name)) for name in names)]
    if issubclass(kind, type):
        return [item for base in holder.__mro__ if _is_users(base) for item in vars(base).items()]
    if _is_users(kind):
        return [*_parts_of(holder), ("__class__", kind)]
    return (
        _parts_of(holder) if kind.__module__ in _OF_PYTHON or issubclass(kind, _OF_TRAINING) else ()
    )


def _is_users(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in sys.builtin_module_names and not is_installed(path)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
