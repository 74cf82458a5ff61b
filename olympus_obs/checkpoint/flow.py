"""Reading from a loop's source what its training depends on. When in doubt, it finds nothing."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from operator import eq, gt, ne
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, cast

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from ..problems import code_in_reach, is_installed, no_warnings, user_frames

#: A variable of the loop's function, and then attributes and keys. A function's attributes
#: include the globals and the closure that it reads.
Place = tuple[Any, ...]
#: The place that a name means in some function.
_Names = Callable[[str], Place]

_SETS_A_RATE = re.compile(r"(adjust|set|update|warmup|warm_up)\w*_(lr|learning_rate)\w*")
_SETTINGS = ("lr", "momentum", "weight_decay", "betas")
_OF_THE_CLOCK = {"clock", "start_or_resume", "global_step"}
_REFILLS = ("load_state_dict", "clear", "zero_", "fill_", "copy_", "normal_", "uniform_")
_STEPPED = Optimizer, LRScheduler, ReduceLROnPlateau, GradScaler
_CONVERTS = {"to", "cuda", "cpu", "train", "eval", "float", "half", "long", "type", "data"}
_CONVERTS |= {"detach", "view", "resize_", "resize_as_"}
_OPTIONS = bool, int, float, str, type(None)
_COMPARISONS: dict[type, Any] = {ast.Eq: eq, ast.Is: eq, ast.NotEq: ne, ast.IsNot: ne, ast.Gt: gt}
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_MAX_DEPTH, _MAX_CALLS = 5, 200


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
                return "the count of enumerate"
            for names in (current, *calls):
                for name in itertools.takewhile(lambda name: name != "batches", names):
                    if name in ("islice", "zip"):
                        return f"the count of {name}"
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


class Flow:
    """Follows one round of a loop backwards, and into the user's functions that it calls.

    Args:
        frame: A call that is at the head of a loop.
        outer: Whether to take the loop around that one, if there is one.
        top: Whether to pass over the steps that come before an epoch's batches.
        after: What training depends on once the loop is over.
    """

    def __init__(
        self, frame: FrameType, outer: bool = False, top: bool = False, after: Iterable[Place] = ()
    ) -> None:
        self._code, self._globals = frame.f_code, frame.f_globals
        self._variables = variables_of(frame)
        #: Those whose values before the statement at hand bear on training. If only a remainder
        #: does, as in `step % 5 == 0`, the place ends in "%" and the divisor.
        self._needed: set[Place] = set()
        self._updated: set[Place] = set()
        #: All that a round assigns, and its variables for an optimizer's parameter groups.
        self._assigned: set[Place] = set()
        self._groups: set[str] = set()
        self._depth = self._calls = self._findings = self._conditions = 0
        self._returns: Collection[Any] | None = None
        #: All that a round reads before it has replaced it.
        self.read: set[Place] = set()
        #: The names that a round may set back to a constant, as after an update.
        self.set_back: set[Any] = set()
        #: The names that are taken from the clock, or perhaps from the objects.
        self.restored: set[Any] = set()
        #: The variable that `enumerate` or `zip` gives beside a wrapper's item, if it is needed.
        self.companion = ""
        #: With `top`: the modules whose results at the top of the epoch its batches train with.
        self.run_at_top: list[Place] = []
        #: With `top`: what the rest of the epoch needs from its batches, in their function's names.
        self.after_pass: set[Place] = set()
        self._for_top, self._at_top = top, False
        tree, line = _source_of(frame.f_code), frame.f_lineno
        loops = [
            n for n in ast.walk(tree) if isinstance(n, ast.For | ast.While) and _spans(n, line)
        ]
        self.is_known = bool(loops) and line < loops[-1].body[0].lineno
        if not self.is_known:
            return
        loop = loops[-1 - outer :][0]
        self._kill(getattr(loop, "target", ast.Tuple([])), _in_the_loop)
        for _ in range(2):  # The first time tells options from what the loop assigns.
            self._needed, self._updated, self.read, self.run_at_top = {*after}, set(), set(), []
            self._calls, self._at_top = 0, False
            self._block(loop.body, _in_the_loop)
        if isinstance(loop, ast.For):
            self.companion = "" if outer else next(self._companions(loop), "")
            self._kill(loop.target, _in_the_loop)
        own = _definitions(tree).get(self._code.co_firstlineno) if self._code.co_varnames else None
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and _may_restore(node.value):
                place = self._place(node.targets[0], _in_the_loop) or ()
                if len(place) > 1 or own is None or _spans(own, node.lineno):
                    self.restored.update(place[-1:])

    def carried(self) -> dict[Place, int]:
        """What a round trains with and changes for the next, each with its divisor or 0."""
        found = {}
        for place in self._updated:
            uses = [each[len(place) :] for each in self._needed if each[: len(place)] == place]
            if uses:
                found[place] = math.lcm(*(use[1] if use[:1] == ("%",) else 0 for use in uses))
        return found

    def _advance(self, node: ast.AST, names: _Names) -> None:
        """For an iterator, an optimizer or a scheduler that is moved on."""
        if place := self._place(node, names):
            self._updated.add(place)
            self._needed.add(place)

    def _companions(self, loop: ast.For) -> Iterator[str]:
        call, targets = loop.iter, getattr(loop.target, "elts", [])
        while (
            isinstance(call, ast.Call) and call.args and _called(call) not in ("enumerate", "zip")
        ):
            call = call.args[0]  # As a progress bar.
        if not isinstance(call, ast.Call) or _called(call) not in ("enumerate", "zip"):
            return
        parts = [*call.args, *(each.value for each in call.keywords)]
        if _called(call) == "enumerate":
            starts_anew = [all(isinstance(part, ast.Constant) for part in parts[1:])]
        else:
            starts_anew = [self._is_sequence(part) for part in parts]
        for target, part, anew in zip(targets, parts, starts_anew, strict=False):
            names = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
            for name in sorted(names & {place[0] for place in self._needed}):
                if anew and "clock" not in ast.unparse(call):
                    yield f"{name!r} from {_called(call)}"
                else:
                    self._advance(part, _in_the_loop)

    def _is_sequence(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            is_whole = len(node.args) < 2 or isinstance(node.args[0], ast.Constant)
            return is_whole and _called(node) in ("range", "count", "cycle", "linspace")
        kind = type(self._value(node, _in_the_loop))
        return (
            isinstance(node, ast.List | ast.Tuple)
            or hasattr(kind, "__getitem__")
            or (kind is DataLoader)
        )

    def _place(self, node: ast.AST, names: _Names) -> Place | None:
        match node:
            case ast.Name(name):
                return names(name)
            case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(key)):
                return (place := self._place(owner, names)) and (*place, key)
        return None

    def _value(self, node: ast.AST, names: _Names) -> Any:
        place = self._place(node, names)
        return value_at(place, self._variables) if place else getattr(node, "value", None)

    def _block(self, body: list[ast.stmt], names: _Names) -> None:
        at_end = self._so_far()
        for node in reversed(body):
            before, read = self._findings, set(self.read)
            match node:
                case ast.If(test, inner, orelse) | ast.While(test, inner, orelse):
                    self._conditions += 1
                    if (outcome := self._outcome(test, names)) is None:
                        self._block([*inner, *orelse], names)
                    else:
                        taken, ruled_out = (inner, orelse) if outcome else (orelse, inner)
                        if taken and isinstance(taken[-1], ast.Return | ast.Continue):
                            self._forget_since(*at_end)
                        self._block(taken, names)
                        so_far = self._so_far()
                        self._block(ruled_out, names)
                        self._forget_since(*so_far)
                    self._conditions -= 1
                    self.read |= read
                    steers = outcome is None and self._findings > before
                    self._read(test, names, () if steers else None)
                case ast.For(target, items, inner):
                    is_pass = self._for_top and "batches(" in ast.unparse(items)
                    self._at_top &= not is_pass
                    for first, *rest in self._needed if is_pass else ():
                        self.after_pass.add((first[1] if type(first) is tuple else first, *rest))
                    if "param_groups" in ast.unparse(items):
                        self._groups.update(re.findall(r"\w+", ast.unparse(target)))
                    self._block(inner, names)
                    self._read(items, names, self._kill(target, names))
                    self._at_top |= is_pass
                case ast.With(body=inner) | ast.Try(body=inner):
                    self._block([*inner, *getattr(node, "finalbody", ())], names)
                case ast.Assign(targets, value):
                    for target in targets:
                        self._assign(target, value, names)
                case ast.AnnAssign(target, _, value) if value:
                    self._assign(target, value, names)
                case ast.AugAssign(target, _, value):
                    self._assign(target, ast.BinOp(target, ast.Add(), value), names)
                case ast.Return(value) if value:
                    self._read(value, names, self._returns)
                case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend"), [value])):
                    self._assign(owner, ast.BinOp(owner, ast.Add(), value), names)
                case ast.Expr(ast.Call(ast.Attribute(owner, method), given)) if method in _REFILLS:
                    if (whole := _behind(owner)) is not owner:
                        self._kill(whole, names)
                    self._assign(owner, ast.List(given), names)
                case ast.Delete([target]):
                    self._kill(target, names)
                case ast.Expr(value):
                    self._read(value, names, None)
                case ast.Match():
                    self._kill_bound(node, names)
            for item in getattr(node, "items", ()):
                self._kill_bound(item, names)

    def _so_far(self) -> tuple[set[Place], set[Place], int]:
        return set(self._needed), set(self._updated), self._findings

    def _forget_since(self, needed: set[Place], updated: set[Place], findings: int) -> None:
        """For code that an option rules out. What it replaces stays so, in case that it runs."""
        self._needed, self._updated, self._findings = self._needed & needed, updated, findings

    def _outcome(self, test: ast.expr, names: _Names) -> bool | None:
        """That of a condition on the script's options. One that cannot be read counts as off."""
        match test:
            case ast.UnaryOp(ast.Not(), inner):
                return None if (outcome := self._outcome(inner, names)) is None else not outcome
            case ast.BoolOp(ast.And(), parts):
                return False if False in (self._outcome(part, names) for part in parts) else None
            case ast.Compare(_, [ast.Lt()], [limit]) if self._is_option(limit, names):
                return False if self._value(limit, names) == 0 else None
            case ast.Compare(option, [op], [ast.Constant(0 | None | str() as other)]) if (
                type(op) in _COMPARISONS
            ):
                if self._is_option(option, names):
                    with suppress(TypeError):
                        return bool(_COMPARISONS[type(op)](self._value(option, names), other))
                    return False
        return bool(self._value(test, names)) if self._is_option(test, names) else None

    def _is_option(self, node: ast.expr, names: _Names) -> bool:
        place = self._place(node, names) or ()
        is_fixed = self._assigned.isdisjoint(place[: end + 1] for end in range(len(place)))
        is_fixed = is_fixed and _OF_THE_CLOCK.isdisjoint(place)
        return bool(place) and is_fixed and type(self._value(node, names)) in _OPTIONS

    def _is_trained_with(self, target: ast.expr, names: _Names) -> bool:
        """Whether it is an optimizer's setting or a tensor's data, and no record of that name."""
        match target:
            case ast.Subscript(holder, ast.Constant(key)) if key in _SETTINGS:
                return "group" in (text := ast.unparse(holder)) or text in self._groups
            case ast.Attribute(holder, "data"):
                return issubclass(type(self._value(holder, names)), Tensor | None)
        return False

    def _assign(self, target: ast.expr, value: ast.expr, names: _Names) -> None:
        parts = getattr(target, "elts", [target])
        places = {place for part in parts if (place := self._place(part, names))}
        if self._place(_behind(value), names) in places:
            return
        # What is set only under a condition, and not from its last value, may be a cache.
        own = {self._place(node, names) for node in ast.walk(value)}
        self._updated |= places & own if self._conditions else places
        if isinstance(value, ast.Constant) or getattr(value, "elts", None) == []:
            self.set_back |= {place[-1] for place in places}
        wanted = self._kill(target, names)
        if not self._at_top and self._is_trained_with(target, names):
            wanted, self._findings = (), self._findings + 1
        match value:  # A count that goes on keeps its remainder.
            case ast.BinOp(left, ast.Add(), right) if self._place(left, names) in places and wanted:
                self._needed |= {(*place, *rest) for place in places for rest in wanted}
                self._read(right, names, ())
            case _:
                self._read(value, names, wanted)

    def _kill(self, target: ast.expr, names: _Names) -> Collection[Place] | None:
        """Gives the parts of `target` that were needed: none for the whole, or None if none was."""
        if isinstance(target, ast.Tuple | ast.List):
            parts = enumerate(target.elts)
            return [(i,) for i, part in parts if self._kill(part, names) is not None] or None
        if isinstance(target, ast.Subscript) and not self._place(target, names):
            return None if self._kill(target.value, names) is None else ()
        place = self._place(target, names) or (None,)
        found = {each for each in self._needed if each[: len(place)] == place}
        self._needed -= found
        self._assigned.add(place)
        self.read = {each for each in self.read if each[: len(place)] != place}
        self._findings += bool(found)
        return () if place in found else [each[len(place) :] for each in found] or None

    def _kill_bound(self, node: ast.AST, names: _Names) -> None:
        for part in ast.walk(node):
            if isinstance(part, ast.arg):
                self._kill(ast.Name(part.arg), names)
            elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                self._kill(part, names)

    def _read(self, node: ast.AST, names: _Names, wanted: Collection[Place] | None) -> None:
        """`wanted` is as `_kill` gives it. What is not needed may still hold a step."""
        parts = list(ast.iter_child_nodes(node))
        if place := self._place(node, names):
            if type(value_at(place, self._variables)) is MethodType:  # It may be a property.
                self._follow(ast.Call(cast(ast.expr, node), [], []), names, wanted)
            self.read.add(place)
            if wanted is not None:
                self._needed |= {(*place, *rest) for rest in wanted or [()]}
            return
        match node:
            case ast.Tuple(items) | ast.Dict(values=items) if wanted:
                keys = [getattr(key, "value", None) for key in getattr(node, "keys", ())]
                for key, item in zip(keys or itertools.count(), items, strict=False):
                    self._read(item, names, () if any(w[0] == key for w in wanted) else None)
                return
            case ast.IfExp(test, one, other) if (outcome := self._outcome(test, names)) is not None:
                parts = [one if outcome else other]
            case ast.BinOp(left, ast.Mod(), right) if wanted is not None:
                count = left.left if isinstance(left, ast.BinOp) else left
                divisor, place = self._value(right, names), self._place(count, names)
                if place and type(divisor) is int:
                    self._needed.add((*place, "%", divisor))
                return
            case ast.Subscript(slice=ast.Slice() | ast.UnaryOp() as index, value=owner) if (
                issubclass(type(self._value(owner, names)), list)
            ):
                parts = [index]  # The end of a history, which this round has added.
            case ast.Call(function, arguments):
                if wanted is not None:
                    self._note_module(node, names)
                if self._follow(node, names, wanted):
                    return
                if _called(node) == "next" and arguments and wanted is not None:
                    self._advance(arguments[0], names)
                if not self._at_top and self._steers(node, names):
                    wanted, self._findings = (), self._findings + 1
                parts[0] = getattr(function, "value", function)
                fields = {rest[0] for rest in wanted or ()}  # As of `dict(loss=..., step=...)`.
                parts = [each for each in node.keywords if each.arg in fields] or parts
        for part in parts:
            self._read(part, names, None if wanted is None else ())
        if isinstance(node, ast.Lambda | ast.NamedExpr) or hasattr(node, "generators"):
            self._kill_bound(node, names)

    def _note_module(self, call: ast.Call, names: _Names) -> None:
        node = call.args[0] if _called(call) == "deepcopy" and call.args else call.func
        place, module = self._place(node, names), self._value(node, names)
        if place and issubclass(type(module), nn.Module):
            self.run_at_top += [place] * self._at_top
            if _plain(_part(module, "forward")) is None:  # It reads its settings, such as `p`.
                self._needed |= {(*place, k) for k, v in vars(module).items() if type(v) is float}

    def _steers(self, call: ast.Call, names: _Names) -> bool:
        """Whether it makes a backward pass or a step, or sets a rate."""
        if (name := _called(call)) != "step":
            return name == "backward" or bool(_SETS_A_RATE.fullmatch(name))
        owner, *given = getattr(call.func, "value", call), *call.args
        stepped = [n for n in (owner, *given) if issubclass(type(self._value(n, names)), _STEPPED)]
        for node in stepped:
            kind = type(self._value(node, names))
            # A scheduler that is told the epoch needs no state.
            if not (given and issubclass(kind, LRScheduler)) or issubclass(kind, ReduceLROnPlateau):
                self._advance(node, names)
        is_unknown = not given and self._value(owner, names) is None
        return bool(stepped or (is_unknown and re.search("opt|sched", ast.unparse(owner))))

    def _follow(self, call: ast.Call, names: _Names, wanted: Collection[Place] | None) -> bool:
        """Goes through the body of the function that is called, if that is the user's."""
        place = self._place(call.func, names)
        if place is None or self._depth >= _MAX_DEPTH or self._calls >= _MAX_CALLS:
            return False
        while key := _WRAPPERS.get(type(function := value_at(place, self._variables)).__name__):
            place = (*place, key)
        if not issubclass(type(function), FunctionType | MethodType | type):
            place = (*place, "forward" if issubclass(type(function), nn.Module) else "__call__")
            function = value_at(place, self._variables)
        own = [(*place, "__self__")] if type(function) is MethodType else []
        if own and value_at(place[:-1], self._variables) is function.__self__:
            own = [place[:-1]]
        if (function := _plain(function)) is None:
            return False
        code = function.__code__
        definition = _definitions(_source_of(code)).get(code.co_firstlineno)
        if definition is None or code.co_flags & inspect.CO_GENERATOR:
            return False
        parameters = code.co_varnames[: code.co_argcount]
        given = dict(zip(parameters[len(own) :], call.args, strict=False))
        given |= {each.arg: each.value for each in call.keywords if each.arg}
        stored = (n for n in ast.walk(definition) if isinstance(getattr(n, "ctx", 0), ast.Store))
        aliases = {name: self._place(node, names) for name, node in given.items()}
        aliases |= {node.id: None for node in stored if isinstance(node, ast.Name)}
        aliases |= zip(parameters, own, strict=False)
        ours = (*self._code.co_varnames, *self._code.co_cellvars, *self._code.co_freevars)

        def inner(name: str) -> Place:
            if name in code.co_varnames or name in code.co_cellvars:
                return aliases.get(name) or ((call, name),)
            shared = function.__globals__ is self._globals and name not in ours
            if name in code.co_freevars:
                shared = name in ours and _part(function, name) is self._variables.get(name)
            return (name,) if shared else (*place, name)

        outer, self._returns = self._returns, wanted
        self._depth, self._calls = self._depth + 1, self._calls + 1
        body = definition.body
        returns_early = sum(isinstance(node, ast.Return) for node in ast.walk(definition)) > 1
        self._conditions += returns_early
        self._block(body if isinstance(body, list) else [ast.Return(body)], inner)
        self._conditions -= returns_early
        self._returns, self._depth = outer, self._depth - 1
        for name, node in given.items():
            self._read(node, names, None if aliases[name] else self._kill(ast.Name(name), inner))
        return True


