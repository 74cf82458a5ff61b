"""Masking secrets in all that leaves the process: values, commands, output and copied source.

A secret is known by its name (`api_key`) or by its form (a token's prefix, a URL's password).
Names such as `label_key` or `start_token` are ordinary settings as often as not, so under those
only a value that does not read as words is masked. A secret that `masked` or `masked_source` has
met is masked wherever it recurs in this process.
"""

from __future__ import annotations

import ast
import copy
import enum
import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .problems import no_warnings

MASK = "***"

# Names


class _Secrecy(enum.IntEnum):
    """Which values a name makes secrets."""

    NONE = 0
    RANDOM_TEXT = 1
    ANY_TEXT = 2


#: A key or token of one of these opens a service.
_SERVICES = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|bot|claude|client|cohere|comet|db|deploy"
    "|discord|encryption|gcp|gemini|gh|github|gitlab|google|groq|hf|hub|huggingface|kaggle|license"
    "|mail|master|mistral|mlflow|mysql|neptune|openai|openrouter|private|proxy|redis|refresh|secret"
    "|service|signing|slack|smtp|ssh|subscription|telegram|user|wandb"
)
# These three are for a name's words, each followed by a space.
_SECRET_NAME = re.compile(
    rf"pass(word|wd|phrase|code)|(secrets?|credentials?|webhooks?|\b(pwd?|auth|authorization|bearer)"
    rf"|(\b({_SERVICES}) ?|api ?)(keys?|token|pat|pass)) "
    r"((url|value|str|header|id|prod|dev|test) )*$"
)
_DOUBTFUL_NAME = re.compile(
    r"(key|token|secret|credential|webhook)s? |\b(pat|pass|pwd?|sig|signature|sas|dsn|jwt|cookies?"
    r"|creds?|login|auth) |\b(api|tok|openai|anthropic|gemini) $"
)
#: Such a name says something about a secret, and is not the secret.
_ABOUT_A_SECRET = re.compile(
    r"^(num|n|max|min) |\b(acc|accuracy|bits|column|count|dim|dir|enabled|env|field|file|filename"
    r"|folder|format|(?<!key )(?<!secret )id|ids|image|len|length|loss|method|mode|name|path|prompt"
    r"|rate|required|size|sock|type|user|username|var|weight) $"
)


@functools.lru_cache(4096)
def _secrecy(name: str) -> _Secrecy:
    parts = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name[-200:]).lower())
    words = " ".join(parts) + " "
    if _ABOUT_A_SECRET.search(words):
        return _Secrecy.NONE
    if _SECRET_NAME.search(words):
        return _Secrecy.ANY_TEXT
    return _Secrecy.RANDOM_TEXT if _DOUBTFUL_NAME.search(words) else _Secrecy.NONE


def _secrecy_of_setting(name: str) -> _Secrecy:
    """Code and output call a word of a text a `token`, but a setting of that name is a secret."""
    return _Secrecy.ANY_TEXT if name.strip("-").lower() in ("token", "pass") else _secrecy(name)


# Values

#: What stands where a secret would: a switch, a template's field, a variable or a file's path.
_PLACEHOLDER = re.compile(
    r"(?i:none|null|true|false|yes|no|empty|str|basic|bearer|token|~|\?+|\.+|\*+|-?\d*\.\d+(e-?\d+)?|)\s*"
    r"|((Bearer|Basic) )?(\$?\{(?![\"']).*|\$[A-Z_]+|%s|%\(\w+\)s)|<[^<>]*>|\[[A-Z]+\]"
    r"|[a-z_/.-]+\.(json|ya?ml|pem|txt)|(~|\.{0,2})(/[a-z_.-][a-z\d_.-]*+)++/?"
)
_WORD = re.compile(
    r"\d{0,4}(?:[A-Z]{0,5}[a-z]{2,19}+(?![a-z])|[A-Z]{1,19}+(?![A-Za-z])|[a-z](?![a-z])){0,3}\d{0,4}[a-zA-Z]?"
)


