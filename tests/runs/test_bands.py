import math

import numpy as np
import pytest

from olympus_obs.runs.curves import Points, bands


def line(offset, interval, end):
    x = np.arange(interval, end + 1.0, interval)
    return Points(x, offset + x / 100)


@pytest.mark.parametrize("end", [200, 20_000])
def test_intervals_and_lengths_do_not_bend_the_mean(end):
    whole, rest = bands([line(0, 1, end), line(3, 50, end), line(9, 10, end // 2)])
    assert [(b.mean.x[-1], b.runs) for b in (whole, rest)] == [(end // 2, 3), (end, 2)]
    assert whole.mean.x[0] >= 50
    for band, offsets in ((whole, [0, 3, 9]), (rest, [0, 3])):
        np.testing.assert_allclose(band.mean.values, np.mean(offsets) + band.mean.x / 100)
        np.testing.assert_allclose(band.std, np.std(offsets, ddof=1))


def test_a_nan_in_one_run_shows_however_long_the_curves_are():
    failing = line(0, 1, 50_000)
    failing.values[1234] = math.nan
    (band,) = bands([failing, line(1, 1, 50_000)])
    assert band.mean.x_not_finite().tolist() == [1235]


def test_runs_that_never_overlap_are_not_averaged():
    found = bands([line(0, 10, 20), line(1, 30, 60)])
    assert [(band.mean.x.tolist(), band.runs) for band in found] == [([10, 20], 1), ([30, 60], 1)]
