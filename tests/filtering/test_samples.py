"""Samples, exact moves, and the arguments that the steps hand to users' functions."""

import math

import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from tests import oracles
from tests.oracles import assert_within_error

samples, increments = fc.Observations.from_samples, fc.Observations.from_increments
WALK = fc.Model(
    diffusion=1.0,
    log_density=lambda x, y: fc.logpdf.normal(y, x, 1.0),
    sample=lambda x, rng: rng.normal(x, 1.0),
    initial=stats.norm(),
)
DECAY = fc.Model(drift=lambda x, p: -x / p.tau, initial=lambda p: p.x0, params={"tau": 1, "x0": 1})


def assert_kalman(model, data, exact, **options):
    runs = [fc.run_filter(model, data, 10_000, seed=seed, **options) for seed in range(20)]
    assert_within_error([run.mean for run in runs], exact.mean.squeeze())
    assert_within_error([run.var for run in runs], np.einsum("kii->ki", exact.cov).squeeze())
    assert_within_error([run.log_likelihood for run in runs], exact.loglik)
    assert runs[0].log_likelihood == runs[0].log_mass[-1]


@pytest.mark.parametrize("dt", [math.inf, 0.3])
def test_a_missing_sample_is_skipped(dt):
    y, one = np.array([1, np.nan, 2]), np.eye(1)
    assert_kalman(
        WALK, samples(y), oracles.kalman_rts(y[:, None], one, one, one, one, [0], one), dt=dt
    )


def test_a_map_in_discrete_time_with_missing_channels():
    f, r = np.array([[0.9, 0.2], [0, 0.5]]), np.array([[1, 0.4], [0.4, 0.5]])
    model = fc.Model(
        transition=lambda x, z: (0.9 * x[0] + 0.2 * x[1] + z[0], 0.5 * x[1] + z[1]),
        log_density=lambda x, y: fc.logpdf.multivariate_normal(y, x, r),
        initial=stats.multivariate_normal([0, 0]),
    )
    y, eye = np.array([[1, 0.5], [np.nan, -1], [np.nan, np.nan], [0.3, np.nan], [1, 1]]), np.eye(2)
    assert_kalman(model, samples(y), oracles.kalman_rts(y, f, eye, eye, r, [0, 0], eye))
    with pytest.raises(ValueError, match="whole number"):
        fc.run_filter(model, samples(y[:2], [0, 1.5]), 10)


def test_two_samples_at_one_time_both_count():
    run = fc.run_filter(WALK, samples([1, 2], [0, 0]), 200_000, dt=1, seed=1)
    np.testing.assert_allclose([run.mean, run.var], [[1 / 2, 1], [1 / 2, 1 / 3]], atol=0.01)


@pytest.mark.parametrize(
    ("t_end", "dt", "params", "steps", "last"),
    [
        (0.7, 0.1, {}, 7, 0.4782969),
        (0.07, 0.01, {}, 7, 0.93206535),
        (1e-12, 1e-12 / 500, {"tau": 1e-12}, 500, 0.36751125),
        (1, 0.1, {"x0": 3}, 10, 1.04603532),
    ],
)
def test_rounding_adds_no_step(t_end, dt, params, steps, last):
    model = DECAY.with_params(**params)
    truth = fc.simulate(model, t_end, dt)
    assert (len(truth.times), truth.times[-1]) == (steps + 1, t_end)
    coarse = fc.run_filter(model, increments([0], [0, t_end]), 3, dt=dt)
    found = truth.signal[-1], truth.law.mean[-1], coarse.mean[-1]
    assert found == pytest.approx([last] * 3, abs=5e-9)


def test_an_integer_start_is_not_truncated():
    truth = fc.simulate(fc.Model(drift=lambda x: -x, initial=3), 1, 0.1)
    assert truth.signal[-1] == pytest.approx(1.04603532, abs=5e-9)


