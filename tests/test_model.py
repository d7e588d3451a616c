import functools
import pickle

import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from fastcmv._compiler.loops import _LOOPS

CLOCK = fc.Observations.from_increments([0.0], dt=1.0)


def start(initial, n=100_000, seed=1, **parts):
    return fc.Filter(fc.Model(initial=initial, **parts), n, seed=seed).cloud


def end(model, n=2):
    return fc.run_filter(model, CLOCK, n, dt=np.inf, seed=1).mean[-1]


@pytest.mark.parametrize(
    ("initial", "mean", "var"),
    [
        (3, 3, 0),
        (np.float32(0.5), 0.5, 0),
        ([2], [2], [0]),
        ((1, 2), [1, 2], [0, 0]),
        (stats.norm(1, 2), 1, 4),
        (stats.poisson(3), 3, 3),
        (stats.Normal(mu=1, sigma=2), 1, 4),
        (stats.Normal(mu=[1, 2], sigma=2), [1, 2], [4, 4]),
        (stats.norm([1, 2], [2, 1]), [1, 2], [4, 1]),
        (stats.multivariate_normal([1, 2], [[2, 1], [1, 1]]), [1, 2], [2, 1]),
        ((stats.norm(1, 2), 5, stats.expon()), [1, 5, 1], [4, 0, 1]),
        (lambda n, p, rng: rng.normal(p.a, 1, n), 7, 1),
        (lambda rng, n, d=2: rng.normal(size=(n, d)), [0, 0], [1, 1]),
        (lambda rng: (rng.normal(), 1), [0, 1], [1, 0]),
        (lambda p: p.a, 7, 0),
        (functools.partial(lambda sd, rng, n: rng.normal(0, sd, n), 2), 0, 4),
        (fc.Cloud([0, 4, 9], [3, 1, 0]), 1, 3),
    ],
)
def test_every_form_of_initial(initial, mean, var):
    cloud = start(initial, 70_000, params={"a": 7})
    assert cloud.x.shape == (70_000, *np.shape(mean))
    np.testing.assert_allclose(cloud.mean, mean, atol=0.04)
    np.testing.assert_allclose(cloud.var, var, rtol=0.05, atol=1e-20)
    assert start(initial, 1, params={"a": 7}).x.shape == (1, *np.shape(mean))


def test_initial_draws_follow_the_seed_and_never_repeat():
    x = start(stats.norm(), 200_000).x
    assert np.array_equal(x, start(stats.norm(), 200_000).x)
    assert np.unique([x, start(stats.norm(), 200_000, seed=2).x]).size == 400_000


def test_an_initial_design_is_made_whole():
    assert np.array_equal(start(lambda n: np.arange(n)).x, np.arange(100_000))


def test_a_cloud_of_the_right_size_is_used_as_it_is():
    cloud = start(fc.Cloud([5, 0, 2], [1, 6, 3]), 3)
    assert cloud.x.tolist() == [5, 0, 2]
    np.testing.assert_allclose(cloud.weights, [0.1, 0.6, 0.3])


@pytest.mark.parametrize(
    ("initial", "words"),
    [
        (np.nan, "initial .*NaN"),
        (None, "initial"),
        ([], "initial must"),
        (np.zeros((5, 2)), r"initial must .*\(5, 2\).*fc.Cloud"),
        (lambda size: 0, "initial has the argument 'size'.*rng, n, p"),
        (lambda rng, n: rng.normal(size=(2, n)), r"initial must .*found \(2, 5\)"),
        (lambda p: p.typo, "initial raised AttributeError.*typo"),
        (lambda n: stats.norm.rvs(size=n), "escape the seed"),
        (lambda: np.random.default_rng().normal(), "escape the seed"),
        (lambda rng, n: rng.random(n) + np.random.default_rng().random(n), "escape the seed"),
    ],
)
def test_a_bad_initial_is_refused(initial, words):
    with pytest.raises(ValueError, match=words):
        start(initial, 5)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"transition": lambda x: x, "diffusion": 1}, "transition replaces"),
        ({"sensor": 1, "log_density": lambda x: x}, "sensor and log_density both"),
        ({"drift": np.inf}, "drift must be finite"),
        ({"drift": "x"}, "drift"),
        ({"params": {"a": np.nan}}, r"params\['a'\] is NaN"),
        ({"params": [1]}, "params must be a dict"),
        ({"measure": {"m": np.mean}}, r"measure\['m'\] must be a term"),
        ({"reset": [0.5]}, "reset must list"),
    ],
)
def test_a_bad_model_is_refused_when_it_is_built(parts, words):
    with pytest.raises(ValueError, match=words):
        fc.Model(initial=0, **parts)