def _is_random(text: str) -> bool:
    """Whether it is unlike words, as `val_loss`, `resnet50` and `CrossEntropyLoss` are."""
    pieces = re.findall("[A-Za-z0-9]{6,}", text)
    return any(len(piece) > 40 or not _WORD.fullmatch(piece) for piece in pieces)


def _hides(secrecy: _Secrecy, value: object) -> bool:
    if type(value) is int:  # A short number is a count or a switch.
        return secrecy is _Secrecy.ANY_TEXT and value > 999
    if not secrecy or not isinstance(value, str) or _PLACEHOLDER.fullmatch(value):
        return False
    if value.isdecimal():
        return len(value) > (3 if secrecy is _Secrecy.ANY_TEXT else 15)
    return secrecy is _Secrecy.ANY_TEXT or _is_random(value)


def is_secret(name: str, value: object = "a word") -> bool:
    """Whether the setting `name` is a secret: with that value, or else whatever its text is."""
    return _hides(_secrecy_of_setting(name), value)


_MAX_KNOWN = 256
#: The secrets that were met, each with the pattern that finds it, the longest first.
_known: dict[str, re.Pattern[str]] = {}


def _remember(secret: str) -> None:
    """A short word such as `test` is not looked for, since most of its uses are innocent."""
    global _known
    if secret in _known or len(secret) < (8 if secret.isalpha() or secret.isdecimal() else 6):
        return
    if "\n" in secret or "\r" in secret:
        for line in filter(_is_random, secret.splitlines()):
            _remember(line.strip())
    elif len(_known) < _MAX_KNOWN:
        pattern = re.escape(secret)
        if not _is_random(secret):
            pattern = f"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])"
        # A new dict, since another thread may be reading this one.
        found = {**_known, secret: re.compile(pattern)}
        _known = dict(sorted(found.items(), key=lambda item: -len(item[0])))


def has_known_secret(text: str) -> bool:
    return any(secret in text for secret in _known)


def remember_environment() -> None:
    """From here on, the values of variables such as `WANDB_API_KEY` are masked too."""
    for name in os.environ:
        value = os.environ[name] if _secrecy(name) else ""
        is_unlike_a_word = _is_random(value) or re.search(r"[A-Za-z].*\d\d", value)
        if is_secret(name, value) and is_unlike_a_word and not os.path.isabs(value):
            _remember(value)


def masked(value: Any) -> Any:
    """A copy of text, or of nested dicts and lists such as a command's words, without secrets."""
    known, result = _known, _masked(value, _Secrecy.NONE)
    # A secret may recur before the place that names it.
    return result if _known is known else _masked(value, _Secrecy.NONE)


def masked_texts(value: Any) -> Any:
    """As `masked`, for results and states: their numbers and the keys of their dicts all stay."""
    return _with_texts_of(masked(value), value)


def _with_texts_of(safe: Any, value: Any) -> Any:
    if isinstance(value, dict) and len(safe) == len(value):
        return dict(zip(value, map(_with_texts_of, safe.values(), value.values()), strict=True))
    if isinstance(value, list):
        return list(map(_with_texts_of, safe, value))
    return value if isinstance(value, int) else safe


