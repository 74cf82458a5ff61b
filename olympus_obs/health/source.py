"""The user's own code: which line of it is running, and what it is going to do."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType

import torch

_NOT_THEIRS = tuple(
    str(folder) + os.sep
    for folder in (
        Path(__file__).parent.parent,
        Path(torch.__file__).parent.parent,
        sysconfig.get_path("stdlib"),
    )
)
_NO_SCHEDULER = re.compile(r"(opt|scaler|env)(?!\w*sch)\w*\.step$", re.IGNORECASE)


def _is_theirs(code: CodeType) -> bool:
    return not code.co_filename.startswith((*_NOT_THEIRS, "<frozen"))


def user_frames() -> Iterator[tuple[FrameType, int]]:
    """The frames that are in no library, from the innermost, and how far up each is."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None:
        if _is_theirs(frame.f_code):
            yield frame, level
        frame, level = frame.f_back, level + 1


def user_line() -> str:
    """Such as " (train.py, line 31)"."""
    for frame, _ in user_frames():
        return f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"
    return ""


def steps_on_a_condition() -> bool:
    """Whether the running code, or a function that it calls, has `if epoch > 5: scheduler.step()`.

    Nothing that the loop does before that epoch tells it from one that never steps.
    """
    for frame, _ in user_frames():
        calls, conditional = _calls_of(frame.f_code)
        for function in map(frame.f_globals.get, calls):
            if type(function) is FunctionType and _is_theirs(function.__code__):
                conditional |= _calls_of(function.__code__)[1]
        if any(call.endswith(".step") and not _NO_SCHEDULER.search(call) for call in conditional):
            return True
    return False


@functools.lru_cache(maxsize=64)
def _calls_of(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """What a function or a script calls, such as "scheduler.step": all, and those under an `if`."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # A notebook's cell need not be Python, and a file may have been edited.
        return frozenset(), frozenset()
    # The code's first line is that of its first decorator, if it has one.
    named = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == code.co_name]
    later = [node for node in named if node.lineno >= code.co_firstlineno]
    root = tree if code.co_name == "<module>" else min(later, key=lambda n: n.lineno, default=None)
    nodes = [] if root is None else list(_within(root))
    branches = [n for n in nodes if isinstance(n, ast.If) and "__main__" not in ast.unparse(n.test)]
    return _called(nodes), _called(node for branch in branches for node in _within(branch))


def _within(node: ast.AST) -> Iterator[ast.AST]:
    """It leaves out the functions and classes that the node only defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _within(child)


def _called(nodes: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
