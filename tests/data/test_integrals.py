import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastcmv import Observations
from fastcmv._data.schedule import plan

RNG = np.random.default_rng(0)
TIMES = np.cumsum(RNG.uniform(0.1, 1.0, 24))
Y = 5 + np.cumsum(RNG.normal(size=(24, 2)), axis=0)


def by_quadrature(times, y):
    """The straight lines on a dense grid, and the covariance of the bridges between them."""
    length, n = times[-1] - times[0], 1500
    t = times[0] + (np.arange(n) + 0.5) * length / n
    dense = np.stack([np.interp(t, times, channel) for channel in y.T], axis=1)
    step = np.searchsorted(times, t)
    left, right = t - times[step - 1], times[step] - t
    bridge = np.minimum.outer(left, left) * np.minimum.outer(right, right) / (left + right)
    bridge *= step[:, None] == step
    unseen = bridge.diagonal().mean() - bridge.mean()
    spread = np.cov(dense.T, bias=True) + unseen * np.eye(y.shape[1])
    return y[-1] - dense.mean(axis=0), length * spread


def test_integrals_match_quadrature_on_uneven_times_with_a_short_last_gap():
    coarse = Observations.from_path(Y, TIMES).coarsen(5)
    assert_array_equal(coarse.times, TIMES[[0, 5, 10, 15, 20, 23]])
    for gap in range(5):
        dz, s = by_quadrature(TIMES[5 * gap :][:6], Y[5 * gap :][:6])
        assert_allclose(coarse.integrals.dz[gap], dz, atol=1e-4)
        assert_allclose(coarse.integrals.s[gap], s, atol=1e-4)


def test_twice_equals_once_from_either_form_and_after_pickling():
    once = Observations.from_path(Y, TIMES).coarsen(6)
    twice = Observations.from_increments(np.diff(Y, axis=0), TIMES).coarsen(2).coarsen(3)
    twice = pickle.loads(pickle.dumps(twice))
    assert_allclose(twice.increments, once.increments)
    assert_allclose(twice.integrals.dz, once.integrals.dz)
    assert_allclose(twice.integrals.s, once.integrals.s)


def test_a_missing_value_is_bridged_inside_a_gap_and_spoils_the_gaps_that_it_ends():
    y = Y.copy()
    y[[2, 10], 0] = np.nan
    integrals = Observations.from_path(y, TIMES).coarsen(5).integrals
    known = [0, 1, 3, 4, 5]
    dz, s = by_quadrature(TIMES[known], Y[known, :1])
    assert_allclose([integrals.dz[0, 0], integrals.s[0, 0, 0]], [dz[0], s[0, 0]], atol=1e-4)
    assert_array_equal(np.argwhere(np.isnan(integrals.dz)), [[1, 0], [2, 0]])
    assert np.isfinite(integrals.s[:, 1, 1]).all()


def test_schedules_carry_the_integrals_through_pieces_with_dates_and_swapped_columns():
    frame = pd.DataFrame(Y, pd.date_range("2020", periods=24), ["a", "b"])

    def planned(piece, clock=None):
        coarse = Observations.from_path(piece, time_unit="1D").coarsen(4)
        return plan(coarse, clock, dt=None, discrete=False, inputs=None)

    whole, (first, clock) = planned(frame)[0], planned(frame[:9])
    second = planned(frame[8:][["b", "a"]], clock)[0]
    assert np.isnan(whole.integrals.dz[0]).all()
    assert_array_equal(np.concatenate([first.integrals.s, second.integrals.s]), whole.integrals.s)
    assert_array_equal(whole.integrals.dz[3:], second.integrals.dz)


@pytest.mark.parametrize("k", [0, 1.5, True, np.nan, np.inf])
def test_a_bad_stride_is_refused(k):
    with pytest.raises(ValueError, match="k must"):
        Observations.from_path(Y, TIMES).coarsen(k)