def is_masked(value: Any) -> bool:
    """Whether a result of `masked` lacks something."""
    if isinstance(value, Mapping | list | tuple | set):
        return any(map(is_masked, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and MASK in value


_FLAG = re.compile(r"-[\w.-]+|\w+(\.\w+)+|[A-Z_]+")  # `--api-key`, or `WANDB.KEY` before a value.
_ASSIGNMENT = re.compile(r"([\w.+-]+)=(.*)", re.DOTALL)


def _secrecy_of_item(item: Any) -> _Secrecy:
    """That which an item of a list gives to the next, as a flag or as the first of a pair."""
    if not isinstance(item, str):
        return _Secrecy.NONE
    if _FLAG.fullmatch(item):
        return _secrecy_of_setting(item)
    return min(_secrecy(item), _Secrecy.RANDOM_TEXT) if item.isidentifier() else _Secrecy.NONE


def _masked_key(name: Any) -> Any:
    return masked_text(name) if isinstance(name, str) and _is_random(name) else name


def _masked(value: Any, secrecy: _Secrecy) -> Any:
    if isinstance(value, Mapping):
        least = min(secrecy, _Secrecy.RANDOM_TEXT)
        return {
            _masked_key(name): _masked(item, max(least, _secrecy_of_setting(str(name))))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        items, named = [], _Secrecy.NONE
        for item in value:
            is_flag = isinstance(item, str) and item.startswith("--")
            items.append(_masked(item, secrecy if is_flag else max(secrecy, named)))
            if is_flag or not (named and items[-1] == MASK and _is_random(str(item))):
                named = _secrecy_of_item(item)
            else:  # One flag may take several keys.
                named = _Secrecy.RANDOM_TEXT
        return items if isinstance(value, list) else tuple(items)
    if _hides(secrecy, value):
        _remember(str(value))
        return MASK
    if not isinstance(value, str):
        return value
    if (pair := _ASSIGNMENT.fullmatch(value)) and is_secret(pair[1], pair[2]):
        _remember(pair[2])
        return f"{pair[1]}={MASK}"
    return masked_text(value)


# Saved state. It is loaded again, so it may lose only what the script gives again.


def _items(state: Any) -> Collection[tuple[Any, Any]]:
    if isinstance(state, dict):
        return state.items()
    return list(enumerate(state)) if type(state) in (list, tuple) else ()


def _with_items(state: Any, changed: dict[Any, Any]) -> Any:
    if not changed:
        return state
    if not isinstance(state, dict):
        return type(state)(changed.get(index, item) for index, item in enumerate(state))
    state = copy.copy(state)  # A module's state dict keeps its versions in an attribute.
    for key, item in changed.items():
        state[key] = item
    return state


def secrets_in(state: Any) -> set[str]:
    """The texts that `masked` would change."""

    def found(plain: Any, safe: Any) -> Iterator[str]:
        if isinstance(plain, str) and plain != safe:
            yield plain
        for (_, one), (_, other) in zip(_items(plain), _items(safe), strict=False):
            yield from found(one, other)

    return set(found(state, masked(state)))


def without_secrets(state: Any, given: Collection[str] = (), name: Any = None) -> Any:
    """`state` without the `given` secrets, nor any that a name or a form leaves no doubt of.

    Its tensors are shared, and it is `state` itself if there is nothing to mask.
    """
    if isinstance(state, bytes):
        text = state[:10_000].decode("latin-1")
        return state if without_secrets(text, given, name) == text else MASK
    if isinstance(state, str):
        is_named = isinstance(name, str) and _secrecy(name) is _Secrecy.ANY_TEXT
        if state in given or (is_named and _hides(_Secrecy.ANY_TEXT, state)):
            return MASK
        return state if (safe := masked_text(state)) == state else safe
    if isinstance(state, set) and any(isinstance(item, str) for item in state):
        return {without_secrets(item, given, name) for item in state}
    changed = {}
    for key, item in _items(state):
        if isinstance(item, str | bytes | dict | list | tuple | set):
            inner = key if isinstance(state, dict) else name
            if (safe := without_secrets(item, given, inner)) is not item:
                changed[key] = safe
    return _with_items(state, changed)


def with_secrets_of(live: Any, saved: Any) -> Any:
    """Undoes `without_secrets`, as far as `live` has something in the masked places."""
    if isinstance(saved, str):
        is_given = saved == MASK or (MASK in saved and bool(secrets_in(live)))
        return live if is_given else saved
    if isinstance(saved, set) and isinstance(live, set) and MASK in saved:
        return saved - {MASK} | (live - saved)
    own = dict(_items(live))
    pairs = ((key, item) for key, item in _items(saved) if key in own and is_masked(item))
    return _with_items(saved, {key: with_secrets_of(own[key], item) for key, item in pairs})


# Text. No mask takes a line's end or a quote with it, so code and JSON stay valid.

_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf_|[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|AIza|xox[a-z]-|xapp-|gsk_"
    r"|xai-|pplx-|r8_|nvapi-|wandb_v1_|pypi-|npm_|dapi|tvly-|ya29\.|(?:bot)?\d{8,10}:AA)[\w-]{20,}+"
    r"|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{10,}+(?:\.[\w-]++){0,2}|(?<=Bearer )[\w.~+/=-]{16,}+)",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(r"(BEGIN [A-Z ]{0,12}PRIVATE KEY-----)((?:[\w\s+/=:,]|\\[nr]|-(?!-))*+)")
_KEY_MARK = re.compile(r"(-{0,5}(?:BEGIN|END) [A-Z0-9 ]{0,16}PRIVATE KEY(?: BLOCK)?-{0,5})")
#: A key's full line; or its last, which is padded or is the last word before the end.
_KEY_PART = re.compile(
    r"(\\[nr])|[A-Za-z0-9+/]{16,}+=*+|[A-Za-z0-9+/]++(?:=++(?!\w)|(?=(?:\\[nr]|\W){0,40}+\Z))"
)
_MAX_KEY = 16_000
_URL_LOGIN = re.compile(  # A `Path` has only one slash after the scheme.
    r"(?:(?<=://)|(?<=[a-z]{2}:/))(?:(?:[^\s/\"'\\@]*+@)++|[\w.%-]++:(?!\d*+/)[^\s\"'\\@]{1,99}+@)"
)
_WEBHOOK = re.compile(
    r"((?://hooks?\.[\w.-]++|/(?:web)?hooks?(?:b2)?|//hc-ping\.com)/)([\w/@%.~-]++)", re.ASCII
)
#: A long word after one of these words, as in a sentence or a table's row.
_ANNOUNCED = re.compile(
    r"((?:key|token|secret|password|\bbasic)(?:\x1b\[[\d;]*+m| is|[ \t|.:=])++)([\w+/-]{20,}+=*+)",
    re.ASCII | re.IGNORECASE,
)
_NAME = re.compile(
    r"""(?<![\w.-])(?:(--[\w.-]++)(?:=|["']?,?[ \t]++(?!["']?-))"""
    r"""|([\w.-]++)(?:\\?["']\]?)?[ \t]*+(?:=(?!=)|:(?!//))[ \t]*+)"""
)
_RANDOM_VALUE = re.compile(r"""(?:b?\\?["'])?([\w+/.~%-]*+=*+)""")
_ANY_VALUE = re.compile(
    r"""b?\\["']([^\\\r\n]*+)|b?"((?:[^"\\\r\n]|\\.)*+)(?=")|b?'((?:[^'\\\r\n]|\\.)*+)(?=')"""
    r"""|["']?((?:(?:Bearer|Basic|[Tt]oken) )?(?:[^\s"'`\\&{},;)\]]|[,;)\]]++(?=\w++(?![=:])))*+)"""
)
#: After a name, these are a sentence or code, and no value.
_NO_VALUE = re.compile(
    r"(?!Bearer|Basic|[Tt]oken )"
    r"[A-Za-z][a-z]{0,15}+,? [A-Za-z]++(?![\w:=])|[A-Za-z_.]++[(\[]|[(\[$]|[A-Z_]++\]"
)
#: A part of every name that has a secrecy. Most text has none, and is passed over quickly.
_HINT = re.compile(
    "key|token|s(?:ecret|ig|as)|p(?:ass|at|w)|auth|c(?:red|ookie)|hook|bearer|dsn|jwt|login"
)
_LONG_WORD = re.compile(r"[\w-]{16}", re.ASCII)


def masked_text(text: str) -> str:
    """Output, a message or a traceback without secrets. The time is in proportion to its length."""
    if ":/" in text:
        text = _WEBHOOK.sub(_masked_webhook, _URL_LOGIN.sub(_masked_login, text))
    if "PRIVATE KEY" in text:
        text = PrivateKeys().masked(_PRIVATE_KEY.sub(_masked_private_key, text))
    for secret, pattern in _known.items():
        if secret in text:
            text = pattern.sub(MASK, text)
    if _LONG_WORD.search(text):
        text = _TOKEN.sub(lambda token: MASK if _is_random(token[0]) else token[0], text)
        text = _ANNOUNCED.sub(_masked_announced, text)
    return "".join(_without_named_values(text)) if _HINT.search(text.lower()) else text


def _masked_private_key(key: re.Match[str]) -> str:
    return key[1] + re.sub(r"(\\[nr])|[\w+/=]+", lambda part: part[1] or MASK, key[2])


class PrivateKeys:
    """Masks the private keys in a stream of whole lines, where one may span many pieces.

    A key's lines may have something around them, such as a logger's prefix or a list's quotes.
    """

    def __init__(self) -> None:
        self._left = 0  # How many more characters may belong to a key that has begun.

    def masked(self, lines: str) -> str:
        if self._left <= 0 and "PRIVATE KEY" not in lines:
            return lines
        pieces = _KEY_MARK.split(lines)
        for index, piece in enumerate(pieces):
            if index % 2:
                self._left = _MAX_KEY * ("BEGIN" in piece and piece.endswith("-"))
            elif self._left > 0:
                body, rest = piece[: self._left], piece[self._left :]
                pieces[index] = _KEY_PART.sub(lambda part: part[1] or MASK, body) + rest
                # An error's message may quote the first line alone.
                is_key = re.search(r"[A-Za-z0-9+/]{16}", body) or self._left > _MAX_KEY - 200
                self._left = self._left - len(piece) if is_key else 0
        return "".join(pieces)


def _masked_login(login: re.Match[str]) -> str:
    user, has_password, password = login[0][:-1].partition(":")
    secrecy = _Secrecy.ANY_TEXT if has_password else _Secrecy.RANDOM_TEXT
    return f"{MASK}@" if _hides(secrecy, password or user) else login[0]


def _masked_announced(found: re.Match[str]) -> str:
    is_secret = _hides(_Secrecy.RANDOM_TEXT, found[2]) and re.search("[0-9]", found[2])
    return found[1] + MASK if is_secret else found[0]


def _masked_webhook(url: re.Match[str]) -> str:
    return url[1] + MASK if _is_random(url[2]) else url[0]


def _without_named_values(text: str) -> Iterator[str]:
    """The pieces of `text`, for pairs as in a URL's query, a header, a command or a `repr`."""
    copied = position = 0
    while name := _NAME.search(text, position):
        position = name.end()
        secrecy = _secrecy_of_setting(name[1][-200:]) if name[1] else _secrecy(name[2][-200:])
        if not secrecy or _NO_VALUE.match(text, position):
            continue
        value = (_ANY_VALUE if secrecy is _Secrecy.ANY_TEXT else _RANDOM_VALUE).match(
            text, position
        )
        assert value and value.lastindex
        found, start = value[value.lastindex], value.start(value.lastindex)
        is_variable = start == position and found.replace(".", "_").isidentifier()
        if _hides(secrecy, found) and not (is_variable and _names_itself(found, name[0])):
            yield text[copied:start] + MASK
            copied = position = value.end()
        elif secrecy is _Secrecy.ANY_TEXT:
            position = value.end()
    yield text[copied:]


def _names_itself(value: str, name: str) -> bool:
    """As in `api_key=args.api_key` in a traceback, or `--api-key API_KEY` in a usage message."""
    own = re.sub("[^a-z]", "", name.lower())
    return re.sub("[^a-z]", "", value.rpartition(".")[2].lower()) == own


# Source files


def masked_source(text: str, suffix: str = ".py") -> str:
    """A Python, YAML or JSON file without secrets. It stays valid, with the same line numbers.

    Args:
        text: The file's text. The result is equal to it if there was nothing to mask.
        suffix: The ending of the file's name.
    """
    mask = {".json": _masked_json, ".yaml": _masked_yaml, ".yml": _masked_yaml}
    once = mask.get(suffix.lower(), _masked_python)
    # A secret may recur before the place that names it.
    return text if (result := once(text)) == text else once(result)


_PYTHON_TEXT = re.compile(
    rb"""(\#)([^\r\n]*+)()|('''|\"\"\"|'|")((?:\\\r\n|\\.|(?!\4)[^\\])*+)(\4|\Z)""", re.DOTALL
)


def _masked_python(text: str) -> str:
    """Only strings and comments are changed."""
    data = text.encode(errors="surrogatepass")  # `ast` counts columns in bytes.
    secret: set[int] = set()
    if _HINT.search(text.lower()):
        try:
            with no_warnings():  # Python has given them already.
                tree = ast.parse(text.removeprefix("\ufeff"))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return masked_text(text)
        starts = [
            3 * text.startswith("\ufeff"),
            *(m.end() for m in re.finditer(rb"\r\n?|\n", data)),
        ]
        for node in _secret_literals(tree):
            assert node.end_lineno and node.end_col_offset is not None
            start = starts[node.lineno - 1] + node.col_offset
            secret.update(range(start, starts[node.end_lineno - 1] + node.end_col_offset))

    def replace(token: re.Match[bytes]) -> bytes:
        opening, body, closing = token.group(1, 2, 3) if token[1] else token.group(4, 5, 6)
        if not token[1] and token.start() in secret:
            ends = b"".join(b"\\" + end for end in re.findall(rb"\r\n?|\n", body))
            return opening + MASK.encode() + ends + closing
        inside = masked_text(body.decode(errors="surrogatepass"))
        return opening + inside.encode(errors="surrogatepass") + closing

    return _PYTHON_TEXT.sub(replace, data).decode(errors="surrogatepass")


def _secret_literals(tree: ast.AST) -> Iterator[ast.Constant]:
    for node in ast.walk(tree):
        for target, value in _bindings(node):
            name = target if isinstance(target, str) else _name_of(target)
            is_word = isinstance(target, ast.Name) and name == "token"
            if secrecy := _secrecy(name) if is_word else _secrecy_of_setting(name):
                for literal in _literals(value):
                    text = literal.value
                    text = text.decode("latin-1") if isinstance(text, bytes) else text
                    # The name of a variable to read the secret from is none.
                    if isinstance(text, str) and _hides(secrecy, text) and not _is_variable(text):
                        _remember(text)
                        yield literal


def _is_variable(text: str) -> bool:
    return bool(re.fullmatch("[A-Z]+(_[A-Z]+)+", text) and _secrecy(text))


def _bindings(node: ast.AST) -> Iterator[tuple[Any, ast.expr | None]]:
    """Each name, or expression with a name, to which `node` gives a value."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            yield target, node.value
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
        yield node.target, node.value
    elif isinstance(node, ast.Dict):
        yield from zip(node.keys, node.values, strict=True)
    elif isinstance(node, ast.arguments):
        names = [argument.arg for argument in node.posonlyargs + node.args]
        yield from zip(reversed(names), reversed(node.defaults), strict=False)
        yield from zip((a.arg for a in node.kwonlyargs), node.kw_defaults, strict=True)
    elif isinstance(node, ast.Call):
        yield from ((keyword.arg, keyword.value) for keyword in node.keywords)
        called, defaults = (
            _name_of(node.func),
            [k.value for k in node.keywords if k.arg == "default"],
        )
        if called in ("get", "getenv", "setdefault", "putenv") or called.startswith("DEFINE_"):
            yield from zip(node.args[:1], node.args[1:2] or defaults, strict=False)
        elif called == "login":
            yield from (("login", argument) for argument in node.args)
        else:  # As in `add_argument("-k", "--api-key", default="...")`.
            yield from ((flag, default) for flag in node.args for default in defaults)


def _name_of(node: ast.expr | None) -> str:
    if isinstance(node, ast.Subscript):
        node = node.slice
    name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return name if isinstance(name, str) and " " not in name else ""


def _literals(node: ast.expr | None) -> Iterator[ast.Constant]:
    """The literals that may become the value of `node`, or a part of it."""
    parts: list[ast.expr] = []
    if isinstance(node, ast.Constant):
        yield node
    elif isinstance(node, ast.List | ast.Tuple | ast.Set):
        parts = node.elts
    elif isinstance(node, ast.BoolOp):
        parts = node.values
    elif isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.Dict | ast.BinOp | ast.Call):  # These hold ordinary words too.
        found = (part for part in ast.walk(node) if isinstance(part, ast.Constant))
        yield from (c for c in found if isinstance(c.value, str) and _is_one_random_word(c.value))
    for part in parts:
        yield from _literals(part)


def _is_one_random_word(text: str) -> bool:
    return bool(re.fullmatch(r"[\w+=-]{12,}", text)) and _is_random(text)


_JSON_VALUE = re.compile(r'("(?:[^"\\]|\\.)*+"?)(\s*+:)?|-?\d[\d.eE+-]*+')


def _masked_json(text: str) -> str:
    secrecy = _Secrecy.NONE

    def replace(token: re.Match[str]) -> str:
        nonlocal secrecy
        value = json.loads(token[1] or token[0])
        if token[2]:
            secrecy = _secrecy_of_setting(value)
            return masked_text(token[0])
        return token[0] if (new := _masked(value, secrecy)) == value else json.dumps(new)

    try:
        masked(json.loads(text.removeprefix("\ufeff")))  # Finds the secrets that nesting names.
        return _JSON_VALUE.sub(replace, text)
    except (ValueError, RecursionError):
        return masked_text(text)


_YAML_LINE = re.compile(
    r"""(?P<indent>\ufeff?[ \t]*+)(?P<items>(?:-[ \t]++)*+)"""
    r"""(?:["']?(?P<name>[\w./-]++)["']?[ \t]*+:(?:[ \t]++|$))?(?:[&!]\S*+[ \t]*+)*+"""
    r"""(?P<value>"(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+'|(?:[^\s#]\S*+(?:[ \t]++[^\s#]\S*+)*+)?)"""
)


def _masked_yaml(text: str) -> str:
    lines = re.split(r"(\r\n?|\n)", text)
    #: The indent and secrecy of the key that the next lines may belong to, and whether as one text.
    depth, around, in_text = -1, _Secrecy.NONE, False
    for index in range(0, len(lines), 2):
        line = _YAML_LINE.match(lines[index])
        assert line
        indent, name, value = len(line["indent"]), line["name"], line["value"]
        if (name or value) and indent + bool(line["items"]) <= depth:
            depth, around, in_text = -1, _Secrecy.NONE, False
        if in_text:
            if _hides(around, part := lines[index].strip()):
                _remember(part)
                lines[index] = line["indent"] + MASK
            continue
        secrecy = (
            max(_secrecy_of_setting(name), min(around, _Secrecy.RANDOM_TEXT)) if name else around
        )
        bare = value[1:-1] if value[:1] in "\"'" else value
        if re.fullmatch(r"([|>][\d+-]*)?", value):
            if secrecy > around or (secrecy and value):
                depth, around, in_text = indent + len(line["items"]), secrecy, bool(value)
            new = value
        elif value[0] in "[{":
            new = _YAML_ITEM.sub(functools.partial(_masked_item, secrecy), value)
            new = _BARE_MASK.sub(r'\1"\2"', masked_text(new))
        elif value[0] == "*" or (new := _masked(bare, secrecy)) == bare:
            new = value
        else:
            new = json.dumps(new)
        before, after = lines[index][: line.start("value")], lines[index][line.end() :]
        lines[index] = before + new + masked_text(after)
    return "".join(lines)


_YAML_ITEM = re.compile(r"[\w+/=.-]++(?!['\"]?:)")
_BARE_MASK = re.compile(r"([\[{,:] *+)(\*\*\*)(?= *[,\]}])")  # YAML would read it as an alias.


def _masked_item(secrecy: _Secrecy, item: re.Match[str]) -> str:
    return str(_masked(item[0], min(secrecy, _Secrecy.RANDOM_TEXT)))
