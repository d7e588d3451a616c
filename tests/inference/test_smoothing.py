import math

import numba
import numpy as np
import pandas as pd
import pytest

import fastcmv as fc
from tests.oracles import assert_within_error, kalman_rts

Q, H = 1469.1, 15099.0
LEVEL = {
    "log_density": lambda x, y: fc.logpdf.normal(y, x, math.sqrt(H)),
    "initial": lambda rng, n: rng.normal(1120, H**0.5, n),
}
WALK = fc.Model(diffusion=Q**0.5, **LEVEL)
FLOW = np.array([1120, 1160, 963, np.nan, 1160, 1160, 813, 1230, 1370, np.nan, 995, 935.0])


def level_rts(y):
    one = np.eye(1)
    *_, mean, cov, _ = kalman_rts(y[:, None], one, Q * one, one, H * one, [1120.0], H * one)
    return mean[:, 0], cov[:, 0, 0]


def check(model, observations, mean, var, n=5000, **options):
    runs = [fc.smooth(model, observations, n, seed=seed, **options) for seed in range(16)]
    assert_within_error(np.array([run.mean for run in runs]), mean)
    assert_within_error(np.array([run.var for run in runs]), var)
    return runs[0]


def test_nile(data_folder):
    flow = pd.read_csv(data_folder / "nile.csv", index_col="year")["volume"]
    exact = level_rts(flow.to_numpy(float))
    found = check(WALK, fc.Observations.from_samples(flow), *exact, n=20_000, dt=1)
    assert found.to_pandas().index.equals(flow.index)
    assert list(found.to_pandas()) == ["mean", "var"]
    assert len(np.unique(found.paths[:, 0])) > 90  # the paths have not coalesced


@pytest.mark.parametrize("options", [{"dt": 1}, {"dt": 0.25}, {"dt": 1, "resample": None}])
def test_random_walk_with_gaps(options):
    check(WALK, fc.Observations.from_samples(FLOW), *level_rts(FLOW), **options)


@pytest.mark.parametrize("lag", [0, 1, 3, 50])
def test_fixed_lag(lag):
    exact = np.array([np.array(level_rts(FLOW[: i + lag + 1]))[:, i] for i in range(len(FLOW))])
    check(WALK, fc.Observations.from_samples(FLOW), *exact.T, dt=1, lag=lag, ess_threshold=0.8)


def test_transition_with_its_density_an_input_and_reset():
    """x[1] is reset, so it never feeds x[0]; the input only shifts the walk."""
    model = fc.Model(
        transition=lambda x, z, c: (x[0] + 30 * x[1] + c.push + Q**0.5 * z[0], x[1] + z[1]),
        transition_log_density=lambda x, previous, c: (
            fc.logpdf.normal(x[0], previous[0] + 30 * previous[1] + c.push, Q**0.5)
            + fc.logpdf.normal(x[1], previous[1], 1.0)
        ),
        log_density=lambda x, y: fc.logpdf.normal(y, x[0], math.sqrt(H)),
        initial=lambda rng, n: rng.normal((1120, 0), (H**0.5, 1), (n, 2)),
        reset=1,
    )
    push = 40.0 * (np.arange(len(FLOW)) % 3)
    shift, (mean, var) = np.cumsum(push) - push, level_rts(FLOW)
    data = fc.Observations.from_samples(FLOW + shift, t0=0)
    exact = np.c_[mean + shift, 0 * mean], np.c_[var, 1 + 0 * var]
    check(model, data, *exact, inputs={"push": push})


def gaussian_smoother(p, dy, steps, dt):
    """Condition the joint law of the Euler chain, with m held at its filtered value."""
    d, k = p["s2"].shape
    size = d + (d + k) * steps * len(dy)
    unit = iter(np.eye(size + 1)[1:])

    def normals(count):
        return np.array([next(unit) for _ in range(count)])

    def given(x):
        h = np.reshape(seen, (-1, size + 1))
        gain = x[:, 1:] @ np.linalg.pinv(h[:, 1:])
        return x[:, 0] - gain @ h[:, 0], np.square(x - gain @ h)[:, 1:].sum(1)

    constant, seen = np.eye(size + 1)[0], []
    x = np.outer(p["m0"], constant) + p["p0"] ** 0.5 @ normals(d)
    rows = [x]
    for increment in dy:
        residual = -np.outer(increment, constant)
        for _ in range(steps):
            m, db = np.outer(given(x)[0], constant), normals(k) * dt**0.5
            residual += (p["c"] @ x + p["cbar"] @ m) * dt + db
            x = (
                x
                + (p["a"] @ x + p["abar"] @ m) * dt
                + p["s1"] @ normals(d) * dt**0.5
                + p["s2"] @ db
            )
        seen += list(residual[~np.isnan(increment)])
        rows.append(x)
    return np.swapaxes([given(x) for x in rows], 0, 1)


