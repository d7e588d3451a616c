"""What all particles share is computed outside their loop, and the function keeps its meaning."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import fastcmv as fc
from fastcmv._compiler.stand_ins import _interpolate

X = np.linspace(-2, 2, 70)
ONE_STEP = fc.Observations.from_increments([0.0], dt=1.0)
PARAMS = {"a": 1.5, "v": np.array([0.5, -1.0, 2.0]), "cov": np.array([[2.0, 0.5], [0.5, 1.0]])}
KNOTS = np.array([-1.5, -1.0, 0.0, 0.0, 0.5, 1.0, 1.9])
VALUES = np.array([3, 1, 4, 1, 5, 9, 2])


def model_of(function):
    return fc.Model(transition=function, initial=fc.Cloud(X), params=PARAMS)


def assert_as_in_python(function):
    found = fc.run_filter(model_of(function), ONE_STEP, len(X)).final.x
    expected = [function(x, SimpleNamespace(**PARAMS)) for x in X]
    np.testing.assert_allclose(found, expected, rtol=1e-13)


def series(a):
    total = 0.0
    while a > 1e-3:
        total += a
        a /= 3
    return total


def shared_work(x, p):
    root = np.linalg.cholesky(p.cov)
    level = np.exp(p.v) @ p.v + series(p.a) + np.array([p.a, 2.0]).sum()
    if p.a < 0:
        level += math.log(-p.a) + np.linalg.inv(p.cov)[0, 0]
    if x < -1:
        return root[1, 0] * x
    return level * x + root[1, 1] * math.gamma(p.a)


def idioms(x, p):
    if x > 1.95:
        return p.v @ p.v
    return np.logaddexp(x, p.a) + pow(abs(x), p.a) + pow(x, 2) + np.interp(x, KNOTS, VALUES)


def horner(x, p):
    total = 0.0
    for coefficient in p.v:
        total = total * x + coefficient
    return total * (p.v @ p.v)


def short_loops(x, p):
    errors = np.array([x - 1, np.sin(x)])
    return horner(x, p) + fc.logpdf.multivariate_normal(errors, np.zeros(2), p.cov)


def mixture(x, p):
    weights = np.exp(-((x - p.v) ** 2))
    return weights @ p.v / weights.sum()


@pytest.mark.parametrize("function", [shared_work, idioms, short_loops, mixture])
def test_it_is_a_vector_loop_with_pythons_values(function):
    assert_as_in_python(function)
    assert fc.explain_speed(model_of(function), ONE_STEP)["transition"].vectorised


def test_a_term_of_each_particle_is_not_taken_for_a_shared_one():
    def move(x, m, out, scale=2.0):
        out[0] = math.gamma(scale + m.mean) * m.rank + np.arange(3.0).sum() * x

    measure = {"mean": fc.Mean(lambda x: x * x), "rank": fc.Rank()}
    model = fc.Model(transition=move, measure=measure, initial=fc.Cloud(X))
    expected = math.gamma(2 + np.mean(X * X)) * np.arange(1, 71) / 70 + 3 * X
    np.testing.assert_allclose(fc.run_filter(model, ONE_STEP, len(X)).final.x, expected)


def double(a):
    a *= 2


def writes_into_its_arrays(x, p):
    by_view = p.v * 2
    by_view[1:][0] = x
    by_helper = p.v + 1
    by_output = p.v + 2
    by_method = p.v + 3
    items = [p.a]
    if x > 0:
        double(by_helper)
        np.exp(p.v, by_output)
        by_method.sort()
        items.append(1.0)
    return by_view.sum() + by_helper.sum() + by_output.sum() + by_method.argmax() + sum(items)


def endless(a):
    while a > 0:
        a = a % 7 + 1
    return a


def fails_where_no_particle_goes(x, p):
    if x > 5:
        return math.log(-p.a) + endless(p.a)
    return x * math.gamma(p.a)


@pytest.mark.parametrize("function", [writes_into_its_arrays, fails_where_no_particle_goes])
def test_what_only_looks_shared_keeps_its_meaning(function):
    assert_as_in_python(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: math.gamma(p.a - 1.5) if x > 1 else x,
        lambda x, p: min(1.0, math.gamma(p.a) / int(x)),
    ],
)
def test_what_raises_in_python_still_raises(function):
    with pytest.raises(fc.ModelError, match="transition raised"):
        fc.run_filter(model_of(function), ONE_STEP, len(X))


@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_interpolation_is_numpys_at_knots_and_infinities(length):
    knots = KNOTS[:length]
    for values in (VALUES * 1.0, np.array([1, np.inf, np.inf, 2, -np.inf, 0, np.nan])):
        for x in (*X, *KNOTS, np.nan, np.inf, -np.inf):
            expected = np.interp(x, knots, values[:length])
            np.testing.assert_allclose(_interpolate(x, knots, values[:length]), expected, 1e-14)