def test_parameters_may_have_any_name():
    model = fc.Model(
        drift=lambda p, m: (p["lambda"], p.count, p.index, p["a b"][1], p.self, p._x, m["a'\n"][0]),
        initial=lambda p: [p["lambda"] * p.count * p.index * p._x] + [0] * 6,
        params={"lambda": 1, "count": 2, "index": 3, "a b": [0, 4], "self": 5, "_x": 6},
        measure={"a'\n": fc.Mean()},
    )
    assert end(model.with_params(self=7)).tolist() == [37, 2, 3, 4, 7, 6, 36]


def test_other_parameters_and_equal_models_compile_nothing():
    def build():
        params = {"a": 1, "b": [0, 2]}
        return fc.Model(drift=lambda x, p: p.a * x + p.b[1], initial=1, params=params)

    model = build()
    assert end(model) == 4
    loops = len(_LOOPS)
    assert (end(model.with_params(a=2, b=[0, 5])), end(model), end(build())) == (8, 4, 4)
    assert len(_LOOPS) == loops
    with pytest.raises(fc.ModelError, match="no parameter 'c'; it has: a, b"):
        model.with_params(c=1)


def test_a_model_keeps_the_values_that_it_was_built_with():
    table, values, point, rate = np.array([1.0]), np.array([10.0]), np.array([100.0]), 1000

    def build():
        return fc.Model(
            drift=lambda p: table[0] + p.a[0] + rate, initial=point, params={"a": values}
        )

    before = build()
    table[0], values[0], point[0], rate = 2, 20, 200, 2000
    assert (end(before), end(build())) == (1111, 2222)


def test_models_and_results_pickle():
    scale = np.array([0.5])
    model = fc.Model(
        drift=lambda x, m, p: p.a * np.sin(m.f - x) * scale[0],
        diffusion=1,
        initial=lambda rng, n: rng.normal(size=n),
        measure={"f": fc.Mean(lambda x: x**2)},
        params={"a": 2},
    )
    for each in (model, fc.models.Benes()):
        copy = pickle.loads(pickle.dumps(each))
        result = pickle.loads(pickle.dumps(fc.run_filter(copy, CLOCK, 50, dt=np.inf, seed=1)))
        assert (type(copy), result.mean[-1]) == (type(each), end(each, 50))


@pytest.mark.parametrize("d", [5, 40, 200])
def test_the_out_form_in_many_dimensions(d):
    def drift(x, m, out):
        for i in range(d):
            out[i] += (x[(i + 1) % d] - x[i - 2]) * x[i - 1] - m.mean[i]

    def sensor(x, out):
        out[1] = x[-1]

    x = np.random.default_rng(d).normal(size=(300, d))
    model = fc.Model(drift=drift, sensor=sensor, initial=fc.Cloud(x), measure={"mean": fc.Mean()})
    data = fc.Observations.from_increments([[0.3, 0.2]], dt=0.1)
    final = fc.run_filter(model, data, 300, dt=np.inf).final
    slope = (np.roll(x, -1, 1) - np.roll(x, 2, 1)) * np.roll(x, 1, 1) - x.mean(axis=0)
    np.testing.assert_allclose(final.x, x + 0.1 * slope, atol=1e-13)
    weights = np.exp(0.2 * x[:, -1] - 0.05 * x[:, -1] ** 2)
    np.testing.assert_allclose(final.weights, weights / weights.sum())


def fills_a_diagonal(x, out):
    out[0], out[1] = 1.0, 2.0


def fills_a_matrix(x, out):
    out[0, 0], out[1, 0], out[1, 2] = 1.0, 1.0, 2.0


def fills_rows(x, out):
    out[0][0], out[1][0] = 1.0, 2.0


@pytest.mark.parametrize(
    ("diffusion", "cov"),
    [
        ((1, 2), [[1, 0], [0, 4]]),
        (((1,), (2,)), [[1, 2], [2, 4]]),
        (lambda x: ((1, 0, 0), (1, 0, 2)), [[1, 1], [1, 5]]),
        (fills_a_diagonal, [[1, 0], [0, 4]]),
        (fills_a_matrix, [[1, 1], [1, 5]]),
        (fills_rows, [[1, 2], [2, 4]]),
    ],
)
def test_a_diffusion_is_a_diagonal_or_a_matrix(diffusion, cov):
    run = fc.run_filter(fc.Model(diffusion=diffusion, initial=(0, 0)), CLOCK, 100_000, seed=1)
    np.testing.assert_allclose(run.final.cov, cov, rtol=0.03, atol=0.03)
