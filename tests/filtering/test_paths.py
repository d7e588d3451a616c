"""Filters of a path against exact ones: noise factors, missing data, substeps, nonlinear models."""

import numpy as np
import pytest

import fastcmv as fc
from tests import oracles
from tests.oracles import assert_within_error

A, S1 = np.array([[-1.0, 0.8], [-0.5, -0.3]]), np.array([[0.5, 0.1], [-0.2, 0.4]])
C, S2 = np.array([[1.0, 0.4], [-0.6, 0.9]]), np.array([[0.4, -0.2, 0.3], [0.1, 0.5, -0.4]])
WIDE, START = np.array([[0.8, 0.3, -0.4], [-0.2, 0.7, 0.5]]), np.array([0.5, -0.3])
TIMES = np.array([0.0, 0.4, 0.9, 1.2, 1.7, 2.1, 2.6])
DY = np.array([[0.5, -0.2], [0.3, 0.4], [np.nan, np.nan], [np.nan, -0.6], [0.7, np.nan], [0, 0.1]])
# As the model takes it, and as a matrix at time t.
NOISES = {
    "default": (None, lambda t: np.eye(2)),
    "number": (0.7, lambda t: 0.7 * np.eye(2)),
    "vector": ((0.6, -1.5), lambda t: np.diag([0.6, -1.5])),
    "square": (WIDE[:, :2], lambda t: WIDE[:, :2]),
    "wide": (WIDE, lambda t: WIDE),
    "varying": (lambda t: (0.5 + t, 1.0), lambda t: np.diag([0.5 + t, 1.0])),
    "varying wide": (lambda t: WIDE + 0.4 * t, lambda t: WIDE + 0.4 * t),
}


def times_vector(matrix):
    return lambda x: (
        matrix[0, 0] * x[0] + matrix[0, 1] * x[1],
        matrix[1, 0] * x[0] + matrix[1, 1] * x[1],
    )


def linear(noise, common):
    given, matrix = NOISES[noise]
    s2 = common * S2[:, : matrix(0).shape[1]]
    model = fc.Model(
        drift=times_vector(A),
        diffusion=S1,
        common_diffusion=s2 if common else None,
        sensor=times_vector(C),
        sensor_noise=given,
        initial=START,
    )
    return model, {"a": A, "s1": S1, "s2": s2, "c": C, "noise": matrix, "m0": START, "p0": 0 * A}


@pytest.mark.parametrize("substeps", [1, 4])
@pytest.mark.parametrize("common", [False, True])
@pytest.mark.parametrize("noise", NOISES)
def test_the_filter_of_the_euler_chain_given_the_increments(noise, common, substeps):
    model, params = linear(noise, common)
    times = TIMES if substeps == 1 else 0.5 * np.arange(7)
    data, exact = (
        fc.Observations.from_increments(DY, times),
        oracles.kalman_of_increments(DY, times, substeps, **params),
    )
    dt = np.inf if substeps == 1 else 0.5 / substeps
    runs = [fc.run_filter(model, data, 5000, dt=dt, seed=s, ess_threshold=0.9) for s in range(20)]
    assert_within_error([run.mean for run in runs], exact.mean)
    assert_within_error([run.var for run in runs], exact.var)
    assert_within_error([run.log_likelihood for run in runs], exact.loglik[-1])


def test_a_shorter_dt_converges_at_first_order():
    model, params = linear("wide", True)
    data = fc.Observations.from_increments(DY, dt=0.5)
    limit = oracles.kalman_of_increments(DY, data.times, 1000, **params).var
    runs = [fc.run_filter(model, data, 200_000, dt=dt, seed=1) for dt in (0.5, 0.125, 0.5 / 16)]
    errors = [np.abs(run.var - limit).max() for run in runs]
    assert errors[0] > 3 * errors[1] > 6 * errors[2]


@pytest.mark.parametrize("noise", ["vector", "varying wide"])
def test_simulated_noise_has_the_joint_covariance(noise):
    model, params = linear(noise, True)
    truth = fc.simulate(model, 2.0, 1e-4, seed=1)
    x, dy = truth.signal, truth.observations.increments
    shocks = np.c_[np.diff(x, axis=0) - 1e-4 * x[:-1] @ A.T, dy - 1e-4 * x[:-1] @ C.T] / 1e-2
    factors = [
        np.block([[S1, params["s2"]], [np.zeros((2, 2)), params["noise"](t)]])
        for t in truth.times[:-1:100]
    ]
    exact = np.mean([each @ each.T for each in factors], axis=0)
    assert_within_error(shocks[:, :, None] * shocks[:, None], exact, 4)


