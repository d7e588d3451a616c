"""Smoothing where the paths would merge: against Rauch, Tung and Striebel, or a grid."""

import functools

import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from tests.filtering import test_holes as holes
from tests.methods.test_kalman import chaos
from tests.oracles import kalman_rts

samples = fc.Observations.from_samples


def assert_close(found, mean, var):
    """In every component, over the rows: well inside 0.35 deviations, and a factor of 1.4."""
    errors = (found[0] - mean) / np.sqrt(var), np.log(found[1] / var)
    assert np.sqrt(np.mean(errors[0] ** 2, axis=0)).max() < 0.25
    assert np.sqrt(np.mean(errors[1] ** 2, axis=0)).max() < np.log(1.25)


def moments(smoothed):
    return smoothed.mean, smoothed.var


def linear_case(f, q, h, noise, rows):
    """Samples of a linear model that starts from standard normals, and its oracle."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=len(f))
    y = np.empty((rows, len(h)))
    for row in range(rows):
        y[row] = h @ x + noise * rng.normal(size=len(h))
        x = rng.multivariate_normal(f @ x, q)

    def oracle(stop=rows):
        covariance = noise**2 * np.eye(len(h))
        exact = kalman_rts(y[:stop], f, q, h, covariance, np.zeros(len(f)), np.eye(len(f)))
        return np.array([exact.smooth_mean, exact.smooth_cov.diagonal(0, 1, 2)])

    return samples(y), oracle


WIDE = fc.Model(
    drift=lambda x: -0.04 * x,
    diffusion=np.full(10, 0.2),
    sensor=lambda x: x,
    sensor_noise=3.0,
    initial=lambda rng, n: rng.normal(size=(n, 10)),
)
TRACK = fc.Model(
    drift=lambda x: (x[1], 0.0),
    diffusion=lambda p: (0.0, p.q),
    sensor=lambda x: (x[0],),
    initial=lambda rng, n: rng.normal(size=(n, 2)),
    sensor_noise=lambda p: p.noise,
    params={"q": 0.1, "noise": 1.0},
)


def track_case(q, rows):
    return linear_case(np.array([[1, 1], [0, 1.0]]), np.diag([0, q**2]), np.eye(2)[:1], 1.0, rows)


@pytest.mark.parametrize(("n", "method"), [(5000, "auto"), (400, "kalman")])
def test_ten_components_with_substeps(n, method):
    one = np.eye(10)
    data, oracle = linear_case(0.98**2 * one, 0.02 * (1 + 0.98**2) * one, one, 3.0, 150)
    found = fc.smooth(WIDE, data, n, dt=0.5, seed=1, method=method)
    assert_close(moments(found), *oracle())
    assert len(np.unique(found.paths[:, 0, 0])) == 100


@pytest.mark.parametrize("options", [{}, {"qmc": True}, {"jitter": 0.1}])
def test_singular_noise(options):
    data, oracle = track_case(0.1, 200)
    found = fc.smooth(TRACK, data, 4000, dt=1, seed=1, **options)
    assert_close(moments(found), *oracle())
    position, velocity = np.moveaxis(found.paths, 2, 0)
    assert np.diff(position) == pytest.approx(velocity[:, :-1], abs=1e-6)


@pytest.mark.parametrize("lag", [None, 20])
def test_jitter_is_no_move_of_the_model(lag):
    data, oracle = track_case(0.0, 21)
    found = fc.smooth(TRACK.with_params(q=0.0), data, 10_000, dt=1, seed=1, jitter=0.3, lag=lag)
    assert found.filtered.jittered.any()
    assert_close(moments(found), *oracle())


@pytest.mark.slow
@pytest.mark.parametrize("lag", [None, 200])
@pytest.mark.parametrize(("q", "noise"), [(0.0, 1.0), (1.0, 0.01), (0.0, 0.01)])
def test_rows_that_the_default_method_guides_or_jitters(q, noise, lag):
    f = np.array([[1, 1], [0, 1.0]])
    data, oracle = linear_case(f, np.diag([0, q**2]), np.eye(2)[:1], noise, 150)
    found = fc.smooth(TRACK.with_params(q=q, noise=noise), data, 10_000, dt=1, seed=1, lag=lag)
    assert (found.filtered.jittered | found.filtered.guided).any()
    assert_close(moments(found), *oracle())


@pytest.mark.parametrize("method", ["bootstrap", "kalman"])
def test_a_lag_whose_ancestors_merge(method):
    data, oracle = track_case(0.5, 80)
    exact = np.stack([oracle(row + 41)[:, row] for row in range(80)], axis=1)
    model = TRACK.with_params(q=0.5)
    assert_close(moments(fc.smooth(model, data, 1000, dt=1, lag=40, seed=1, method=method)), *exact)


@pytest.mark.parametrize(
    ("name", "options"), [("common cells", {}), ("common", {"method": "kalman"}), ("common", {})]
)
def test_paths_with_holes(name, options):
    model = holes.MODELS[name]
    y = holes.path_with_holes(model)
    exact = np.array([holes.exact(model, y, row=row)[:2] for row in range(len(y))])
    data = fc.Observations.from_path(y, dt=holes.DT)
    assert_close(moments(fc.smooth(model, data, 2000, dt=holes.DT, seed=1, **options)), *exact.T)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"method": "kalman"}, {"lag": 100}])
def test_a_member_of_a_crowd_with_hidden_common_noise(options):
    """The member and the crowd's mean are a linear model of two components."""
    model = fc.Model(
        drift=lambda x, m: 0.4 * m.mean - 0.5 * x,
        diffusion=0.3,
        common_diffusion=0.4,
        population={"mean": fc.Mean()},
        sensor=lambda x: x,
        initial=stats.norm(),
    )
    f = np.array([[0.5, 0.4], [0, 0.9]])
    y = np.random.default_rng(0).normal(size=(100, 1))
    noise = 0.16 + np.diag([0.09, 0])
    exact = kalman_rts(y, f, noise, np.eye(2)[:1], np.eye(1), np.zeros(2), np.diag([1.0, 0]))
    found = fc.smooth(model, samples(y[:, 0]), 1000, dt=1, seed=1, **options)
    assert_close(moments(found), exact.smooth_mean[:, 0], exact.smooth_cov[:, 0, 0])


