"""Guided rows: right on sharp data, unbiased, and the same however the run is driven."""

import numba
import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from tests.oracles import assert_within_error, kalman_of_increments, kalman_rts

samples = fc.Observations.from_samples
D = 8
EYE = np.eye(D)
CHANNELS = fc.Model(
    drift=lambda x, p: -p.rate * x,
    diffusion=np.ones(D),
    sensor=lambda x: x,
    sensor_noise=lambda p: p.noise,
    initial=lambda rng, n: rng.normal(0, 1.5, (n, D)),
    params={"rate": 0.7, "noise": 0.01},
)
QUIET_PATH = fc.Model(
    drift=lambda x: -x, diffusion=1, sensor=lambda x: x, sensor_noise=1e-3, initial=stats.norm()
)


def channels(rows, steps=1, noise=0.01, missing=0.0):
    """Data of `CHANNELS` with so many steps a gap, and Kalman's answer."""
    keep = 1 - 0.7 / steps
    f = keep**steps
    q = np.sum(keep ** (2 * np.arange(steps))) / steps
    rng = np.random.default_rng(1)
    x = [rng.normal(0, 1.5, D)]
    for _ in range(rows - 1):
        x.append(f * x[-1] + q**0.5 * rng.normal(size=D))
    y = x + noise * rng.normal(size=(rows, D))
    y[rng.random(y.shape) < missing] = np.nan
    return y, kalman_rts(y, f * EYE, q * EYE, EYE, noise**2 * EYE, np.zeros(D), 2.25 * EYE)


def assert_near(result, mean, var, log_likelihood):
    assert abs(result.log_likelihood - log_likelihood) < 1
    assert np.sqrt(np.mean((result.mean - mean) ** 2 / var)) < 0.15
    assert np.mean(result.var / var) == pytest.approx(1, abs=0.1)


def assert_same_bits(whole, *pieces):
    for name in ("mean", "var", "ess", "log_mass", "guided", "jittered"):
        joined = np.concatenate([getattr(piece, name) for piece in pieces])
        np.testing.assert_array_equal(joined, getattr(whole, name))


@pytest.mark.parametrize(("steps", "missing"), [(1, 0.0), (1, 0.3), (25, 0.3)])
def test_sharp_channels_agree_with_kalman(steps, missing):
    y, exact = channels(20, steps, missing=missing)
    result = fc.run_filter(CHANNELS, samples(y), 2000, dt=1 / steps, seed=1)
    assert_near(result, exact.mean, exact.cov.diagonal(0, 1, 2), exact.loglik)
    assert result.guided.all()
    assert not result.jittered[0]  # the initial law is guided exactly


def test_the_bootstrap_filter_fails_there_and_says_so():
    y, exact = channels(5)
    with pytest.warns(fc.DegeneracyWarning, match='collapsed at t = 0.*method="auto"'):
        result = fc.run_filter(CHANNELS, samples(y), 2000, dt=1, seed=1, method="bootstrap")
    assert result.log_likelihood < exact.loglik - 1000
    assert result.degenerate.all()
    assert not result.guided.any()


def test_a_healthy_run_keeps_the_bits_of_the_bootstrap_filter():
    model = CHANNELS.with_params(noise=3.0)
    data = samples(channels(200, noise=3.0)[0])
    auto, plain = (
        fc.run_filter(model, data, 2000, dt=1, seed=1, method=each)
        for each in ("auto", "bootstrap")
    )
    assert auto.resampled.sum() > 20
    assert_same_bits(plain, auto)


