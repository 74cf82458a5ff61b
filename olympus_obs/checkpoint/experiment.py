"""Telling a script that goes on with its run from one that is another experiment.

The loop's length, paths, secrets and the settings of optimizers and schedulers may change.
"""

from __future__ import annotations

import functools
import math
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..masking import is_masked, is_secret, masked
from ..runs import source
from .settings import Pairs

_LENGTH = re.compile(
    r"((n|nb|num|number|of|max|total|train|training|end|last|fine|tune|tuning|ft)_?)*"
    r"(epoch|step|iter|iteration|update)s?(_?(num|count|max|total))?"
)
_PATH = re.compile(r"(.*_)?(\w*dir|directory|folder|paths?|files?|filename|root|checkpoint|ckpt)")
_RATE = re.compile(r"(.*_)?(b?lr|learning_rate)(_.*)?")


def _last_word(name: str) -> str:
    """`train.maxSteps` gives `max_steps`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2].lstrip("-")).lower()


def _is_path(value: Any) -> bool:
    """The name of a model on a hub, as `org/model`, is none."""
    if not isinstance(value, str):
        return False
    rooted = re.match(r"(~|\.{0,2}|[A-Za-z]:)[/\\]|\w+://", value)
    return bool(rooted or (re.search(r"[/\\]", value) and os.path.exists(value)))


def is_named(name: str, names: Collection[str]) -> bool:
    """A name among `names` stands for all that is nested under it too."""
    return any(name == each or name.startswith(f"{each}.") for each in names)


def is_incidental(name: str, old: Any, new: Any, same_length: bool) -> bool:
    """Whether the parameter is the loop's length, a path or a secret."""
    word = _last_word(name)
    if same_length and _LENGTH.fullmatch(word):  # `num_steps` may be a sequence's or a sampler's.
        return bool(re.search("epoch|max|total|train|fine|ft", word))
    if is_secret(word) or (is_masked([old, new]) and None in (old, new)):
        return True
    if re.search("model|pretrained|init|weights", word) and not re.search("dir|save|out", word):
        # Other initial weights make another experiment, and the same ones may have been moved.
        return _is_path(new) and os.path.basename(str(old)) == os.path.basename(new)
    if _LENGTH.fullmatch(word) or "resume" in word or _is_path(new):
        return True
    is_output = re.search("out|save", word) and "/" in str(new)
    is_text = all(isinstance(value, str | None) for value in (old, new))
    return bool(is_text and (_PATH.fullmatch(word) or is_output))


def unexplained(parameters: Pairs, allowed: Pairs) -> list[str]:
    """The changed `parameters` that are not the source of one of the `allowed` changes.

    A change is put down to the one parameter that changed alike, or to those with its name.
    """
    left = dict(parameters)
    for label, pair in allowed.items():
        alike = [name for name in left if left[name] in _with_items(pair) and "seed" not in name]
        if label == "length":  # Small numbers often change alike by chance.
            alike = [name for name in alike if re.search("(?i)epoch|step|iter|update|round", name)]
        named = [name for name in alike if _last_word(label) in _last_word(name)]
        for name in named or (alike if len(alike) == 1 or isinstance(pair[1], float) else []):
            del left[name]
        if _RATE.fullmatch(_last_word(label)):  # It may be scaled, as by the batch size.
            left = {n: each for n, each in left.items() if not _RATE.fullmatch(_last_word(n))}
    return list(left)


def _with_items(pair: list[Any]) -> list[list[Any]]:
    """A parameter may give one item of a setting, as `beta1` does."""
    nested = all(isinstance(side, list) for side in pair)
    return [pair, *(map(list, zip(*pair, strict=False)) if nested else ())]


# The source

_TOKEN = re.compile(
    r"""(?P<text>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')|(?P<comment>[ \t]*+#.*)"""
    r"|(?<![\w.])(?P<number>\d[\d_]*+\.?\d*+(?:[eE][+-]?\d++)?)"
)
_MAX_LITERALS = 500


@functools.lru_cache(source.MAX_FILES)
def _outline(data: bytes) -> tuple[int, str]:
    """A checksum of a file without comments, numbers and paths, and those last, one on a line."""
    literals: list[str] = []

    def blank(token: re.Match[str]) -> str:
        is_literal = token["number"] or (token["text"] and re.fullmatch(r"\S*/\S*", token[0]))
        if is_literal and len(literals) < _MAX_LITERALS:
            literals.append(token[0])
            return "0"
        return "" if token["comment"] else token[0]

    lines = _TOKEN.sub(blank, data.decode("utf-8-sig", "replace")).splitlines()
    code = "\n".join(filter(None, map(str.rstrip, lines)))
    return zlib.crc32(code.encode()), "\n".join(literals)


def _files() -> Iterator[tuple[str, str, bytes]]:
    """Each one's key in a fingerprint, its name and its contents."""
    for name, file in source.source_files().items():
        if file.data is not None:
            yield "__main__" if file.module == "__main__" else name, name, file.data


def command_options() -> dict[str, Any]:
    """The options of the script's command line that have a value, as `{"--seed": 1}`."""
    program, options = source.program(), {}
    words = masked(program.command[1:]) if program.script else []
    for word, after in zip(words, [*words[1:], "--"], strict=False):
        name, has_value, text = word.partition("=")
        if has_value or (word.startswith("--") and not after.startswith("--")):
            options[name] = text = text if has_value else after
            with suppress(ValueError):
                options[name] = float(text)
                options[name] = int(text)
    return options


def describe_source() -> dict[str, Any]:
    return {"digests": source.fingerprint(), "outlines": {k: _outline(d) for k, _, d in _files()}}


def edited_files(saved: Mapping[str, Any], allowed: Pairs) -> list[str]:
    """Those that differ in more than comments, paths and the numbers of the `allowed` changes."""
    edited = source.edited_since(saved["digests"])
    pairs = [each for pair in allowed.values() for each in _with_items(pair)]
    for key, name, data in _files():
        if name in edited and key in saved["outlines"]:
            (old_code, old), (new_code, new) = saved["outlines"][key], _outline(data)
            literals = zip(old.split("\n"), new.split("\n"), strict=False)
            if old_code == new_code and all(_may_become(*each, pairs) for each in literals):
                edited.remove(name)
    return edited


def _may_become(old: str, new: str, pairs: list[list[Any]]) -> bool:
    if old == new or not (old[0].isdigit() and new[0].isdigit()):
        return old == new or _is_path(new[1:-1])
    numbers = [pair for pair in pairs if all(isinstance(side, int | float) for side in pair)]
    was, now = (float(text.replace("_", "")) for text in (old, new))
    # A length that is not known is infinite. The end of its `range` may be one more.
    longer = any(b == math.inf and was in (a, a + 1) and now > was for a, b in numbers)
    return longer or any(math.isclose(was, a) and math.isclose(now, b) for a, b in numbers)
