"""A script's constants: the names to which its top level assigns a literal once."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .changes import Changes, converted

#: A name, and the keys that lead to a value in the dicts under it.
Place = tuple[Any, ...]

#: A longer literal is data.
_MAX_LENGTH = 1000
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault"}
_SETTINGS_CLASS = re.compile("conf|cfg|arg|param|setting|option|hyper", re.IGNORECASE)
_CASTS = {"int": int, "float": float}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.List, ast.Tuple, ast.Load)


class Constant(NamedTuple):
    place: Place
    value: Any
    statement: ast.stmt
    #: The statements around that one.
    block: list[ast.stmt]
    #: Whether it is in the body of a class, which has the first name of `place` or makes that.
    is_attribute: bool = False


class Constants:
    """Those of the module `tree`, by their names. One in a dict or class is named `config.lr`."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree, found = tree, list(_assigned(tree.body))
        self._set: dict[str, Any] = {}
        plain = {(each.place[0], each.statement) for each in found}
        for name, statement, body in _settings_classes(tree):
            plain.add((name, statement))
            found += [
                c._replace(place=(name, *c.place), is_attribute=True) for c in _assigned(body)
            ]
        counts = Counter(constant.place for constant in found)
        changed = {*_changed(tree, repeats=False, local=set()), *_overwritten(tree.body, plain)}
        self.named = {
            ".".join(map(str, each.place)): each
            for each in found
            if counts[each.place] == 1
            and not any(name.startswith("_") for name in each.place[: 1 + each.is_attribute])
            and changed.isdisjoint(each.place[: n + 1] for n in range(len(each.place)))
        }

    def change(self, changes: Changes) -> None:
        """Each new value is assigned right after the old one, on its line, so no line moves."""
        for name in self.named.keys() & changes.texts:
            place, old, statement, block, is_attribute = self.named[name]
            root, *keys = place[is_attribute:]
            new = self._set[name] = changes.take(name, functools.partial(converted, old, name))
            assignment: Any = ast.parse(root + "".join(f"[{key!r}]" for key in keys) + "=0").body[0]
            assignment.value = _expression(new)
            for node in ast.walk(assignment):
                ast.copy_location(node, statement)
            block.insert(block.index(statement) + 1, assignment)

    def replaced(self, namespace: Mapping[str, Any]) -> Iterator[str]:
        """The names whose new values the script has replaced, with others not made from them."""
        for name, new in self._set.items():
            place = self.named[name].place
            with suppress(KeyError, AttributeError):
                now: Any = functools.reduce(_part, place, namespace)
                is_other = _is_plain(now) and type(now) is not list and repr(now) != repr(new)
                if is_other and not any(_derives(node, place) for node in ast.walk(self.tree)):
                    yield name

    def values(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        """What they hold now, nested as in the script."""
        values: dict[str, Any] = {}
        for place in (constant.place for constant in self.named.values()):
            with suppress(KeyError, AttributeError):  # Its line has not run, or it is replaced.
                if _is_plain(value := functools.reduce(_part, place, namespace)):
                    parent = functools.reduce(lambda d, k: d.setdefault(k, {}), place[:-1], values)
                    parent[place[-1]] = value
        return values


def _part(owner: Any, key: str) -> Any:
    """This runs none of the script's code."""
    is_dict = isinstance(owner, dict)
    return dict.__getitem__(owner, key) if is_dict else inspect.getattr_static(owner, key)


def _expression(value: Any) -> ast.expr:
    is_float = isinstance(value, float)  # The `repr` of infinity is no literal.
    return ast.Constant(value) if is_float else ast.parse(repr(value), mode="eval").body


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) < _MAX_LENGTH and all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _assigned(body: list[ast.stmt]) -> Iterator[Constant]:
    for statement, block in _statements(body):
        for name, node in _bindings(statement):
            for place, value in _literals((name,), node):
                yield Constant(place, value, statement, block)


def _settings_classes(tree: ast.Module) -> Iterator[tuple[str, ast.stmt, list[ast.stmt]]]:
    """For each `class Config`: the one name that holds its settings, what binds that, its body."""
    for each in tree.body:
        if isinstance(each, ast.ClassDef) and _SETTINGS_CLASS.search(each.name) and not each.bases:
            nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
            calls = [call for call in nodes if getattr(call.func, "id", None) == each.name]
            if not calls and not each.decorator_list:  # A library may fill a dataclass.
                yield each.name, each, each.body
            for statement, _ in _statements(tree.body):
                for name, node in _bindings(statement):
                    if calls == [node] and ast.unparse(node) == f"{each.name}()":
                        yield name, statement, each.body


