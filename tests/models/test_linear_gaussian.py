import numpy as np
import pytest

import fastcmv as fc
from tests import oracles
from tests.oracles import assert_within_error

SCALAR = {
    "a": -0.8,
    "abar": 0.5,
    "s1": 0.7,
    "s2": 0.4,
    "c": 1.3,
    "cbar": -0.6,
    "m0": 0.5,
    "p0": 0.3,
}
MODEL = fc.models.LinearGaussian(**SCALAR)
DT = 0.2  # coarse, so that a step taken in the wrong order shows
DY = np.random.default_rng(1).normal(0.1, DT**0.5, 12)
DY[[3, 7, 8]] = np.nan
DATA = fc.Observations.from_increments(DY, dt=DT)


def assert_filters_exactly(model, data, exact, **options):
    runs = [
        fc.run_filter(model, data, 20_000, dt=np.inf, seed=seed, **options) for seed in range(20)
    ]
    for name in exact._fields:
        assert_within_error([getattr(run, name) for run in runs], getattr(exact, name))
    return runs[0]


def full_matrices(**others):
    rng = np.random.default_rng(2)
    shapes = {"a": (3, 3), "abar": (3, 3), "s1": (3, 4), "s2": (3, 2), "c": (2, 3), "cbar": (2, 3)}
    params = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    dy, times = rng.normal(0, 0.4, (8, 2)), np.cumsum(rng.uniform(0.1, 0.3, 9))
    dy[2], dy[4, 0], dy[5, 1] = np.nan, np.nan, np.nan
    params |= {"m0": np.array([0.5, -1, 0]), "p0": 0.3 * np.eye(3) + 0.1, **others}
    return fc.models.LinearGaussian(**params), fc.Observations.from_increments(dy, times)


def test_the_closed_form_agrees_with_the_scalar_recursion():
    exact, oracle = MODEL.exact(DATA), oracles.linear_gaussian(DY, DT, **SCALAR)
    np.testing.assert_allclose(exact[:3], oracle, atol=1e-12)
    noise = -np.nansum(DY**2 / DT + np.log(2 * np.pi * DT)) / 2
    assert exact.log_likelihood == pytest.approx(oracle.loglik[-1] + noise)


def test_the_closed_form_agrees_with_a_joint_kalman_filter():
    model, data = full_matrices(abar=0, cbar=0)
    params = {name: value for name, value in model.params.items() if "bar" not in name}
    oracle = oracles.kalman_of_increments(
        data.increments, data.times, 1, noise=lambda t: np.eye(2), **params
    )
    exact = model.exact(data)
    np.testing.assert_allclose(exact[:2], oracle[:2], atol=1e-12)
    assert exact.log_likelihood == pytest.approx(oracle.loglik[-1])


@pytest.mark.parametrize("method", [None, "systematic", "stratified", "multinomial", "residual"])
def test_the_filter_matches_the_closed_form(method):
    run = assert_filters_exactly(MODEL, DATA, MODEL.exact(DATA), resample=method, ess_threshold=0.9)
    assert run.resampled.tolist() == ((run.ess < 18_000) & (method is not None)).tolist()
    assert run.resampled.any() == (method is not None)


@pytest.mark.parametrize("method", [None, "systematic"])
def test_three_dimensions_with_full_matrices_and_missing_channels(method):
    model, data = full_matrices()
    assert_filters_exactly(model, data, model.exact(data), resample=method, ess_threshold=0.9)


def test_the_change_of_y_across_a_hole():
    model, data = full_matrices()
    y = data.values.copy()
    y[[1, 3, 4], 0] = y[[4, 5, 6], 1] = np.nan
    data = fc.Observations.from_path(y, data.times)
    assert_filters_exactly(model, data, model.exact(data), ess_threshold=0.9)


@pytest.mark.parametrize(
    "params",
    [
        {"a": -1.0, "m0": [1.0, 0.0]},
        {"m0": [0.5], "p0": 0.2, "abar": [[0.3]]},
        {"m0": (1, 0), "a": [-1, -2], "abar": 0.5, "s1": [0.5, 1], "s2": 0.3, "p0": [0.1, 0.4]},
        {"m0": [1, 0], "c": [[1, 2]], "cbar": 0.2, "s1": [[0.5], [1]], "s2": [[0.3], [0.1]]},
        {"m0": [1, 0], "c": [[1, 0], [0, 1], [1, 1]], "s2": 0.4, "p0": [[1, 1], [1, 1]]},
    ],
)
def test_any_mix_of_numbers_vectors_and_matrices_is_simulated_and_filtered(params):
    model = fc.models.LinearGaussian(**params)
    data = fc.simulate(model, 1.0, 0.05, seed=1).observations
    assert data.n_channels == len(model.params["c"])
    assert_filters_exactly(model, data, model.exact(data))


def test_with_params_reads_numbers_and_vectors_as_the_constructor_does():
    model = fc.models.LinearGaussian(m0=[1, 0]).with_params(a=-2, s1=[3, 4])
    assert model.params["a"].tolist() == [[-2, 0], [0, -2]]
    assert model.params["s1"].tolist() == [[3, 0], [0, 4]]
    with pytest.raises(fc.ModelError, match="m0 must keep its shape"):
        model.with_params(m0=1.0)


def test_the_error_falls_as_the_root_of_n():
    sizes, exact = [200, 2000, 20_000], MODEL.exact(DATA).mean
    errors = [
        np.mean([(fc.run_filter(MODEL, DATA, n, seed=s).mean - exact) ** 2 for s in range(60)])
        for n in sizes
    ]
    assert np.polyfit(np.log(sizes), np.log(errors) / 2, 1)[0] == pytest.approx(-0.5, abs=0.08)


def test_a_simulation_has_white_innovations_and_a_calibrated_law():
    truth = fc.simulate(MODEL, 2000, DT, n_particles=1000, seed=3)
    exact, dy = MODEL.exact(truth.observations), truth.observations.increments
    scale = np.sqrt(DT * (1 + 1.3**2 * exact.var[:-1] * DT))
    innovations = (dy - (1.3 - 0.6) * exact.mean[:-1] * DT) / scale
    lagged = innovations[1:] * innovations[:-1]
    assert_within_error(
        np.c_[innovations[1:], innovations[1:] ** 2, lagged], np.array([0, 1, 0]), 4
    )
    assert np.mean((truth.signal - exact.mean) ** 2 / exact.var) == pytest.approx(1, abs=0.1)
    assert np.sqrt(np.mean((truth.law.mean - exact.mean) ** 2)) < 0.05


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"a": np.eye(2)}, "a must be a number"),
        ({"m0": [0, 0], "s2": np.ones((2, 3))}, r"s2 must .*\(2, 2\)"),
        ({"m0": [0, 0], "c": [1, 0]}, "c must be a number or a matrix"),
        ({"m0": np.eye(2)}, "m0 must be a number or a vector"),
        ({"m0": [0, 0], "p0": [[1, 2], [2, 1]]}, "p0 must be a variance"),
        ({"m0": [0, 0], "p0": [[1, 0], [0.5, 1]]}, "p0 must be a variance"),
    ],
)
def test_bad_matrices_are_refused(params, words):
    with pytest.raises(fc.ModelError, match=words):
        fc.models.LinearGaussian(**params)
