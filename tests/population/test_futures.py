"""Simulations of many paths, their coarse data, and forecasts that include the data to come."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from tests.oracles import assert_within_error
from tests.population.linear import CROWD_MEAN, DT, OWN, START, A, kalman
from tests.population.test_kinds import ALONE, BANKS, HIDDEN, PATH, SAMPLED, SAMPLES

samples = fc.Observations.from_samples
STEERED = fc.models.LinearGaussian(a=-3.3, abar=3.0, s1=0.5, s2=0.8, p0=0.2)
ECHO = fc.Model(transition=lambda y: 0.5 * y, sensor=lambda x: x, initial=0.0)
DRIVEN = fc.Model(transition=lambda x, c: x + c.u, sensor=0.0, initial=0.0)


def assert_share(hits, expected):
    assert abs(np.mean(hits) - expected) < 4 * np.sqrt(expected * (1 - expected) / np.size(hits))


def test_many_paths_are_independent_of_each_other_and_of_the_threads():
    def simulate(model=STEERED):
        return fc.simulate(model, 0.5, 0.05, n_paths=150, n_particles=100, seed=1)

    many = simulate()
    assert many.signal.shape == many.law.mean.shape == (150, 11)
    assert len(set(many.signal[:, -1])) == len(many) == 150
    assert_array_equal(many[-1].signal, many.signal[149])
    assert_array_equal(many[40].law.mean, many.law.mean[40])
    exact = STEERED.exact(many[40].observations)
    assert_allclose(many[40].law.mean, exact.mean, atol=0.2)
    assert_allclose(many[40].law.log_likelihood, exact.log_likelihood, atol=0.2)

    nearby = simulate(STEERED.with_params(abar=3.001))
    assert np.median(abs(nearby.signal - many.signal)) < 1e-3
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert_array_equal(simulate().signal, many.signal)
    finally:
        numba.set_num_threads(threads)


@pytest.mark.parametrize("members", [3, 300])
def test_the_true_crowd_has_the_law_of_a_real_system(members):
    many = fc.simulate(HIDDEN, 0.5, DT, times=[0.5], n_paths=600, n_members=members, seed=1)
    decay = (1 + A * DT) ** (2 * np.arange(11))
    variance = START**2 / members * decay[10] + (0.64 + OWN**2 / members) * DT * decay[:10].sum()
    mean = many.population["mean"][:, -1]
    assert_within_error((mean - np.sqrt(decay[10])) ** 2, variance, errors=4)
    assert np.corrcoef(mean, many.signal[:, -1])[0, 1] > 0.7


def test_coarse_data_steer_the_truth_as_they_steer_their_filter():
    """If both read one m, the filter's errors have its own variance, and a second filter agrees."""
    many = fc.simulate(STEERED, dt=0.1, times=[1, 2], n_paths=1000, n_particles=300, seed=1)
    errors = (many.signal - many.law.mean)[:, -1]
    assert_within_error(errors**2, many.law.var[:, -1].mean(), errors=4)
    one = fc.simulate(STEERED, dt=0.1, times=[1, 2], n_particles=20_000, seed=2)
    again = fc.run_filter(STEERED, one.observations, 20_000, dt=0.1, seed=3)
    assert_allclose(again.mean, one.law.mean, atol=0.03)


def test_y_changes_only_at_the_rows_that_are_returned():
    model = fc.Model(drift=lambda y: y, initial=0.0)
    one = fc.simulate(model, dt=0.25, times=[1, 2], seed=1)
    assert_allclose(one.signal, [0, 0, one.observations.values[1]])


