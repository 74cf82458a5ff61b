"""What a script parses with `argparse`."""

from __future__ import annotations

import functools
import sys
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, Namespace, _AppendAction
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..masking import MASK, is_secret, masked
from ..runs.info import jsonable
from .changes import Changes, converted, words_of
from .patching import wrapped


class ParsedArguments:
    """It notes what `argparse` makes of the command line, and applies `changes` to that."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        #: By `dest`, without secrets.
        self.values: dict[str, Any] = {}

    def install(self, stack: ExitStack) -> None:
        for name in ("parse_known_args", "parse_known_intermixed_args"):
            stack.enter_context(wrapped(ArgumentParser, name, self._parse))

    def _parse(
        self,
        parse: Callable[..., Any],
        parser: ArgumentParser,
        args: Any = None,
        namespace: Any = None,
    ) -> Any:
        # Libraries parse other text too. A sub-parser gets a part of the command line.
        is_command = args is None or (isinstance(args, list) and all(a in sys.argv for a in args))
        if not is_command or parser.description == "Hydra":
            return parse(parser, args, namespace)
        actions = self._changed_actions(parser)
        required = [action for action in actions.values() if action.required]
        for action in required:
            action.required = False
        try:
            result = parse(parser, args, namespace)
        finally:
            for action in required:
                action.required = True
        parsed = getattr(result[0], "__dict__", {})
        for name in self._changes.texts:
            if name in actions:
                change = functools.partial(_apply, parser, actions[name], name, result[0])
                self._changes.take(name, change)
            elif name in parser._defaults:
                convert = functools.partial(converted, parser._defaults[name], name)
                parsed[name] = self._changes.take(name, convert)
        self._note(parser, parsed, is_defaults=args == [] and len(sys.argv) > 1)
        return result

    def _changed_actions(self, parser: ArgumentParser) -> dict[str, Action]:
        """An argument goes by its `dest`, or by a flag without the dashes in front."""
        actions = [a for a in parser._actions if a.dest not in (SUPPRESS, "help", "version")]
        named = {flag.lstrip("-"): action for action in actions for flag in action.option_strings}
        named |= {flag.replace("-", "_"): action for flag, action in named.items()}
        named |= {action.dest: action for action in reversed(actions)}
        return {name: named[name] for name in self._changes.texts if name in named}

    def _note(self, parser: ArgumentParser, parsed: dict[str, Any], is_defaults: bool) -> None:
        names = (name for name in parsed if not name.startswith("_"))
        values = jsonable({name: getattr(parsed[name], "__name__", parsed[name]) for name in names})
        for action in parser._actions:  # A secret is known by its flag, whatever its `dest` is.
            for flag in action.option_strings:
                if is_secret(flag, value := values.get(action.dest)):
                    masked({flag: value})
                    values[action.dest] = MASK
        values = masked(values)
        self.values = values | self.values if is_defaults else self.values | values


def _apply(parser: ArgumentParser, action: Action, name: str, parsed: Namespace, text: str) -> None:
    old = getattr(parsed, action.dest, None)
    flag = next(iter(action.option_strings), None)
    if action.nargs == 0 or action.type is bool:  # `bool("false")` would be true.
        if name == action.dest or action.nargs != 0:
            kind = next((each for each in (action.const, old) if each is not None), False)
            setattr(parsed, action.dest, converted(kind, name, text))
        elif converted(False, name, text):  # By its flag, as in `no-cuda=true`.
            flag = next(f for f in action.option_strings if len(f.lstrip("-")) == len(name))
            action(parser, parsed, [], flag)
        else:
            is_switch = isinstance(action.const, bool)
            setattr(parsed, action.dest, not action.const if is_switch else action.default)
        return
    is_single = action.nargs in (None, "?")
    words = [text] if is_single else words_of(text)
    if isinstance(action.nargs, int) and len(words) != action.nargs:
        raise ValueError(f"it needs {action.nargs} values.")
    groups = [words]
    if isinstance(action, _AppendAction):
        setattr(parsed, action.dest, [])
        groups = [[word] for word in words_of(text)] if is_single else groups
    elif action.type is None and is_single and type(action.default) in (bool, int, float):
        value = converted(action.default, name, text)
        if action.choices is None or value in action.choices:
            setattr(parsed, action.dest, value)
            return
    try:
        for group in groups:
            action(parser, parsed, parser._get_values(action, group), flag)
    except ArgumentError as error:
        raise ValueError(f"{error.message}.") from None
