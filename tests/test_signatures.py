"""Annotations that name what only a type checker imports."""

import sys

import olympus_obs as oo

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
