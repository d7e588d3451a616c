"""method="kalman", against Kalman's filter for the members' own moments and for the true law."""

import tracemalloc

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import fastcmv as fc
from tests.filtering import test_holes as holes
from tests.oracles import assert_within_error, kalman_of_increments, kalman_rts, linear_gaussian

samples = fc.Observations.from_samples
F = np.array([[0.9, 0.3], [-0.2, 0.8]])
H = np.array([[1.0, 0.0], [0.5, 1.0], [0.0, -2.0]])
NOISE = np.array([[0.5, 0.0, 0.0], [0.3, 0.4, 0.0], [0.1, -0.2, 0.7]])
Y = np.array([[1.0, 0.2, 1.0], [0.1, np.nan, -1.0], [np.nan] * 3, [-0.6, 0.4, 0.3], [0.3, -0.9, 2]])
LINEAR = fc.Model(
    transition=lambda x, z, p: F @ x + p.q * z,
    sensor=lambda x: H @ x,
    sensor_noise=NOISE,
    initial=lambda rng, n: rng.normal(size=(n, 2)),
    params={"q": 0.5},
)


def kalman(model, data, n, **options):
    return fc.run_filter(model, data, n, **{"method": "kalman", "seed": 1} | options)


def check(model, data, mean, var, log_likelihood, **options):
    runs = [kalman(model, data, 8000, seed=seed, **options) for seed in range(16)]
    assert_within_error([run.mean for run in runs], mean)
    assert_within_error([run.var for run in runs], var)
    assert_within_error([run.log_likelihood for run in runs], log_likelihood)
    assert (runs[0].ess == 8000).all()
    return runs


@pytest.mark.parametrize("n", [2, 3, 7, 1300])  # two members are fewer than the channels
def test_without_noise_it_is_kalman_from_the_members_moments(n):
    model = LINEAR.with_params(q=0.0)
    start = fc.Filter(model, n, seed=1).cloud.x
    exact = kalman_rts(Y, F, 0 * F, H, NOISE @ NOISE.T, start.mean(axis=0), np.cov(start.T))
    found = kalman(model, samples(Y), n, inflation=1)
    assert_allclose(found.mean, exact.mean, atol=1e-10)
    assert_allclose(found.var * n / (n - 1), exact.cov.diagonal(0, 1, 2), atol=1e-10)
    assert found.log_likelihood == pytest.approx(exact.loglik, abs=1e-9)
    inflated = kalman(model, samples(Y), n, inflation=1.5)
    assert_allclose(inflated.var[0], 1.5**2 * found.var[0])


def test_samples():
    exact = kalman_rts(Y, F, np.eye(2) / 4, H, NOISE @ NOISE.T, np.zeros(2), np.eye(2))
    runs = check(LINEAR, samples(Y), exact.mean, exact.cov.diagonal(0, 1, 2), exact.loglik)
    quasi = [kalman(LINEAR, samples(Y), 8000, seed=seed, qmc=True) for seed in range(16)]
    errors = [np.square([run.mean - exact.mean for run in each]).mean() for each in (quasi, runs)]
    assert errors[0] < errors[1] / 2


@pytest.mark.slow
def test_a_path_with_common_noise_and_the_measure():
    given = {"a": -0.5, "abar": 0.8, "s1": 0.7, "s2": 0.6, "c": 2.0, "cbar": -0.4, "p0": 0.5}
    exact = linear_gaussian(Y[:, 0], 0.25, **given)
    data = fc.Observations.from_increments(Y[:, 0], dt=0.25)
    model = fc.models.LinearGaussian(**given, m0=0.0)
    runs = [kalman(model, data, 8000, seed=seed, dt=0.25) for seed in range(16)]
    assert_within_error([run.mean for run in runs], exact.mean)
    assert_within_error([run.var for run in runs], exact.var)
    assert_within_error([run.log_mass for run in runs], exact.loglik)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_path_with_a_matrix_of_noise_and_missing_increments(steps):
    times = 0.1 * np.arange(6)
    exact = kalman_of_increments(
        Y[:, :2] / 3,
        times,
        steps,
        a=np.array([[holes.A]]),
        s1=np.array([[holes.SIGMA]]),
        s2=holes.COMMON[None],
        c=holes.SENSOR[:, None],
        noise=lambda t: holes.CORRELATED,
        m0=np.zeros(1),
        p0=np.eye(1),
    )
    data = fc.Observations.from_increments(Y[:, :2] / 3, times)
    moments = exact.mean[:, 0], exact.var[:, 0]
    check(holes.MODELS["common"], data, *moments, exact.loglik[-1], dt=0.1 / steps)