def _statements(block: list[ast.stmt]) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Those that are in no loop or function, each with its block."""
    for statement in block:
        yield statement, block
        if isinstance(statement, ast.If | ast.With | ast.Try):
            for part in (statement, *getattr(statement, "handlers", ())):
                yield from _statements(part.body)
            yield from _statements(getattr(statement, "orelse", []))


def _bindings(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(statement, ast.Assign | ast.AnnAssign) and (value := statement.value):
        for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
            pairs = [(target, value)]
            if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
                pairs = list(zip(target.elts, value.elts, strict=False))
            yield from ((name.id, node) for name, node in pairs if isinstance(name, ast.Name))


def _literals(place: Place, node: ast.expr) -> Iterator[tuple[Place, Any]]:
    """Arithmetic on numbers, as in `4 * 1024` or `int(1e5)`, counts as a literal."""
    if isinstance(node, ast.Dict):
        for key, item in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield from _literals((*place, key.value), item)
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        for keyword in node.keywords:
            yield from _literals((*place, keyword.arg), keyword.value) if keyword.arg else ()
    elif all(map(_is_constant, ast.walk(node))):
        with suppress(ArithmeticError, TypeError, ValueError):
            value = eval(compile(ast.Expression(node), "", "eval"), dict(_CASTS))
            if value != [] and _is_plain(value) and len(repr(value)) <= _MAX_LENGTH:
                yield place, value


def _is_constant(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):  # Not `[0] * 10**9`, nor `"-" * 80`.
        sides = (getattr(side, "value", side) for side in (node.left, node.right))
        return not any(isinstance(side, str | bytes | ast.List | ast.Tuple) for side in sides)
    if isinstance(node, ast.Call):  # Not `float("inf")`, from which a best value starts.
        return not any(isinstance(getattr(each, "value", None), str) for each in node.args)
    return isinstance(node, (ast.Constant, *_ARITHMETIC)) or getattr(node, "id", None) in _CASTS


def _overwritten(block: list[ast.stmt], literal: set[tuple[str, ast.stmt]]) -> Iterator[Place]:
    """The names that always get another value too, which is not made from the literal."""
    for statement in block:
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            yield from _overwritten(statement.body, literal)
        for name, node in _bindings(statement):
            reads_itself = any(getattr(part, "id", None) == name for part in ast.walk(node))
            if (name, statement) not in literal and not reads_itself:
                yield (name,)


def _changed(node: ast.AST, repeats: bool, local: set[str]) -> Iterator[Place]:
    """The module's variables that a loop or a function changes. `local` names hide them."""
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        inner = list(ast.walk(node))
        bound = {each.arg for each in inner if isinstance(each, ast.arg)}
        bound |= {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        shared = {name for each in inner if isinstance(each, ast.Global) for name in each.names}
        repeats, local = True, (local | bound) - shared
    target = None
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        target = node
    elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        target = node.value
    if repeats and target and (place := _place_of(target)) and place[0] not in local:
        yield place
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.comprehension) and child is node.target):
            yield from _changed(child, repeats or isinstance(node, _LOOPS), local)


def _derives(node: ast.AST, place: Place) -> bool:
    """Whether it assigns to `place` what it makes of that, as `lr *= 2` or `n = min(n, 9)` do."""
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or node.value is None:
        return False
    targets = ast.walk(ast.Tuple(getattr(node, "targets", None) or [node.target]))  # type: ignore[union-attr]
    reads = isinstance(node, ast.AugAssign) or place in map(_place_of, ast.walk(node.value))
    return reads and place in map(_place_of, targets)


def _place_of(node: ast.AST) -> Place:
    """As far as the keys are written out."""
    keys: list[Any] = []
    while isinstance(node, ast.Subscript | ast.Attribute):
        if isinstance(node, ast.Attribute):
            key: Any = node.attr
        else:
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        keys, node = [key, *keys] if isinstance(key, str) else [], node.value
    return (node.id, *keys) if isinstance(node, ast.Name) else ()
