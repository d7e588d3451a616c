"""Automatic jitter: right with little or no noise in the state, and harmless."""

import numpy as np
import pytest
from scipy import special, stats

import fastcmv as fc
from fastcmv._engine.methods.local_jitter import LocalJitter, balanced
from tests.oracles import kalman_rts

samples = fc.Observations.from_samples
FLOW = np.kron(np.eye(2), [[1, 1], [0, 1.0]])
SEEN = np.eye(4)[[0, 2]]
START = np.array([0, 1, 0, 1.0])
SPREAD = np.diag([1, 0.1, 1, 0.1])
TARGET = fc.Model(
    transition=lambda x, z, p: FLOW @ x + p.noise * z,
    sensor=lambda x: (x[0], x[2]),
    initial=stats.multivariate_normal(START, SPREAD),
    params={"noise": 0.0},
)


def track(noise):
    model = TARGET.with_params(noise=noise)
    data = fc.simulate(model, 149, kind="samples", seed=5).observations
    exact = kalman_rts(data.values, FLOW, noise**2 * np.eye(4), SEEN, np.eye(2), START, SPREAD)
    return model, data, exact.mean, exact.cov.diagonal(0, 1, 2)


@pytest.mark.parametrize(("noise", "qmc"), [(0.0, False), (0.001, False), (0.0, True)])
def test_a_quiet_target_agrees_with_kalman(noise, qmc):
    model, data, mean, var = track(noise)
    result = fc.run_filter(model, data, 10_000, seed=1, qmc=qmc)
    assert np.sqrt(np.mean((result.mean - mean) ** 2 / var)) < 0.35
    assert np.abs(np.log(result.var / var)).mean() < np.log(1.2)
    assert result.jittered.any()


def test_without_jitter_the_run_says_that_it_has_drained():
    model, data, mean, var = track(0.0)
    with pytest.warns(fc.DegeneracyWarning, match="drained the cloud at t = .*jitter=None"):
        result = fc.run_filter(model, data, 10_000, seed=1, jitter=False)
    assert np.sqrt(np.mean((result.mean - mean) ** 2 / var)) > 1
    assert not result.jittered.any()


def test_jitter_gives_the_same_bits_through_checkpoints(tmp_path):
    model, data, _, _ = track(0.0)
    whole = fc.run_filter(model, data, 3000, seed=1)
    live = fc.Filter(model, 3000, seed=1)
    for rows in np.array_split(np.arange(len(whole)), 30):
        piece = live.update(samples(data.values[rows], data.times[rows]))
        np.testing.assert_array_equal(piece.mean, whole.mean[rows])
        live.save(tmp_path / "filter")
        live = fc.Filter.load(tmp_path / "filter", model)
    assert whole.jittered.sum() > 5


def test_modes_whole_numbers_and_bounds_survive_a_run():
    """The state is a size whose sign is not seen, a count, a rate near 0 and a share near 0.8."""
    model = fc.Model(
        transition=lambda x: x,
        sensor=lambda x: (abs(x[0]), x[1], x[2], x[3]),
        sensor_noise=[1.0, 8.0, 1.0, 1.0],
        initial=[stats.norm(0, 2), stats.poisson(4), stats.expon(), stats.uniform(0.2, 0.6)],
    )
    y = [2.0, 4.0, 0.0, 0.8] + [1, 8, 1, 1] * np.random.default_rng(0).normal(size=(200, 4))
    result = fc.run_filter(model, samples(y), 10_000, seed=1)
    size, count, rate, share = result.final.x.T
    assert len(np.unique(size)) > 5000
    assert np.abs(np.abs(size) - y[:, 0].mean()).max() < 6 / 200**0.5
    assert 0.25 < result.final.weights @ (size > 0) < 0.75
    assert (count == np.round(count)).all()
    assert rate.min() > 0
    assert share.max() <= 0.8
    centre = y[:, 2].mean() - 1 / 200
    exact = stats.truncnorm(-centre * 200**0.5, np.inf, centre, 200**-0.5)
    assert abs(result.mean[-1, 2] - exact.mean()) < 0.35 * exact.std()
    assert 1 / 1.4 < result.var[-1, 2] / exact.var() < 1.4


