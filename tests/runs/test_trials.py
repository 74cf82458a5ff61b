import json
from functools import partial
from itertools import permutations

import pytest
import torch

import olympus_obs as oo
from olympus_obs.runs.trials import same_parameters


def trial(directory, parameters):
    """The epochs that it had to train."""
    obs = oo.ObserverList(oo.Checkpointer(directory, {}))
    obs.new_trial(parameters, "a")
    return list(obs.epochs(2))


@pytest.mark.parametrize("order", list(permutations(["'q'", "'k, }'", "('v', 1)"])))
def test_a_trial_with_sets_is_found_in_whatever_order_they_were_stored(tmp_path, order):
    layers = {"q", "k, }", ("v", 1)}
    parameters = {"layers": layers, "in": [frozenset(layers)], "make": partial(len, layers)}
    assert trial(tmp_path, parameters) == [1, 2]
    printed = "{" + ", ".join(order) + "}"
    stored = {
        "in": [f"frozenset({printed})"],
        "layers": printed,
        "make": f"functools.partial(<built-in function len>, {printed})",
    }
    for path in tmp_path.rglob("*.pt"):  # As another process, with other hashes, saved it.
        torch.save(torch.load(path) | {"trial": json.dumps(stored)}, path)
    assert trial(tmp_path, parameters) == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("{'a', 'b'}", "{'a', 'c'}"),
        ("{('a', 'b')}", "{('b', 'a')}"),
        ("{'a, b'}", "{'b, a'}"),
        ("{(1, 2), (3, 4)}", "{(1, 4), (3, 2)}"),
        ("{a, b", "{b, a"),
        (["a", "b"], ["b", "a"]),
        (1, True),
    ],
)
def test_other_parameters_stay_another_trial(one, other):
    assert not same_parameters(json.dumps({"x": one}), json.dumps({"x": other}))