def test_steps_see_the_start_and_the_density_sees_the_sample():
    model = fc.Model(
        transition=lambda t, dt, y, c, x: (t, dt, y, c.u, x[4] + c.u * dt),
        log_density=lambda t, y, c, m: 1000 * m.mean[4] + 100 * t + 10 * y + c.u,
        initial=np.zeros(5),
        measure={"mean": fc.Mean()},
    )
    data, inputs = samples([7, None, 9], [1, 2, 4], t0=0), {"u": ([0, 1, 3], [1, 2, 3])}
    run = fc.run_filter(model, data, 3, dt=0.5, inputs=inputs)
    np.testing.assert_allclose(
        run.mean, [[0.5, 0.5, 0, 1, 1], [1.5, 0.5, 7, 2, 3], [3.5, 0.5, 7, 3, 8]]
    )
    np.testing.assert_allclose(run.log_mass, np.cumsum([1172, 0, 8493]))


def test_on_a_path_y_is_the_level_already_seen():
    model = fc.Model(drift=lambda y, c: y + c.u, initial=0)
    run = fc.run_filter(
        model, fc.Observations.from_path([1, 2, 4], dt=1), 2, dt=0.5, inputs={"u": 10}
    )
    np.testing.assert_allclose(run.mean, [0, 11, 23])
    truth = fc.simulate(model, 3, 1, inputs={"u": 10}, seed=1)
    np.testing.assert_allclose(np.diff(truth.signal), truth.observations.values[:-1] + 10)


def test_the_density_sees_the_measure_before_the_update():
    model = fc.Model(
        log_density=lambda x, m: x * m.mean, initial=fc.Cloud([0, 1]), measure={"mean": fc.Mean()}
    )
    run = fc.run_filter(model, samples([0, 0]), 2, dt=1, resample=None)
    first = 1 / (1 + np.exp(-0.5))
    np.testing.assert_allclose(run.mean, [first, 1 / (1 + np.exp(-0.5 - first))])


def test_reset_counts_since_the_last_sample():
    model = fc.Model(
        drift=(1, 1), log_density=lambda x: x[1], sample=lambda x: x[1], reset=1, initial=(0, 0)
    )
    run = fc.run_filter(model, samples([0, None, 0], [1, 3, 6], t0=0), 2, dt=0.5)
    np.testing.assert_allclose(run.mean, [[1, 1], [3, 2], [6, 3]])
    assert run.log_likelihood == pytest.approx(4)
    np.testing.assert_allclose(
        fc.simulate(model, 6, 0.5, times=[1, 3, 6]).observations.values, [1, 2, 3]
    )
    with pytest.raises(fc.ModelError, match="reset needs an explicit t0"):
        fc.run_filter(model, samples([0, 0]), 2, dt=1)


def test_after_step_reflects_and_has_its_own_noise():
    model = fc.Model(
        diffusion=(1, 1, 0, 0),
        after_step=lambda x, previous, z, dt: (abs(x[0]), x[1], previous[1], x[3] + z[1] * dt**0.5),
        initial=np.zeros(4),
    )
    final = fc.run_filter(model, increments([0], dt=1), 100_000, dt=0.25, seed=1).final
    assert stats.kstest(final.x[:, 0], stats.halfnorm.cdf).pvalue > 1e-3
    np.testing.assert_allclose(
        final.cov[1:, 1:], [[1, 0.75, 0], [0.75, 0.75, 0], [0, 0, 1]], atol=0.02
    )


def test_rng_draws_are_independent_between_calls_steps_and_functions():
    model = fc.Model(
        transition=lambda x, rng, z: (rng.normal(), rng.normal(), x[0], z[0], rng.poisson(3), 0),
        after_step=lambda x, rng: (x[0], x[1], x[2], x[3], x[4], rng.normal()),
        initial=np.zeros(6),
    )
    final = fc.run_filter(model, increments([0, 0], dt=1), 100_000, seed=1).final
    np.testing.assert_allclose(final.cov, np.diag([1, 1, 1, 1, 3, 1]), rtol=0.02, atol=0.025)