def test_pieces_checkpoints_threads_batches_and_loops_give_the_same_bits(tmp_path):
    y = channels(12, 2, missing=0.2)[0]
    y[:7, 1:] = np.nan
    y[:7, 0] = [np.nan] * 6 + [0.1]  # so the first collapse comes long after the last copy
    options = {"dt": 0.5, "seed": 3}
    whole = fc.run_filter(CHANNELS, samples(y), 3000, **options)
    assert whole.guided[7:].all() and not whole.guided[:7].any()  # one poor row is let pass

    live = fc.Filter(CHANNELS, 3000, **options)
    pieces = []
    for rows in np.split(np.arange(12), [3, 8, 9]):
        pieces.append(live.update(samples(y[rows], rows)))
        live.save(tmp_path / "filter")
        live = fc.Filter.load(tmp_path / "filter", CHANNELS)
    assert_same_bits(whole, *pieces)

    runs = [(CHANNELS, samples(y), 3000, options | {"seed": seed}) for seed in range(6)]
    assert_same_bits(whole, fc.run_many(runs)[3])

    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert_same_bits(whole, fc.run_filter(CHANNELS, samples(y), 3000, **options))
    finally:
        numba.set_num_threads(threads)

    compiled = CHANNELS.compile(dt=0.5, kind="samples")
    state = compiled.start(3000, seed=3)
    for t, row in enumerate(y):
        compiled.step(state, float(t), row)
    assert state.log_likelihood == whole.log_likelihood


def test_innovations_and_qmc_stay_right_on_guided_rows():
    y, exact = channels(40, 2)
    scores = fc.innovations(CHANNELS, samples(y), 2000, dt=0.5, seed=1)
    predicted = (y[1:] - 0.65**2 * exact.mean[:-1]) / np.sqrt(0.5 * (1 + 0.65**2))
    assert np.sqrt(np.mean((scores[1:] - predicted) ** 2)) < 0.08
    result = fc.run_filter(CHANNELS, samples(y), 2000, dt=0.5, seed=1, qmc=True)
    assert_near(result, exact.mean, exact.cov.diagonal(0, 1, 2), exact.loglik)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_path_with_little_noise_agrees_with_kalman(steps):
    one = np.ones((1, 1))
    model = QUIET_PATH
    times = np.linspace(0, 2, 41)
    data = fc.simulate(model, dt=0.05 / steps, times=times, seed=1).observations
    dy = np.diff(data.values).reshape(-1, 1)
    matrices = {"a": -one, "s1": one, "s2": 0 * one, "c": one, "noise": lambda t: 1e-3 * one}
    exact = kalman_of_increments(dy, times, steps, **matrices, m0=np.zeros(1), p0=one)
    result = fc.run_filter(model, data, 2000, dt=0.05 / steps, seed=2)
    assert_near(result, exact.mean[:, 0], exact.var[:, 0], exact.loglik[-1])
    assert result.guided.any()


# One nonlinear model, with clutter, a measure term, and a sensor that cannot tell x from -x.

GRID = np.linspace(-7, 7, 2801)
SQUARES = np.array([1.2, 0.5, 9.0, 2.0, 0.8, 1.5])


def move(x, z, m):
    return 0.6 * x + 0.3 * np.sin(2 * x) + 0.2 * m.mean + 0.3 + np.sqrt(0.5 + 0.1 * x * x) * z


def square_with_clutter(x, y, p):
    peak = np.exp(-0.5 * ((y - x * x) / p.noise) ** 2) / (p.noise * np.sqrt(2 * np.pi))
    return np.log(0.9 * peak + 0.1 / 10)


SQUARED = fc.Model(
    transition=move,
    log_density=square_with_clutter,
    initial=stats.logistic(0.3, 0.5),
    measure={"mean": fc.Mean()},
    params={"noise": 0.02},
)


def on_grid(ys):
    class Known:
        noise = 0.02

    masses = stats.logistic(0.3, 0.5).pdf(GRID) * (GRID[1] - GRID[0])
    rows = []
    log_likelihood = 0.0
    for y in ys:
        masses = masses * np.exp(square_with_clutter(GRID, y, Known))
        log_likelihood += np.log(masses.sum())
        masses /= masses.sum()
        Known.mean = masses @ GRID
        rows.append((Known.mean, masses @ (GRID - Known.mean) ** 2))
        centres = move(GRID, 0, Known)
        density = stats.norm.pdf(GRID[:, None], centres, move(GRID, 1, Known) - centres)
        masses = density @ masses * (GRID[1] - GRID[0])
    return *np.transpose(rows), log_likelihood