def _in_the_loop(name: str) -> Place:
    return (name,)


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _behind(node: ast.expr) -> ast.expr:
    """The `x` in `x.data.resize_(n)` or `torch.as_tensor(x).to(device)`."""
    match node:
        case ast.Call(_, [inner, *_]) if _called(node) in ("as_tensor", "tensor", "Variable"):
            return _behind(inner)
        case ast.Call(ast.Attribute(inner, name)) | ast.Attribute(inner, name) if name in _CONVERTS:
            return _behind(inner)
    return node


def _may_restore(value: ast.expr) -> bool:
    parts = (getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(value))
    return isinstance(value, ast.Subscript) or not _OF_THE_CLOCK.isdisjoint(parts)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _source_of(code: CodeType) -> ast.Module:
    return _parsed("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(16)
def _parsed(source: str) -> ast.Module:
    try:
        with no_warnings():  # Python has given them already.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # It has been edited since it was loaded.
        return ast.Module([], [])


@functools.lru_cache(16)
def _definitions(tree: ast.Module) -> dict[int, ast.FunctionDef | ast.Lambda]:
    """By the first line of their code."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return {[*getattr(node, "decorator_list", ()), node][0].lineno: node for node in found[::-1]}


# The values at places. None of the user's code is called.


def variables_of(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}


def value_at(place: Place, variables: dict[str, Any]) -> Any:
    """None if there is none."""
    return functools.reduce(_part, place, variables)


def _plain(function: Any) -> FunctionType | None:
    """The user's function inside a method or a decorator."""
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType:
        return None
    if "__wrapped__" in vars(function):
        return _plain(vars(function)["__wrapped__"])
    return None if is_installed(function.__code__.co_filename) else function


def _part(holder: Any, key: Any) -> Any:
    kind = type(holder)
    if issubclass(kind, dict) and dict.__contains__(holder, key):
        return dict.__getitem__(holder, key)
    if kind in (list, tuple) and type(key) is int:
        return holder[key] if key < len(holder) else None
    if holder is None or type(key) is not str:
        return None
    with suppress(AttributeError, ValueError):  # It has no value yet.
        if (function := _plain(holder)) and key not in (*vars(function), "__self__"):
            cells = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            return cells[key].cell_contents if key in cells else function.__globals__.get(key)
        if issubclass(kind, nn.Module):
            for fields in (holder._modules, holder._buffers, holder._parameters):
                if key in fields:
                    return fields[key]
        value = inspect.getattr_static(holder, key)
        if type(value) is property and value.fget:
            return MethodType(value.fget, holder)
        is_bound = type(value) in (FunctionType, MemberDescriptorType) and key in dir(kind)
        return value.__get__(holder) if is_bound else value
    return None
