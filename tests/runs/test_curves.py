import math

import numpy as np
import pytest

from olympus_obs.runs.columns import by_kind
from olympus_obs.runs.curves import BUCKETS, Curves, Points, Tracing, thin
from tests.views.sample_runs import row


def curve_of(rows, key="loss", **options):
    curves = Curves(Tracing(lambda _: True, **options))
    for start in range(0, len(rows), 700):
        for group in by_kind(rows[start : start + 700]):
            curves.add(group)
    return curves.get(key)


def test_a_long_curve_is_thinned_as_it_is_read_and_keeps_its_spikes():
    values = np.random.default_rng(0).random(60_000).tolist()
    spikes = {step: (-1) ** step * (5.0 + step) for step in range(137, 60_000, 997)}
    for step, value in (spikes | {30_001: math.nan, 40_001: math.inf}).items():
        values[step] = value
    points = curve_of([row("step", step, loss=value) for step, value in enumerate(values)])
    kept = dict(zip(*points.finite(), strict=True))
    assert len(points.x) <= 3 * BUCKETS
    assert spikes.items() <= kept.items()
    assert all(values[int(step)] == value for step, value in kept.items())
    assert {0, 59_999} <= kept.keys()
    assert points.x_not_finite().tolist() == [30_001, 40_001]


def test_thinning_keeps_the_extremes_of_every_stretch():
    values = np.random.default_rng(1).normal(size=1024)
    stretches = values.reshape(16, 64)
    thinned = thin(Points(np.arange(1024.0), values), 16)
    assert set(thinned.values) == {*stretches.min(1), *stretches.max(1), values[0], values[-1]}


def test_a_short_curve_keeps_every_number_and_nothing_else():
    values = [3, None, 1.5, "text", True, [1], 2]
    points = curve_of([row("step", step, loss=value) for step, value in enumerate(values)])
    assert (points.x.tolist(), points.values.tolist()) == ([0, 2, 6], [3, 1.5, 2])


def test_step_rows_and_epoch_rows_are_not_mixed():
    steps = [row("step", step, 1, loss=1.0) for step in (1, 2)]
    epochs = [row("epoch", epoch * 2, epoch, loss=9.0) for epoch in (1, 2, 3)]
    assert curve_of([*steps, epochs[0]]).values.tolist() == [1, 1]
    assert curve_of([*steps, *epochs]).values.tolist() == [9, 9, 9]
    assert curve_of(steps, "accuracy") is None


@pytest.mark.parametrize("window", [2, 50, 1000, 10**8])
def test_smoothing_is_the_mean_of_the_points_so_far_across_batches(window):
    values = np.random.default_rng(2).random(1500)
    values[3], values[900] = 1e30, math.nan
    rows = [row("step", step, loss=value) for step, value in enumerate(values.tolist())]
    expected = [np.nanmean(values[max(end - window, 0) : end]) for end in range(1, 1501)]
    expected[900] = math.nan
    np.testing.assert_allclose(curve_of(rows, smooth=window).values, expected)


def test_steps_become_fractions_of_their_epoch():
    ends = [row("epoch", 10, 1), row("epoch", 30, 2)]
    steps = [row("step", s, e, loss=1.0) for s, e in ((5, 1), (10, 1), (15, 2), (35, 3))]
    rows = sorted(steps + ends, key=lambda each: each["global_step"])
    assert curve_of(rows, axis="epoch").x == pytest.approx([0.5, 1, 1.25, 2 + 5 / 15])


def test_epochs_without_steps_are_still_an_axis():
    rows = [row("epoch", 0, epoch, loss=1 / epoch) for epoch in (1, 2, 3)]
    points = curve_of(rows, axis="epoch")
    assert (points.x.tolist(), points.values.tolist()) == ([1, 2, 3], [1, 1 / 2, 1 / 3])