def test_simulated_samples_have_the_model_s_law():
    truth = fc.simulate(WALK, dt=0.3, times=np.arange(1, 10_001), n_particles=10, seed=1)
    shocks = np.c_[np.diff(truth.signal), (truth.observations.values - truth.signal)[1:]]
    assert_within_error(shocks[:, :, None] * shocks[:, None], np.eye(2), 4)
    assert truth.observations.t0 == 0


def test_simulate_keeps_a_fine_path_at_the_times_asked_for():
    model = fc.Model(drift=lambda x: -x, common_diffusion=0.3, sensor=lambda x: x, initial=0.0)
    fine, coarse = (fc.simulate(model, 1, 0.125, times=t, seed=1) for t in (None, [0.5, 1]))
    assert coarse.times.tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(coarse.signal, fine.signal[::4])
    np.testing.assert_allclose(coarse.observations.values, fine.observations.values[::4])
    again = fc.run_filter(model, coarse.observations, 10_000, dt=0.125, seed=2)
    np.testing.assert_allclose(coarse.law.mean, again.mean, atol=0.005)


def test_the_wrong_kind_of_data_is_refused():
    with pytest.raises(fc.ModelError, match="log_density needs samples"):
        fc.run_filter(WALK, increments([0], dt=1), 5)
    with pytest.raises(fc.ModelError, match="a log_density or a sensor"):
        fc.run_filter(fc.Model(initial=0), samples([0]), 5, dt=1)
    with pytest.raises(ValueError, match="dt"):
        fc.run_filter(WALK, samples([0, 1]), 5)


def test_each_row_resamples_with_a_draw_of_its_own():
    """Weights of 0.3 and 0.7 at a later row: a draw shared by all rows would always agree."""
    model = fc.Model(
        transition=lambda x: x,
        log_density=lambda x: math.log(0.3 + 0.4 * x),
        initial=fc.Cloud([0.0, 1.0]),
    )
    rows, died = 200, 0
    for row in range(rows):
        data = fc.Observations.from_samples([None] * row + [0.0])
        died += fc.run_filter(model, data, 2, seed=1, ess_threshold=0.95).final.x.min()
    assert died / rows == pytest.approx(0.4, abs=4 * math.sqrt(0.4 * 0.6 / rows))


def test_the_measure_is_taken_again_after_resampling():
    model = fc.Model(
        transition=lambda m: m.mean,
        log_density=lambda x: -0.1 * x,
        initial=fc.Cloud(np.arange(10.0) ** 1.5),
        measure={"mean": fc.Mean()},
    )
    live = fc.Filter(model, 10, seed=1, ess_threshold=1)
    first = live.update(fc.Observations.from_samples([0.0]))
    assert abs(first.final.mean - first.mean[0]) > 0.01
    second = live.update(fc.Observations.from_samples([None]))
    assert second.mean[0] == pytest.approx(first.final.mean, rel=1e-12)


@pytest.mark.parametrize("cuts", [[], [1], [1, 2, 3]])
def test_samples_that_share_a_time_all_see_the_accumulator(cuts):
    model = fc.Model(
        drift=5.0, initial=0.0, reset=0, log_density=lambda x, y: fc.logpdf.poisson(y, x)
    )
    counts = np.array([4, 6, 3, 9])
    times = np.array([1.0, 1.0, 1.0, 3.0])
    live = fc.Filter(model, 10, dt=1, seed=1)
    for rows in np.split(np.arange(4), cuts):
        t0 = None if rows[0] else 0.0
        live.update(fc.Observations.from_samples(counts[rows], times[rows], t0=t0))
    assert live.log_likelihood == pytest.approx(stats.poisson.logpmf(counts, [5, 5, 5, 10]).sum())
    assert not live.cloud.x.any()
