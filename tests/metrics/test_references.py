"""Each metric against scikit-learn in float64, for any split into batches."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import olympus_obs as oo
from tests.devices import remote
from tests.support import pair, value_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:sklearn"),
    pytest.mark.usefixtures("device_waits"),
]
PLACES = pytest.mark.parametrize("place", [dict, remote])
RATIOS = {
    oo.Precision: sk.precision_score,
    oo.Recall: sk.recall_score,
    oo.F1: sk.f1_score,
    oo.MeanIoU: sk.jaccard_score,
}


@st.composite
def draws(draw):
    """A generator, a number of samples, and where to cut them into batches."""
    count = draw(st.integers(2, 40))
    cuts = sorted(draw(st.sets(st.integers(1, count - 1), max_size=5)))
    return np.random.default_rng(draw(st.integers(0, 10**6))), count, cuts


def in_batches(metric, predictions, targets, cuts, place):
    pieces = zip(np.split(predictions, cuts), np.split(targets, cuts), strict=True)
    values = value_of(metric, *(place(pair(*piece)) for piece in pieces))
    return next(iter(values.values()), None)


@PLACES
@given(
    draws(), st.sampled_from(list(RATIOS)), st.sampled_from(["macro", "micro", "weighted", None])
)
@pytest.mark.parametrize("ignored", [-100, 1])
def test_ratios(place, ignored, drawn, metric, average):
    random, count, cuts = drawn
    scores = random.integers(0, 3, (count, 6)).astype("float32")
    targets = random.choice([0, 2, 3, 5, ignored], count)
    targets[0] = 0
    kept = targets != ignored
    true, predicted = targets[kept], scores.argmax(1)[kept]
    labels = sorted({*true, *predicted} - {ignored}) if average == "macro" else range(6)
    expected = RATIOS[metric](true, predicted, labels=labels, average=average, zero_division=0)
    for given_as in (scores, scores.argmax(1)):
        value = in_batches(metric(6, average, ignored), given_as, targets, cuts, place)
        assert value == pytest.approx(expected, rel=1e-12)


@PLACES
@given(draws(), st.sampled_from(list(RATIOS)))
def test_binary_ratios(place, drawn, metric):
    random, count, cuts = drawn
    logits, targets = random.normal(size=count), random.integers(0, 2, count)
    logits[0] = targets[0] = 1
    value = in_batches(metric(average="binary", threshold=0), logits, targets, cuts, place)
    assert value == pytest.approx(RATIOS[metric](targets, logits > 0), rel=1e-12)


@PLACES
@given(draws())
def test_confusion_matrix_and_accuracies(place, drawn):
    random, count, cuts = drawn
    scores, targets = random.normal(size=(count, 4)), random.integers(0, 4, count)
    predicted = scores.argmax(1)
    for metric, expected in (
        (oo.ConfusionMatrix(4), sk.confusion_matrix(targets, predicted, labels=range(4))),
        (oo.Accuracy(), sk.accuracy_score(targets, predicted)),
        (oo.Accuracy(average="macro"), sk.balanced_accuracy_score(targets, predicted)),
        (oo.Accuracy(2), sk.top_k_accuracy_score(targets, scores, k=2, labels=range(4))),
    ):
        assert np.allclose(in_batches(metric, scores, targets, cuts, place), expected, 1e-12, 0)


@PLACES
@given(draws())
def test_perplexity(place, drawn):
    random, count, cuts = drawn
    chances, targets = random.dirichlet(np.ones(4), count), random.integers(0, 4, count)
    value = in_batches(oo.Perplexity(), np.log(chances), targets, cuts, place)
    assert value == pytest.approx(math.exp(sk.log_loss(targets, chances, labels=range(4))))


@PLACES
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [(oo.AUROC, sk.roc_auc_score), (oo.AveragePrecision, sk.average_precision_score)],
)
@given(draws(), st.sampled_from(["macro", "weighted", None]))
def test_rankings_with_ties(place, offset, metric, reference, drawn, average):
    random, count, cuts = drawn
    scores = random.integers(0, 5, (count + 3, 3)) / 4 + offset
    targets = np.append(random.choice([0, 1, 2, -100], count), [0, 1, 2])
    kept = targets != -100
    expected = reference(np.eye(3)[targets[kept]], scores[kept], average=average)
    value = in_batches(metric(average=average, softmax=False), scores, targets, cuts, place)
    assert value == pytest.approx(expected, rel=1e-12)
    value = in_batches(metric(), scores[:, 0], targets == 1, cuts, place)
    assert value == pytest.approx(reference(targets == 1, scores[:, 0]), rel=1e-12)


@PLACES
@pytest.mark.parametrize("offset", [0, 1e8])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [(oo.MAE, sk.mean_absolute_error), (oo.MSE, sk.mean_squared_error), (oo.R2, sk.r2_score)],
)
@given(draws(), st.sampled_from([(), (1,), (3,)]))
def test_regression(place, offset, metric, reference, drawn, columns):
    random, count, cuts = drawn
    predictions, targets = random.normal(offset, size=(2, count, *columns))
    value = in_batches(metric(), predictions, targets, cuts, place)
    assert value == pytest.approx(reference(targets, predictions), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("classes", [2, 10])
def test_absent_classes_stay_out_of_a_macro_average(classes):
    value = value_of(oo.Recall(classes), pair([0, 0, 1, 1], [0, 0, 0, 1]))
    assert value == {"recall": pytest.approx(5 / 6)}


@pytest.mark.parametrize(
    ("metric", "context"),
    [
        (oo.AUROC(), pair([0.1, 0.9], [1, 1])),
        (oo.AveragePrecision(), pair([0.1, 0.9], [0, 0])),
        (oo.F1(3), pair([0, 1], [-100, -100])),
        (oo.ConfusionMatrix(3), pair([0, 1], [-100, -100])),
        (oo.Precision(average="binary"), pair([0, 0], [0, 1])),
        (oo.R2(), pair([0.1, 0.2, 0.3], [0.1, 0.1, 0.1])),
        (oo.Perplexity(), pair(torch.eye(2), [-100, -100])),
    ],
)
def test_an_undefined_metric_leaves_its_key_out(metric, context):
    assert value_of(metric, context) == {}


@pytest.mark.parametrize("metric", [oo.AUROC, oo.AveragePrecision, oo.MAE, oo.MSE, oo.R2])
def test_a_nan_prediction_shows(metric):
    (value,) = value_of(metric(), pair([0.1, math.nan, 0.3], [0, 1, 1])).values()
    assert math.isnan(value)


@PLACES
@pytest.mark.parametrize(
    ("make", "context", "message"),
    [
        (lambda: oo.F1(3), pair([0, 1], [0, 3]), "F1.*0 to 2"),
        (lambda: oo.F1(3), pair([0, 3], [0, 1]), "F1.*0 to 2"),
        (lambda: oo.MeanIoU(3), pair(torch.eye(3), [0, 1, 255]), "MeanIoU.*ignore_index"),
        (lambda: oo.Recall(3), pair(torch.eye(4), [0, 1, 2, 2]), "Recall.*4 classes"),
        (oo.Accuracy, pair(torch.eye(2), [0, 2]), "Accuracy.*classes"),
        (oo.AUROC, pair([0.1, 0.2], [1, 2]), "AUROC.*0 to 1"),
        (oo.MSE, pair(torch.zeros(4, 4), torch.zeros(4, 1)), "MSE.*do not match"),
        (oo.MAE, pair(torch.zeros(4), torch.zeros(1)), "MAE.*do not match"),
    ],
)
def test_bad_labels_and_shapes_name_the_metric(place, make, context, message):
    with pytest.raises(ValueError, match=message):
        value_of(make(), place(context))


def test_macro_f1_over_50000_classes_builds_no_square_table():
    labels = torch.arange(50_000)
    tracemalloc.start()
    value = value_of(oo.F1(50_000), *[pair(piece, piece) for piece in labels.split(500)] * 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (value, peak < 20 * 2**20) == ({"f1": 1.0}, True)


def test_metrics_on_one_table_share_the_work(monkeypatch):
    from olympus_obs.metrics import labels

    calls, usual = [], labels.packed_labels
    monkeypatch.setattr(labels, "packed_labels", lambda *args: calls.append(1) or usual(*args))
    obs = oo.ObserverList(oo.Precision(3), oo.Recall(3), oo.F1(3), oo.MeanIoU(3))
    obs.end_batch(1, None, pair(torch.eye(3), [0, 1, 2]))
    assert (len(calls), set(obs.value().values())) == (1, {1.0})


def test_ranking_several_labels_together_warns():
    with pytest.raises(ValueError, match="multilabel=True"):
        value_of(oo.AUROC(), pair(torch.eye(3), torch.eye(3).long()))


def test_a_wrapped_metric_with_too_little_data_leaves_its_key_out():
    with pytest.warns(oo.ObserverWarning, match="r2 is left out"):
        assert value_of(oo.Wrap(torchmetrics.R2Score(), "r2"), pair([1.0], [1.0])) == {}
