"""A script's arguments as a run's parameters, without those that look like secrets."""

from __future__ import annotations

import re
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any

from ..runs.info import jsonable

HIDDEN = "***"

_ALWAYS = {"password", "passwd", "pwd", "passphrase", "secret", "apikey", "credential"}
_ALWAYS |= {"credentials", "secrets", "authorization", "bearer", "hftoken", "auth", "pw"}
_KEYS = {"api", "access", "private", "license", "wandb", "openai", "anthropic", "comet", "aws"}
_KEYS |= {"hf", "hub", "ssh", "account", "encryption", "signing", "service"}
# A tokenizer's tokens, and counts of them.
_WORDS = {"pad", "eos", "bos", "unk", "mask", "sep", "cls", "start", "end", "stop", "special"}
_WORDS |= {"max", "min", "num", "per", "next", "last", "first", "class", "placeholder", "image"}
_PASSES = {"per", "first", "second", "single", "one", "two", "multi", "forward", "backward"}
_PASSES |= {"low", "high", "band", "num", "n"}
_SECRET_TEXT = re.compile(r"(?<=://)[^/@\s]+(?=@)|\b(?:hf_|sk-|ghp_)[\w-]{20,}")
_ASSIGNMENT = re.compile(r"([\w.+-]+)=")
# A name and its value inside a text: a URL's query, JSON, or a header.
_PAIR = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*("[^"]*"|'[^']*'|(?:Bearer |Basic )?[^&\s,}]*)"""
)


def is_secret(name: str) -> bool:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if not _ALWAYS.isdisjoint(words):
        return True
    if words[-1:] == ["token"]:
        return _WORDS.isdisjoint(words)
    if words[-1:] == ["pass"]:
        return _PASSES.isdisjoint(words)
    return words == ["key"] or ("key" in words and not _KEYS.isdisjoint(words))


def without_secrets(value: Any) -> Any:
    """A switch such as `use_auth_token=True` gives nothing away, and stays."""
    if isinstance(value, Mapping):
        return {
            name: without_secrets(item)
            for name, item in value.items()
            if isinstance(item, bool | Mapping) or not is_secret(name)
        }
    if isinstance(value, list):
        follows = [isinstance(item, str) and _names_a_secret(item) for item in [None, *value]]
        return [HIDDEN if follows[i] else without_secrets(item) for i, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if (whole := _ASSIGNMENT.match(value)) and is_secret(whole[1]):
        return f"{whole[1]}={HIDDEN}"
    return _without_secret_pairs(_SECRET_TEXT.sub(HIDDEN, value))


def _without_secret_pairs(text: str) -> str:
    """A value may hold more pairs, so the search goes on from its start."""
    position = 0
    while match := _PAIR.search(text, position):
        position = match.start(2)
        if is_secret(match[1]):
            text = text[:position] + HIDDEN + text[match.end() :]
    return text


def _names_a_secret(text: str) -> bool:
    """As `--api-key` does, or `WANDB.API_KEY` in a list of names and values."""
    return bool(re.fullmatch(r"-[\w.-]+|\w+(\.\w+)+|[A-Z_]+", text)) and is_secret(text)


class ScriptArguments:
    """While it is entered, it notes what `argparse` makes of the command line."""

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self._parsed: dict[str, Any] = {}
        self._secrets: set[str] = set()  # Known by their flags, whatever their `dest` is.

    def __enter__(self) -> None:
        original = self._original = ArgumentParser.parse_known_args

        def parse_known_args(
            parser: ArgumentParser, args: Any = None, namespace: Any = None
        ) -> Any:
            result = original(parser, args, namespace)
            # Libraries parse other text too, and a sub-parser's results reach its parent.
            if args is None or (isinstance(args, list) and _is_part(args, sys.argv[1:])):
                parsed = getattr(result[0], "__dict__", {})
                is_defaults = args == [] and len(sys.argv) > 1
                self._parsed = parsed | self._parsed if is_defaults else self._parsed | parsed
            for action in parser._actions:
                if any(is_secret(flag) for flag in action.option_strings if len(flag) > 2):
                    self._secrets.add(action.dest)
            return result

        ArgumentParser.parse_known_args = parse_known_args  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        ArgumentParser.parse_known_args = self._original  # type: ignore[method-assign]

    def parameters(self) -> dict[str, Any]:
        if not self._parsed:
            return {"command": shlex.join(without_secrets(self._argv))}
        named = {name: getattr(v, "__name__", v) for name, v in self._parsed.items()}
        named = {n: v for n, v in named.items() if isinstance(v, bool) or n not in self._secrets}
        parameters: dict[str, Any] = without_secrets(jsonable(named))
        return parameters


def _is_part(args: list[Any], whole: list[str]) -> bool:
    return all(arg in whole for arg in args)
