"""Imports run one way, and what is public stays as it is."""

import ast
import graphlib
import importlib.util
import inspect
import re
from functools import partial, reduce
from pathlib import Path

import pytest

import olympus_obs as oo
from tests.support import ROOT, python

PACKAGE = ROOT / "olympus_obs"
ROWS = [
    {"problems", "registry", "signatures"},
    {"masking"},
    {"packing", "models", "accumulators", "runs", "ranks"},
    {"probes", "views"},
    {"losses", "data"},
    {"script"},
    {"listening"},
    {"observers"},
    {"metrics"},
    {"validation"},
    {"decisions", "writers"},
    {"checkpoint", "health"},
    {"config", "task", "integrations", "extend"},
    {"runner"},
    {"sweep"},
    {"cli"},
    {"__init__", "__main__"},
]


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_each_row_imports_only_from_rows_above_it():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        row = next(index for index, row in enumerate(ROWS) if part in row)
        allowed = {part, "__version__"}.union(*ROWS[:row])
        names = [name.split(".") for name in imports_of(path)]
        wrong += [(path.name, n) for n in names if n[0] == "olympus_obs" and n[1] not in allowed]
    assert wrong == []


def test_no_files_import_each_other_in_a_circle_even_for_types():
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    imports = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("olympus_obs.observers.observer") < order.index("olympus_obs.observers.loop")


def nodes_in(*parts, kind):
    for path in (path for part in parts for path in (PACKAGE / part).glob("*.py")):
        nodes = ast.walk(ast.parse(path.read_text()))
        yield from ((path.name, node) for node in nodes if isinstance(node, kind))


BUILT_IN_PARTS = (
    "metrics",
    "validation",
    "checkpoint",
    "decisions",
    "writers",
    "health",
    "integrations",
)
# What a user's observer is written against, and the list itself.
OPEN_PARTS = {"observer", "batch", "view", "host", "schedule", "folder", "observer_list", "saving"}


def test_only_its_own_package_changes_the_runs_state():
    def writes(parts, owners):
        return [
            (file, ast.unparse(node))
            for file, node in nodes_in(*parts, kind=ast.Attribute)
            if isinstance(node.ctx, ast.Store) and re.search(owners, ast.unparse(node.value))
        ]

    owners = {"machine.py", "clock.py", "measurements.py", "observer.py"}
    changed = writes(["observers", "data"], r"(state|clock|measurements|position)$")
    assert [(file, name) for file, name in changed if file not in owners] == []
    assert writes(BUILT_IN_PARTS, r"(clock|observers\.run|timing)$") == []


def test_built_ins_use_only_what_a_users_observer_may():
    paths = [path for part in BUILT_IN_PARTS for path in (PACKAGE / part).glob("*.py")]
    names = [(path.name, name.split(".")) for path in paths for name in imports_of(path)]
    of_bus = [(file, name) for file, name in names if name[:2] == ["olympus_obs", "observers"]]
    assert [(file, name) for file, name in of_bus if name[2] not in OPEN_PARTS] == []
    private = [
        (file, ast.unparse(node))
        for file, node in nodes_in(*BUILT_IN_PARTS, kind=ast.Attribute)
        if re.fullmatch(r"_[a-zA-Z]\w+", node.attr)
        and re.search(r"(obs|observers|\.run|\.metrics|clock)$", ast.unparse(node.value))
    ]
    assert private == []


def test_the_bus_knows_no_built_in_by_name():
    built_ins = {name for names in oo._BUILT_INS.values() for name in names} - {"Callback"}
    paths = (PACKAGE / "observers").glob("*.py")
    trees = [ast.parse(path.read_text()) for path in paths]
    used = {
        getattr(node, "id", getattr(node, "value", None)) for t in trees for node in ast.walk(t)
    }
    assert used & built_ins == set()


def test_no_extra_is_imported_until_it_is_used():
    script = "from olympus_obs import *; import sys; print(*sys.modules)"
    loaded = set(python("-c", script).stdout.split())
    extras = {"omegaconf", "matplotlib", "plotext", "optuna", "wandb", "mlflow", "tensorboard"}
    assert loaded & (extras | {"lightning", "ignite", "fsspec", "torchmetrics"}) == set()


def signature_of(function):
    signature = inspect.signature(
        partial(function.__init__, None) if isinstance(function, type) else function
    )
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def find(name):
    return reduce(getattr, name.split("."), oo)


def describe(name):
    found = find(name)
    return name + signature_of(found) if callable(found) and name != "ObserverWarning" else name


LINES = Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition("(")[0])
def test_public_names_and_signatures_stay(line):
    assert describe(line.partition("(")[0]) == line


def test_help_names_every_argument_and_shows_an_example_of_each_class():
    missing = []
    for name in (line.partition("(")[0] for line in LINES if "(" in line):
        found = find(name)
        text = inspect.getdoc(found) or ""
        words = set(re.findall(r"\w+", text))
        wanted = set(inspect.signature(found).parameters) - {"self"}
        if isinstance(found, type):
            wanted = set(inspect.signature(found.__init__).parameters) | {"Example"}
            wanted -= {"self", "args", "kwargs"}
        missing += [f"{name}: {word}" for word in sorted(wanted - words)]
    assert missing == []


def test_every_export_is_listed_and_in_the_reference():
    exported = {*oo.__all__, *(f"integrations.{name}" for name in oo.integrations.__all__)}
    exported |= {f"extend.{name}" for name in oo.extend.__all__}
    assert exported <= {line.partition("(")[0] for line in LINES}
    assert set(oo.__all__) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text()))
