import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import olympus_obs as oo
from olympus_obs.metrics import labels
from olympus_obs.metrics.shapes import Pairing
from olympus_obs.observers.batch import Batch, describe
from tests.support import feed, pair, value_of

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
awkward = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0, math.nan, math.inf, -math.inf])
tables = st.lists(st.lists(awkward, min_size=4, max_size=4), min_size=1, max_size=6)


@pytest.mark.parametrize("shapes", [(a, b) for a in ((4,), (4, 1)) for b in ((4,), (4, 1))])
def test_labels_are_never_broadcast(shapes):
    predicted = torch.tensor([0, 1, 1, 0]).reshape(shapes[0])
    targets = torch.tensor([0, 1, 0, 0]).reshape(shapes[1])
    assert value_of(oo.Accuracy(), pair(predicted, targets)) == {"accuracy": 0.75}


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bool, torch.uint8])
def test_one_score_needs_a_threshold_and_nothing_is_guessed(size, shape, dtype):
    logits = torch.tensor([0.2, 0.4, -3, 2]).reshape(shape)
    targets = torch.tensor([1, 1, 0, 1], dtype=dtype)
    batches = [pair(*two) for two in zip(logits.split(size), targets.split(size), strict=True)]
    assert value_of(oo.Accuracy(threshold=0), *batches) == {"accuracy": 1.0}
    assert value_of(oo.Accuracy(threshold=0.5), *batches) == {"accuracy": 0.5}
    with pytest.raises(ValueError, match=r"Accuracy.*threshold=0 for logits"):
        value_of(oo.Accuracy(), *batches)


@pytest.mark.parametrize("dtype", FLOATS)
@given(tables)
def test_ties_and_nan_go_as_in_torch_argmax(dtype, rows):
    scores = torch.tensor(rows, dtype=dtype)
    assert value_of(oo.Accuracy(), pair(scores, scores.argmax(1))) == {"accuracy": 1.0}


@given(tables, st.integers(0, 3), st.integers(2, 4))
def test_top_k_is_what_repeated_argmax_gives(rows, target, k):
    def within(row):
        left = list(range(4))
        for _ in range(k):
            left.pop(int(torch.tensor([row[c] for c in left]).argmax()))
        return target not in left

    value = value_of(oo.Accuracy(k), pair(rows, [target] * len(rows)))
    assert value == {f"top{k}_accuracy": np.mean([within(row) for row in rows])}


@pytest.mark.parametrize("metric", [oo.Accuracy(), oo.ConfusionMatrix(400)])
@given(st.lists(st.tuples(tables, st.sampled_from([1, 100])), min_size=1, max_size=4))
def test_the_tuned_path_agrees_with_the_plain_one(metric, batches):
    batch, reading = Batch(oo.ObserverList().clock), Pairing(("predictions", "targets"))
    tuned, plain = metric.empty(), metric.empty()
    for rows, wider in batches:
        context = pair(torch.tensor(rows).repeat(1, wider), torch.arange(len(rows)) % 4)
        batch.open(None, context, *describe(None, context)[:3])
        tuned.add(*labels.packed_labels(batch, reading))
        plain.add(*labels.any_labels(batch, reading))
    assert np.array_equal(metric.compute(tuned), metric.compute(plain))


@pytest.mark.parametrize("classes", [3, 256, 3000])
@pytest.mark.parametrize("target", [-1, -256, 3000, 2**32 + 1, 2**56])
def test_the_tuned_path_lets_no_other_target_pass_for_a_class(classes, target):
    with pytest.raises(ValueError, match=f"Accuracy got the target {target}"):
        value_of(oo.Accuracy(), pair(torch.zeros(2, classes), [0, target]))


def test_a_named_tuples_labels_win_over_its_second_item():
    batch = namedtuple("Batch", "x mask labels")(None, torch.ones(3).long(), torch.arange(3))
    obs = oo.ObserverList(oo.Accuracy())
    obs.end_batch(1, batch, {"predictions": torch.eye(3)})
    assert obs.value() == {"accuracy": 1.0}