def test_a_nonlinear_model_against_the_grid_filter():
    model = fc.Model(
        drift=lambda t, x, m: np.sin(x + t) - x + m.s,
        diffusion=lambda x, m: 0.8 + 0.2 * np.cos(x - m.s),
        common_diffusion=lambda x: 0.5 * np.cos(x),
        sensor=lambda x, m: 2 * np.tanh(x) - m.s,
        initial=0.3,
        measure={"s": fc.Mean(np.sin)},
    )
    dy = np.array([0.3, -0.2, 0.5, np.nan, 0.1, -0.6, 0.4, 0.2])
    exact, _ = oracles.grid_filter(
        dy,
        0.15,
        drift=lambda t, x, m: np.sin(x + t) - x + m,
        sigma1=lambda t, x, m: 0.8 + 0.2 * np.cos(x - m),
        sigma2=lambda t, x, m: 0.5 * np.cos(x),
        h=lambda t, x, m: 2 * np.tanh(x) - m,
        grid=np.linspace(-9, 9, 361),
        statistic=np.sin,
        m0=0.3,
    )
    data = fc.Observations.from_increments(dy, dt=0.15)
    runs = [
        fc.run_filter(model, data, 20_000, dt=np.inf, seed=s, ess_threshold=0.9) for s in range(20)
    ]
    assert_within_error([(run.mean, run.var, run.log_mass) for run in runs], np.array(exact))


def test_without_a_sensor_the_cloud_shares_the_common_noise_and_keeps_its_weights():
    data = fc.Observations.from_path([0.0, 0.5, -0.25, 1.0], dt=0.5)
    for dt in (None, 0.1):
        run = fc.run_filter(fc.Model(common_diffusion=2.0, initial=1), data, 100, dt=dt)
        np.testing.assert_allclose(run.mean, 1 + 2 * data.values, atol=1e-12)
        np.testing.assert_allclose([run.var, run.log_mass, run.ess - 100], 0, atol=1e-12)
        noise = -np.sum(data.increments**2 / 0.5 + np.log(np.pi)) / 2
        assert run.log_likelihood == pytest.approx(noise)


def test_the_weights_that_make_the_measure_stay_until_the_gap_ends():
    model = fc.Model(
        drift=lambda m: (0.0, m.mean[0]),
        sensor=lambda x: x[0],
        initial=fc.Cloud([[0, 0], [1, 0]]),
        measure={"mean": fc.Mean()},
    )
    run = fc.run_filter(model, fc.Observations.from_increments([1, 0], dt=1), 2, dt=0.25)
    posterior = 1 / (1 + np.exp(-0.5))
    np.testing.assert_allclose(run.mean[:, 1], [0, 0.5, 0.5 + posterior])


def test_a_long_record_keeps_its_likelihood():
    model = fc.Model(sensor=lambda x: x, initial=fc.Cloud([100.0, 100.0 + 1e-3]))
    dy = np.random.default_rng(0).normal(100, 1, 20_000)
    run = fc.run_filter(model, fc.Observations.from_increments(dy, dt=1), 2, resample=None)
    each = [-np.sum((dy - x) ** 2 + np.log(2 * np.pi)) / 2 for x in (100, 100 + 1e-3)]
    assert run.log_likelihood == pytest.approx(np.logaddexp(*each) - np.log(2), rel=1e-12)


@pytest.mark.parametrize("diffusion", [0.6, lambda x: 0.6 + 0 * x], ids=["constant", "varying"])
def test_one_step_has_the_variance_of_its_diffusion(diffusion):
    n, model = 10**6, fc.Model(drift=lambda x: -x, diffusion=diffusion, initial=1.0)
    result = fc.run_filter(
        model, fc.Observations.from_increments([0.0], dt=0.25), n, dt=0.25, seed=1
    )
    assert result.var[-1] == pytest.approx(0.6**2 * 0.25, rel=4 * (2 / n) ** 0.5)
