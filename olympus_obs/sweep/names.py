"""The names that `--set` takes for a script, where its text alone can tell."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..runner.constants import Constants

#: They read no command line for a script that imports them. Any other package might.
_PLAIN = {"torch", "torchvision", "torchaudio", "numpy", "scipy", "pandas", "sklearn", "matplotlib"}
_PLAIN |= {"PIL", "cv2", "tqdm", "yaml", "einops", "tensorboardX", "wandb", "mlflow", "olympus_obs"}
_PLAIN |= sys.stdlib_module_names - {"importlib", "runpy", "unittest"}
#: What loads code or declares arguments in a way that cannot be followed.
_OPAQUE = re.compile(
    r"\b(exec|__import__|add_arg(?!ument(_group)?\()\w*|set_defaults(?!\()|sys\.path|hub)\b"
)
_DECLARING = ("add_argument", "add_subparsers", "set_defaults")
_MAX_FILES = 100


class _Unknown(Exception):
    """Only running the script can tell."""


def settable_names(script: Path) -> set[str] | None:
    """Its constants, and the arguments that it or a module beside it declares. None if unknown."""
    try:
        trees = list(_trees(script))
        calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
        return {*Constants(trees[0]).named, *(name for call in calls for name in _declared(call))}
    except (_Unknown, OSError, SyntaxError, ValueError, RecursionError):
        return None


def _trees(script: Path) -> Iterator[ast.Module]:
    """Of the script, and of the modules beside it that it may import."""
    files = [script]
    for file in files:
        source = file.read_bytes()
        if _OPAQUE.search(source.decode(errors="replace")) or len(files) > _MAX_FILES:
            raise _Unknown
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        yield tree
        for name in _imported(tree):
            place = script.resolve().parent / name
            own = [*place.rglob("*.py"), *filter(Path.is_file, [place.with_suffix(".py")])]
            if not own and name not in _PLAIN:
                raise _Unknown
            files += [each for each in own if each not in files]


def _imported(tree: ast.Module) -> Iterator[str]:
    """A relative import stays inside a package, and all of a package's files are read."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _declared(call: ast.Call) -> Iterator[str]:
    if (function := getattr(call.func, "attr", None)) not in _DECLARING:
        return
    for keyword in call.keywords:
        if keyword.arg is None:
            raise _Unknown
        if function == "set_defaults":
            yield keyword.arg
    for node in [*call.args, *(each.value for each in call.keywords if each.arg == "dest")]:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            raise _Unknown
        yield (name := node.value.lstrip("-+"))
        if any("BooleanOptional" in ast.unparse(each) for each in call.keywords):
            yield f"no-{name}"