@pytest.mark.parametrize(
    ("name", "steps"), [("correlated", 3), ("common", 1), ("common", 3), ("common cells", 1)]
)
def test_holes_and_cells(name, steps):
    model = holes.MODELS[name]
    y = holes.path_with_holes(model, steps)
    data = fc.Observations.from_path(y, dt=holes.DT)
    runs = [kalman(model, data, 8000, seed=seed, dt=holes.DT / steps) for seed in range(16)]
    found = [(run.mean[-1], run.var[-1], run.log_likelihood) for run in runs]
    assert_within_error(found, np.array(holes.exact(model, y, steps)))


@pytest.mark.slow
def test_fit():
    y = np.random.default_rng(0).normal(size=(150, 2)) @ H.T
    rest = H, NOISE @ NOISE.T, np.zeros(2), np.eye(2)
    best = optimize.minimize_scalar(
        lambda q: -kalman_rts(y, F, q**2 * np.eye(2), *rest).loglik, bounds=(0.1, 3)
    )
    found = fc.fit(LINEAR, samples(y), 500, {"q": (0.1, 3)}, method="kalman", seed=1)
    assert found.params["q"] == pytest.approx(best.x, abs=0.03)  # half a standard error


def test_a_weighted_initial_cloud():
    x = np.linspace(-6, 6, 8000)
    model = fc.Model(sensor=lambda x: x, initial=fc.Cloud(x, np.exp(-(x**2) / 2)))
    found = kalman(model, samples([1.0]), 8000, dt=1)
    assert (found.mean[0], found.var[0]) == pytest.approx((0.5, 0.5), abs=0.01)


def lorenz96(x):
    def rate(x):
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8.0

    a = rate(x)
    b = rate(x + 0.025 * a)
    c = rate(x + 0.025 * b)
    return x + 0.05 / 6 * (a + 2 * b + 2 * c + rate(x + 0.05 * c))


def chaos(rows):
    """A model whose initial law is the attractor's, a true path, and its samples."""
    rng = np.random.default_rng(0)
    states = [8 + rng.normal(size=40)]
    for _ in range(300 + rows):
        states.append(lorenz96(states[-1]))
    truth = np.array(states[-rows:])
    model = fc.Model(
        transition=lorenz96,
        sensor=lambda x: x,
        initial=lambda rng, n: rng.normal(2.3, 3.6, (n, 40)),
    )
    return model, truth, samples(truth + rng.normal(size=truth.shape))


def test_lorenz96_with_nothing_tuned():
    model, truth, data = chaos(1500)
    for seed in range(3):
        found = kalman(model, data, 40, seed=seed)
        assert np.sqrt(np.square(found.mean - truth).mean(axis=1))[300:].mean() < 0.2


def test_too_few_members_say_that_they_have_lost_the_state():
    model, truth, data = chaos(300)
    with pytest.warns(fc.DegeneracyWarning, match="8 members"):
        found = kalman(model, data, 8)
    assert found.degenerate[-1]
    assert np.std(found.mean[-50:] - truth[-50:]) > 2


@pytest.mark.slow
def test_memory_is_linear_in_the_components():
    def peak(d):
        model = fc.Model(diffusion=np.ones(d), sensor=lambda x: x, initial=np.zeros(d))
        data = samples(np.zeros((3, d)))
        kalman(model, data, 40, dt=1)
        tracemalloc.start()
        kalman(model, data, 40, dt=1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4000) < 4.5 * peak(1000)


def test_the_same_bits_however_it_is_run(tmp_path):
    n = 20_000
    whole = kalman(LINEAR, samples(Y), n)
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert_array_equal(kalman(LINEAR, samples(Y), n).mean, whole.mean)
    finally:
        numba.set_num_threads(threads)

    live = fc.Filter(LINEAR, n, method="kalman", seed=1)
    live.update(samples(Y[:2]))
    live.save(tmp_path / "half.npz")
    rest = fc.Filter.load(tmp_path / "half.npz", LINEAR).update(samples(Y[2:], [2, 3, 4]))
    assert_array_equal(rest.mean, whole.mean[2:])
    assert rest.log_likelihood == whole.log_likelihood

    small = kalman(LINEAR, samples(Y), 50)
    for each in fc.run_many([(LINEAR, samples(Y), 50, {"method": "kalman", "seed": 1})] * 9):
        assert_array_equal(each.var, small.var)
    compiled = LINEAR.compile(method="kalman", kind="samples")
    state = compiled.start(50, seed=1)
    for t, y in enumerate(Y):
        compiled.step(state, float(t), y)
    assert_array_equal(state.mean, small.mean[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inflation": 0.9}, "inflation must be"),
        ({"inflation": 1.1, "method": "auto"}, "inflation is for"),
        ({"jitter": True}, "never resamples"),
        ({"scheme": "order2"}, "weighs none"),
        ({"n_particles": 1}, "2 or more"),
        ({"model": fc.Model(log_density=lambda x: x, initial=0.0)}, "needs a sensor"),
    ],
)
def test_refusals(options, message):
    given = {"model": LINEAR, "observations": samples(Y), "n_particles": 9, "method": "kalman"}
    with pytest.raises(ValueError, match=message):
        fc.run_filter(**given | options)