@pytest.mark.slow
def test_two_sharp_modes_with_clutter_and_a_measure_term_agree_with_a_grid():
    result = fc.run_filter(SQUARED, samples(SQUARES), 2000, seed=1, method="guided")
    assert_near(result, *on_grid(SQUARES))
    assert np.median(result.ess) > 700
    assert_near(fc.run_filter(SQUARED, samples(SQUARES), 2000, seed=1), *on_grid(SQUARES))


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")
@pytest.mark.slow
def test_guiding_keeps_the_likelihood_unbiased_with_few_particles():
    def ratios(model, y, log_likelihood, **options):
        data = samples(y)
        runs = [(model, data, 4, {"seed": s, "method": "guided", **options}) for s in range(300)]
        return np.exp([each.log_likelihood - log_likelihood for each in fc.run_many(runs)])

    y, exact = channels(3, 2, noise=0.2)
    assert_within_error(ratios(CHANNELS.with_params(noise=0.2), y, exact.loglik, dt=0.5), 1, 4)
    # One row, since a measure term of few particles is itself biased.
    assert_within_error(ratios(SQUARED, SQUARES[:1], on_grid(SQUARES[:1])[2]), 1, 4)


def test_a_peak_that_no_particle_hits_is_still_found():
    model = SQUARED.with_params(noise=2e-4)
    result = fc.run_filter(model, samples([4.0]), 300, seed=1)
    density = stats.logistic(0.3, 0.5).pdf([-2, 2]).sum() / 4  # of x² at 4
    assert result.log_likelihood == pytest.approx(np.log(0.9 * density + 0.01), abs=0.15)


def test_noise_that_cannot_be_guided_is_served_by_jitter():
    model = fc.Model(
        transition=lambda x, rng: (0.5 * x[0] + rng.normal(), 0.5 * x[1] + rng.normal()),
        sensor=lambda x: x,
        sensor_noise=0.01,
        initial=fc.Cloud(np.random.default_rng(0).normal(size=(20_000, 2))),
    )
    y = np.random.default_rng(1).normal(size=(15, 2))
    eye = np.eye(2)
    exact = kalman_rts(y, 0.5 * eye, eye, eye, 1e-4 * eye, np.zeros(2), eye)
    result = fc.run_filter(model, samples(y), 2000, seed=1)
    assert_near(result, exact.mean, exact.cov.diagonal(0, 1, 2), exact.loglik)
    assert result.jittered.all()


@pytest.mark.slow
def test_smoothing_follows_guided_and_jittered_rows():
    y, exact = channels(15, 2, missing=0.3)
    smoothed = fc.smooth(CHANNELS, samples(y), 2000, dt=0.5, seed=1)
    var = exact.smooth_cov.diagonal(0, 1, 2)
    assert np.sqrt(np.mean((smoothed.mean - exact.smooth_mean) ** 2 / var)) < 0.2
    assert np.mean(smoothed.var / var) == pytest.approx(1, abs=0.2)

    # On a path of one step a gap, an increment is a sharp sample of the state at the gap's start.
    truth = fc.simulate(QUIET_PATH, 1, 0.05, seed=1)
    smoothed = fc.smooth(QUIET_PATH, truth.observations, 2000, dt=0.05, seed=2)
    sd = 1e-3 / 0.05**0.5
    assert np.abs(smoothed.mean[:-1] - np.diff(truth.observations.values) / 0.05).max() < 0.35 * sd
    assert np.abs(np.log(smoothed.var[:-1] / sd**2)).max() < np.log(1.4)