def test_kalman_smooths_chaos_with_no_more_members_than_components():
    model, truth, data = chaos(800)
    found = fc.smooth(model, data, 40, method="kalman", seed=1)
    errors = [np.sqrt(np.mean((each.mean - truth)[200:] ** 2)) for each in (found, found.filtered)]
    assert errors[0] < 0.7 * errors[1]
    assert 0.5 < np.sqrt(found.var[200:].mean()) / errors[0] < 2


# No harm


def grid_smoother(grid, prior, transition, likelihoods):
    """The law on the grid at each row, by the forward-backward recursion, and its moments."""
    transition = transition / transition.sum(axis=1, keepdims=True)
    laws = []
    for likelihood in likelihoods:
        laws.append(prior * likelihood / (prior @ likelihood))
        prior = laws[-1] @ transition
    for row in range(len(laws) - 2, -1, -1):
        laws[row] = laws[row] * (transition @ (laws[row + 1] / (laws[row] @ transition + 1e-300)))
    laws = np.array(laws)
    return laws, (laws @ grid, laws @ grid**2 - (laws @ grid) ** 2)


def switch(x, z, rng):
    """The first component has narrow modes at ±1. The others only make the cloud sparse."""
    new = 0.9 * x + 0.3 * z
    side = 1.0 if x[0] > 0 else -1.0
    new[0] = (-side if rng.random() < 0.03 else side) + 0.5 * (x[0] - side) + 0.03 * z[0]
    return new


@functools.cache
def switching(d):
    def initial(rng, n):
        return np.c_[
            rng.choice([-1, 1], n) + 0.035 * rng.normal(size=n), rng.normal(size=(n, d - 1))
        ]

    return fc.Model(transition=switch, sensor=lambda x: x, sensor_noise=2.0, initial=initial)


