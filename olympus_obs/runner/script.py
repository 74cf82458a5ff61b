"""Loading a script or a module, and running it as `python` would."""

from __future__ import annotations

import ast
import builtins
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from .changes import Changes
from .constants import Constants
from .messages import refuse

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
#: Where the frames are that the script did not ask for. A call that it makes to a list stays.
_HIDDEN = tuple(f"{_PACKAGE}{folder}{os.sep}" for folder in ("taps", "probes", "runner", "cli"))
_HIDDEN += (f"{_PACKAGE}__main__",)


class Script:
    """`command` is what would follow `python`, as in `train.py --lr 1` or `-m tool --lr 1`."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self._module = command[1] if command[0] == "-m" else None
        self.path = "" if self._module else os.path.join(os.getcwd(), command[0])
        self.source = b""
        if command[0] == "-":
            self.path, self.source = "<stdin>", sys.stdin.buffer.read()
        elif not self._module:
            with open(command[0], "rb") as file:
                self.source = file.read()
        self.main = ModuleType("__main__")
        self._constants = Constants(ast.Module([], []))

    @property
    def name(self) -> str:
        return self._module or Path(self.path).stem.strip("<>")

    def prepare(self) -> None:
        """Makes it `__main__`. `runpy` would undo that while threads and exit handlers run."""
        if not sys.flags.safe_path:
            folder = os.path.dirname(os.path.realpath(self.path))
            sys.path[0] = os.getcwd() if self._module else folder
        sys.argv = ["-m", *self.command[2:]] if self._module else list(self.command)
        fields = vars(self.main)
        fields.update(__annotations__={}, __builtins__=builtins)
        self._replaced, sys.modules["__main__"] = sys.modules["__main__"], self.main
        loader = SourceFileLoader("__main__", self.path)
        fields.update(__file__=self.path, __cached__=None, __loader__=loader)

    def find(self) -> None:
        """Finding a module imports the packages around it, which is the script's own code."""
        if self._module:
            try:
                _, spec, _ = runpy._get_module_details(self._module, runpy._Error)  # type: ignore[attr-defined]
            except runpy._Error as error:  # type: ignore[attr-defined]
                refuse(f"{error}.")
            self.path = sys.argv[0] = spec.origin
            self.source = spec.loader.get_data(spec.origin)
            vars(self.main).update(__file__=spec.origin, __cached__=spec.cached, __spec__=spec)
            vars(self.main).update(__loader__=spec.loader, __package__=spec.parent)

    def run(self, changes: Changes) -> None:
        with warnings.catch_warnings(action="ignore"):
            tree = compile(self.source, self.path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
            try:
                self._constants = Constants(tree)
            except RecursionError:  # An expression of hundreds of terms.
                self._constants.named = {}
        self._constants.change(changes)
        is_changed = not self._constants.named.keys().isdisjoint(changes.texts)
        code = compile(tree if is_changed else self.source, self.path, "exec", dont_inherit=True)
        del tree
        exec(code, vars(self.main))

    def constants(self) -> dict[str, Any]:
        return self._constants.values(vars(self.main))


def without_our_frames(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A `sys.excepthook` that shows the traceback which `python` would have."""

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace is not None and not trace.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            trace = trace.tb_next
        error.__traceback__ = trace
        open_, seen = [error], set()
        while open_:
            seen.add(id(each := open_.pop()))
            each.__traceback__ = _theirs(each.__traceback__)
            open_ += [e for e in (each.__cause__, each.__context__) if e and id(e) not in seen]
        hook(kind, error, error.__traceback__)

    return show


def _theirs(trace: TracebackType | None) -> TracebackType | None:
    kept = []
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(_HIDDEN):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace
