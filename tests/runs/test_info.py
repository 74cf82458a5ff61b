import json

import numpy as np

from olympus_obs.runs.info import changes_between, jsonable


class Shuffled(set):
    """Iterates as it would in a process with other hashes."""

    def __iter__(self):
        return reversed(list(super().__iter__()))


def test_parameters_are_the_same_in_every_process():
    layers = {"q", "k", "v", frozenset("ab")}
    assert (
        jsonable(layers) == jsonable(Shuffled(layers)) == "{'k', 'q', 'v', frozenset({'a', 'b'})}"
    )
    assert jsonable({"init": object(), "dtype": np.float32}) == {
        "init": "<object object>",
        "dtype": "<class 'numpy.float32'>",
    }


def test_sets_that_had_one_spelling_keep_it_for_stored_trials():
    stable = [{8, 1}, {"a"}, set(), frozenset("a")]
    assert json.dumps(jsonable(stable)) == json.dumps(list(map(str, stable)))


def test_what_version_1_spelt_by_chance_is_no_change():
    stored = {"layers": "{'v', 'q'}", "init": ["<object object at 0x7f00>"], "a": {"lr": 1}}
    given = {"layers": {"q", "v"}, "init": [object()], "a": {"lr": 2}, "new": 3}
    assert changes_between(stored, jsonable(given)) == {"a.lr": [1, 2], "new": [None, 3]}


def test_parameters_that_have_no_end_are_cut():
    shared, circle, deep = [1], {}, []
    circle |= {"a": shared, "b": shared, "left": circle, "right": circle}
    assert jsonable(circle) == {"a": [1], "b": [1], "left": "...", "right": "..."}
    for _ in range(5000):
        deep = [deep]
    assert json.dumps(jsonable(deep)).strip("[]") == '"..."'
