"""Any split into parts, merged or saved on the way, gives what NumPy gives for the whole."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from olympus_obs.accumulators import scalars, stage
from olympus_obs.accumulators.samples import Samples
from olympus_obs.accumulators.scalars import Moments
from olympus_obs.accumulators.tally import Tally
from tests.devices import Remote

parts = st.lists(st.lists(st.floats(-1e6, 1e6), max_size=5), min_size=1, max_size=5).filter(any)
REFERENCES = {"mean": np.mean, "sum": np.sum, "min": np.min, "max": np.max, "median": np.median}
REFERENCES["last"] = lambda numbers: numbers[-1]


def on_device(values):
    return torch.as_tensor(np.asarray(values)).as_subclass(Remote)


def merged(empty, add, pieces):
    total = empty()
    for piece in pieces:
        part, loaded = empty(), empty()
        add(part, piece)
        loaded.load_state_dict(part.state_dict())
        total.merge(loaded)
    return total


@pytest.mark.parametrize("method", REFERENCES)
@pytest.mark.parametrize("kind", [float, on_device])
@given(parts)
def test_statistics(method, kind, pieces):
    def add(statistic, numbers):
        for number in numbers:
            statistic.add(kind(number), 1)

    total = merged(scalars.statistic(method, "test"), add, pieces)
    expected = REFERENCES[method]([number for piece in pieces for number in piece])
    assert total.result() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("method", sorted(REFERENCES.keys() - {"last"}))
@pytest.mark.parametrize("position", range(3))
def test_a_nan_shows_wherever_it_comes(method, position):
    statistic = scalars.statistic(method, "test")()
    assert statistic.result() is None
    for index in range(3):
        statistic.add(float("nan") if index == position else 1.0, 1)
    assert np.isnan(statistic.result())


@pytest.mark.parametrize("kind", [np.asarray, on_device])
@given(parts)
def test_moments_far_from_zero(kind, pieces):
    arrays = [np.array(piece)[:, None] + 1e9 for piece in pieces if piece]
    count, mean, squares = merged(Moments, lambda m, rows: m.add(kind(rows)), arrays).read()
    whole = np.concatenate(arrays)
    assert (count, mean[0]) == (len(whole), pytest.approx(whole.mean()))
    assert squares[0] == pytest.approx(whole.var() * len(whole), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("kind", [np.asarray, on_device])
@pytest.mark.parametrize("size", [3, 50_000])
def test_tally(kind, size):
    codes = np.random.default_rng(0).integers(0, size + 1, 120_000)

    def add(tally, piece):
        for chunk in np.array_split(piece, 300):
            tally.add(kind(chunk))

    tally = merged(lambda: Tally(size), add, np.array_split(codes, 2))
    assert np.array_equal(tally.counts(), np.bincount(codes, minlength=size + 1)[:size])


def test_samples_keep_their_order_in_few_chunks():
    samples = Samples()
    for number in range(5000):
        samples.add(np.array([number]))
    assert len(next(samples.stages()).chunks) < 300
    assert samples.result().tolist() == list(range(5000))
    assert samples.result(4321).tolist() == list(range(4321, 5000))


def test_a_sum_without_float64_loses_nothing(monkeypatch):
    monkeypatch.setattr(stage, "has_float64", lambda device: False)
    total = scalars.Total()
    for number in [2.0**24] + [1.0] * 1000:
        total.add(on_device(np.float32(number)))
    assert {chunk.dtype for each in total.stages() for chunk in each.chunks} == {torch.float32}
    assert total.read() == 2**24 + 1000


@pytest.mark.parametrize("method", REFERENCES)
@pytest.mark.parametrize("kind", [list, on_device])
@given(parts)
def test_vectors_merged_before_any_read(method, kind, pieces):
    total = scalars.statistic(method, "test")()
    for piece in pieces:
        part = type(total)()
        part.add(kind(piece))
        total.merge(part)
        part.add(1e9)
    expected = REFERENCES[method]([number for piece in pieces for number in piece])
    assert total.result() == pytest.approx(expected, abs=1e-8)


@given(parts)
def test_a_median_that_is_read_as_it_grows(pieces):
    median, seen = scalars.Median(), []
    for piece in pieces:
        median.add(piece)
        seen += piece
        assert median.result() == (np.median(seen) if seen else None)