@pytest.mark.parametrize("d", [pytest.param(2, marks=pytest.mark.slow), 8])
def test_narrow_modes_stay_apart(d):
    y = np.random.default_rng(0).normal(0, 2, (200, d))
    y[:, 0] += np.repeat([1, -1, 1, 1, -1], 40)
    grid = np.r_[np.linspace(-1.2, -0.8, 60), np.linspace(0.8, 1.2, 60)]
    side = np.sign(grid)
    within = stats.norm.pdf(grid - side, 0.5 * (grid - side)[:, None], 0.03)
    transition = within * np.where(side == side[:, None], 0.97, 0.03)
    prior = stats.norm.pdf(grid - side, 0, 0.035)
    laws, exact = grid_smoother(grid, prior, transition, stats.norm.pdf(y[:, :1], grid, 2))
    found = fc.smooth(switching(d), samples(y), 5000, n_paths=5000, seed=1)
    assert_close((found.mean[:, 0], found.var[:, 0]), *exact)
    width = np.sqrt(np.mean((np.abs(found.paths[..., 0]) - 1) ** 2))
    assert width == pytest.approx(np.sqrt(np.mean(laws @ (grid - side) ** 2)), rel=0.1)


@pytest.mark.slow
def test_a_lag_over_modes_says_that_it_has_lost_the_law():
    y = np.random.default_rng(0).normal(0, 2, (200, 8))
    with pytest.warns(fc.DegeneracyWarning, match="lag=100 lost the law at t = "):
        fc.smooth(switching(8), samples(y), 3000, lag=100, seed=1)


@pytest.mark.slow
def test_whole_numbers_stay_whole_and_keep_their_total():
    def flow(x, rng):
        moved = rng.binomial(int(x[0]), 0.02) - rng.binomial(int(x[1]), 0.02)
        return x[0] - moved, x[1] + moved

    def initial(rng, n):
        first = rng.binomial(60, 0.1, n)
        return np.c_[first, 60 - first]

    model = fc.Model(
        transition=flow, log_density=lambda x, y: fc.logpdf.normal(y, x[0], 4.0), initial=initial
    )
    y = 30 - 24 * 0.96 ** np.arange(200) + np.random.default_rng(0).normal(0, 4, 200)
    grid = np.arange(61)
    stays = stats.binom.pmf(grid, grid[:, None], 0.98)
    arrives = stats.binom.pmf(grid, 60 - grid[:, None], 0.02)
    transition = np.array([np.convolve(*each)[:61] for each in zip(stays, arrives, strict=True)])
    prior = stats.binom.pmf(grid, 60, 0.1)
    exact = grid_smoother(grid, prior, transition, stats.norm.pdf(y[:, None], grid, 4))[1]
    found = fc.smooth(model, samples(y), 2000, n_paths=2000, seed=1)
    assert_close((found.mean[:, 0], found.var[:, 0]), *exact)
    assert (found.paths == found.paths.round()).all()
    assert (found.paths.sum(axis=2) == 60).all()
    assert found.paths.min() >= 0


def test_a_reflected_walk_stays_positive():
    model = fc.Model(
        diffusion=0.1,
        after_step=lambda x: abs(x),
        sensor=lambda x: x,
        initial=stats.halfnorm(0, 0.3),
    )
    y = np.random.default_rng(0).normal(0, 1, 300)
    grid = np.arange(0.005, 3, 0.01)
    transition = sum(stats.norm.pdf(grid, sign * grid[:, None], 0.1) for sign in (-1, 1))
    prior = stats.halfnorm.pdf(grid, 0, 0.3)
    exact = grid_smoother(grid, prior, transition, stats.norm.pdf(y[:, None], grid))[1]
    found = fc.smooth(model, samples(y), 2000, dt=1, n_paths=2000, seed=1)
    assert_close(moments(found), *exact)
    assert found.paths.min() > 0


@pytest.mark.slow
def test_a_move_that_folds_the_line():
    """The growth model of Kitagawa (1996), whose sensor cannot tell the sign of the state."""

    def centre(x):
        return x / 2 + 25 * x / (1 + x * x)

    model = fc.Model(
        transition=lambda x, z: centre(x) + 3 * z,
        sensor=lambda x: x * x / 20,
        initial=stats.norm(0, 3),
    )
    y = fc.simulate(model, times=np.arange(200.0), seed=1, kind="samples").observations
    grid = np.linspace(-35, 35, 1400)
    likelihoods = stats.norm.pdf(np.reshape(y.values, (-1, 1)), grid**2 / 20)
    transition = stats.norm.pdf(grid, centre(grid)[:, None], 3)
    exact = grid_smoother(grid, stats.norm.pdf(grid, 0, 3), transition, likelihoods)[1]
    assert_close(moments(fc.smooth(model, y, 10_000, seed=1)), *exact)