@pytest.mark.slow
def test_a_forecast_covers_the_outcomes_of_simulate():
    for model in (BANKS, STEERED):
        live = fc.Filter(model, 5000, dt=DT, seed=1)
        live.update(fc.Observations.from_increments([0.0], dt=DT))
        ahead = live.forecast([1.0, 2.0], n_paths=500)
        outcomes = fc.simulate(model, 2.0, DT, n_paths=1000, n_particles=100, seed=2)
        low, _, high = ahead.records["quantiles"][-1]
        last = outcomes.signal[:, -1]
        assert abs(np.mean((low < last) & (last < high)) - 0.9) < 0.06
        assert_allclose(ahead.var[-1], last.var(), rtol=0.3)
        assert ahead.y.shape == (500, 2)
        assert_allclose(ahead.y[:, -1].var(), outcomes_of_y(outcomes).var(), rtol=0.3)


def outcomes_of_y(simulations):
    return np.array([each.values[-1] for each in simulations.observations])


def test_a_move_that_reads_y_gets_the_samples_to_come():
    live = fc.Filter(ECHO, 100, seed=1)
    live.update(samples([8.0]))
    ahead = live.forecast([1, 3], n_paths=4000, record={"y": fc.Mean(lambda y: y)})
    assert_allclose(ahead.mean, [4, 1], atol=0.04)
    assert_allclose(ahead.var, [0, 0.25 + 0.0625], rtol=0.1)
    assert_within_error(ahead.y, [4, 1], errors=4)
    assert_allclose(ahead.records["y"], ahead.y.mean(axis=0))


@pytest.mark.parametrize(
    ("model", "data", "noise"), [(ALONE, PATH, {}), (SAMPLED, SAMPLES, {"common": 0.8})]
)
def test_a_forecast_of_a_crowd_that_the_data_do_not_move(model, data, noise):
    live = fc.Filter(model, 4000, dt=DT, seed=1, n_members=4 if noise else None)
    live.update(data)
    end = data.times[-1] + 0.5
    ahead = live.forecast([end], record=CROWD_MEAN)
    if noise:
        longer = samples([*data.values, np.nan], [*data.times, end])
    else:
        longer = fc.Observations.from_increments([*data.increments, np.nan], [*data.times, end])
    exact = kalman(model, longer, 4 if noise else np.inf, **noise)
    assert_allclose([ahead.mean[0], ahead.records["crowd"][0]], exact.mean[-1], atol=0.06)
    assert_allclose(ahead.var[0], exact.var[-1, 0], rtol=0.12)
    if noise:
        assert_share(ahead.y < exact.mean[-1].mean(), 0.5)


def test_future_data_that_cannot_be_made_are_refused():
    model = fc.Model(transition=lambda y: y, log_density=lambda x, y: -((x - y) ** 2), initial=0.0)
    live = fc.Filter(model, 10, seed=1)
    live.update(samples([2.0]))
    assert live.forecast([1]).mean == [2]
    assert live.forecast([1]).y is None
    with pytest.raises(fc.ModelError, match="give the model sample="):
        live.forecast([2])


def test_an_input_that_varies_needs_its_future():
    live = fc.Filter(DRIVEN, 10, seed=1)
    live.update(samples([0, 1, 3]), inputs={"u": [1, 2, 50]})
    assert live.forecast([3]).mean == [53]
    with pytest.raises(ValueError, match=r"hold the last one with inputs=\{'u': 50.0\}"):
        live.forecast([3, 4])
    assert_allclose(live.forecast([3, 4], inputs={"u": 50.0}).mean, [53, 103])

    steady = fc.Filter(DRIVEN, 10, seed=1)
    steady.update(samples([0, 1]), inputs={"u": [2, 2]})
    assert steady.forecast([4]).mean == [8]
    steady.update(samples([0]), inputs={"u": 3})
    with pytest.raises(ValueError, match="varies"):
        steady.forecast([5])


def test_too_many_paths_are_refused_at_once():
    with pytest.raises(ValueError, match="more memory than there is"):
        fc.simulate(STEERED, 1, 0.1, n_paths=10**12)
    with pytest.raises(ValueError, match="n_paths must be a whole number"):
        fc.simulate(STEERED, 1, 0.1, n_paths=0)