def test_soft_targets_that_are_no_shares_are_warned_of():
    with pytest.raises(ValueError, match="add up to more than 1"):
        value_of(oo.Accuracy(soft_targets=True), pair(torch.eye(3), torch.ones(3, 3)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "class_dim"),
    [((5, 7, 3), -1), ((5, 3, 3), 2), ((5, 3, 4, 6), 1), ((1, 3), 1), ((40, 9000), 1)],
)
def test_sequences_and_images(dtype, shape, class_dim):
    scores = torch.randn(shape).to(dtype)
    targets = scores.argmax(class_dim)
    targets.view(-1)[1::3] = 0
    targets.view(-1)[2::5] = -100
    expected = (scores.argmax(class_dim) == targets)[targets != -100].double().mean().item()
    value = value_of(oo.Accuracy(class_dim=class_dim), pair(scores, targets))
    assert value == {"accuracy": pytest.approx(expected, rel=1e-15)}


def test_tuples_named_tuples_dicts_and_arrays():
    scores, y = np.eye(3), np.array([0, 1, 1])
    obs = oo.ObserverList(oo.Accuracy())
    obs.end_batch(1, (scores, y), {"predictions": scores})
    obs.end_batch(2, namedtuple("Batch", "x y")(scores, torch.tensor(y)), {"predictions": scores})
    obs.end_batch(3, {"x": scores, "y": y}, {"predictions": torch.tensor(scores), "targets": y})
    assert (obs.value(), obs.clock.samples) == ({"accuracy": 2 / 3}, 9)


def test_a_class_may_be_ignored_and_all_ignored_gives_no_value():
    assert value_of(oo.Accuracy(ignore_index=0), pair([0, 1, 1], [0, 1, 2])) == {"accuracy": 0.5}
    assert value_of(oo.Accuracy(), pair(torch.eye(2), [-100, -100])) == {}
    assert value_of(oo.Accuracy(), pair(torch.zeros(0, 3), torch.zeros(0, dtype=torch.long))) == {}


@pytest.mark.parametrize(
    ("context", "error", "message"),
    [
        (pair(torch.zeros(4, 3), [0, 1]), ValueError, r"\(4, 3\).*\(2,\)"),
        (pair(torch.zeros(2, 5, 3), torch.zeros(2, 5).long()), ValueError, "class_dim=-1"),
        (pair([[0, 1]], [[0], [1]]), ValueError, "do not match"),
        (pair(torch.zeros(2, 3), [0, 3]), ValueError, "target 3.*0 to 2"),
        (pair(torch.zeros(2, 3), [0, -1]), ValueError, "target -1.*ignore_index"),
        (pair(torch.zeros(2, 3), [0, 0.5]), ValueError, "target 0.5"),
        ({"predictions": torch.zeros(2, 3)}, KeyError, "needs 'targets'"),
        ({"targets": torch.zeros(2)}, KeyError, "needs 'predictions'"),
        ({"predictions": {"logits": 1}, "targets": [1]}, TypeError, "not a dict"),
    ],
)
def test_bad_input_is_named_and_adds_nothing(context, error, message):
    obs = feed(oo.ObserverList(oo.Accuracy()), pair([1], [1]))
    with pytest.raises(error, match=f"Accuracy.*{message}"):
        feed(obs, context)
    assert obs.value() == {"accuracy": 1.0}


@given(st.lists(st.tuples(tables, st.sampled_from([0, 1, 3, -100]), st.booleans()), max_size=6))
def test_staged_batches_come_to_what_counting_each_gives(batches):
    obs, right = oo.ObserverList(oo.Accuracy()), []
    for rows, target, wider in batches:
        scores, targets = torch.tensor(rows).repeat(1, 1 + wider), torch.full([len(rows)], target)
        right += (scores.argmax(1) == targets)[targets != -100].tolist()
        feed(obs, pair(scores, targets))
        scores.zero_(), targets.zero_()
    assert obs.value() == ({"accuracy": np.mean(right)} if right else {})
