import math

import numpy as np
import pytest
from scipy import special

import fastcmv as fc
from fastcmv._kernels.maths import lgamma

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 5))  # a whole pack, and part of another
MATRIX, WIDE = RNG.normal(size=(5, 5)), RNG.normal(size=(3, 5))
TALL = RNG.integers(-3, 4, size=(13, 5))  # two blocks of rows, and part of another
SINGLE = MATRIX.astype(np.float32)
ONE_STEP = fc.Observations.from_increments([0.0], dt=1.0)


def squash(value, scale):
    return scale * np.tanh(value / scale)


def by_components(x):
    dx, total = np.zeros(len(x)), 0
    for j in range(len(x)):
        total += x[j] ** 2
        dx[j] = (x[(j + 1) % 5] - x[j - 2]) * math.sin(x[j - 1]) + max(total, 1.0)
    dx[1:] = dx[:-1]  # they overlap
    alias = dx
    alias *= 2
    return dx


def unpacked(x):
    a, b = x[0], x[1]
    c, d = x[3:]
    return np.array([a * b, 1, abs(c) ** 1.5, d % 0.7, fc.logpdf.normal(0.3, a, 2.0)])


def branching(x):
    return -x if x[0] > 0 else np.sqrt(np.abs(x))


def mutated_list(x):
    items = [x[0], x[1], x[2], x[3]]
    items.append(x[4])
    return items


ON_PACKS = {
    "loops": by_components,
    "unpacking": unpacked,
    "ufuncs": lambda x: squash(x, 2.0) + np.where(x > 0, x, 0.1) * (x < 1) + np.clip(x, -1, 1),
    "reductions": lambda x: (x - x.mean()) / np.linalg.norm(x) + np.sum(x**2) + x.max() * x[:1],
    "densities": lambda x: x + fc.logpdf.student_t(MATRIX[0], 4, x, np.exp(x)),
    "one product": lambda x: MATRIX @ x,
    "products": lambda x: MATRIX @ x + (WIDE @ x) @ WIDE + np.dot(x, x) * np.roll(x, -2),
    "blocks of rows": lambda x: TALL.T @ np.dot(TALL, SINGLE @ x[::-1]),
    "own matrix": lambda x: x + (np.array(((x[0], 1), (x[1], x[2]))) @ x[3:]) @ WIDE[:2],
}
ON_PARTICLES = {
    "branches": branching,
    "lists": mutated_list,
    "sorting": lambda x: np.sort(x),
    "other dtypes": lambda x: np.dot(TALL.T, TALL @ np.sort(SINGLE @ x)),
}


@pytest.mark.parametrize("name", ON_PACKS | ON_PARTICLES)
def test_a_function_gives_what_numpy_gives(name):
    function = (ON_PACKS | ON_PARTICLES)[name]
    model = fc.Model(transition=function, initial=fc.Cloud(X))
    moved = fc.run_filter(model, ONE_STEP, len(X)).final.x
    np.testing.assert_allclose(moved, [function(x) for x in X], rtol=1e-12, atol=1e-14)
    assert fc.explain_speed(model, ONE_STEP)["transition"].vectorised == (name in ON_PACKS)


def test_out_starts_at_zero_and_may_be_a_matrix():
    def common(x, out):
        for j in range(len(x)):
            out[j, j % 2] += x[j]

    model = fc.Model(common_diffusion=common, initial=fc.Cloud(X))
    path = fc.Observations.from_increments([[0.5, 2.0]] * 2, dt=1.0)
    moved = fc.run_filter(model, path, len(X), dt=1.0).final.x
    np.testing.assert_allclose(moved, X * np.array([1.5, 3, 1.5, 3, 1.5]) ** 2)
    assert "64" in fc.explain_speed(model, path)["common_diffusion"].reason


def test_bounds_are_checked_on_packs():
    def drift(x, p, out):
        for j in range(int(p.count)):
            out[j] = x[j]

    model = fc.Model(drift=drift, initial=fc.Cloud(X), params={"count": 6})
    with pytest.raises(fc.ModelError, match="drift raised IndexError"):
        fc.run_filter(model, ONE_STEP, len(X))


@pytest.mark.parametrize(
    ("drift", "reason"),
    [
        (lambda x: math.exp(x) ** 2 if x < 0 else np.log1p(x) ** 0.5, "in a vector loop"),
        (lambda t: math.gamma(t + 1), "evaluated once"),
        (lambda x: math.gamma(x), "calls gamma"),
        (lambda x, p: p.table[int(x)] * math.exp(x), "in a vector loop"),
        (lambda x: np.linspace(x, 1, 5).sum(), "builds an array"),
    ],
)
def test_the_report_names_what_stopped_a_loop(drift, reason):
    model = fc.Model(drift=drift, initial=0.5, params={"table": [1, 2, 3]})
    assert reason in fc.explain_speed(model, ONE_STEP)["drift"].reason


def test_lgamma_vectorises_on_the_whole_line():
    x = np.r_[RNG.uniform(-30, 30, 5000), -(10.0 ** RNG.uniform(-300, 15, 999)), 1e100, 1, 2]
    x = x[(x > 0) | (x % 1 != 0)]
    model = fc.Model(transition=lambda x: math.lgamma(x), initial=fc.Cloud(x))
    found = fc.run_filter(model, ONE_STEP, x.size).final.x
    np.testing.assert_allclose(found, special.gammaln(x), rtol=1e-14, atol=1e-14)
    assert fc.explain_speed(model, ONE_STEP)["transition"].vectorised
    assert [lgamma(pole) for pole in (0.0, -0.0, -3.0, -1e300, -np.inf, np.inf)] == [np.inf] * 6
    assert np.isnan(lgamma(np.nan))
