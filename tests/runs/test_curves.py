import math

import numpy as np

from olympus_obs.runs.columns import by_kind
from olympus_obs.runs.curves import BUCKETS, Curves, Points, thin
from tests.cli.sample_runs import row


def curve_of(rows, key="loss"):
    curves = Curves(lambda _: True)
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
    assert len(points.steps) <= 3 * BUCKETS
    assert spikes.items() <= kept.items()
    assert all(values[int(step)] == value for step, value in kept.items())
    assert {0, 59_999} <= kept.keys()
    assert points.steps_not_finite().tolist() == [30_001, 40_001]


def test_thinning_keeps_the_extremes_of_every_stretch():
    values = np.random.default_rng(1).normal(size=1024)
    stretches = values.reshape(16, 64)
    thinned = thin(Points(np.arange(1024.0), values), 16)
    assert set(thinned.values) == {*stretches.min(1), *stretches.max(1), values[0], values[-1]}


def test_a_short_curve_keeps_every_number_and_nothing_else():
    values = [3, None, 1.5, "text", True, [1], 2]
    points = curve_of([row("step", step, loss=value) for step, value in enumerate(values)])
    assert (points.steps.tolist(), points.values.tolist()) == ([0, 2, 6], [3, 1.5, 2])


def test_step_rows_and_epoch_rows_are_not_mixed():
    steps = [row("step", step, 1, loss=1.0) for step in (1, 2)]
    epochs = [row("epoch", epoch * 2, epoch, loss=9.0) for epoch in (1, 2, 3)]
    assert curve_of([*steps, epochs[0]]).values.tolist() == [1, 1]
    assert curve_of([*steps, *epochs]).values.tolist() == [9, 9, 9]
    assert curve_of(steps, "accuracy") is None
