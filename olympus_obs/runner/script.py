"""Loading a script or a module, and running it as `python` would."""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from ..runs import source
from .changes import Changes
from .constants import Constants
from .messages import refuse

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
#: Where the frames are that the script did not ask for. A call that it makes to a list stays.
_HIDDEN = tuple(f"{_PACKAGE}{folder}{os.sep}" for folder in ("probes", "runner", "cli"))
_HIDDEN += (f"{_PACKAGE}__main__",)


class Script:
    """A program for `python`.

    Args:
        command: What would follow `python`, as in `train.py --lr 1` or `-m tool --lr 1`.
        stored: By module, where its file was, and the file to run in its place.
    """

    def __init__(self, command: list[str], stored: Mapping[str, tuple[str, str]]) -> None:
        self.command = command
        self._module = command[1] if command[0] == "-m" else None
        self._stored = dict(stored)
        self.path = "" if self._module else os.path.join(os.getcwd(), command[0])
        self.source = b""
        if self._module and "__main__" in stored:
            is_package = Path(stored["__main__"][0]).stem == "__main__"
            name = self._module.removesuffix(".__main__") + ".__main__" * is_package
            self._stored[name] = stored["__main__"]
        elif "__main__" in stored:
            self.path = stored["__main__"][0]
            self.source = _stored_bytes(*stored["__main__"])
        elif command[0] == "-":
            self.path = "<stdin>"
            self.source = sys.stdin.buffer.read()
        elif not self._module:
            with open(command[0], "rb") as file:
                self.source = file.read()
        self._fields: dict[str, Any] = {}
        self._constants = Constants(ast.Module([], []))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process runs the same bytes, in a module of its own."""
        return vars(self) | {"_fields": {}, "_constants": Constants(ast.Module([], []))}

    @property
    def name(self) -> str:
        return self._module or Path(self.path).stem.strip("<>")

    def prepare(self) -> None:
        if not sys.flags.safe_path:
            folder = os.path.dirname(os.path.realpath(self.path))
            sys.path[0] = os.getcwd() if self._module else folder
        sys.argv = ["-m", *self.command[2:]] if self._module else list(self.command)

    def become_main(self, name: str = "__main__") -> None:
        """`runpy` would put the old module back while threads and exit handlers still run."""
        main = ModuleType(name)
        self._fields = vars(main)
        self._fields.update({"__annotations__": {}} if sys.version_info < (3, 14) else {})
        self._fields.update(__builtins__=builtins, __cached__=None)
        self._fields.update(__file__=self.path, __loader__=SourceFileLoader(name, self.path))
        sys.modules["__main__"] = main
        if name != "__main__" or "__mp_main__" in sys.modules:
            sys.modules["__mp_main__"] = main
        if self._stored:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _StoredModules(self._stored))
        if self._module:
            self._find(self._module)

    def _find(self, module: str) -> None:
        """This imports the packages around the module, which are the script's own code."""
        try:
            _, spec, _ = runpy._get_module_details(module, runpy._Error)  # type: ignore[attr-defined]
        except runpy._Error as error:  # type: ignore[attr-defined]
            refuse(f"{error}.")
        self.path = spec.origin
        sys.argv[0], self.source = self.path, self.source or spec.loader.get_data(self.path)
        self._fields.update(__file__=self.path, __cached__=spec.cached, __spec__=spec)
        self._fields.update(__loader__=spec.loader, __package__=spec.parent)

    def run(self, changes: Changes) -> None:
        with warnings.catch_warnings(action="ignore"), suppress(RecursionError):
            self._constants = Constants(self._compile(self.source, ast.PyCF_ONLY_AST))
        self._constants.change(changes)
        is_changed = not self._constants.named.keys().isdisjoint(changes.texts)
        exec(self._compile(self._constants.tree if is_changed else self.source), self._fields)

    def _compile(self, text: bytes | ast.Module, flags: int = 0) -> Any:
        return compile(text, self.path, "exec", flags, dont_inherit=True)

    def forget(self) -> None:
        """Its variables live as long as its module does, and no longer."""
        self._fields = {}

    def constants(self) -> dict[str, Any]:
        return self._constants.values(self._fields)

    def refuse_lost_changes(self) -> None:
        if names := ", ".join(self._constants.replaced(self._fields)):
            refuse(f"--set {names} has no effect: the script assigns it again before it trains.")


class _StoredModules:
    """Imports stored copies. Each keeps its `__file__`, and so finds the data beside it."""

    def __init__(self, stored: Mapping[str, tuple[str, str]]) -> None:
        self._stored = stored

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._stored:
            was, file = self._stored[name]
            folders = [os.path.dirname(was)] if Path(was).stem == "__init__" else None
            loader = _StoredLoader(name, was)
            loader.data = _stored_bytes(was, file)
            return spec_from_file_location(
                name, was, loader=loader, submodule_search_locations=folders
            )
        is_around = any(each.startswith(f"{name}.") for each in self._stored)
        is_gone = is_around and not PathFinder.find_spec(name, path)
        return ModuleSpec(name, None, is_package=True) if is_gone else None


class _StoredLoader(SourceFileLoader):
    """It reads and writes no bytecode, which would be the present file's."""

    data: bytes

    def get_data(self, path: str) -> bytes:
        return self.data if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.data, self.path, "exec", dont_inherit=True)


def _stored_bytes(was: str, file: str) -> bytes:
    """Tracebacks and the new run's `source/` show these, and not what the file holds now."""
    source.note_loaded(was, data := Path(file).read_bytes())
    linecache.cache[was] = len(data), None, decode_source(data).splitlines(True), was
    return data


def hide_our_frames(error: BaseException) -> None:
    """Leaves the tracebacks of `error` and its causes as they are under `python`."""
    open_, seen = [error], set()
    while open_:
        seen.add(id(each := open_.pop()))
        each.__traceback__ = _theirs(each.__traceback__)
        open_ += [e for e in (each.__cause__, each.__context__) if e and id(e) not in seen]


def without_our_frames(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A `sys.excepthook` that shows the traceback which `python` would have."""

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace is not None and not trace.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            trace = trace.tb_next
        error.__traceback__ = trace
        hide_our_frames(error)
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
