"""Annotations that name what only a type checker imports."""

import re
import sys

import olympus_obs as oo
from tests.support import ROOT

# Before Python 3.14, which defers all annotations, such code needs the future import.
FUTURE = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
SOURCE = """
class Typed(oo.Observer, every={"batch": 1}):
    def __init__(self, first: Undefined = None, *rest: Undefined):
        self.state.given = [first, *rest]

    def on_end_batch(self, task: Undefined, step, input: Undefined = None, context=None):
        self.state.given.append(step)
"""


def test_an_observer_with_undefined_annotations_is_built_and_called():
    exec(FUTURE + SOURCE, names := {"oo": oo})
    observer = names["Typed"].from_config({"first": "a", "rest": ["b", "c"]})
    oo.ObserverList(observer).end_batch(7)
    assert observer.state.given == ["a", "b", "c", 7]


def test_only_one_file_reads_signatures():
    reads = re.compile(r"inspect\.(signature|getfullargspec)\(|\.__annotations__")
    # The probes read only those of torch's own functions.
    files = (f for f in (ROOT / "olympus_obs").rglob("*.py") if f.parent.name != "probes")
    assert [file.name for file in files if reads.search(file.read_text())] == ["signatures.py"]
