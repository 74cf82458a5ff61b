"""What a loop keeps from batch to batch outside `objects`, and would start anew at a resume.

Nothing tells of that at run time, so it is read from the calling code. When in doubt, it is silent.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from ..data.holders import loop_variables
from ..problems import code_in_reach, loop_frame, user_frames

_SETS_A_RATE = re.compile(r"(adjust|set|update|warmup|warm_up)\w*_(lr|learning_rate)\w*")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


def counter_around_batches() -> str:
    """What is wrapped around `batches()` and would count from 0 again at a resume, if anything.

    An iterator does not know what consumes it, so this reads the names on the calling lines. The
    list advances an `enumerate` that is directly around it, but none with a generator in between.
    """
    through_generator = False
    for frame in itertools.islice(user_frames(), 4):
        code = frame.f_code
        current = _names_by_line(code).get(frame.f_lineno, [])
        lines = (n for each in code_in_reach(frame) for n in _names_by_line(each).values())
        calls = [current] if "batches" in current else [n for n in lines if "batches" in n]
        if "clock" not in current:
            if through_generator and current[:1] == ["enumerate"]:
                return "enumerate"
            for names in (current, *calls):
                for name in itertools.takewhile(lambda name: name != "batches", names):
                    if name in ("islice", "zip"):
                        return name
        if calls:
            break
        through_generator = through_generator or bool(code.co_flags & inspect.CO_GENERATOR)
    return ""


@functools.lru_cache(64)
def _names_by_line(code: CodeType) -> dict[int | None, list[str]]:
    """The global names and the attributes that each line reads, in order."""
    lines: dict[int | None, list[str]] = {}
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD"):
            lines.setdefault(each.positions and each.positions.lineno, []).append(each.argval)
    return lines


class Carried(NamedTuple):
    """A variable that each batch updates from its last value, and on which training depends."""

    name: str
    #: Whether each epoch starts it anew.
    per_epoch: bool
    #: As the pass begins.
    value: Any


def carried_variables() -> list[Carried]:
    """Those of the `for` loop that is asking for its first batch."""
    frame = loop_frame()
    if frame is None:
        return []
    found = _carried_at("".join(linecache.getlines(frame.f_code.co_filename)), frame.f_lineno)
    scope = loop_variables() if found else {}
    return [Carried(name, per_epoch, scope.get(name)) for name, per_epoch in found.items()]


@functools.lru_cache(16)
def _carried_at(source: str, line: int) -> dict[str, bool]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them already.
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # It has been edited since it was loaded.
        return {}
    around: list[Any] = [tree]
    around += [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and _spans(n, line)]
    if not isinstance(loop := around.pop(), ast.For):
        return {}
    needed: set[str] = set()
    _trace_back(loop.body, needed)
    needed &= {name for node in ast.walk(loop) for name in _updated_by(node)}
    for node in ast.walk(loop):  # One that the loop sets back, as after an update, is no counter.
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            needed -= _assigned_by(node)
    epoch = next(n for n in reversed(around) if isinstance(n, (ast.For, ast.While, *_SCOPES)))
    carried = dict.fromkeys(sorted(needed - _names(loop.target)), False)
    for node in ast.walk(next(n for n in reversed(around) if isinstance(n, _SCOPES))):
        if isinstance(node, ast.Assign) and node.lineno < loop.lineno:
            for name in (_assigned_by(node) & carried.keys()) - _names(node.value):
                carried[name] |= isinstance(epoch, ast.stmt) and _spans(epoch, node.lineno)
                if re.search(r"clock|start_or_resume|\]$", ast.unparse(node.value)):
                    del carried[name]  # It is taken from the clock, or perhaps from the objects.
    return carried


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _names(node: ast.AST, context: type = ast.expr_context) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _assigned_by(node: ast.AST) -> set[str]:
    return _names(node, ast.Store) if isinstance(node, ast.Assign | ast.AugAssign) else set()


def _updated_by(node: ast.AST) -> set[str]:
    """As by `n += 1`, `hidden = f(hidden)` or `next(others)`. A move to a device is none."""
    match node:
        case ast.Call(func=ast.Name("next"), args=[ast.Name(name), *_]):
            return {name}
        case ast.Assign(value=ast.Call(func=ast.Attribute(attr="to" | "cuda" | "train" | "float"))):
            return set()
        case ast.Assign(value=value):
            return _assigned_by(node) & _names(value)
    return _assigned_by(node)


def _steers(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of `node` that make a backward pass or a step, or that set a rate."""
    for part in ast.walk(node):
        match part:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(name)):
                if (
                    name == "backward"
                    or _SETS_A_RATE.fullmatch(name)
                    or (name == "step" and not part.args)
                ):
                    yield part
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant("lr"))]):
                yield part


def _trace_back(body: list[ast.stmt], needed: set[str]) -> None:
    """Leaves in `needed` the variables whose values before `body` bear on training."""
    for statement in reversed(body):
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
            _trace_back([*statement.body, *getattr(statement, "orelse", ())], needed)
            # A count modulo the micro-batches is 0 at an update, which is where a run is saved.
            if isinstance(statement, ast.If) and any(_steers(statement)):
                tests = getattr(statement.test, "values", [statement.test])
                needed.update(*(_names(test) for test in tests if "%" not in ast.unparse(test)))
            elif isinstance(statement, ast.For):
                needed -= _names(statement.target)
        elif (assigned := _assigned_by(statement)) & needed or any(_steers(statement)):
            needed -= assigned
            needed |= _names(statement, ast.Load) | _updated_by(statement)