def test_the_move_keeps_the_moments_and_a_linear_constraint():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 4000)) + 30 * rng.integers(3, size=4000)
    x = np.array([a, b, 5 - a - b])
    jitter = LocalJitter(x, np.full(4000, 1 / 4000), np.ones(3), x, lambda own: own[None], 0)
    new = jitter.spread(x, rng.normal(size=x.shape), 0.8, 1)
    assert 0.5 < np.abs(new - x)[0].mean() < 1  # on the scale of one mode
    np.testing.assert_allclose(new.sum(axis=0), 5, atol=1e-9)
    np.testing.assert_allclose(new.mean(axis=1), x.mean(axis=1), atol=0.01)
    np.testing.assert_allclose(np.cov(new), np.cov(x), rtol=0.001)


def test_balanced_normals_have_exact_moments_unless_they_are_few():
    x, z = np.random.default_rng(0).normal(size=(2, 3, 500))
    new = balanced(z, x, lambda own: own[None])
    np.testing.assert_allclose(new.mean(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(new @ np.r_[new, x].T / 500, np.eye(3, 6), atol=1e-12)
    assert np.abs(new - z).mean() < 0.15
    few = z[:, :20]
    np.testing.assert_array_equal(balanced(few, x[:, :20], lambda own: own[None]), few)


@pytest.mark.slow
def test_twenty_sharp_channels_with_holes_agree_with_kalman():
    """The optimal proposal alone has a root mean square error of about 3 here."""
    model = fc.Model(
        transition=lambda x, z: 0.9 * x + z,
        sensor=lambda x: x,
        sensor_noise=0.01,
        initial=lambda rng, n: rng.normal(0, 2, (n, 20)),
    )
    rng = np.random.default_rng(1)
    x = [rng.normal(0, 2, 20)]
    for _ in range(49):
        x.append(0.9 * x[-1] + rng.normal(size=20))
    y = x + 0.01 * rng.normal(size=(50, 20))
    y[rng.random(y.shape) < 0.25] = np.nan
    eye = np.eye(20)
    exact = kalman_rts(y, 0.9 * eye, eye, eye, 1e-4 * eye, np.zeros(20), 4 * eye)
    for seed in range(10, 13):
        result = fc.run_filter(model, samples(y), 2000, seed=seed)
        assert abs(result.log_likelihood - exact.loglik) < 1
        assert result.ess.min() > 400


@pytest.mark.slow
def test_parameters_in_the_state_agree_with_a_grid_on_average():
    """One run's mean has a noise of about 0.3 standard deviations, so four are averaged."""
    rng = np.random.default_rng(0)
    x = [0.0]
    for _ in range(999):
        x.append(0.9 * x[-1] + 0.5 * rng.normal())
    y = x + rng.normal(size=1000)

    grid = np.reshape(np.meshgrid(np.linspace(0.5, 0.999, 80), np.linspace(-2, 0.5, 80)), (2, -1))
    keep, log_noise = grid
    log_posterior = stats.norm.logpdf(log_noise, -0.5, 1)
    mean = 0.0
    var = 1.0
    for value in y:  # Kalman's filter at each point
        log_posterior -= 0.5 * ((value - mean) ** 2 / (var + 1) + np.log(var + 1))
        mean = keep * (mean + var / (var + 1) * (value - mean))
        var = keep**2 * var / (var + 1) + np.exp(2 * log_noise)
    weights = special.softmax(log_posterior)
    exact_mean = grid @ weights
    exact_var = grid**2 @ weights - exact_mean**2

    model = fc.Model(
        transition=lambda x, z: (x[1] * x[0] + np.exp(x[2]) * z[0], x[1], x[2]),
        log_density=lambda x, y: fc.logpdf.normal(y, x[0], 1.0),
        initial=[stats.norm(), stats.uniform(0, 1), stats.norm(-0.5, 1)],
    )
    runs = [fc.run_filter(model, samples(y), 10_000, seed=seed) for seed in range(4)]
    errors = np.mean([run.mean[-1, 1:] for run in runs], axis=0) - exact_mean
    ratios = np.mean([run.var[-1, 1:] for run in runs], axis=0) / exact_var
    assert (np.abs(errors) < 0.35 * np.sqrt(exact_var)).all()
    assert (np.abs(np.log(ratios)) < np.log(1.4)).all()