MATRICES = {
    "a": np.array([[-0.5, 0.6], [-0.4, -0.2]]),
    "s1": np.array([[0.7, 0.0], [0.4, 0.5]]),
    "c": np.array([[1.5, 0.0], [0.5, 1.0]]),
    "m0": np.array([1.0, -0.5]),
}
INCREMENTS = np.array([[1.0, 0.2], [0.1, np.nan], [np.nan, np.nan], [-0.6, 0.4], [0.3, -0.9]])


@pytest.mark.parametrize(("steps", "coupling"), [(1, 0.8), (3, 0.0)])
def test_vector_path_with_common_noise_and_the_measure(steps, coupling):
    s2 = np.array([[0.6, -0.3], [0.2, 0.5]])
    model = fc.models.LinearGaussian(**MATRICES, s2=s2, abar=coupling, cbar=-coupling / 2, p0=0.5)
    exact = gaussian_smoother(model.params, INCREMENTS, steps, 0.5 / steps)
    check(model, fc.Observations.from_increments(INCREMENTS, dt=0.5), *exact, dt=0.5 / steps)


@pytest.mark.parametrize("steps", [1, 2])
def test_path_without_common_noise(steps):
    model = fc.Model(
        drift=lambda x: -0.5 * x,
        diffusion=lambda x: 0.7 + 0 * x,
        sensor=lambda x: 2 * x,
        initial=lambda rng, n: rng.normal(1, 0.5**0.5, n),
    )
    p = {"a": -0.5, "abar": 0, "s1": 0.7, "s2": 0, "c": 2, "cbar": 0, "p0": 0.5}
    p = {name: np.full((1, 1), value) for name, value in p.items()} | {"m0": [1.0]}
    exact = gaussian_smoother(p, INCREMENTS[:, :1], steps, 0.5 / steps)[..., 0]
    check(model, fc.Observations.from_increments(INCREMENTS[:, 0], dt=0.5), *exact, dt=0.5 / steps)


def test_vector_samples_with_correlated_noise():
    f, s1, c = np.eye(2) + MATRICES["a"], MATRICES["s1"], MATRICES["c"]
    model = fc.Model(
        drift=lambda x: (-0.5 * x[0] + 0.6 * x[1], -0.4 * x[0] - 0.2 * x[1]),
        diffusion=s1,
        log_density=lambda x, y: (
            fc.logpdf.normal(y[0], 1.5 * x[0], 1.0) + fc.logpdf.normal(y[1], 0.5 * x[0] + x[1], 1.0)
        ),
        initial=lambda rng, n: rng.normal(size=(n, 2)),
    )
    *_, mean, cov, _ = kalman_rts(INCREMENTS, f, s1 @ s1.T, c, np.eye(2), [0.0, 0.0], np.eye(2))
    found = check(
        model, fc.Observations.from_samples(INCREMENTS), mean, cov.diagonal(0, 1, 2), dt=1
    )
    assert found.paths.shape == (100, 5, 2)


@pytest.mark.parametrize("lag", [None, 2])
def test_same_bits_as_the_filter_and_on_one_thread(lag):
    arguments, threads = (WALK, fc.Observations.from_samples(FLOW), 9000), numba.get_num_threads()
    found = fc.smooth(*arguments, dt=1, seed=1, lag=lag)
    assert np.array_equal(found.filtered.mean, fc.run_filter(*arguments, dt=1, seed=1).mean)
    numba.set_num_threads(1)
    try:
        assert np.array_equal(found.mean, fc.smooth(*arguments, dt=1, seed=1, lag=lag).mean)
    finally:
        numba.set_num_threads(threads)


def test_paths_are_those_of_the_moments():
    found = fc.smooth(WALK, fc.Observations.from_samples(FLOW), 1500, dt=1, seed=1, n_paths=1500)
    assert found.paths.mean(axis=0) == pytest.approx(found.mean)
    assert repr(found) == "Smoothed(12 rows to t = 11, 1500 paths)"


def test_a_density_that_denies_the_transition():
    model = fc.Model(
        **LEVEL, transition=lambda x, z: x + z, transition_log_density=lambda x: -np.inf
    )
    with pytest.raises(fc.ModelError, match="transition_log_density is not finite"):
        fc.smooth(model, fc.Observations.from_samples(FLOW), 100, seed=1)


def test_a_history_that_cannot_fit():
    with pytest.raises(ValueError, match=r"without lag=.*more memory"):
        fc.smooth(WALK, fc.Observations.from_samples(np.zeros(10**6)), 10**6, dt=1)
